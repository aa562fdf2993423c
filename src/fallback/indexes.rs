//! Indexes whose entries must go in one at a time.

use super::for_storage;
use super::inert::is_inert;
use super::reason::{Kind, Reason};
use super::search::Search;
use crate::pg::Format;
use crate::pg::access::index::OpenIndex;
use crate::pg::access::nbtree::Btree;
use crate::pg::catalog::{self, Function};
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::settings;

/// Each index that takes entries, in order, as a B-tree if it can be batched.
pub type BatchedIndexes<'q> = Vec<(OpenIndex<'q>, Option<Btree<'q>>)>;

/// Also returns why the first of the others cannot be.
pub fn for_indexes<'q>(result: ResultRelInfo<'q>) -> (BatchedIndexes<'q>, Option<Reason>) {
    let (mut first_reason, mut follows_stock_check) = (None, false);
    let decide = |index: OpenIndex<'q>| {
        let tree = as_btree(result, index, follows_stock_check);
        follows_stock_check |= tree.is_err()
            && (index.is_unique() || index.is_exclusion() || index.expressions().next().is_some());
        (index, tree.map_err(|reason| _ = first_reason.get_or_insert(reason)).ok())
    };
    let indexes = result.indexes().filter(|index| index.is_ready()).map(decide).collect();
    (indexes, first_reason)
}

fn as_btree<'q>(
    result: ResultRelInfo<'q>,
    index: OpenIndex<'q>,
    follows_stock_check: bool,
) -> Result<Btree<'q>, Reason> {
    let because = |kind: Kind| kind.because_of(index.name());
    if !settings::BATCH_INDEXES.get() {
        return Err(Kind::IndexSetting.into());
    }
    if result.table().format() == Format::Other {
        return Err(for_storage(result.table()));
    }
    if index.is_exclusion() || index.is_deferrable() {
        return Err(because(Kind::IndexConstraint));
    }
    let tree = Btree::of(index, result.table()).ok_or_else(|| because(Kind::IndexMethod))?;
    let is_compiled = |function| {
        catalog::is_built_in(function)
            || Function::of(function).is_some_and(|it| it.symbol.is_some())
    };
    if !tree.orders().iter().all(|order| is_compiled(order.function)) {
        return Err(because(Kind::IndexFunction));
    }
    // It is merged before the unbatched indexes get their entries. A row that fails in both must be
    // reported for the first.
    let can_fail =
        index.is_unique() || index.has_variable_length() || index.expressions().next().is_some();
    if follows_stock_check && can_fail {
        return Err(because(Kind::IndexOrder));
    }
    Ok(tree)
}

/// How the entries that the server makes for an index can wait.
pub struct Waits<'q> {
    pub tree: Btree<'q>,
    /// In a unique index, only if their row is a new version that keeps these columns.
    pub kept: Option<Vec<usize>>,
}

type EachIndex<'q> = Vec<(OpenIndex<'q>, Result<Waits<'q>, Reason>)>;

/// For a table whose rows are stored one at a time. An error is for all its indexes.
pub fn for_entries<'q>(result: ResultRelInfo<'q>) -> Result<EachIndex<'q>, Reason> {
    // Its conflict kills a speculative row with no sign to us.
    if let Some(arbiter) = result.arbiters().find(|index| index.is_exclusion()) {
        return Err(Kind::IndexConstraint.because_of(arbiter.name()));
    }
    let arbiters: Vec<_> = result.arbiters().map(OpenIndex::oid).collect();
    let decide = |index: OpenIndex<'q>| {
        let tree = as_btree(result, index, false)?;
        if arbiters.contains(&index.oid()) {
            return Err(Kind::IndexArbiter.because_of(index.name()));
        }
        if !index.is_unique() {
            return Ok(Waits { tree, kept: None });
        }
        // While an index is being built, the old version may lack its entry.
        let is_sure =
            index.is_valid() && Search::expressions(index.expressions()).all(|it| is_inert(&it));
        let kept = index.key_columns().filter(|_| is_sure).ok_or_else(|| for_new_key(index))?;
        Ok(Waits { tree, kept: Some(kept) })
    };
    Ok(result
        .indexes()
        .filter(|index| index.is_ready())
        .map(|index| (index, decide(index)))
        .collect())
}

pub fn for_new_key(index: OpenIndex<'_>) -> Reason {
    Kind::IndexNewKey.because_of(index.name())
}
