//! Expression trees and plan trees, one level at a time.

use std::ffi::{CStr, CString, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;

use pgrx::pg_sys::{self, NodeTag, Oid};

use crate::pg::ServerText;
use crate::pg::nodes::{self, Tagged, plan::Plan};
use crate::pg::sys::memory::OwnedContext;

/// An expression, a query, or a list of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Node<'a>(NonNull<pg_sys::Node>, PhantomData<&'a ()>);

/// A tree in the form that catalogs keep. It depends on no memory context.
#[derive(Clone)]
pub struct StoredTree(CString);

impl StoredTree {
    /// # Safety
    /// `text` is a tree in that form.
    pub(in crate::pg) unsafe fn from_ptr(text: *const c_char) -> Self {
        // SAFETY: it is a string.
        Self(unsafe { CStr::from_ptr(text) }.into())
    }

    /// # Safety
    /// `tree` is a node, or null.
    pub(in crate::pg) unsafe fn of<T>(tree: *mut T) -> Self {
        // SAFETY: it writes that form, into a fresh string.
        Self(unsafe { ServerText::from_allocated(pg_sys::nodeToString(tree.cast())) }.to_c_string())
    }

    /// # Safety
    /// `column` is a value of type `pg_node_tree`.
    pub(in crate::pg) unsafe fn of_column(column: pg_sys::Datum) -> Self {
        // SAFETY: such a value is stored as text. The string is fresh.
        Self(
            unsafe { ServerText::from_allocated(pg_sys::text_to_cstring(column.cast_mut_ptr())) }
                .to_c_string(),
        )
    }

    /// Parses it for the length of `work`. `None` for an empty list.
    pub fn read<T>(&self, work: impl FnOnce(Node<'_>) -> T) -> Option<T> {
        let memory = OwnedContext::new(c"bulkheap tree");
        // SAFETY: the text is a tree, and the memory outlasts `work`.
        memory.enter(|| unsafe { Node::from_raw(pg_sys::stringToNode(self.0.as_ptr())) }).map(work)
    }
}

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

    pub(in crate::pg) fn as_ptr(self) -> *mut pg_sys::Node {
        self.0.as_ptr()
    }

    pub fn tag(self) -> NodeTag {
        // SAFETY: every node begins with its tag.
        unsafe { self.0.as_ref().type_ }
    }

    pub(in crate::pg) fn get<T: Tagged>(self) -> Option<&'a T> {
        // SAFETY: the cast follows the node's tag.
        (self.tag() == T::TAG).then(|| unsafe { self.0.cast().as_ref() })
    }

    /// `visit` must not fail.
    pub fn for_each_child(self, mut visit: impl FnMut(Self)) {
        // SAFETY: the walker follows the node's tag, and hands over nodes or null. So do the first
        // arms, for the nodes that a long statement has thousands of.
        unsafe {
            let visit =
                &mut |child: *mut pg_sys::Node| Self::from_raw(child).map_or((), &mut visit);
            let (walker, context) = visitor(visit);
            match self.tag() {
                NodeTag::T_List => nodes::pointers(self.0.as_ptr().cast()).for_each(visit),
                NodeTag::T_OpExpr => {
                    nodes::pointers(self.0.cast::<pg_sys::OpExpr>().as_ref().args).for_each(visit);
                }
                NodeTag::T_CaseWhen => {
                    let pg_sys::CaseWhen { expr, result, .. } = *self.0.cast().as_ref();
                    [expr.cast(), result.cast()].into_iter().for_each(visit);
                }
                NodeTag::T_Query => {
                    _ = pg_sys::query_tree_walker(self.0.as_ptr().cast(), walker, context, 0)
                }
                _ => _ = pg_sys::expression_tree_walker(self.0.as_ptr(), walker, context),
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

    /// Whether it is a query that has a FROM clause, or is no SELECT.
    pub fn is_query_with_tables(self) -> bool {
        self.get::<pg_sys::Query>()
            .is_some_and(|it| !it.rtable.is_null() || it.commandType != pg_sys::CmdType::CMD_SELECT)
    }

    pub fn is_current_schema(self) -> bool {
        self.get::<pg_sys::SQLValueFunction>()
            .is_some_and(|it| it.op == pg_sys::SQLValueFunctionOp::SVFOP_CURRENT_SCHEMA)
    }

    /// The functions that this very node calls. `visit` must not fail.
    pub fn for_each_function(self, mut visit: impl FnMut(Oid)) {
        if let Some(operator) =
            self.get::<pg_sys::OpExpr>().filter(|it| it.opfuncid != Oid::INVALID)
        {
            visit(operator.opfuncid);
        } else if self.tag() != NodeTag::T_List {
            let (walker, context) = visitor(&mut visit);
            // SAFETY: it accepts any node.
            unsafe { pg_sys::check_functions_in_node(self.0.as_ptr(), walker, context) };
        }
    }

    /// The column's number, if it is a `Var`.
    pub fn column(self) -> Option<i32> {
        Some(self.get::<pg_sys::Var>()?.varattno.into())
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
        self.get::<pg_sys::Var>().is_some_and(|it| it.varno as i64 == pg_sys::OUTER_VAR as i64)
    }

    /// For a constant or a column: its type, its column, and whether that is of a plan node's input.
    #[inline]
    pub fn as_leaf(self) -> Option<(Oid, Option<i32>, bool)> {
        let column =
            || Some((self.get::<pg_sys::Var>()?.vartype, self.column(), self.is_input_column()));
        self.get::<pg_sys::Const>().map(|it| (it.consttype, None, false)).or_else(column)
    }

    /// `exprType`, which fails for a node that is no expression.
    pub fn result_type(self) -> Oid {
        // SAFETY: it checks the node's tag.
        unsafe { pg_sys::exprType(self.0.as_ptr()) }
    }

    /// The function and the number of arguments given, if it is a `FuncExpr`.
    pub fn call(self) -> Option<(Oid, usize)> {
        let call = self.get::<pg_sys::FuncExpr>()?;
        // SAFETY: the arguments are a list.
        Some((call.funcid, unsafe { nodes::pointers::<()>(call.args) }.len()))
    }
}

impl<'a> PlanState<'a> {
    /// # Safety
    /// `state` is null or an initialized plan node that outlives `'a`.
    pub(in crate::pg) unsafe fn from_raw(state: *mut pg_sys::PlanState) -> Option<Self> {
        NonNull::new(state).map(|state| Self(state, PhantomData))
    }

    pub fn plan(self) -> Plan<'a> {
        // SAFETY: the node is initialized.
        unsafe { Plan::from_raw(self.0.as_ref().plan) }.expect("a plan state has its plan")
    }

    /// That of its plan.
    pub fn tag(self) -> NodeTag {
        self.plan().tag()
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

    pub fn scans_sequence(self) -> bool {
        matches!(self.tag(), NodeTag::T_SeqScan | NodeTag::T_TidScan | NodeTag::T_TidRangeScan)
            // SAFETY: such a node has its table open.
            && unsafe {
                let table = self.0.cast::<pg_sys::ScanState>().as_ref().ss_currentRelation;
                (*(*table).rd_rel).relkind as u8 == pg_sys::RELKIND_SEQUENCE
            }
    }
}
