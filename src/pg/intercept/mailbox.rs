//! The entry in a worker's map of the publisher's tables at which [parcels](Parcel) arrive.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgrx::pg_sys::{self, LOCKMODE};

use crate::pg::sys::raw::{self, guarded};
use crate::pg::version;
use crate::pg::version::replication::{CAN_DISPATCH, is_handling_message};
use crate::replication::{MAILBOX, MAILBOX_TABLE, Parcel};

thread_local! {
    /// The server never removes an entry, and changes one in place.
    static ENTRY: Cell<*mut raw::LogicalRepRelMapEntry> = const { Cell::new(null_mut()) };
}

#[inline]
pub fn is_open() -> bool {
    !ENTRY.get().is_null()
}

/// Call in each of a worker's transactions, from its start on. That way the entry is made before any message is read.
pub fn open() {
    static IS_TOO_LATE: AtomicBool = AtomicBool::new(false);
    let lock = pg_sys::AccessShareLock as LOCKMODE;
    // SAFETY: the server copies the description, and opens a catalog for it.
    unsafe {
        if CAN_DISPATCH
            && !raw::MySubscription.is_null()
            && !IS_TOO_LATE.swap(true, Relaxed)
            && version::may_use_schema(pg_sys::PG_CATALOG_NAMESPACE.into())
        {
            let mut empty = pg_sys::LogicalRepRelation {
                remoteid: MAILBOX,
                nspname: c"pg_catalog".as_ptr().cast_mut(),
                relname: MAILBOX_TABLE.as_ptr().cast_mut(),
                ..Default::default()
            };
            ENTRY.set(guarded(|| {
                raw::logicalrep_relmap_update(&mut empty);
                let entry = raw::logicalrep_rel_open(MAILBOX, lock);
                raw::logicalrep_rel_close(entry, lock);
                entry
            }));
        }
    }
}

/// Runs `read` on the name of the table's column, if it has one, and removes that.
#[inline]
fn empty<T>(read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    // SAFETY: the server has allocated the name and both arrays, and frees none of them for a table with no column.
    unsafe {
        let table = &mut ENTRY.get().as_mut().filter(|it| it.remoterel.natts == 1)?.remoterel;
        let result = read(CStr::from_ptr(*table.attnames).to_bytes());
        table.natts = 0;
        let allocated = [(*table.attnames).cast(), table.attnames.cast(), table.atttyps.cast()];
        allocated.into_iter().for_each(|it| pg_sys::pfree(it));
        Some(result)
    }
}

/// Call whenever the server looks a schema up.
#[inline]
pub(super) fn take() -> Option<Parcel> {
    is_handling_message()
        .then(|| empty(|name| Parcel::of_name(name).expect("a parcel is whole")))?
}

/// Call between messages. A leader also reads the parcels that it passes on, and those of a transaction that it skips.
#[inline]
pub fn discard() {
    empty(|_| ());
}
