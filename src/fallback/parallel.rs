//! Loads whose workers must not write, or must not be planned for it.

use std::collections::HashSet;

use super::reason::{Kind, Reason};
use super::search::{Part, Search};
use crate::modify::WriterId;
use crate::pg::Relation;
use crate::pg::catalog::{Function, Parallel, Volatility};
use crate::pg::nodes::planner::FinalStage;
use crate::pg::nodes::tree::Node;
use crate::pg::sys::session;
use crate::{page, settings};

/// Many rows of a wider result would need TOAST, and so cross the Gather after all.
const MAX_PLANNED_WIDTH: usize = page::TOAST_THRESHOLD * 3 / 4;

/// One backend stores the rows, and more threads than this would wait for it.
const MOST_THREADS: usize = 4;

/// How many threads may parse a COPY's input, with so many workers and threads in other loads.
pub fn threads_for_copy(at_work: usize) -> usize {
    if settings::PARALLEL.get() { session::most_workers(at_work).min(MOST_THREADS) } else { 0 }
}

/// Whether the settings let workers write.
pub fn may_use_workers() -> bool {
    settings::ENABLED.get() && settings::PARALLEL.get() && WriterId::of_setting() == WriterId::PAGES
}

/// Whether a query may get workers that stock would not have planned. The planner checks only the
/// functions that a query names. Call before it changes the tree.
pub fn may_plan_workers(query: Option<Node<'_>>) -> bool {
    !session::has_replication_origin()
        && !query.is_some_and(repeats_volatile_call)
        && Search::expressions(query).entering_types().all(|part| match part {
            Part::Call(function) => {
                function.parallel == Parallel::Safe && !checks_any_domain(&function)
            }
            _ => true,
        })
}

/// A Gather gives equal expressions one value. Two SQL functions may be inlined to equal ones.
pub fn repeats_volatile_call(query: Node<'_>) -> bool {
    let mut calls = Vec::new();
    query.all_nodes().for_each(|node| node.for_each_function(|call| calls.push(call)));
    let volatile = calls
        .into_iter()
        .filter_map(Function::of)
        .filter(|it| it.volatility == Volatility::Volatile);
    let symbols: Vec<_> = volatile.map(|function| function.symbol.map(|symbol| symbol.0)).collect();
    symbols.len() > 1
        && (symbols.contains(&None) || symbols.iter().collect::<HashSet<_>>().len() < symbols.len())
}

/// The one that an argument names.
pub fn checks_any_domain(function: &Function) -> bool {
    function.name.0.starts_with(b"pg_input_")
}

/// Whether any process could produce finished rows, in any order, and store most of them.
pub fn suits_workers(stage: &FinalStage<'_>) -> bool {
    stage.width().is_some_and(|width| width <= MAX_PLANNED_WIDTH)
        && !stage.is_sorted_or_limited()
        && !stage.has_work_after_scanning()
}

/// Workers have neither the leader's local buffers nor its origin.
pub fn for_workers(table: Relation<'_>) -> Option<Reason> {
    (table.is_temporary() || session::has_replication_origin()).then(|| Kind::SerialWrite.into())
}
