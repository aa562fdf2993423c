//! What the table access method adds to heap.

mod convert;
pub mod held;
pub mod verify;

pub use convert::convert;
