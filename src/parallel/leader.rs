//! The leader's side of a parallel load.

use crate::fallback;
use crate::modify::{ChosenLoad, Resources, Totals, WriterId};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::write_node::{Job, Task, WriteNode};
use crate::pg::{InsertOptions, Participant, Relation, Slot};
use crate::stats::{Load, Tracker};

pub struct Leader<'q> {
    query: QueryDesc<'q>,
    node: WriteNode<'q>,
    tracker: Tracker,
    large_rows: ChosenLoad,
}

impl<'q> Leader<'q> {
    /// The query's write node, if it has one and may use it.
    pub fn node_of(
        query: QueryDesc<'q>,
        table: Relation<'_>,
        tracker: &mut Tracker,
    ) -> Option<WriteNode<'q>> {
        let node = WriteNode::of(query).filter(|_| {
            fallback::may_use_workers() && WriterId::for_table(table) == Some(WriterId::PAGES)
        })?;
        let obstacle = fallback::for_workers(table);
        let node = obstacle.is_none().then_some(node);
        tracker.note(obstacle);
        node
    }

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
        node.arm(Job {
            task: Task::Fill {
                table: table.oid(),
                bypasses_buffers: resources.may_bypass_buffers(table, options),
            },
            options,
            processes,
            progress: tracker.progress.index(),
        });
        tracker.use_writer(WriterId::PAGES);
        let large_rows = ChosenLoad::begin(WriterId::PAGES, table, options, resources);
        Self { query, node, tracker, large_rows }
    }

    /// Stores a row that came up through the Gather.
    pub fn insert(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.node.alone(|| _ = self.large_rows.insert(table, row, None));
        self.tracker.count_rows(1);
    }

    pub fn finish(self, table: Relation<'_>) -> Load {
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
