//! Writing through heap's own functions, and finding the free space that they would use.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, InvalidBlockNumber};

use crate::page::{self, HeapTupleFields, Run};
use crate::pg::intercept::tableam;
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{BulkInsertState, Format, InsertOptions, Relation, Slot, SlotPool, Tid, version};

/// The row that a statement is about to replace or to delete.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct OldRow<'a> {
    pub(super) table: pg_sys::Oid,
    tid: Tid,
    /// The query's, and the one that a foreign key's action must also see the row in.
    pub(super) snapshots: [pg_sys::Snapshot; 2],
    lifetime: PhantomData<&'a ()>,
}

impl OldRow<'_> {
    /// # Safety
    /// A query has found a row of the table there, and its snapshots outlast the chosen lifetime.
    pub(in crate::pg) unsafe fn new(
        table: Relation<'_>,
        tid: Tid,
        snapshots: [pg_sys::Snapshot; 2],
    ) -> Self {
        Self { table: table.oid(), tid, snapshots, lifetime: PhantomData }
    }

    /// Whether it is a row of this table that needs no look with a second snapshot.
    #[inline]
    pub(crate) fn is_plain_row_of(self, table: Relation<'_>) -> bool {
        self.table == table.oid() && self.snapshots[1].is_null()
    }

    /// Where it is.
    pub fn tid(self) -> Tid {
        self.tid
    }
}

