//! The ModifyTable nodes of a query: the one at its top, and those of its CTEs.
//!
//! A CTE runs as the query reads it, and what is left of it when the query finishes. Each of those
//! is a load, and they are reported as one.

mod delete;
mod insert;
mod machine;
mod update;

use super::{cascades, unpublished, utility};
use crate::decide::{Kind, Statement, pace};
use crate::modify::WriterId;
use crate::pg::executor::query_desc::CustomWrite;
use crate::pg::intercept::values_list::ValuesList;
use crate::pg::{Format, ModifyTableState, Operation, QueryDesc, Relation, open};
use crate::settings;
use crate::stats::{self, Command, Tracker};

/// Compiling a cast takes as long as the planner takes to fold this many.
const LEAST_ROWS_TO_FOLD: u64 = 4;

pub fn before_planning(values: ValuesList) {
    if values.rows() >= LEAST_ROWS_TO_FOLD
        && settings::ENABLED.get()
        && (settings::covers(Format::Heap) || open::locked(values.target(), is_covered))
    {
        values.fold_casts();
    }
}

#[inline]
pub fn run(query: QueryDesc<'_>, is_limited: bool, run: &mut dyn FnMut()) {
    if query.is_cascade() {
        match query.top_writer().filter(|&it| pace::is_large_cascade(it) && is_ours(it)) {
            Some(node) => {
                machine::run(query, Statement { query: Some(query), node, is_limited }, run)
            }
            None => run(),
        }
        return cascades::action_ran(query);
    }
    if let Some(node) = query.top_writer().filter(|_| !query.has_modifying_cte()) {
        return run_alone(Statement { query: Some(query), node, is_limited }, query, run);
    }
    let nodes = query.writers();
    around(query, nodes, is_limited, &mut || match query.custom_write() {
        Some(write) if settings::covers(Format::Heap) => count_custom(query, write, run),
        _ => run(),
    });
}

/// The usual statement, with one node that writes.
#[inline]
fn run_alone<'q>(statement: Statement<'q>, query: QueryDesc<'q>, run: &mut dyn FnMut()) {
    let node = statement.node;
    if is_ours(node) {
        return machine::run(query, statement, run);
    }
    run();
    let (table, rows) = (node.root().table(), node.counted_rows().unwrap_or(0));
    if table.is_materialized_view() {
        stats::count_refreshed_rows(rows);
    } else if rows == 1 && is_tracked(node) {
        stats::count_single_row();
    }
}

/// Whether the settings cover any table that it has opened so far.
#[inline]
pub(super) fn is_tracked(node: ModifyTableState<'_>) -> bool {
    settings::covers(Format::Heap)
        || node.tables().chain(node.partitions_since(0)).any(|result| is_covered(result.table()))
}

/// The top node does not run again, even if it was stopped early.
pub fn finish(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    around(query, query.modifying_ctes(), false, run);
}

fn around<'q>(
    query: QueryDesc<'q>,
    mut nodes: impl Iterator<Item = ModifyTableState<'q>> + Clone,
    is_limited: bool,
    run: &mut dyn FnMut(),
) {
    let Some(node) = nodes.find(|&node| is_ours(node)) else { return run() };
    let statement = Statement { query: Some(query), node, is_limited };
    machine::run(query, statement, &mut || around(query, nodes.clone(), is_limited, run));
}

/// Whether its rows may be ours to batch or to report.
#[inline]
pub(super) fn is_ours(node: ModifyTableState<'_>) -> bool {
    let root = node.root().table();
    let is_insert = matches!(node.operation(), Operation::Insert | Operation::Upsert);
    let has_covered_child = || node.tables().any(|child| is_covered(child.table()));
    // The statements of a concurrent refresh are not the load that the user ran.
    let is_internal = || {
        root.is_materialized_view()
            || (root.is_temporary() && utility::running() == Some(Command::RefreshView))
    };
    (!is_insert || !node.is_single_row() || settings::least_reported() <= 1)
        && !node.is_done()
        && (settings::covers(Format::Heap)
            || root.is_partitioned()
            || is_covered(root)
            || has_covered_child())
        && !is_internal()
}

pub fn is_covered(table: Relation<'_>) -> bool {
    WriterId::for_table(table).is_some()
}

#[cold]
fn count_custom(query: QueryDesc<'_>, write: CustomWrite, run: &mut dyn FnMut()) {
    let (table, estimate) = (write.table, Some(query.estimated_rows()));
    let mut tracker = Tracker::unlisted(table, write.operation.into(), estimate);
    tracker.note(Kind::OtherExtension.because_of(write.node));
    run();
    let load = tracker.finish_unbatched(query.counted_rows());
    unpublished::add(query, None, load, settings::least_reported());
}
