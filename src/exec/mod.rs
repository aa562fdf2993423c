//! A row's way into a table, in the server's order. It is the same for every command.
//!
//! [`Inserter`] is the way in. `checks` has the steps before a row is buffered, and `leaf` the
//! storing and the steps after it. `buffers` keeps the leaves of one statement in order, and
//! `pending` has them stored before any code that should see them.

mod buffers;
mod checks;
mod copy_order;
mod foreign_keys;
mod inserter;
mod leaf;
pub mod pending;
mod schedule;

pub use inserter::{Batching, Inserter, Watch};
