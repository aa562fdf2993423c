//! The parse trees of commands that create or fill a table.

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

/// A command that creates, fills or alters a table, and is about to run or running.
#[derive(Clone, Copy)]
pub struct UtilityStmt<'a>(Node<'a>);

impl<'a> UtilityStmt<'a> {
    /// Looks through EXPLAIN. Returns `None` for any other command. Cannot fail.
    ///
    /// # Safety
    /// `tree` is null or a node that outlives `'a`.
    pub(in crate::pg) unsafe fn from_raw(tree: *mut pg_sys::Node) -> Option<Self> {
        use NodeTag::*;
        // SAFETY: what a node points to lasts as long as it does.
        unsafe {
            let tree = Node::from_raw(tree)?;
            if let Some(explain) = tree.get::<pg_sys::ExplainStmt>() {
                return Self::from_raw(
                    Node::from_raw(explain.query)?.get::<pg_sys::Query>()?.utilityStmt,
                );
            }
            let is_one = matches!(
                tree.tag(),
                T_CreateStmt | T_CreateTableAsStmt | T_RefreshMatViewStmt | T_AlterTableStmt
            );
            Some(Self(tree)).filter(|it| is_one || it.is_copy())
        }
    }

    pub fn into_kind(self) -> Option<IntoKind> {
        match self.0.get::<pg_sys::CreateTableAsStmt>() {
            Some(it) if it.is_select_into => Some(IntoKind::SelectInto),
            Some(it) if it.objtype == pg_sys::ObjectType::OBJECT_MATVIEW => {
                Some(IntoKind::CreateView)
            }
            Some(_) => Some(IntoKind::CreateTableAs),
            None => {
                (self.0.tag() == NodeTag::T_RefreshMatViewStmt).then_some(IntoKind::RefreshView)
            }
        }
    }

    /// The name of the table that it creates, and what a commit does to that.
    fn created(self) -> Option<(ServerText, OnCommitAction::Type)> {
        // SAFETY: both kinds of command name their table.
        unsafe {
            let into = || Some(&*self.0.get::<pg_sys::CreateTableAsStmt>()?.into);
            let plain = self.0.get::<pg_sys::CreateStmt>().map(|it| (it.relation, it.oncommit));
            let (name, action) = plain.or_else(|| into().map(|it| (it.rel, it.onCommit)))?;
            Some((ServerText::from_ptr((*name).relname), action))
        }
    }

    /// The name of the ON COMMIT DELETE ROWS table that it creates.
    pub fn creates_table_emptied_on_commit(self) -> Option<ServerText> {
        self.created().filter(|it| it.1 == OnCommitAction::ONCOMMIT_DELETE_ROWS).map(|it| it.0)
    }

    pub fn alters_table(self) -> bool {
        self.0.tag() == NodeTag::T_AlterTableStmt
    }

    fn copy(self) -> Option<&'a pg_sys::CopyStmt> {
        self.0.get::<pg_sys::CopyStmt>().filter(|it| it.is_from)
    }

    pub fn is_copy(self) -> bool {
        self.copy().is_some()
    }

    /// For COPY FROM, the table that has its name now. It is not locked.
    pub fn copy_target(self) -> Option<Oid> {
        // SAFETY: COPY FROM always names a table.
        unsafe { find_table(self.copy()?.relation) }
    }

    /// For COPY FROM, the name of its table, without the schema.
    pub fn copies_into(self) -> Option<ServerText> {
        // SAFETY: COPY FROM always names a table.
        Some(unsafe { ServerText::from_ptr((*self.copy()?.relation).relname) })
    }
}

