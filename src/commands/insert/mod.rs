//! INSERT ... SELECT and multi-row VALUES.
//!
//! The server's ModifyTable node stays in charge, with a filter in front of it that takes the rows
//! it can batch. So statement triggers, the first `bulkheap.min_rows` rows, and every table that
//! we cannot batch into are handled by the server's own code.

mod batcher;
mod buffers;
mod eligibility;
mod leaf;

use batcher::Batcher;
use buffers::Buffers;
use eligibility::Rules;

use crate::index::Deferrable;
use crate::pending::Registered;
use crate::pg::Slot;
use crate::pg::executor::modify_input::RowFilter;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::QueryDesc;
use crate::settings::{self, Tables};
use crate::stats::{Cause, Command, Tracker};

pub fn run(query: QueryDesc<'_>, insert: ModifyTableState<'_>, run: &mut dyn FnMut()) {
    let root = insert.root().table();
    let is_candidate =
        root.is_partitioned() || (root.is_plain_table() && settings::covers(root.format()));
    let min_rows = settings::min_rows();
    // A concurrent refresh fills a table of differences, which is not the load that the user ran.
    let is_internal = || root.is_temporary() && super::create_as::is_refreshing();
    if !is_candidate || (insert.is_single_row() && min_rows > 0) || is_internal() {
        return run();
    }
    let mut filter = Filter {
        query,
        insert,
        min_rows,
        rows: 0,
        partitions_seen: 0,
        tracker: None,
        buffers: None,
        stage: Stage::Starting,
    };
    if !root.is_partitioned() || settings::TABLES.get() == Tables::All {
        filter.start_tracking();
    }
    insert.run_with_filter(&mut filter, run);
    filter.report();
}

struct Filter<'q> {
    query: QueryDesc<'q>,
    insert: ModifyTableState<'q>,
    min_rows: u64,
    rows: u64,
    partitions_seen: usize,
    /// `None` until a row has gone to a table that the settings cover.
    tracker: Option<Tracker>,
    /// Until batching starts. They are empty, and only learn whether any code reads the table.
    buffers: Option<Registered<Buffers<'q>>>,
    stage: Stage<'q>,
}

enum Stage<'q> {
    /// No row has come yet.
    Starting,
    /// The first rows go to the server.
    Waiting(Option<Deferrable<'q>>),
    Batching(Box<Batcher<'q>>),
    /// All rows go to the server.
    Stock,
}

impl Filter<'_> {
    fn start_tracking(&mut self) {
        let name = self.insert.root().table().public_name();
        let mut tracker = Tracker::begin(name, Command::Insert, Some(self.query.estimated_rows()));
        if let Some(cause) = eligibility::plain_obstacle(self.insert) {
            tracker.note(cause);
            self.stage = Stage::Stock;
        }
        self.tracker = Some(tracker);
    }

    /// A partitioned table becomes ours once the server has routed a row to one of our tables.
    fn look_at_new_partitions(&mut self) {
        let mut opened = self.insert.opened_partitions();
        let seen = std::mem::replace(&mut self.partitions_seen, opened.len());
        if opened.by_ref().skip(seen).any(|partition| settings::covers(partition.format())) {
            self.rows = self.insert.counted_rows().unwrap_or(0);
            self.start_tracking();
        }
    }

    #[cold]
    fn advance_stage(&mut self) {
        if self.tracker.is_none() {
            self.look_at_new_partitions();
        }
        let Some(tracker) = &mut self.tracker else { return };
        if matches!(self.stage, Stage::Starting) {
            // BEFORE STATEMENT triggers have run by now, and no row is stored yet.
            self.stage = Stage::Waiting(Deferrable::find(self.insert.root()));
        }
        if let Stage::Waiting(deferrable) = &mut self.stage
            && self.rows >= self.min_rows
        {
            let buffers = self.buffers.take().filter(|buffers| !buffers.was_read());
            let parts = Rules::of(self.query, self.insert)
                .and_then(|rules| Ok((rules, buffers.ok_or(Cause::TableRead)?)));
            self.stage = match parts {
                Ok((rules, buffers)) => {
                    let batcher = Batcher::new(self.insert, rules, buffers, deferrable.take());
                    Stage::Batching(Box::new(batcher))
                }
                Err(reason) => {
                    tracker.note(reason);
                    Stage::Stock
                }
            };
        }
    }

    fn report(mut self) {
        if self.tracker.is_none() {
            self.look_at_new_partitions();
        }
        let Some(mut tracker) = self.tracker else { return };
        tracker.report.rows = self.insert.counted_rows().unwrap_or(self.rows);
        let totals = match self.stage {
            Stage::Batching(batcher) => batcher.totals(),
            _ => Default::default(),
        };
        let report = tracker.finish(totals.pages, totals.flushes, totals.single_rows);
        self.query.after_success(|| report.publish());
    }
}

impl RowFilter for Filter<'_> {
    fn start(&mut self) {
        if !matches!(self.stage, Stage::Stock) {
            let (table, options) = (self.insert.root().table(), self.insert.options());
            self.buffers = Some(Registered::new(table, Some(options), Buffers::default()));
        }
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.tracker.is_none() && self.insert.opened_partitions().len() == self.partitions_seen
    }

    #[inline]
    fn take(&mut self, row: &mut Slot<'_>) -> bool {
        if matches!(self.stage, Stage::Starting | Stage::Waiting(_)) {
            self.advance_stage();
        }
        self.rows += 1;
        match (&mut self.stage, &mut self.tracker) {
            (Stage::Batching(batcher), Some(tracker)) => batcher.take(row, tracker),
            (_, tracker) => {
                tracker.iter_mut().for_each(|tracker| tracker.advance(1, 0, 0));
                false
            }
        }
    }

    fn finish(&mut self) {
        if let (Stage::Batching(batcher), Some(tracker)) = (&mut self.stage, &mut self.tracker) {
            batcher.finish(tracker);
        }
    }
}
