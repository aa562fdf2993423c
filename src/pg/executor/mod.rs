//! Running queries, and their rows.

pub mod caller;
mod case_mapping;
pub(in crate::pg) mod casts;
pub mod child_target;
pub mod crew;
pub mod expression;
pub mod handover;
pub mod indexing;
pub mod input_rows;
pub mod insert_target;
pub mod modify_table;
pub mod on_conflict;
mod preview;
pub mod query_desc;
pub mod ranges;
pub mod result_rel_info;

pub mod row_type;
pub mod single_row;
pub mod slot;
pub mod slot_pool;
#[cfg(feature = "pg_test")]
pub mod test_rows;
pub mod triggers;
pub mod update;
mod values;