/// The indexes in which a row's new version needs an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum NewEntries {
    None,
    #[allow(dead_code, reason = "before PostgreSQL 16 no update gives it")]
    Summarizing,
    All,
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
        bulk_state: Option<&BulkInsertState>,
    ) {
        let insert = self.storing_routine().tuple_insert.expect("a required callback");
        let (table, row) = (self.as_ptr(), self.own_row(row));
        // SAFETY: the table is open for writing, and the slot holds a row of its type.
        let insert = |state| unsafe {
            guarded(|| insert(table, row, options.command, options.flags, state))
        };
        match bulk_state {
            Some(bulk_state) => bulk_state.lend(insert),
            None => insert(null_mut()),
        }
    }

    /// `table_tuple_update`, which waits for any transaction that has locked the old row. `None`, with
    /// nothing stored, if that row has changed meanwhile.
    #[inline]
    pub(crate) fn update_one(
        self,
        old: OldRow<'_>,
        row: &mut Slot<'_>,
        options: InsertOptions,
    ) -> Option<NewEntries> {
        assert!(old.table == self.oid(), "the old row is of another table");
        let (table, mut tid) = (self.as_ptr(), old.tid.to_raw());
        let rows = (&raw mut tid, self.own_row(row));
        // SAFETY: see `OldRow::new`. The slot holds a row of the table's type.
        unsafe { guarded(|| version::update_row(table, rows, options.command, old.snapshots)) }
    }

    /// Stores a row that others wait for only until `claim` has returned whether it stays. It holds the
    /// speculative insertion lock meanwhile.
    #[inline]
    pub(crate) fn insert_speculative(
        self,
        row: &mut Slot<'_>,
        options: InsertOptions,
        claim: impl FnOnce(&mut Slot<'_>) -> bool,
    ) -> bool {
        let (table, slot, routine) = (self.as_ptr(), self.own_row(row), self.storing_routine());
        let insert = routine.tuple_insert_speculative.expect("a required callback");
        let complete = routine.tuple_complete_speculative.expect("a required callback");
        // SAFETY: the steps of `ExecInsert`, for a row of the table's type.
        unsafe {
            let transaction = pg_sys::GetCurrentTransactionId();
            let token = pg_sys::SpeculativeInsertionLockAcquire(transaction);
            guarded(|| insert(table, slot, options.command, 0, null_mut(), token));
            let stays = claim(row);
            guarded(|| complete(table, slot, token, stays));
            pg_sys::SpeculativeInsertionLockRelease(transaction);
            stays
        }
    }

    /// # Safety
    /// `slot` has a row that was fetched from this table, and the snapshot is valid.
    pub(in crate::pg) unsafe fn sees(
        self,
        slot: *mut pg_sys::TupleTableSlot,
        snapshot: pg_sys::Snapshot,
    ) -> bool {
        let sees = self.storing_routine().tuple_satisfies_snapshot.expect("a required callback");
        // SAFETY: the row is of this table, whose routine is asked.
        unsafe { guarded(|| sees(self.as_ptr(), slot, snapshot)) }
    }

    /// Returns whether there is a row at `tid`, visible or not.
    ///
    /// # Safety
    /// `slot` is the table's kind, and its row is not in use.
    #[inline]
    pub(in crate::pg) unsafe fn fetch_into(
        self,
        slot: *mut pg_sys::TupleTableSlot,
        tid: Tid,
    ) -> bool {
        let (table, tid) = (self.as_ptr(), &mut tid.to_raw());
        // SAFETY: the slot is the table's kind, and its row is not in use.
        unsafe {
            let routine = (*table).rd_tableam.as_ref().expect("the table has storage");
            let fetch = routine.tuple_fetch_row_version.unwrap_unchecked();
            guarded(|| fetch(table, tid, &raw mut pg_sys::SnapshotAnyData, slot))
        }
    }

    /// `table_finish_bulk_insert`, for which heap has no use.
    pub(crate) fn finish_bulk_insert(self, options: InsertOptions) {
        if let Some(finish) = self.storing_routine().finish_bulk_insert {
            // SAFETY: the table is open for writing.
            unsafe { guarded(|| finish(self.as_ptr(), options.flags)) }
        }
    }

    /// `table_multi_insert`.
    pub(crate) fn insert_many(
        self,
        rows: &mut SlotPool,
        options: InsertOptions,
        bulk_state: &BulkInsertState,
    ) {
        // SAFETY: the pool's slots hold rows of the table's type.
        rows.with_raw(|slots| unsafe { self.multi_insert(slots, options, bulk_state) });
    }

    /// # Safety
    /// The slots hold rows of the table's type.
    unsafe fn multi_insert(
        self,
        slots: &mut [*mut pg_sys::TupleTableSlot],
        options: InsertOptions,
        bulk_state: &BulkInsertState,
    ) {
        let insert = self.storing_routine().multi_insert.expect("a required callback");
        let (table, count, slots) = (self.as_ptr(), slots.len() as c_int, slots.as_mut_ptr());
        // Heap leaks an array for each call, and the tuples that it toasts.
        let leaks = OwnedContext::new(c"bulkheap multi-insert");
        leaks.enter(|| {
            // SAFETY: the table is open for writing, and the rows are of its type.
            bulk_state.lend(|state| unsafe {
                guarded(|| insert(table, slots, count, options.command, options.flags, state));
            })
        });
    }

    /// Has heap put encoded rows on its target page, or wherever it finds room. Returns where.
    pub(crate) fn insert_run(
        self,
        run: Run<'_>,
        options: InsertOptions,
        bulk_state: &BulkInsertState,
    ) -> Vec<Tid> {
        assert!(self.format() != Format::Other, "only heap takes tuples in bare slots");
        let words = |row: page::Row<'_>| row.tuple_size().div_ceil(8);
        let mut data = vec![0u64; run.rows().map(words).sum()];
        let mut slots = vec![pg_sys::HeapTupleTableSlot::default(); run.count().into()];
        let mut pointers = Vec::with_capacity(slots.len());
        let mut next = data.as_mut_ptr();
        let no_fields = HeapTupleFields { transaction: 0, command: 0 };
        // SAFETY: each tuple gets the aligned words counted for it. Heap only fetches the tuple
        // from a slot, and one that claims to own its tuple hands it over as it is. The slots
        // are never cleared, so that claim frees nothing.
        unsafe {
            for (row, slot) in run.rows().zip(&mut slots) {
                let bytes = std::slice::from_raw_parts_mut(next.cast(), row.tuple_size());
                row.write_tuple(no_fields, InvalidBlockNumber, 0, bytes);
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
            self.multi_insert(&mut pointers, options, bulk_state);
        }
        slots.iter().map(|slot| Tid::from_raw(slot.base.tts_tid)).collect()
    }

    /// `heap_insert`, for a row that needs no TOAST. Returns where it is.
    pub(crate) fn insert_encoded(
        self,
        row: page::Row<'_>,
        options: InsertOptions,
        bulk_state: &BulkInsertState,
    ) -> Tid {
        assert!(self.format() != Format::Other);
        let (size, no_fields) = (row.tuple_size(), HeapTupleFields { transaction: 0, command: 0 });
        let mut data = vec![0u64; size.div_ceil(8)];
        let mut tuple = pg_sys::HeapTupleData {
            t_len: size as u32,
            t_data: data.as_mut_ptr().cast(),
            ..Default::default()
        };
        // SAFETY: the tuple has so many aligned bytes, and is of the table's type.
        bulk_state.lend(|state| unsafe {
            row.write_tuple(
                no_fields,
                InvalidBlockNumber,
                0,
                std::slice::from_raw_parts_mut(tuple.t_data.cast(), size),
            );
            pg_sys::heap_insert(self.as_ptr(), &mut tuple, options.command, options.flags, state);
        });
        Tid::from_raw(tuple.t_self)
    }

    /// Whether the free space map leads to a page for a tuple of this size.
    pub(crate) fn has_recorded_room(self, size: usize) -> bool {
        let space = self.fill_factor().space_wanted(size.min(page::MAX_TUPLE_SIZE));
        // SAFETY: the table is open, and `space` is at most that of the largest tuple.
        unsafe { pg_sys::GetPageWithFreeSpace(self.as_ptr(), space) != InvalidBlockNumber }
    }

    fn target_block(self) -> *mut u32 {
        // SAFETY: the table is open. Callers use the result before any invalidation is read.
        unsafe { &raw mut (*version::storage_manager(self.as_ptr())).smgr_targblock }
    }

    /// Makes `block` the first page that heap tries for the next row.
    pub(crate) fn set_target_block(self, block: u32) {
        // SAFETY: the field is this backend's own, and the table is open.
        unsafe { *self.target_block() = block }
    }

    /// Finds the existing page that heap would choose for a tuple that wants `space`, makes it
    /// heap's target, and returns it with its free space. Follows `RelationGetBufferForTuple`
    /// in its order: the target, the free space map, the last block. That function also locks the
    /// page and its visibility map, and extends the table. Those are needless for an answer that is
    /// only a hint: whoever stores the row locks the page and looks again.
    pub(crate) fn find_room(
        self,
        space: usize,
        options: InsertOptions,
        bulk_state: &BulkInsertState,
    ) -> Option<(u32, usize)> {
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
                let free = self.free_space_on(block, bulk_state);
                if free >= space {
                    self.set_target_block(block);
                    return Some((block, free));
                }
                block = valid(use_map.then(|| {
                    pg_sys::RecordAndGetPageWithFreeSpace(self.as_ptr(), block, free, space)
                })?)?;
            }
        }
    }

    fn free_space_on(self, block: u32, bulk_state: &BulkInsertState) -> usize {
        let (main, mode) = (pg_sys::ForkNumber::MAIN_FORKNUM, pg_sys::ReadBufferMode::RBM_NORMAL);
        // SAFETY: the page is read under a pin and a share lock.
        unsafe {
            let buffer =
                pg_sys::ReadBufferExtended(self.as_ptr(), main, block, mode, bulk_state.strategy());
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
    pub(crate) fn scan(self, visit: impl FnMut(&mut Slot<'_>)) {
        // SAFETY: that snapshot is a constant.
        unsafe { self.scan_under(&raw mut pg_sys::SnapshotSelfData, visit) }
    }

    /// # Safety
    /// The snapshot is valid throughout.
    pub(super) unsafe fn scan_under(
        self,
        snapshot: pg_sys::Snapshot,
        mut visit: impl FnMut(&mut Slot<'_>),
    ) {
        use pg_sys::ScanOptions::{SO_ALLOW_PAGEMODE, SO_ALLOW_STRAT, SO_TYPE_SEQSCAN};
        assert!(self.format() != Format::Other);
        let (table, flags) = (self.as_ptr(), SO_TYPE_SEQSCAN | SO_ALLOW_STRAT | SO_ALLOW_PAGEMODE);
        // SAFETY: the table is stored as heap, and the slot is of its kind.
        unsafe {
            let slot = pg_sys::table_slot_create(table, null_mut());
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
