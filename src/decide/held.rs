//! Commands that call the access method, and use a row's TID as soon as it returns.

use super::code::search::Search;
use super::code::volatile;
use super::{Allowed, Kind, Reason};
use crate::pg::{Format, Relation, StoredTree, version};

/// Ask for each batch of a COPY: CREATE INDEX CONCURRENTLY does not wait for us before it adds an
/// index. The reason takes catalog lookups, so it is made only if wanted.
pub fn copy_batch(table: Relation<'_>) -> Result<(), impl FnOnce() -> Reason> {
    // A sibling partition's BEFORE trigger expects to see what COPY has handed over.
    match table.may_have_indexes() || table.may_have_triggers() || table.is_partition() {
        true => Err(move || {
            Kind::CopyNeedsTids.because_of(table.first_index().or(table.insert_trigger()))
        }),
        false => Ok(()),
    }
}

/// A check would see only the batches that the server has handed over, and we hold those back.
pub fn copy_checks(table: Relation<'_>) -> Allowed {
    volatile::no_reader(volatile::parts_of(table))
}

/// Ask for each applied row, since an index can arrive at any time.
pub fn applied_row(table: Relation<'_>, is_loaded_late: bool) -> Allowed {
    if table.may_have_indexes() {
        return Err(Kind::ApplyIndex.because_of(table.first_index()));
    }
    Kind::ApplyTrigger.if_any(table.replica_insert_trigger())?;
    Kind::ApplyParallel.unless(!version::is_parallel_apply_worker())?;
    Kind::ApplyLoadedLate.unless(!is_loaded_late)
}

/// A change to a table of another access method could overtake the held rows unnoticed.
pub fn applied_order(table: Relation<'_>, has_only_our_tables: fn() -> bool) -> Allowed {
    Kind::ApplyDecoded.unless(!table.is_decoded() || has_only_our_tables())
}

/// For a query whose plan we have not seen.
pub fn unseen_query(query: StoredTree) -> Allowed {
    volatile::beyond_the_net(Search::stored([query]))
}

/// Why an apply worker's changes to a table came to no load.
pub fn unheld_changes(table: Relation<'_>, has_inserts: bool) -> Reason {
    match applied_row(table, false) {
        _ if !has_inserts => Kind::ApplyChange.into(),
        Err(reason) => reason,
        Ok(()) if table.format() == Format::Bulkheap => Kind::FewRows.into(),
        Ok(()) => Kind::ApplyOther.into(),
    }
}
