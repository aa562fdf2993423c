//! Reading a relation's pages as they are.

use std::ffi::c_int;

use pgrx::pg_sys;

use crate::page::PAGE_SIZE;
use crate::pg::{Relation, session};

impl Relation<'_> {
    /// A standby has no file for an unlogged table.
    pub(crate) fn has_readable_file(self) -> bool {
        self.needs_wal() || !session::is_standby()
    }

    /// Shows a copy of each of these blocks, through a ring of buffers.
    pub(crate) fn read_pages(
        self,
        blocks: impl Iterator<Item = u32>,
        mut visit: impl FnMut(u32, &[u8; PAGE_SIZE]),
    ) {
        let (main, mode) = (pg_sys::ForkNumber::MAIN_FORKNUM, pg_sys::ReadBufferMode::RBM_NORMAL);
        // SAFETY: the relation is open, and each page is copied under its lock.
        unsafe {
            let ring = pg_sys::GetAccessStrategy(pg_sys::BufferAccessStrategyType::BAS_BULKREAD);
            for block in blocks {
                pgrx::check_for_interrupts!();
                let buffer = pg_sys::ReadBufferExtended(self.as_ptr(), main, block, mode, ring);
                pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as c_int);
                let page = *pg_sys::BufferGetPage(buffer).cast::<[u8; PAGE_SIZE]>();
                pg_sys::UnlockReleaseBuffer(buffer);
                visit(block, &page);
            }
            pg_sys::FreeAccessStrategy(ring);
        }
    }
}
