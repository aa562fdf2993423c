//! The state of this backend and its transaction.

use pgrx::pg_sys::{self, Oid};

use crate::pg::sys::raw;
use crate::pg::version;

pub fn process_id() -> i32 {
    // SAFETY: set once, when the process starts.
    unsafe { pg_sys::MyProcPid }
}

pub fn database() -> Oid {
    // SAFETY: set once, when the backend connects.
    unsafe { pg_sys::MyDatabaseId }
}

/// The role that `pg_stat_activity` shows for this backend.
pub fn login_role() -> Oid {
    // SAFETY: set before a backend or worker runs any command.
    unsafe { pg_sys::GetSessionUserId() }
}

/// The rule of `pg_stat_activity`: whether the current role may see what `role` is doing.
pub fn may_watch(role: Oid) -> bool {
    // SAFETY: catalog lookups that accept any OID.
    unsafe {
        let read_all = Oid::from(pg_sys::ROLE_PG_READ_ALL_STATS);
        [read_all, role].iter().any(|&held| pg_sys::has_privs_of_role(pg_sys::GetUserId(), held))
    }
}

/// If so, a read past the end of a file leaves an empty page in the cache.
pub(in crate::pg) fn zeroes_damaged_pages() -> bool {
    // SAFETY: a setting, read on the backend's only thread.
    unsafe { pg_sys::zero_damaged_pages }
}

pub(in crate::pg) fn wal_level() -> pg_sys::WalLevel::Type {
    // SAFETY: a setting that is fixed when the server starts.
    unsafe { pg_sys::wal_level as pg_sys::WalLevel::Type }
}

pub(in crate::pg) fn compresses_images() -> bool {
    // SAFETY: a setting, read on the backend's only thread. It is a boolean in 14.
    i64::from(unsafe { pg_sys::wal_compression }) != 0
}

pub(in crate::pg) fn acts_as_replica() -> bool {
    // SAFETY: a setting, read on the backend's only thread.
    unsafe { pg_sys::SessionReplicationRole as u32 == pg_sys::SESSION_REPLICATION_ROLE_REPLICA }
}

/// In bytes.
pub fn maintenance_work_mem() -> usize {
    // SAFETY: a setting, read on the backend's only thread.
    unsafe { pg_sys::maintenance_work_mem as usize * 1024 }
}

/// In bytes.
pub fn min_parallel_table_scan_size() -> u64 {
    // SAFETY: a setting, read on the backend's only thread.
    unsafe { pg_sys::min_parallel_table_scan_size as u64 * u64::from(pg_sys::BLCKSZ) }
}

pub fn is_standby() -> bool {
    // SAFETY: reads shared memory.
    unsafe { pg_sys::RecoveryInProgress() }
}

pub fn has_replication_origin() -> bool {
    // SAFETY: a variable of the backend's only thread.
    unsafe { pg_sys::replorigin_session_origin != 0 }
}

/// Whether this process applies changes for a subscription.
#[inline]
pub fn is_apply_worker() -> bool {
    // SAFETY: only compares a pointer with null.
    unsafe { !crate::pg::sys::raw::MyLogicalRepWorker.is_null() }
}

pub fn is_parallel_apply_worker() -> bool {
    version::is_parallel_apply_worker()
}

/// Microseconds since PostgreSQL's epoch.
pub fn statement_start() -> i64 {
    // SAFETY: reads a variable.
    unsafe { pg_sys::GetCurrentStatementStartTimestamp() }
}

/// The time now, in microseconds since PostgreSQL's epoch.
#[inline]
pub fn clock() -> i64 {
    // Without `pg_sys`'s guard, as every UPDATE asks.
    // SAFETY: it cannot fail.
    unsafe { raw::GetCurrentTimestamp() }
}

/// What this backend has written, and its workers that have ended.
#[inline]
pub fn wal_usage() -> pg_sys::WalUsage {
    // SAFETY: a variable of the backend's only thread.
    unsafe { pg_sys::pgWalUsage }
}

/// The one in `pg_stat_activity`, or 0.
pub fn query_id() -> i64 {
    // SAFETY: reads this backend's own entry.
    unsafe { pg_sys::pgstat_get_my_query_id() as _ }
}

pub fn encoding() -> i32 {
    // SAFETY: reads a variable.
    unsafe { pg_sys::GetDatabaseEncoding() }
}
