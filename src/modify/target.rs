//! What a writer writes to.

use std::ops::AddAssign;

use super::{FlushCallback, Resources};
use crate::page::{self, Run, Stamp};
use crate::pg::{InsertOptions, NewPages, Relation, Slot, SlotPool, Tid, VarlenaColumns};

/// What a load has stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Rows, by any path.
    pub rows: u64,
    /// Those of the rows that were stored one at a time.
    pub single_rows: u64,
    /// New pages that were written whole.
    pub pages: u64,
    /// Times that buffered rows were stored.
    pub flushes: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.single_rows += other.single_rows;
        self.pages += other.pages;
        self.flushes += other.flushes;
    }
}

/// A table, for the length of one call to a writer. Rows stored through it are counted and
/// passed to the flush callback.
pub struct Target<'a> {
    pub(super) table: Relation<'a>,
    pub(super) options: InsertOptions,
    pub(super) resources: &'a Resources,
    pub(super) totals: &'a mut Totals,
    pub(super) on_flush: Option<&'a mut dyn FlushCallback>,
}

impl<'a> Target<'a> {
    /// The table.
    pub fn table(&self) -> Relation<'a> {
        self.table
    }

    /// The bytes of rows at which a writer should store them.
    pub fn batch_size(&self) -> usize {
        self.resources.batch_size
    }

    /// Stores one row through the table's access method.
    pub fn write_row(&mut self, row: &mut Slot<'_>) {
        self.totals.single_rows += 1;
        self.table.insert_one(row, self.options, &self.resources.workspace);
        self.slot_written(row.reborrow());
    }

    /// Stores a batch through the table's access method, and empties it.
    pub fn write_batch(&mut self, batch: &mut Batch) {
        if batch.is_empty() {
            return;
        }
        self.table.insert_many(&mut batch.0, self.options, &self.resources.workspace);
        self.totals.flushes += 1;
        batch.0.rows().for_each(|row| self.slot_written(row));
        batch.0.clear();
    }

    fn slot_written(&mut self, row: Slot<'_>) {
        self.totals.rows += 1;
        if let Some(on_flush) = &mut self.on_flush {
            on_flush.row_written(&mut WrittenRow { tid: row.tid(), source: Source::Slot(row) });
        }
    }

    pub(super) fn new_pages(&self, count: usize) -> NewPages<'a> {
        NewPages::new(self.table, self.options, &self.resources.workspace, count)
    }

    /// Accounts for encoded rows that are now at `tids`. `pool` is kept from call to call.
    pub(super) fn run_written(
        &mut self,
        run: Run<'_>,
        tids: impl IntoIterator<Item = Tid>,
        pool: &mut Option<SlotPool>,
    ) {
        self.totals.rows += u64::from(run.count());
        let Some(on_flush) = &mut self.on_flush else { return };
        let (table, stamp) = (self.table, self.options.stamp());
        for (row, tid) in run.rows().zip(tids) {
            let source = Source::Encoded { row, table, stamp, pool };
            on_flush.row_written(&mut WrittenRow { tid, source });
        }
    }
}

/// Copies of rows, for [`Target::write_batch`].
pub struct Batch(SlotPool, VarlenaColumns);

impl Batch {
    /// An empty batch for the target's row type.
    pub fn new(target: &Target<'_>) -> Self {
        Self(SlotPool::new(target.table), VarlenaColumns::of(target.table))
    }

    /// Adds a copy of `row`.
    pub fn push(&mut self, row: &mut Slot<'_>) {
        // As heap does before it forms a tuple, which lets the value have a short header.
        if row.has_expanded_value(&self.1) {
            row.materialize();
        }
        self.0.push(row);
    }

    /// How many rows it holds.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Bytes allocated.
    pub fn memory(&self) -> usize {
        self.0.memory()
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
        stamp: Stamp,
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
            Source::Encoded { row, table, stamp, pool } => {
                let pool = pool.get_or_insert_with(|| SlotPool::new(*table));
                pool.decode(*row, *stamp, *table, self.tid)
            }
        }
    }
}
