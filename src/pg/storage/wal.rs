//! Critical sections, and the records written in them.
//!
//! An error in a critical section stops the server and never returns, so these calls need no guard.

use std::ffi::c_int;

use pgrx::pg_sys::{self, Buffer, RmgrIds};

use crate::page::PAGE_SIZE;

type Page = [u8; PAGE_SIZE];

unsafe extern "C-unwind" {
    pub fn BufferGetBlockNumber(buffer: Buffer) -> u32;
    pub fn MarkBufferDirty(buffer: Buffer);
    pub fn PageAddItemExtended(
        page: *mut Page,
        item: *const u8,
        size: usize,
        offset: u16,
        flags: c_int,
    ) -> u16;
    fn GetFullPageWriteInfo(checkpoint: *mut u64, is_on: *mut bool);
    fn XLogBeginInsert();
    fn XLogRegisterData(data: *const u8, size: u32);
    fn XLogRegisterBuffer(number: u8, buffer: Buffer, flags: u8);
    fn XLogRegisterBufData(number: u8, data: *const u8, size: u32);
    fn XLogSetRecordFlags(flags: u8);
    fn XLogInsert(manager: u8, kind: u8) -> u64;
}

/// A panic in `work` stops the server too, since it never ends the section.
pub fn in_critical_section(work: impl FnOnce()) {
    // SAFETY: a counter of the backend's only thread.
    unsafe { pg_sys::CritSectionCount += 1 };
    work();
    // SAFETY: as above.
    unsafe { pg_sys::CritSectionCount -= 1 };
}

/// Has the WAL writer write and sync this backend's records while it goes on. Left asleep, it falls
/// behind a load, which then waits for each segment itself.
pub fn wake_wal_writer() {
    // SAFETY: what an asynchronous commit does. It promises nothing, and cannot fail.
    unsafe { pg_sys::XLogSetAsyncXactLSN(pg_sys::XactLastRecEnd) }
}

/// Whether a page's next record will hold an image of it, as far as this backend knows.
pub fn is_image_due(page: &Page) -> bool {
    let (mut checkpoint, mut is_on) = (0, false);
    // SAFETY: copies two variables.
    unsafe { GetFullPageWriteInfo(&mut checkpoint, &mut is_on) };
    // An LSN is stored as two halves, the high one first.
    let lsn = u64::from_le_bytes(*page.first_chunk().expect("a header")).rotate_left(32);
    is_on && lsn <= checkpoint
}

/// A record whose parts last until it is inserted.
#[must_use]
pub struct Record<'a>(std::marker::PhantomData<std::cell::Cell<&'a [u8]>>);

impl<'a> Record<'a> {
    /// # Safety
    /// Only in a critical section, for changes that the record's kind replays.
    pub unsafe fn begin(data: &'a [u8]) -> Self {
        // SAFETY: the caller's.
        unsafe {
            XLogBeginInsert();
            XLogRegisterData(data.as_ptr(), data.len() as u32);
        }
        Self(std::marker::PhantomData)
    }

    /// # Safety
    /// The buffer is locked exclusively, and dirty.
    pub unsafe fn add_buffer(&self, number: u8, buffer: Buffer, flags: u32, data: &'a [u8]) {
        // SAFETY: the caller's.
        unsafe {
            XLogRegisterBuffer(number, buffer, flags as u8);
            if !data.is_empty() {
                XLogRegisterBufData(number, data.as_ptr(), data.len() as u32);
            }
        }
    }

    /// Names the replication origin, by which logical decoding filters.
    pub fn include_origin(&self) {
        // SAFETY: see `begin`.
        unsafe { XLogSetRecordFlags(pg_sys::XLOG_INCLUDE_ORIGIN as u8) }
    }

    /// Gives its LSN to the pages that it changes.
    pub fn insert<'p>(
        self,
        manager: RmgrIds::Type,
        kind: u8,
        pages: impl IntoIterator<Item = &'p mut Page>,
    ) {
        // SAFETY: see `begin`.
        let end = unsafe { XLogInsert(manager as u8, kind) };
        pages
            .into_iter()
            .for_each(|page| page[..8].copy_from_slice(&end.rotate_left(32).to_le_bytes()));
    }
}
