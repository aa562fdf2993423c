//! Keeping a statement's rows in stock's order among its other writes.
//!
//! Logical decoding shows that order, and so does a key that other writers wait for. Only the rows
//! of one run are buffered then: those that come for one table with no other write in between. The
//! first few of each run are stored singly, so that short runs cost no more than in stock.

/// A flush costs as much as storing about so many rows singly.
const SHORT_RUN: u32 = 16;

/// Tables go by the numbers of their leaves.
pub struct Run {
    leaf: Option<usize>,
    length: u32,
    /// The run's leaf, once its rows are buffered.
    buffered: Option<usize>,
    /// The rows of all runs that were stored singly.
    pub single_rows: u64,
}

impl Default for Run {
    /// The first run is taken to be long.
    fn default() -> Self {
        Self { leaf: None, length: SHORT_RUN, buffered: None, single_rows: 0 }
    }
}

impl Run {
    #[inline(always)]
    pub fn is_buffering(&self, leaf: usize) -> bool {
        self.buffered == Some(leaf)
    }

    pub fn is_of_other_than(&self, leaf: usize) -> bool {
        self.leaf.is_some_and(|own| own != leaf)
    }

    /// Counts a row of this run. Returns whether it and the next ones are buffered.
    #[inline]
    pub fn add_row(&mut self, leaf: usize, may_wait: bool) -> bool {
        (self.leaf, self.length) = (Some(leaf), self.length.saturating_add(1));
        self.buffered = (may_wait && self.length > SHORT_RUN).then_some(leaf);
        self.single_rows += u64::from(self.buffered.is_none());
        self.buffered.is_some()
    }

    /// Whether it has begun, and has not come far.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.leaf.is_some() && self.buffered.is_none()
    }

    pub fn has_buffered_rows(&self) -> bool {
        self.buffered.is_some()
    }

    /// Returns the leaf whose rows must be stored now, if any are buffered.
    #[inline]
    pub fn end(&mut self) -> Option<usize> {
        if self.leaf.take().is_some() {
            self.length = 0;
        }
        self.buffered.take()
    }
}
