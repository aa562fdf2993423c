//! Telling whether anything that was read from the catalogs may have changed since.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgrx::pg_sys::{self, Datum, Oid, SysCacheIdentifier::*};

static COUNT: AtomicU64 = AtomicU64::new(1);

/// What its owner has last seen of the changes to relations, roles, schemas, functions, operators, types, labels
/// and casts that this backend hears of. A new one has seen nothing.
#[derive(Default)]
pub struct Watch(Cell<u64>);

impl Watch {
    #[inline]
    pub fn is_current(&self) -> bool {
        self.0.get() == COUNT.load(Relaxed)
    }

    /// Returns whether it was out of date. Call before reading the catalogs again.
    #[inline]
    pub fn catch_up(&self) -> bool {
        self.0.replace(COUNT.load(Relaxed)) != self.0.get()
    }

    /// Returns whether it had seen anything.
    pub fn forget(&self) -> bool {
        self.0.take() != 0
    }
}

/// # Safety
/// Call once, when the library is loaded.
pub(in crate::pg) unsafe fn install() {
    extern "C-unwind" fn relation_changed(_: Datum, _: Oid) {
        COUNT.fetch_add(1, Relaxed);
    }
    extern "C-unwind" fn row_changed(_: Datum, _: i32, _: u32) {
        COUNT.fetch_add(1, Relaxed);
    }
    // SAFETY: the library is never unloaded.
    unsafe {
        pg_sys::CacheRegisterRelcacheCallback(Some(relation_changed), 0.into());
        for cache in [
            AUTHOID,
            AUTHMEMROLEMEM,
            NAMESPACEOID,
            PROCOID,
            OPEROID,
            TYPEOID,
            ENUMOID,
            CASTSOURCETARGET,
        ] {
            pg_sys::CacheRegisterSyscacheCallback(cache as i32, Some(row_changed), 0.into());
        }
    }
}
