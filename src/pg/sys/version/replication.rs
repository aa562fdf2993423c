//! The differences in logical replication's workers.

use std::ffi::{CStr, c_char};

use pgrx::pg_sys::*;

use crate::pg::sys::raw;

/// Whether an extension can hand the server one message, which it must for any change of a parcel.
pub const CAN_DISPATCH: bool = !cfg!(any(feature = "pg14", feature = "pg15"));
/// Whether a duplicate key is reported as a conflict.
pub const REPORTS_CONFLICTS: bool = cfg!(feature = "pg18");

pub fn is_parallel_apply_worker() -> bool {
    by_version! {
        "pg14" | "pg15" => { false }
        _ => { unsafe { IsLogicalParallelApplyWorker() } }
    }
}

/// Whether this worker is in a message's own code, and not in a hook for a setting or the like.
pub fn is_handling_message() -> bool {
    by_version! {
        "pg14" | "pg15" => { false }
        _ => { unsafe { CurrentMemoryContext == raw::ApplyMessageContext && ActiveSnapshotSet() } }
    }
}

/// `apply_dispatch`, on a server that [has it](CAN_DISPATCH).
pub unsafe fn dispatch(_message: &mut StringInfoData) {
    by_version! {
        "pg14" | "pg15" => { unreachable!("no parcel is carried") }
        _ => { unsafe { raw::guarded(|| raw::apply_dispatch(_message)) } }
    }
}

/// Where the transaction ends that ALTER SUBSCRIPTION ... SKIP has named, or 0.
pub fn skipped_lsn(_subscription: &raw::Subscription) -> XLogRecPtr {
    by_version! {
        "pg14" => { 0 }
        _ => { _subscription.skiplsn }
    }
}

/// Runs `work` as the role that applies changes to a table of `_owner`. After an error the abort ends that.
pub unsafe fn as_applier<T>(_owner: Oid, work: impl FnOnce() -> T) -> T {
    by_version! {
        "pg14" | "pg15" => { work() }
        _ => { unsafe {
            if (*raw::MySubscription).runasowner {
                return work();
            }
            let mut context = std::mem::zeroed();
            raw::guarded(|| raw::SwitchToUntrustedUser(_owner, &mut context));
            let result = work();
            raw::guarded(|| raw::RestoreUserContext(&mut context));
            result
        } }
    }
}

/// Whether the server would log that another origin has written this row.
pub unsafe fn is_of_other_origin(_row: *mut TupleTableSlot) -> bool {
    by_version! {
        "pg18" => { unsafe {
            let (mut id, mut origin, mut time) = Default::default();
            raw::guarded(|| raw::GetTupleTransactionInfo(_row, &mut id, &mut origin, &mut time))
                && origin != replorigin_session_origin
        } }
        _ => { false }
    }
}

/// What the context of an apply worker's error says.
#[cfg_attr(feature = "pg14", expect(dead_code, reason = "it names only a column"))]
pub struct ApplyContext<'a> {
    pub origin: &'a CStr,
    pub action: &'a CStr,
    pub table: [*const c_char; 2],
    /// Null outside a column's input function.
    pub column: *const c_char,
    pub transaction: u32,
    pub finish_lsn: XLogRecPtr,
}

/// `apply_error_callback`. These are the server's own formats, which it translates.
pub unsafe fn describe_apply(context: &ApplyContext<'_>) {
    let ApplyContext { table: [schema, table], column, .. } = *context;
    unsafe { raw::set_errcontext_domain(std::ptr::null()) };
    by_version! {
        "pg14" => {
            if !column.is_null() {
                let format = c"processing remote data for replication target relation \"%s.%s\" column \"%s\"";
                unsafe { raw::errcontext_msg(format.as_ptr(), schema, table, column) };
            }
        }
        _ => {
            macro_rules! format_with {
                ($column:literal, $finish:literal) => {
                    concat!(
                        "processing remote data for replication origin \"%s\" during message type \"%s\" ",
                        "for replication target relation \"%s.%s\"", $column, " in transaction %u", $finish, "\0"
                    ).as_ptr().cast()
                };
            }
            let (origin, action, id) = (context.origin.as_ptr(), context.action.as_ptr(), context.transaction);
            let (high, low) = ((context.finish_lsn >> 32) as u32, context.finish_lsn as u32);
            let format = match (column.is_null(), context.finish_lsn) {
                (true, 0) => format_with!("", ""),
                (true, _) => format_with!("", ", finished at %X/%X"),
                (false, 0) => format_with!(" column \"%s\"", ""),
                (false, _) => format_with!(" column \"%s\"", ", finished at %X/%X"),
            };
            match column.is_null() {
                true => unsafe { raw::errcontext_msg(format, origin, action, schema, table, id, high, low) },
                false => unsafe { raw::errcontext_msg(format, origin, action, schema, table, column, id, high, low) },
            };
        }
    }
}
