//! The server's counts of what this transaction has written. All are 0 without `track_counts`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgrx::pg_sys::{self, Oid};

use crate::pg::sys::memory;
use crate::pg::{nodes, version};

pub fn inserted_rows(table: Oid) -> u64 {
    let count = pg_sys::pg_stat_get_xact_tuples_inserted;
    // SAFETY: it takes any OID, and returns a `bigint`.
    unsafe { pgrx::direct_function_call::<i64>(count, &[Some(table.into())]) }.unwrap_or(0) as u64
}

pub struct Written {
    pub table: Oid,
    pub deleted: u64,
    /// With those that were inserted or updated.
    pub rows: u64,
}

/// For each relation, outside any subtransaction.
pub fn written_tables() -> Vec<Written> {
    // SAFETY: the server gives the entry that it makes for a first row the others as its successors.
    // It reads nothing else of the relation. Our counts last as long as the transaction's, and are
    // for a catalog that nothing writes, in case the transaction is prepared.
    unsafe {
        let counts = memory::within(pg_sys::TopTransactionContext, || {
            nodes::allocate(pg_sys::PgStat_TableStatus::default())
        });
        *version::counted_table(&mut *counts) = pg_sys::AccessMethodRelationId;
        let mut relation = pg_sys::RelationData { pgstat_info: counts, ..Default::default() };
        pg_sys::pgstat_count_heap_insert(&mut relation, 0);
        let entries =
            std::iter::successors((*(*counts).trans).next.as_ref(), |it| it.next.as_ref());
        let read = |entry: &pg_sys::PgStat_TableXactStatus| Written {
            table: *version::counted_table(&mut *entry.parent),
            deleted: entry.tuples_deleted as u64,
            rows: (entry.tuples_inserted + entry.tuples_updated + entry.tuples_deleted) as u64,
        };
        entries.map(read).collect()
    }
}

/// Whether `track_counts` has been off since [`forget_gaps`].
static HAS_GAP: AtomicBool = AtomicBool::new(true);

/// From now on, notices when `track_counts` is turned off, however briefly.
pub fn watch_for_gaps() {
    extern "C-unwind" fn assigned(is_on: bool, _: *mut std::ffi::c_void) {
        HAS_GAP.fetch_or(!is_on, Relaxed);
    }
    // SAFETY: the setting is a boolean, whose record is never freed. The server gives it no hook.
    unsafe {
        let setting = version::find_setting(c"track_counts").cast::<pg_sys::config_bool>();
        if (*setting).assign_hook.is_none() {
            (*setting).assign_hook = Some(assigned);
            forget_gaps();
        }
    }
}

/// Call between transactions.
pub fn forget_gaps() {
    // SAFETY: a setting, read on the backend's only thread.
    HAS_GAP.store(!unsafe { pg_sys::pgstat_track_counts }, Relaxed);
}

/// [`written_tables`], unless some writes may not have been counted.
pub fn all_written_tables() -> Option<Vec<Written>> {
    (!HAS_GAP.load(Relaxed)).then(written_tables)
}
