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

    /// What is to happen before the input's next row. With RETURNING, that must have given its result for each row
    /// that was taken, once a row is passed on and after the shutdown. The server also takes some rows unasked
    /// then, which are counted as passed.
    #[inline]
    fn next(&mut self) -> Next<'_> {
        Next::Input
    }

    /// Before the server takes a row unasked: the earliest that was taken, and has yet to be acted on.
    fn give_up(&mut self) -> Option<SlotPlace<'_>> {
        None
    }
}

pub enum Next<'a> {
    Input,
    /// What RETURNING gives for the earliest row that was taken and not returned.
    Returned(SlotPlace<'a>),
    /// A row that was taken, and that the server must act on after all.
    ForServer(SlotPlace<'a>),
}

impl<'a> From<Option<SlotPlace<'a>>> for Next<'a> {
    #[inline]
    fn from(returned: Option<SlotPlace<'a>>) -> Self {
        returned.map_or(Self::Input, Self::Returned)
    }
}
