//! Counters that every backend sees, if the library is preloaded.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use pgrx::prelude::*;
use pgrx::{PgAtomic, pg_shmem_init};

/// How many counters there are.
pub const WORDS: usize = 64 * 1024;

// SAFETY: the name is ours alone.
static COUNTERS: PgAtomic<[AtomicU64; WORDS]> = unsafe { PgAtomic::new(c"bulkheap counters") };
static IS_RESERVED: AtomicBool = AtomicBool::new(false);

/// Call when the library is loaded.
#[allow(unexpected_cfgs, reason = "pgrx's macro also tests for PostgreSQL 13")]
pub fn reserve() {
    // SAFETY: read on the process's only thread.
    if unsafe { pg_sys::process_shared_preload_libraries_in_progress } {
        pg_shmem_init!(COUNTERS = [const { AtomicU64::new(0) }; WORDS]);
        IS_RESERVED.store(true, Relaxed);
    }
}

/// All zero when the server starts.
#[inline]
pub fn counters() -> Option<&'static [AtomicU64; WORDS]> {
    IS_RESERVED.load(Relaxed).then(|| COUNTERS.get())
}
