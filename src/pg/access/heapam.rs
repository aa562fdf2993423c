//! Writing through heap's own functions, and finding the free space that they would use.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, InvalidBlockNumber};

use crate::page::{self, Run, Stamp};
use crate::pg::access::tableam;
use crate::pg::storage::append_queue::AppendQueue;
use crate::pg::storage::direct_pages::{MAX_DIRECT_PAGES, PrivatePage};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::{session, version};
use crate::pg::{Format, InsertOptions, Relation, Slot, SlotPool, Tid};

/// Where a statement's pages are built. In shared buffers it recycles a ring, so that it evicts
/// little else.
pub(crate) struct Workspace {
    pub(in crate::pg) strategy: pg_sys::BufferAccessStrategy,
    _memory: OwnedContext,
    /// Where pages that bypass shared buffers are built. Allocated on first use.
    pub(in crate::pg) staging: RefCell<Vec<PrivatePage>>,
    pub(in crate::pg) staging_pages: usize,
    pub(in crate::pg) team: Option<Team>,
}

/// How one of the processes that fill a new table together adds its pages.
#[derive(Clone, Copy)]
pub(crate) struct Team {
    /// Null if no worker could start. Lives until every process has ended its load.
    pub(in crate::pg) queue: *const AppendQueue,
    /// The same in every process: the buffer manager knows nothing of blocks that are chosen and
    /// not yet written.
    pub(in crate::pg) bypasses_buffers: bool,
}

impl Workspace {
    /// It may use up to `staging_size` bytes of private memory.
    pub fn new(staging_size: usize, team: Option<Team>) -> Self {
        let memory = OwnedContext::new(c"bulkheap ring");
        let bulk_write = pg_sys::BufferAccessStrategyType::BAS_BULKWRITE;
        // SAFETY: only allocates. A ring holds no pins.
        let strategy = memory.enter(|| unsafe { pg_sys::GetAccessStrategy(bulk_write) });
        let staging_pages = (staging_size / page::PAGE_SIZE).min(MAX_DIRECT_PAGES);
        Self { strategy, _memory: memory, staging: RefCell::default(), staging_pages, team }
    }

    /// Whether other processes append too, which rules out heap's own insert path.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.team.is_some()
    }

    pub(in crate::pg) fn queue(&self) -> Option<&AppendQueue> {
        // SAFETY: see `Team::queue`.
        unsafe { self.team?.queue.as_ref() }
    }

    /// Whether new pages may go straight to the table's file.
    pub fn may_bypass_buffers(&self, table: Relation<'_>, options: InsertOptions) -> bool {
        table.has_own_storage()
            && self.staging_pages > 0
            && !table.is_temporary()
            // Setting a page's visibility map bit takes its buffer.
            && !options.is_frozen()
            && !session::zeroes_damaged_pages()
    }

    /// Lends heap a fresh bulk-insert state. One that lasted would keep heap on its old page, and
    /// from 16 make it extend ahead, leaving empty pages between ours.
    fn lend(&self, insert: impl FnOnce(pg_sys::BulkInsertState)) {
        let mut state = raw::BulkInsertState {
            strategy: self.strategy,
            current_buffer: pg_sys::InvalidBuffer as pg_sys::Buffer,
            next_free: InvalidBlockNumber,
            last_free: InvalidBlockNumber,
            already_extended_by: 0,
        };
        let state = (&raw mut state).cast();
        insert(state);
        // SAFETY: the state has the server's layout.
        unsafe { pg_sys::ReleaseBulkInsertStatePin(state) }
    }
}

