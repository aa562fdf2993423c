//! PostgreSQL's tagged nodes and lists.

pub mod plan;
pub mod tree;
pub mod utility;

use pgrx::pg_sys::{self, List, ListCell, NodeTag, Oid};

/// # Safety
/// `list` is null or a list that outlives `'a` unchanged.
unsafe fn cells<'a>(list: *const List) -> &'a [ListCell] {
    // SAFETY: a list has `length` cells at `elements`, and null is the empty list.
    unsafe {
        list.as_ref()
            .map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize))
    }
}

/// # Safety
/// `list` is null or a list of pointers that stays unchanged while it is read.
pub unsafe fn pointers<T>(list: *const List) -> impl ExactSizeIterator<Item = *mut T> + Clone {
    // SAFETY: each cell of such a list is a pointer.
    unsafe { cells(list).iter().map(|cell| cell.ptr_value.cast()) }
}

/// # Safety
/// `list` is null or a list of OIDs.
pub unsafe fn oids(list: *const List) -> Vec<Oid> {
    // SAFETY: each cell of such a list is an OID.
    unsafe { cells(list).iter().map(|cell| cell.oid_value).collect() }
}

/// # Safety
/// `list` is null or a list of integers.
pub unsafe fn integers(list: *const List) -> Vec<i32> {
    // SAFETY: each cell of such a list is an integer.
    unsafe { cells(list).iter().map(|cell| cell.int_value).collect() }
}

/// The node as a `U`, if it has this tag.
///
/// # Safety
/// `node` is null or a node, and `U` is the struct of `tag`.
pub unsafe fn cast<T, U>(node: *mut T, tag: NodeTag) -> Option<*mut U> {
    // SAFETY: every node begins with its tag.
    (!node.is_null() && unsafe { *node.cast::<NodeTag>() } == tag).then_some(node.cast())
}

/// Moves `value` into the current memory context, which will not drop it.
pub fn allocate<T>(value: T) -> *mut T {
    const { assert!(align_of::<T>() <= 8) };
    // SAFETY: `palloc` returns enough aligned memory, or raises an error.
    unsafe {
        let pointer = pg_sys::palloc(size_of::<T>()).cast::<T>();
        pointer.write(value);
        pointer
    }
}

/// The struct of one kind of node.
///
/// # Safety
/// Each node with the tag is such a struct.
pub(in crate::pg) unsafe trait Tagged {
    const TAG: NodeTag;
}

macro_rules! tagged {
    ($($name:ident $tag:ident),*) => {$(
        // SAFETY: the server names each tag after its struct.
        unsafe impl Tagged for pg_sys::$name {
            const TAG: NodeTag = NodeTag::$tag;
        }
    )*};
}

tagged! {
    Query T_Query, Var T_Var, Const T_Const, OpExpr T_OpExpr, FuncExpr T_FuncExpr, SQLValueFunction T_SQLValueFunction,
    CopyStmt T_CopyStmt, CreateStmt T_CreateStmt, CreateTableAsStmt T_CreateTableAsStmt,
    DropStmt T_DropStmt, ExecuteStmt T_ExecuteStmt, ExplainStmt T_ExplainStmt, IndexStmt T_IndexStmt,
    VacuumStmt T_VacuumStmt, IndexScan T_IndexScan, IndexOnlyScan T_IndexOnlyScan,
    BitmapIndexScan T_BitmapIndexScan, Result T_Result, TransactionStmt T_TransactionStmt,
    ConstraintsSetStmt T_ConstraintsSetStmt
}
