//! Adding the index entries of many rows at once.
//!
//! A [`Spool`] collects a table's rows, and `merge` puts their sorted entries into one B-tree. An
//! empty table's indexes can instead be [`Deferred`], and built once.

mod deferred;
mod merge;
mod spool;

pub use deferred::{Deferrable, Deferred};
pub use spool::Spool;
