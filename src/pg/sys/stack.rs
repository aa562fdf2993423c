//! Which of the server's functions are running, by the unwinder that panics use too.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

struct Walk {
    function: usize,
    limit: usize,
    is_found: bool,
}

/// Whether `function` has been called since the frame that holds the address `limit`.
pub fn has_frame_of(function: *const c_void, limit: usize) -> bool {
    unsafe extern "C" fn visit(frame: *mut c_void, walk: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a frame, and our argument. Anything but 0 stops it.
        unsafe {
            let walk = &mut *walk.cast::<Walk>();
            let is_within = _Unwind_GetCFA(frame) <= walk.limit;
            walk.is_found = is_within && _Unwind_GetRegionStart(frame) == walk.function;
            (walk.is_found || !is_within).into()
        }
    }
    let mut walk = Walk { function: function.addr(), limit, is_found: false };
    // SAFETY: it only reads the stack.
    unsafe { _Unwind_Backtrace(visit, (&raw mut walk).cast()) };
    walk.is_found
}
