//! Starting workers in the middle of a query, below a Gather that is ours.
//!
//! These are the steps of `ExecGather` and `ExecShutdownGather`, but for reading the workers' queues:
//! they send no row that way.

use std::ptr::null_mut;

use pgrx::pg_sys;

use crate::pg::executor::handover::Handover;
use crate::pg::intercept::write_node::{Encode, Job, WriteNode};
use crate::pg::sys::memory;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::version;

/// Workers that have been launched. After an error the abort ends them.
#[must_use]
pub struct Crew<'q> {
    node: WriteNode<'q>,
    executor: *mut raw::ParallelExecutorInfo,
    slot: *mut pg_sys::TupleTableSlot,
    pub count: usize,
}

impl<'q> Crew<'q> {
    /// Launches up to `count`. The transaction must have its id, which parallel mode cannot give.
    pub fn launch(node: WriteNode<'q>, count: usize, job: Encode) -> Option<Self> {
        // SAFETY: the query is running, and its memory outlasts the workers.
        let crew = unsafe {
            let (top, estate) = (&raw mut (*node.node).ss.ps, (*node.gather).ps.state);
            // Workers take the active snapshot for the query's.
            if pg_sys::GetActiveSnapshot() != (*estate).es_snapshot {
                return None;
            }
            node.arm(Job::Encode(job));
            pg_sys::EnterParallelMode();
            memory::within((*estate).es_query_cxt, || {
                // The query's privileges were checked when it started, and may be gone by now.
                let permissions = version::permissions_of(&mut *estate);
                let checked = permissions.replace(version::as_superuser(*permissions));
                let executor = guarded(|| {
                    raw::ExecInitParallelPlan(top, estate, null_mut(), count as i32, -1)
                });
                *permissions = checked;
                pg_sys::LaunchParallelWorkers((*executor).pcxt);
                let count = (*(*executor).pcxt).nworkers_launched;
                (*node.gather).nworkers_launched = count;
                version::count_workers(&mut *estate, &*(*executor).pcxt);
                let (row_type, kind) = ((*top).ps_ResultTupleDesc, &pg_sys::TTSOpsMinimalTuple);
                let slot = pg_sys::ExecInitExtraTupleSlot(estate, row_type, kind);
                Self { node, executor, slot, count: count as usize }
            })
        };
        if crew.count == 0 {
            crew.end();
            return None;
        }
        Some(crew)
    }

    pub fn handover(&self) -> Handover<'_> {
        let memory = self.node.handover_memory().expect("the workers have not ended");
        // SAFETY: it lasts until `end`.
        unsafe { Handover::from_raw(memory, self.slot) }
    }

    /// Fails if a worker could not start.
    pub fn wait_until_started(&self) {
        // SAFETY: the context lasts until `end`.
        unsafe { pg_sys::WaitForParallelWorkersToAttach((*self.executor).pcxt) }
    }

    /// Waits for the workers, and raises any error of theirs. Call when no range is left.
    pub fn end(self) {
        let executor = self.executor;
        // SAFETY: each step is taken once.
        unsafe {
            guarded(|| raw::ExecParallelFinish(executor));
            self.node.collect_written();
            guarded(|| raw::ExecParallelCleanup(executor));
            pg_sys::ExitParallelMode();
        }
    }
}
