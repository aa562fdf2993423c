//! Loads with workers, in two ways.
//!
//! Where stock's plan is serial, the rows must keep its order. A `guest` in each worker scans ranges
//! of the source, and checks and encodes their rows. That has no effect outside the worker. The
//! `host` in the leader stores the ranges in their order, and does all else that the statement does.
//!
//! Where stock's own plan for a new table ends in a Gather, the rows have no order to keep. A
//! `participant` in every process then writes its own pages. Workers cannot use the toaster, so a row
//! that needs it crosses the Gather, and the `leader` stores it while the others wait. Before 16 heap
//! extends a new table without the lock, and a worker's record between a row's TOAST chunks and the
//! row would make logical decoding drop the chunks.

mod guest;
mod host;
mod leader;
mod participant;

pub use host::Host;
pub use leader::Leader;

use crate::decide::workers::{self, Workers};
use crate::pg::intercept::write_node::Parts;
use crate::pg::intercept::write_plan::PlannedLoad;

pub const PARTS: Parts = Parts { fill: participant::participate, encode: guest::encode };

/// Adds the nodes for workers to a plan that may have them.
pub fn plan(load: PlannedLoad<'_>) {
    match workers::of_plan(load) {
        Some(Workers::OfPlanner) => load.write_below_gather(),
        Some(Workers::InOrder(count)) => load.gather_in_order(count),
        None => {}
    }
}
