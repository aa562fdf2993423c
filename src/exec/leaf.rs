//! Storing rows in one table or partition, and the steps that follow, in the server's order.
//!
//! With a batched index or foreign key those steps wait for a merge. Otherwise they follow each row
//! as it is stored.

use std::collections::VecDeque;
use std::rc::Rc;

use super::foreign_keys::ForeignKeys;
use crate::fallback::{self, Reason};
use crate::index::Spool;
use crate::modify::{ChosenLoad, FlushCallback, WrittenRow};
use crate::pg::access::xact;
use crate::pg::commands::copy_lines::{ErrorContext, Lines};
use crate::pg::executor::result_rel_info::{Recheck, ResultRelInfo};
use crate::pg::{OpenRelation, Relation, Slot, Tid};
use crate::stats::{Phase, PhaseCell};

pub struct Leaf<'q> {
    pub load: ChosenLoad,
    /// `None` for a table whose rows need nothing once they are stored.
    after: Option<Box<AfterStoring<'q>>>,
    has_work_after_storing: bool,
    /// What each row takes until a merge. 0 if it needs none.
    pub spooled_row_size: usize,
    /// The load's memory and pages, as its statement last counted them.
    pub counted: (usize, u64),
    /// Whether workers have been offered its table.
    pub is_offered: bool,
}

struct AfterStoring<'q> {
    last_steps: LastSteps<'q>,
    /// Of the rows that have not come to those steps.
    lines: Lines<'q>,
    spool: Option<Spool<'q>>,
    foreign_keys: Option<ForeignKeys>,
    may_batch: bool,
    /// The most that have been batched at once.
    batched_foreign_keys: usize,
    /// Where the rows lie that are stored, and that RETURNING has yet to read.
    unreturned: Option<VecDeque<Tid>>,
}

/// The steps of `ExecInsert` after a row's index entries. Foreign keys are among the triggers.
struct LastSteps<'q> {
    table: ResultRelInfo<'q>,
    /// Stored rows whose triggers wait for earlier rows of other partitions.
    waiting: Option<VecDeque<(Tid, Recheck)>>,
    /// Theirs, if a WHEN clause could fail.
    lines: Lines<'q>,
}

impl LastSteps<'_> {
    #[inline]
    fn run(&mut self, row: &mut Slot<'_>, recheck: Recheck, needs_triggers: bool) {
        match &mut self.waiting {
            _ if !needs_triggers => {}
            Some(waiting) => {
                waiting.push_back((row.tid(), recheck));
                self.lines.push();
            }
            None => self.table.queue_after_row_triggers(row, recheck),
        }
        self.table.check_view_options(row);
    }
}

impl FlushCallback for AfterStoring<'_> {
    fn row_written(&mut self, written: &mut WrittenRow<'_>) {
        if let Some(unreturned) = &mut self.unreturned {
            unreturned.push_back(written.tid());
        }
        if let Some(spool) = &mut self.spool {
            return spool.row_stored(written.tid());
        }
        let (row, table) = (&mut written.slot(), self.last_steps.table);
        self.lines.blame(0);
        let recheck = table.insert_index_entries(row);
        self.last_steps.run(row, recheck, true);
        self.lines.forget_first();
        table.node.reset_row_memory();
    }
}

impl<'q> Leaf<'q> {
    /// For rows that need nothing but storing.
    pub fn bare(load: ChosenLoad) -> Self {
        Self {
            load,
            after: None,
            has_work_after_storing: false,
            spooled_row_size: 0,
            counted: (0, 0),
            is_offered: false,
        }
    }

    /// Without `may_batch`, no index is. Also returns why one is not, if it could have been.
    pub fn new(
        load: ChosenLoad,
        table: ResultRelInfo<'q>,
        foreign_keys: Option<ForeignKeys>,
        may_batch: bool,
        errors: Option<Rc<ErrorContext<'q>>>,
    ) -> (Self, Option<Reason>) {
        let is_ordered =
            table.node.routes_rows() && table.has_after_row_trigger() && foreign_keys.is_none();
        let after = AfterStoring {
            last_steps: LastSteps {
                table,
                waiting: is_ordered.then(VecDeque::new),
                lines: Lines::new(errors.clone().filter(|_| !table.when_clauses().is_empty())),
            },
            lines: Lines::new(errors),
            spool: None,
            batched_foreign_keys: foreign_keys.as_ref().map_or(0, ForeignKeys::len),
            foreign_keys,
            may_batch,
            unreturned: None,
        };
        let mut leaf = Self { after: Some(Box::new(after)), ..Self::bare(load) };
        let reason = leaf.indexes_changed();
        (leaf, reason)
    }

    /// Decides which indexes are batched. No row may be waiting for its entries.
    pub fn indexes_changed(&mut self) -> Option<Reason> {
        let after = self.after.as_mut()?;
        let table = after.last_steps.table;
        let (indexes, reason) =
            if after.may_batch { fallback::for_indexes(table) } else { Default::default() };
        let has_batches =
            after.foreign_keys.is_some() || indexes.iter().any(|(_, tree)| tree.is_some());
        after.spool = has_batches.then(|| Spool::new(table, indexes));
        self.spooled_row_size =
            after.spool.as_ref().map_or(0, |spool| spool.row_size() + after.lines.row_size());
        self.has_work_after_storing = table.has_work_after_storing() || after.unreturned.is_some();
        reason
    }

    /// For [`Self::next_unreturned`]. Call before the first row.
    pub fn remember_places(&mut self) {
        self.after.iter_mut().for_each(|after| after.unreturned = Some(VecDeque::new()));
        self.has_work_after_storing = true;
    }

