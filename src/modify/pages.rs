//! The `pages` writer.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE;

use super::binding::{self, Binding};
use super::{Target, Writer};
use crate::page::{FillFactor, Layout, RowBuffer, Rows, Run};
use crate::pg::{Contents, Format, NewPages, Slot, SlotPool, Tid};

/// Fewer pages than this are left in shared buffers, where a small table is best off.
const MIN_DIRECT_PAGES: usize = 8;
/// A smaller gap on a page is not worth an entry in the free space map.
const MIN_RECORDED_GAP: usize = 256;

/// The writer that forms tuples itself and appends them as whole pages, one WAL record for each.
/// The table must be stored as heap, and must not be a catalog.
pub struct Pages {
    /// Known from the first row after each flush.
    layout: Option<Layout>,
    buffer: RowBuffer,
    binding: Rc<Binding>,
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
        Self { layout: None, buffer, binding: target.load.binding.clone() }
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

    fn flush(&mut self, target: &mut Target<'_>) {
        self.binding.check_same(&target.load.binding);
        self.store(target, Extent::Everything);
        self.buffer.release();
        self.layout = None;
    }

    #[inline]
    fn memory(&self) -> usize {
        self.buffer.memory()
    }
}

impl Pages {
    /// Takes a row of the same type as all the others. Returns false if it needs TOAST and the
    /// load is shared.
    #[inline(always)]
    pub(super) fn take(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) -> bool {
        self.try_to_buffer(target, row) || self.insert_through_heap(target, row)
    }

    #[inline(always)]
    fn try_to_buffer(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) -> bool {
        if self.layout.is_none() {
            self.layout = row.layout();
        }
        let Some(layout) = &self.layout else { return false };
        let is_buffered = match row.contents(layout) {
            Contents::Tuple(tuple) => self.buffer.push_tuple(layout, tuple),
            Contents::Values(values) => self.buffer.push_values(layout, &values),
        } || push_flattened(&mut self.buffer, layout, row);
        if self.buffer.is_full() {
            self.store(target, Extent::FullPages);
        }
        is_buffered
    }

    /// Earlier rows go first. That keeps their order, and keeps a row next to its TOAST chunks
    /// in WAL, where logical decoding needs it.
    #[cold]
    fn insert_through_heap(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) -> bool {
        if target.bulk_state().is_shared() {
            return false;
        }
        self.store(target, Extent::Everything);
        target.store_large_row(row);
        true
    }

    #[inline(never)]
    fn store(&mut self, target: &mut Target<'_>, extent: Extent) {
        let mut rows = self.buffer.rows();
        if rows.size() == 0 {
            return;
        }
        self.binding.check_subtransaction();
        let fill = target.table.fill_factor();
        let pool = &mut None;
        if !target.bulk_state().is_shared() {
            rows = fill_existing_pages(target, rows, fill, pool);
        }
        let mut runs = Vec::new();
        while let Some((run, rest)) = rows.split_page(fill)
            && (rest.size() > 0 || extent == Extent::Everything)
        {
            runs.push(run);
            rows = rest;
        }
        append_pages(target, &runs, fill, pool);
        target.load.totals.flushes += 1;
        self.buffer.keep_last(rows.size());
    }
}

fn append_pages(
    target: &mut Target<'_>,
    mut runs: &[Run<'_>],
    fill: FillFactor,
    pool: &mut Option<SlotPool>,
) {
    let (table, options, resources) =
        (target.table, target.options(), target.load.resources.clone());
    let bypasses_buffers = match resources.bulk_state.participant {
        Some(participant) => participant.bypasses_buffers(),
        None => runs.len() >= MIN_DIRECT_PAGES && resources.may_bypass_buffers(table, options),
    };
    let pages = NewPages::new(table, options, &resources.bulk_state, bypasses_buffers);
    while !runs.is_empty() {
        let blocks = pages.append(runs);
        let written;
        (written, runs) = runs.split_at(blocks.len());
        target.load.totals.pages += blocks.len() as u64;
        // In a shared load the leader does this for all.
        if !target.bulk_state().is_shared()
            && let Some(&last) = blocks.last()
        {
            // After the write, so that a reader either sees the rows or has its lock seen.
            table.check_serializable_conflict();
            table.count_inserts(written.iter().map(|run| u64::from(run.count())).sum());
            table.set_target_block(last);
        }
        for (&run, block) in written.iter().zip(blocks) {
            let has_gap = run.free_space() >= fill.space_wanted(MIN_RECORDED_GAP);
            if has_gap && target.options().reuses_free_space() {
                table.record_free_space(block, run.free_space());
            }
            target.run_written(run, (1..).map(|offset| Tid { block, offset }), pool);
        }
    }
}

/// The second try, for a row with expanded values or a tuple older than one of its columns.
#[cold]
fn push_flattened(buffer: &mut RowBuffer, layout: &Layout, row: &mut Slot<'_>) -> bool {
    let mut values = row.values(layout);
    let flattened = values.flatten_expanded();
    values.flattened = &flattened;
    buffer.push_values(layout, &values)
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
        && let Some(free) =
            table.find_room(fill.space_wanted(first.tuple_size()), options, target.bulk_state())
    {
        let run;
        (run, rows) = rows.split_fitting(free, fill);
        target.run_written(run, table.insert_run(run, options, target.bulk_state()), pool);
    }
    rows
}
