//! The current transaction and its subtransactions.

use pgrx::PgTryBuilder;
use pgrx::pg_sys::{self, errcodes::PgSqlErrorCode};

use crate::pg::sys::raw::{self, getters, guarded};
use crate::pg::version;

/// The id of the outermost subtransaction, which is the transaction itself.
pub const TOP_SUBTRANSACTION: u32 = 1;

getters! {
    /// Ids grow as a transaction goes on.
    pub fn subtransaction() -> u32 = raw::GetCurrentSubTransactionId();
    /// That of the whole transaction, or 0 if it has written nothing.
    pub fn full_id() -> u64 = pg_sys::GetTopFullTransactionIdIfAny().value;
    /// Microseconds since PostgreSQL's epoch.
    pub fn start() -> i64 = pg_sys::GetCurrentTransactionStartTimestamp();
    pub fn in_transaction() -> bool = pg_sys::IsTransactionState();
    /// Whether the current subtransaction has written anything.
    pub fn has_id() -> bool =
        pg_sys::GetCurrentTransactionIdIfAny() != pg_sys::InvalidTransactionId;
    fn isolation_level() -> u32 = pg_sys::XactIsoLevel as u32;
}

/// Tells the current subtransaction from every other in this backend's life.
#[inline]
pub fn identity() -> (u32, u32) {
    (version::local_transaction_id(), subtransaction())
}

pub enum Status {
    Committed,
    Aborted,
}

/// `None` while it is open, and once the server has forgotten it.
pub fn status(full_id: u64) -> Option<Status> {
    let arguments = [Some(full_id.into())];
    // SAFETY: it takes an `xid8`, and returns text or null.
    let text = unsafe { pgrx::direct_function_call::<String>(pg_sys::pg_xact_status, &arguments) };
    match text?.as_str() {
        "committed" => Some(Status::Committed),
        "aborted" => Some(Status::Aborted),
        _ => None,
    }
}

/// `CommandCounterIncrement`, except in parallel mode, where nothing is deleted.
pub fn start_next_command() {
    // SAFETY: callers are in a transaction.
    unsafe {
        if !pg_sys::IsInParallelMode() {
            pg_sys::CommandCounterIncrement();
        }
    }
}

/// Starts the next command, if this transaction has written in the current one, and returns its id.
/// Not for parallel mode.
#[inline]
pub fn fresh_command() -> u32 {
    // Under one guard, as this is asked for every check of a foreign key.
    // SAFETY: callers are in a transaction.
    unsafe {
        guarded(|| {
            raw::CommandCounterIncrement();
            raw::GetCurrentCommandId(false)
        })
    }
}

/// Runs `work` with a snapshot set, as storing a TOAST value requires.
pub fn with_snapshot<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: callers are in a transaction. After an error, its abort pops the snapshot.
    unsafe {
        if pg_sys::ActiveSnapshotSet() {
            return work();
        }
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = work();
        pg_sys::PopActiveSnapshot();
        result
    }
}

/// Undoes `work` if it fails. A cancel or a timeout is raised again.
pub fn succeeds_in_subtransaction(work: impl FnOnce()) -> bool {
    // SAFETY: the steps are those of a PL/pgSQL EXCEPTION block. `work` calls only the server,
    // so whatever it throws is on the server's error stack.
    unsafe {
        let (memory, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        pg_sys::CurrentMemoryContext = memory;
        let attempt = std::panic::AssertUnwindSafe(|| {
            work();
            pg_sys::ReleaseCurrentSubTransaction();
            None
        });
        let error =
            PgTryBuilder::new(attempt).catch_others(|_| Some(pg_sys::CopyErrorData())).execute();
        if error.is_some() {
            pg_sys::RollbackAndReleaseCurrentSubTransaction();
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (memory, owner);
        if let Some(error) = error
            && (*error).sqlerrcode == PgSqlErrorCode::ERRCODE_QUERY_CANCELED as i32
        {
            pg_sys::ReThrowError(error);
        }
        error.is_none()
    }
}

#[inline]
pub fn uses_transaction_snapshot() -> bool {
    isolation_level() >= pg_sys::XACT_REPEATABLE_READ
}

pub fn is_serializable() -> bool {
    isolation_level() == pg_sys::XACT_SERIALIZABLE
}

pub fn is_in_trigger() -> bool {
    // SAFETY: it takes no arguments, and only reads a counter.
    unsafe { pg_sys::pg_trigger_depth(std::ptr::null_mut()).value() != 0 }
}
