//! Whatever takes a query's rows before the server can store them.

use crate::pg::Slot;

/// The steps of a `DestReceiver`, for each place where we stand in the rows' way.
pub trait Receiver {
    /// Before the first row is computed. For an INSERT, after BEFORE STATEMENT triggers.
    fn startup(&mut self) {}

    /// Whether the next row should go to the server unseen. Must not call the server or panic.
    fn is_idle(&self) -> bool {
        false
    }

    /// Returns false to pass the row on.
    fn receive(&mut self, row: &mut Slot<'_>) -> bool;

    /// After the last row, once any workers below have finished. For an INSERT, before AFTER
    /// STATEMENT triggers are queued.
    fn shutdown(&mut self);
}
