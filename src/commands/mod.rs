//! One module for each way that rows come in. A command only supplies them.

pub mod apply;
pub mod cascades;
pub mod copy;
pub mod create_as;
pub mod explain;
pub mod index_build;

pub mod modify;
pub mod rewrite;
pub mod unpublished;
pub mod utility;
