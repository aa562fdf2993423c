//! Inserts by a subscription's apply worker.

use std::cell::Cell;

use crate::pg::access::xact;
use crate::pg::sys::session;
use crate::pg::{InsertOptions, Relation, Slot};
use crate::stats::{Cause, Command};
use crate::{am, settings};

thread_local! {
    /// How many functions and queries the worker is inside. Their inserts are not the worker's.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// The library was loaded in this transaction, so `DEPTH` may have missed something.
    static IS_LOADED_LATE: Cell<bool> = const { Cell::new(false) };
    /// Rows since the transaction began or user code last ran, over all tables.
    static RUN_LENGTH: Cell<u64> = const { Cell::new(0) };
}

pub fn library_loaded() {
    IS_LOADED_LATE.set(xact::in_transaction());
}

pub fn transaction_ended() {
    IS_LOADED_LATE.set(false);
    DEPTH.set(0);
    RUN_LENGTH.set(0);
}

/// Ends every load. A function may alter their tables, or open a subtransaction, in which it is
/// too late to store their rows.
pub fn enter_user_code() {
    if DEPTH.get() == 0 {
        am::finish_since(xact::TOP_SUBTRANSACTION);
        RUN_LENGTH.set(0);
    }
    DEPTH.set(DEPTH.get() + 1);
}

pub fn leave_user_code() {
    DEPTH.set(DEPTH.get().saturating_sub(1));
}

/// Whether a plain `tuple_insert` comes from the apply worker itself.
#[inline]
pub fn is_applying() -> bool {
    session::is_apply_worker() && DEPTH.get() == 0
}

/// Returns false to leave the row to heap.
pub fn insert(table: Relation<'_>, row: &mut Slot<'_>, options: InsertOptions) -> bool {
    RUN_LENGTH.set(RUN_LENGTH.get() + 1);
    // Only a parallel apply worker opens savepoints, and it holds nothing.
    if RUN_LENGTH.get() <= settings::min_rows()
        || xact::subtransaction() != xact::TOP_SUBTRANSACTION
    {
        am::flush(table);
        return false;
    }
    // Asked for each row: CREATE INDEX CONCURRENTLY does not wait for us before it adds an index.
    let obstacle = obstacle_in(table);
    if let Some(cause) = obstacle {
        am::give_up(table, options, cause.into());
    }
    am::offer(table, row, options).unwrap_or_else(|| {
        am::begin(table, options, Command::Apply, obstacle.map(Into::into));
        am::offer(table, row, options) == Some(true)
    })
}

/// The worker hands a row's position to indexes and triggers right after inserting it.
fn obstacle_in(table: Relation<'_>) -> Option<Cause> {
    if table.may_have_indexes() {
        Some(Cause::ApplyIndex)
    } else if table.has_replica_insert_trigger() {
        Some(Cause::ApplyTrigger)
    } else if session::is_parallel_apply_worker() {
        Some(Cause::ApplyParallel)
    } else if IS_LOADED_LATE.get() {
        Some(Cause::ApplyLoadedLate)
    } else {
        None
    }
}
