//! What a writer writes to.

use std::rc::Rc;

use super::FlushCallback;
use super::binding::Binding;
use super::load::State;
use crate::page::{self, HeapTupleFields, Run};
use crate::pg::access::heap_delete::Wait;
use crate::pg::access::heapam::NewEntries;
use crate::pg::{
    BulkInsertState, InsertOptions, OldRow, Relation, Slot, SlotPool, Tid, VarlenaColumns,
};

/// A table, for the length of one call to a writer. Rows stored through it are counted and
/// passed to the flush callback.
pub struct Target<'a> {
    pub(super) table: Relation<'a>,
    pub(super) load: &'a mut State,
    pub(super) on_flush: Option<&'a mut dyn FlushCallback>,
}

impl<'a> Target<'a> {
    /// The table.
    pub fn table(&self) -> Relation<'a> {
        self.table
    }

    /// What the command asks of each row.
    pub fn options(&self) -> InsertOptions {
        self.load.options
    }

    /// The bytes of rows at which a writer should store them.
    pub fn batch_size(&self) -> usize {
        self.load.resources.batch_size
    }

    pub(super) fn bulk_state(&self) -> &BulkInsertState {
        &self.load.resources.bulk_state
    }

    /// Stores one row through the table's access method.
    pub fn write_row(&mut self, row: &mut Slot<'_>) {
        self.load.binding.check_row(row);
        self.store_row(row);
    }

    /// Stores one row that is known to be of the table's type.
    pub(super) fn store_row(&mut self, row: &mut Slot<'_>) {
        self.load.binding.check_subtransaction();
        self.load.totals.single_rows += 1;
        self.table.insert_one(row, self.options(), Some(self.bulk_state()));
        self.slot_written(row.reborrow());
    }

    /// Stores a row of the table's type with no ring of buffers, which would evict pages that other
    /// tables' rows are still to fill.
    #[inline]
    pub(super) fn store_plainly(&mut self, row: &mut Slot<'_>) {
        if self.options().is_frozen() {
            return self.store_in_batch(row);
        }
        self.load.binding.check_subtransaction();
        self.table.insert_one(row, self.options(), None);
        self.slot_written(row.reborrow());
    }

    /// Stores a row of the table's type amid whole pages.
    pub(super) fn store_large_row(&mut self, row: &mut Slot<'_>) {
        if !self.options().is_frozen() {
            return self.store_row(row);
        }
        self.store_in_batch(row);
        self.load.totals.single_rows += 1;
    }

    /// Only the multi-row path keeps a page all-visible.
    fn store_in_batch(&mut self, row: &mut Slot<'_>) {
        let mut batch = Batch::new(self);
        batch.push(row);
        self.write_batch(&mut batch);
        row.set_tid(batch.slots.first_tid());
    }

    /// Replaces a row through the table's access method, after any wait for its lock. Returns false,
    /// having stored nothing, if it has been updated or deleted meanwhile.
    pub fn update_row(&mut self, old: OldRow<'_>, row: &mut Slot<'_>) -> bool {
        self.load.binding.check_row(row);
        self.store_new_version(old, row)
    }

    #[inline]
    pub(super) fn store_new_version(&mut self, old: OldRow<'_>, row: &mut Slot<'_>) -> bool {
        self.load.binding.check_subtransaction();
        let Some(entries) = self.table.update_one(old, row, self.options()) else {
            return false;
        };
        self.load.totals.rows += 1;
        self.call_back(row.reborrow(), Change::Updated(old.tid(), entries));
        true
    }

    /// Deletes a row through the table's access method, after any wait for its lock. Returns false, having
    /// deleted nothing, if it has been updated or deleted meanwhile, or if an earlier row has since the last flush.
    pub fn delete_row(&mut self, old: OldRow<'_>) -> bool {
        self.load.binding.check_subtransaction();
        if !self.load.has_refused && self.table.delete_one(old, self.options(), Wait::Yes) {
            self.row_deleted(old.tid());
        } else {
            self.load.has_refused = true;
        }
        !self.load.has_refused
    }

    #[inline]
    pub(super) fn row_deleted(&mut self, tid: Tid) {
        self.load.totals.rows += 1;
        if let Some(on_flush) = &mut self.on_flush {
            let source = Source::Deleted { table: self.table, pool: &mut None };
            on_flush.row_written(&mut WrittenRow { tid, change: Change::Deleted, source });
        }
    }

    /// Stores a row that stays only if the flush callback can claim its keys. Returns whether it does.
    pub fn write_speculative_row(&mut self, row: &mut Slot<'_>) -> bool {
        self.load.binding.check_row(row);
        self.store_speculative_row(row)
    }

    #[inline]
    pub(super) fn store_speculative_row(&mut self, row: &mut Slot<'_>) -> bool {
        self.load.binding.check_subtransaction();
        let (table, options) = (self.table, self.options());
        let stays = table.insert_speculative(row, options, |row| self.claim_keys(row.reborrow()));
        if stays {
            self.load.totals.rows += 1;
            self.call_back(row.reborrow(), Change::Speculative);
        }
        stays
    }

    pub(super) fn claim_keys(&mut self, row: Slot<'_>) -> bool {
        let row = &mut WrittenRow::of_slot(row, Change::Speculative);
        self.on_flush.as_mut().is_none_or(|on_flush| on_flush.claim_keys(row))
    }

    /// Stores a batch through the table's access method, and empties it.
    pub fn write_batch(&mut self, batch: &mut Batch) {
        if batch.is_empty() {
            return;
        }
        batch.binding.check_same(&self.load.binding);
        self.load.binding.check_subtransaction();
        self.table.insert_many(&mut batch.slots, self.options(), self.bulk_state());
        self.load.totals.flushes += 1;
        batch.slots.rows().for_each(|row| self.slot_written(row));
        batch.slots.clear();
    }

    /// Counts a row that the writer has stored by its own means, and runs the flush callback.
    ///
    /// # Safety
    /// The row is in the table, at the slot's TID, and is reported once. Indexes will point there.
    #[allow(unsafe_code)]
    pub unsafe fn row_stored(&mut self, row: &mut Slot<'_>) {
        self.load.binding.check_row(row);
        self.slot_written(row.reborrow());
    }

    fn slot_written(&mut self, row: Slot<'_>) {
        self.load.totals.rows += 1;
        self.call_back(row, Change::Inserted);
    }

    pub(super) fn call_back(&mut self, row: Slot<'_>, change: Change) {
        if let Some(on_flush) = &mut self.on_flush {
            on_flush.row_written(&mut WrittenRow::of_slot(row, change));
        }
    }

    /// Accounts for encoded rows that are now at `tids`. `pool` is kept from call to call.
    pub(super) fn run_written(
        &mut self,
        run: Run<'_>,
        tids: impl IntoIterator<Item = Tid>,
        pool: &mut Option<SlotPool>,
    ) {
        self.load.totals.rows += u64::from(run.count());
        let Some(on_flush) = &mut self.on_flush else { return };
        let (table, fields) = (self.table, self.load.options.tuple_fields());
        for (row, tid) in run.rows().zip(tids) {
            let source = Source::Encoded { row, table, fields, pool };
            on_flush.row_written(&mut WrittenRow { tid, change: Change::Inserted, source });
        }
    }
}

