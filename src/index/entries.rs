//! The entries that the server has made for one B-tree, and that wait for a merge.
//!
//! None of them can fail. One that is too large is refused at once, and in a unique index each
//! belongs to a row's new version with the old key. The old version's entry keeps other
//! transactions from taking that key meanwhile.

use crate::btree::{HeapTid, MAX_ROWS, PackedKeys, with_packed};
use crate::memory;
use crate::merge::{merge_all, packed_keys};
use crate::pg::Tid;
use crate::pg::access::aminsert::NewEntry;
use crate::pg::access::nbtree::Btree;
use crate::pg::access::tuplesort::IndexTuples;

/// What the server's sort takes for a tuple besides its bytes.
const SORT_OVERHEAD: usize = 32;

enum Keys {
    Packed(PackedKeys),
    Tuples(IndexTuples),
}

pub struct Entries<'q> {
    tree: Btree<'q>,
    keys: Keys,
    /// By position.
    tids: Vec<HeapTid>,
}

impl<'q> Entries<'q> {
    pub fn new(mut tree: Btree<'q>) -> Self {
        tree.options.has_versions = tree.options.is_unique;
        let keys = packed_keys(&tree).map_or(Keys::Tuples(IndexTuples::default()), Keys::Packed);
        Self { tree, keys, tids: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.tids.is_empty()
    }

    /// Returns the bytes that it takes until the merge. `None` if it must be inserted at once.
    #[inline]
    pub fn push(&mut self, entry: &NewEntry<'_>) -> Option<usize> {
        if self.tids.len() == MAX_ROWS {
            return None;
        }
        let size = match &mut self.keys {
            Keys::Packed(keys) => {
                let columns = entry.columns();
                keys.push(|column, half| columns.key_part(column, half));
                keys.width()
            }
            Keys::Tuples(tuples) => 2 * tuples.push_entry(&self.tree, entry)? + SORT_OVERHEAD,
        };
        memory::push(&mut self.tids, HeapTid::new(entry.tid.block, entry.tid.offset));
        self.tree.options.has_versions |= entry.is_unchanged;
        Some((size + size_of::<HeapTid>()) * 9 / 8)
    }

    /// Drops the latest entry if it is that of a row that is being killed. VACUUM could give the
    /// row's place to another before the merge.
    pub fn forget(&mut self, killed: Tid) {
        if self.tids.pop_if(|last| *last == HeapTid::new(killed.block, killed.offset)).is_some() {
            match &mut self.keys {
                Keys::Packed(keys) => keys.pop(),
                Keys::Tuples(tuples) => tuples.pop(),
            }
        }
    }

    pub fn merge(&mut self) {
        let (tree, tids) = (self.tree, std::mem::take(&mut self.tids));
        match &mut self.keys {
            _ if tids.is_empty() => {}
            Keys::Packed(keys) => {
                keys.sort(|| {
                    pgrx::check_for_interrupts!();
                });
                with_packed!(&*keys, keys => merge_all(&tree, keys, &tids));
                keys.clear();
            }
            Keys::Tuples(tuples) => merge_all(&tree, &std::mem::take(tuples).sort(tree), &tids),
        }
    }
}
