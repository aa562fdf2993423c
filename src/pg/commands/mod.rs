//! COPY FROM, from the inside of the server's own loop, and EXPLAIN.

pub mod copy_columns;
pub mod copy_input;
pub mod copy_lines;
pub mod copy_reader;
pub mod copy_row;
pub mod copy_state;
pub(in crate::pg) mod copy_types;

pub mod explain;
