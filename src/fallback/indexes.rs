//! Indexes whose entries must go in one at a time.

use super::reason::{Kind, Reason};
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
        return Err(Kind::OtherAccessMethod.into());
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
