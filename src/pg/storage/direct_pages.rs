//! Writing finished pages straight to a table's file, past shared buffers.
//!
//! This is only for a file that the current subtransaction created. Any failure removes it, so a
//! page need not wait for its WAL and cannot be left torn.
//!
//! The file grows only by finished pages, in block order. So whatever code reads the table
//! meanwhile, in whichever process, finds each block either whole or beyond the end.

use std::cell::RefMut;
use std::ops::Range;

use pgrx::pg_sys;

use crate::page::PAGE_SIZE;
use crate::pg::storage::append_queue::Turn;
use crate::pg::{BulkInsertState, Relation, session, version};

const MAIN: pg_sys::ForkNumber::Type = pg_sys::ForkNumber::MAIN_FORKNUM;

/// Aligned for direct I/O.
#[derive(Clone)]
#[repr(C, align(4096))]
pub(in crate::pg) struct PrivatePage(pub [u8; PAGE_SIZE]);

/// The most pages that every version writes in one system call.
pub const MAX_DIRECT_PAGES: usize = 32;

/// Private pages with the block numbers that they will have.
#[must_use]
pub(in crate::pg) struct DirectWrite<'a> {
    table: Relation<'a>,
    turn: Option<&'a Turn<'a>>,
    pages: RefMut<'a, [PrivatePage]>,
    first: u32,
    checkpoint: pg_sys::XLogRecPtr,
}

impl<'a> DirectWrite<'a> {
    /// For up to `count` pages. In a parallel load the leader vouches for the file, and `turn` is
    /// from the load's queue.
    pub fn begin(
        table: Relation<'a>,
        state: &'a BulkInsertState,
        turn: Option<&'a Turn<'a>>,
        count: usize,
    ) -> Self {
        assert!(
            state.participant.bypasses_buffers().unwrap_or(table.may_bypass_buffers())
                && turn.is_some() == state.queue().is_some(),
            "others may be using this file"
        );
        let pages = RefMut::map(state.private.borrow_mut(), |pages| {
            crate::memory::resize(pages, state.private_pages, PrivatePage([0; PAGE_SIZE]));
            &mut pages[..count.min(state.private_pages)]
        });
        // SAFETY: the table is open.
        let length = unsafe { pg_sys::smgrnblocks(version::storage_manager(table.as_ptr()), MAIN) };
        let first = turn.map_or(length, |turn| turn.choose_blocks(length, pages.len() as u32));
        // SAFETY: reads shared memory under its lock.
        Self { table, turn, pages, first, checkpoint: unsafe { pg_sys::GetRedoRecPtr() } }
    }

    /// Has `fill` turn each page from zeros into a logged page, given its number and its block.
    /// Then writes them all, and returns their blocks.
    pub fn commit(mut self, mut fill: impl FnMut(usize, &mut [u8; PAGE_SIZE], u32)) -> Range<u32> {
        let blocks = self.first..self.first + self.pages.len() as u32;
        let mut pointers = Vec::with_capacity(self.pages.len());
        // SAFETY: see `begin`. No buffer can hold the blocks, as they do not exist yet.
        unsafe {
            for (n, (PrivatePage(page), block)) in
                self.pages.iter_mut().zip(self.first..).enumerate()
            {
                page.fill(0);
                fill(n, page, block);
                pointers.push(page.as_mut_ptr().cast());
                pg_sys::PageSetChecksumInplace(pointers[n], block);
            }
            self.turn.inspect(|turn| turn.wait_for_earlier());
            let file = version::storage_manager(self.table.as_ptr());
            let append = || version::append_blocks(file, self.first, &pointers);
            version::count_extension(pointers.len() as u32, append);

            // A checkpoint that began after the records may have synced the file before the
            // write, and recovery from it would replay neither. Images of the pages cover that.
            if self.table.needs_wal() && pg_sys::GetRedoRecPtr() != self.checkpoint {
                let mut file = version::file_of(self.table.data());
                for (page, block) in pointers.into_iter().zip(blocks.clone()) {
                    pg_sys::log_newpage(&mut file, MAIN, block, page, true);
                }
            }
        }
        blocks
    }
}

impl Relation<'_> {
    /// Whether it is safe for new pages to go straight to its file.
    pub(crate) fn may_bypass_buffers(self) -> bool {
        self.has_own_storage() && !self.is_temporary() && !session::zeroes_damaged_pages()
    }
}
