//! A query that the executor has started.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, CommandDest};

use super::raw::{called_by_server, guarded};
use super::{Relation, memory, node, session, version};

/// A started query, for the length of an executor hook.
#[derive(Clone, Copy)]
pub struct Query<'a>(pub(super) *mut pg_sys::QueryDesc, PhantomData<&'a ()>);

impl<'a> Query<'a> {
    /// # Safety
    /// The query is started, and not ended within the chosen lifetime.
    #[inline]
    pub(super) unsafe fn from_raw(description: *mut pg_sys::QueryDesc) -> Self {
        Self(description, PhantomData)
    }

    #[inline]
    pub(super) fn description(&self) -> &pg_sys::QueryDesc {
        // SAFETY: see `from_raw`.
        unsafe { &*self.0 }
    }

    #[inline]
    pub(super) fn has_modifying_cte(self) -> bool {
        // SAFETY: a query has a plan.
        unsafe { (*self.description().plannedstmt).hasModifyingCTE }
    }

    /// Whether its rows fill a new table or a materialized view's new storage.
    #[inline]
    pub fn fills_table(self) -> bool {
        // SAFETY: a running query has a destination.
        let destination = unsafe { (*self.description().dest).mydest };
        matches!(destination, CommandDest::DestIntoRel | CommandDest::DestTransientRel)
    }

    #[inline]
    pub(super) fn writes(self) -> bool {
        self.description().operation != pg_sys::CmdType::CMD_SELECT
            || self.fills_table()
            || self.has_modifying_cte()
    }

    /// The planner's estimate of the rows that it will write.
    pub fn estimated_rows(self) -> f64 {
        // SAFETY: a query has a plan, and a ModifyTable has an input.
        unsafe {
            let plan = (*self.description().plannedstmt).planTree;
            let modifies = (*plan).type_ == pg_sys::NodeTag::T_ModifyTable;
            (*if modifies { (*plan).lefttree } else { plan }).plan_rows
        }
    }

    /// The tables that it has opened for writing so far, partitions included.
    pub fn written_tables(self) -> impl Iterator<Item = Relation<'a>> {
        // SAFETY: both lists hold result relations, which stay open until the query ends.
        unsafe {
            let estate = self.description().estate;
            node::pointers::<pg_sys::ResultRelInfo>((*estate).es_opened_result_relations)
                .chain(node::pointers((*estate).es_tuple_routing_result_relations))
                .map(|table| Relation::from_raw((*table).ri_RelationDesc))
        }
    }

    /// Adds to the count in its command tag, from its destination's shutdown.
    pub fn count_rows(self, rows: u64) {
        // SAFETY: a started query has its state.
        version::add_processed(unsafe { &mut *self.description().estate }, rows);
    }

    /// Runs `then` when the query ends, after its AFTER triggers, unless it fails. `then` must
    /// not call the server.
    pub fn after_success<F: FnOnce() + 'static>(self, then: F) {
        unsafe extern "C-unwind" fn run<F: FnOnce()>(then: *mut std::ffi::c_void) {
            // SAFETY: a context calls each callback once, with the box made below.
            unsafe {
                called_by_server(|| {
                    let then = Box::from_raw(then.cast::<F>());
                    if !session::is_failing() {
                        then();
                    }
                });
            }
        }
        // SAFETY: the callback lives in the context that it is registered with.
        unsafe {
            let context = (*self.description().estate).es_query_cxt;
            let callback =
                memory::within(
                    context,
                    || node::allocate(pg_sys::MemoryContextCallback::default()),
                );
            (*callback).func = Some(run::<F>);
            (*callback).arg = Box::into_raw(Box::new(then)).cast();
            pg_sys::MemoryContextRegisterResetCallback(context, callback);
        }
    }
}

/// `ExecProcNode`, with no guard. Returns null after the last row.
///
/// # Safety
/// `node` is an initialized plan node, and the caller's frames hold nothing to drop.
#[inline]
pub(super) unsafe fn next_row_unguarded(
    node: *mut pg_sys::PlanState,
) -> *mut pg_sys::TupleTableSlot {
    unsafe extern "C-unwind" {
        fn ExecReScan(node: *mut pg_sys::PlanState);
    }
    // SAFETY: the caller's.
    unsafe {
        if !(*node).chgParam.is_null() {
            ExecReScan(node);
        }
        let slot = (*node).ExecProcNode.unwrap_unchecked()(node);
        let is_end = slot.is_null() || u32::from((*slot).tts_flags) & pg_sys::TTS_FLAG_EMPTY != 0;
        if is_end { std::ptr::null_mut() } else { slot }
    }
}

/// The next row of a plan node, valid until the one after is asked for.
///
/// # Safety
/// `node` is an initialized plan node.
#[inline]
pub(super) unsafe fn next_row<'a>(node: *mut pg_sys::PlanState) -> Option<super::Slot<'a>> {
    // SAFETY: the caller's.
    unsafe {
        let slot = guarded(|| next_row_unguarded(node));
        (!slot.is_null()).then(|| super::Slot::from_raw(slot))
    }
}
