//! Opening a relation for the length of a closure. After an error the abort closes it.

use pgrx::pg_sys::{self, LOCKMODE, Oid};

use crate::pg::Relation;
use crate::pg::sys::elog;

/// # Safety
/// `relation` has just been opened, or is null.
#[inline]
unsafe fn lend<T>(relation: pg_sys::Relation, work: impl FnOnce(Relation<'_>) -> T) -> Option<T> {
    // SAFETY: it stays open until `work` has returned. Closing it keeps any lock.
    (!relation.is_null()).then(|| unsafe {
        let value = work(Relation::from_raw(relation));
        pg_sys::RelationClose(relation);
        value
    })
}

/// Takes a RowExclusiveLock on a table, until the transaction ends. A missing one is an error.
pub fn for_writing<T>(table: Oid, work: impl FnOnce(Relation<'_>) -> T) -> T {
    // SAFETY: it accepts any OID.
    let value =
        unsafe { lend(pg_sys::table_open(table, pg_sys::RowExclusiveLock as LOCKMODE), work) };
    value.expect("it was opened")
}

/// Takes an AccessShareLock on any kind of relation, until the transaction ends. `None` if it has
/// been dropped.
pub fn for_reading<T>(relation: Oid, work: impl FnOnce(Relation<'_>) -> T) -> Option<T> {
    // SAFETY: it accepts any OID.
    unsafe { lend(pg_sys::try_relation_open(relation, pg_sys::AccessShareLock as LOCKMODE), work) }
}

/// For a relation that this transaction has locked, or is creating. `None` if it has been dropped.
#[inline]
pub fn if_present<T>(relation: Oid, work: impl FnOnce(Relation<'_>) -> T) -> Option<T> {
    // SAFETY: it accepts any OID.
    unsafe { lend(pg_sys::RelationIdGetRelation(relation), work) }
}

/// For a relation that this transaction has locked. A missing one is an error.
pub fn locked<T>(relation: Oid, work: impl FnOnce(Relation<'_>) -> T) -> T {
    if_present(relation, work).unwrap_or_else(|| elog::raise_missing_relation(relation))
}
