//! Memory for catching the server's report that it has none.
//!
//! pgrx's guard copies an error into the context where it arose. If that context cannot get another block,
//! the copy fails too, again and again, until the server gives up and restarts the cluster. So a block is held
//! back, and freed as such an error is raised.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use pgrx::{PgSqlErrorCode, pg_sys};

/// A context asks for ever smaller blocks, down to a megabyte. These pages are never touched.
const SIZE: usize = 1200 << 10;

static RESERVE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

#[inline]
pub fn fill() {
    if RESERVE.load(Relaxed).is_null() {
        // SAFETY: it may fail, and is then tried again later.
        RESERVE.store(unsafe { libc::malloc(SIZE) }, Relaxed);
    }
}

/// Has the reserve freed if `work` runs out of memory. That takes an error context, which adds no line.
#[inline]
pub(in crate::pg) fn around<T>(work: impl FnOnce() -> T) -> T {
    unsafe extern "C-unwind" fn release(_: *mut c_void) {
        // SAFETY: a message is being made, and the block is ours or null.
        unsafe {
            if super::raw::geterrcode() == PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY as i32 {
                libc::free(RESERVE.swap(null_mut(), Relaxed));
            }
        }
    }
    fill();
    // SAFETY: the entry is on the server's stack only while it is on ours.
    unsafe {
        let previous = pg_sys::error_context_stack;
        let mut entry =
            pg_sys::ErrorContextCallback { previous, callback: Some(release), arg: null_mut() };
        pg_sys::error_context_stack = &raw mut entry;
        scopeguard::defer!(pg_sys::error_context_stack = previous);
        work()
    }
}
