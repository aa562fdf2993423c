//! Rows set aside for later, on disk if they are many.

use pgrx::pg_sys;

use super::{Relation, Slot};

/// A tuplestore. It lives in the memory of the query that made it, and dies with it on an error.
pub struct RowStore(*mut pg_sys::Tuplestorestate);

impl RowStore {
    pub fn new(memory: usize) -> Self {
        // SAFETY: only allocates.
        Self(unsafe { pg_sys::tuplestore_begin_heap(false, false, (memory / 1024) as i32) })
    }

    pub fn push(&mut self, row: &Slot<'_>) {
        // SAFETY: the store copies the row.
        unsafe { pg_sys::tuplestore_puttupleslot(self.0, row.as_ptr()) }
    }

    /// Hands over each row, which must be of the table's type, and frees the store.
    pub fn drain(self, table: Relation<'_>, mut take: impl FnMut(&mut Slot<'_>)) {
        // SAFETY: the slot is of the kind that a tuplestore fills.
        unsafe {
            let kind = &raw const pg_sys::TTSOpsMinimalTuple;
            let slot = pg_sys::MakeSingleTupleTableSlot(table.data().rd_att, kind);
            while pg_sys::tuplestore_gettupleslot(self.0, true, false, slot) {
                pgrx::check_for_interrupts!();
                take(&mut Slot::from_raw(slot));
            }
            pg_sys::ExecDropSingleTupleTableSlot(slot);
            pg_sys::tuplestore_end(self.0);
        }
    }
}
