//! Foreign keys, checked just when stock checks them.
//!
//! The server queues its trigger for every row, and fires those when the statement or the
//! transaction ends. A [`Check`] stands before each trigger, and excuses a row by finding and
//! locking its parent. So parents are locked in stock's order, among any other triggers, and
//! every wait and every error is the trigger's own. If we lose our place there, the trigger checks
//! every row.

mod answers;
mod check;
pub mod lent;

pub use check::Check;

use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::stats::Tracker;
use crate::{backend, fallback};

/// Call for each table once a batched statement has queued its triggers.
pub fn screen(result: ResultRelInfo<'_>, tracker: &mut Tracker) {
    let table = result.table();
    for trigger in result.key_checks() {
        if let Some(reason) = fallback::for_any_key(table) {
            return tracker.note_of_foreign_key(reason);
        }
        if result.node.fires_own_triggers() {
            result.as_fired().screen_trigger::<Check>(&trigger);
        }
        if trigger.is_deferrable || !result.node.fires_own_triggers() {
            lent::add(table.oid(), trigger.events, trigger.is_deferrable);
        }
        match fallback::for_checks_of(result, &trigger) {
            Some(Ok(constraint)) => tracker.count_batched_foreign_key(constraint),
            Some(Err(reason)) => tracker.note_of_foreign_key(reason),
            None => {}
        }
    }
}

pub fn aborted(subtransaction: u32) {
    backend::find::<answers::Answers>().inspect(|answers| answers.forget());
    lent::aborted(subtransaction);
}
