//! The stages of one run of a ModifyTable node, whatever its command.
//!
//! The server's node stays in charge, with a receiver in front of it. That only counts the first
//! `bulkheap.min_rows` rows for each table, since most statements have few, unless it can count them
//! beforehand. It then makes the statement's
//! decision, and offers every further row to the command's [`Batcher`]. Statement triggers, and each row
//! that is not taken, are handled by the server's own code.

use super::{insert, is_tracked, update};
use crate::commands::{cascades, unpublished};
use crate::decide::{Decided, Kind, Statement, pace};
use crate::exec::Deleter;
use crate::exec::pending::{self, Scope};
use crate::modify::Totals;
use crate::pg::intercept::receiver::{Next, Receiver};
use crate::pg::{Oid, Operation, QueryDesc, Slot, SlotPlace};
use crate::settings;
use crate::stats::{self, Command, Mark, Report, Tracker};

/// What takes a command's rows, once they are many.
pub trait Batcher {
    /// How many of the next rows it would leave to the server, and only wants to have counted.
    fn unseen_rows(&self) -> u64;

    fn count_passed(&mut self, rows: u64);

    /// Counts the row too. Returns false to leave it to the server.
    fn take(&mut self, row: &mut Slot<'_>) -> bool;

    /// This and the next are as for a [`Receiver`].
    fn next(&mut self) -> Next<'_> {
        Next::Input
    }

    fn give_up(&mut self) -> Option<SlotPlace<'_>> {
        None
    }

    /// Stores all that waits, before the statement's triggers fire. It may be called twice.
    fn complete(&mut self) {}

    fn finish(self: Box<Self>) -> Report;
}

/// For a statement whose rows all go to the server.
impl Batcher for Tracker {
    fn unseen_rows(&self) -> u64 {
        u64::MAX
    }

    fn count_passed(&mut self, rows: u64) {
        self.count_rows(rows);
    }

    fn take(&mut self, _: &mut Slot<'_>) -> bool {
        self.count_rows(1);
        false
    }

    fn finish(self: Box<Self>) -> Report {
        Tracker::finish(*self, Totals::default())
    }
}

/// So many rows go by before an INSERT listens for code that reads its table, if that leaves time to hear
/// any. Listening costs a tenth of what two rows do.
const UNWATCHED_ROWS: u64 = 16;

/// The progress view may lag behind by so many rows that go to the server.
const MOST_UNCOUNTED_ROWS: u64 = 64;

enum Stage<'q> {
    /// It has a tracker only if it is expected to be large, and may fail before it is.
    Counting(Option<Box<Tracker>>),
    Decided(Box<dyn Batcher + 'q>),
}

struct Machine<'s, 'q> {
    scope: &'s Scope<'q>,
    statement: Statement<'q>,
    start: Mark,
    /// While counting: the rows so far, and how many go by before the decision.
    rows: u64,
    undecided_rows: u64,
    /// It is known to have enough rows, and is batched from the first.
    is_sure: bool,
    /// Its batcher has to be asked what is next.
    has_more_steps: bool,
    insert: Option<insert::Early<'q>>,
    stage: Stage<'q>,
}

