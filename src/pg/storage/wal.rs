//! Critical sections, and the records written in them.
//!
//! An error in a critical section stops the server and never returns, so these calls need no guard.

use pgrx::pg_sys::{self, Buffer, RmgrIds};

use crate::page::PAGE_SIZE;
use crate::pg::sys::raw;

type Page = [u8; PAGE_SIZE];

/// A panic in `work` stops the server too, since it never ends the section.
pub fn in_critical_section(work: impl FnOnce()) {
    // SAFETY: a counter of the backend's only thread.
    unsafe { pg_sys::CritSectionCount += 1 };
    work();
    // SAFETY: a counter of the backend's only thread.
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
    unsafe { raw::GetFullPageWriteInfo(&mut checkpoint, &mut is_on) };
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
        // SAFETY: no other record is being made, and the data outlasts this one.
        unsafe {
            raw::XLogBeginInsert();
            raw::XLogRegisterData(data.as_ptr() as _, data.len() as _);
        }
        Self(std::marker::PhantomData)
    }

    pub fn add_data(&self, data: &'a [u8]) {
        // SAFETY: a record has been begun, and the data outlasts it.
        unsafe { raw::XLogRegisterData(data.as_ptr() as _, data.len() as _) }
    }

    /// # Safety
    /// The buffer is locked exclusively, and dirty.
    pub unsafe fn add_buffer(&self, number: u8, buffer: Buffer, flags: u32, data: &'a [u8]) {
        // SAFETY: the buffer is locked, and the data outlasts the record.
        unsafe {
            raw::XLogRegisterBuffer(number, buffer, flags as u8);
            if !data.is_empty() {
                raw::XLogRegisterBufData(number, data.as_ptr() as _, data.len() as _);
            }
        }
    }

    /// Names the replication origin, by which logical decoding filters.
    pub fn include_origin(&self) {
        // SAFETY: a record has been begun.
        unsafe { raw::XLogSetRecordFlags(pg_sys::XLOG_INCLUDE_ORIGIN as u8) }
    }

    /// Gives its LSN to the pages that it changes.
    pub fn insert<'p>(
        self,
        manager: RmgrIds::Type,
        kind: u32,
        pages: impl IntoIterator<Item = &'p mut Page>,
    ) {
        // SAFETY: a record has been begun, in a critical section.
        let end = unsafe { raw::XLogInsert(manager as u8, kind as u8) };
        pages
            .into_iter()
            .for_each(|page| page[..8].copy_from_slice(&end.rotate_left(32).to_le_bytes()));
    }
}

/// Runs `work`, which logs images where stock would log plain records. `wal_compression` asks for stock's
/// images to be smaller, and compressing ours too would take longer than stock's records do.
pub fn without_compression<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: a variable of the backend's only thread, which is read for each record.
    let setting = unsafe { (&raw mut pg_sys::wal_compression).replace(Default::default()) };
    // SAFETY: it gets its own value back.
    scopeguard::defer!(unsafe { pg_sys::wal_compression = setting });
    work()
}

/// For a record that holds an image by our choice, unless [one is due](is_image_due) anyway.
pub fn with_own_image(is_any_due: bool, log: impl FnOnce()) {
    if is_any_due { log() } else { without_compression(log) }
}
