//! Expression trees and plan trees, one level at a time.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::NonNull;

use pgrx::pg_sys::{self, NodeTag, Oid};

use crate::pg::nodes;
use crate::pg::sys::version;

/// An expression, a query, or a list of them. One that is read from a catalog lasts until the
/// current memory context is reset.
#[derive(Clone, Copy)]
pub struct Node<'a>(NonNull<pg_sys::Node>, PhantomData<&'a ()>);

/// A node of a started query's plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PlanState<'a>(NonNull<pg_sys::PlanState>, PhantomData<&'a ()>);

/// A callback for the server's walkers, which hands over a child and does not descend.
unsafe extern "C-unwind" fn hand_over<T, F: FnMut(T)>(child: T, visit: *mut c_void) -> bool {
    // SAFETY: the walker passes on the context that `visitor` made.
    unsafe { (*visit.cast::<F>())(child) };
    false
}

type Walker<T> = Option<unsafe extern "C-unwind" fn(T, *mut c_void) -> bool>;

fn visitor<T, F: FnMut(T)>(visit: &mut F) -> (Walker<T>, *mut c_void) {
    (Some(hand_over::<T, F>), std::ptr::from_mut(visit).cast())
}

impl<'a> Node<'a> {
    /// # Safety
    /// `tree` is null or a node that outlives `'a`.
    pub(in crate::pg) unsafe fn from_raw<T>(tree: *mut T) -> Option<Self> {
        NonNull::new(tree.cast()).map(|tree| Self(tree, PhantomData))
    }

    /// # Safety
    /// `text` is a tree in the form that catalogs keep.
    pub(in crate::pg) unsafe fn parse(text: *const std::ffi::c_char) -> Option<Self> {
        // SAFETY: the caller's.
        unsafe { Self::from_raw(pg_sys::stringToNode(text)) }
    }

    pub(in crate::pg) fn as_ptr(self) -> *mut pg_sys::Node {
        self.0.as_ptr()
    }

    pub fn tag(self) -> NodeTag {
        // SAFETY: every node begins with its tag.
        unsafe { self.0.as_ref().type_ }
    }

    /// `visit` must not fail.
    pub fn for_each_child(self, mut visit: impl FnMut(Self)) {
        // SAFETY: the walker follows the node's tag, and hands over nodes or null.
        unsafe {
            let visit =
                &mut |child: *mut pg_sys::Node| Self::from_raw(child).map_or((), &mut visit);
            let (walker, context) = visitor(visit);
            match self.tag() {
                NodeTag::T_Query => {
                    pg_sys::query_tree_walker(self.0.as_ptr().cast(), walker, context, 0)
                }
                _ => pg_sys::expression_tree_walker(self.0.as_ptr(), walker, context),
            };
        }
    }

    /// It, and every node below it.
    pub fn all_nodes(self) -> impl Iterator<Item = Self> {
        let mut left = vec![self];
        std::iter::from_fn(move || {
            left.pop().inspect(|tree| tree.for_each_child(|child| left.push(child)))
        })
    }

