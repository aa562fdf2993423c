//! Putting sorted entries into one B-tree.

mod keys;

use bitvec::vec::BitVec;
pub use keys::packed_keys;

use crate::btree::{
    Batch, Change, HeapTid, IndexTuple, MAX_TUPLE_SIZE, Planner, Position, SortedEntries,
};
use crate::memory;
use crate::page::PAGE_SIZE;
use crate::pg::access::nbtree::{Btree, LockedLeaf};
use crate::pg::commands::copy_lines::Lines;

/// After so many equal keys that were no duplicates, we stop looking before stock does.
const MAX_HARMLESS_KEYS: usize = 64;
/// The most entries that go to stock in a row, while leaves keep taking none from us.
const MAX_BACKOFF: usize = 64;
/// Like stock, we split a leaf once deleting old versions frees less of it than this.
const MIN_FREED: usize = PAGE_SIZE / 24;

/// The rows of one merge.
pub struct Rows<'a, 'q> {
    pub tids: &'a [HeapTid],
    pub lines: &'a Lines<'q>,
    /// The earliest row that is known to fail. It and all later ones are left to be inserted in
    /// input order, so that the error is the one that stock would raise.
    pub first_bad: Position,
}

/// Deletes old row versions from full leaves. Where none are dead, as after a VACUUM, that is a
/// tenth of a statement's time, so it tries ever fewer leaves until one has some.
#[derive(Default)]
struct Deleter {
    fruitless_leaves: usize,
    to_skip: usize,
}

impl Deleter {
    /// A pass reads six heap pages at most. Stock makes one each time that a leaf is full, which it
    /// is several times before it splits.
    const PASSES: usize = 4;
    const MOST_SKIPPED: usize = 15;

    /// Returns the bytes freed.
    fn try_on(&mut self, leaf: &mut LockedLeaf<'_>) -> usize {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return 0;
        }
        let passes = (0..Self::PASSES).map(|_| leaf.delete_old_versions());
        let freed = passes.take_while(|&freed| freed > 0).sum();
        self.fruitless_leaves = if freed > 0 { 0 } else { self.fruitless_leaves + 1 };
        self.to_skip = (self.fruitless_leaves / 16).min(Self::MOST_SKIPPED);
        freed
    }
}

/// Merges `entries`, but for those whose positions it sets in `left_out`.
pub fn merge(
    tree: &Btree<'_>,
    entries: &impl SortedEntries,
    rows: &mut Rows<'_, '_>,
    left_out: &mut BitVec,
) {
    let mut batch = Batch { entries, tids: rows.tids, limit: rows.first_bad };
    let (mut planner, mut bytes) = (Planner::new(tree.options), Vec::new());
    let (mut next, mut harmless_keys) = (0, 0);
    let (mut backoff, mut for_stock) = (0, 0);
    let (mut may_free_space, mut deleter) = (tree.options.has_versions, Deleter::default());
    while next < entries.len() {
        pgrx::check_for_interrupts!();
        let position = entries.position(next);
        bytes.clear();
        batch.write(next, &mut bytes);
        let tuple = IndexTuple(&bytes);
        if position >= batch.limit || bytes.len() > MAX_TUPLE_SIZE {
            batch.limit = batch.limit.min(position);
            left_out.set(position as usize, true);
            next += 1;
            continue;
        }
        rows.lines.blame(position as usize);
        if for_stock > 0 {
            tree.insert(tuple);
            (next, for_stock) = (next + 1, for_stock - 1);
            continue;
        }

        let mut leaf = tree.lock_leaf(tuple);
        let (may_split, is_image_due) = (leaf.may_split(), leaf.is_image_due());
        let merged = match planner.plan(&batch, next, leaf.page(), may_split, is_image_due) {
            Change::Insert(tuples) => {
                leaf.insert(&tuples);
                tuples.len()
            }
            Change::Few(count) => {
                leaf.release();
                for_stock = count;
                continue;
            }
            Change::Replace(count, image) => {
                leaf.replace(image);
                count
            }
            Change::Split(count, split) => {
                let freed = if may_free_space { deleter.try_on(&mut leaf) } else { 0 };
                if freed > 0 {
                    may_free_space = freed >= MIN_FREED;
                    leaf.release();
                    continue;
                }
                // A TID whose deletion freed nothing comes back. VACUUM has not seen it gone.
                count * usize::from(leaf.split(split))
            }
            Change::None(equal) => {
                let mut is_duplicate = false;
                if let Some(offset) = equal
                    && tree.options.must_be_unique(tuple)
                    && harmless_keys < MAX_HARMLESS_KEYS
                {
                    is_duplicate =
                        leaf.page().tuple(offset).heap_tids().any(|row| tree.is_surely_live(row));
                    harmless_keys += usize::from(!is_duplicate);
                }
                leaf.release();
                if is_duplicate {
                    batch.limit = position;
                    continue;
                }
                0
            }
        };
        // Stock waits here for another loader of the key, with no leaf locked.
        backoff = if merged == 0 { (2 * backoff).clamp(1, MAX_BACKOFF) } else { 0 };
        (next, for_stock) = (next + merged, backoff);
        may_free_space = tree.options.has_versions;
    }
    rows.first_bad = batch.limit;
}

/// For entries that should all be able to go in.
pub fn merge_all(tree: &Btree<'_>, entries: &impl SortedEntries, tids: &[HeapTid]) {
    let (mut left_out, limit) = (memory::bits(false, tids.len()), Position::MAX);
    merge(
        tree,
        entries,
        &mut Rows { tids, lines: &Lines::default(), first_bad: limit },
        &mut left_out,
    );
    // Only an index that has duplicates already leaves any out. The server reports them.
    if left_out.any() {
        let mut bytes = Vec::new();
        for entry in (0..tids.len()).filter(|&entry| left_out[entries.position(entry) as usize]) {
            bytes.clear();
            Batch { entries, tids, limit }.write(entry, &mut bytes);
            tree.insert(IndexTuple(&bytes));
        }
    }
}
