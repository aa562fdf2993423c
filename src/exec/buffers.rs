//! What one statement has taken and not finished: rows, index entries and triggers.

use std::collections::VecDeque;

use super::copy_order::CopyOrder;
use super::leaf::Leaf;
use super::pending::PendingRows;
use super::schedule::Schedule;
use crate::btree::HeapTid;
use crate::index::{Deferrable, Deferred, Spool};
use crate::modify::Totals;
use crate::pg::executor::caller::Caller;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::{Relation, Slot, Tid};
use crate::stats::{PhaseCell, Tracker};

/// What a row takes while its triggers wait, here and in its leaf, with room for growth.
const WAITING_ROW_SIZE: usize = 48;

/// What became of a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    No,
    Yes,
    /// Memory or pages have changed, which few rows do.
    WithNewSums,
}

#[derive(Default)]
pub struct Buffers<'q> {
    /// Known once batching starts, if rows have steps that could tell who runs them.
    pub caller: Option<Caller<'q>>,
    leaves: Vec<Leaf<'q>>,
    has_triggers: bool,
    orders_triggers: bool,
    /// For each row whose AFTER ROW triggers are not queued yet, its leaf, in input order.
    trigger_order: VecDeque<u32>,
    /// Where stock's order is not the input's, rows pass through this on their way there.
    pub copy_order: Option<CopyOrder>,
    /// For each row that RETURNING is to read once it is stored, its leaf.
    pub return_order: VecDeque<u32>,
    /// Sums over the leaves.
    memory: usize,
    pub pages: u64,
    /// Flushes for a lack of memory, or before a row for the server.
    pub forced_flushes: u64,
    pub schedule: Schedule,
    pub phase: PhaseCell,
    deferred: Option<Deferred<'q>>,
    /// Workers may have stored rows that we have yet to hear of.
    has_guests: bool,
}

impl PendingRows for Buffers<'_> {
    #[inline]
    fn is_empty(&self) -> bool {
        self.memory == 0 && self.schedule.is_empty() && self.deferred.is_none()
    }

    /// Triggers wait: the server would queue them for whichever statement the reader is in.
    fn store(&mut self) {
        match self.caller.take() {
            Some(caller) => {
                caller.resume(|| self.store_without_triggers());
                self.caller = Some(caller);
            }
            None => self.store_without_triggers(),
        }
    }
}

impl<'q> Buffers<'q> {
    /// Returns the leaf's number.
    pub fn add(&mut self, leaf: Leaf<'q>) -> usize {
        self.has_triggers |= leaf.has_triggers();
        if leaf.spooled_row_size > 0 {
            self.schedule.add_table(leaf.merge_checks_rows());
        }
        self.leaves.push(leaf);
        self.leaves.len() - 1
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.memory + (self.trigger_order.len() + self.return_order.len()) * WAITING_ROW_SIZE
    }

