//! Adding finished pages to a table, each with its WAL record.

use std::ffi::c_int;

use pgrx::pg_sys;

use super::{Format, InsertOptions, Relation, Ring, raw, session, version};
use crate::page::{PAGE_SIZE, RecordFlags, Run, Stamp};

/// Appends pages to one table.
pub(crate) struct NewPages<'a> {
    table: Relation<'a>,
    ring: &'a Ring,
    stamp: Stamp,
    needs_wal: bool,
    flags: RecordFlags,
}

impl<'a> NewPages<'a> {
    /// The most pages that one call to [`Self::append`] adds.
    pub const MAX_AT_ONCE: usize = 64;

    pub fn new(table: Relation<'a>, options: InsertOptions, ring: &'a Ring) -> Self {
        assert!(table.format() != Format::Other && !table.is_catalog());
        let needs_wal = table.needs_wal();
        let decodable = needs_wal && session::wal_level() >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL;
        let flags = RecordFlags { decodable, frozen: options.is_frozen() };
        Self { table, ring, stamp: options.stamp(), needs_wal, flags }
    }

    /// Gives each of the first runs a new page, and returns their block numbers. It may write
    /// fewer than it is given, even none. No pin or lock outlasts the call.
    pub fn append(&self, runs: &[Run<'_>]) -> Vec<u32> {
        pgrx::check_for_interrupts!();
        let mut buffers = [0; Self::MAX_AT_ONCE];
        let buffers = &mut buffers[..runs.len().min(Self::MAX_AT_ONCE)];
        let mut blocks = Vec::with_capacity(buffers.len());
        let mut map_buffer = pg_sys::InvalidBuffer as pg_sys::Buffer;
        // SAFETY: each buffer is pinned by the extension, locked while it is read and written,
        // and released once. After an error, the abort releases what is left.
        unsafe {
            let count = version::extend(self.table.as_ptr(), self.ring.strategy, buffers);
            for &buffer in &buffers[..count] {
                let block = pg_sys::BufferGetBlockNumber(buffer);
                if self.flags.frozen {
                    // This may read a page, which must not happen under a buffer lock.
                    pg_sys::visibilitymap_pin(self.table.as_ptr(), block, &mut map_buffer);
                }
                pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_EXCLUSIVE as c_int);
                // Another backend may have found the new page and used it first.
                if pg_sys::PageIsNew(pg_sys::BufferGetPage(buffer)) {
                    self.write(runs[blocks.len()], buffer, block);
                    if self.flags.frozen {
                        self.mark_all_frozen(buffer, block, map_buffer);
                    }
                    blocks.push(block);
                }
                pg_sys::UnlockReleaseBuffer(buffer);
            }
            if self.flags.frozen {
                pg_sys::ReleaseBuffer(map_buffer);
            }
        }
        blocks
    }

    /// # Safety
    /// `buffer` holds the new page `block`, and is locked exclusively.
    unsafe fn write(&self, run: Run<'_>, buffer: pg_sys::Buffer, block: u32) {
        // SAFETY: the lock makes the page ours. Nothing in the critical section can panic, and
        // the record's parts live until it is inserted.
        unsafe {
            let page = pg_sys::BufferGetPage(buffer).cast::<[u8; PAGE_SIZE]>();
            let header = run.fill_page(&mut *page, block, self.stamp);
            let (record, data) = (run.record_header(self.flags), run.record_data());

            pg_sys::CritSectionCount += 1;
            header.write(&mut *page, self.flags.frozen);
            pg_sys::MarkBufferDirty(buffer);
            if self.needs_wal {
                let keep = if self.flags.decodable { pg_sys::REGBUF_KEEP_DATA } else { 0 };
                let usage = pg_sys::REGBUF_STANDARD | pg_sys::REGBUF_WILL_INIT | keep;
                pg_sys::XLogBeginInsert();
                pg_sys::XLogRegisterData(record.as_ptr() as _, record.len() as _);
                pg_sys::XLogRegisterBuffer(0, buffer, usage as u8);
                pg_sys::XLogRegisterBufData(0, data.as_ptr() as _, data.len() as _);
                pg_sys::XLogSetRecordFlags(pg_sys::XLOG_INCLUDE_ORIGIN as u8);
                let heap = pg_sys::RmgrIds::RM_HEAP2_ID as u8;
                let end = pg_sys::XLogInsert(heap, raw::MULTI_INSERT_ON_NEW_PAGE);
                (*page.cast::<pg_sys::PageHeaderData>()).pd_lsn =
                    pg_sys::PageXLogRecPtr { xlogid: (end >> 32) as u32, xrecoff: end as u32 };
            }
            pg_sys::CritSectionCount -= 1;
        }
    }

    /// # Safety
    /// `buffer` holds the all-visible page `block` and is locked. `map_buffer` is pinned for it.
    unsafe fn mark_all_frozen(
        &self,
        buffer: pg_sys::Buffer,
        block: u32,
        map_buffer: pg_sys::Buffer,
    ) {
        let bits = (pg_sys::VISIBILITYMAP_ALL_VISIBLE | pg_sys::VISIBILITYMAP_ALL_FROZEN) as u8;
        let (table, no_cutoff) = (self.table.as_ptr(), pg_sys::InvalidTransactionId);
        // SAFETY: the caller's. With no LSN given, it writes its own record.
        unsafe { pg_sys::visibilitymap_set(table, block, buffer, 0, map_buffer, no_cutoff, bits) };
    }
}
