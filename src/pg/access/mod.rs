//! Tables, indexes and their access methods.

pub mod amcheck;
pub mod build;
pub mod build_workers;
pub mod descent;
pub mod gin;
pub mod heap_delete;
pub mod heapam;
pub mod index;
pub mod key_order;
pub mod key_search;
pub mod late_claims;
mod leaves_ahead;
pub mod nbtree;
pub mod options;
mod partition_bounds;
pub mod pgstat;
pub mod referenced;
pub mod referencing;
pub mod relation;
pub mod stored_rows;
pub mod table;
pub mod toast;
pub mod totals;
mod triggers;
pub mod tupdesc;
pub mod xact;