    /// After a reader, triggers may wait though every row is stored.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        !self.is_empty() || !self.trigger_order.is_empty()
    }

    /// Takes a row that has passed its checks.
    #[inline(always)]
    pub fn insert(&mut self, number: usize, table: Relation<'_>, row: &mut Slot<'_>) -> Taken {
        self.add_row(
            number,
            #[inline(always)]
            |leaf| leaf.insert(table, row),
        )
    }

    /// Takes rows that a worker has checked and stored.
    pub fn adopt(
        &mut self,
        number: usize,
        table: Relation<'_>,
        tids: impl Iterator<Item = HeapTid>,
    ) {
        if !self.leaves[number].has_work_after_storing() {
            return;
        }
        // A leaf learns where its rows lie in the order in which it gets them.
        if self.leaves[number].load.memory() > 0 {
            self.with_leaf(number, Leaf::flush);
        }
        table.read_own_rows(tids.map(|tid| (tid, ())), |row, ()| {
            self.add_row(number, |leaf| {
                leaf.adopt(row);
                true
            });
            true
        });
    }

    /// True once for each leaf, when it has appended a page.
    pub fn offer(&mut self, number: usize) -> bool {
        let leaf = &mut self.leaves[number];
        let is_new = leaf.load.totals().pages > 0 && !std::mem::replace(&mut leaf.is_offered, true);
        self.has_guests |= is_new;
        is_new
    }

    #[inline(always)]
    fn add_row(&mut self, number: usize, take: impl FnOnce(&mut Leaf<'q>) -> bool) -> Taken {
        if self.has_triggers || self.copy_order.is_some() {
            self.follow_roles();
            let is_ordered = self.leaves[number].has_ordered_triggers();
            match &mut self.copy_order {
                Some(order) => order.add_row(number, is_ordered),
                None => self.trigger_order.extend(is_ordered.then_some(number as u32)),
            }
        }
        let leaf = &mut self.leaves[number];
        if !take(leaf) {
            return Taken::No;
        }
        if leaf.spooled_row_size > 0 {
            self.schedule.add_row(leaf.spooled_row_size);
            if self.schedule.is_due() {
                self.merge();
                return Taken::WithNewSums;
            }
        }
        if leaf.counted != (leaf.load.memory(), leaf.load.totals().pages)
            || !self.trigger_order.is_empty()
        {
            self.count(number);
            self.queue_due_triggers();
            Taken::WithNewSums
        } else {
            Taken::Yes
        }
    }

    #[inline]
    pub fn count_line(&mut self, length: usize) {
        if let Some(order) = &mut self.copy_order
            && order.add_line(length)
        {
            order.end_batch(&mut self.trigger_order, true);
        }
    }

    pub fn insert_unbatched(&mut self, number: usize, table: Relation<'_>, row: &mut Slot<'_>) {
        self.leaves[number].load.insert_unbatched(table, row);
    }

    /// Brings the sums up to date with a leaf.
    fn count(&mut self, number: usize) {
        let leaf = &mut self.leaves[number];
        let (memory, pages) = (leaf.load.memory(), leaf.load.totals().pages);
        self.memory = self.memory + memory - leaf.counted.0;
        self.pages += pages - leaf.counted.1;
        leaf.counted = (memory, pages);
    }

    fn with_leaf(&mut self, number: usize, step: impl FnOnce(&mut Leaf<'q>)) {
        step(&mut self.leaves[number]);
        self.count(number);
        self.queue_due_triggers();
    }

    /// Stores the rows that wait for index entries or foreign keys, and takes those steps.
    #[cold]
    fn merge(&mut self) {
        if !self.schedule.is_empty() {
            let (memory, phase) = (self.schedule.take(), self.phase);
            (0..self.leaves.len())
                .for_each(|number| self.with_leaf(number, |leaf| leaf.merge(memory, phase)));
        }
    }

    fn store_without_triggers(&mut self) {
        let memory = self.schedule.take();
        for number in 0..self.leaves.len() {
            let leaf = &mut self.leaves[number];
            let was_ordered = leaf.has_ordered_triggers();
            leaf.hold_triggers();
            leaf.flush();
            leaf.merge(memory, self.phase);
            leaf.stop_batching_foreign_keys();
            if !was_ordered {
                self.trigger_order
                    .extend(std::iter::repeat_n(number as u32, leaf.waiting_triggers()));
            }
            self.count(number);
        }
        self.resume_indexes();
    }

    /// Whether triggers are being queued in the order of their rows, over all partitions.
    pub fn orders_triggers(&self) -> bool {
        self.orders_triggers
    }

    /// Call before adding a leaf whose triggers are. Returns whether any had batched keys.
    pub fn start_ordering_triggers(&mut self) -> bool {
        if std::mem::replace(&mut self.orders_triggers, true) {
            return false;
        }
        self.flush();
        let stop = |leaf: &mut Leaf<'_>| {
            leaf.hold_triggers();
            leaf.stop_batching_foreign_keys()
        };
        self.leaves.iter_mut().map(stop).filter(|&had_keys| had_keys).count() > 0
    }

    fn indexes_changed(&mut self) {
        for leaf in &mut self.leaves {
            leaf.indexes_changed();
            self.schedule.add_table(leaf.merge_checks_rows());
        }
    }

    /// Adds its indexes and foreign keys to the account.
    pub fn count_batched(&self, tracker: &mut Tracker) {
        let indexes = self.leaves.iter().flat_map(Leaf::spool).flat_map(Spool::batched);
        indexes.for_each(|index| tracker.count_batched_index(index.oid()));
        tracker.stats.batched_foreign_keys =
            self.leaves.iter().map(Leaf::batched_foreign_keys).sum();
    }

    /// The earliest row in [`Self::return_order`], once it is stored.
    pub fn next_unreturned(&mut self) -> Option<(ResultRelInfo<'q>, Tid)> {
        let stored = self.leaves[*self.return_order.front()? as usize].next_unreturned()?;
        self.return_order.pop_front();
        Some(stored)
    }

    #[inline]
    fn queue_due_triggers(&mut self) {
        while let Some(&next) = self.trigger_order.front()
            && self.leaves[next as usize].queue_next_triggers()
        {
            self.trigger_order.pop_front();
        }
    }

    #[cold]
    pub fn free_memory(&mut self) {
        if self.trigger_order.is_empty() && self.return_order.is_empty() {
            self.flush_larger_than(self.memory / self.leaves.len() / 2);
        } else {
            // One small buffer can keep every later row's triggers waiting, or its RETURNING.
            self.flush_all();
        }
    }

    /// Stores every row, and queues its triggers.
    pub fn flush(&mut self) {
        self.follow_roles();
        self.flush_all();
    }

    /// The same where stock would have stored them too: before a row that it inserts by itself.
    pub fn flush_for_server(&mut self) {
        if let Some(order) = &mut self.copy_order {
            order.end_batch(&mut self.trigger_order, false);
        }
        self.flush();
    }

    /// The roles decide whether a trigger is queued, and as whom it runs. If a function has changed
    /// them, earlier rows are finished under the old ones.
    #[inline]
    fn follow_roles(&mut self) {
        if self.has_triggers
            && let Some(earlier) = self.caller.take_if(|caller| !caller.has_same_roles())
        {
            earlier.resume(|| self.flush_all());
            self.caller = Some(earlier.renew());
        }
    }

    #[cold]
    fn flush_all(&mut self) {
        self.flush_larger_than(0);
        self.merge();
        self.queue_due_triggers();
        assert!(self.trigger_order.is_empty(), "a stored row's triggers were not queued");
    }

    fn flush_larger_than(&mut self, size: usize) {
        for number in 0..self.leaves.len() {
            if self.memory == 0 {
                break;
            }
            if self.leaves[number].load.memory() > size {
                self.with_leaf(number, Leaf::flush);
                self.forced_flushes += 1;
            }
        }
    }

    #[cold]
    pub fn defer_indexes(&mut self, deferrable: Deferrable<'q>) {
        self.flush();
        let ascending: Vec<_> =
            self.leaves.iter().flat_map(Leaf::spool).flat_map(Spool::ascending_indexes).collect();
        self.deferred = deferrable.defer(&ascending);
        self.indexes_changed();
    }

    /// Adds the entries that were left for a build. No row may be buffered.
    ///
    /// With guests they are still left, or a row that we hear of later would get two. No reader is
    /// let in then.
    pub fn resume_indexes(&mut self) {
        if let Some(deferred) = self.deferred.take_if(|_| !self.has_guests) {
            deferred.resume();
            self.indexes_changed();
        }
    }

    pub fn take_deferred(&mut self) -> Option<Deferred<'q>> {
        self.deferred.take()
    }

    /// Stores every row, ends the writers, and returns what they stored.
    pub fn end(&mut self) -> Totals {
        self.flush_for_server();
        let mut totals = Totals::default();
        for number in 0..self.leaves.len() {
            self.with_leaf(number, Leaf::end);
            totals += self.leaves[number].load.totals();
        }
        totals
    }
}
