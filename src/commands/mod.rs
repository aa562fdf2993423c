//! One module for each way that rows come in.

pub mod apply;
pub mod copy;
pub mod create_as;
pub mod insert;
pub mod parallel;
pub mod rewrite;
