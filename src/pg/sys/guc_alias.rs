//! A boolean setting with two names.
//!
//! The server has no aliases for extensions, so each name is a setting of its own. Every value
//! carries its source and its age, which a rollback restores with it. The stronger one counts.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use pgrx::pg_sys::{self, GucAction, GucContext, GucSource, VariableSetKind};

use crate::pg::sys::raw::called_by_server;
use crate::pg::sys::version;

/// The greater one wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Value {
    source: GucSource::Type,
    serial: u64,
    is_on: bool,
}

static NAMES: std::sync::OnceLock<[&CStr; 2]> = std::sync::OnceLock::new();
static VALUES: Mutex<[Value; 2]> = Mutex::new([Value { source: 0, serial: 0, is_on: false }; 2]);

/// Call once. Any user can change it, and it is off by default.
pub fn define(names: [&'static CStr; 2], description: &'static CStr) {
    static VARIABLES: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
    NAMES.set(names).expect("there is only one such setting");
    for (n, assign) in [assign::<0>, assign::<1>].into_iter().enumerate() {
        // SAFETY: all that the server keeps lasts as long as the process.
        unsafe {
            pg_sys::DefineCustomBoolVariable(
                names[n].as_ptr(),
                description.as_ptr(),
                null(),
                VARIABLES[n].as_ptr(),
                false,
                GucContext::PGC_USERSET,
                0,
                Some(check),
                Some(assign),
                Some(show),
            );
        }
    }
}

pub fn get() -> bool {
    let [first, second] = *VALUES.lock().expect("nothing fails under the lock");
    first.max(second).is_on
}

unsafe extern "C-unwind" fn check(
    is_on: *mut bool,
    extra: *mut *mut c_void,
    source: GucSource::Type,
) -> bool {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    // SAFETY: the server passes both places, and frees what we put in the second.
    unsafe {
        *extra = called_by_server(|| version::allocate_for_setting(size_of::<Value>()));
        let value = Value { source, serial: SERIALS.fetch_add(1, Relaxed), is_on: *is_on };
        std::ptr::NonNull::new(*extra).map(|place| place.cast().write(value)).is_some()
    }
}

unsafe extern "C-unwind" fn assign<const NAME: usize>(_: bool, extra: *mut c_void) {
    if let Ok(mut values) = VALUES.lock() {
        // SAFETY: `check` has made it.
        values[NAME] = unsafe { *extra.cast() };
    }
}

extern "C-unwind" fn show() -> *const c_char {
    if get() { c"on" } else { c"off" }.as_ptr()
}

/// Call after a SET or RESET. If it has reset one name, resets the other.
///
/// # Safety
/// The statement is valid. This may raise an error, with no guard.
pub(in crate::pg) unsafe fn after_set(statement: &pg_sys::VariableSetStmt) {
    if !matches!(statement.kind, VariableSetKind::VAR_RESET | VariableSetKind::VAR_SET_DEFAULT) {
        return;
    }
    let action =
        if statement.is_local { GucAction::GUC_ACTION_LOCAL } else { GucAction::GUC_ACTION_SET };
    let (context, source) = (GucContext::PGC_USERSET, GucSource::PGC_S_SESSION);
    // SAFETY: such a statement has a name. These are the steps of `ExecSetVariableStmt`.
    unsafe {
        let reset = CStr::from_ptr(statement.name).to_bytes();
        let is_ours = |name: &&CStr| name.to_bytes().eq_ignore_ascii_case(reset);
        for name in NAMES.get().filter(|names| names.iter().any(is_ours)).into_iter().flatten() {
            called_by_server(|| {
                pg_sys::set_config_option(
                    name.as_ptr(),
                    null(),
                    context,
                    source,
                    action,
                    true,
                    0,
                    false,
                )
            });
        }
    }
}
