//! Letting the query of an INSERT use workers, which the server does only for a SELECT.
//!
//! The plan does not ask for parallel mode. So unless we enter it, each Gather runs its part alone.

use pgrx::pg_sys;

use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::nodes::tree::PlanState;
use crate::pg::{InsertOptions, Oid, nodes};

/// After an error the abort ends it.
#[must_use]
pub struct ParallelMode<'q>(QueryDesc<'q>);

impl<'q> QueryDesc<'q> {
    /// For each Gather, whether it [runs subqueries](PlanState::gather_runs_subqueries). Empty until
    /// the query has started.
    #[inline]
    pub fn gathers(self) -> Vec<bool> {
        // SAFETY: a query has a plan. A ModifyTable takes one parameter, and each Gather another.
        let parameters =
            unsafe { nodes::pointers::<()>((*self.data().plannedstmt).paramExecTypes).len() };
        let Some(top) = self.plan().filter(|_| parameters > 1) else { return Vec::new() };
        let mut left: Vec<_> = self.subplans().chain([top]).collect();
        let next = || left.pop().inspect(|node| node.for_each_child(|child| left.push(child)));
        std::iter::from_fn(next).filter_map(PlanState::gather_runs_subqueries).collect()
    }

    /// Call from the top node's loop, before it has asked for a row.
    pub fn enter_parallel_mode(self) -> ParallelMode<'q> {
        // SAFETY: the query is running. Neither an id nor a command can be started in parallel mode,
        // and a function tries the latter once the current command has written.
        unsafe {
            pg_sys::GetCurrentTransactionId();
            pg_sys::CommandCounterIncrement();
            pg_sys::EnterParallelMode();
            (*self.data().estate).es_use_parallel_mode = true;
        }
        ParallelMode(self)
    }

    /// Whether it is the part of a parallel plan that a worker runs.
    #[inline]
    pub fn is_workers_part(self) -> bool {
        // SAFETY: a running query has a destination.
        unsafe { (*self.data().dest).mydest == pg_sys::CommandDest::DestTupleQueue }
    }

    /// For such a part, the tables that its statement and its rules write to, and how.
    pub fn leaders_targets(self) -> (Vec<Oid>, InsertOptions) {
        // SAFETY: a worker has the leader's snapshot.
        let command = unsafe { (*self.data().snapshot).curcid };
        (self.planned_targets().collect(), InsertOptions::new(command, 0))
    }
}

impl ParallelMode<'_> {
    /// Waits for the workers, and raises any error of theirs. Call after the input's last row.
    pub fn leave(self) {
        let query = self.0.data();
        // SAFETY: no node but the top one is running, and none will be asked for a row again.
        unsafe {
            let subplans = nodes::pointers((*query.estate).es_subplanstates);
            for node in subplans.chain([(*query.planstate).lefttree]) {
                pg_sys::ExecShutdownNode(node);
            }
            (*query.estate).es_use_parallel_mode = false;
            pg_sys::ExitParallelMode();
        }
    }
}
