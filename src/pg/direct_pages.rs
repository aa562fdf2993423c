//! Writing finished pages straight to a table's file, past shared buffers.
//!
//! This is only for a file that the current subtransaction created. Nobody else can read it, and
//! any failure removes it, so a page need not wait for its WAL and cannot be left torn.

use pgrx::pg_sys;

use super::{Relation, version};
use crate::page::PAGE_SIZE;

/// Aligned for direct I/O.
#[derive(Clone)]
#[repr(C, align(4096))]
pub(super) struct PrivatePage(pub [u8; PAGE_SIZE]);

/// The most pages that every version writes in one system call.
pub const MAX_DIRECT_PAGES: usize = 32;

impl Relation<'_> {
    /// Appends `pages`, after `fill` has filled and logged each for its block number. Returns
    /// the first block.
    ///
    /// # Safety
    /// The current subtransaction created the table's file, and no process reads it meanwhile.
    pub(super) unsafe fn append_directly(
        self,
        pages: &mut [PrivatePage],
        mut fill: impl FnMut(usize, &mut [u8; PAGE_SIZE], u32),
    ) -> u32 {
        let (table, main) = (self.as_ptr(), pg_sys::ForkNumber::MAIN_FORKNUM);
        let exclusive = pg_sys::ExclusiveLock as pg_sys::LOCKMODE;
        // SAFETY: the caller's. The blocks are reserved before anything is written to them, and
        // no buffer can hold them, as they did not exist.
        unsafe {
            pg_sys::LockRelationForExtension(table, exclusive);
            let first = pg_sys::smgrnblocks(version::storage_manager(table), main);
            version::reserve_blocks(version::storage_manager(table), first, pages.len());
            pg_sys::UnlockRelationForExtension(table, exclusive);

            let checkpoint = pg_sys::GetRedoRecPtr();
            let mut pointers = Vec::with_capacity(pages.len());
            for (n, (PrivatePage(page), block)) in pages.iter_mut().zip(first..).enumerate() {
                page.fill(0);
                fill(n, page, block);
                pointers.push(page.as_mut_ptr().cast());
                pg_sys::PageSetChecksumInplace(pointers[n], block);
            }
            let left_in_segment = (pg_sys::RELSEG_SIZE - first % pg_sys::RELSEG_SIZE) as usize;
            let (before, after) = pointers.split_at(left_in_segment.min(pointers.len()));
            for (block, part) in [(first, before), (first + before.len() as u32, after)] {
                version::write_blocks(version::storage_manager(table), block, part);
            }

            // A checkpoint that began after the records may have synced the file before the
            // write, and recovery from it would replay neither. Images of the pages cover that.
            if self.needs_wal() && pg_sys::GetRedoRecPtr() != checkpoint {
                for (page, block) in pointers.into_iter().zip(first..) {
                    pg_sys::log_newpage(
                        &mut version::file_of(self.data()),
                        main,
                        block,
                        page,
                        true,
                    );
                }
            }
            first
        }
    }
}
