//! Commands that call the access method, and use a row's TID as soon as it returns.

use super::reason::{Kind, Reason};
use super::search::Search;
use super::volatile;
use crate::pg::Relation;
use crate::pg::nodes::tree::Node;
use crate::pg::sys::session;

/// Ask for each batch: CREATE INDEX CONCURRENTLY does not wait for us before it adds an index.
/// The reason takes catalog lookups, so it is made only if wanted.
pub fn for_copy_batch(table: Relation<'_>) -> Option<impl FnOnce() -> Reason> {
    // A sibling partition's BEFORE trigger expects to see what COPY has handed over.
    (table.may_have_indexes() || table.may_have_triggers() || table.is_partition()).then_some(
        move || Kind::CopyNeedsTids.because_of(table.first_index().or(table.insert_trigger())),
    )
}

/// A check would see only the batches that the server has handed over, and we hold those back.
pub fn for_copy_checks(table: Relation<'_>) -> Option<Reason> {
    volatile::any_reader(volatile::parts_of(table))
}

/// For a COPY that has chosen to insert its rows singly.
pub fn for_copy_row(table: Relation<'_>) -> Reason {
    Kind::CopyRowByRow.because_of(table.before_row_insert_trigger())
}

/// Ask for each row, as for [`for_copy_batch`].
pub fn for_apply(table: Relation<'_>, is_loaded_late: bool) -> Option<Reason> {
    if table.may_have_indexes() {
        Some(Kind::ApplyIndex.because_of(table.first_index()))
    } else if let Some(trigger) = table.replica_insert_trigger() {
        Some(Kind::ApplyTrigger.because_of(trigger))
    } else if session::is_parallel_apply_worker() {
        Some(Kind::ApplyParallel.into())
    } else {
        is_loaded_late.then(|| Kind::ApplyLoadedLate.into())
    }
}

/// A change to a table of another access method could overtake the held rows unnoticed.
pub fn for_applied_order(table: Relation<'_>, has_only_our_tables: fn() -> bool) -> Option<Reason> {
    (table.is_decoded() && !has_only_our_tables()).then(|| Kind::ApplyDecoded.into())
}

/// For the changes of an apply worker that have not come through the access method.
pub fn for_applied_rows() -> Reason {
    Kind::ApplyOther.into()
}

/// For a query whose plan we have not seen.
pub fn for_expressions(query: Option<Node<'_>>) -> Option<Reason> {
    volatile::beyond_the_net(Search::expressions(query))
}
