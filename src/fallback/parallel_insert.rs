//! How far an INSERT ... SELECT may go with workers.
//!
//! The planner is told only what holds then. A plan may be run much later, so all is asked again.

use std::cell::RefCell;
use std::collections::HashMap;

use pgrx::pg_sys::NodeTag;

use super::search::{Part, Search};
use super::{parallel, volatile};
use crate::pg::catalog::insert_parts::InsertParts;
use crate::pg::catalog::{self, Function, Parallel};
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::nodes::insert_query::InsertQuery;
use crate::pg::nodes::tree::Node;
use crate::pg::{Oid, OpenRelation, Relation};
use crate::{backend, settings};

/// With more partitions, reading the catalogs costs more than planning a small statement.
const MOST_UNREMEMBERED: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Workers {
    None,
    /// They run the query, and the leader writes.
    Read,
    Write,
}

/// What the planner has been told of tables with many partitions, since any relation has changed.
#[derive(Default)]
struct Remembered(RefCell<HashMap<Oid, Workers>>);

pub fn forget_tables() {
    backend::find::<Remembered>().inspect(|known| known.0.borrow_mut().clear());
}

/// Whether a Gather could change which rows a query gives, or run a subquery that it would not.
fn could_differ(query: Node<'_>) -> bool {
    query.all_nodes().any(|node| node.keeps_first_rows() || node.is_value_subquery())
        || parallel::changes_volatile_values(query)
}

/// For code that runs beside workers, or in them.
fn for_parts(parts: impl Iterator<Item = Part>) -> Workers {
    let allowed = parts.map(|part| match part {
        // One that is volatile expects to see the rows so far.
        Part::Call(function) if !volatile::is_harmless(&function) => Workers::None,
        Part::Call(function) => match function.parallel {
            _ if parallel::is_unfit(&function) || parallel::tells_order(&function) => Workers::None,
            Parallel::Safe => Workers::Write,
            Parallel::Restricted => Workers::Read,
            Parallel::Unsafe => Workers::None,
        },
        Part::Node(NodeTag::T_NextValueExpr | NodeTag::T_WindowFunc) | Part::UnknownPlanNode => {
            Workers::None
        }
        _ => Workers::Write,
    });
    allowed.min().unwrap_or(Workers::Write)
}

/// The planner keeps a restricted function in the leader, but only where the query names it.
fn is_fit_query(search: Search<'_>) -> bool {
    let is_in_doubt = |part: &Part| matches!(part, Part::Call(it) if !it.is_built_in);
    let (in_doubt, others): (Vec<_>, Vec<_>) = search.entering_types().partition(is_in_doubt);
    for_parts(in_doubt.into_iter()) == Workers::Write
        && for_parts(others.into_iter()) > Workers::None
}

fn for_table(table: Relation<'_>, parts: &InsertParts<'_>) -> Workers {
    let is_plain = |&trigger: &Oid| {
        // The order of its calls would change.
        catalog::is_built_in(trigger)
            || Function::of(trigger).is_some_and(|it| it.parallel != Parallel::Unsafe)
    };
    let is_users = |part: &Part| matches!(part, Part::Call(Function { symbol: None, .. }));
    // Another extension may send the rows of an inheritance parent elsewhere.
    let is_fit = (table.is_partitioned() || (table.is_plain_table() && !table.may_have_children()))
        && !table.is_catalog()
        && parts.formats.iter().all(|&format| settings::covers(format))
        && !parts.has_before_row_trigger
        && parts.trigger_functions.iter().all(is_plain)
        && for_parts(Search::expressions(parts.after_storing.iter().copied()).entering_types()) > Workers::None
        // Extensions often leave a support function in C unmarked.
        && for_parts(Search::functions(parts.index_support.iter().copied()).filter(is_users)) > Workers::None;
    let before_storing = Search::expressions(parts.before_storing.iter().copied()).entering_types();
    let routing = Search::functions(parts.key_support.iter().copied());
    if is_fit { for_parts(before_storing.chain(routing)) } else { Workers::None }
}

fn for_remembered_table(table: Relation<'_>) -> Workers {
    let known = backend::of_session::<Remembered>();
    let remembered = known.0.borrow().get(&table.oid()).copied();
    remembered.unwrap_or_else(|| {
        let parts = InsertParts::of(table);
        let allowed = for_table(table, &parts);
        let is_covered = parts.formats.iter().all(|&format| settings::covers(format));
        if parts.formats.len() > MOST_UNREMEMBERED && is_covered {
            known.0.borrow_mut().insert(table.oid(), allowed);
        }
        allowed
    })
}

/// Only the leader has the policies and check options.
fn for_writing(table: Relation<'_>, has_check_options: bool) -> Workers {
    let is_leaders = has_check_options || parallel::for_workers(table).is_some();
    if is_leaders { Workers::Read } else { Workers::Write }
}

pub fn for_planning(query: InsertQuery<'_>) -> Workers {
    // Such a subquery could still be running when the workers end.
    let has_subquery = |part| matches!(part, Part::Node(NodeTag::T_SubLink));
    if !parallel::may_use_workers()
        || !query.reads_large_table()
        || query.is_parallel_unsafe()
        || query.tree().is_some_and(could_differ)
        || Search::expressions(query.check_options()).any(has_subquery)
        || !is_fit_query(Search::expressions(query.tree()))
    {
        return Workers::None;
    }
    OpenRelation::read_locked(query.target(), |table| {
        for_remembered_table(table).min(for_writing(table, query.check_options().is_some()))
    })
}

/// Also returns whether the table or any partition has a TOAST table.
pub fn for_running(query: QueryDesc<'_>, insert: ModifyTableState<'_>) -> (Workers, bool) {
    let gathers = query.gathers();
    if gathers.is_empty()
        || gathers.contains(&true)
        || query.top_writer() != Some(insert)
        || insert.has_returning()
        || query.modifying_ctes().next().is_some()
        || !parallel::may_use_workers()
        || query.relations().any(parallel::rules_out_workers)
        || !is_fit_query(Search::query(query))
    {
        return (Workers::None, false);
    }
    let (root, parts) = (insert.root(), InsertParts::of(insert.root().table()));
    let allowed = for_table(root.table(), &parts);
    (allowed.min(for_writing(root.table(), root.has_check_options())), parts.has_toast_table)
}

/// Whether workers may join the leader in writing to one table or partition.
///
/// Logical decoding keeps the leader's TOAST chunks while their records pass, and looks for the TOAST
/// table of each row meanwhile.
pub fn suits_guests(table: Relation<'_>, has_any_toast_table: bool) -> bool {
    (table.toast_table().is_some() || !has_any_toast_table)
        && !table.is_extended_without_lock()
        // Only now is it locked.
        && for_table(table, &InsertParts::of(table)) == Workers::Write
}
