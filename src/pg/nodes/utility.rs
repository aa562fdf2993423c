//! The parse trees of commands that create or fill a table.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, NodeTag, Oid, OnCommitAction};

use crate::pg::sys::raw;
use crate::pg::{Node, Relation, ServerText, StoredTree, nodes};

/// A command that fills a table from a query.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IntoKind {
    CreateTableAs,
    SelectInto,
    CreateView,
    RefreshView,
}

#[derive(Clone, Copy)]
enum Tree {
    Create(*mut pg_sys::CreateStmt),
    CreateAs(*mut pg_sys::CreateTableAsStmt),
    Refresh,
    CopyFrom(*mut pg_sys::CopyStmt),
    Alter,
}

/// A command that is about to run, or running.
#[derive(Clone, Copy)]
pub struct UtilityStmt<'a> {
    tree: Tree,
    lifetime: PhantomData<&'a ()>,
}

impl UtilityStmt<'_> {
    /// Looks through EXPLAIN. Returns `None` for any other command. Cannot fail.
    ///
    /// # Safety
    /// `tree` is null or a node that outlives the chosen lifetime.
    pub(in crate::pg) unsafe fn from_raw(tree: *mut pg_sys::Node) -> Option<Self> {
        // SAFETY: each cast follows the node's tag.
        let tree = unsafe {
            match tree.as_ref()?.type_ {
                NodeTag::T_CreateStmt => Tree::Create(tree.cast()),
                NodeTag::T_CreateTableAsStmt => Tree::CreateAs(tree.cast()),
                NodeTag::T_RefreshMatViewStmt => Tree::Refresh,
                NodeTag::T_CopyStmt if (*tree.cast::<pg_sys::CopyStmt>()).is_from => {
                    Tree::CopyFrom(tree.cast())
                }
                NodeTag::T_AlterTableStmt => Tree::Alter,
                NodeTag::T_ExplainStmt => {
                    let explained = (*tree.cast::<pg_sys::ExplainStmt>()).query;
                    let query = nodes::cast::<_, pg_sys::Query>(explained, NodeTag::T_Query)?;
                    return Self::from_raw((*query).utilityStmt);
                }
                _ => return None,
            }
        };
        Some(Self { tree, lifetime: PhantomData })
    }

    /// The client's own command, if it is one of these and has no other beside it.
    pub fn of_client() -> Option<Self> {
        // SAFETY: the active portal and its statements outlive whatever it is running.
        unsafe {
            let mut statements =
                nodes::pointers::<pg_sys::PlannedStmt>(pg_sys::ActivePortal.as_ref()?.stmts);
            Self::from_raw((*statements.next().filter(|_| statements.len() == 0)?).utilityStmt)
        }
    }

    pub fn into_kind(self) -> Option<IntoKind> {
        // SAFETY: the tree is valid.
        unsafe {
            Some(match self.tree {
                Tree::CreateAs(create) if (*create).is_select_into => IntoKind::SelectInto,
                Tree::CreateAs(create)
                    if (*create).objtype == pg_sys::ObjectType::OBJECT_MATVIEW =>
                {
                    IntoKind::CreateView
                }
                Tree::CreateAs(_) => IntoKind::CreateTableAs,
                Tree::Refresh => IntoKind::RefreshView,
                _ => return None,
            })
        }
    }

    /// The name of the ON COMMIT DELETE ROWS table that it creates.
    pub fn creates_table_emptied_on_commit(self) -> Option<ServerText> {
        // SAFETY: the tree is valid.
        unsafe {
            let (action, name) = match self.tree {
                Tree::Create(create) => ((*create).oncommit, (*create).relation),
                Tree::CreateAs(create) => ((*(*create).into).onCommit, (*(*create).into).rel),
                _ => return None,
            };
            (action == OnCommitAction::ONCOMMIT_DELETE_ROWS)
                .then(|| ServerText::from_ptr((*name).relname))
        }
    }

    pub fn alters_table(self) -> bool {
        matches!(self.tree, Tree::Alter)
    }

    pub fn is_copy(self) -> bool {
        matches!(self.tree, Tree::CopyFrom(_))
    }

    /// For COPY FROM, the table that has its name now. It is not locked.
    pub fn copy_target(self) -> Option<Oid> {
        let Tree::CopyFrom(copy) = self.tree else { return None };
        // SAFETY: COPY FROM always names a table.
        unsafe { find_table((*copy).relation) }
    }

    /// For COPY FROM, the name of its table, without the schema.
    pub fn copies_into(self) -> Option<ServerText> {
        let Tree::CopyFrom(copy) = self.tree else { return None };
        // SAFETY: COPY FROM always names a table.
        Some(unsafe { ServerText::from_ptr((*(*copy).relation).relname) })
    }
}

