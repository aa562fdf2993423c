//! The leader's side of filling a new table in any order.

use crate::modify::{ChosenLoad, Resources, Totals, WriterId};
use crate::pg::intercept::write_node::{Fill, Job, WriteNode};
use crate::pg::{InsertOptions, Participant, QueryDesc, Relation, Slot};
use crate::stats::{Report, Tracker};

pub struct Leader<'q> {
    query: QueryDesc<'q>,
    node: WriteNode<'q>,
    tracker: Tracker,
    large_rows: ChosenLoad,
}

impl<'q> Leader<'q> {
    pub fn begin(
        query: QueryDesc<'q>,
        node: WriteNode<'q>,
        mut tracker: Tracker,
        table: Relation<'_>,
        options: InsertOptions,
    ) -> Self {
        // Workers can neither assign the transaction an id nor record that it writes.
        options.tuple_fields();
        table.check_serializable_conflict();
        // The leader has a second load, for large rows.
        let processes = node.workers + 2;
        let resources = Resources::share(processes, Participant::Alone);
        node.arm(Job::Fill(Fill {
            table: table.oid(),
            options,
            bypasses_buffers: resources.may_bypass_buffers(table, options),
            processes,
            progress: tracker.progress.index(),
        }));
        tracker.add(WriterId::PAGES);
        let large_rows = ChosenLoad::begin(WriterId::PAGES, table, options, resources);
        Self { query, node, tracker, large_rows }
    }

    /// Stores a row that came up through the Gather.
    pub fn insert(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.node.alone(|| self.large_rows.insert(table, row, None));
        self.tracker.count_rows(1);
    }

    pub fn finish(self, table: Relation<'_>) -> Report {
        let Self { query, node, mut tracker, mut large_rows } = self;
        let (leader, workers) = node.written();
        tracker.stats.peak_memory += large_rows.memory();
        large_rows.flush(table, None);
        let mut totals = Totals::default();
        for &(written, peak_memory) in leader.iter().chain(&workers) {
            totals += written;
            tracker.stats.peak_memory += peak_memory;
        }
        table.count_inserts(totals.rows);
        query.count_rows(totals.rows);
        totals += large_rows.totals();
        let mut load = tracker.finish(totals);
        (load.stats.totals, load.stats.workers) = (totals, workers.len());
        load
    }
}
