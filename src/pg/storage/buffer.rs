//! Pages in shared buffers.
//!
//! Each guard ends with a call that consumes it. One that an error drops releases nothing: the
//! abort does that.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgrx::pg_sys;

use crate::page::PAGE_SIZE;
use crate::pg::storage::wal;
use crate::pg::sys::raw;
use crate::pg::{Relation, version};

/// A buffer that this backend has pinned.
#[must_use]
pub struct PinnedBuffer<'a> {
    table: Relation<'a>,
    buffer: pg_sys::Buffer,
}

impl<'a> PinnedBuffer<'a> {
    /// Lengthens a table by at least one page, and at most `count`. It holds the extension lock briefly,
    /// and returns each page pinned.
    pub(in crate::pg) fn extend(
        table: Relation<'a>,
        strategy: pg_sys::BufferAccessStrategy,
        count: usize,
    ) -> impl Iterator<Item = Self> {
        let mut buffers = vec![0; count];
        // SAFETY: the table is open.
        let count = unsafe { version::extend(table.as_ptr(), strategy, &mut buffers) };
        buffers.into_iter().take(count).map(move |buffer| Self { table, buffer })
    }

    pub fn block(&self) -> u32 {
        // SAFETY: it is pinned.
        unsafe { pg_sys::BufferGetBlockNumber(self.buffer) }
    }

    /// Locks the page for its first write, unless another backend has found it and used it first.
    /// In that case it releases the pin.
    pub fn lock_if_new(self) -> Option<NewPage<'a>> {
        // SAFETY: the page is read under the lock.
        unsafe {
            pg_sys::LockBuffer(self.buffer, pg_sys::BUFFER_LOCK_EXCLUSIVE as c_int);
            if pg_sys::PageIsNew(pg_sys::BufferGetPage(self.buffer)) {
                return Some(NewPage(self));
            }
            pg_sys::UnlockReleaseBuffer(self.buffer);
        }
        None
    }
}

/// A page of zeros, locked exclusively. It reads as new until it has a header.
#[must_use]
pub struct NewPage<'a>(PinnedBuffer<'a>);

impl NewPage<'_> {
    pub fn bytes(&mut self) -> &mut [u8; PAGE_SIZE] {
        // SAFETY: the lock makes the page ours.
        unsafe { &mut *pg_sys::BufferGetPage(self.0.buffer).cast() }
    }

    /// Has `seal` give the page its header and log it, in a critical section where any failure
    /// stops the server. Marks it all-frozen if `map` is given, and releases it.
    pub(in crate::pg) fn commit(
        mut self,
        map: Option<&VisibilityMapPin>,
        seal: impl FnOnce(&mut [u8; PAGE_SIZE], pg_sys::Buffer),
    ) {
        let (table, buffer, block) = (self.0.table.as_ptr(), self.0.buffer, self.0.block());
        // SAFETY: it is locked. The server checks that `map` is pinned for this block, and with no
        // LSN given writes a record for the map.
        unsafe {
            wal::in_critical_section(|| {
                raw::MarkBufferDirty(buffer);
                seal(self.bytes(), buffer);
            });
            if let Some(map) = map {
                let bits = pg_sys::VISIBILITYMAP_ALL_VISIBLE | pg_sys::VISIBILITYMAP_ALL_FROZEN;
                let no_cutoff = pg_sys::InvalidTransactionId;
                pg_sys::visibilitymap_set(table, block, buffer, 0, map.0, no_cutoff, bits as u8);
            }
            pg_sys::UnlockReleaseBuffer(buffer);
        }
    }
}

/// The page of a visibility map that was last asked for.
#[derive(Default)]
#[must_use]
pub struct VisibilityMapPin(pg_sys::Buffer);

impl VisibilityMapPin {
    /// This may read a page, which must not happen under a buffer lock.
    pub fn move_to(&mut self, page: &PinnedBuffer<'_>) {
        // SAFETY: the table is open, and the buffer is invalid or our pin.
        unsafe { pg_sys::visibilitymap_pin(page.table.as_ptr(), page.block(), &mut self.0) }
    }

    pub fn release(self) {
        if self.0 != pg_sys::InvalidBuffer as pg_sys::Buffer {
            // SAFETY: it is our pin.
            unsafe { pg_sys::ReleaseBuffer(self.0) }
        }
    }
}

/// `ReadBuffer`, for code that comes back to a few pages again and again, and may keep none pinned in between.
/// It remembers where each was, which saves looking that up.
///
/// # Safety
/// The relation is open and has the block. It needs a guard.
#[inline]
pub(in crate::pg) unsafe fn read_again(relation: pg_sys::Relation, block: u32) -> pg_sys::Buffer {
    /// A hash of the page, and its shared buffer.
    static RECENT: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];
    // SAFETY: the server checks that the buffer still has the page.
    unsafe {
        let hash = (block ^ (*relation).rd_id.to_u32().rotate_left(16)).wrapping_mul(0x9E37_79B1);
        let place = &RECENT[(hash >> 26) as usize];
        let (known, buffer) =
            ((place.load(Relaxed) >> 32) as u32, place.load(Relaxed) as pg_sys::Buffer);
        let (file, main) = (version::file_of(&*relation), pg_sys::ForkNumber::MAIN_FORKNUM);
        if known == hash && buffer > 0 && raw::ReadRecentBuffer(file, main, block, buffer) {
            return buffer;
        }
        let buffer = raw::ReadBuffer(relation, block);
        place.store(u64::from(hash) << 32 | u64::from(buffer.cast_unsigned()), Relaxed);
        buffer
    }
}
