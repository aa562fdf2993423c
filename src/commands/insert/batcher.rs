//! One statement's rows, over all the tables that they are routed to.

use std::collections::VecDeque;
use std::rc::Rc;

use super::eligibility::Rules;
use super::leaf::Leaf;
use crate::modify::{Load, Resources, Totals};
use crate::pg::deferred_indexes::{Deferrable, Deferred};
use crate::pg::insert::Insert;
use crate::pg::result_table::ResultTable;
use crate::pg::{Slot, SlotPool, VarlenaColumns};
use crate::settings::{self, WriterKind};
use crate::stats::{Cause, Phase, Tracker};

/// Below this, a build's fixed cost and its second pass over the first rows eat the gain.
const ROWS_BEFORE_DEFERRING: u64 = 10_000;
/// A lack of memory, or a row for the server, forces flushes. If those average fewer rows than
/// this, batching is slower than not.
const MIN_ROWS_PER_FLUSH: u64 = 4;
const FLUSHES_BEFORE_JUDGING: u64 = 1000;
/// What a row takes while its triggers wait, here and in its leaf, with room for growth.
const WAITING_ROW_SIZE: usize = 48;

pub struct Batcher<'q> {
    insert: Insert<'q>,
    rules: Rules,
    varlenas: VarlenaColumns,
    flat_copies: Option<SlotPool>,
    resources: Rc<Resources>,
    /// By each table's label. `None` for a table whose rows go to the server.
    leaves: Vec<Option<Leaf<'q>>>,
    /// For each row whose AFTER ROW triggers are not queued yet, its leaf, in input order.
    trigger_order: VecDeque<u32>,
    /// Sums over the leaves.
    memory: usize,
    pages: u64,
    rows: u64,
    forced_flushes: u64,
    deferrable: Option<Deferrable<'q>>,
    deferred: Option<Deferred<'q>>,
}

impl<'q> Batcher<'q> {
    pub fn new(insert: Insert<'q>, rules: Rules, deferrable: Option<Deferrable<'q>>) -> Self {
        Self {
            insert,
            rules,
            varlenas: VarlenaColumns::of(insert.root().table()),
            flat_copies: None,
            resources: Resources::new(1),
            leaves: Vec::new(),
            trigger_order: VecDeque::new(),
            memory: 0,
            pages: 0,
            rows: 0,
            forced_flushes: 0,
            deferrable,
            deferred: None,
        }
    }

    /// Returns false to pass the row to the server, with nothing left buffered.
    #[inline]
    pub fn take(&mut self, row: &mut Slot<'_>, tracker: &mut Tracker) -> bool {
        if self.forced_flushes > FLUSHES_BEFORE_JUDGING + self.rows / MIN_ROWS_PER_FLUSH {
            self.flush_larger_than(0);
            tracker.note(Cause::SmallBatches);
            tracker.advance(1, self.pages, 0);
            return false;
        }
        let is_taken = if row.has_expanded_value(&self.varlenas) {
            self.insert_flat_copy(row, tracker)
        } else {
            self.route_and_insert(row, tracker)
        };
        let memory = self.memory + self.trigger_order.len() * WAITING_ROW_SIZE;
        tracker.advance(1, self.pages, memory);
        // A statement that fails then leaves a dead row, as in stock, whose own tests rely on that.
        if tracker.report.rows == 1 {
            self.flush_larger_than(0);
        } else if memory > self.resources.memory_limit {
            self.free_memory();
        }
        if self.deferrable.is_some() && tracker.report.rows >= ROWS_BEFORE_DEFERRING {
            self.defer_indexes();
        }
        self.insert.reset_row_memory();
        is_taken
    }

    #[inline]
    fn route_and_insert(&mut self, row: &mut Slot<'_>, tracker: &mut Tracker) -> bool {
        let table = self.insert.route(row);
        let label = table.label().unwrap_or_else(|| self.add_leaf(table, tracker));
        let Some(leaf) = &self.leaves[label] else {
            // Its triggers may read any table, and come after those of earlier rows.

            self.flush_larger_than(0);
            return false;
        };
        if leaf.has_ordered_triggers() {
            self.trigger_order.push_back(label as u32);
        }
        self.with_leaf(label, |leaf| leaf.insert(row));
        self.rows += 1;
        true
    }

