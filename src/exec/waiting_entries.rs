//! The index entries of the rows that a statement stores one at a time.

use std::rc::Rc;

use super::pending::{Pending, PendingRows, Registered};
use super::schedule::Schedule;
use crate::fallback::{self, Reason, Waits};
use crate::index::Entries;
use crate::pg::Tid;
use crate::pg::access::aminsert::{Catcher, CaughtIndex, NewEntry};
use crate::pg::access::index::OpenIndex;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::stats::{Phase, PhaseCell, Tracker};

pub struct WaitingEntries<'q> {
    caught: Vec<CaughtIndex<'q>>,
    waiting: Registered<Waiting<'q>>,
}

struct Waiting<'q> {
    tables: Vec<Table<'q>>,
    schedule: Schedule,
    phase: PhaseCell,
}

struct Table<'q> {
    result: ResultRelInfo<'q>,
    indexes: Vec<Index<'q>>,
    /// The latest speculative row that has met a conflict. Its further entries do not wait.
    killed: Option<Tid>,
}

struct Index<'q> {
    index: OpenIndex<'q>,
    /// `None` if none may wait.
    entries: Option<Entries<'q>>,
    /// For a unique index, the table's columns that must be as they were in the old row.
    kept: Option<Vec<usize>>,
    has_waited: bool,
    /// Why some entries have not waited, or none can.
    reason: Option<Reason>,
}

impl PendingRows for Waiting<'_> {
    #[inline]
    fn is_empty(&self) -> bool {
        self.schedule.is_empty()
    }

    fn store(&mut self) {
        self.phase.set(Phase::MergingIndexes);
        let indexes = self.tables.iter_mut().flat_map(|table| &mut table.indexes);
        indexes.flat_map(|index| &mut index.entries).for_each(Entries::merge);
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
    fn offer(&mut self, (table, index): (usize, usize), entry: &NewEntry<'_>) -> bool {
        let Table { result, indexes, killed } = &mut self.tables[table];
        let index = &mut indexes[index];
        let Some(entries) = index.entries.as_mut().filter(|_| *killed != Some(entry.tid)) else {
            return false;
        };
        if index.kept.as_ref().is_some_and(|columns| !result.has_kept(entry.tid, columns)) {
            index.reason.get_or_insert_with(|| fallback::for_new_key(index.index));
            // A merge before each new key would cost more than it saves.
            if !entries.is_empty() {
                entries.merge();
                (index.entries, index.has_waited) = (None, false);
            }
            return false;
        }
        let size = entries.push(entry);
        size.inspect(|&size| self.schedule.add_row(size));
        index.has_waited |= size.is_some();
        size.is_some()
    }
}

/// For one index of one table.
struct Net<'q>(Rc<Pending<Waiting<'q>>>, (usize, usize));

impl Catcher for Net<'_> {
    #[inline]
    fn offer(&self, entry: &NewEntry<'_>) -> bool {
        !self.0.was_read() && self.0.with(|waiting| waiting.offer(self.1, entry))
    }

    #[inline]
    fn before_unique_check(&self) {
        let (table, index) = self.1;
        self.0.with(|waiting| {
            waiting.tables[table].indexes[index].entries.iter_mut().for_each(Entries::merge)
        });
    }

    fn conflict_found(&self, tid: Tid) {
        self.0.with(|waiting| {
            let table = &mut waiting.tables[self.1.0];
            table.killed = Some(tid);
            let entries = table.indexes.iter_mut().flat_map(|index| &mut index.entries);
            entries.for_each(|entries| entries.forget(tid));
        });
    }
}

impl<'q> WaitingEntries<'q> {
    pub fn new(node: ModifyTableState<'q>, phase: PhaseCell) -> Self {
        let mut schedule = Schedule::of(node);
        schedule.add_table(false);
        let waiting = Waiting { tables: Vec::new(), schedule, phase };
        let waiting = Registered::new(node.root().table(), Some(node.options()), waiting);
        Self { caught: Vec::new(), waiting }
    }

    /// Its indexes must be open. Returns why none of its entries can wait, if so.
    pub fn add_table(&mut self, result: ResultRelInfo<'q>) -> Option<Reason> {
        let (waits, mut caught, mut indexes) = match fallback::for_entries(result) {
            Ok(waits) => (waits, Vec::new(), Vec::new()),
            Err(reason) => return Some(reason),
        };
        let table = self.waiting.with(|waiting| waiting.tables.len());
        for (index, waits) in waits {
            let Some(routine) = index.catch(Net(self.waiting.share(), (table, indexes.len())))
            else {
                return Some(fallback::for_reader(None));
            };
            caught.push(routine);
            let (entries, kept, reason) = match waits {
                Ok(Waits { tree, kept }) => (Some(Entries::new(tree)), kept, None),
                Err(reason) => (None, None, Some(reason)),
            };
            indexes.push(Index { index, entries, kept, has_waited: false, reason });
        }
        self.caught.append(&mut caught);
        self.waiting.add_partition(result.table().oid());
        self.waiting.with(|waiting| waiting.tables.push(Table { result, indexes, killed: None }));
        None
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
        self.waiting.with(|waiting| {
            waiting.store();
            for index in waiting.tables.iter_mut().flat_map(|table| &mut table.indexes) {
                if index.has_waited {
                    tracker.count_batched_index(index.index.oid());
                } else if !tracker.has_batched_index(index.index.oid()) {
                    tracker.note_of_index(index.reason.take());
                }
            }
        });
    }
}