    /// Whether it is a query that keeps the first of some rows.
    pub fn keeps_first_rows(self) -> bool {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            nodes::cast::<_, pg_sys::Query>(self.0.as_ptr(), NodeTag::T_Query)
                .map(|it| &*it)
                .is_some_and(|query| {
                    query.hasDistinctOn
                        || !query.limitCount.is_null()
                        || !query.limitOffset.is_null()
                })
        }
    }

    /// If it is a query with a join or a subquery in an expression, all of it but the expressions
    /// that make its own columns.
    pub fn joined_inputs(self) -> Vec<Self> {
        // SAFETY: the cast follows the node's tag. A FROM clause is a list of nodes.
        let columns = unsafe {
            let Some(query) = nodes::cast::<_, pg_sys::Query>(self.as_ptr(), NodeTag::T_Query)
            else {
                return Vec::new();
            };
            let from = (*query).jointree.as_ref().map_or(std::ptr::null_mut(), |it| it.fromlist);
            let mut from = nodes::pointers::<pg_sys::Node>(from);
            let is_joined = from.len() > 1 || from.any(|it| (*it).type_ != NodeTag::T_RangeTblRef);
            if !is_joined && !(*query).hasSubLinks {
                return Vec::new();
            }
            (*query).targetList.cast()
        };
        let mut inputs = Vec::new();
        self.for_each_child(|child| inputs.push(child));
        if let Some(at) = inputs.iter().position(|input| input.as_ptr() == columns) {
            let below = inputs.swap_remove(at).all_nodes();
            inputs.extend(below.filter(|node| node.tag() == NodeTag::T_Query));
        }
        inputs
    }

    /// Whether it is a subquery that gives a value, and so never becomes a join.
    pub fn is_value_subquery(self) -> bool {
        use pg_sys::SubLinkType::{ARRAY_SUBLINK, EXPR_SUBLINK, ROWCOMPARE_SUBLINK};
        // SAFETY: the cast follows the node's tag.
        unsafe {
            nodes::cast::<_, pg_sys::SubLink>(self.0.as_ptr(), NodeTag::T_SubLink).is_some_and(
                |it| matches!((*it).subLinkType, EXPR_SUBLINK | ARRAY_SUBLINK | ROWCOMPARE_SUBLINK),
            )
        }
    }

    /// The functions that this very node calls. `visit` must not fail.
    pub fn for_each_function(self, mut visit: impl FnMut(Oid)) {
        let (walker, context) = visitor(&mut visit);
        // SAFETY: it accepts any node.
        unsafe { pg_sys::check_functions_in_node(self.0.as_ptr(), walker, context) };
    }

    /// The column's number, if it is a `Var`.
    pub fn column(self) -> Option<i32> {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            Some((*nodes::cast::<_, pg_sys::Var>(self.0.as_ptr(), NodeTag::T_Var)?).varattno.into())
        }
    }

    /// Those that an expression of one table's catalog entry names, from 0. `None` if it names the
    /// whole row, or a system column.
    pub fn columns(self) -> Option<Vec<usize>> {
        let (mut columns, mut trees) = (Vec::new(), vec![self]);
        while let Some(tree) = trees.pop() {
            match tree.column() {
                Some(number) => columns.push(usize::try_from(number - 1).ok()?),
                None => tree.for_each_child(|child| trees.push(child)),
            }
        }
        Some(columns)
    }

    /// Whether it is a `Var` for a column of a plan node's input.
    pub fn is_input_column(self) -> bool {
        // SAFETY: the cast follows the node's tag.
        unsafe { nodes::cast::<_, pg_sys::Var>(self.0.as_ptr(), NodeTag::T_Var) }
            // SAFETY: as above.
            .is_some_and(|column| unsafe { (*column).varno } as i64 == pg_sys::OUTER_VAR as i64)
    }

    /// `exprType`, which fails for a node that is no expression.
    pub fn result_type(self) -> Oid {
        // SAFETY: it checks the node's tag.
        unsafe { pg_sys::exprType(self.0.as_ptr()) }
    }

    /// The function and the number of arguments given, if it is a `FuncExpr`.
    pub fn call(self) -> Option<(Oid, usize)> {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            let call = &*nodes::cast::<_, pg_sys::FuncExpr>(self.0.as_ptr(), NodeTag::T_FuncExpr)?;
            Some((call.funcid, nodes::pointers::<()>(call.args).len()))
        }
    }
}

impl<'a> PlanState<'a> {
    /// # Safety
    /// `state` is null or an initialized plan node that outlives `'a`.
    pub(in crate::pg) unsafe fn from_raw(state: *mut pg_sys::PlanState) -> Option<Self> {
        NonNull::new(state).map(|state| Self(state, PhantomData))
    }

    fn plan(self) -> *mut pg_sys::Plan {
        // SAFETY: the node is initialized.
        unsafe { self.0.as_ref().plan }
    }

    /// That of its plan.
    pub fn tag(self) -> NodeTag {
        // SAFETY: a plan state has its plan.
        unsafe { (*self.plan()).type_ }
    }

    /// `visit` must not fail.
    pub fn for_each_child(self, mut visit: impl FnMut(Self)) {
        // SAFETY: the walker hands over initialized nodes.
        unsafe {
            let visit =
                &mut |child: *mut pg_sys::PlanState| Self::from_raw(child).map_or((), &mut visit);
            let (walker, context) = visitor(visit);
            pg_sys::planstate_tree_walker(self.0.as_ptr(), walker, context);
        }
    }

