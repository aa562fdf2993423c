//! What the code in a plan, an expression or a function could do while rows wait.

pub mod inert;
pub mod reads_no_table;
pub mod search;
pub mod subtransactions;
pub mod utility;
pub mod volatile;
