//! How the workers of an INSERT and its leader keep in step.
//!
//! The leader lists the tables that workers may write to. A worker answers with where it has put
//! rows, in a tuple that no row could be, so the Gather's queue keeps that in order and bounds it.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use pgrx::pg_sys::{self, MinimalTupleData, Oid};

/// Rows for any further partition go to the leader.
const MOST_TABLES: usize = 4096;
/// The header is all zeros but for the length. A row's has the offset of its values.
const HEADER_SIZE: usize = offset_of!(MinimalTupleData, t_bits).next_multiple_of(8);

/// In shared memory. Only the leader adds to it.
pub struct OpenTables {
    count: AtomicUsize,
    tables: [AtomicU32; MOST_TABLES],
}

impl Default for OpenTables {
    fn default() -> Self {
        Self { count: 0.into(), tables: [const { AtomicU32::new(0) }; MOST_TABLES] }
    }
}

impl OpenTables {
    /// Returns false if the list is full.
    pub fn add(&self, table: Oid) -> bool {
        let count = self.count.load(Relaxed);
        let Some(entry) = self.tables.get(count) else { return false };
        entry.store(table.to_u32(), Relaxed);
        self.count.store(count + 1, Release);
        true
    }

    /// Looks for a table among those that have been added since `seen`, and returns its number.
    #[inline]
    pub fn find_new(&self, table: Oid, seen: &mut usize) -> Option<u32> {
        let new = std::mem::replace(seen, self.count.load(Acquire))..*seen;
        new.into_iter().find(|&n| self.tables[n].load(Relaxed) == table.to_u32()).map(|n| n as u32)
    }
}

/// Rows that lie one after another on a page.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Stretch {
    /// Its number in [`OpenTables`].
    pub table: u32,
    pub block: u32,
    pub first: u16,
    pub count: u16,
}

/// # Safety
/// `slot` is of the kind for minimal tuples, and the current memory lasts as long.
pub(super) unsafe fn store(slot: *mut pg_sys::TupleTableSlot, stretches: &[Stretch]) {
    let size = HEADER_SIZE + size_of_val(stretches);
    // SAFETY: the tuple has so many bytes, and the slot frees it.
    unsafe {
        let tuple = pg_sys::palloc0(size).cast::<MinimalTupleData>();
        (*tuple).t_len = size as u32;
        tuple
            .byte_add(HEADER_SIZE)
            .cast::<Stretch>()
            .copy_from(stretches.as_ptr(), stretches.len());
        pg_sys::ExecStoreMinimalTuple(tuple, slot, true);
    }
}

/// `None` for a row.
///
/// # Safety
/// `slot` holds what a Gather has got from its input.
#[inline]
pub(super) unsafe fn read(slot: *mut pg_sys::TupleTableSlot) -> Option<Vec<Stretch>> {
    // SAFETY: the operations tell which struct the slot is. The queue aligns each tuple.
    unsafe {
        let is_minimal = (*slot).tts_ops == &raw const pg_sys::TTSOpsMinimalTuple;
        let tuple = is_minimal.then(|| (*slot.cast::<pg_sys::MinimalTupleTableSlot>()).mintuple)?;
        (!tuple.is_null() && (*tuple).t_hoff == 0).then(|| {
            let count = ((*tuple).t_len as usize - HEADER_SIZE) / size_of::<Stretch>();
            std::slice::from_raw_parts(tuple.byte_add(HEADER_SIZE).cast(), count).to_vec()
        })
    }
}