pub(in crate::pg) fn access_method_of(into: &pg_sys::IntoClause) -> ServerText {
    let named = into.accessMethod;
    // SAFETY: both are strings.
    unsafe {
        ServerText::from_ptr(if named.is_null() {
            pg_sys::default_table_access_method
        } else {
            named
        })
    }
}

/// Looks a name up with no lock and no privilege check, so that it raises no error of its own.
unsafe fn find_table(name: *mut pg_sys::RangeVar) -> Option<Oid> {
    // SAFETY: the name is valid.
    let found = unsafe {
        let pg_sys::RangeVar { schemaname: schema, relname: table, .. } = *name;
        if schema.is_null() {
            pg_sys::RelnameGetRelid(table)
        } else {
            pg_sys::get_relname_relid(table, pg_sys::LookupNamespaceNoError(schema))
        }
    };
    (found != Oid::INVALID).then_some(found)
}

/// Any command that is not a query, before it runs.
#[derive(Clone, Copy)]
pub struct AnyUtilityStmt<'a>(pub(in crate::pg) Node<'a>);

impl AnyUtilityStmt<'_> {
    pub fn tag(self) -> NodeTag {
        self.0.tag()
    }

    /// For COPY, CREATE INDEX, and VACUUM or ANALYZE of one table: that table, if it exists.
    pub fn only_table(self) -> Option<Option<Oid>> {
        let tree = self.0.as_ptr();
        // SAFETY: each cast follows the node's tag.
        unsafe {
            let name = match self.tag() {
                NodeTag::T_CopyStmt => (*tree.cast::<pg_sys::CopyStmt>()).relation,
                NodeTag::T_IndexStmt => (*tree.cast::<pg_sys::IndexStmt>()).relation,
                NodeTag::T_VacuumStmt => {
                    let listed = (*tree.cast::<pg_sys::VacuumStmt>()).rels;
                    let mut listed = nodes::pointers::<pg_sys::VacuumRelation>(listed);
                    (*listed.next().filter(|_| listed.len() == 0)?).relation
                }
                _ => return None,
            };
            Some((!name.is_null()).then(|| find_table(name)).flatten())
        }
    }

    pub fn drops_table(self) -> bool {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            nodes::cast::<_, pg_sys::DropStmt>(self.0.as_ptr(), NodeTag::T_DropStmt)
                .is_some_and(|drop| (*drop).removeType == pg_sys::ObjectType::OBJECT_TABLE)
        }
    }

    pub fn creates_partition(self) -> bool {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            nodes::cast::<_, pg_sys::CreateStmt>(self.0.as_ptr(), NodeTag::T_CreateStmt)
                .is_some_and(|create| !(*create).partbound.is_null())
        }
    }
}

/// Whether COPY FROM's own loop is the caller, going by the innermost error context.
pub fn is_caller_copy() -> bool {
    // SAFETY: the stack's entries are live. The function is only compared, never called.
    let callback = unsafe { pg_sys::error_context_stack.as_ref() }.and_then(|entry| entry.callback);
    callback.is_some_and(|callback| {
        std::ptr::fn_addr_eq(callback, raw::CopyFromErrorCallback as unsafe extern "C-unwind" fn(_))
    })
}

/// The client's own command, if it is an EXPLAIN of a command that creates `table` from a query.
pub struct ExplainedCreateAs {
    pub kind: IntoKind,
    query: *mut pg_sys::Query,
}

impl ExplainedCreateAs {
    pub fn of(table: Relation<'_>) -> Option<Self> {
        // SAFETY: the active portal and its statements outlive whatever it is running.
        unsafe {
            let portal = pg_sys::ActivePortal.as_ref()?;
            let tree = (*nodes::pointers::<pg_sys::PlannedStmt>(portal.stmts).next()?).utilityStmt;
            nodes::cast::<_, pg_sys::ExplainStmt>(tree, NodeTag::T_ExplainStmt)?;
            let statement = UtilityStmt::from_raw(tree)?;
            let Tree::CreateAs(create) = statement.tree else { return None };
            let name = ServerText::from_ptr((*(*(*create).into).rel).relname);
            (table.was_created_in_this_transaction() && table.name() == name)
                .then_some(Self { kind: statement.into_kind()?, query: (*create).query.cast() })
        }
    }

    /// Its query, with views and policies expanded. The tables behind those views stay locked.
    pub fn rewritten(&self) -> StoredTree {
        // SAFETY: as above. Rewriting works on a copy.
        unsafe {
            let execute = (*self.query).utilityStmt;
            StoredTree::of(
                match nodes::cast::<_, pg_sys::ExecuteStmt>(execute, NodeTag::T_ExecuteStmt) {
                    Some(execute) => {
                        (*(*pg_sys::FetchPreparedStatement((*execute).name, true)).plansource)
                            .query_list
                    }
                    None => pg_sys::QueryRewrite(pg_sys::copyObjectImpl(self.query.cast()).cast()),
                },
            )
        }
    }
}
