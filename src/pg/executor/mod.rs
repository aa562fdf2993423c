//! Running queries, and their rows.

pub mod caller;
pub mod dest;
pub mod expression;
pub mod insert_target;
pub mod modify_input;
pub mod modify_table;
pub mod notices;
pub mod on_conflict;
pub mod parallel_mode;
mod preview;
pub mod query_desc;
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
