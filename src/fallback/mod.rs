//! Every reason to take the stock path, and the search for code that gives one.
//!
//! Only this module makes a [`Reason`]. The search cannot find code that no plan shows:
//! [`pending`](crate::exec::pending) answers for that.

mod change;
mod copy;
pub mod forecast;
mod foreign_keys;
mod held;
mod indexes;
mod inert;
mod insert;
mod load;
mod other_writers;
mod parallel;
mod reads_no_table;
mod reason;
mod remedy;
mod search;
mod subtransactions;
mod utility;
mod volatile;

pub use change::{ChangeRules, can_be_retaken, for_merge_order};
pub use copy::{for_copy, for_copy_settings, for_statement_trigger};
pub use foreign_keys::{for_any_key, for_checks_of, for_key};
pub use held::{
    for_applied_order, for_applied_rows, for_apply, for_copy_batch, for_copy_checks, for_copy_row,
    for_expressions,
};
pub use indexes::{
    BatchedIndexes, LongKeys, Timing, Waits, for_entries, for_indexes, for_late_claims, for_new_key,
};
pub use inert::{may_run_user_code, needs_formed_rows};
pub use insert::{InsertRules, Returning, for_insert};
pub use load::{
    for_flushes, for_other_extension, for_query, for_reader, for_runs, for_runs_so_far,
    for_settings, for_storage, for_table, for_target, for_totals, for_writer, is_batchable,
};
pub use parallel::{Workers, for_workers, suits_parallel_mode, threads_for_copy, workers_for};
pub use reason::Reason;
pub use subtransactions::{
    for_subtransaction, may_use_tables_in_subtransaction, needs_function_hook,
};
pub use utility::Scans;
