//! Tables, indexes and their access methods.

pub mod heapam;
pub mod index;
pub mod options;
pub mod relation;
pub mod tableam;
pub mod totals;
pub mod xact;
