//! What is batched, and why the rest is not.
//!
//! A statement gets one [`Decision`](decision::Decision), which its execution, its EXPLAIN and its report all read. Each
//! file gathers facts from the server, and has the rules that judge them. A rule needs no server, and
//! answers with a [`Reason`] if it refuses. What can only be seen as a load runs is in `order` and
//! `pace`, and in [`pending`](crate::exec::pending) for code that no plan shows.

pub mod actions;
pub mod apply;
pub mod builds;
mod code;
pub mod copy;
mod decision;
mod deletes;
pub mod forecast;
pub mod held;
mod indexes;
pub mod keys;
pub mod order;
mod other_writers;
mod ownership;
pub mod pace;
mod reason;
mod statement;
mod storage;
mod table;
#[cfg(test)]
mod tests;
mod verdict;
pub mod workers;

pub use code::inert::{may_run_user_code, needs_formed_rows};
pub use code::subtransactions::{
    may_use_tables_in_subtransaction, needs_function_hook, subtransaction_in,
};
pub use code::utility::Scans;
pub use decision::{Decided, Returning};
pub use indexes::{LongKeys, MIN_ROWS_TO_BUILD, may_build_indexes};
pub use reason::{Allowed, Kind, Reason};
pub use statement::Statement;
pub use storage::{enabled, new_table, storable, why_no_writer, writer_of};
pub use table::{Role, TableDecision};
pub use verdict::Verdict;
