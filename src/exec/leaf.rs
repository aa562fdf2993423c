//! Storing rows in one table or partition, and the steps that follow, in the server's order.

use std::collections::VecDeque;

use crate::modify::{ChosenLoad, FlushCallback, WrittenRow};
use crate::pg::access::xact;
use crate::pg::executor::result_rel_info::{Recheck, ResultRelInfo};
use crate::pg::{OpenRelation, Relation, Slot, Tid};

pub struct Leaf<'q> {
    pub load: ChosenLoad,
    /// `None` for a table whose rows need nothing once they are stored.
    after: Option<AfterStoring<'q>>,
    has_work_after_storing: bool,
    /// The load's memory and pages, as its statement last counted them.
    pub counted: (usize, u64),
}

struct AfterStoring<'q> {
    table: ResultRelInfo<'q>,
    /// Stored rows whose triggers wait for earlier rows of other partitions.
    waiting: Option<VecDeque<(Tid, Recheck)>>,
}

/// The steps of `ExecInsert` after the storing. Foreign keys are among the triggers.
impl FlushCallback for AfterStoring<'_> {
    fn row_written(&mut self, written: &mut WrittenRow<'_>) {
        let row = &mut written.slot();
        let recheck = self.table.insert_index_entries(row);
        match &mut self.waiting {
            Some(waiting) => waiting.push_back((row.tid(), recheck)),
            None => self.table.queue_after_row_triggers(row, recheck),
        }
        self.table.check_view_options(row);
        self.table.node.reset_row_memory();
    }
}

impl<'q> Leaf<'q> {
    pub fn new(load: ChosenLoad, table: Option<ResultRelInfo<'q>>) -> Self {
        let after = table.map(|table| {
            let is_ordered = table.node.routes_rows() && table.has_after_row_trigger();
            AfterStoring { table, waiting: is_ordered.then(VecDeque::new) }
        });
        let has_work_after_storing = table.is_some_and(ResultRelInfo::has_work_after_storing);
        Self { load, after, has_work_after_storing, counted: (0, 0) }
    }

    /// Returns false for a row that the leader of a parallel load must store.
    #[inline(always)]
    pub fn insert(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        let after = if self.has_work_after_storing { self.after.as_mut() } else { None };
        self.load.insert(table, row, after.map(|after| after as _))
    }

    fn with_table(
        &mut self,
        step: impl for<'a> FnOnce(&'a mut ChosenLoad, Relation<'a>, Option<&'a mut dyn FlushCallback>),
    ) {
        if let Some(after) = &mut self.after {
            let table = after.table.table();
            return step(&mut self.load, table, self.has_work_after_storing.then_some(after));
        }
        // The apply worker closes the table and drops its snapshot after each message.
        let table = OpenRelation::for_writing(self.load.table());
        xact::with_snapshot(|| step(&mut self.load, table.get(), None));
        table.close();
    }

    pub fn flush(&mut self) {
        self.with_table(ChosenLoad::flush);
    }

    /// Call once, after a flush.
    pub fn end(&mut self) {
        if self.load.needs_end() {
            self.with_table(ChosenLoad::end);
        }
    }

    /// From now on, triggers wait for [`Self::queue_next_triggers`]. Returns how many rows' do.
    pub fn flush_without_triggers(&mut self) -> usize {
        if self.has_triggers()
            && let Some(after) = &mut self.after
        {
            after.waiting.get_or_insert_default();
        }
        self.flush();
        self.after.as_ref().and_then(|after| after.waiting.as_ref()).map_or(0, VecDeque::len)
    }

    pub fn has_triggers(&self) -> bool {
        self.after.as_ref().is_some_and(|AfterStoring { table, .. }| {
            table.has_after_row_trigger() || table.node.has_transition_table()
        })
    }

    pub fn indexes_changed(&mut self) {
        self.has_work_after_storing =
            self.after.as_ref().is_some_and(|after| after.table.has_work_after_storing());
    }

    /// Whether its triggers are queued only through [`Self::queue_next_triggers`].
    #[inline]
    pub fn has_ordered_triggers(&self) -> bool {
        self.after.as_ref().is_some_and(|after| after.waiting.is_some())
    }

    /// Queues the triggers of the earliest waiting row. Returns false if none is stored yet.
    pub fn queue_next_triggers(&mut self) -> bool {
        let Some(AfterStoring { table, waiting: Some(waiting) }) = &mut self.after else {
            return false;
        };
        let Some((tid, recheck)) = waiting.pop_front() else { return false };
        table.with_stored_row(tid, |row| table.queue_after_row_triggers(row, recheck));
        table.node.reset_row_memory();
        true
    }
}