/// Copies of rows, for [`Target::write_batch`].
pub struct Batch {
    slots: SlotPool,
    varlenas: VarlenaColumns,
    binding: Rc<Binding>,
}

impl Batch {
    /// An empty batch for the target's row type.
    pub fn new(target: &Target<'_>) -> Self {
        Self {
            slots: SlotPool::new(target.table),
            varlenas: VarlenaColumns::of(target.table),
            binding: target.load.binding.clone(),
        }
    }

    /// Adds a copy of `row`.
    pub fn push(&mut self, row: &mut Slot<'_>) {
        self.binding.check_row(row);
        // As heap does before it forms a tuple, which lets the value have a short header.
        if row.has_expanded_value(&self.varlenas) {
            row.materialize();
        }
        self.slots.push(row);
    }

    pub(super) fn rows(&mut self) -> impl Iterator<Item = Slot<'_>> {
        self.slots.rows()
    }

    /// How many rows it holds.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Bytes allocated.
    pub fn memory(&self) -> usize {
        self.slots.memory()
    }
}

/// A row that has been stored, or deleted.
pub struct WrittenRow<'a> {
    tid: Tid,
    change: Change,
    source: Source<'a>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) enum Change {
    Inserted,
    /// Inserted, and its keys claimed.
    Speculative,
    /// With the old row's place.
    Updated(Tid, NewEntries),
    Deleted,
}

enum Source<'a> {
    Slot(Slot<'a>),
    Deleted {
        table: Relation<'a>,
        pool: &'a mut Option<SlotPool>,
    },
    Encoded {
        row: page::Row<'a>,
        table: Relation<'a>,
        fields: HeapTupleFields,
        pool: &'a mut Option<SlotPool>,
    },
}

impl<'a> WrittenRow<'a> {
    #[inline]
    fn of_slot(row: Slot<'a>, change: Change) -> Self {
        Self { tid: row.tid(), change, source: Source::Slot(row) }
    }

    #[inline]
    pub(crate) fn inserted(row: Slot<'a>) -> Self {
        Self::of_slot(row, Change::Inserted)
    }

    pub(crate) fn change(&self) -> Change {
        self.change
    }

    /// Where the row was that it has replaced, if it is of an update.
    pub fn replaced(&self) -> Option<Tid> {
        match self.change {
            Change::Updated(old, _) => Some(old),
            _ => None,
        }
    }

    /// Whether it has been deleted.
    pub fn is_deleted(&self) -> bool {
        matches!(self.change, Change::Deleted)
    }

    /// Where it is.
    pub fn tid(&self) -> Tid {
        self.tid
    }

    /// The row itself, which may take decoding: ask once.
    pub fn slot(&mut self) -> Slot<'_> {
        match &mut self.source {
            Source::Slot(slot) => slot.reborrow(),
            Source::Deleted { table, pool } => {
                pool.insert(SlotPool::new(*table)).fetch(*table, self.tid)
            }
            Source::Encoded { row, table, fields, pool } => {
                let pool = pool.get_or_insert_with(|| SlotPool::new(*table));
                pool.decode(*row, *fields, *table, self.tid)
            }
        }
    }
}
