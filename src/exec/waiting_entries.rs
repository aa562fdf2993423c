//! The index entries of the rows that a statement stores one at a time.
//!
//! An entry may wait only if inserting it later cannot raise an error. One that is too large is
//! refused at once. In a unique index it must belong to a row's new version with the old key, so that
//! the old version's entry keeps other transactions from taking that key meanwhile. For the same reason a key
//! that is in no entry cannot be among those that wait. Any other is checked once they are merged.

use std::rc::Rc;

use super::pending::{Pending, PendingRows, Registered, Scope};
use super::schedule::Schedule;
use crate::decide::{Kind, Reason, TableDecision};
use crate::index::{Due, Placed, Spool, UniqueKeys};
use crate::pg::access::descent::Path;
use crate::pg::intercept::aminsert::{Catcher, CaughtIndex};
use crate::pg::{IndexValues, ModifyTableState, Oid, OpenIndex, ResultRelInfo, Tid};
use crate::stats::{Phase, PhaseCell, Tracker};

/// A merge before each key that is not new would cost more than it saves.
const MOST_FORCED_MERGES: u32 = 16;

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
    /// For a unique index whose entries we may insert at once.
    keys: Option<UniqueKeys<'q>>,
    forced_merges: u32,
    has_entries: bool,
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
        self.schedule.take(Due::All);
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
        needs_answer: bool,
    ) -> bool {
        let TableEntries { result, spool, indexes, killed } = &mut self.tables[table];
        let index = &mut indexes[number];
        if !std::mem::replace(&mut index.has_entries, true) {
            index.index.quicken_expressions();
        }
        let may_wait = index.may_wait && !needs_answer && *killed != Some(tid);
        if index.index.is_unique() {
            let is_kept =
                !needs_answer && index.kept.as_ref().is_some_and(|it| result.has_kept(tid, it));
            if !(is_kept && may_wait) {
                index.has_new_key |= index.may_wait && !is_kept;
                let placed = index
                    .keys
                    .as_mut()
                    .map_or(Placed::Unsure, |it| it.insert(&values, tid, is_kept));
                if placed == Placed::Unsure && spool.merge_entries_of(number) {
                    index.forced_merges += 1;
                    index.may_wait = index.forced_merges < MOST_FORCED_MERGES;
                }
                return placed == Placed::Inserted;
            }
            values.is_unchanged = true;
        }
        let size = may_wait.then(|| spool.push_entry(number, &values, tid)).flatten();
        size.inspect(|&size| self.schedule.add_row(size));
        index.has_waited |= size.is_some();
        if size.is_none() && index.index.is_unique() {
            spool.merge_entries_of(number);
        }
        size.is_some()
    }
}

/// For one index of one table, by their numbers.
struct Net<'q>(Rc<Pending<Waiting<'q>>>, (usize, usize));

impl Catcher for Net<'_> {
    #[inline]
    fn offer(&self, values: IndexValues<'_>, tid: Tid, needs_answer: bool) -> bool {
        !self.0.was_read()
            && self.0.with(|waiting| waiting.offer(self.1, values, tid, needs_answer))
    }

    #[inline]
    fn before_unique_check(&self) {
        let (table, index) = self.1;
        self.0.with(|waiting| waiting.tables[table].spool.merge_entries_of(index));
    }

    fn conflict_found(&self, tid: Tid) {
        self.0.with(|waiting| {
            let table = &mut waiting.tables[self.1.0];
            // An apply worker keeps its row, if the other one turns out to be gone.
            if table.result.node.has_on_conflict() {
                table.killed = Some(tid);
                table.spool.forget(tid);
            }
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
            let keys = decision
                .takes_keys_directly(index.oid())
                .then(|| UniqueKeys::of(index, result.table()))
                .flatten();
            IndexEntries {
                index,
                may_wait,
                kept,
                keys,
                forced_merges: 0,
                has_entries: false,
                has_waited: false,
                has_new_key: false,
            }
        };
        let indexes = spool.indexes().map(describe).collect();
        self.caught.append(&mut caught);
        self.waiting.add_partition(result.table().oid());
        self.waiting
            .with(|it| it.tables.push(TableEntries { result, spool, indexes, killed: None }));
    }

    /// Has an index of the latest table get each new entry where this path's search has just ended.
    pub fn follow(&self, index: Oid, path: &Path) {
        self.waiting.with(|waiting| {
            let indexes = waiting.tables.last_mut().into_iter().flat_map(|it| &mut it.indexes);
            let keys = indexes.filter(|it| it.index.oid() == index).flat_map(|it| &mut it.keys);
            keys.for_each(|keys| keys.path.follow(path));
        });
    }

    /// Call between rows.
    #[inline]
    pub fn merge_if_due(&self) {
        self.waiting.with(|waiting| {
            if waiting.schedule.due().is_some() {
                waiting.store();
            }
        });
    }

    pub fn merge(&self) {
        self.waiting.with(Waiting::store);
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
