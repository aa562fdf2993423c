//! Queries that must not be given workers which stock would not have planned.

use super::search::{Part, Search};
use crate::pg::nodes::tree::Node;

/// The planner checks only the functions that a query names. Call before it changes the tree.
pub fn is_parallel_safe(query: Option<Node<'_>>) -> bool {
    Search::expressions(query).entering_types().all(|part| match part {
        // These check the domain that an argument names.
        Part::Call(function) => {
            function.is_parallel_safe && !function.name.0.starts_with(b"pg_input_")
        }
        _ => true,
    })
}
