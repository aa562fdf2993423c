//! When a statement's index entries are merged.

use crate::btree::MAX_ROWS;
use crate::index::Due;
use crate::memory::Headroom;
use crate::pg::{ModifyTableState, Operation};
use crate::settings;

/// An index that can refuse a row gets its entries after so many rows, and again whenever the load has come so
/// many times as far. A duplicate is then found in about the time that stock takes to reach it.
const FIRST_CHECK: usize = 1024;
const GROWTH: usize = 8;

/// What waits for a merge, over all the statement's tables.
#[derive(Default)]
pub struct Schedule {
    rows: usize,
    size: usize,
    /// The rows of all merges for every index so far.
    merged_rows: usize,
    /// The rows that had come at the latest merge of either kind.
    checked_rows: usize,
    most_rows: usize,
    /// The largest size that a merge has found.
    pub peak_size: usize,
    memory: usize,
    headroom: Headroom,
    checks_rows: bool,
    /// A MERGE has one schedule for the rows that it inserts, and one for the others.
    has_half_the_memory: bool,
}

impl Schedule {
    pub fn of(node: ModifyTableState<'_>) -> Self {
        Self { has_half_the_memory: node.operation() == Operation::Merge, ..Self::default() }
    }

    /// Call for each table, and again when its indexes are batched in another way.
    pub fn add_table(&mut self, checks_rows: bool) {
        self.checks_rows |= checks_rows;
        self.memory = settings::index_memory() >> u8::from(self.has_half_the_memory);
        self.plan_next();
    }

    fn plan_next(&mut self) {
        let growing = (self.checked_rows * GROWTH).max(FIRST_CHECK) - self.merged_rows;
        self.most_rows = if self.checks_rows { growing.min(MAX_ROWS) } else { MAX_ROWS };
    }

    #[inline]
    pub fn add_row(&mut self, size: usize) {
        self.rows += 1;
        self.size += size;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub fn is_small(&self) -> bool {
        self.rows < FIRST_CHECK
    }

    /// Half the memory is left for the merge itself, and for the gaps that growing arrays leave.
    #[inline]
    pub fn due(&mut self) -> Option<Due> {
        if self.rows >= MAX_ROWS || self.size >= self.memory / 2 || !self.headroom.allows(self.size)
        {
            Some(Due::All)
        } else {
            (self.rows >= self.most_rows).then_some(Due::Checks)
        }
    }

    /// Call before each merge. Returns the memory for it.
    pub fn take(&mut self, due: Due) -> usize {
        let memory = self.memory.saturating_sub(self.size * 3 / 2);
        (self.checked_rows, self.peak_size) =
            (self.merged_rows + self.rows, self.peak_size.max(self.size));
        if due == Due::All {
            (self.merged_rows, self.rows, self.size, self.headroom) =
                (self.checked_rows, 0, 0, Headroom::default());
        }
        self.plan_next();
        memory
    }
}
