//! Standing between an INSERT's ModifyTable node and its input.

use pgrx::pg_sys::{self, NodeTag, PlanState};

use crate::pg::Slot;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::{next_row, next_row_unguarded};
use crate::pg::sys::raw::called_by_server;

/// Sees each input row before ModifyTable does.
pub trait RowFilter {
    /// After BEFORE STATEMENT triggers, before the first row is computed.
    fn start(&mut self);
    /// Whether the next row should go to ModifyTable unseen. Must not call the server or panic.
    fn is_idle(&self) -> bool;
    /// Returns false to pass the row on.
    fn take(&mut self, row: &mut Slot<'_>) -> bool;
    /// After the last row, before AFTER STATEMENT triggers are queued.
    fn finish(&mut self);
}

/// To whatever walks the plan, a Result node over the real input.
#[repr(C)]
struct Shim<'a, F> {
    base: PlanState,
    filter: &'a mut F,
}

impl ModifyTableState<'_> {
    /// Runs the statement with `filter` in front of its ModifyTable.
    pub fn run_with_filter<F: RowFilter>(self, filter: &mut F, run: &mut dyn FnMut()) {
        let mut plan = pg_sys::Result::default();
        plan.plan.type_ = NodeTag::T_Result;
        // SAFETY: the shim is in the plan tree only while it is on this stack.
        unsafe {
            let input = (*self.0).ps.lefttree;
            let base = PlanState {
                type_: NodeTag::T_ResultState,
                plan: &raw mut plan.plan,
                state: self.estate(),
                lefttree: input,
                ExecProcNode: Some(produce_first::<F>),
                ..Default::default()
            };
            let mut shim = Shim { base, filter };
            (*self.0).ps.lefttree = (&raw mut shim).cast();
            scopeguard::defer!((*self.0).ps.lefttree = input);
            run();
        }
    }
}

unsafe extern "C-unwind" fn produce_first<F: RowFilter>(
    node: *mut PlanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: as in `produce`.
    unsafe {
        (*node).ExecProcNode = Some(produce::<F>);
        called_by_server(|| (*node.cast::<Shim<'_, F>>()).filter.start());
        produce::<F>(node)
    }
}

unsafe extern "C-unwind" fn produce<F: RowFilter>(
    node: *mut PlanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: the node is the shim. This frame holds nothing to drop.
    unsafe {
        let (input, filter) = ((*node).lefttree, &mut *(*node.cast::<Shim<'_, F>>()).filter);
        if filter.is_idle() {
            return next_row_unguarded(input);
        }
        called_by_server(|| {
            while let Some(mut row) = next_row(input) {
                if !filter.take(&mut row) {
                    return row.as_ptr();
                }
            }
            filter.finish();
            std::ptr::null_mut()
        })
    }
}