    /// `None` unless it is a Gather of either kind. That runs the subqueries whose values its workers
    /// need before it starts them, and this says whether there are any.
    pub fn gather_runs_subqueries(self) -> Option<bool> {
        // SAFETY: each cast follows the node's tag.
        let parameters = unsafe {
            match self.tag() {
                NodeTag::T_Gather => (*self.plan().cast::<pg_sys::Gather>()).initParam,
                NodeTag::T_GatherMerge => (*self.plan().cast::<pg_sys::GatherMerge>()).initParam,
                _ => return None,
            }
        };
        Some(!parameters.is_null())
    }

    pub fn scans_sequence(self) -> bool {
        matches!(self.tag(), NodeTag::T_SeqScan | NodeTag::T_TidScan | NodeTag::T_TidRangeScan)
            // SAFETY: such a node has its table open.
            && unsafe {
                let table = self.0.cast::<pg_sys::ScanState>().as_ref().ss_currentRelation;
                (*(*table).rd_rel).relkind as u8 == pg_sys::RELKIND_SEQUENCE
            }
    }

    /// All that it evaluates, or `None` for a kind of node that we do not know.
    pub fn expressions(self) -> Option<impl Iterator<Item = Node<'a>>> {
        let plan = self.plan();
        // SAFETY: a plan's expressions last as long as its query.
        unsafe {
            let all = expressions_of(plan)?
                .into_iter()
                .chain([(*plan).targetlist.cast(), (*plan).qual.cast()]);
            Some(all.filter_map(|tree| Node::from_raw(tree)))
        }
    }
}

/// What a plan node evaluates besides its target list and filter.
unsafe fn expressions_of(plan: *mut pg_sys::Plan) -> Option<Vec<*mut pg_sys::Node>> {
    macro_rules! fields {
        ($type:ident: $($($field:ident).+),+) => {
            vec![$((*plan.cast::<pg_sys::$type>()).$($field).+.cast()),+]
        };
    }
    use NodeTag::*;
    // SAFETY: each cast follows the node's tag.
    Some(unsafe {
        match (*plan).type_ {
            T_Result => fields!(Result: resconstantqual),
            T_ModifyTable => {
                let merge = version::merge_expressions(&*plan.cast());
                let mut all = fields!(ModifyTable: withCheckOptionLists, returningLists, onConflictSet, onConflictWhere);
                all.extend(merge.into_iter().map(|list| list.cast::<pg_sys::Node>()));
                all
            }
            T_SampleScan => fields!(SampleScan: tablesample),
            T_IndexScan => fields!(IndexScan: indexqualorig, indexorderbyorig),
            T_IndexOnlyScan => fields!(IndexOnlyScan: indexqual, indexorderby),
            T_BitmapIndexScan => fields!(BitmapIndexScan: indexqualorig),
            T_BitmapHeapScan => fields!(BitmapHeapScan: bitmapqualorig),
            T_TidScan => fields!(TidScan: tidquals),
            T_TidRangeScan => fields!(TidRangeScan: tidrangequals),
            T_FunctionScan => fields!(FunctionScan: functions),
            T_TableFuncScan => fields!(TableFuncScan: tablefunc),
            T_ValuesScan => fields!(ValuesScan: values_lists),
            T_ForeignScan => fields!(ForeignScan: fdw_exprs, fdw_recheck_quals),
            T_CustomScan => fields!(CustomScan: custom_exprs),
            T_NestLoop => fields!(NestLoop: join.joinqual),
            T_MergeJoin => fields!(MergeJoin: join.joinqual, mergeclauses),
            T_HashJoin => fields!(HashJoin: join.joinqual, hashclauses),
            T_Memoize => fields!(Memoize: param_exprs),
            T_WindowAgg => fields!(WindowAgg: startOffset, endOffset),
            T_Limit => fields!(Limit: limitOffset, limitCount),
            T_Agg
            | T_Append
            | T_BitmapAnd
            | T_BitmapOr
            | T_CteScan
            | T_Gather
            | T_GatherMerge
            | T_Group
            | T_Hash
            | T_IncrementalSort
            | T_LockRows
            | T_Material
            | T_MergeAppend
            | T_NamedTuplestoreScan
            | T_ProjectSet
            | T_RecursiveUnion
            | T_SeqScan
            | T_SetOp
            | T_Sort
            | T_SubqueryScan
            | T_Unique
            | T_WorkTableScan => Vec::new(),
            _ => return None,
        }
    })
}
