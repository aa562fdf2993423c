//! The search for code that could tell that rows are stored late.
//!
//! It chooses the stock path in good time, and names the cause. It cannot find code that no plan
//! shows: [`pending`](crate::pending) answers for that.

mod inert;
mod volatile;

pub use inert::{after_storing, needs_formed_rows};
pub use volatile::{in_indexes, in_table, volatile_function};
