//! The leader's side of a load that keeps its order.
//!
//! It reads a range itself only when all earlier ones are stored, straight into the inserter. To have
//! one ready for that moment, it claims it ahead whenever the workers have little for it to store.

use std::cell::OnceCell;
use std::ops::Range;

use crate::exec::Inserter;
use crate::modify::Totals;
use crate::pg::executor::crew::Crew;
use crate::pg::executor::handover::{CHUNKS_PER_WORKER, Handover, Piece, ReadyChunk};
use crate::pg::executor::ranges::{Position, RangeReader, RangedPlan};
use crate::pg::intercept::write_node::{Encode, WriteNode};
use crate::pg::sys::workers;
use crate::pg::{InsertOptions, Relation, Slot};
use crate::stats::LoadStats;
use crate::{memory, settings};

/// Beyond this a chunk falls out of the processor's cache, and below that it holds too few pages.
const CHUNK_SIZE: Range<usize> = 16 * 1024..512 * 1024;
/// The size of a range once every worker has ended.
const BLOCKS_ALONE: u32 = 4096;

/// The blocks that the leader reads at once before it has workers. Few ranges cost less, but workers
/// can join only between two of them.
fn growing_range(start: Position) -> u32 {
    1 + start as u32 / 4
}

pub struct Host<'q> {
    node: WriteNode<'q>,
    plan: RangedPlan<'q>,
    /// The place of an INSERT's table in the range table.
    target: Option<u32>,
    options: InsertOptions,
    /// Those that it has taken past the nodes above ours.
    pub rows: u64,
}

impl<'q> Host<'q> {
    /// Call before the first row is computed.
    pub fn begin(node: WriteNode<'q>, target: Option<u32>, options: InsertOptions) -> Self {
        Self { node, plan: node.split_input(growing_range), target, options, rows: 0 }
    }

    /// Gives the inserter all the rows that are left. Call after it has taken one.
    #[cold]
    pub fn take_rest(&mut self, table: Relation<'_>, inserter: &mut Inserter<'q>) {
        let (crew, before) = (OnceCell::new(), inserter.tracker.stats.totals.rows);
        inserter.keep_to_the_end();
        let (host, position) = (&*self, self.plan.position());
        let mut reader = Reader {
            host,
            table,
            inserter,
            crew: &crew,
            position,
            claimed: None,
            handed_back: None,
        };
        self.plan.read(&mut reader);
        // Rows of a range that is left would be lost, and its worker would wait for ever.
        let is_complete = self.plan.range_from(reader.position, 1).is_none();
        assert!(is_complete, "a plan has ended before its scans");
        crew.into_inner().flatten().into_iter().for_each(Crew::end);
        self.rows = inserter.tracker.stats.totals.rows - before;
        self.node.close(self.rows);
    }

    fn launch(
        &self,
        table: Relation<'_>,
        inserter: &mut Inserter<'_>,
        start: Position,
    ) -> Option<Crew<'q>> {
        let count = self.node.workers.min(workers::unused());
        let share = (settings::buffer_size() / 2).checked_div(count * CHUNKS_PER_WORKER)?;
        let chunk_size = share.min(CHUNK_SIZE.end) / 8 * 8;
        let size = Handover::size_for(count, chunk_size);
        let is_of_use = chunk_size >= CHUNK_SIZE.start
            && self.plan.range_from(start, 1).is_some()
            && self.plan.gives_rows_in_order()
            && memory::can_spare(size)
            // A worker locks them to read a partition's bounds, which the leader may have cached.
            && table.try_to_lock_ancestors();
        let (target, options, fingerprint) = (self.target, self.options, self.plan.fingerprint());
        let job = Encode { target, options, chunk_size, start, fingerprint };
        let crew = is_of_use.then(|| Crew::launch(self.node, count, job))??;
        inserter.tracker.use_workers(crew.count);
        if !workers::leader_participates() {
            crew.wait_until_started();
        }
        Some(crew)
    }

    /// Adds the workers' share to the leader's account.
    pub fn report(self, stats: &mut LoadStats) {
        let (_, workers) = self.node.written();
        let rows = stats.totals.rows - workers.iter().map(|(wrote, _)| wrote.rows).sum::<u64>();
        self.node.show_leaders((Totals { rows, ..stats.totals }, stats.peak_memory));
        stats.peak_memory += workers.iter().map(|&(_, memory)| memory).sum::<usize>();
    }
}

struct Reader<'a, 'q> {
    host: &'a Host<'q>,
    table: Relation<'a>,
    inserter: &'a mut Inserter<'q>,
    /// Set once it has tried to launch workers.
    crew: &'a OnceCell<Option<Crew<'q>>>,
    /// All before this is stored, or being read.
    position: Position,
    claimed: Option<Range<Position>>,
    /// That of the range that it is reading. The worker may be waiting to see whether that fails.
    handed_back: Option<ReadyChunk<'a>>,
}

impl<'a> Reader<'a, '_> {
    /// Stores the workers' ranges, up to one that is the leader's to read.
    fn next_own_range(
        &mut self,
        crew: &'a Crew<'_>,
        plan: RangedPlan<'_>,
    ) -> Option<Range<Position>> {
        let handover = crew.handover();
        let is_alone = || handover.ended_workers() == crew.count;
        self.handed_back.take().into_iter().for_each(ReadyChunk::release);
        loop {
            plan.range_from(self.position, 1)?;
            let own = self.claimed.take_if(|range| range.start == self.position);
            if is_alone() {
                handover.set_range_blocks(BLOCKS_ALONE);
            }
            let is_idle = workers::leader_participates() && handover.ready_chunks() <= crew.count;
            if self.claimed.is_none() && (is_idle || is_alone()) {
                self.claimed = handover.claim(plan);
            }
            if own.is_some() {
                return own;
            }
            if self.claimed.as_ref().is_some_and(|range| range.start == self.position) {
                continue;
            }
            let found = || match handover.chunk_at(self.position) {
                None => (self.claimed.is_none() && is_alone()).then_some(None),
                chunk => Some(chunk),
            };
            let Some(chunk) = handover.wait_for(found) else { continue };
            let (range, table) = (chunk.range(), self.table);
            let is_read = chunk.read(|piece| match piece {
                Piece::Encoded(rows, count) => self.inserter.insert_encoded(table, rows, count),
                Piece::Row(mut row) => self.take(plan, &mut row),
            });
            if !is_read {
                self.handed_back = Some(chunk);
                return Some(range);
            }
            chunk.release();
            self.position = range.end;
        }
    }
}

impl RangeReader for Reader<'_, '_> {
    fn next_range(&mut self, plan: RangedPlan<'_>) -> Option<Range<Position>> {
        let range = if self.crew.get().is_none() && !self.inserter.may_enter_parallel_mode() {
            plan.range_from(self.position, growing_range(self.position))
        } else {
            match self
                .crew
                .get_or_init(|| self.host.launch(self.table, self.inserter, self.position))
            {
                Some(crew) => self.next_own_range(crew, plan),
                None => plan.range_from(self.position, u32::MAX),
            }
        };
        range.inspect(|range| self.position = range.end)
    }

    #[inline(always)]
    fn take(&mut self, _: RangedPlan<'_>, row: &mut Slot<'_>) {
        assert!(
            self.inserter.insert(self.table, row),
            "a load with workers has left a row to the server"
        );
    }
}