impl Relation<'_> {
    /// The routine that stores rows at once. Ours might hold them back.
    fn storing_routine(self) -> &'static pg_sys::TableAmRoutine {
        let ours = self.format() == Format::Bulkheap;
        let routine =
            if ours { std::ptr::from_ref(tableam::heap()) } else { self.data().rd_tableam };
        // SAFETY: routines are never freed.
        unsafe { routine.as_ref() }.expect("rows are written only to tables with storage")
    }

    /// `table_tuple_insert`.
    pub(crate) fn insert_one(
        self,
        row: &mut Slot<'_>,
        options: InsertOptions,
        workspace: &Workspace,
    ) {
        let insert = self.storing_routine().tuple_insert.expect("a required callback");
        let (table, row) = (self.as_ptr(), row.as_ptr());
        // SAFETY: the table is open for writing, and the slot holds a row of its type.
        workspace.lend(|state| unsafe {
            guarded(|| insert(table, row, options.command, options.flags, state));
        });
    }

    /// `table_multi_insert`.
    pub(crate) fn insert_many(
        self,
        rows: &mut SlotPool,
        options: InsertOptions,
        workspace: &Workspace,
    ) {
        // SAFETY: the pool's slots hold rows of the table's type.
        rows.with_raw(|slots| unsafe { self.multi_insert(slots, options, workspace) });
    }

    /// # Safety
    /// The slots hold rows of the table's type.
    unsafe fn multi_insert(
        self,
        slots: &mut [*mut pg_sys::TupleTableSlot],
        options: InsertOptions,
        workspace: &Workspace,
    ) {
        let insert = self.storing_routine().multi_insert.expect("a required callback");
        let (table, count, slots) = (self.as_ptr(), slots.len() as c_int, slots.as_mut_ptr());
        // Heap leaks an array for each call, and the tuples that it toasts.
        let leaks = OwnedContext::new(c"bulkheap multi-insert");
        leaks.enter(|| {
            // SAFETY: the caller's.
            workspace.lend(|state| unsafe {
                guarded(|| insert(table, slots, count, options.command, options.flags, state));
            })
        });
    }

    /// Has heap put encoded rows on its target page, or wherever it finds room. Returns where.
    pub(crate) fn insert_run(
        self,
        run: Run<'_>,
        options: InsertOptions,
        workspace: &Workspace,
    ) -> Vec<Tid> {
        assert!(self.format() != Format::Other, "only heap takes tuples in bare slots");
        let words = |row: page::Row<'_>| row.tuple_size().div_ceil(8);
        let mut data = vec![0u64; run.rows().map(words).sum()];
        let mut slots = vec![pg_sys::HeapTupleTableSlot::default(); run.count().into()];
        let mut pointers = Vec::with_capacity(slots.len());
        let mut next = data.as_mut_ptr();
        let unstamped = Stamp { transaction: 0, command: 0 };
        // SAFETY: each tuple gets the aligned words counted for it. Heap only fetches the tuple
        // from a slot, and one that claims to own its tuple hands it over as it is. The slots
        // are never cleared, so that claim frees nothing.
        unsafe {
            for (row, slot) in run.rows().zip(&mut slots) {
                let bytes = std::slice::from_raw_parts_mut(next.cast(), row.tuple_size());
                row.write_tuple(unstamped, InvalidBlockNumber, 0, bytes);
                slot.tupdata.t_len = row.tuple_size() as u32;
                slot.tupdata.t_data = next.cast();
                slot.base.type_ = pg_sys::NodeTag::T_TupleTableSlot;
                slot.base.tts_flags = pg_sys::TTS_FLAG_SHOULDFREE as u16;
                slot.base.tts_ops = &raw const pg_sys::TTSOpsHeapTuple;
                let slot: *mut pg_sys::HeapTupleTableSlot = slot;
                (*slot).tuple = &raw mut (*slot).tupdata;
                pointers.push(slot.cast());
                next = next.add(words(row));
            }
            self.multi_insert(&mut pointers, options, workspace);
        }
        slots.iter().map(|slot| Tid::from_raw(slot.base.tts_tid)).collect()
    }

    fn target_block(self) -> *mut u32 {
        // SAFETY: the table is open. Callers use the result before any invalidation is read.
        unsafe { &raw mut (*version::storage_manager(self.as_ptr())).smgr_targblock }
    }

    /// Makes `block` the first page that heap tries for the next row.
    pub(crate) fn set_target_block(self, block: u32) {
        // SAFETY: see `target_block`.
        unsafe { *self.target_block() = block }
    }

    /// Finds the existing page that heap would choose for a tuple that wants `space`, makes it
    /// heap's target, and returns its free space. Follows `RelationGetBufferForTuple`.
    pub(crate) fn find_room(
        self,
        space: usize,
        options: InsertOptions,
        workspace: &Workspace,
    ) -> Option<usize> {
        let valid = |block| (block != InvalidBlockNumber).then_some(block);
        let use_map = options.reuses_free_space();
        // SAFETY: the table is open, and `space` is at most that of the largest tuple.
        unsafe {
            let mut block = valid(*self.target_block())
                .or_else(|| {
                    valid(use_map.then(|| pg_sys::GetPageWithFreeSpace(self.as_ptr(), space))?)
                })
                .or_else(|| self.block_count().checked_sub(1))?;
            loop {
                pgrx::check_for_interrupts!();
                let free = self.free_space_on(block, workspace);
                if free >= space {
                    self.set_target_block(block);
                    return Some(free);
                }
                block = valid(use_map.then(|| {
                    pg_sys::RecordAndGetPageWithFreeSpace(self.as_ptr(), block, free, space)
                })?)?;
            }
        }
    }

    fn free_space_on(self, block: u32, workspace: &Workspace) -> usize {
        let (main, mode) = (pg_sys::ForkNumber::MAIN_FORKNUM, pg_sys::ReadBufferMode::RBM_NORMAL);
        // SAFETY: the page is read under a pin and a share lock.
        unsafe {
            let buffer =
                pg_sys::ReadBufferExtended(self.as_ptr(), main, block, mode, workspace.strategy);
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as c_int);
            let page = pg_sys::BufferGetPage(buffer);
            let is_new = pg_sys::PageIsNew(page);
            let free =
                if is_new { page::EMPTY_PAGE_SPACE } else { pg_sys::PageGetHeapFreeSpace(page) };
            pg_sys::UnlockReleaseBuffer(buffer);
            free
        }
    }

    /// Visits the rows that are committed or this transaction's own, in physical order.
    pub(crate) fn scan(self, mut visit: impl FnMut(&mut Slot<'_>)) {
        use pg_sys::ScanOptions::{SO_ALLOW_STRAT, SO_TYPE_SEQSCAN};
        assert!(self.format() != Format::Other);
        let (table, flags) = (self.as_ptr(), SO_TYPE_SEQSCAN | SO_ALLOW_STRAT);
        // SAFETY: the table is stored as heap, and the slot is of its kind.
        unsafe {
            let slot = pg_sys::table_slot_create(table, null_mut());
            let snapshot = &raw mut pg_sys::SnapshotSelfData;
            let scan = pg_sys::heap_beginscan(table, snapshot, 0, null_mut(), null_mut(), flags);
            while pg_sys::heap_getnextslot(scan, pg_sys::ScanDirection::ForwardScanDirection, slot)
            {
                (*slot).tts_tableOid = (*table).rd_id;
                visit(&mut Slot::from_raw(slot));
            }
            pg_sys::ExecDropSingleTupleTableSlot(slot);
            pg_sys::heap_endscan(scan);
        }
    }

    /// Offers what is left of a page to later inserts.
    pub(crate) fn record_free_space(self, block: u32, free: usize) {
        // SAFETY: the table is open, and the map is only a hint.
        unsafe { pg_sys::RecordPageWithFreeSpace(self.as_ptr(), block, free) }
    }

    /// Fails if a serializable transaction has read the whole table and this write makes a cycle.
    pub(crate) fn check_serializable_conflict(self) {
        // SAFETY: the table is open. With no tuple and no block, only its own lock is checked.
        unsafe {
            let table = self.as_ptr();
            guarded(|| raw::CheckForSerializableConflictIn(table, null_mut(), InvalidBlockNumber));
        }
    }

    /// Tells the statistics system of rows that did not pass through heap.
    pub(crate) fn count_inserts(self, rows: u64) {
        // SAFETY: the table is open.
        unsafe { pg_sys::pgstat_count_heap_insert(self.as_ptr(), rows as i64) }
    }
}
