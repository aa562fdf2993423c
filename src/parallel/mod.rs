//! Workers, and the leader, writing their own pages, for any command that has a query.
//!
//! Every process appends pages, its last partial one too. Workers cannot use heap's insert path or
//! the toaster, so a row that needs TOAST crosses the Gather. The leader stores it while the others
//! wait: before 16 heap extends a new table without the lock, and a worker's record between a
//! row's TOAST chunks and the row would make logical decoding drop the chunks.

mod leader;
mod participant;
pub mod planning;

pub use leader::Leader;
pub use participant::participate;
