//! The B-trees that we build in place of the server.

use super::{Allowed, Kind, enabled, ownership};
use crate::page::{MAX_TUPLES_PER_PAGE, PAGE_SIZE};
use crate::pg::access::build::IndexBuild;
use crate::pg::sys::workers;
use crate::pg::{Relation, session};
use crate::settings;

/// In multiples of `bulkheap.min_rows`.
const LEAST_BATCHES: u64 = 40;

/// Whether it is ours to build, or at least to report. A concurrent build leaves its table open to writers.
pub fn is_ours(build: &IndexBuild<'_>) -> bool {
    let table = build.table;
    table.is_stored_table()
        && settings::covers(table.format())
        && !table.is_system_catalog()
        && !build.is_concurrent()
        && is_large(table)
}

/// A build of fewer rows is over before its setting up has paid.
fn is_large(table: Relation<'_>) -> bool {
    let least = LEAST_BATCHES * settings::min_rows();
    // The planner takes a new table to have ten pages.
    u64::from(table.block_count()) * MAX_TUPLES_PER_PAGE as u64 > least
        && table.estimated_rows() >= least as f64
}

pub fn allowed(build: &IndexBuild<'_>) -> Allowed {
    let at_fault = |is_so: bool| is_so.then(|| build.index.name());
    enabled()?;
    Kind::BuildSetting.unless(settings::BUILD_INDEXES.get())?;
    Kind::BuildKey.if_any(at_fault(!build.order().format.is_guessable()))?;
    ownership::is_unowned(build.table.public_oid(), Kind::BuildElsewhere, &build.index.name())
}

/// How many threads may sort, if the cluster has places for them. Like workers, they are for a table of
/// some size, which may name their number.
pub fn threads(build: &IndexBuild<'_>) -> usize {
    let size = u64::from(build.table.block_count()) * PAGE_SIZE as u64;
    let by_size = if size >= session::min_parallel_table_scan_size() { usize::MAX } else { 0 };
    let wanted = build.table.parallel_workers().unwrap_or(by_size);
    if settings::PARALLEL.get() { wanted.min(workers::most_for_build()) } else { 0 }
}
