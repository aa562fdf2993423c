//! Storing rows in one table or partition, and the steps that follow, in the server's order.

use std::collections::VecDeque;

use crate::modify::{Chosen, FlushCallback, Load, WrittenRow};
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::result_rel_info::{Recheck, ResultRelInfo};
use crate::pg::{Slot, Tid};

pub struct Leaf<'q> {
    pub load: Load<Chosen>,
    after: AfterStoring<'q>,
    has_work_after_storing: bool,
}

struct AfterStoring<'q> {
    insert: ModifyTableState<'q>,
    table: ResultRelInfo<'q>,
    /// Stored rows whose triggers wait for earlier rows of other partitions.
    waiting: Option<VecDeque<(Tid, Recheck)>>,
}

impl FlushCallback for AfterStoring<'_> {
    fn row_written(&mut self, written: &mut WrittenRow<'_>) {
        let row = &mut written.slot();
        let recheck = self.table.insert_index_entries(row);
        match &mut self.waiting {
            Some(waiting) => waiting.push_back((row.tid(), recheck)),
            None => self.table.queue_after_row_triggers(row, recheck),
        }
        self.table.check_view_options(row);
        self.insert.reset_row_memory();
    }
}

impl<'q> Leaf<'q> {
    pub fn new(insert: ModifyTableState<'q>, table: ResultRelInfo<'q>, load: Load<Chosen>) -> Self {
        let waiting = (insert.routes_rows() && table.has_after_row_trigger()).then(VecDeque::new);
        let after = AfterStoring { insert, table, waiting };
        Self { load, after, has_work_after_storing: table.has_work_after_storing() }
    }

    #[inline]
    pub fn insert(&mut self, row: &mut Slot<'_>) {
        let table = self.after.table;
        let after = self.has_work_after_storing.then_some(&mut self.after as _);
        self.load.insert(table.table(), row, after);
    }

    pub fn flush(&mut self) {
        let table = self.after.table.table();
        self.load.flush(table, self.has_work_after_storing.then_some(&mut self.after));
    }

    /// From now on, triggers wait for [`Self::queue_next_triggers`]. Returns how many rows' do.
    pub fn flush_without_triggers(&mut self) -> usize {
        if self.has_triggers() {
            self.after.waiting.get_or_insert_default();
        }
        self.flush();
        self.after.waiting.as_ref().map_or(0, VecDeque::len)
    }

    pub fn has_triggers(&self) -> bool {
        self.after.table.has_after_row_trigger() || self.after.insert.has_transition_table()
    }

    pub fn indexes_changed(&mut self) {
        self.has_work_after_storing = self.after.table.has_work_after_storing();
    }

    /// Whether its triggers are queued only through [`Self::queue_next_triggers`].
    #[inline]
    pub fn has_ordered_triggers(&self) -> bool {
        self.after.waiting.is_some()
    }

    /// Queues the triggers of the earliest waiting row. Returns false if none is stored yet.
    pub fn queue_next_triggers(&mut self) -> bool {
        let AfterStoring { insert, table, waiting } = &mut self.after;
        let Some((tid, recheck)) = waiting.as_mut().and_then(VecDeque::pop_front) else {
            return false;
        };
        table.with_stored_row(tid, |row| table.queue_after_row_triggers(row, recheck));
        insert.reset_row_memory();
        true
    }
}
