//! The search for code that could tell that rows are stored late.
//!
//! It chooses the stock path in good time, and names the cause. It cannot find code that no plan
//! shows: [`pending`](crate::pending) answers for that.

mod inert;
mod parallel;
mod search;
mod volatile;

pub use search::Search;

pub use inert::{after_storing, may_run_user_code, needs_formed_rows};
pub use parallel::is_parallel_safe;
pub use volatile::{in_indexes, in_table, volatile_function};
