//! The `pages` writer.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE;

use super::appending::{Appender, Placed};
use super::binding::{self, Binding};
use super::chunks::Chunks;
use super::{Deletions, Target, Writer};
use crate::page::{FillFactor, RowBuffer, Rows, TOAST_THRESHOLD, TUPLE_FIELDS_SIZE};
use crate::pg::{Format, OldRow, RowLayout, Slot, SlotPool};

/// The writer that forms tuples itself and appends them as whole pages, one WAL record for each.
/// It deletes the rows of a page together. The table must be stored as heap, and must not be a catalog.
pub struct Pages {
    /// Known from the first row after each flush.
    layout: Option<RowLayout>,
    buffer: RowBuffer,
    binding: Rc<Binding>,

    chunks: Option<Box<Chunks>>,
    /// Some rows must not pass through heap, which would TOAST them again.
    has_toasted_rows: bool,
    /// The size of the latest such row.
    toasted_size: Option<usize>,
    deletions: Option<Deletions>,
}

/// How much of the buffer to store.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Extent {
    FullPages,
    Everything,
}

impl Writer for Pages {
    fn begin(target: &Target<'_>) -> Self {
        if target.table.format() == Format::Other || target.table.is_catalog() {
            let message = "the pages writer needs a heap table that is not a catalog";
            binding::refuse(ERRCODE_WRONG_OBJECT_TYPE, message);
        }
        let buffer = RowBuffer::new(target.batch_size(), target.options().is_frozen());
        Self {
            layout: None,
            buffer,
            binding: target.load.binding.clone(),

            chunks: None,
            has_toasted_rows: false,
            toasted_size: None,
            deletions: None,
        }
    }

    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        self.binding.check_same(&target.load.binding);
        self.binding.check_row(row);
        // Two rows that fit the table can differ in the types of their nulls.
        if self.layout.is_none() {
            self.layout = target.table.layout();
        }
        self.take(target, row);
    }

    #[inline]
    fn delete(&mut self, target: &mut Target<'_>, old: OldRow<'_>) {
        self.deletions.get_or_insert_with(|| Deletions::new(target)).push(target, old);
    }

    fn flush(&mut self, target: &mut Target<'_>) {
        self.deletions.iter_mut().for_each(|it| it.flush(target));
        self.binding.check_same(&target.load.binding);
        self.store(target, Extent::Everything);
        self.buffer.release();
        (self.layout, self.chunks) = (None, None);
    }

    #[inline]
    fn memory(&self) -> usize {
        self.buffer.memory()
            + self.chunks.as_ref().map_or(0, |chunks| chunks.memory())
            + self.deletions.as_ref().map_or(0, Deletions::memory)
    }
}

impl Pages {
    /// Takes a row of the same type as all the others.
    #[inline(always)]
    pub(super) fn take(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        if !self.take_unless_large(target, row) {
            self.take_large(target, row);
        }
    }

    #[inline(always)]
    pub(super) fn take_unless_large(
        &mut self,
        target: &mut Target<'_>,
        row: &mut Slot<'_>,
    ) -> bool {
        let is_taken = self.try_to_buffer(row);
        if is_taken && self.buffer.is_full() {
            self.store(target, Extent::FullPages);
        }
        is_taken
    }

    pub(super) fn take_encoded(&mut self, target: &mut Target<'_>, rows: Rows<'_>) {
        self.buffer.push_rows(rows);
        if self.buffer.is_full() {
            self.store(target, Extent::FullPages);
        }
    }

    /// Stores nothing. Returns false for a row that needs TOAST.
    #[inline(always)]
    pub(super) fn try_to_buffer(&mut self, row: &mut Slot<'_>) -> bool {
        if self.layout.is_none() {
            self.layout = row.layout();
        }
        self.layout.as_ref().is_some_and(
            #[inline(always)]
            |layout| row.encode(layout, &mut self.buffer),
        )
    }

    #[cold]
    fn take_large(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        if !self.try_to_toast(target, row) {
            // Earlier rows go first, which keeps their order.
            self.store(target, Extent::Everything);
            target.store_large_row(row);
        }
    }

    /// Returns false for a row that heap must store: it is too large, or belongs in free space
    /// that VACUUM has left, which only heap can take out of the visibility map.
    fn try_to_toast(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) -> bool {
        let (table, options) = (target.table, target.options());
        let may_fill_gaps = options.reuses_free_space() && !self.has_toasted_rows;
        let has_room = |size| may_fill_gaps && table.has_recorded_room(size);
        let Some(layout) =
            self.layout.as_ref().filter(|_| !self.toasted_size.is_some_and(has_room))
        else {
            return false;
        };
        let Some(toasted) = table.toast(row) else { return false };
        let size = TUPLE_FIELDS_SIZE + toasted.tuple().len();
        let is_special = toasted.values().len() > 0 || size > TOAST_THRESHOLD;
        if is_special {
            self.toasted_size = Some(size);
        }
        if (is_special && has_room(size))
            || !self.buffer.push_toasted(&layout.layout, toasted.tuple())
        {
            return false;
        }
        self.has_toasted_rows |= is_special;
        let mut is_due = self.buffer.is_full();
        for (id, value) in toasted.values() {
            let chunks = self.chunks.get_or_insert_with(|| Box::new(Chunks::new(target)));
            is_due |= chunks.push(target, id, value);
        }
        drop(toasted);
        if is_due {
            self.store(target, Extent::FullPages);
        }
        true
    }

    #[inline(never)]
    fn store(&mut self, target: &mut Target<'_>, extent: Extent) {
        let mut rows = self.buffer.rows();
        if rows.size() == 0 {
            return;
        }
        self.binding.check_subtransaction();
        let (table, options, resources) =
            (target.table, target.options(), target.load.resources.clone());
        let (mut appender, pool) = (Appender::new(table, options, &resources), &mut None);
        let (fill, mut left) = (appender.fill, 0);
        if std::mem::take(&mut self.has_toasted_rows) {
            // Logical decoding forgets chunks at the next finished insert. So all their rows
            // follow them at once, with no other record between.
            self.chunks.iter_mut().for_each(|chunks| chunks.store(target));
            rows = appender.add_to_old_pages(rows, true);
            appender.append_all(rows, true);
        } else {
            if !resources.bulk_state.is_shared() {
                rows = fill_existing_pages(target, rows, fill, pool);
            }
            let mut runs = Vec::new();
            while let Some((run, rest)) = rows.split_page(fill)
                && (rest.size() > 0 || extent == Extent::Everything)
            {
                runs.push(run);
                rows = rest;
            }
            appender.append(&runs);
            left = rows.size();
        }
        target.load.totals.pages += appender.new_pages;
        target.load.totals.flushes += 1;
        for placed @ Placed { run, .. } in &appender.placed {
            target.run_written(*run, placed.tids(), pool);
        }
        self.buffer.keep_last(left);
    }
}

/// Has heap put the first rows wherever it finds room, as appending alone would bloat a table
/// that is loaded again and again. Returns the rest.
fn fill_existing_pages<'a>(
    target: &mut Target<'_>,
    mut rows: Rows<'a>,
    fill: FillFactor,
    pool: &mut Option<SlotPool>,
) -> Rows<'a> {
    let (table, options) = (target.table, target.options());
    while let Some(first) = rows.first()
        && let Some((_, free)) =
            table.find_room(fill.space_wanted(first.tuple_size()), options, target.bulk_state())
    {
        let run;
        (run, rows) = rows.split_fitting(free, fill);
        target.run_written(run, table.insert_run(run, options, target.bulk_state()), pool);
    }
    rows
}
