//! The state of this backend and its transaction.

use pgrx::pg_sys::{self, Oid};

use crate::pg::sys::raw::{self, getters};

getters! {
    pub fn process_id() -> i32 = pg_sys::MyProcPid;
    pub fn database() -> Oid = pg_sys::MyDatabaseId;
    /// The role that `pg_stat_activity` shows for this backend.
    pub fn login_role() -> Oid = pg_sys::GetSessionUserId();
    /// If so, a read past the end of a file leaves an empty page in the cache.
    pub(in crate::pg) fn zeroes_damaged_pages() -> bool = pg_sys::zero_damaged_pages;
    pub(in crate::pg) fn wal_level() -> pg_sys::WalLevel::Type =
        pg_sys::wal_level as pg_sys::WalLevel::Type;
    pub(in crate::pg) fn acts_as_replica() -> bool =
        pg_sys::SessionReplicationRole as u32 == pg_sys::SESSION_REPLICATION_ROLE_REPLICA;
    /// In bytes.
    pub fn min_parallel_table_scan_size() -> u64 =
        pg_sys::min_parallel_table_scan_size as u64 * u64::from(pg_sys::BLCKSZ);
    /// `maintenance_work_mem` in bytes.
    pub fn maintenance_memory() -> usize = pg_sys::maintenance_work_mem as usize * 1024;
    /// False while a connection is being set up.
    pub fn has_statement() -> bool = !pg_sys::debug_query_string.is_null();
    pub fn is_standby() -> bool = pg_sys::RecoveryInProgress();
    pub fn has_replication_origin() -> bool = pg_sys::replorigin_session_origin != 0;
    /// Whether this process applies changes for a subscription.
    pub fn is_apply_worker() -> bool = !raw::MyLogicalRepWorker.is_null();
    /// Microseconds since PostgreSQL's epoch.
    pub fn statement_start() -> i64 = pg_sys::GetCurrentStatementStartTimestamp();
    /// The time now, in microseconds since PostgreSQL's epoch.
    pub fn clock() -> i64 = raw::GetCurrentTimestamp();
    /// What this backend has written, and its workers that have ended.
    pub fn wal_usage() -> pg_sys::WalUsage = pg_sys::pgWalUsage;
    /// How often this backend has asked for a page.
    pub fn pages_read() -> i64 = {
        let it = pg_sys::pgBufferUsage;
        it.shared_blks_hit + it.shared_blks_read + it.local_blks_hit + it.local_blks_read
    };
    /// The one in `pg_stat_activity`, or 0.
    pub fn query_id() -> i64 = pg_sys::pgstat_get_my_query_id() as _;
    pub fn encoding() -> i32 = pg_sys::GetDatabaseEncoding();
}

/// The rule of `pg_stat_activity`: whether the current role may see what `role` is doing.
pub fn may_watch(role: Oid) -> bool {
    // SAFETY: catalog lookups that accept any OID.
    unsafe {
        let read_all = Oid::from(pg_sys::ROLE_PG_READ_ALL_STATS);
        [read_all, role].iter().any(|&held| pg_sys::has_privs_of_role(pg_sys::GetUserId(), held))
    }
}
