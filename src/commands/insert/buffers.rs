//! What one statement has taken and not finished: rows, index entries and triggers.

use std::collections::VecDeque;

use super::leaf::Leaf;
use crate::index::{Deferrable, Deferred};
use crate::modify::Totals;
use crate::pending::PendingRows;
use crate::pg::Slot;
use crate::pg::executor::caller::Caller;

/// What a row takes while its triggers wait, here and in its leaf, with room for growth.
const WAITING_ROW_SIZE: usize = 48;

#[derive(Default)]
pub struct Buffers<'q> {
    /// Known once batching starts.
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
        let caller = self.caller.take().expect("only a statement that batches has rows");
        caller.resume(|| {
            for (number, leaf) in self.leaves.iter_mut().enumerate() {
                let (pages, was_ordered) = (leaf.load.totals().pages, leaf.has_ordered_triggers());
                let waiting = leaf.flush_without_triggers();
                if !was_ordered {
                    self.trigger_order.extend(std::iter::repeat_n(number as u32, waiting));
                }
                self.pages += leaf.load.totals().pages - pages;
            }
            self.memory = 0;
            self.resume_indexes();
        });
        self.caller = Some(caller);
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
    #[inline]
    pub fn insert(&mut self, leaf: usize, row: &mut Slot<'_>) {
        self.follow_roles();
        if self.leaves[leaf].has_ordered_triggers() {
            self.trigger_order.push_back(leaf as u32);
        }
        self.with_leaf(leaf, |leaf| leaf.insert(row));
    }

    /// Runs a step that may store rows, and keeps the sums.
    #[inline]
    fn with_leaf(&mut self, number: usize, step: impl FnOnce(&mut Leaf<'q>)) {
        let leaf = &mut self.leaves[number];
        let (memory, pages) = (leaf.load.memory(), leaf.load.totals().pages);
        step(leaf);
        self.memory = self.memory + leaf.load.memory() - memory;
        self.pages += leaf.load.totals().pages - pages;
        self.queue_due_triggers();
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

    /// What the leaves stored. Fails if the statement ended with rows still buffered.
    pub fn totals(&self) -> Totals {
        assert!(self.is_empty(), "the INSERT ended before its input did");
        let mut totals = Totals::default();
        self.leaves.iter().for_each(|leaf| totals += leaf.load.totals());
        totals
    }
}
