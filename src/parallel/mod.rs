//! Workers writing their own pages, for any command that has a query.
//!
//! Workers cannot use heap's insert path or the toaster, so a row that needs TOAST crosses the
//! Gather.
//!
//! A new table has a `leader`, and a `participant` in every process. The leader stores such a row
//! while the others wait: before 16 heap extends a new table without the lock, and a worker's record
//! between a row's TOAST chunks and the row would make logical decoding drop the chunks.
//!
//! An INSERT has a `host` in the leader, and a `guest` in each worker.

mod guest;
mod host;
mod leader;
mod participant;
pub mod planning;
mod readers;
pub mod subcommits;

pub use host::Host;
pub use leader::Leader;
pub use readers::around_workers_part;

use crate::pg::executor::write_node::Parts;

pub const PARTS: Parts = Parts { fill: participant::participate, insert: guest::join };
