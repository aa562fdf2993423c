//! Workers, and the leader, writing their own pages.
//!
//! Every process appends pages, its last partial one too. Workers cannot use heap's insert path or
//! the toaster, so a row that needs TOAST crosses the Gather. The leader stores it while the others
//! wait: before 16 heap extends a new table without the lock, and a worker's record between a
//! row's TOAST chunks and the row would make logical decoding drop the chunks.

use std::cell::Cell;

use super::create_as;
use crate::fallback;
use crate::modify::{Load, Pages, Resources, Totals};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::write_node::{Job, Outcome, Share, WriteNode};
use crate::pg::nodes::planner::{FinalStage, SourceId};
use crate::pg::nodes::tree::Node;
use crate::pg::sys::session;
use crate::pg::{InsertOptions, OpenRelation, Relation, Slot, Team};
use crate::settings::{self, WriterKind};
use crate::stats::{Cause, Progress, Report, Tracker};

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
pub fn around_planner(source: SourceId, query: Option<Node<'_>>, run: &mut dyn FnMut()) {
    let outer = IS_PLANNING_FILL.replace(
        create_as::claim_planning(source)
            && !session::has_replication_origin()
            && fallback::is_parallel_safe(query),
    );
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
    query: QueryDesc<'q>,
    table: Relation<'_>,
    tracker: &mut Tracker,
) -> Option<WriteNode<'q>> {
    let node = WriteNode::of(query).filter(|_| is_allowed())?;
    // Workers have neither the leader's local buffers nor its origin.
    if table.is_temporary() || session::has_replication_origin() {
        tracker.note(Cause::SerialWrite);
        return None;
    }
    Some(node)
}

/// The leader's side of the load.
pub(super) struct ParallelLoad<'q> {
    pub query: QueryDesc<'q>,
    node: WriteNode<'q>,
    tracker: Tracker,
    large_rows: Load<Pages>,
}

impl<'q> ParallelLoad<'q> {
    pub fn begin(
        query: QueryDesc<'q>,
        node: WriteNode<'q>,
        mut tracker: Tracker,
        table: Relation<'_>,
        options: InsertOptions,
    ) -> Self {
        // Workers can neither assign the transaction an id nor record that it writes.
        options.stamp();
        table.check_serializable_conflict();
        let processes = node.workers + 1;
        let resources = Resources::share(processes, None);
        node.arm(Job {
            table: table.oid(),
            options,
            bypasses_buffers: resources.workspace.may_bypass_buffers(table, options),
            processes,
            progress: tracker.progress.index(),
        });
        tracker.use_writer(WriterKind::Pages);
        Self { query, node, tracker, large_rows: Load::of_pages(table, options, resources) }
    }

    /// Stores a row that came up through the Gather.
    pub fn insert_large(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.node.alone(|| self.large_rows.insert_through_heap(table, row));
        self.tracker.advance(1, 0, 0);
    }

    pub fn finish(self, table: Relation<'_>) -> Report {
        let Self { query, node, mut tracker, large_rows } = self;
        let (leader, workers) = node.outcomes();
        let mut totals = Totals::default();
        for &Outcome { rows, pages, flushes, peak_memory } in leader.iter().chain(&workers) {
            totals += Totals { rows, pages, flushes, single_rows: 0 };
            tracker.report.peak_memory += peak_memory;
        }
        table.count_inserts(totals.rows);
        query.count_rows(totals.rows);
        totals += large_rows.end(table, None);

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

pub fn begin_share(job: Job, team: Team) -> Box<dyn Share> {
    let table = OpenRelation::for_writing(job.table);
    let resources = Resources::share(job.processes, Some(team));
    let load = Load::of_pages(table.get(), job.options, resources);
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
