//! Adding the index entries of many rows at once.
//!
//! A [`Spool`] collects a table's rows, and [`Entries`] what the server makes for one index. An
//! empty table's indexes can instead be [`Deferred`], and built once.

mod deferred;
mod entries;
mod spool;

pub use deferred::{Deferrable, Deferred};
pub use entries::Entries;
pub use spool::Spool;
