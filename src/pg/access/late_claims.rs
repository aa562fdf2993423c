//! Claiming a row's keys later than stock would, beside other transactions.
//!
//! Until its claim, nobody waits for such a key. So another writer can take it, and then wait for a
//! later key or row of ours. In stock one of the two would have waited at the first key, and the
//! slower one would have failed there. We were the slower one, so we break the deadlock, with the
//! error that stock gives for a duplicate.
//!
//! The server's victim is whoever looks for a deadlock first, and each waiter looks once, after
//! `deadlock_timeout`. So we look as soon as we wait, and again every few milliseconds.

use std::ffi::c_int;
use std::panic::AssertUnwindSafe;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgrx::PgSqlErrorCode::*;
use pgrx::{PgTryBuilder, pg_sys};

use super::index::{IndexValues, OpenIndex};
use crate::pg::sys::elog;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{IndexedTable, Recheck, Relation, Slot, version};

const MILLISECONDS_BETWEEN_LOOKS: c_int = 10;
static TIMEOUT: OnceLock<raw::TimeoutId::Type> = OnceLock::new();
static IS_CLAIMING: AtomicBool = AtomicBool::new(false);

/// Runs in the server's handler for its alarm signal.
extern "C-unwind" fn look_again() {
    if let Some(&timeout) = TIMEOUT.get().filter(|_| IS_CLAIMING.load(Relaxed)) {
        // SAFETY: both are safe in that handler, which reads its list of timeouts anew afterwards.
        unsafe {
            raw::CheckDeadLockAlert();
            raw::enable_timeout_after(timeout, MILLISECONDS_BETWEEN_LOOKS);
        }
    }
}

/// `None` if `claim` has waited for a transaction that waits for us. The caller must then [`lose`].
pub(super) fn unless_deadlocked<T>(claim: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: settings and timeouts of the backend's only thread. The settings get their values
    // back on every way out. A lock's waiter holds no buffer lock, and has left the queue by the
    // time that it reports a deadlock.
    unsafe {
        let register =
            || guarded(|| raw::RegisterTimeout(raw::TimeoutId::USER_TIMEOUT, Some(look_again)));
        let timeout = *TIMEOUT.get_or_init(register);
        let settings = (pg_sys::DeadlockTimeout, pg_sys::log_lock_waits);
        (pg_sys::DeadlockTimeout, pg_sys::log_lock_waits) = (0, false);
        IS_CLAIMING.store(true, Relaxed);
        scopeguard::defer! {
            IS_CLAIMING.store(false, Relaxed);
            (pg_sys::DeadlockTimeout, pg_sys::log_lock_waits) = settings;
        }
        if !raw::get_timeout_active(timeout) {
            raw::enable_timeout_after(timeout, MILLISECONDS_BETWEEN_LOOKS);
        }
        PgTryBuilder::new(AssertUnwindSafe(|| Some(claim())))
            .catch_when(ERRCODE_T_R_DEADLOCK_DETECTED, |_| None)
            .execute()
    }
}

/// Raises the error of `_bt_check_unique`, or that of an exclusion constraint.
pub(super) fn lose(table: Relation<'_>, entry: &IndexValues<'_>) -> ! {
    let (index, (values, nulls)) = (entry.index, entry.as_ptrs());
    // SAFETY: the key is null if the user may not see it. These are the server's own formats, which
    // it translates, and each takes one string at most.
    unsafe {
        let key = pg_sys::BuildIndexValueDescription(index.relation, values, nulls);
        let (code, message, detail) = match index.is_exclusion() {
            false => (
                ERRCODE_UNIQUE_VIOLATION,
                c"duplicate key value violates unique constraint \"%s\"",
                (!key.is_null()).then_some(c"Key %s already exists."),
            ),
            true => (
                ERRCODE_EXCLUSION_VIOLATION,
                c"conflicting key value violates exclusion constraint \"%s\"",
                Some(c"Key conflicts with existing key."),
            ),
        };
        elog::raise_violation(
            code,
            table,
            message,
            &index.name(),
            detail.map(|it| (it, key.cast_const())),
        )
    }
}

impl IndexedTable<'_> {
    /// Adds a row to each ready index, later than stock would. It may wait, and loses any deadlock.
    pub fn insert_late_entries(self, stored: &mut Slot<'_>) -> Recheck {
        let ready = || self.indexes().filter(|index| index.is_ready());
        if !ready().any(OpenIndex::claims_keys) {
            return self.insert_entries(stored);
        }
        // One index at a time, to know which one has met a deadlock.
        let (indexes, mut recheck) = (Vec::from_iter(ready()), Recheck::NONE);
        indexes.iter().for_each(|index| index.set_ready(false));
        for &index in &indexes {
            index.set_ready(true);
            let mut insert = || self.insert_entries(stored);
            match if index.claims_keys() { unless_deadlocked(insert) } else { Some(insert()) } {
                Some(more) => recheck.append(more),
                None => self.with_values(index, stored, |values| lose(self.table(), values)),
            }
            index.set_ready(false);
        }
        indexes.iter().for_each(|index| index.set_ready(true));
        recheck
    }
}

impl Relation<'_> {
    /// Whether another transaction has locked it for writing. Our own workers and VACUUM do not count.
    pub(crate) fn has_other_writers(self) -> bool {
        if self.is_temporary() {
            return false;
        }
        let tag = pg_sys::LOCKTAG {
            locktag_field1: self.data().rd_lockInfo.lockRelId.dbId.to_u32(),
            locktag_field2: self.oid().to_u32(),
            locktag_type: pg_sys::LockTagType::LOCKTAG_RELATION as u8,
            locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
            ..Default::default()
        };
        // SAFETY: it returns a new array, of so many transactions.
        let count_conflicts = |mode: u32| unsafe {
            let mut count = 0;
            let holders = pg_sys::GetLockConflicts(&tag, mode as pg_sys::LOCKMODE, &mut count);
            let all = std::slice::from_raw_parts(holders, count as usize);
            let others = all.iter().filter(|&&holder| !version::is_own_worker(holder)).count();
            pg_sys::pfree(holders.cast());
            others
        };
        // Only a writer's lock conflicts with the first mode, and not with the second.
        let holders = count_conflicts(pg_sys::ShareLock);
        holders > 0 && holders > count_conflicts(pg_sys::ShareUpdateExclusiveLock)
    }
}
