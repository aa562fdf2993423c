//! The server's counts of what this transaction has written. All are 0 without `track_counts`.

use pgrx::pg_sys::{self, Oid};

use crate::pg::sys::version;

pub fn inserted_rows(table: Oid) -> u64 {
    let count = pg_sys::pg_stat_get_xact_tuples_inserted;
    // SAFETY: it takes any OID, and returns a `bigint`.
    unsafe { pgrx::direct_function_call::<i64>(count, &[Some(table.into())]) }.unwrap_or(0) as u64
}

pub struct Written {
    pub table: Oid,
    pub inserted: u64,
    /// With those that were updated or deleted.
    pub rows: u64,
}

/// For each relation, outside any subtransaction. Call once, and last.
pub fn written_tables() -> Vec<Written> {
    let lock = pg_sys::AccessShareLock as pg_sys::LOCKMODE;
    // SAFETY: the entries last until the transaction ends.
    unsafe {
        // The list's head is private in 14. An entry for a catalog that nothing writes goes first.
        let catalog = pg_sys::table_open(pg_sys::AccessMethodRelationId, lock);
        pg_sys::pgstat_count_heap_insert(catalog, 0);
        let first = (*catalog).pgstat_info.as_ref().and_then(|status| status.trans.as_ref());
        pg_sys::table_close(catalog, lock);
        let entries = std::iter::successors(first, |entry| entry.next.as_ref()).skip(1);
        let read = |entry: &pg_sys::PgStat_TableXactStatus| Written {
            table: version::counted_table(&*entry.parent),
            inserted: entry.tuples_inserted as u64,
            rows: (entry.tuples_inserted + entry.tuples_updated + entry.tuples_deleted) as u64,
        };
        entries.map(read).collect()
    }
}
