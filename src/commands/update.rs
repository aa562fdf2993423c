//! UPDATE, INSERT ... ON CONFLICT and MERGE, and writes that are only counted, such as DELETE.
//!
//! As for an INSERT, a receiver stands in front of the server's ModifyTable node. It only counts
//! the first `bulkheap.min_rows` rows, since most such statements have just one.

use super::modify::{Statement, is_covered};
use super::unpublished;
use crate::exec::{Changer, Inserter, Watch};
use crate::fallback::{self, ChangeRules, InsertRules};
use crate::modify::Totals;
use crate::pg::Slot;
use crate::pg::executor::modify_table::{ModifyTableState, Operation};
use crate::pg::executor::receiver::Receiver;
use crate::pg::executor::update::{Found, RowFinder, WhenClauses};
use crate::settings::{self, Tables};
use crate::stats::{Load, Mark, Tracker};

pub fn run(statement: Statement<'_>, run: &mut dyn FnMut()) {
    let (node, unseen) = (statement.node, settings::min_rows());
    let mut input =
        Input { statement, start: Mark::now(), asked: 0, unseen, stage: Stage::Counting(None) };
    // It may take long, or fail, before it has that many rows.
    if node.estimated_rows() > unseen as f64 && is_tracked(node) {
        input.stage = Stage::Counting(Some(input.tracker()));
    }
    statement.node.run_with_receiver(&mut input, run);
    input.report();
}

struct Input<'q> {
    statement: Statement<'q>,
    start: Mark,
    /// While counting: how often the node has asked for a row, and how many go by unseen.
    asked: u64,
    unseen: u64,
    stage: Stage<'q>,
}

enum Stage<'q> {
    Counting(Option<Box<Tracker>>),
    /// All rows go to the server.
    Stock(Box<Tracker>),
    Batching(Box<Batching<'q>>),
    Ended(Box<Load>),
}

struct Batching<'q> {
    node: ModifyTableState<'q>,
    changer: Changer<'q>,
    finder: RowFinder<'q>,
    inserts: Inserts<'q>,
}

/// Who takes the rows that a MERGE inserts. Either has the statement's tracker.
enum Inserts<'q> {
    Server(Box<Tracker>),
    Ours(Box<MergeInserts<'q>>),
}

struct MergeInserts<'q> {
    inserter: Inserter<'q>,
    clauses: WhenClauses<'q>,
    /// Whether any other clause updates or deletes.
    may_change_rows: bool,
}

/// Whether the settings cover any table that it has opened so far.
fn is_tracked(node: ModifyTableState<'_>) -> bool {
    let mut tables = node.tables().chain(node.partitions_since(0));
    settings::TABLES.get() == Tables::All || tables.any(|result| is_covered(result.table()))
}

impl<'q> Input<'q> {
    #[cold]
    fn tracker(&mut self) -> Box<Tracker> {
        let node = self.statement.node;
        let early =
            if let Stage::Counting(tracker) = &mut self.stage { tracker.take() } else { None };
        early.unwrap_or_else(|| {
            let (name, rows) = (node.root().table().public_name(), Some(node.estimated_rows()));
            let mut tracker = Tracker::begin(name, node.operation().into(), rows);
            tracker.note(fallback::for_target(node));
            Box::new(tracker.since(self.start).of_node(node.id()))
        })
    }

    #[cold]
    fn start(&mut self) {
        let Statement { query, node, .. } = self.statement;
        if !is_tracked(node) {
            // A later row may go to a partition of ours.
            self.asked += 1;
            self.unseen = self.asked + self.asked / 8;
            return;
        }
        let mut tracker = self.tracker();
        tracker.count_rows(self.asked);
        self.stage = match ChangeRules::of(query, node) {
            Ok(rules) => Stage::Batching(Box::new(Batching {
                node,
                changer: Changer::new(node, rules, &tracker),
                finder: RowFinder::new(node),
                inserts: Inserts::new(self.statement, *tracker),
            })),
            Err(reason) => {
                tracker.note(reason);
                Stage::Stock(tracker)
            }
        };
    }

    #[inline]
    fn report(mut self) {
        let (Statement { query, node, .. }, mut least) = (self.statement, 0);
        if let Stage::Counting(_) = self.stage {
            // The end of the input may have been asked for unseen too. A foreign server may have
            // changed rows that never came here.
            let rows = self.asked - u64::from(node.is_done() && self.asked > 0);
            let rows = rows.max(node.counted_rows().unwrap_or(0));
            if rows < settings::least_reported() && (rows < 2 || !fallback::is_batchable(node)) {
                // Only with the rest of a CTE could it be large.
                if node.is_done() && !unpublished::has(query, node.id()) {
                    return;
                }
                least = settings::least_reported();
            }
            if !is_tracked(node) {
                return;
            }
            let mut tracker = self.tracker();
            tracker.note(fallback::for_settings());
            tracker.count_rows(rows);
            self.stage = Stage::Stock(tracker);
        }
        node.enter(|| self.shutdown());
        if let Stage::Ended(load) = self.stage {
            self.statement.report(*load, least);
        }
    }
}

