//! The loads that may have workers.
//!
//! It is decided on the finished plan, each time that it runs. What a worker may run is listed:
//! nothing that could tell which process runs it, or how often.

use pgrx::pg_sys::NodeTag::*;

use super::code::inert::is_repeatable;
use super::code::search::{Part, Search};
use super::code::volatile;
use super::{Allowed, Kind};
use crate::modify::WriterId;
use crate::pg::catalog::{self, Parallel};
use crate::pg::intercept::dest;
use crate::pg::intercept::write_plan::PlannedLoad;
use crate::pg::nodes::plan::Plan;
use crate::pg::sys::workers;
use crate::pg::{Format, Function, Oid, OpenIndex, Relation, ResultRelInfo, open, session};

use crate::{page, settings};

/// Many rows of a wider result would need TOAST, which only the leader can do.
const MAX_PLANNED_WIDTH: usize = page::TOAST_THRESHOLD * 3 / 4;

/// One backend stores the rows, and more threads than this would wait for it.
const MOST_THREADS: usize = 4;

/// How many threads may parse a COPY's input, if the cluster has places for them.
pub fn threads_for_copy() -> usize {
    if settings::PARALLEL.get() { workers::most_for_statement().min(MOST_THREADS) } else { 0 }
}

pub enum Workers {
    /// Those of the Gather at the top of stock's plan write.
    OfPlanner,
    /// So many help with stock's serial plan.
    InOrder(usize),
}

/// Whether a plan of this cost is worth a closer look. This must not fail.
#[inline]
pub fn could_pay(cost: f64) -> bool {
    cost > workers::setup_cost()
}

pub fn of_plan(load: PlannedLoad<'_>) -> Option<Workers> {
    let PlannedLoad { query, source, .. } = load;
    let is_wanted = load.is_plain()
        && settings::ENABLED.get()
        && settings::PARALLEL.get()
        && WriterId::of_setting() == WriterId::PAGES
        && workers::most_for_statement() > 0
        && workers::can_start()
        && source.width() <= MAX_PLANNED_WIDTH
        && !source.has_junk_column();
    let has_pages_writer = || match load.target() {
        Some(table) => open::locked(table, |table| {
            table.is_plain_table() && WriterId::for_table(table) == Some(WriterId::PAGES)
        }),
        None => dest::planned_format(query).is_some_and(settings::covers),
    };
    if !is_wanted || !has_pages_writer() {
        None
    } else if load.is_parallel() {
        (load.target().is_none() && source.only_gathers()).then_some(Workers::OfPlanner)
    } else {
        in_order(load).map(Workers::InOrder)
    }
}

fn in_order(load: PlannedLoad<'_>) -> Option<usize> {
    // Each process builds the inner sides of joins for itself.
    let (to_start, in_all) = load.source.costs();
    let scans =
        leading_scans(load.source).filter(|_| !load.has_subplans() && to_start <= in_all / 2.0)?;
    let count = count_for(load, &scans).min(workers::most_for_statement());
    let is_fit_target = |table| open::locked(table, has_fit_checks);
    (count > 0 && is_fit_source(load) && load.target().is_none_or(is_fit_target)).then_some(count)
}

/// The sequential scans whose order the plan's rows follow, if that is all that they follow.
fn leading_scans(mut plan: Plan<'_>) -> Option<Vec<Plan<'_>>> {
    while plan.joins_row_by_row() || plan.only_projects() {
        plan = plan.inputs()[0];
    }
    // A join below an Append could end before its scan has.
    let (mut scans, mut left) = (Vec::new(), vec![plan]);
    while let Some(plan) = left.pop() {
        match plan.tag() {
            T_SeqScan => scans.push(plan),
            _ if plan.tag() == T_Append || plan.only_projects() => left.extend(plan.inputs()),
            _ => return None,
        }
    }
    Some(scans)
}

/// The planner's rule: one worker at `min_parallel_table_scan_size`, and one more for each tripling,
/// unless a table asks for a number.
fn count_for(load: PlannedLoad<'_>, scans: &[Plan<'_>]) -> usize {
    let (mut size, mut asked) = (0, None);
    for place in scans.iter().filter_map(|scan| scan.scanned_table()) {
        open::locked(load.relation_at(place), |table| {
            asked = asked.max(table.parallel_workers());
            size += u64::from(table.block_count()) * page::PAGE_SIZE as u64;
        });
    }
    let least = session::min_parallel_table_scan_size().max(page::PAGE_SIZE as u64);
    asked.unwrap_or((size / least).checked_ilog(3).map_or(0, |log| log as usize + 1))
}

