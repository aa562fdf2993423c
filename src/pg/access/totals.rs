//! Counts of stored rows.

use std::ops::AddAssign;

/// What a load has stored.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Totals {
    /// Rows, by any path.
    pub rows: u64,
    /// Those of the rows that were stored one at a time.
    pub single_rows: u64,
    /// New pages that were written whole.
    pub pages: u64,
    /// Times that buffered rows were stored.
    pub flushes: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.single_rows += other.single_rows;
        self.pages += other.pages;
        self.flushes += other.flushes;
    }
}
