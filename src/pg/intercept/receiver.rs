//! Whatever takes a query's rows before the server can store them.

use crate::pg::{Slot, SlotPlace};

/// The steps of a `DestReceiver`, for each place where we stand in the rows' way.
pub trait Receiver {
    /// Before the first row is computed. For an INSERT, after BEFORE STATEMENT triggers.
    fn startup(&mut self) {}

    /// How many of the next rows go to the server unseen, and are only [counted](Self::count_passed), perhaps
    /// together. Neither method may call the server or panic.
    fn unseen_rows(&self) -> u64 {
        0
    }

    fn count_passed(&mut self, _rows: u64) {}

    /// Returns false to pass the row on.
    fn receive(&mut self, row: &mut Slot<'_>) -> bool;

    /// After the last row, once any workers below have finished. For an INSERT, before AFTER
    /// STATEMENT triggers are queued.
    fn shutdown(&mut self);

    /// With RETURNING: what that gives for the earliest row that was taken and not
    /// returned, if it is known yet. It must be, once a row is passed on and after the shutdown. The
    /// server also takes some rows unasked then, which are counted as passed.
    fn next_returned(&mut self) -> Option<SlotPlace<'_>> {
        None
    }
}