    /// The earliest row that is stored, and has not been asked for.
    pub fn next_unreturned(&mut self) -> Option<(ResultRelInfo<'q>, Tid)> {
        let after = self.after.as_mut()?;
        Some((after.last_steps.table, after.unreturned.as_mut()?.pop_front()?))
    }

    /// Returns false for a row that the leader of a parallel load must store.
    #[inline(always)]
    pub fn insert(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        let mut callback = None;
        if self.has_work_after_storing
            && let Some(after) = &mut self.after
        {
            after.lines.push();
            after.spool.iter_mut().for_each(|spool| spool.push(row));
            callback = Some(&mut **after as _);
        }
        self.load.insert(table, row, callback)
    }

    #[inline]
    pub fn has_work_after_storing(&self) -> bool {
        self.has_work_after_storing
    }

    /// Takes the steps after storing, for a row that a worker has stored. None may be buffered.
    #[inline]
    pub fn adopt(&mut self, row: &mut Slot<'_>) {
        if let Some(after) = &mut self.after {
            if let Some(spool) = &mut after.spool {
                spool.has_any_order = true;
                spool.push(row);
            }
            after.row_written(&mut WrittenRow::inserted(row.reborrow()));
        }
    }

    fn with_table(
        &mut self,
        step: impl for<'a> FnOnce(&'a mut ChosenLoad, Relation<'a>, Option<&'a mut dyn FlushCallback>),
    ) {
        if let Some(after) = &mut self.after {
            let table = after.last_steps.table.table();
            return step(
                &mut self.load,
                table,
                self.has_work_after_storing.then_some(&mut **after),
            );
        }
        // The apply worker closes the table and drops its snapshot after each message.
        let table = OpenRelation::for_writing(self.load.table());
        xact::with_snapshot(|| step(&mut self.load, table.get(), None));
        table.close();
    }

    /// Stores its rows. Their further steps may wait for [`Self::merge`].
    pub fn flush(&mut self) {
        self.with_table(ChosenLoad::flush);
    }

    /// Takes the steps that have waited, within `memory` bytes.
    pub fn merge(&mut self, memory: usize, phase: PhaseCell) {
        if self.spooled_row_size > 0 && self.load.memory() > 0 {
            self.flush();
        }
        let Some(AfterStoring { last_steps, lines, spool: Some(spool), foreign_keys, .. }) =
            self.after.as_deref_mut()
        else {
            return;
        };
        if spool.is_empty() {
            return;
        }
        phase.set(Phase::MergingIndexes);
        let merged = spool.merge(memory, lines);
        if let Some(keys) = foreign_keys {
            phase.set(Phase::CheckingForeignKeys);
            let mut checker = keys.begin(memory);
            merged.finish(Some(&mut |row, recheck| {
                let passes = checker.passes(row);
                last_steps.run(row, recheck, !passes);
            }));
            checker.end();
        } else if last_steps.table.has_work_after_indexes() {
            merged.finish(Some(&mut |row, recheck| last_steps.run(row, recheck, true)));
        } else {
            merged.finish(None);
        }
        lines.forget();
        phase.set(Phase::Loading);
    }

    /// Call once, after a merge.
    pub fn end(&mut self) {
        if self.load.needs_end() {
            self.with_table(ChosenLoad::end);
        }
    }

    /// From now on, triggers wait for [`Self::queue_next_triggers`].
    pub fn hold_triggers(&mut self) {
        if self.has_triggers()
            && let Some(after) = &mut self.after
        {
            after.last_steps.waiting.get_or_insert_default();
        }
    }

    /// From now on every row has its triggers queued. No row may be waiting for a merge.
    pub fn stop_batching_foreign_keys(&mut self) -> bool {
        self.after.as_mut().and_then(|after| after.foreign_keys.take()).is_some()
    }

    pub fn waiting_triggers(&self) -> usize {
        self.after
            .as_ref()
            .and_then(|after| after.last_steps.waiting.as_ref())
            .map_or(0, VecDeque::len)
    }

    pub fn has_triggers(&self) -> bool {
        self.after
            .as_ref()
            .map(|after| after.last_steps.table)
            .is_some_and(|table| table.has_after_row_trigger() || table.node.has_transition_table())
    }

    /// Whether its triggers are queued only through [`Self::queue_next_triggers`].
    #[inline]
    pub fn has_ordered_triggers(&self) -> bool {
        self.after.as_ref().is_some_and(|after| after.last_steps.waiting.is_some())
    }

    /// Whether a merge could find a row at fault, which stock would have reported at once.
    pub fn merge_checks_rows(&self) -> bool {
        self.after.as_ref().is_some_and(|after| {
            (after.spool.as_ref()).is_some_and(|spool| {
                spool.checks_rows() || after.last_steps.table.has_view_options()
            })
        })
    }

    pub fn spool(&self) -> Option<&Spool<'q>> {
        self.after.as_ref()?.spool.as_ref()
    }

    pub fn batched_foreign_keys(&self) -> usize {
        self.after.as_ref().map_or(0, |after| after.batched_foreign_keys)
    }

    /// Queues the triggers of the earliest waiting row. Returns false if none is stored yet.
    pub fn queue_next_triggers(&mut self) -> bool {
        let Some(LastSteps { table, waiting: Some(waiting), lines }) =
            self.after.as_mut().map(|after| &mut after.last_steps)
        else {
            return false;
        };
        let Some((tid, recheck)) = waiting.pop_front() else { return false };
        lines.blame(0);
        table.with_stored_row(tid, |row| table.queue_after_row_triggers(row, recheck));
        lines.forget_first();
        table.node.reset_row_memory();
        true
    }
}
