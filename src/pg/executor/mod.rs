//! Running queries, and their rows.

pub mod caller;
pub mod crew;
pub mod dest;
pub mod expression;
pub mod handover;
pub mod insert_target;
pub mod key_triggers;
pub mod modify_input;
pub mod modify_table;
pub mod on_conflict;
mod preview;
pub mod query_desc;
pub mod ranges;
pub mod receiver;
pub mod result_rel_info;
pub mod route_cache;
pub mod row_type;
pub mod single_row;
pub mod slot;
pub mod slot_pool;
#[cfg(any(test, feature = "pg_test"))]
pub mod test_rows;
pub mod triggers;
pub mod update;
pub mod write_node;
pub mod write_plan;
