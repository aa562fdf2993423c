//! What one statement has taken and not finished: rows, index entries and triggers.

use std::collections::VecDeque;

use super::copy_order::CopyOrder;
use super::leaf::Leaf;
use super::pending::{self, PendingRows};
use super::runs::Run;
use super::schedule::Schedule;
use crate::decide::order::Order;
use crate::decide::pace;
use crate::index::{Deferred, Due};
use crate::memory;
use crate::modify::Totals;
use crate::page::Rows;
use crate::pg::executor::caller::Caller;
use crate::pg::executor::result_rel_info::LateReturning;
use crate::pg::{Relation, Slot, Tid};
use crate::stats::{PhaseCell, Tracker};

/// What a row takes while its triggers wait, here and in its leaf, with room for growth.
const WAITING_ROW_SIZE: usize = 48;

/// Whether a row has changed the memory or the pages, which few rows do.
pub type HasNewSums = bool;

#[derive(Default)]
pub struct Buffers<'q> {
    /// Known once batching starts, if rows have steps that could tell who runs them.
    pub caller: Option<Caller<'q>>,
    leaves: Vec<Leaf<'q>>,
    has_triggers: bool,
    /// For each row whose AFTER ROW triggers are not queued yet, its leaf, in input order.
    trigger_order: VecDeque<u32>,
    /// Where stock's order is not the input's, rows pass through this on their way there.
    pub copy_order: Option<CopyOrder>,
    /// Rows of its current batch must be stored in that order, and none before the batch ends.
    is_holding: bool,
    run: Run,
    /// A row that [holds up changes](Leaf::holds_up_changes) has come since the last flush.
    holds_up_changes: bool,
    /// A MERGE has changed a row right after inserting one, since the last [`Self::review_claims`].
    is_overtaken: bool,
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
}

impl PendingRows for Buffers<'_> {
    #[inline]
    fn is_empty(&self) -> bool {
        self.memory == 0 && self.schedule.is_empty() && self.deferred.is_none()
    }

    /// Triggers wait: the server would queue them for whichever statement the reader is in.
    fn store(&mut self) {
        self.as_caller(Self::store_without_triggers);
    }

    /// Triggers need not wait. Only a write starts a statement for them, and this comes first.
    fn before_other_write(&mut self) -> bool {
        let has_rows = self.run.has_buffered_rows();
        if has_rows {
            self.as_caller(Self::end_run)
        } else {
            self.end_run()
        }
        has_rows
    }
}

impl<'q> Buffers<'q> {
    fn as_caller(&mut self, work: impl FnOnce(&mut Self)) {
        match self.caller.take() {
            Some(caller) => {
                caller.resume(|| work(self));
                self.caller = Some(caller);
            }
            None => work(self),
        }
    }

    /// Returns the leaf's number.
    pub fn add(&mut self, leaf: Leaf<'q>) -> usize {
        self.has_triggers |= leaf.has_triggers();
        self.schedule.add_table(leaf.merge_checks_rows());
        memory::push(&mut self.leaves, leaf);
        self.leaves.len() - 1
    }

