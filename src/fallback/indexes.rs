//! Indexes whose entries must go in one at a time.

use super::for_storage;
use super::inert::is_inert;
use super::reason::{Kind, Reason};
use super::search::Search;
use crate::pg::access::index::OpenIndex;
use crate::pg::access::nbtree::Btree;
use crate::pg::catalog::{self, Function};
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::{Format, Slot, VarlenaColumns};
use crate::settings;

/// When an index gets a row's entry.
pub enum Timing<'q> {
    Merged(Btree<'q>),
    /// From the server, in the order of the rows.
    AfterMerge,
    /// From the server, as the row is stored.
    AtOnce,
}

/// Each index that takes entries, in order.
pub type BatchedIndexes<'q> = Vec<(OpenIndex<'q>, Timing<'q>)>;

/// Also returns why the first of those that are not merged is not. `claims_at_once` is the reason
/// from [`for_late_claims`].
pub fn for_indexes<'q>(
    result: ResultRelInfo<'q>,
    claims_at_once: Option<&Reason>,
) -> (BatchedIndexes<'q>, Option<Reason>) {
    let ready: Vec<_> = result.indexes().filter(|index| index.is_ready()).collect();
    let last_claim = ready.iter().rposition(|index| index.claims_keys());
    let (mut first_reason, mut follows_stock_check) = (None, false);
    let decide = |(place, index): (usize, OpenIndex<'q>)| {
        // A row that fails in two indexes must be reported for the first.
        let precedes_claim =
            Some(place) <= last_claim && index.can_fail() && !index.is_deferrable();
        let timing = match claims_at_once.filter(|_| precedes_claim) {
            Some(reason) => Err((Timing::AtOnce, reason.kind.because_of(index.name()))),
            None => as_btree(result, index, follows_stock_check).map_err(|reason| {
                follows_stock_check |= index.is_unique()
                    || index.is_exclusion()
                    || index.expressions().next().is_some();
                (Timing::AfterMerge, reason)
            }),
        };
        let note = |(timing, reason)| {
            first_reason.get_or_insert(reason);
            timing
        };
        (index, timing.map_or_else(note, Timing::Merged))
    };
    let indexes = ready.into_iter().enumerate().map(decide).collect();
    (indexes, first_reason)
}

/// Why a table's keys must now be claimed as each row is stored. `is_overtaken`: the rows that a
/// MERGE inserts come in short runs, between rows that it locks.
pub fn for_late_claims(result: ResultRelInfo<'_>, is_overtaken: bool) -> Option<Reason> {
    if is_overtaken {
        Some(Kind::MergeOrder.into())
    } else {
        result.table().has_other_writers().then(|| Kind::IndexOtherWriter.into())
    }
}

/// The indexed values whose form could decide whether a row is refused as too long.
///
/// Stock's entry has a value as it came. Ours has it as the table stores it, which may be
/// compressed where that was not, or the reverse.
pub struct LongKeys(VarlenaColumns);

impl LongKeys {
    /// Up to this, the values fit a B-tree in any form, with 32 columns of any other type.
    const MOST_BYTES: usize = 2000;

    pub fn of(result: ResultRelInfo<'_>) -> Self {
        let columns: Vec<_> = result.indexes().flat_map(OpenIndex::copied_columns).collect();
        Self(VarlenaColumns::among(result.table(), |column| columns.contains(&column)))
    }

    #[inline(always)]
    pub fn are_in(&self, row: &mut Slot<'_>) -> bool {
        !self.0.is_empty() && row.raw_size_of(&self.0) > Self::MOST_BYTES
    }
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
    if follows_stock_check && index.can_fail() {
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
