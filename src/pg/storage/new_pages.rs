//! Adding finished pages to a table, each with its WAL record.

use std::ffi::c_int;

use pgrx::pg_sys;

use crate::page::{PAGE_SIZE, RecordFlags, Run, Stamp};
use crate::pg::storage::append_queue::Turn;
use crate::pg::storage::direct_pages::PrivatePage;
use crate::pg::sys::{raw, session, version};
use crate::pg::{Format, InsertOptions, Relation, Workspace};

/// Fewer pages than this are left in shared buffers, where a small table is best off.
const MIN_DIRECT_PAGES: usize = 8;

/// Appends pages to one table.
pub(crate) struct NewPages<'a> {
    table: Relation<'a>,
    workspace: &'a Workspace,
    stamp: Stamp,
    needs_wal: bool,
    /// Only if the file is the current subtransaction's own.
    bypasses_buffers: bool,
    flags: RecordFlags,
}

impl<'a> NewPages<'a> {
    /// The most pages that one call to [`Self::append`] adds.
    pub const MAX_AT_ONCE: usize = 64;

    /// For `count` pages in all.
    pub fn new(
        table: Relation<'a>,
        options: InsertOptions,
        workspace: &'a Workspace,
        count: usize,
    ) -> Self {
        assert!(table.format() != Format::Other && !table.is_catalog());
        let needs_wal = table.needs_wal();
        let decodable = needs_wal && session::wal_level() >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL;
        let flags = RecordFlags { decodable, frozen: options.is_frozen() };
        let bypasses_buffers = match &workspace.team {
            Some(team) => team.bypasses_buffers,
            None => count >= MIN_DIRECT_PAGES && workspace.may_bypass_buffers(table, options),
        };
        Self { table, workspace, stamp: options.stamp(), needs_wal, bypasses_buffers, flags }
    }

    /// Gives each of the first runs a new page, and returns their block numbers. It may write
    /// fewer than it is given, even none. No pin or lock outlasts the call.
    pub fn append(&self, runs: &[Run<'_>]) -> Vec<u32> {
        pgrx::check_for_interrupts!();
        let turn = self.workspace.queue().map(|queue| queue.take_turn());
        let blocks = if self.bypasses_buffers {
            self.append_past_buffers(turn.as_ref(), runs)
        } else {
            turn.iter().for_each(Turn::let_next_start);
            self.append_in_buffers(runs)
        };
        turn.into_iter().for_each(Turn::end);
        blocks
    }

    fn append_past_buffers(&self, turn: Option<&Turn<'_>>, runs: &[Run<'_>]) -> Vec<u32> {
        let mut pages = self.workspace.staging.borrow_mut();
        pages.resize(self.workspace.staging_pages, PrivatePage([0; PAGE_SIZE]));
        let count = runs.len().min(pages.len());
        let (mut file, main) =
            (version::file_of(self.table.data()), pg_sys::ForkNumber::MAIN_FORKNUM);
        // SAFETY: see `bypasses_buffers`. Each page is filled before it is logged.
        let first = unsafe {
            self.table.append_directly(turn, &mut pages[..count], |n, page, block| {
                runs[n].fill_page(page, block, self.stamp).write(page, false);
                let page: *mut [u8; PAGE_SIZE] = page;
                self.log(runs[n], page, |usage| {
                    pg_sys::XLogRegisterBlock(0, &mut file, main, block, page.cast(), usage)
                });
            })
        };
        (first..).take(count).collect()
    }

    fn append_in_buffers(&self, runs: &[Run<'_>]) -> Vec<u32> {
        let mut buffers = [0; Self::MAX_AT_ONCE];
        let buffers = &mut buffers[..runs.len().min(Self::MAX_AT_ONCE)];
        let mut blocks = Vec::with_capacity(buffers.len());
        let mut map_buffer = pg_sys::InvalidBuffer as pg_sys::Buffer;
        // SAFETY: each buffer is pinned by the extension, locked while it is read and written,
        // and released once. After an error, the abort releases what is left.
        unsafe {
            let count = version::extend(self.table.as_ptr(), self.workspace.strategy, buffers);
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
        // SAFETY: the lock makes the page ours. Nothing in the critical section can panic.
        unsafe {
            let page = pg_sys::BufferGetPage(buffer).cast::<[u8; PAGE_SIZE]>();
            let header = run.fill_page(&mut *page, block, self.stamp);
            pg_sys::CritSectionCount += 1;
            header.write(&mut *page, self.flags.frozen);
            pg_sys::MarkBufferDirty(buffer);
            self.log(run, page, |usage| pg_sys::XLogRegisterBuffer(0, buffer, usage));
            pg_sys::CritSectionCount -= 1;
        }
    }

    /// Writes a page's record, if the table needs one. `register` names the page as block 0.
    ///
    /// # Safety
    /// `page` is ours, and holds exactly the rows of `run`.
    unsafe fn log(&self, run: Run<'_>, page: *mut [u8; PAGE_SIZE], register: impl FnOnce(u8)) {
        if !self.needs_wal {
            return;
        }
        let (record, data) = (run.record_header(self.flags), run.record_data());
        let keep = if self.flags.decodable { pg_sys::REGBUF_KEEP_DATA } else { 0 };
        // SAFETY: the record's parts live until it is inserted.
        unsafe {
            pg_sys::XLogBeginInsert();
            pg_sys::XLogRegisterData(record.as_ptr() as _, record.len() as _);
            register((pg_sys::REGBUF_STANDARD | pg_sys::REGBUF_WILL_INIT | keep) as u8);
            pg_sys::XLogRegisterBufData(0, data.as_ptr() as _, data.len() as _);
            pg_sys::XLogSetRecordFlags(pg_sys::XLOG_INCLUDE_ORIGIN as u8);
            let end = pg_sys::XLogInsert(
                pg_sys::RmgrIds::RM_HEAP2_ID as u8,
                raw::MULTI_INSERT_ON_NEW_PAGE,
            );
            (*page.cast::<pg_sys::PageHeaderData>()).pd_lsn =
                pg_sys::PageXLogRecPtr { xlogid: (end >> 32) as u32, xrecoff: end as u32 };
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
