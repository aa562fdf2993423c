//! The entries of any other B-tree, which the server's own sort puts in order.

use super::merge::merge;
use crate::btree::Position;
use crate::index::{IndexBatch, Rows};
use crate::pg::IndexValues;
use crate::pg::access::nbtree::Btree;
use crate::pg::access::tuplesort::{IndexTuples, Tuplesort};

/// What the server's sort takes for a tuple besides its bytes.
const SORT_OVERHEAD: usize = 32;

pub struct Sorted<'q> {
    tree: Btree<'q>,
    /// A sort takes too much memory to keep one for each partition, so entries wait here.
    waiting: IndexTuples<'q>,
    sort: Option<Tuplesort<'q>>,
}

impl<'q> Sorted<'q> {
    pub fn new(tree: Btree<'q>) -> Self {
        Self { tree, waiting: IndexTuples::new(tree), sort: None }
    }
}

impl IndexBatch for Sorted<'_> {
    fn fixed_size(&self) -> Option<usize> {
        None
    }

    fn push(&mut self, values: &IndexValues<'_>, position: Position) -> bool {
        self.tree.expect_versions(values.is_unchanged);
        self.waiting.push(values, position)
    }

    fn push_for_merge(&mut self, values: &IndexValues<'_>, position: Position) {
        self.sort.get_or_insert_with(|| Tuplesort::new(self.tree)).push(values, position);
    }

    fn forget(&mut self, position: Position) {
        self.waiting.forget(position);
    }

    fn memory(&self) -> usize {
        let (count, size) = self.waiting.size();
        2 * size + count * SORT_OVERHEAD + self.sort.as_ref().map_or(0, Tuplesort::memory)
    }

    fn merge(&mut self, rows: &mut Rows<'_, '_>) -> bool {
        let mut sort = self.sort.take().unwrap_or_else(|| Tuplesort::new(self.tree));
        sort.push_all(std::mem::replace(&mut self.waiting, IndexTuples::new(self.tree)));
        merge(&self.tree, &sort.sort(), rows);
        false
    }
}
