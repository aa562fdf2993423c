//! Commands that call the access method, and use a row's TID as soon as it returns.

use super::code::search::Search;
use super::code::volatile;
use super::{Allowed, Kind, Reason};
use crate::pg::{Relation, StoredTree};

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

/// For a query whose plan we have not seen.
pub fn unseen_query(query: StoredTree) -> Allowed {
    volatile::beyond_the_net(Search::stored([query]))
}
