//! INSERT ... SELECT and multi-row VALUES.
//!
//! The server's ModifyTable node stays in charge, with a receiver in front of it that takes the rows
//! it can batch. So statement triggers, the first `bulkheap.min_rows` rows, and every table that
//! we cannot batch into are handled by the server's own code.

use super::modify::{Statement, is_covered};
use crate::exec::{Inserter, Watch};
use crate::fallback::{self, InsertRules};
use crate::index::Deferrable;
use crate::modify::Totals;
use crate::parallel::Host;
use crate::pg::Slot;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::receiver::{Receiver, ReturningReceiver};
use crate::pg::executor::write_node::WriteNode;
use crate::settings::{self, Tables};
use crate::stats::{Command, Mark, Tracker};

pub fn run(statement: Statement<'_>, run: &mut dyn FnMut()) {
    let (insert, min_rows) = (statement.node, settings::min_rows());
    let (stage, start) = (Stage::Untracked { partitions_seen: 0 }, Mark::now());
    let mut input = Input { statement, insert, start, min_rows, watch: None, host: None, stage };
    if !insert.root().table().is_partitioned() || settings::TABLES.get() == Tables::All {
        input.start_tracking(0);
    }
    if insert.has_returning() {
        insert.run_with_returning(&mut input, run);
    } else {
        insert.run_with_receiver(&mut input, run);
    }
    input.report();
}

struct Input<'q> {
    statement: Statement<'q>,
    insert: ModifyTableState<'q>,
    start: Mark,
    min_rows: u64,
    /// Until batching starts.
    watch: Option<Watch<'q>>,
    /// If the query may have workers.
    host: Option<Host<'q>>,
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
}

impl<'q> Input<'q> {
    fn start_tracking(&mut self, rows: u64) {
        let name = self.insert.root().table().public_name();
        let mut tracker = Tracker::begin(name, Command::Insert, Some(self.insert.estimated_rows()))
            .since(self.start)
            .of_node(self.insert.id());
        tracker.count_rows(rows);
        let Statement { query, is_limited, .. } = self.statement;
        let is_limited = is_limited && query.top_writer() == Some(self.insert);
        self.stage = match fallback::for_insert(self.insert, is_limited) {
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
        let seen = std::mem::replace(partitions_seen, self.insert.opened_partitions());
        if self.insert.partitions_since(seen).iter().any(|result| is_covered(result.table())) {
            self.start_tracking(self.insert.counted_rows().unwrap_or(0));
        }
    }

    fn take_stage(&mut self) -> Stage<'q> {
        std::mem::replace(&mut self.stage, Stage::Untracked { partitions_seen: 0 })
    }

    #[cold]
    fn advance_stage(&mut self) {
        self.look_at_new_partitions();
        self.stage = match self.take_stage() {
            // BEFORE STATEMENT triggers have run by now, and no row is stored yet.
            Stage::Starting(tracker) => self
                .wait(tracker, Deferrable::find(self.insert.root(), self.insert.estimated_rows())),
            Stage::Waiting(tracker, deferrable) => self.wait(tracker, deferrable),
            other => other,
        };
    }

    fn wait(&mut self, mut tracker: Tracker, deferrable: Option<Deferrable<'q>>) -> Stage<'q> {
        if tracker.stats.totals.rows < self.min_rows {
            return Stage::Waiting(tracker, deferrable);
        }
        let Statement { query, is_limited, .. } = self.statement;
        let watch = self.watch.take().expect("it is made before the first row");
        let rules = InsertRules::of(query, self.insert, is_limited);
        match rules.and_then(|rules| watch.reason().map_or(Ok(rules), Err)) {
            Ok(rules) => {
                let inserter =
                    Inserter::of_statement(tracker, self.insert, rules, watch, deferrable);
                self.host.take_if(|_| !fallback::suits_parallel_mode(self.insert.root()));
                Stage::Batching(Box::new(inserter))
            }
            Err(reason) => {
                tracker.note(reason);
                Stage::Stock(tracker)
            }
        }
    }

    #[inline]
    fn before_row(&mut self) {
        match &self.stage {
            Stage::Untracked { .. } | Stage::Starting(_) => self.advance_stage(),
            Stage::Waiting(tracker, _) if tracker.stats.totals.rows >= self.min_rows => {
                self.advance_stage();
            }
            _ => {}
        }
    }

    fn report(mut self) {
        self.look_at_new_partitions();
        let insert = self.insert;
        // The input may not have come to its end, or may have done so unseen.
        insert.enter(|| self.shutdown());
        let mut load = match self.stage {
            Stage::Starting(tracker) | Stage::Waiting(tracker, _) | Stage::Stock(tracker) => {
                tracker.finish(Totals::default())
            }
            Stage::Batching(inserter) => inserter.finish(),
            Stage::Untracked { .. } => return,
        };
        self.host.into_iter().for_each(|host| host.report(&mut load.stats));
        self.statement.report(load, 0);
    }
}

impl Receiver for Input<'_> {
    fn startup(&mut self) {
        if !matches!(self.stage, Stage::Stock(_)) {
            self.watch = Some(Watch::new(self.insert));
            let target = Some(self.insert.root().place_in_query());
            self.host = WriteNode::below(self.insert)
                .map(|node| Host::begin(node, target, self.insert.options()));
        }
    }

    #[inline]
    fn skips_next(&mut self) -> bool {
        matches!(self.stage, Stage::Untracked { partitions_seen }
            if self.insert.opened_partitions() == partitions_seen)
    }

    #[inline]
    fn passes_all(&self) -> bool {
        match &self.stage {
            Stage::Batching(inserter) => inserter.is_stopped(),
            stage => matches!(stage, Stage::Stock(_)),
        }
    }

    #[inline]
    fn count_passed(&mut self) {
        match &mut self.stage {
            Stage::Batching(inserter) => inserter.tracker.count_rows(1),
            Stage::Waiting(tracker, _) | Stage::Stock(tracker) => tracker.count_rows(1),
            _ => {}
        }
    }

    #[inline]
    fn receive(&mut self, row: &mut Slot<'_>) -> bool {
        self.before_row();
        match &mut self.stage {
            Stage::Batching(inserter) => {
                let table = self.insert.root().table();
                let is_taken = inserter.insert(table, row);
                if let Some(host) = self.host.as_mut().filter(|_| is_taken) {
                    host.take_rest(table, inserter);
                }
                return is_taken;
            }
            Stage::Waiting(tracker, _) | Stage::Stock(tracker) => tracker.count_rows(1),
            _ => {}
        }
        false
    }

    fn shutdown(&mut self) {
        if let Stage::Batching(inserter) = &mut self.stage {
            inserter.complete();
        }
    }
}

impl ReturningReceiver for Input<'_> {
    fn pass(&mut self) {
        self.before_row();
        self.count_passed();
    }

    #[inline]
    fn next_returned(&mut self) -> Option<Slot<'_>> {
        match &mut self.stage {
            Stage::Batching(inserter) => inserter.next_returned(),
            _ => None,
        }
    }
}