impl Receiver for Input<'_> {
    #[inline]
    fn skips_next(&mut self) -> bool {
        let skips = self.asked < self.unseen;
        self.asked += u64::from(skips);
        skips
    }

    #[inline]
    fn receive(&mut self, row: &mut Slot<'_>) -> bool {
        if let Stage::Counting(_) = self.stage {
            self.start();
        }
        match &mut self.stage {
            Stage::Batching(batching) => return batching.receive(row),
            Stage::Stock(tracker) => tracker.count_rows(1),
            _ => {}
        }
        false
    }

    fn shutdown(&mut self) {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Counting(None)) {
            counting @ Stage::Counting(_) => {
                self.asked += 1;
                counting
            }
            Stage::Stock(tracker) => Stage::Ended(Box::new(tracker.finish(Totals::default()))),
            Stage::Batching(batching) => Stage::Ended(Box::new(batching.finish())),
            ended => ended,
        };
    }
}

impl<'q> Batching<'q> {
    #[inline]
    fn receive(&mut self, input: &mut Slot<'_>) -> bool {
        let (node, changer) = (self.node, &mut self.changer);
        changer.next_row();
        if let Some(writer) = changer.new_writer.take() {
            self.inserts.tracker().draft_writer(writer);
        }
        if node.operation() == Operation::Upsert {
            self.inserts.tracker().count_rows(1);
            return changer.upsert(input);
        }
        match (self.finder.find(input), &mut self.inserts) {
            (Found::Nothing, Inserts::Ours(ours)) if !ours.inserter.is_stopped() => {
                ours.insert(node, input)
            }
            (Found::Nothing, inserts) => {
                inserts.tracker().count_rows(1);
                if node.root().table().is_plain_table() {
                    changer.watch(node.root());
                }
                false
            }
            (Found::Row(result, tid), inserts) => {
                inserts.tracker().count_rows(1);
                changer.watch(result);
                if let Inserts::Ours(ours) = inserts
                    && ours.may_change_rows
                {
                    ours.inserter.before_change();
                }
                tid.is_some_and(|tid| match node.operation() {
                    Operation::Merge => changer.merge_matched(result, tid, input),
                    _ => changer.update(result, tid, input),
                })
            }
        }
    }

    fn finish(mut self) -> Load {
        if let Inserts::Ours(ours) = &mut self.inserts {
            ours.inserter.complete();
        }
        self.changer.finish(self.inserts.tracker());
        match self.inserts {
            Inserts::Server(tracker) => tracker.finish(Totals::default()),
            Inserts::Ours(ours) => ours.inserter.finish(),
        }
    }
}

impl<'q> Inserts<'q> {
    fn new(statement: Statement<'q>, mut tracker: Tracker) -> Self {
        let Statement { query, node, is_limited } = statement;
        let clauses = WhenClauses::not_matched(node);
        if !clauses.may_insert() {
            return Self::Server(Box::new(tracker));
        }
        let rules = || InsertRules::of(query, node, is_limited);
        match fallback::for_insert(node, is_limited).map_or_else(rules, Err) {
            Ok(rules) => Self::Ours(Box::new(MergeInserts {
                inserter: Inserter::of_statement(tracker, node, rules, Watch::new(node), None),
                clauses,
                may_change_rows: node.tables().any(|table| {
                    table.when_matched().may_write()
                        || table.when_not_matched_by_source().may_write()
                }),
            })),
            Err(reason) => {
                tracker.note(reason);
                Self::Server(Box::new(tracker))
            }
        }
    }

    #[inline]
    fn tracker(&mut self) -> &mut Tracker {
        match self {
            Self::Server(tracker) => tracker,
            Self::Ours(ours) => &mut ours.inserter.tracker,
        }
    }
}

impl<'q> MergeInserts<'q> {
    /// The clauses may call anything, so the server must not evaluate them again.
    #[inline]
    fn insert(&mut self, node: ModifyTableState<'q>, input: &mut Slot<'_>) -> bool {
        match self.clauses.new_row(input) {
            Some(mut row) => {
                if !self.inserter.insert(node.root().table(), &mut row) {
                    node.route(&mut row).insert_single_row(&mut row, node.options(), None);
                }
            }
            None => self.inserter.tracker.count_rows(1),
        }
        node.reset_row_memory();
        true
    }
}
