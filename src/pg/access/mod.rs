//! Tables, indexes and their access methods.

pub mod deferred_indexes;
pub mod heapam;
pub mod options;
pub mod relation;
pub mod tableam;
