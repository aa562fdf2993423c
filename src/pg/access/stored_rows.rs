//! Reading back rows that this transaction has stored in a heap.

use std::ptr::null_mut;

use pgrx::pg_sys;

use crate::btree::HeapTid;
use crate::page::{self, PAGE_HEADER_SIZE};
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
            let mut tuple = pg_sys::HeapTupleData { t_tableOid: self.oid(), ..Default::default() };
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
                let page = pg_sys::BufferGetPage(buffer);
                let header = page.cast::<pg_sys::PageHeaderData>();
                let lines = (usize::from((*header).pd_lower) - PAGE_HEADER_SIZE)
                    / size_of::<pg_sys::ItemIdData>();
                assert!((1..=lines).contains(&offset.into()));
                let line = *(&raw const (*header).pd_linp)
                    .cast::<pg_sys::ItemIdData>()
                    .add(usize::from(offset) - 1);
                assert!(
                    line.lp_flags() == pg_sys::LP_NORMAL,
                    "a row that was just stored is missing"
                );
                (*tuple).t_len = line.lp_len();
                (*tuple).t_data = page.add(line.lp_off() as usize).cast();
                (*tuple).t_self = Tid { block, offset }.to_raw();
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
