//! The steps of a subscription's worker, for a run of changes to one table.
//!
//! | What `apply_handle_insert` and `apply_handle_update` do for a change | For a run |
//! |---|---|
//! | Ignore it under SKIP, or pass a streamed one on | The caller asks [`is_skipped`], or the server has done both for the parcel |
//! | Start the transaction, and a parallel worker's savepoint | Needless: the server has, for the run's first change |
//! | Open the table, and ignore it unless it is synchronized | Once, in [`Mapping::of`] |
//! | Take a snapshot, become the table's owner, and name the change in errors | For each parcel, in [`AppliedTable::enter`] |
//! | Make an executor state, route the row and open the indexes | Once for the table, and once for each partition |
//! | Convert the values, and compute local defaults | Kept, in `row` |
//! | Check the role's privileges and row security | Once for each partition. Where they fail, the server takes the change |
//! | Find and lock the row, and report a conflict over it | Kept, in `simple`. The server takes a change that has one |
//! | Check, store and index the row, and report a duplicate | Kept: the server's own functions |
//! | Fire row triggers | Needless: the server takes the changes of a table with any that fire |
//! | Start a new command | Kept for a row that is stored at once. Nothing looks for one that waits |

mod mapping;
mod row;
mod simple;
mod table;

pub use mapping::Mapping;
use pgrx::pg_sys::{self, Oid};
pub use row::RemoteRows;
pub use simple::SimpleTarget;
pub use table::AppliedTable;

use crate::pg::sys::raw::{self, getters};
use crate::pg::version::replication as version;
use crate::replication::Transaction;
pub use version::{CAN_DISPATCH, is_parallel_apply_worker};

getters! {
    /// The table that this worker is to copy, if it is that kind of worker.
    pub fn synchronized_table() -> Option<Oid> =
        raw::MyLogicalRepWorker.as_ref().map(|it| it.relid).filter(|&it| it != Oid::INVALID);
    pub fn has_temp_file_limit() -> bool = pg_sys::temp_file_limit >= 0;
}

/// Whether the server may be ignoring a transaction's changes.
#[inline]
pub fn is_skipped(transaction: Transaction) -> bool {
    // SAFETY: it is null or the worker's, and is replaced only by the server's own loop.
    let subscription = unsafe { raw::MySubscription.as_ref() };
    subscription.is_none_or(|it| version::skipped_lsn(it) == transaction.finish_lsn)
}

/// Has the server handle a message with no header, from inside the one that has [carried](crate::replication::Parcel) it.
pub fn dispatch(message: &mut [u8]) {
    assert!(version::is_handling_message());
    let (data, len) = (message.as_mut_ptr().cast(), message.len() as i32);
    // SAFETY: it only reads the message. The outer one has no table open yet, and no executor state.
    unsafe { version::dispatch(&mut pg_sys::StringInfoData { data, len, maxlen: 0, cursor: 0 }) }
}

/// Hears of changes to the catalogs, as the server does for each change when it locks an index.
pub fn accept_invalidations() {
    // SAFETY: callers are in a transaction.
    unsafe { pg_sys::AcceptInvalidationMessages() }
}
