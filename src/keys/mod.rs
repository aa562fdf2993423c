//! Foreign keys, checked just when stock checks them.
//!
//! The server queues its trigger for every row, and fires those when the statement or the
//! transaction ends. A [`Check`] stands before each trigger, and excuses a row by finding and
//! locking its parent. So parents are locked in stock's order, among any other triggers, and
//! every wait and every error is the trigger's own. If we lose our place there, the trigger checks
//! every row. An [`Action`] does the same on the parent's side, by finding and changing its children.

pub mod action;
mod answers;
mod cascade;
mod check;
mod children;
pub mod lent;
mod scans;

pub use action::Action;
pub use cascade::Cascade;
pub use check::Check;

use crate::backend;
use crate::decide::{Reason, TableDecision, Verdict};
use crate::pg::ResultRelInfo;
use crate::stats::Tracker;

/// Call for each table once a batched statement has queued its triggers.
pub fn screen(result: ResultRelInfo<'_>, decision: &TableDecision, tracker: &mut Tracker) {
    tracker.add(Verdict { foreign_key_reason: decision.key_reason(), ..Verdict::default() });
    tracker.stats.may_defer_checks |= result.table().has_deferrable_trigger();
    decision
        .keys
        .iter()
        .flatten()
        .for_each(|&constraint| tracker.count_batched_foreign_key(constraint));
    for trigger in
        result.key_checks(result.node.events()).into_iter().filter(|_| decision.screens_keys)
    {
        if result.node.fires_own_triggers() {
            result.node.as_fired(result.table().oid()).screen_check::<Check>(&trigger);
        }
        if trigger.is_deferrable || !result.node.fires_own_triggers() {
            lent::add(result.table().oid(), trigger.events, trigger.is_deferrable);
        }
    }
}

pub fn aborted(subtransaction: u32) {
    backend::find::<answers::Answers>().inspect(|answers| answers.forget());
    scans::Scans::aborted();
    lent::aborted(subtransaction);
}

/// Why a parent row is left to its action's trigger.
enum Declined {
    /// For something about this row.
    Once,
    Because(Reason),
    /// Its child has no index, and is not worth a scan of ours yet. That has a reason if earlier scans were in vain.
    UntilScanned(Option<Reason>),
}

impl From<Reason> for Declined {
    fn from(reason: Reason) -> Self {
        Self::Because(reason)
    }
}
