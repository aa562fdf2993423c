//! Raising errors.

use std::ffi::{CStr, c_char};

use pgrx::{PgLogLevel, PgSqlErrorCode};

use super::raw::guarded;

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
        unsafe extern "C-unwind" {
            fn errstart(level: i32, domain: *const c_char) -> bool;
            fn errcode(code: i32) -> i32;
            fn errmsg(format: *const c_char, ...) -> i32;
            fn errdetail(format: *const c_char, ...) -> i32;
            fn errhint(format: *const c_char, ...) -> i32;
            fn errfinish(file: *const c_char, line: i32, function: *const c_char);
        }
        let (Self { code, message, detail, hint }, text) = (self, c"%.*s".as_ptr());
        // SAFETY: `ereport`, with arguments that match the formats.
        unsafe {
            guarded(|| {
                errstart(PgLogLevel::ERROR as i32, std::ptr::null());
                errcode(code as i32);
                errmsg(text, message.len() as i32, message.as_ptr());
                if !detail.is_empty() {
                    errdetail(text, detail.len() as i32, detail.as_ptr());
                }
                if !hint.is_empty() {
                    errhint(text, hint.len() as i32, hint.as_ptr());
                }
                errfinish(c"elog.rs".as_ptr(), line!() as i32, c"raise".as_ptr());
            });
        }
        unreachable!("an error does not return")
    }
}

/// Fails in a read-only transaction and in parallel mode. `command` is for the message.
pub fn prevent_if_unable_to_write(command: &CStr) {
    // SAFETY: both only raise errors.
    unsafe {
        pgrx::pg_sys::PreventCommandIfReadOnly(command.as_ptr());
        pgrx::pg_sys::PreventCommandIfParallelMode(command.as_ptr());
    }
}
