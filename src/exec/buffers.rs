//! What one statement has taken and not finished: rows, index entries and triggers.

use std::collections::VecDeque;

use super::leaf::Leaf;
use super::pending::PendingRows;
use crate::index::{Deferrable, Deferred};
use crate::modify::Totals;
use crate::pg::executor::caller::Caller;
use crate::pg::{Relation, Slot};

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
    /// For each row whose AFTER ROW triggers are not queued yet, its leaf, in input order.
    trigger_order: VecDeque<u32>,
    /// Sums over the leaves.
    memory: usize,
    pub pages: u64,
    /// Flushes for a lack of memory, or before a row for the server.
    pub forced_flushes: u64,
    deferred: Option<Deferred<'q>>,
}

impl PendingRows for Buffers<'_> {
    #[inline]
    fn is_empty(&self) -> bool {
        self.memory == 0 && self.deferred.is_none()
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
        self.leaves.push(leaf);
        self.leaves.len() - 1
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.memory + self.trigger_order.len() * WAITING_ROW_SIZE
    }

    /// Takes a row that has passed its checks.
    #[inline(always)]
    pub fn insert(&mut self, number: usize, table: Relation<'_>, row: &mut Slot<'_>) -> Taken {
        if self.has_triggers {
            self.follow_roles();
            if self.leaves[number].has_ordered_triggers() {
                self.trigger_order.push_back(number as u32);
            }
        }
        let leaf = &mut self.leaves[number];
        if !leaf.insert(table, row) {
            Taken::No
        } else if self.has_triggers
            || leaf.counted != (leaf.load.memory(), leaf.load.totals().pages)
        {
            self.count(number);
            self.queue_due_triggers();
            Taken::WithNewSums
        } else {
            Taken::Yes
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

    fn store_without_triggers(&mut self) {
        for number in 0..self.leaves.len() {
            let was_ordered = self.leaves[number].has_ordered_triggers();
            let waiting = self.leaves[number].flush_without_triggers();
            if !was_ordered {
                self.trigger_order.extend(std::iter::repeat_n(number as u32, waiting));
            }
            self.count(number);
        }
        self.resume_indexes();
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
        // One small buffer can keep every later row's triggers waiting.
        let half_the_average = self.memory / self.leaves.len() / 2;
        self.flush_larger_than(if self.trigger_order.is_empty() { half_the_average } else { 0 });
    }

    /// Stores every row, and queues its triggers.
    pub fn flush(&mut self) {
        self.follow_roles();
        self.flush_all();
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
        self.deferred = deferrable.defer();
        self.leaves.iter_mut().for_each(Leaf::indexes_changed);
    }

    /// Adds the entries that were left for a build. No row may be buffered.
    pub fn resume_indexes(&mut self) {
        if let Some(deferred) = self.deferred.take() {
            deferred.resume();
            self.leaves.iter_mut().for_each(Leaf::indexes_changed);
        }
    }

    pub fn take_deferred(&mut self) -> Option<Deferred<'q>> {
        self.deferred.take()
    }

    /// Stores every row, ends the writers, and returns what they stored.
    pub fn end(&mut self) -> Totals {
        self.flush();
        let mut totals = Totals::default();
        for number in 0..self.leaves.len() {
            self.with_leaf(number, Leaf::end);
            totals += self.leaves[number].load.totals();
        }
        totals
    }
}
