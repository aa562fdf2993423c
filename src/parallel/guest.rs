//! A worker's part in a load that keeps its order: checking and encoding the rows of ranges.
//!
//! Whatever goes wrong with a range, the worker hands it back, and the leader reads it in its turn.
//! That holds for a row at fault too, so the error is the first that stock would have met.

use std::ops::Range;

use crate::decide;
use crate::exec::checks::check_row;
use crate::modify::Totals;
use crate::page::RowBuffer;
use crate::pg::executor::handover::{CHUNKS_PER_WORKER, Handover, OpenChunk};
use crate::pg::executor::ranges::{Position, RangeReader, RangedPlan};
use crate::pg::intercept::write_node::{Encode, Written};
use crate::pg::sys::elog;
use crate::pg::{ModifyTableState, RowLayout, Slot, VarlenaColumns};

/// Few rows of a larger range would pass its filter, and the last one would keep the leader waiting.
const MOST_BLOCKS: u32 = 256;
/// A worker ends when it has handed back so many ranges in a row.
const MOST_FAILURES: u32 = 12;

/// The table of an INSERT.
struct Target<'q> {
    insert: ModifyTableState<'q>,
    varlenas: VarlenaColumns,
    needs_formed_rows: bool,
}

struct Current<'q> {
    range: Range<Position>,
    chunk: OpenChunk<'q>,
    /// `None` once the range is to be handed back.
    rows: Option<u64>,
}

struct Guest<'q> {
    target: Option<Target<'q>>,
    handover: Handover<'q>,
    current: Option<Current<'q>>,
    layout: Option<RowLayout>,
    /// The latest rows, which are not in the chunk yet.
    buffer: RowBuffer,
    buffered_rows: u32,
    failures: u32,
    rows: u64,
}

pub fn encode(
    job: Encode,
    insert: Option<ModifyTableState<'_>>,
    plan: RangedPlan<'_>,
    handover: Handover<'_>,
) -> Written {
    if plan.fingerprint() != job.fingerprint {
        handover.leave();
        return Written::default();
    }
    let mut guest = Guest {
        target: insert.map(|insert| Target {
            insert,
            varlenas: VarlenaColumns::of(insert.root().table()),
            needs_formed_rows: decide::needs_formed_rows(insert.root()),
        }),
        handover,
        current: None,
        layout: None,
        // Small enough to stay in the processor's cache.
        buffer: RowBuffer::new(job.chunk_size / 8, job.options.is_frozen()),
        buffered_rows: 0,
        failures: 0,
        rows: 0,
    };
    // The leader fails at the same row, or sooner, and ends us.
    elog::before_raising_data_error(
        &mut guest,
        |guest| plan.read(guest),
        |guest| {
            guest.leave();
            handover.wait_for_leader();
        },
    );
    guest.leave();
    let memory = guest.buffer.memory() + CHUNKS_PER_WORKER * job.chunk_size;
    (Totals { rows: guest.rows, ..Totals::default() }, memory)
}

impl Guest<'_> {
    fn leave(&mut self) {
        self.current.take().into_iter().for_each(|it| it.chunk.hand_over(it.range, false));
        self.handover.leave();
    }

    /// Moves the buffer's rows to the chunk, and then any row that could not be encoded.
    #[inline(never)]
    fn empty_buffer(&mut self, plan: RangedPlan<'_>, large_row: Option<&mut Slot<'_>>) {
        let count = std::mem::take(&mut self.buffered_rows);
        if let Some(Current { chunk, rows, .. }) = &mut self.current {
            let fits = chunk.push_encoded(self.buffer.rows(), count)
                && large_row.is_none_or(|row| chunk.push_row(row));
            *rows = rows.filter(|_| fits).map(|rows| rows + u64::from(count));
            if !fits {
                plan.skip_range();
            }
        }
        self.buffer.keep_last(0);
    }

    /// Aims at chunks that are half full.
    fn size_next_range(&self, Current { range, chunk, rows }: &Current<'_>) {
        // A table's last range ends with the next table's start.
        let blocks = u32::try_from(range.end - range.start).unwrap_or(MOST_BLOCKS).min(MOST_BLOCKS);
        let is_last = range.end as u32 == 0;
        if rows.is_none() {
            self.handover.set_range_blocks(blocks / 4);
        } else if !is_last {
            let fitting = blocks as usize * self.handover.chunk_size() / 2 / chunk.size().max(1);
            self.handover
                .set_range_blocks(fitting.min(2 * blocks.min(MOST_BLOCKS / 2) as usize) as u32);
        }
    }
}

impl RangeReader for Guest<'_> {
    fn next_range(&mut self, plan: RangedPlan<'_>) -> Option<Range<Position>> {
        if !plan.gives_rows_in_order() {
            return None;
        }
        self.empty_buffer(plan, None);
        if let Some(current) = self.current.take() {
            self.size_next_range(&current);
            self.rows += current.rows.unwrap_or(0);
            self.failures = if current.rows.is_some() { 0 } else { self.failures + 1 };
            current.chunk.hand_over(current.range, current.rows.is_some());
        }
        let chunk =
            (self.failures < MOST_FAILURES).then(|| self.handover.wait_for_empty_chunk())?;
        let range = self.handover.claim(plan)?;
        self.current = Some(Current { range: range.clone(), chunk, rows: Some(0) });
        Some(range)
    }

    #[inline(always)]
    fn take(&mut self, plan: RangedPlan<'_>, row: &mut Slot<'_>) {
        let mut checked = match &self.target {
            Some(Target { insert, varlenas, needs_formed_rows }) => {
                insert.reset_row_memory();
                let is_formed = *needs_formed_rows || row.has_expanded_value(varlenas);
                check_row(insert.root(), row, is_formed).expect("the table has no BEFORE trigger")
            }
            None => row.reborrow(),
        };
        if self.layout.is_none() {
            self.layout = checked.layout();
        }
        if !self.layout.as_ref().is_some_and(|layout| checked.encode(layout, &mut self.buffer)) {
            return self.empty_buffer(plan, Some(row));
        }
        self.buffered_rows += 1;
        if self.buffer.is_full() {
            self.empty_buffer(plan, None);
        }
    }
}
