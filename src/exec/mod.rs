//! A row's way into a table, in the server's order. It is the same for every command.
//!
//! [`Inserter`] is the way in. `checks` has the steps before a row is buffered, and `leaf` the
//! storing and the steps after it. `buffers` keeps the leaves of one statement in order, by
//! `runs` where that order shows. `pending` has them stored before any code that should see them.
//!
//! [`Changer`] is the way in for rows that must be stored at once. `waiting_entries` has their index
//! entries. [`Applier`] takes a subscription's changes to one or the other.

mod applier;
mod buffers;
mod changer;
pub mod checks;
mod copy_order;
mod deleter;
mod inserter;
mod leaf;
pub mod pending;
mod route_cache;
mod runs;
mod schedule;
mod waiting_entries;

pub use applier::Applier;
pub use changer::Changer;
pub use deleter::Deleter;
pub use inserter::{Batching, Inserter, Watch};
