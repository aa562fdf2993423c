//! Raising errors, and writing to the log.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use pgrx::{PgLogLevel, PgSqlErrorCode, pg_sys};

use super::raw::{self, guarded};
use crate::pg::{Relation, ServerText};

/// An error whose texts are in the database's encoding, which pgrx's own cannot carry.
pub struct Error<'a> {
    pub code: PgSqlErrorCode,
    pub message: &'a [u8],
    pub detail: &'a str,
    pub hint: &'a str,
}

impl<'a> Error<'a> {
    pub fn new(code: PgSqlErrorCode, message: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { code, message: message.as_ref(), detail: "", hint: "" }
    }

    pub fn detail(self, detail: &'a str) -> Self {
        Self { detail, ..self }
    }

    pub fn hint(self, hint: &'a str) -> Self {
        Self { hint, ..self }
    }

    #[cold]
    pub fn raise(self) -> ! {
        let (Self { code, message, detail, hint }, text) = (self, c"%.*s".as_ptr());
        // SAFETY: `ereport`, with arguments that match the formats.
        unsafe {
            guarded(|| {
                raw::errstart(PgLogLevel::ERROR as i32, std::ptr::null());
                raw::errcode(code as i32);
                raw::errmsg(text, message.len() as i32, message.as_ptr());
                if !detail.is_empty() {
                    raw::errdetail(text, detail.len() as i32, detail.as_ptr());
                }
                if !hint.is_empty() {
                    raw::errhint(text, hint.len() as i32, hint.as_ptr());
                }
                raw::errfinish(c"elog.rs".as_ptr(), line!() as i32, c"raise".as_ptr());
            });
        }
        unreachable!("an error does not return")
    }
}

/// Raises a constraint's error. Its name goes into `message`, and `detail` comes with its argument.
///
/// # Safety
/// Each format takes one string at most, and the argument is one if its format takes it.
pub(in crate::pg) unsafe fn raise_violation(
    code: PgSqlErrorCode,
    table: Relation<'_>,
    message: &CStr,
    constraint: &ServerText,
    detail: Option<(&CStr, *const c_char)>,
) -> ! {
    let name = constraint.to_c_string();
    // SAFETY: `ereport`, with arguments that match the formats. The table is open.
    unsafe {
        guarded(|| {
            raw::errstart(PgLogLevel::ERROR as i32, std::ptr::null());
            raw::errcode(code as i32);
            raw::errmsg(message.as_ptr(), name.as_ptr());
            detail.inspect(|&(format, argument)| _ = raw::errdetail(format.as_ptr(), argument));
            raw::errtableconstraint(table.as_ptr(), name.as_ptr());
            raw::errfinish(c"elog.rs".as_ptr(), line!() as i32, c"raise_violation".as_ptr());
        });
    }
    unreachable!("an error does not return")
}

pub fn raise_missing_relation(relation: pg_sys::Oid) -> ! {
    let message = format!("relation with OID {} does not exist", relation.to_u32());
    Error::new(PgSqlErrorCode::ERRCODE_UNDEFINED_TABLE, &message).raise()
}

/// Fails in a read-only transaction and in parallel mode. `command` is for the message.
pub fn prevent_if_unable_to_write(command: &CStr) {
    // SAFETY: both only raise errors.
    unsafe {
        pg_sys::PreventCommandIfReadOnly(command.as_ptr());
        pg_sys::PreventCommandIfParallelMode(command.as_ptr());
    }
}

/// Writes to the server's log, with no statement or context after it.
pub fn log(line: &[u8]) {
    // SAFETY: `ereport`, with arguments that match the format.
    unsafe {
        guarded(|| {
            if raw::errstart(PgLogLevel::LOG as i32, std::ptr::null()) {
                raw::errmsg(c"%.*s".as_ptr(), line.len() as i32, line.as_ptr());
                raw::errhidestmt(true);
                raw::errhidecontext(true);
                raw::errfinish(c"elog.rs".as_ptr(), line!() as i32, c"log".as_ptr());
            }
        });
    }
}

/// Has errors in `work` name a statement, as SPI does for the one that it runs.
#[inline]
pub fn as_statement<T>(text: &CStr, work: impl FnOnce() -> T) -> T {
    unsafe extern "C-unwind" fn describe(text: *mut std::ffi::c_void) {
        // SAFETY: `errcontext`, with the string that was registered.
        unsafe {
            raw::set_errcontext_domain(std::ptr::null());
            raw::errcontext_msg(c"SQL statement \"%s\"".as_ptr(), text);
        }
    }
    // SAFETY: the entry is on the stack only while it lives.
    unsafe {
        let previous = pg_sys::error_context_stack;
        let mut entry = pg_sys::ErrorContextCallback {
            previous,
            callback: Some(describe),
            arg: text.as_ptr() as _,
        };
        pg_sys::error_context_stack = &raw mut entry;
        scopeguard::defer!(pg_sys::error_context_stack = previous);
        work()
    }
}

/// A height in the stack of error contexts.
#[derive(Clone, Copy)]
pub struct ContextDepth(*mut pg_sys::ErrorContextCallback);

impl ContextDepth {
    pub fn here() -> Self {
        // SAFETY: a variable of the backend's only thread.
        Self(unsafe { pg_sys::error_context_stack })
    }

    /// The function that has been called from there, as the context of an error would show it.
    /// Any other line could quote a statement that the user may not see.
    pub fn callee(self) -> Option<ServerText> {
        let top = Self::here().0;
        // SAFETY: the stack's entries are live, and ours is only compared. For one call, a copy of
        // an entry is the whole stack.
        unsafe {
            let mut entries = std::iter::successors(top.as_ref(), |it| it.previous.as_ref());
            let callee = entries.find(|entry| entry.previous == self.0)?;
            let mut alone = pg_sys::ErrorContextCallback { previous: null_mut(), ..*callee };
            pg_sys::error_context_stack = &raw mut alone;
            scopeguard::defer!(pg_sys::error_context_stack = top);
            Some(ServerText::from_allocated(pg_sys::GetErrorContextStack()))
                .filter(|line| line.0.split(|&byte| byte == b' ').nth(1) == Some(b"function"))
        }
    }
}

/// Runs `work`. If that fails for the values that it was given, runs `before` and then raises the
/// error. Such an error leaves no buffer locked, and no read unfinished.
pub fn before_raising_data_error<T>(
    state: &mut T,
    work: impl FnOnce(&mut T),
    before: impl FnOnce(&mut T),
) {
    use PgSqlErrorCode::*;
    use pg_sys::panic::CaughtError;
    let Err(error) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(state))) else {
        return;
    };
    let classes = [
        ERRCODE_DATA_EXCEPTION,
        ERRCODE_FEATURE_NOT_SUPPORTED,
        ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION,
        ERRCODE_PROGRAM_LIMIT_EXCEEDED,
        ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION,
    ];
    if let Some(CaughtError::PostgresError(report)) = error.downcast_ref()
        && classes.iter().any(|&class| class as i32 == report.sql_error_code() as i32 & 0xfff)
    {
        before(state);
    }
    std::panic::resume_unwind(error)
}

/// Raises the error of `palloc`. It is only a panic until it reaches the server, so any thread may.
pub fn raise_out_of_memory(size: usize) -> ! {
    let code = PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY;
    let error = pg_sys::panic::ErrorReport::new(code, "out of memory", "raise_out_of_memory");
    std::panic::panic_any(error.set_detail(format!("Failed on request of size {size}.")))
}
