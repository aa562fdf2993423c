//! Workers, and the leader, writing their own pages.
//!
//! While workers run, nobody may use heap's insert path or the toaster. Workers refuse to; the
//! leader would extend a new table without the lock before 16; and a worker's record between a
//! row's TOAST chunks and the row would make logical decoding drop the chunks. So every process
//! appends pages, its last partial one too, and rows that need TOAST wait for the end.

use std::cell::Cell;

use super::create_as;
use crate::modify::{Load, Pages, Resources, Totals};
use crate::pg::planner::{FinalStage, SourceId};
use crate::pg::query::Query;
use crate::pg::row_store::RowStore;
use crate::pg::write_node::{Job, Outcome, Share, WriteNode};
use crate::pg::{InsertOptions, OpenRelation, Relation, Slot, session};
use crate::settings::{self, WriterKind};
use crate::stats::{Cause, Phase, Progress, Report, Tracker};

pub(super) fn is_allowed() -> bool {
    settings::ENABLED.get()
        && settings::PARALLEL.get()
        && settings::WRITER.get() == WriterKind::Pages
}

thread_local!(static IS_PLANNING_FILL: Cell<bool> = const { Cell::new(false) });

#[inline]
pub fn watches_planner() -> bool {
    IS_PLANNING_FILL.get() || create_as::awaits_planner()
}

/// The planner can call functions that plan other queries, hence the nesting.
pub fn around_planner(source: SourceId, run: &mut dyn FnMut()) {
    let outer = IS_PLANNING_FILL
        .replace(create_as::claim_planning(source) && !session::has_replication_origin());
    scopeguard::defer!(IS_PLANNING_FILL.set(outer));
    run();
}

pub fn add_path(stage: FinalStage<'_>) {
    if IS_PLANNING_FILL.get() {
        stage.offer_parallel_write();
    }
}

/// The query's write node, if it has one and may use it.
pub(super) fn node_of<'q>(
    query: Query<'q>,
    table: Relation<'_>,
    tracker: &mut Tracker,
) -> Option<WriteNode<'q>> {
    let node = WriteNode::of(query).filter(|_| is_allowed())?;
    // Workers have neither the leader's local buffers nor its origin. Rows that are set aside may
    // need a temporary file, which stock would not.
    if table.is_temporary()
        || session::has_replication_origin()
        || (table.has_toast_table() && session::limits_temp_files())
    {
        tracker.note(Cause::SerialWrite);
        return None;
    }
    Some(node)
}

/// The leader's side of the load.
pub(super) struct ParallelLoad<'q> {
    pub query: Query<'q>,
    node: WriteNode<'q>,
    tracker: Tracker,
    options: InsertOptions,
    large_rows: RowStore,
}

impl<'q> ParallelLoad<'q> {
    pub fn begin(
        query: Query<'q>,
        node: WriteNode<'q>,
        mut tracker: Tracker,
        table: Relation<'_>,
        options: InsertOptions,
    ) -> Self {
        // Workers can neither assign the transaction an id nor record that it writes.
        options.stamp();
        table.check_serializable_conflict();
        // The rows that are set aside get a share of the memory too.
        let shares = node.workers + 2;
        node.arm(Job {
            table: table.oid(),
            options: options.shared(query),
            processes: shares,
            progress: tracker.progress.index(),
        });
        tracker.use_writer(WriterKind::Pages);
        Self {
            query,
            node,
            tracker,
            options,
            large_rows: RowStore::new(settings::buffer_size() / shares),
        }
    }

    /// Takes a row that came up through the Gather.
    pub fn set_aside(&mut self, row: &Slot<'_>) {
        self.large_rows.push(row);
    }

    pub fn finish(self, table: Relation<'_>) -> Report {
        let Self { query, node, mut tracker, options, large_rows } = self;
        let (leader, workers) = node.outcomes();
        let mut totals = Totals::default();
        for &Outcome { rows, pages, flushes, peak_memory } in leader.iter().chain(&workers) {
            totals += Totals { rows, pages, flushes, single_rows: 0 };
            tracker.report.peak_memory += peak_memory;
        }
        table.count_inserts(totals.rows);
        query.count_rows(totals.rows);

        tracker.progress.set_phase(Phase::WritingLargeRows);
        let mut load = Load::of_kind(WriterKind::Pages, table, options, Resources::new(1));
        large_rows.drain(table, |row| {
            load.insert(table, row, None);
            tracker.advance(1, 0, 0);
        });
        totals += load.end(table, None);

        let report = tracker.finish(totals.pages, totals.flushes, totals.single_rows);
        Report { rows: totals.rows, workers: workers.len(), ..report }
    }
}

/// One process's side of the load.
struct PageShare {
    table: OpenRelation,
    load: Load<Pages>,
    progress: Progress,
    /// What the progress view has been told.
    shown: Totals,
    peak_memory: usize,
}

pub fn begin_share(job: Job) -> Box<dyn Share> {
    let table = OpenRelation::for_writing(job.table);
    let load = Load::begin_shared(table.get(), job.options, job.processes);
    Box::new(PageShare {
        table,
        load,
        progress: Progress::join(job.progress),
        shown: Totals::default(),
        peak_memory: 0,
    })
}

impl PageShare {
    fn show_progress(&mut self) {
        let totals = self.load.totals();
        self.progress.add(totals.rows - self.shown.rows, totals.pages - self.shown.pages);
        self.shown = totals;
        self.peak_memory = self.peak_memory.max(self.load.memory());
    }
}

impl Share for PageShare {
    fn take(&mut self, row: &mut Slot<'_>) -> bool {
        let is_taken = self.load.try_insert(self.table.get(), row);
        if self.load.totals().rows != self.shown.rows {
            self.show_progress();
        }
        is_taken
    }

    fn end(mut self: Box<Self>) -> Outcome {
        self.show_progress();
        self.load.flush(self.table.get(), None);
        self.show_progress();
        self.table.close();
        let Totals { rows, pages, flushes, .. } = self.shown;
        Outcome { rows, pages, flushes, peak_memory: self.peak_memory }
    }
}
