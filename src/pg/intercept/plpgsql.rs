//! Hearing of calls to a PL/pgSQL function that was replaced after it was looked up.
//!
//! The server asks whether a function's calls pass the function hook only when it looks the function
//! up. PL/pgSQL compiles a new source at the very next call. So once any function has changed, a
//! plugin of PL/pgSQL reports every call.

use pgrx::pg_sys::{self, Datum, PLpgSQL_plugin};

use crate::pg::intercept::hooks::Hooks;
use crate::pg::sys::raw::called_by_server;

/// PL/pgSQL writes some of its own functions into it.
// SAFETY: all its fields are optional functions.
static mut PLUGIN: PLpgSQL_plugin = unsafe { std::mem::zeroed() };

/// Where PL/pgSQL looks for its plugin.
static mut VARIABLE: *mut *mut PLpgSQL_plugin = std::ptr::null_mut();

/// # Safety
/// Call once, when the library is loaded.
pub(in crate::pg) unsafe fn install<H: Hooks>() {
    let functions = pg_sys::SysCacheIdentifier::PROCOID as i32;
    // SAFETY: a backend has one thread. The variable is never freed, nor the library unloaded.
    unsafe {
        PLUGIN.func_setup = Some(function_starts::<H>);
        VARIABLE = pg_sys::find_rendezvous_variable(c"PLpgSQL_plugin".as_ptr()).cast();
        pg_sys::CacheRegisterSyscacheCallback(functions, Some(function_changed), 0.into());
    }
}

/// PL/pgSQL has room for only one plugin. If this is true, ours will hear nothing.
pub fn has_other_plugin() -> bool {
    // SAFETY: the variable is null until `install` has found it.
    unsafe { VARIABLE.as_ref().is_some_and(|&it| !it.is_null() && it != &raw mut PLUGIN) }
}

unsafe extern "C-unwind" fn function_changed(_: Datum, _: i32, _: u32) {
    // SAFETY: `install` has found the variable. PL/pgSQL reads it anew at each use.
    unsafe {
        if (*VARIABLE).is_null() {
            *VARIABLE = &raw mut PLUGIN;
        }
    }
}

unsafe extern "C-unwind" fn function_starts<H: Hooks>(
    _: *mut pg_sys::PLpgSQL_execstate,
    function: *mut pg_sys::PLpgSQL_function,
) {
    if H::watches_readers() {
        // SAFETY: PL/pgSQL passes the function that it is about to run.
        unsafe { called_by_server(|| H::before_function((*function).fn_oid)) }
    }
}
