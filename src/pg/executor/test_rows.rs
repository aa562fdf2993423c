//! Rows made from nothing, for tests that drive a writer directly.

use pgrx::pg_sys;

use crate::pg::{Relation, Slot};

/// Presents each value as a row of a table whose only column is an `int`.
pub fn integers(
    table: Relation<'_>,
    values: impl Iterator<Item = i32>,
    mut take: impl FnMut(&mut Slot<'_>),
) {
    // SAFETY: the slot has the table's one column, and is cleared before each row is stored.
    unsafe {
        let slot =
            pg_sys::MakeSingleTupleTableSlot(table.data().rd_att, &raw const pg_sys::TTSOpsVirtual);
        for value in values {
            pg_sys::ExecStoreAllNullTuple(slot);
            (*(*slot).tts_values, *(*slot).tts_isnull) = (value.into(), false);
            take(&mut Slot::from_raw(slot));
        }
        pg_sys::ExecDropSingleTupleTableSlot(slot);
    }
}
