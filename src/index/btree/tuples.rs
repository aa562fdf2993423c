//! The entries of any other B-tree, as index tuples.

use super::merge::merge;
use crate::btree::build::Entries;
use crate::btree::{self, MAX_TUPLE_SIZE, Position, SortedEntries};
use crate::index::{IndexBatch, Rows, with_team_for};
use crate::pg::IndexValues;
use crate::pg::access::key_order::KeyOrder;
use crate::pg::access::nbtree::Btree;

pub struct Tuples<'q> {
    tree: Btree<'q>,
    tuples: btree::Tuples<KeyOrder<'q>>,
}

impl<'q> Tuples<'q> {
    pub fn new(tree: Btree<'q>, order: KeyOrder<'q>) -> Self {
        Self { tree, tuples: btree::Tuples::new(order) }
    }

    /// Returns the tuple's size.
    fn add(&mut self, values: &IndexValues<'_>, position: Position) -> usize {
        self.tuples.push(position.into(), |order, out| order.write_tuple(values, out))
    }
}

impl IndexBatch for Tuples<'_> {
    fn fixed_size(&self) -> Option<usize> {
        None
    }

    fn push(&mut self, values: &IndexValues<'_>, position: Position) -> bool {
        self.tree.expect_versions(values.is_unchanged);
        let fits = self.add(values, position) <= MAX_TUPLE_SIZE;
        if !fits {
            self.forget(position);
        }
        fits
    }

    fn push_for_merge(&mut self, values: &IndexValues<'_>, position: Position) {
        self.add(values, position);
    }

    fn forget(&mut self, position: Position) {
        self.tuples.forget(position);
    }

    fn memory(&self) -> usize {
        self.tuples.memory()
    }

    fn merge(&mut self, rows: &mut Rows<'_, '_>) -> bool {
        with_team_for(self.tuples.len(), |team| self.tuples.sort(team));
        merge(&self.tree, &self.tuples, rows);
        self.tuples.free();
        false
    }
}