    pub fn leaf_count(&self) -> usize {
        self.leaves.len()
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
    pub fn insert(&mut self, number: usize, table: Relation<'_>, row: &mut Slot<'_>) -> HasNewSums {
        if !self.run.is_buffering(number) {
            if self.leaves[number].order != Order::Any {
                return self.insert_in_order(number, table, row);
            }
            // This row's keys must not be claimed before those of the run.
            self.end_run();
        }
        self.add_row(
            number,
            #[inline(always)]
            |leaf| leaf.insert(table, row),
        )
    }

    #[inline(never)]
    fn insert_in_order(
        &mut self,
        number: usize,
        table: Relation<'_>,
        row: &mut Slot<'_>,
    ) -> HasNewSums {
        if self.copy_order.is_some() {
            self.is_holding = true;
            return self.add_row(number, |leaf| leaf.hold(table, row));
        }
        if self.run.is_of_other_than(number) {
            self.follow_roles();
            self.end_run();
        }
        let may_wait = self.leaves[number].order == Order::Runs && !pending::may_emit_messages();
        if self.run.add_row(number, may_wait) {
            self.add_row(number, |leaf| leaf.insert(table, row))
        } else {
            self.add_row(number, |leaf| leaf.insert_singly(table, row))
        }
    }

    /// Stores the rows that must come before the next write to any other table.
    #[inline]
    pub fn end_run(&mut self) {
        if let Some(number) = self.run.end() {
            self.with_leaf(number, Leaf::flush);
        }
    }

    /// For a row whose index entries could not be made from the stored row.
    #[cold]
    pub fn insert_as_stock(&mut self, number: usize, table: Relation<'_>, row: &mut Slot<'_>) {
        self.flush();
        self.resume_indexes();
        self.add_row(number, |leaf| leaf.insert_as_stock(table, row));
    }

    /// Takes so many rows for a statement's only table. Returns false if they must come one by one.
    pub fn insert_encoded(&mut self, table: Relation<'_>, rows: Rows<'_>, count: u64) -> bool {
        let leaf = &mut self.leaves[0];
        let is_taken = !leaf.has_work_after_storing()
            && (leaf.order == Order::Any || self.run.is_buffering(0))
            && leaf.load.insert_encoded(table, rows, count);
        self.count(0);
        is_taken
    }

    #[inline(always)]
    fn add_row(&mut self, number: usize, take: impl FnOnce(&mut Leaf<'q>)) -> HasNewSums {
        if self.has_triggers || self.copy_order.is_some() {
            self.follow_roles();
            let is_ordered = self.leaves[number].has_ordered_triggers();
            match &mut self.copy_order {
                Some(order) => order.add_row(number, is_ordered),
                None if is_ordered => memory::push_back(&mut self.trigger_order, number as u32),
                None => {}
            }
        }
        let leaf = &mut self.leaves[number];
        take(leaf);
        self.holds_up_changes |= leaf.holds_up_changes;
        if leaf.spooled_row_size > 0 {
            self.schedule.add_row(leaf.spooled_row_size);
            if !self.is_holding
                && let Some(due) = self.schedule.due()
            {
                self.count(number);
                self.merge(due);
                return true;
            }
        }
        let has_new_sums = leaf.counted != (leaf.load.memory(), leaf.load.totals().pages)
            || !self.trigger_order.is_empty();
        if has_new_sums {
            self.count(number);
            self.queue_due_triggers();
        }
        has_new_sums && !self.is_holding
    }

    /// Call after each row of a COPY into partitions.
    #[inline]
    pub fn count_line(&mut self, length: usize) -> HasNewSums {
        let is_full = self.copy_order.as_mut().is_some_and(|order| order.add_line(length));
        if is_full {
            self.end_copy_batch(true);
            self.schedule.due().inspect(|&due| self.merge(due));
        }
        is_full
    }

    /// Unless the batch is full, the current row is not in it.
    fn end_copy_batch(&mut self, is_full: bool) {
        let Some(order) = &mut self.copy_order else { return };
        let is_holding = std::mem::take(&mut self.is_holding);
        for (number, with_triggers) in order.end_batch(is_full) {
            (0..with_triggers).for_each(|_| memory::push_back(&mut self.trigger_order, number));
            let leaf = &self.leaves[number as usize];
            if is_holding && leaf.order != Order::Any && leaf.load.memory() > 0 {
                self.with_leaf(number as usize, Leaf::flush);
            }
        }
        self.queue_due_triggers();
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

    /// Stores the rows that wait for index entries, and takes the steps that are left.
    #[cold]
    fn merge(&mut self, due: Due) {
        if !self.schedule.is_empty() {
            let (memory, phase) = (self.schedule.take(due), self.phase);
            for number in 0..self.leaves.len() {
                let order = self.leaves[number].order;
                self.with_leaf(number, |leaf| leaf.merge(due, memory, phase));
                if self.leaves[number].order != order {
                    self.end_run();
                }
            }
        }
    }

    fn store_without_triggers(&mut self) {
        let memory = self.schedule.take(Due::All);
        for number in 0..self.leaves.len() {
            let leaf = &mut self.leaves[number];
            let was_ordered = leaf.has_ordered_triggers();
            leaf.hold_triggers();
            leaf.flush();
            leaf.merge(Due::All, memory, self.phase);
            for _ in 0..if was_ordered { 0 } else { leaf.waiting_triggers() } {
                memory::push_back(&mut self.trigger_order, number as u32);
            }
            self.count(number);
        }
        self.resume_indexes();
    }

    /// Call before a MERGE updates or deletes a row. Keys that come earlier in its input must be
    /// claimed by then, and triggers queued. Returns whether that took a whole flush.
    #[inline]
    pub fn before_change(&mut self) -> bool {
        self.is_overtaken |= self.run.is_short();
        self.follow_roles();
        self.end_run();
        let needs_flush = self.holds_up_changes;
        if needs_flush {
            // After a long run, the next one is expected to be long too.
            self.is_overtaken |= self.schedule.is_small();
            self.flush();
            self.forced_flushes += 1;
            if self.is_overtaken {
                self.switch_claims();
            }
        }
        needs_flush
    }

    /// Call now and then between rows, since other writers come and go.
    pub fn review_claims(&mut self) {
        if !self.is_holding {
            self.switch_claims();
            self.is_overtaken = false;
        }
    }

    fn switch_claims(&mut self) {
        for number in 0..self.leaves.len() {
            if let Some(claims) = self.leaves[number].review_claims(self.is_overtaken) {
                self.flush();
                self.end_run();
                self.leaves[number].switch_claims(claims);
                self.schedule.add_table(self.leaves[number].merge_checks_rows());
            }
        }
    }

    fn indexes_changed(&mut self) {
        for leaf in &mut self.leaves {
            leaf.follow_decision();
            self.schedule.add_table(leaf.merge_checks_rows());
        }
    }

    /// The rows that short runs have had stored singly, unless an index or a foreign key may gain.
    pub fn rows_without_gain(&self) -> u64 {
        let may_gain = self.has_triggers || self.leaves.iter().any(|leaf| leaf.spool().is_some());
        if may_gain { 0 } else { self.run.single_rows }
    }

    /// Adds to the account what was batched, and what was not.
    pub fn report(&self, tracker: &mut Tracker) {
        let indexes = self.leaves.iter().flat_map(Leaf::spool).flat_map(|spool| spool.indexes());
        indexes.filter(|it| it.1).for_each(|(index, _)| tracker.count_batched_index(index.oid()));
        let spools = self.leaves.iter().flat_map(Leaf::spool);
        tracker.stats.peak_memory +=
            self.schedule.peak_size + spools.map(|it| it.peak_size).max().unwrap_or(0);
        tracker.note_of_index(self.leaves.iter().find_map(Leaf::index_reason));
        tracker.note(pace::runs(self.run.single_rows, tracker.stats.totals.rows).err());
    }

    /// The earliest row in [`Self::return_order`], once it is stored.
    pub fn next_unreturned(&mut self) -> Option<(LateReturning<'q>, Tid)> {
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
        if self.is_holding {
            return;
        }
        if self.trigger_order.is_empty() && self.return_order.is_empty() {
            return self.flush_larger_than(self.memory / self.leaves.len() / 2);
        }
        // One small buffer can keep every later row's triggers waiting, or its RETURNING.
        self.flush_larger_than(0);
        if !self.trigger_order.is_empty() {
            self.merge(Due::All);
        }
    }

    /// Stores every row, and queues its triggers.
    pub fn flush(&mut self) {
        self.follow_roles();
        self.flush_all();
    }

    /// Stores every row where stock would have stored them too: before a row that it inserts by
    /// itself.
    pub fn flush_for_server(&mut self) {
        self.end_copy_batch(false);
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
        self.merge(Due::All);
        self.queue_due_triggers();
        self.holds_up_changes = false;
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

    /// For a statement with one table.
    #[cold]
    pub fn defer_indexes(&mut self) {
        self.flush();
        self.deferred = self.leaves.first().and_then(Leaf::defer_indexes);
        self.indexes_changed();
    }

    /// Adds the entries that were left for a build. Every row in the table must have been taken, and
    /// none may be waiting for any step.
    pub fn resume_indexes(&mut self) {
        if let Some(deferred) = self.deferred.take() {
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
