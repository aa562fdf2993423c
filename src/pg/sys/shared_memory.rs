//! What every backend sees, if the library is preloaded.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};

use pgrx::prelude::*;
use pgrx::shmem::{PGRXSharedMemory, PgSharedMemoryInitialization};
use pgrx::{PgAtomic, PgLwLock, pg_shmem_init};

use crate::pg::{ServerText, session};

/// How many counters there are.
pub const WORDS: usize = 128 * 1024;

// SAFETY: the name is ours alone.
static COUNTERS: PgAtomic<[AtomicU64; WORDS]> = unsafe { PgAtomic::new(c"bulkheap counters") };
// SAFETY: the name is ours alone.
static MADE_AT: PgAtomic<AtomicI64> = unsafe { PgAtomic::new(c"bulkheap start") };
static IS_RESERVED: AtomicBool = AtomicBool::new(false);

pub fn is_preloading() -> bool {
    // SAFETY: read on the process's only thread.
    unsafe { pg_sys::process_shared_preload_libraries_in_progress }
}

/// Call when the library is loaded.
#[allow(unexpected_cfgs, reason = "pgrx's macro also tests for PostgreSQL 13")]
pub fn reserve() {
    if is_preloading() {
        pg_shmem_init!(COUNTERS = [const { AtomicU64::new(0) }; WORDS]);
        pg_shmem_init!(MADE_AT = AtomicI64::new(session::clock()));
        IS_RESERVED.store(true, Relaxed);
    }
}

/// All zero when the server starts.
#[inline]
pub fn counters() -> Option<&'static [AtomicU64; WORDS]> {
    IS_RESERVED.load(Relaxed).then(|| COUNTERS.get())
}

/// When the server last made the [`counters`], which it also does after a crash. They must exist.
pub fn made_at() -> i64 {
    MADE_AT.get().load(Relaxed)
}

/// A value behind a lock, once [`reserve_locked`] has made room for it.
pub struct Locked<T>(PgLwLock<Plain<T>>);

/// It must hold no pointer.
pub struct Plain<T>(pub T);

// SAFETY: `Copy` rules out whatever owns memory of one process.
unsafe impl<T: Copy> PGRXSharedMemory for Plain<T> {}

/// Gives a static [`Locked`] its first value. Call when the library is loaded.
macro_rules! reserve_locked {
    ($locked:ident = $value:expr) => {
        if $crate::pg::sys::shared_memory::is_preloading() {
            use pgrx::{pg_guard, pg_sys};
            pgrx::pg_shmem_init!($locked = $crate::pg::sys::shared_memory::Plain($value));
        }
    };
}
pub(crate) use reserve_locked;

impl<T: Copy> PgSharedMemoryInitialization for Locked<T> {
    type Value = Plain<T>;

    unsafe fn on_shmem_request(&'static self) {
        // SAFETY: pgrx calls this from the server's hook for requests.
        unsafe { self.0.on_shmem_request() }
    }

    unsafe fn on_shmem_startup(&'static self, value: Plain<T>) {
        // SAFETY: pgrx calls this once the server has made its shared memory.
        unsafe { self.0.on_shmem_startup(value) }
    }
}

impl<T: Copy> Locked<T> {
    pub const fn new(name: &'static CStr) -> Self {
        // SAFETY: each of our names begins with "bulkheap", and is used once.
        Self(unsafe { PgLwLock::new(name) })
    }

    pub fn is_reserved(&self) -> bool {
        IS_RESERVED.load(Relaxed)
    }

    /// Shares the lock while `work` runs, which must not call the server. `None` without preloading.
    pub fn read<R>(&self, work: impl FnOnce(&T) -> R) -> Option<R> {
        self.is_reserved().then(|| work(&self.0.share().0))
    }

    /// Holds the lock exclusively while `work` runs, which must not call the server.
    pub fn change<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.is_reserved().then(|| work(&mut self.0.exclusive().0))
    }
}

/// The first characters of a text, for a backend of any database.
#[derive(Clone, Copy)]
pub struct SharedText<const SIZE: usize> {
    bytes: [u8; SIZE],
    length: u8,
    encoding: u8,
}

impl<const SIZE: usize> SharedText<SIZE> {
    pub fn new(text: &[u8]) -> Self {
        // SAFETY: it reads no more than the text, and cannot fail.
        let length =
            unsafe { pg_sys::pg_mbcliplen(text.as_ptr().cast(), text.len() as i32, SIZE as i32) };
        let (mut bytes, length) = ([0; SIZE], length as usize);
        bytes[..length].copy_from_slice(&text[..length]);
        Self { bytes, length: length as u8, encoding: session::encoding() as u8 }
    }

    pub fn get(self) -> ServerText {
        ServerText::of_other_database(self.bytes[..self.length.into()].into(), self.encoding.into())
    }
}
