//! Standing between an INSERT's ModifyTable node and its input.

use pgrx::pg_sys::{self, NodeTag, PlanState};

use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::{next_row, next_row_unguarded};
use crate::pg::executor::receiver::Receiver;
use crate::pg::sys::raw::called_by_server;

/// To whatever walks the plan, a Result node over the real input.
#[repr(C)]
struct Shim<'a, R> {
    base: PlanState,
    receiver: &'a mut R,
}

impl ModifyTableState<'_> {
    /// Runs the statement with `receiver` in front of its ModifyTable.
    pub fn run_with_receiver<R: Receiver>(self, receiver: &mut R, run: &mut dyn FnMut()) {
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
                ExecProcNode: Some(produce_first::<R>),
                ..Default::default()
            };
            let mut shim = Shim { base, receiver };
            (*self.0).ps.lefttree = (&raw mut shim).cast();
            scopeguard::defer!((*self.0).ps.lefttree = input);
            run();
        }
    }
}

unsafe extern "C-unwind" fn produce_first<R: Receiver>(
    node: *mut PlanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: as in `produce`.
    unsafe {
        (*node).ExecProcNode = Some(produce::<R>);
        called_by_server(|| (*node.cast::<Shim<'_, R>>()).receiver.startup());
        produce::<R>(node)
    }
}

unsafe extern "C-unwind" fn produce<R: Receiver>(
    node: *mut PlanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: the node is the shim. This frame holds nothing to drop.
    unsafe {
        let (input, receiver) = ((*node).lefttree, &mut *(*node.cast::<Shim<'_, R>>()).receiver);
        if receiver.is_idle() {
            return next_row_unguarded(input);
        }
        called_by_server(|| {
            while let Some(mut row) = next_row(input) {
                if !receiver.receive(&mut row) {
                    return row.as_ptr();
                }
            }
            receiver.shutdown();
            std::ptr::null_mut()
        })
    }
}
