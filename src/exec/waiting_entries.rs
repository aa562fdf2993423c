//! The index entries of the rows that a statement stores one at a time.
//!
//! An entry may wait only if inserting it later cannot raise an error. One that is too large is
//! refused at once. In a unique index it must belong to a row's new version with the old key, so that
//! the old version's entry keeps other transactions from taking that key meanwhile.

use std::rc::Rc;

use super::pending::{Pending, PendingRows, Registered, Scope};
use super::schedule::Schedule;
use crate::decide::{Kind, Reason, TableDecision};
use crate::index::Spool;
use crate::pg::intercept::aminsert::{Catcher, CaughtIndex};
use crate::pg::{IndexValues, ModifyTableState, OpenIndex, ResultRelInfo, Tid};
use crate::stats::{Phase, PhaseCell, Tracker};

pub struct WaitingEntries<'q> {
    caught: Vec<CaughtIndex<'q>>,
    waiting: Registered<Waiting<'q>>,
    /// Why the entries of some table could not be caught.
    uncaught: Option<Reason>,
}

struct Waiting<'q> {
    tables: Vec<TableEntries<'q>>,
    schedule: Schedule,
    phase: PhaseCell,
}

struct TableEntries<'q> {
    result: ResultRelInfo<'q>,
    spool: Spool<'q>,
    /// By their numbers in the spool.
    indexes: Vec<IndexEntries<'q>>,
    /// The latest speculative row that has met a conflict. Its further entries do not wait.
    killed: Option<Tid>,
}

struct IndexEntries<'q> {
    index: OpenIndex<'q>,
    may_wait: bool,
    /// For a unique index, the table's columns that must be as they were in the old row.
    kept: Option<Vec<usize>>,
    has_waited: bool,
    has_new_key: bool,
}

impl PendingRows for Waiting<'_> {
    #[inline]
    fn is_empty(&self) -> bool {
        self.schedule.is_empty()
    }

    fn store(&mut self) {
        self.phase.set(Phase::MergingIndexes);
        self.tables.iter_mut().for_each(|table| table.spool.merge_entries());
        self.schedule.take();
        self.phase.set(Phase::Loading);
    }

    /// No abort takes an entry back.
    fn outlasts_subtransactions(&self) -> bool {
        true
    }
}

impl Waiting<'_> {
    #[inline]
    fn offer(
        &mut self,
        (table, number): (usize, usize),
        mut values: IndexValues<'_>,
        tid: Tid,
    ) -> bool {
        let TableEntries { result, spool, indexes, killed } = &mut self.tables[table];
        let index = &mut indexes[number];
        if !index.may_wait || *killed == Some(tid) {
            return false;
        }
        if index.kept.as_ref().is_some_and(|columns| !result.has_kept(tid, columns)) {
            index.has_new_key = true;
            // A merge before each new key would cost more than it saves.
            if spool.merge_entries_of(number) {
                (index.may_wait, index.has_waited) = (false, false);
            }
            return false;
        }
        values.is_unchanged |= index.kept.is_some();
        let size = spool.push_entry(number, &values, tid);
        size.inspect(|&size| self.schedule.add_row(size));
        index.has_waited |= size.is_some();
        size.is_some()
    }
}

/// For one index of one table, by their numbers.
struct Net<'q>(Rc<Pending<Waiting<'q>>>, (usize, usize));

impl Catcher for Net<'_> {
    #[inline]
    fn offer(&self, values: IndexValues<'_>, tid: Tid) -> bool {
        !self.0.was_read() && self.0.with(|waiting| waiting.offer(self.1, values, tid))
    }

    #[inline]
    fn before_unique_check(&self) {
        let (table, index) = self.1;
        self.0.with(|waiting| waiting.tables[table].spool.merge_entries_of(index));
    }

    fn conflict_found(&self, tid: Tid) {
        self.0.with(|waiting| {
            let table = &mut waiting.tables[self.1.0];
            table.killed = Some(tid);
            table.spool.forget(tid);
        });
    }
}

impl<'q> WaitingEntries<'q> {
    pub fn new(scope: &Scope<'q>, node: ModifyTableState<'q>, phase: PhaseCell) -> Self {
        let mut schedule = Schedule::of(node);
        schedule.add_table(false);
        let waiting = Waiting { tables: Vec::new(), schedule, phase };
        let waiting = Registered::new(scope, node.root().table(), Some(node.options()), waiting);
        Self { caught: Vec::new(), waiting, uncaught: None }
    }

    pub fn add_table(&mut self, result: ResultRelInfo<'q>, decision: &TableDecision) {
        let (spool, table) =
            (decision.spool_for_entries(result), self.waiting.with(|it| it.tables.len()));
        let catch = |(number, (index, _)): (_, (OpenIndex<'q>, _))| {
            index.catch(Net(self.waiting.share(), (table, number)))
        };
        let Some(mut caught) = spool.indexes().enumerate().map(catch).collect() else {
            // An outer statement has caught them.
            self.uncaught = Some(Kind::TableRead.into());
            return;
        };
        let describe = |(index, may_wait): (OpenIndex<'q>, _)| {
            let kept = decision.kept_columns(index.oid());
            IndexEntries { index, may_wait, kept, has_waited: false, has_new_key: false }
        };
        let indexes = spool.indexes().map(describe).collect();
        self.caught.append(&mut caught);
        self.waiting.add_partition(result.table().oid());
        self.waiting
            .with(|it| it.tables.push(TableEntries { result, spool, indexes, killed: None }));
    }

    /// Call between rows.
    #[inline]
    pub fn merge_if_due(&self) {
        self.waiting.with(|waiting| {
            if waiting.schedule.is_due() {
                waiting.store();
            }
        });
    }

    pub fn finish(self, tracker: &mut Tracker) {
        tracker.note(self.waiting.reason());
        tracker.note_of_index(self.uncaught);
        self.waiting.with(|waiting| {
            waiting.store();
            tracker.stats.peak_memory += waiting.schedule.peak_size;
            for it in waiting.tables.iter().flat_map(|table| &table.indexes) {
                if it.has_waited {
                    tracker.count_batched_index(it.index.oid());
                } else if it.has_new_key && !tracker.has_batched_index(it.index.oid()) {
                    tracker.note_of_index(Some(Kind::IndexNewKey.because_of(it.index.name())));
                }
            }
        });
    }
}
