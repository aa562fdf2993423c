//! Adding the index entries of many rows at once.

mod deferred;

pub use deferred::{Deferrable, Deferred};