    /// A constraint could edit or free an expanded value. The server too shows it only a copy.
    #[cold]
    fn insert_flat_copy(&mut self, row: &Slot<'_>, tracker: &mut Tracker) -> bool {
        let mut pool =
            self.flat_copies.take().unwrap_or_else(|| SlotPool::new(self.insert.root().table()));
        pool.clear();
        let is_taken = self.route_and_insert(&mut pool.push(row), tracker);
        self.flat_copies = Some(pool);
        is_taken
    }

    #[cold]
    fn add_leaf(&mut self, result: ResultTable<'q>, tracker: &mut Tracker) -> usize {
        let table = result.table();
        let writer = if let Some(reason) = self.rules.obstacle_in(self.insert, result) {
            tracker.note(reason);
            None
        } else if settings::covers(table.format()) {
            tracker.use_writer(settings::WRITER.get());
            Some(settings::WRITER.get())
        } else {
            tracker.note(Cause::UncoveredPartition);
            Some(WriterKind::Single)
        };
        let load = writer.map(|writer| {
            Load::of_kind(writer, table, self.insert.options(), self.resources.clone())
        });
        result.set_label(self.leaves.len());
        self.leaves.push(load.map(|load| Leaf::new(self.insert, result, load)));
        self.leaves.len() - 1
    }

    /// Runs a step that may store rows, keeps the sums, and queues the triggers that are now due.
    #[inline]
    fn with_leaf(&mut self, label: usize, step: impl FnOnce(&mut Leaf<'q>)) {
        let Some(leaf) = &mut self.leaves[label] else { return };
        let (memory, pages) = (leaf.load.memory(), leaf.load.totals().pages);
        step(leaf);
        self.memory = self.memory + leaf.load.memory() - memory;
        self.pages += leaf.load.totals().pages - pages;
        while let Some(&next) = self.trigger_order.front()
            && self.leaves[next as usize].as_mut().is_some_and(Leaf::queue_next_triggers)
        {
            self.trigger_order.pop_front();
        }
    }

    #[cold]
    fn free_memory(&mut self) {
        // One small buffer can keep every later row's triggers waiting.
        let half_the_average = self.memory / self.leaves.len() / 2;
        self.flush_larger_than(if self.trigger_order.is_empty() { half_the_average } else { 0 });
    }

    fn flush_larger_than(&mut self, size: usize) {
        for label in 0..self.leaves.len() {
            if self.memory == 0 {
                break;
            }
            if self.leaves[label].as_ref().is_some_and(|leaf| leaf.load.memory() > size) {
                self.with_leaf(label, Leaf::flush);
                self.forced_flushes += 1;
            }
        }
    }

    #[cold]
    fn defer_indexes(&mut self) {
        self.flush_larger_than(0);
        self.deferred = self.deferrable.take().and_then(Deferrable::defer);
        self.leaves.iter_mut().flatten().for_each(Leaf::indexes_changed);
    }

    pub fn finish(&mut self, tracker: &mut Tracker) {
        self.flush_larger_than(0);
        assert!(self.trigger_order.is_empty(), "a stored row's triggers were not queued");
        if let Some(deferred) = self.deferred.take() {
            tracker.advance(0, self.pages, 0);
            tracker.progress.set_phase(Phase::BuildingIndexes);
            tracker.report.deferred_indexes = deferred.build();
        }
    }

    /// What the leaves stored. Fails if the statement ended with rows still buffered.
    pub fn totals(&self) -> Totals {
        assert!(
            self.memory == 0 && self.deferred.is_none(),
            "the INSERT ended before its input did"
        );
        let mut totals = Totals::default();
        self.leaves.iter().flatten().for_each(|leaf| totals += leaf.load.totals());
        totals
    }
}
