//! A setting whose values other libraries can add to.

use std::ffi::CStr;
use std::ptr::null;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use pgrx::pg_sys::{self, config_enum_entry};

use crate::pg::sys::rendezvous::SharedList;

/// An enum setting that any user can change.
pub struct OpenEnum {
    name: &'static CStr,
    value: AtomicI32,
}

impl OpenEnum {
    pub const fn new(name: &'static CStr, default: i32) -> Self {
        Self { name, value: AtomicI32::new(default) }
    }

    fn options(&self) -> &'static SharedList<config_enum_entry> {
        // SAFETY: the setting's name is used for no other list. An option of zeros ends the list.
        unsafe { SharedList::named(self.name) }
    }

    /// Whether it has this option, in any case of letters.
    pub fn has_option(&self, name: &CStr) -> bool {
        // SAFETY: each option has a name.
        let name_of = |option: &config_enum_entry| unsafe { CStr::from_ptr(option.name) };
        (self.options().iter())
            .any(|option| name_of(option).to_bytes().eq_ignore_ascii_case(name.to_bytes()))
    }

    /// From any library, before or after [`Self::define`].
    pub fn add_option(&self, name: &'static CStr, val: i32) {
        self.options().push(config_enum_entry { name: name.as_ptr(), val, hidden: false });
    }

    pub fn define(&'static self, description: &'static CStr) {
        // SAFETY: all that the server keeps lasts as long as the process.
        unsafe {
            pg_sys::DefineCustomEnumVariable(
                self.name.as_ptr(),
                description.as_ptr(),
                null(),
                self.value.as_ptr(),
                self.get(),
                self.options().as_ptr(),
                pg_sys::GucContext::PGC_USERSET,
                0,
                None,
                None,
                None,
            );
        }
    }

    #[inline]
    pub fn get(&self) -> i32 {
        self.value.load(Relaxed)
    }
}
