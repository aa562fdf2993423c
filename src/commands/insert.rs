//! INSERT ... SELECT and multi-row VALUES.
//!
//! The server's ModifyTable node stays in charge, with a receiver in front of it that takes the rows
//! it can batch. So statement triggers, the first `bulkheap.min_rows` rows, and every table that
//! we cannot batch into are handled by the server's own code.

use crate::exec::{Inserter, Watch};
use crate::fallback::{self, InsertRules};
use crate::index::Deferrable;
use crate::modify::{Totals, WriterId};
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::receiver::Receiver;
use crate::pg::{Relation, Slot};
use crate::settings::{self, Tables};
use crate::stats::{Command, LoadStats, Tracker};

pub fn run(query: QueryDesc<'_>, insert: ModifyTableState<'_>, run: &mut dyn FnMut()) {
    let (root, min_rows) = (insert.root().table(), settings::min_rows());
    // A concurrent refresh fills a table of differences, which is not the load that the user ran.
    let is_internal = || root.is_temporary() && super::create_as::is_refreshing();
    if (insert.is_single_row() && min_rows > 0)
        || !(root.is_partitioned() || (root.is_plain_table() && is_covered(root)))
        || is_internal()
    {
        return run();
    }
    let stage = Stage::Untracked { partitions_seen: 0 };
    let mut input = Input { query, insert, min_rows, watch: None, stage };
    if !root.is_partitioned() || settings::TABLES.get() == Tables::All {
        input.start_tracking(0);
    }
    insert.run_with_receiver(&mut input, run);
    input.report();
}

fn is_covered(table: Relation<'_>) -> bool {
    WriterId::for_table(table).is_some()
}

struct Input<'q> {
    query: QueryDesc<'q>,
    insert: ModifyTableState<'q>,
    min_rows: u64,
    /// Until batching starts.
    watch: Option<Watch<'q>>,
    stage: Stage<'q>,
}

enum Stage<'q> {
    /// No row has gone to a table that the settings cover.
    Untracked {
        partitions_seen: usize,
    },
    /// No row has come since.
    Starting(Tracker),
    /// The first rows go to the server.
    Waiting(Tracker, Option<Deferrable<'q>>),
    /// All rows go to the server.
    Stock(Tracker),
    Batching(Box<Inserter<'q>>),
    Ended(Option<LoadStats>),
}

impl<'q> Input<'q> {
    fn start_tracking(&mut self, rows: u64) {
        let name = self.insert.root().table().public_name();
        let mut tracker = Tracker::begin(name, Command::Insert, Some(self.query.estimated_rows()));
        tracker.count_rows(rows);
        self.stage = match fallback::for_insert(self.insert) {
            Some(reason) => {
                tracker.note(reason);
                Stage::Stock(tracker)
            }
            None => Stage::Starting(tracker),
        };
    }

    /// A partitioned table becomes ours once the server has routed a row to one of our tables.
    fn look_at_new_partitions(&mut self) {
        let Stage::Untracked { partitions_seen } = &mut self.stage else { return };
        let opened = self.insert.opened_partitions();
        let seen = std::mem::replace(partitions_seen, opened.len());
        if opened.skip(seen).any(is_covered) {
            self.start_tracking(self.insert.counted_rows().unwrap_or(0));
        }
    }

    fn take_stage(&mut self) -> Stage<'q> {
        std::mem::replace(&mut self.stage, Stage::Ended(None))
    }

    #[cold]
    fn advance_stage(&mut self) {
        self.look_at_new_partitions();
        self.stage = match self.take_stage() {
            // BEFORE STATEMENT triggers have run by now, and no row is stored yet.
            Stage::Starting(tracker) => self
                .wait(tracker, Deferrable::find(self.insert.root(), self.query.estimated_rows())),
            Stage::Waiting(tracker, deferrable) => self.wait(tracker, deferrable),
            other => other,
        };
    }

    fn wait(&mut self, mut tracker: Tracker, deferrable: Option<Deferrable<'q>>) -> Stage<'q> {
        if tracker.stats.totals.rows < self.min_rows {
            return Stage::Waiting(tracker, deferrable);
        }
        let watch = self.watch.take().filter(|watch| !watch.was_read());
        match (InsertRules::of(self.query, self.insert), watch) {
            (Ok(rules), Some(watch)) => {
                let inserter =
                    Inserter::of_statement(tracker, self.insert, rules, watch, deferrable);
                Stage::Batching(Box::new(inserter))
            }
            (rules, _) => {
                tracker.note(rules.err().unwrap_or_else(fallback::for_reader));
                Stage::Stock(tracker)
            }
        }
    }

    fn report(mut self) {
        self.look_at_new_partitions();
        let mut stats = match self.stage {
            Stage::Starting(tracker) | Stage::Waiting(tracker, _) | Stage::Stock(tracker) => {
                tracker.finish(Totals::default())
            }
            Stage::Ended(Some(stats)) => stats,
            Stage::Untracked { .. } => return,
            Stage::Batching(_) | Stage::Ended(None) => {
                panic!("the INSERT ended before its input did")
            }
        };
        stats.totals.rows = self.insert.counted_rows().unwrap_or(stats.totals.rows);
        self.query.after_success(|| stats.publish());
    }
}

impl Receiver for Input<'_> {
    fn startup(&mut self) {
        if !matches!(self.stage, Stage::Stock(_)) {
            self.watch = Some(Watch::new(self.insert));
        }
    }

    #[inline]
    fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Untracked { partitions_seen }
            if self.insert.opened_partitions().len() == partitions_seen)
    }

    #[inline]
    fn receive(&mut self, row: &mut Slot<'_>) -> bool {
        match &self.stage {
            Stage::Untracked { .. } | Stage::Starting(_) => self.advance_stage(),
            Stage::Waiting(tracker, _) if tracker.stats.totals.rows >= self.min_rows => {
                self.advance_stage();
            }
            _ => {}
        }
        match &mut self.stage {
            Stage::Batching(inserter) => return inserter.insert(self.insert.root().table(), row),
            Stage::Waiting(tracker, _) | Stage::Stock(tracker) => tracker.count_rows(1),
            _ => {}
        }
        false
    }

    fn shutdown(&mut self) {
        self.stage = match self.take_stage() {
            Stage::Batching(inserter) => Stage::Ended(Some(inserter.finish())),
            other => other,
        };
    }
}
