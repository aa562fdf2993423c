//! Writing the pages of an index that is being built, past shared buffers.
//!
//! Nobody reads the file before the build has ended, and a failure removes it. Each write asks the
//! next checkpoint to sync the file, so the build never has to. Where `wal_level = minimal` leaves it with no
//! WAL, the commit syncs it.

use pgrx::pg_sys;

use super::direct_pages::{MAX_DIRECT_PAGES, PrivatePage};
use super::wal;
use crate::memory;
use crate::page::PAGE_SIZE;
use crate::pg::{OpenIndex, Relation, version};

const MAIN: pg_sys::ForkNumber::Type = pg_sys::ForkNumber::MAIN_FORKNUM;

pub struct IndexFile<'a> {
    index: Relation<'a>,
    /// The blocks that follow the file's end. One that has not come yet is zeros.
    window: Vec<PrivatePage>,
    /// Those that have come.
    filled: Vec<u32>,
    length: u32,
}

impl<'a> IndexFile<'a> {
    pub(in crate::pg) fn new(index: OpenIndex<'a>) -> Self {
        // SAFETY: it is open and locked.
        let index = unsafe { Relation::from_raw(index.relation) };
        assert!(index.block_count() == 0, "the index already contains data");
        let window = memory::with_capacity(MAX_DIRECT_PAGES);
        Self { index, window, filled: Vec::new(), length: 0 }
    }

    /// Each block comes once, and nearly all in order.
    pub fn write(&mut self, page: &[u8; PAGE_SIZE], block: u32) {
        pgrx::check_for_interrupts!();
        let Some(mut place) = block.checked_sub(self.length).map(|place| place as usize) else {
            return self.overwrite(PrivatePage(*page), block);
        };
        while place >= MAX_DIRECT_PAGES {
            self.window.resize(MAX_DIRECT_PAGES, PrivatePage([0; PAGE_SIZE]));
            self.flush();
            place -= MAX_DIRECT_PAGES;
        }
        self.window.resize(self.window.len().max(place + 1), PrivatePage([0; PAGE_SIZE]));
        self.window[place].0 = *page;
        self.filled.push(block);
    }

    /// Logs the pages, and has `write` put them in the file.
    fn store(
        &self,
        blocks: &[u32],
        pages: &[pg_sys::Page],
        write: impl FnOnce(pg_sys::SMgrRelation),
    ) {
        let mut file = version::file_of(self.index.data());
        let (count, needs_wal) =
            (blocks.len() as i32, self.index.needs_wal() && !blocks.is_empty());
        // SAFETY: there are so many of both, and the pages are ours and in the standard layout.
        unsafe {
            let mut log = || {
                pg_sys::log_newpages(
                    &mut file,
                    MAIN,
                    count,
                    blocks.as_ptr() as _,
                    pages.as_ptr() as _,
                    true,
                )
            };
            let checkpoint = pg_sys::GetRedoRecPtr();
            if needs_wal {
                log();
            }
            pages
                .iter()
                .zip(blocks)
                .for_each(|(&page, &block)| pg_sys::PageSetChecksumInplace(page, block));
            write(version::storage_manager(self.index.as_ptr()));
            // A checkpoint that began after the record may have synced the file before the write.
            if needs_wal && pg_sys::GetRedoRecPtr() != checkpoint {
                log();
            }
        }
    }

    fn overwrite(&self, mut page: PrivatePage, block: u32) {
        let page = page.0.as_mut_ptr().cast();
        // SAFETY: the block exists, and no buffer holds it.
        self.store(&[block], &[page], |file| unsafe { version::write_block(file, block, page) });
    }

    fn flush(&mut self) {
        let all = Vec::from_iter(self.window.iter_mut().map(|page| page.0.as_mut_ptr().cast()));
        let pages =
            Vec::from_iter(self.filled.iter().map(|block| all[(block - self.length) as usize]));
        // SAFETY: the file has just so many blocks.
        self.store(&self.filled, &pages, |file| unsafe {
            version::append_blocks(file, self.length, &all)
        });
        self.length += all.len() as u32;
        self.window.clear();
        self.filled.clear();
        if self.index.needs_wal() && self.length.is_multiple_of(16 * MAX_DIRECT_PAGES as u32) {
            wal::wake_wal_writer();
        }
    }

    /// Returns the number of blocks.
    pub(in crate::pg) fn finish(mut self) -> u32 {
        self.flush();
        self.length
    }
}
