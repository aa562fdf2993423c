//! Writing finished pages straight to a table's file, past shared buffers.
//!
//! This is only for a file that the current subtransaction created. Any failure removes it, so a
//! page need not wait for its WAL and cannot be left torn.
//!
//! The file grows only by finished pages, in block order. So whatever code reads the table
//! meanwhile, in whichever process, finds each block either whole or beyond the end.

use pgrx::pg_sys;

use crate::page::PAGE_SIZE;
use crate::pg::Relation;
use crate::pg::storage::append_queue::Turn;
use crate::pg::sys::version;

/// Aligned for direct I/O.
#[derive(Clone)]
#[repr(C, align(4096))]
pub(in crate::pg) struct PrivatePage(pub [u8; PAGE_SIZE]);

/// The most pages that every version writes in one system call.
pub const MAX_DIRECT_PAGES: usize = 32;

impl Relation<'_> {
    /// Appends `pages`, after `fill` has filled and logged each for its block number. Returns
    /// the first block.
    ///
    /// # Safety
    /// The current subtransaction created the table's file. If other processes add to it, all
    /// take turns.
    pub(in crate::pg) unsafe fn append_directly(
        self,
        turn: Option<&Turn<'_>>,
        pages: &mut [PrivatePage],
        mut fill: impl FnMut(usize, &mut [u8; PAGE_SIZE], u32),
    ) -> u32 {
        let (table, main) = (self.as_ptr(), pg_sys::ForkNumber::MAIN_FORKNUM);
        // SAFETY: the caller's. No buffer can hold the blocks, as they do not exist yet.
        unsafe {
            let length = pg_sys::smgrnblocks(version::storage_manager(table), main);
            let first = turn.map_or(length, |turn| turn.choose_blocks(length, pages.len() as u32));

            let checkpoint = pg_sys::GetRedoRecPtr();
            let mut pointers = Vec::with_capacity(pages.len());
            for (n, (PrivatePage(page), block)) in pages.iter_mut().zip(first..).enumerate() {
                page.fill(0);
                fill(n, page, block);
                pointers.push(page.as_mut_ptr().cast());
                pg_sys::PageSetChecksumInplace(pointers[n], block);
            }
            turn.inspect(|turn| turn.wait_for_earlier());
            version::append_blocks(version::storage_manager(table), first, &pointers);

            // A checkpoint that began after the records may have synced the file before the
            // write, and recovery from it would replay neither. Images of the pages cover that.
            if self.needs_wal() && pg_sys::GetRedoRecPtr() != checkpoint {
                let mut file = version::file_of(self.data());
                for (page, block) in pointers.into_iter().zip(first..) {
                    pg_sys::log_newpage(&mut file, main, block, page, true);
                }
            }
            first
        }
    }
}
