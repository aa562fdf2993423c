//! What a writer writes to.

use std::rc::Rc;

use super::FlushCallback;
use super::binding::Binding;
use super::load::State;
use crate::page::{self, HeapTupleFields, Run};
use crate::pg::{BulkInsertState, InsertOptions, Relation, Slot, SlotPool, Tid, VarlenaColumns};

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

    /// The same for a row that is known to be of the table's type.
    pub(super) fn store_row(&mut self, row: &mut Slot<'_>) {
        self.load.binding.check_subtransaction();
        self.load.totals.single_rows += 1;
        self.table.insert_one(row, self.options(), self.bulk_state());
        self.slot_written(row.reborrow());
    }

    /// The same amid whole pages.
    pub(super) fn store_large_row(&mut self, row: &mut Slot<'_>) {
        if !self.options().is_frozen() {
            return self.store_row(row);
        }
        // Only the multi-row path keeps a page all-visible.
        let mut batch = Batch::new(self);
        batch.push(row);
        self.write_batch(&mut batch);
        self.load.totals.single_rows += 1;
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
        self.call_back(row);
    }

    pub(super) fn call_back(&mut self, row: Slot<'_>) {
        if let Some(on_flush) = &mut self.on_flush {
            on_flush.row_written(&mut WrittenRow { tid: row.tid(), source: Source::Slot(row) });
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
            on_flush.row_written(&mut WrittenRow { tid, source });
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

/// A row that has been stored.
pub struct WrittenRow<'a> {
    tid: Tid,
    source: Source<'a>,
}

enum Source<'a> {
    Slot(Slot<'a>),
    Encoded {
        row: page::Row<'a>,
        table: Relation<'a>,
        fields: HeapTupleFields,
        pool: &'a mut Option<SlotPool>,
    },
}

impl WrittenRow<'_> {
    /// Where it is.
    pub fn tid(&self) -> Tid {
        self.tid
    }

    /// The row itself, which may take decoding: ask once.
    pub fn slot(&mut self) -> Slot<'_> {
        match &mut self.source {
            Source::Slot(slot) => slot.reborrow(),
            Source::Encoded { row, table, fields, pool } => {
                let pool = pool.get_or_insert_with(|| SlotPool::new(*table));
                pool.decode(*row, *fields, *table, self.tid)
            }
        }
    }
}
