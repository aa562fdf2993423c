//! Reading back rows that this transaction has stored in a heap, or deleted there.

use std::ptr::null_mut;

use pgrx::pg_sys;

use crate::btree::HeapTid;
use crate::page;
use crate::pg::access::heap_delete::row_at;
use crate::pg::{Format, Relation, Slot, Tid};

impl Relation<'_> {
    /// Visits these rows, each with the value that comes with it, until `visit` returns false.
    ///
    /// Such a row cannot be pruned away. Once we have had its page's lock, no prune is under way,
    /// and our pin keeps another from moving the row.
    pub(crate) fn read_own_rows<T>(
        self,
        rows: impl Iterator<Item = (HeapTid, T)>,
        mut visit: impl FnMut(&mut Slot<'_>, T) -> bool,
    ) {
        assert!(self.format() != Format::Other);
        let (table, mut pinned) = (self.as_ptr(), None);
        // SAFETY: the slot is heap's kind, holds a pin of its own, and is dropped before `tuple`.
        unsafe {
            let slot = pg_sys::table_slot_create(table, null_mut());
            let mut tuple = pg_sys::HeapTupleData::default();
            let tuple = &raw mut tuple;
            for (tid, value) in rows {
                let (block, offset) = (tid.block(), tid.offset());
                let buffer = match pinned {
                    Some((same, buffer)) if same == block => buffer,
                    _ => {
                        pgrx::check_for_interrupts!();
                        pinned.inspect(|&(_, buffer)| pg_sys::ReleaseBuffer(buffer));
                        let buffer = pg_sys::ReadBuffer(table, block);
                        pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
                        page::touch(&*pg_sys::BufferGetPage(buffer).cast());
                        pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
                        pinned.insert((block, buffer)).1
                    }
                };
                *tuple =
                    row_at(pg_sys::BufferGetPage(buffer).cast(), Tid { block, offset }, self.oid());
                if !visit(
                    &mut Slot::from_raw(pg_sys::ExecStoreBufferHeapTuple(tuple, slot, buffer)),
                    value,
                ) {
                    break;
                }
            }
            pg_sys::ExecDropSingleTupleTableSlot(slot);
            pinned.inspect(|&(_, buffer)| pg_sys::ReleaseBuffer(buffer));
        }
    }
}
