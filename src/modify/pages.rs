//! The `pages` writer.

use super::{Batch, Target, Writer};
use crate::page::{FillFactor, Layout, RowBuffer, Rows, Run};
use crate::pg::{Contents, Slot, SlotPool, Tid};

/// A smaller gap on a page is not worth an entry in the free space map.
const MIN_RECORDED_GAP: usize = 256;

/// The writer that forms tuples itself and appends them as whole pages, one WAL record for each.
/// The table must be stored as heap, and must not be a catalog.
pub struct Pages {
    /// Known from the first row after each flush.
    layout: Option<Layout>,
    buffer: RowBuffer,
}

/// How much of the buffer to store.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Extent {
    FullPages,
    Everything,
}

impl Writer for Pages {
    fn begin(target: &Target<'_>) -> Self {
        let buffer = RowBuffer::new(target.batch_size(), target.options.is_frozen());
        Self { layout: None, buffer }
    }

    #[inline(always)]
    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        if !self.try_insert(target, row) {
            self.insert_through_heap(target, row);
        }
    }

    fn flush(&mut self, target: &mut Target<'_>) {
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
    /// Takes a row, unless it needs TOAST.
    #[inline(always)]
    pub(crate) fn try_insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) -> bool {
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
    pub(super) fn insert_through_heap(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        self.store(target, Extent::Everything);
        if target.options.is_frozen() {
            // Only the multi-row path keeps a page all-visible.
            let mut batch = Batch::new(target);
            batch.push(row);
            target.write_batch(&mut batch);
            target.totals.single_rows += 1;
        } else {
            target.write_row(row);
        }
    }

    #[inline(never)]
    fn store(&mut self, target: &mut Target<'_>, extent: Extent) {
        let mut rows = self.buffer.rows();
        if rows.size() == 0 {
            return;
        }
        let fill = target.table.fill_factor();
        let pool = &mut None;
        if !target.resources.workspace.is_shared() {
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
        target.totals.flushes += 1;
        self.buffer.keep_last(rows.size());
    }
}

fn append_pages(
    target: &mut Target<'_>,
    mut runs: &[Run<'_>],
    fill: FillFactor,
    pool: &mut Option<SlotPool>,
) {
    let table = target.table;
    let pages = target.new_pages(runs.len());
    while !runs.is_empty() {
        let blocks = pages.append(runs);
        let written;
        (written, runs) = runs.split_at(blocks.len());
        target.totals.pages += blocks.len() as u64;
        // In a shared load the leader does this for all.
        if !target.resources.workspace.is_shared()
            && let Some(&last) = blocks.last()
        {
            // After the write, so that a reader either sees the rows or has its lock seen.
            table.check_serializable_conflict();
            table.count_inserts(written.iter().map(|run| u64::from(run.count())).sum());
            table.set_target_block(last);
        }
        for (&run, block) in written.iter().zip(blocks) {
            let has_gap = run.free_space() >= fill.space_wanted(MIN_RECORDED_GAP);
            if has_gap && target.options.reuses_free_space() {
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
    let (table, options, workspace) = (target.table, target.options, &target.resources.workspace);
    while let Some(first) = rows.first()
        && let Some(free) =
            table.find_room(fill.space_wanted(first.tuple_size()), options, workspace)
    {
        let run;
        (run, rows) = rows.split_fitting(free, fill);
        target.run_written(run, table.insert_run(run, options, workspace), pool);
    }
    rows
}
