//! Putting sorted entries into one B-tree.

use crate::btree::{Batch, Change, IndexTuple, MAX_TUPLE_SIZE, Planner, SortedEntries};
use crate::index::Rows;
use crate::page::PAGE_SIZE;
use crate::pg::access::descent::Path;
use crate::pg::access::nbtree::{Btree, LockedLeaf};

/// After so many equal keys that were no duplicates, we stop looking before stock does.
const MAX_HARMLESS_KEYS: usize = 64;
/// The most entries that go to stock in a row, while leaves keep taking none from us.
const MAX_BACKOFF: usize = 64;
/// Where leaves take more entries, the next one's first often lies before all its tuples, which then cannot
/// prove that it is the right leaf.
const MOST_SPARSE: usize = 32;
/// Like stock, we deduplicate a leaf once deleting old versions frees less of it than this, and split it
/// only once that frees nothing.
const MIN_FREED: usize = PAGE_SIZE / 24;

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
    fn try_on(&mut self, leaf: &mut LockedLeaf<'_>, is_unique: bool) -> usize {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return 0;
        }
        let mut freed = if is_unique { leaf.delete_dead_versions() } else { 0 };
        // This also finds rows that were deleted, and so share their key with no other.
        if freed == 0 {
            let passes = (0..Self::PASSES).map(|_| leaf.delete_old_versions(PAGE_SIZE / 2));
            freed = passes.take_while(|&freed| freed > 0).sum();
        }
        self.fruitless_leaves = if freed > 0 { 0 } else { self.fruitless_leaves + 1 };
        self.to_skip = (self.fruitless_leaves / 16).min(Self::MOST_SKIPPED);
        freed
    }
}

/// Locks one leaf at a time, and waits for other transactions only while it holds none.
pub fn merge(tree: &Btree<'_>, entries: &impl SortedEntries, rows: &mut Rows<'_, '_>) {
    let mut batch =
        Batch { entries, options: tree.options(), tids: rows.tids, limit: rows.first_bad };
    let (mut planner, mut path, mut bytes) = (Planner::default(), Path::default(), Vec::new());
    let mut is_sparse = true;
    let (mut next, mut harmless_keys) = (0, 0);
    let (mut backoff, mut for_stock) = (0, 0);
    let (mut has_freed_little, mut deleter) = (false, Deleter::default());
    while next < entries.len() {
        pgrx::check_for_interrupts!();
        let position = entries.position(next);
        bytes.clear();
        batch.write(next, &mut bytes);
        let (tuple, is_version) =
            (IndexTuple(&bytes), rows.versions.get(position as usize) == Some(&true));
        if position >= batch.limit || bytes.len() > MAX_TUPLE_SIZE {
            batch.limit = batch.limit.min(position);
            match &mut rows.left_out {
                Some(left_out) => left_out.set(position as usize, true),
                None => tree.insert(tuple, is_version),
            }
            next += 1;
            continue;
        }
        rows.lines.blame(position as usize);
        if for_stock > 0 {
            tree.insert(tuple, is_version);
            (next, for_stock) = (next + 1, for_stock - 1);
            continue;
        }

        let mut leaf = tree.lock_leaf(tuple, is_sparse.then_some((&batch, next)), &mut path);
        let facts = leaf.facts();
        let change = planner.plan(&batch, next, leaf.page(), facts);
        if matches!(change, Change::None(None)) && !facts.is_proven {
            leaf.release();
            path.guesses.note_miss();
            is_sparse = false;
            continue;
        }
        // Stock deletes old versions before it deduplicates or splits.
        let is_unique = tree.options().is_unique;
        let lacks_room = match change {
            Change::Split(..) | Change::Replace { is_full: true, .. } => true,
            Change::Full => is_unique && !leaf.page().has_dead_tuples(),
            _ => false,
        };
        let is_split = matches!(change, Change::Split(..));
        if batch.options.has_versions
            && (is_split || !has_freed_little)
            && lacks_room
            && let freed @ 1.. = deleter.try_on(&mut leaf, is_unique)
        {
            has_freed_little = freed < MIN_FREED;
            leaf.release();
            continue;
        }
        // An image brings back any TID whose deletion freed no byte. The leaf has stayed locked, so
        // VACUUM has not seen it gone.
        let merged = match change {
            Change::Insert(tuples) => {
                leaf.insert(&tuples);
                tuples.len()
            }
            Change::Few(count) => {
                leaf.release();
                for_stock = count;
                continue;
            }
            Change::Replace { count, image, .. } => {
                leaf.replace(image);
                count
            }
            Change::Split(count, split) => count * usize::from(leaf.split(split)),
            // Stock would read the heap again for dead versions, each time that the leaf is full.
            Change::Full if is_unique && lacks_room && is_version => {
                leaf.release();
                tree.insert_among_live_versions(tuple);
                1
            }
            Change::Full => {
                leaf.release();
                0
            }
            Change::None(equal) => {
                let mut is_duplicate = false;
                if let Some(offset) = equal
                    && tree.options().must_be_unique(tuple)
                    && harmless_keys < MAX_HARMLESS_KEYS
                {
                    is_duplicate =
                        leaf.page().tuple(offset).heap_tids().any(|row| leaf.is_surely_live(row));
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
        (next, for_stock, is_sparse) = (next + merged, backoff, merged <= MOST_SPARSE);
        has_freed_little = false;
    }
    rows.first_bad = batch.limit;
}