/// Shows `look` the client's own command, and whether that is under EXPLAIN. `None` unless it is one of
/// these, and has no other beside it.
fn with_clients_command<T>(look: impl FnOnce(UtilityStmt<'_>, bool) -> Option<T>) -> Option<T> {
    // SAFETY: the active portal and its statements outlive whatever it is running.
    unsafe {
        let mut statements =
            nodes::pointers::<pg_sys::PlannedStmt>(pg_sys::ActivePortal.as_ref()?.stmts);
        let tree = (*statements.next().filter(|_| statements.len() == 0)?).utilityStmt;
        look(UtilityStmt::from_raw(tree)?, (*tree).type_ == NodeTag::T_ExplainStmt)
    }
}

pub fn clients_into_kind() -> Option<IntoKind> {
    with_clients_command(|statement, _| statement.into_kind())
}

/// If the client's own command is an EXPLAIN of one that creates `table` from a query: its kind, and that
/// query with views and policies expanded. The tables behind those views stay locked.
pub fn explained_create_as(table: Relation<'_>) -> Option<(IntoKind, StoredTree)> {
    with_clients_command(|statement, is_explained| {
        let create = statement.0.get::<pg_sys::CreateTableAsStmt>().filter(|_| is_explained)?;
        (table.was_created_in_this_transaction() && table.name() == statement.created()?.0)
            .then_some(())?;
        // SAFETY: the command has been analyzed. Rewriting works on a copy.
        let queries = unsafe {
            let execute = Node::from_raw((*create.query.cast::<pg_sys::Query>()).utilityStmt);
            StoredTree::of(match execute.and_then(Node::get::<pg_sys::ExecuteStmt>) {
                Some(it) => {
                    (*(*pg_sys::FetchPreparedStatement(it.name, true)).plansource).query_list
                }
                None => pg_sys::QueryRewrite(pg_sys::copyObjectImpl(create.query.cast()).cast()),
            })
        };
        Some((statement.into_kind()?, queries))
    })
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

/// What a command does about deferred triggers.
#[derive(Clone, Copy)]
pub enum Firing {
    None,
    Some,
    All,
    /// COMMIT and PREPARE TRANSACTION, which fire them once they have returned.
    Next,
}

impl AnyUtilityStmt<'_> {
    #[inline]
    pub fn firing(self) -> Firing {
        use pg_sys::TransactionStmtKind::{TRANS_STMT_COMMIT, TRANS_STMT_PREPARE};
        let kind = self.0.get::<pg_sys::TransactionStmt>().map(|it| it.kind);
        match self.0.get::<pg_sys::ConstraintsSetStmt>().filter(|it| !it.deferred) {
            Some(it) if it.constraints.is_null() => Firing::All,
            Some(_) => Firing::Some,
            None if matches!(kind, Some(TRANS_STMT_COMMIT | TRANS_STMT_PREPARE)) => Firing::Next,
            None => Firing::None,
        }
    }
    pub fn tag(self) -> NodeTag {
        self.0.tag()
    }

    /// For COPY, CREATE INDEX, and VACUUM or ANALYZE of one table: that table, if it exists.
    pub fn only_table(self) -> Option<Option<Oid>> {
        // SAFETY: the list holds VACUUM's relations, and each name is valid or null.
        unsafe {
            let vacuumed = || {
                let mut listed = nodes::pointers::<pg_sys::VacuumRelation>(
                    self.0.get::<pg_sys::VacuumStmt>()?.rels,
                );
                Some((*listed.next().filter(|_| listed.len() == 0)?).relation)
            };
            let name = (self.0.get::<pg_sys::CopyStmt>().map(|it| it.relation))
                .or(self.0.get::<pg_sys::IndexStmt>().map(|it| it.relation))
                .or_else(vacuumed)?;
            Some((!name.is_null()).then(|| find_table(name)).flatten())
        }
    }

    pub fn drops_table(self) -> bool {
        self.0
            .get::<pg_sys::DropStmt>()
            .is_some_and(|it| it.removeType == pg_sys::ObjectType::OBJECT_TABLE)
    }

    pub fn creates_partition(self) -> bool {
        self.0.get::<pg_sys::CreateStmt>().is_some_and(|it| !it.partbound.is_null())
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