pub fn run<'q>(query: QueryDesc<'q>, statement: Statement<'q>, run: &mut dyn FnMut()) {
    pending::scope(|scope| {
        let (node, start, min_rows) = (statement.node, Mark::now(), settings::min_rows());
        let is_large = node.estimated_rows() >= min_rows as f64;
        let known_rows = node
            .known_rows()
            .filter(|_| statement.has_writer() && settings::ENABLED.get() && is_tracked(node));
        known_rows.iter().for_each(|_| node.quicken_values());
        let least = || pace::rows_before_batching(node.root().table().partition_count(), 0.0);
        let is_sure = known_rows
            .as_ref()
            .is_some_and(|rows| *rows.start() > min_rows && *rows.start() > least());
        // Standing in the way of its rows would cost a tenth of the time of the cheapest, for nothing.
        let is_left_alone = node.counted_rows().is_some()
            && (pace::expects_few_deletions(node)
                || known_rows.is_some_and(|rows| *rows.end() <= min_rows));
        let undecided_rows = if is_sure { 0 } else { min_rows.min(UNWATCHED_ROWS) };
        let stage = Stage::Counting(None);
        let mut machine = Machine {
            scope,
            statement,
            start,
            rows: 0,
            undecided_rows,
            is_sure,
            has_more_steps: node.has_returning(),
            insert: None,
            stage,
        };
        if is_large && is_tracked(node) && !query.is_cascade() {
            let begin = if is_left_alone { Tracker::unlisted } else { Tracker::begin };
            machine.stage = Stage::Counting(Some(machine.tracker(begin)));
        }
        if is_left_alone {
            scopeguard::defer!(machine.count_passed(node.counted_rows().unwrap_or(0)));
            run();
        } else if node.has_returning() && node.operation() != Operation::Merge {
            node.run_with_returning(&mut machine, run);
        } else {
            node.run_with_receiver(&mut machine, run);
        }
        machine.report(query);
    });
}

impl<'q> Machine<'_, 'q> {
    /// The one that it has had while counting, or else a new one.
    #[cold]
    fn tracker(&mut self, begin: fn(Oid, Command, Option<f64>) -> Tracker) -> Box<Tracker> {
        let node = self.statement.node;
        let early =
            if let Stage::Counting(tracker) = &mut self.stage { tracker.take() } else { None };
        early.unwrap_or_else(|| {
            let (table, estimate) = (node.root().table().public_oid(), Some(node.estimated_rows()));
            let mut tracker = begin(table, node.operation().into(), estimate)
                .since(self.start)
                .of_node(node.id());
            tracker.note(self.statement.obstacle());
            tracker.count_rows(self.rows);
            Box::new(tracker)
        })
    }

    #[cold]
    fn decide(&mut self) {
        let node = self.statement.node;
        self.insert.iter_mut().for_each(|early| early.watch(self.scope, self.statement));
        if self.rows < settings::min_rows() && !self.is_sure {
            self.undecided_rows = settings::min_rows();
            return;
        }
        if !is_tracked(node) {
            // A later row may go to a partition of ours.
            self.undecided_rows = self.rows + 1 + self.rows / 8;
            return;
        }
        let least = pace::rows_before_batching(node.written_tables(), node.estimated_rows());
        if self.rows < least && !self.is_sure {
            self.undecided_rows = least;
            return;
        }
        let mut tracker = self.tracker(Tracker::begin);
        self.stage = Stage::Decided(match (Decided::of(self.statement, false), &mut self.insert) {
            (Ok(decided), Some(early)) => insert::begin(decided, tracker, early),
            (Ok(decided), None) if decided.only_deletes => {
                self.has_more_steps = true;
                Box::new(Deleter::new(decided, tracker))
            }
            (Ok(decided), None) if decided.statement.node.operation() != Operation::Insert => {
                update::begin(self.scope, decided, tracker)
            }
            (decided, early) => {
                early.iter_mut().for_each(|early| early.watch = None);
                tracker.note(decided.err());
                tracker
            }
        });
    }

    /// The load is published when the query has succeeded.
    #[inline]
    fn report(mut self, query: QueryDesc<'q>) {
        let (node, mut least) = (self.statement.node, 0);
        if let Stage::Counting(_) = self.stage {
            // A foreign server may have changed rows that never came here.
            let rows = self.rows.max(node.counted_rows().unwrap_or(0));
            let is_of_interest = rows >= 2 || node.operation() == Operation::Insert;
            let is_small = rows < settings::least_reported();
            // Only with the rest of a CTE could it be large.
            let is_whole = node.is_done() && !unpublished::has(query, node.id());
            if !is_tracked(node) || query.is_cascade() {
                return;
            }
            if is_small && !(is_of_interest && self.statement.has_writer()) {
                if is_whole {
                    if rows == 1 {
                        stats::count_single_row();
                    }
                    return;
                }
                least = settings::least_reported();
            } else if is_small && is_whole {
                return self.report_small(query, rows);
            }
            let mut tracker = self.tracker(Tracker::unlisted);
            tracker.note((rows > settings::min_rows()).then(|| match pace::expects_few_deletions(
                node,
            ) {
                true => Kind::DeleteEstimate.into(),
                false => pace::few_rows(node.written_tables(), rows),
            }));
            self.stage = Stage::Decided(tracker);
        }
        // The input may not have come to its end.
        node.enter(|| self.shutdown());
        if let Stage::Decided(batcher) = self.stage {
            let mut report = batcher.finish();
            self.insert.into_iter().for_each(|early| early.report(&mut report.stats));
            report.stats.may_defer_checks |= node
                .tables()
                .chain(node.partitions_since(0))
                .any(|it| it.table().has_deferrable_trigger());
            report.stats.totals.rows = node.counted_rows().unwrap_or(report.stats.totals.rows);
            pace::statement_ended(
                node.root().table(),
                node.written_tables(),
                report.stats.totals.rows,
            );
            let is_large = report.stats.totals.rows > settings::min_rows();
            unpublished::add(query, Some(node.id()), report, least);
            if is_large && node.operation() != Operation::Insert && !query.is_cascade() {
                cascades::screen(query, node);
            }
        }
    }

    #[inline]
    fn report_small(self, query: QueryDesc<'q>, rows: u64) {
        let (node, table) = (self.statement.node, self.statement.node.root().table());
        let reason = self.statement.obstacle().unwrap_or(Kind::FewRows.into());
        let rows = node.counted_rows().unwrap_or(rows);
        let report = Report::small(table.oid(), node.operation().into(), rows, reason);
        let may_yet_fail = query.has_modifying_cte()
            || table.is_partitioned()
            || node.tables().any(|it| it.table().may_have_triggers());
        if may_yet_fail {
            unpublished::add(query, Some(node.id()), report, 0)
        } else {
            report.publish()
        }
    }
}

