//! Slots of our own, for rows that we copy or decode.

use std::slice;

use pgrx::pg_sys;

use crate::page::{self, HeapTupleFields};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::guarded;
use crate::pg::{Relation, Slot, Tid};

/// Heap tuple slots of one row type, with the memory of their rows.
pub(crate) struct SlotPool {
    context: OwnedContext,
    /// A copy, so that no slot holds a reference that a transaction's end would have to release.
    descriptor: pg_sys::TupleDesc,
    slots: Vec<*mut pg_sys::TupleTableSlot>,
    used: usize,
    /// Words, for alignment: the tuple that [`Self::decode`] last made.
    decoded: Vec<u64>,
}

impl SlotPool {
    pub fn new(table: Relation<'_>) -> Self {
        let context = OwnedContext::new(c"bulkheap slots");
        // SAFETY: an open table has a descriptor.
        let descriptor =
            context.enter(|| unsafe { pg_sys::CreateTupleDescCopy(table.data().rd_att) });
        Self { context, descriptor, slots: Vec::new(), used: 0, decoded: Vec::new() }
    }

    fn next_slot(&mut self) -> *mut pg_sys::TupleTableSlot {
        if self.used == self.slots.len() {
            // SAFETY: the descriptor lives in the same context as the slot.
            self.slots.push(self.context.enter(|| unsafe {
                pg_sys::MakeTupleTableSlot(self.descriptor, &raw const pg_sys::TTSOpsHeapTuple)
            }));
        }
        self.used += 1;
        self.slots[self.used - 1]
    }

    /// Adds a copy of a row of this pool's type.
    pub fn push(&mut self, row: &Slot<'_>) -> Slot<'_> {
        let (copy, row) = (self.next_slot(), row.as_ptr());
        // SAFETY: `ExecCopySlot`. The copy owns its tuple, in the context that made the slot.
        unsafe {
            let copy_slot = pg_sys::TTSOpsHeapTuple.copyslot.unwrap_unchecked();
            guarded(|| copy_slot(copy, row));
            Slot::from_raw(copy)
        }
    }

    /// Empties the pool, and presents an encoded row as the tuple stored at `tid`.
    pub fn decode(
        &mut self,
        row: page::Row<'_>,
        fields: HeapTupleFields,
        table: Relation<'_>,
        tid: Tid,
    ) -> Slot<'_> {
        const HEADER_WORDS: usize = size_of::<pg_sys::HeapTupleData>().div_ceil(8);
        self.clear();
        let slot = self.next_slot();
        self.decoded.resize(HEADER_WORDS + row.tuple_size().div_ceil(8), 0);
        // SAFETY: `decoded` has room for a tuple's descriptor and then its bytes, and stays
        // untouched while the returned slot borrows the pool.
        unsafe {
            let tuple = self.decoded.as_mut_ptr().cast::<pg_sys::HeapTupleData>();
            let data = self.decoded.as_mut_ptr().add(HEADER_WORDS).cast::<u8>();
            let bytes = slice::from_raw_parts_mut(data, row.tuple_size());
            row.write_tuple(fields, tid.block, tid.offset, bytes);
            tuple.write(pg_sys::HeapTupleData {
                t_len: row.tuple_size() as u32,
                t_self: tid.to_raw(),
                t_tableOid: table.oid(),
                t_data: data.cast(),
            });
            Slot::from_raw(pg_sys::ExecStoreHeapTuple(tuple, slot, false))
        }
    }

    /// Empties the pool, and presents an encoded row that is not stored yet.
    pub fn decode_new(&mut self, row: page::Row<'_>, table: Relation<'_>) -> Slot<'_> {
        let nowhere = Tid { block: pg_sys::InvalidBlockNumber, offset: 0 };
        self.decode(row, HeapTupleFields { transaction: 0, command: 0 }, table, nowhere)
    }

    /// Adds a copy of a row that this transaction has deleted from a table of this pool's type.
    pub fn fetch(&mut self, table: Relation<'_>, tid: Tid) -> Slot<'_> {
        // SAFETY: the slot is the table's kind, and has a row while it is copied.
        unsafe {
            let slot = pg_sys::table_slot_create(table.as_ptr(), std::ptr::null_mut());
            assert!(table.fetch_into(slot, tid), "a row that was just deleted is missing");
            let mut copy = self.push(&Slot::from_raw(slot));
            pg_sys::ExecDropSingleTupleTableSlot(slot);
            copy.set_tid(tid);
            copy
        }
    }

    pub fn len(&self) -> usize {
        self.used
    }

    /// Where the first row was stored, even if the pool has been cleared since.
    pub fn first_tid(&self) -> Tid {
        // SAFETY: a slot lasts as long as the pool.
        Tid::from_raw(unsafe { (*self.slots[0]).tts_tid })
    }

    pub fn memory(&self) -> usize {
        self.context.size()
    }

    pub fn rows(&mut self) -> impl Iterator<Item = Slot<'_>> {
        // SAFETY: each used slot holds a row, and is handed out once.
        self.slots[..self.used].iter().map(|&slot| unsafe { Slot::from_raw(slot) })
    }

    /// Runs `work` on the filled slots, with allocations going to the pool.
    pub(in crate::pg) fn with_raw<T>(
        &mut self,
        work: impl FnOnce(&mut [*mut pg_sys::TupleTableSlot]) -> T,
    ) -> T {
        self.context.enter(|| work(&mut self.slots[..self.used]))
    }

    /// Forgets the rows. Each slot frees its tuple when it gets the next.
    pub fn clear(&mut self) {
        self.used = 0;
    }
}
