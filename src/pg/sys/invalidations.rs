//! Telling whether anything that was read from the catalogs may have changed since.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgrx::pg_sys::{self, Datum, Oid, SysCacheIdentifier::*};

static COUNT: AtomicU64 = AtomicU64::new(1);

/// Grows with each change to a relation, a role, a function, an operator, a type, a cast or a
/// subscription's tables that this backend hears of. It is never 0.
#[inline]
pub fn count() -> u64 {
    COUNT.load(Relaxed)
}

/// # Safety
/// Call once, when the library is loaded.
pub(super) unsafe fn install() {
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
            PROCOID,
            OPEROID,
            TYPEOID,
            CASTSOURCETARGET,
            SUBSCRIPTIONRELMAP,
        ] {
            pg_sys::CacheRegisterSyscacheCallback(cache as i32, Some(row_changed), 0.into());
        }
    }
}