impl Receiver for Machine<'_, '_> {
    #[inline]
    fn startup(&mut self) {
        if self.statement.node.operation() == Operation::Insert {
            let mut early = insert::Early::begin(self.statement);
            if self.undecided_rows < UNWATCHED_ROWS || early.must_hear_all() {
                early.watch(self.scope, self.statement);
            }
            self.insert = Some(early);
        }
    }

    #[inline]
    fn unseen_rows(&self) -> u64 {
        match &self.stage {
            Stage::Counting(_) => self.undecided_rows.saturating_sub(self.rows),
            Stage::Decided(batcher) => batcher.unseen_rows(),
        }
        .min(MOST_UNCOUNTED_ROWS)
    }

    #[inline]
    fn count_passed(&mut self, rows: u64) {
        self.rows += rows;
        match &mut self.stage {
            Stage::Counting(tracker) => tracker.iter_mut().for_each(|it| it.count_rows(rows)),
            Stage::Decided(batcher) => batcher.count_passed(rows),
        }
    }

    #[inline]
    fn receive(&mut self, row: &mut Slot<'_>) -> bool {
        if matches!(self.stage, Stage::Counting(_)) && self.unseen_rows() == 0 {
            self.decide();
        }
        if let Stage::Decided(batcher) = &mut self.stage {
            return batcher.take(row);
        }
        self.count_passed(1);
        false
    }

    #[inline]
    fn shutdown(&mut self) {
        if let Stage::Decided(batcher) = &mut self.stage {
            batcher.complete();
        }
    }

    #[inline]
    fn next(&mut self) -> Next<'_> {
        match &mut self.stage {
            Stage::Decided(batcher) if self.has_more_steps => batcher.next(),
            _ => Next::Input,
        }
    }

    fn give_up(&mut self) -> Option<SlotPlace<'_>> {
        match &mut self.stage {
            Stage::Decided(batcher) => batcher.give_up(),
            Stage::Counting(_) => None,
        }
    }
}