fn is_fit_source(load: PlannedLoad<'_>) -> bool {
    let is_shared_heap = |table: Relation<'_>| {
        table.is_stored_table() && table.format() != Format::Other && !table.is_temporary()
    };
    let (mut left, mut trees, mut compares_values) = (vec![load.source], Vec::new(), false);
    while let Some(plan) = left.pop() {
        let is_listed = matches!(
            plan.tag(),
            T_Append
                | T_BitmapAnd
                | T_BitmapHeapScan
                | T_BitmapIndexScan
                | T_BitmapOr
                | T_Hash
                | T_HashJoin
                | T_IndexOnlyScan
                | T_IndexScan
                | T_Material
                | T_Memoize
                | T_NestLoop
                | T_Result
                | T_SeqScan
                | T_SubqueryScan
        );
        let table = plan.scanned_table().map(|place| load.relation_at(place));
        if !is_listed
            || !table.is_none_or(|table| open::locked(table, is_shared_heap))
            || !plan.scanned_index().is_none_or(has_built_in_classes)
        {
            return false;
        }
        compares_values |= plan.tag() == T_Memoize;
        trees.extend(plan.expressions().into_iter().flatten());
        left.extend(plan.inputs());
    }
    // Only the top node's columns are computed once for each row, and seen by nothing else.
    let (columns, others): (Vec<_>, Vec<_>) =
        trees.into_iter().partition(|&it| Some(it) == load.source.target_list());
    are_fit(Search::expressions(columns), Search::expressions(others), compares_values)
}

fn has_fit_checks(table: Relation<'_>) -> bool {
    let trees = [table.check_constraints(), table.generation_expressions()].concat();
    let trees = Search::stored(trees.into_iter().chain(table.partition_bounds()));
    table.before_row_insert_trigger().is_none() && are_fit(Search::default(), trees, false)
}

/// Whether the expressions give the same in any process. A value of a type that is not built in may
/// pass through them, unless anything could call that type's functions. `columns` may also draw
/// random UUIDs.
fn are_fit(columns: Search<'_>, trees: Search<'_>, mut calls_types: bool) -> bool {
    let mut has_other_type = false;
    let draws_uuid = |part: &Part| matches!(part, Part::Call(it) if it.is_built_in && it.name.0 == b"gen_random_uuid");
    let of_columns = columns.filter(|part| !draws_uuid(part));
    let are_listed = of_columns.chain(trees).all(|part| match &part {
        Part::CurrentSchema => false,
        Part::Value(_) => {
            has_other_type |= !is_repeatable(&part);
            true
        }
        Part::Call(function) => {
            calls_types |= function.is_polymorphic;
            // A worker does not get a custom setting that is back at its default.
            is_repeatable(&part)
                && function.parallel == Parallel::Safe
                && function.name.0 != b"current_setting"
        }
        _ => {
            calls_types |= matches!(part, Part::Node(T_MinMaxExpr | T_SubscriptingRef));
            is_repeatable(&part)
        }
    });
    are_listed && !(has_other_type && calls_types)
}

/// Whether the leader can add a table's index entries in parallel mode, which forbids much that a
/// function or an access method of a user's may do.
pub fn suits_parallel_mode(table: ResultRelInfo<'_>) -> bool {
    let is_compiled = |part: Part| !matches!(part, Part::Call(Function { symbol: None, .. }));
    table.indexes().all(|index| catalog::is_built_in(index.access_method()))
        && Search::expressions(table.indexes().flat_map(OpenIndex::expressions))
            .all(|it| is_repeatable(&it))
        && volatile::called_by_methods(table).all(is_compiled)
}

/// Workers have neither the leader's local buffers nor its origin.
pub fn may_write(table: Relation<'_>) -> Allowed {
    Kind::SerialWrite.unless(!table.is_temporary() && !session::has_replication_origin())
}

fn has_built_in_classes(index: Oid) -> bool {
    let columns = catalog::indexes::key_columns(index);
    columns.is_some_and(|columns| columns.iter().all(|it| catalog::is_built_in(it.class)))
}
