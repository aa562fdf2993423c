//! Loads whose workers must not write, or must not be planned for it.

use std::collections::HashSet;

use pgrx::pg_sys::{FLOAT4OID, FLOAT8OID, NodeTag};

use super::reason::{Kind, Reason};
use super::search::{Part, Search};
use super::subtransactions::leads_to_catching;
use super::volatile;
use crate::modify::WriterId;
use crate::pg::catalog::{Function, Parallel, Volatility};
use crate::pg::nodes::planner::FinalStage;
use crate::pg::nodes::tree::Node;
use crate::pg::sys::session;
use crate::pg::{Format, Oid, OpenRelation, Relation};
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
        && !query.is_some_and(changes_volatile_values)
        && Search::expressions(query).entering_types().filter_map(Part::into_function).all(|it| {
            // A volatile one starts a command, which the leader cannot once it has a table to fill.
            it.parallel == Parallel::Safe && volatile::is_harmless(&it) && !is_unfit(&it)
        })
}

/// For a locked relation that a query reads. A scan of a third access method may start a command, as
/// Citus's columnar one does, and that fails in parallel mode once the statement has written.
pub fn rules_out_workers(source: Oid) -> bool {
    OpenRelation::read_locked(source, |it| it.is_stored_table() && it.format() == Format::Other)
}

/// Whether a parallel plan could evaluate something less or more often, and with another result.
pub fn changes_volatile_values(query: Node<'_>) -> bool {
    repeats_volatile_call(query) || query.all_nodes().any(joins_unrepeatable_rows)
}

/// Each process computes all but one input of a join for itself, and they must agree.
fn joins_unrepeatable_rows(node: Node<'_>) -> bool {
    let inputs = node.joined_inputs();
    inputs.iter().flat_map(|input| input.all_nodes()).any(Node::keeps_first_rows)
        || Search::expressions(inputs).any(|part| match part {
            Part::Call(it) => it.volatility == Volatility::Volatile || tells_order(&it),
            part => matches!(part, Part::Node(NodeTag::T_TableSampleClause)),
        })
}

/// Whether its results show the order of the rows, as a seeded `random` or a rounded sum does.
pub fn tells_order(function: &Function) -> bool {
    const IN_ANY_ORDER: &[&str] =
        &["avg", "bit_and", "bit_or", "bool_and", "bool_or", "count", "every", "max", "min", "sum"];
    if !function.is_aggregate {
        return function.volatility == Volatility::Volatile && function.parallel != Parallel::Safe;
    }
    let is_rounded = matches!(&function.name.0[..], b"avg" | b"sum")
        && function.types.iter().any(|it| [FLOAT4OID, FLOAT8OID].contains(it));
    is_rounded
        || !function.is_built_in
        || !IN_ANY_ORDER.iter().any(|it| it.as_bytes() == function.name.0)
}

/// A Gather gives equal expressions one value. Two SQL functions may be inlined to equal ones.
fn repeats_volatile_call(query: Node<'_>) -> bool {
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

/// Whether it rules out workers, however it is marked.
pub fn is_unfit(function: &Function) -> bool {
    // The planner may put its query in its place, and we have not seen that one.
    let hides_query = function.returns_set && function.symbol.is_none() && !function.is_built_in;
    let checks_any_domain = function.name.0.starts_with(b"pg_input_");
    hides_query || checks_any_domain || leads_to_catching(function)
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
