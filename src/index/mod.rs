//! Adding the index entries of many rows at once.
//!
//! A [`Spool`] collects a table's rows, and [`Entries`] what the server makes for one index. `merge`
//! puts sorted entries into one B-tree. An empty table's indexes can instead be [`Deferred`], and built once.

mod deferred;
mod entries;
mod keys;
mod merge;
mod spool;

pub use deferred::{Deferrable, Deferred};
pub use entries::Entries;
pub use spool::Spool;
