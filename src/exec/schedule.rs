//! When a statement's index entries are merged.

use crate::btree::MAX_ROWS;
use crate::memory::Headroom;
use crate::pg::{ModifyTableState, Operation};
use crate::settings;

/// Merges start small and grow, so that a duplicate is found by the time that the load has come a
/// few times as far.
const FIRST_MERGE: usize = 1024;
const GROWTH: usize = 4;

/// What waits for a merge, over all the statement's tables.
#[derive(Default)]
pub struct Schedule {
    rows: usize,
    size: usize,
    /// The rows of all merges so far.
    merged_rows: usize,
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
        let growing = (self.merged_rows * (GROWTH - 1)).max(FIRST_MERGE);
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
        self.rows < FIRST_MERGE
    }

    /// Half the memory is left for the merge itself, and for the gaps that growing arrays leave.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.rows >= self.most_rows
            || self.size >= self.memory / 2
            || !self.headroom.allows(self.size)
    }

    /// Starts the next batch, and returns the memory for merging this one.
    pub fn take(&mut self) -> usize {
        self.merged_rows += std::mem::take(&mut self.rows);
        self.plan_next();
        (self.headroom, self.peak_size) = (Headroom::default(), self.peak_size.max(self.size));
        self.memory.saturating_sub(std::mem::take(&mut self.size) * 3 / 2)
    }
}
