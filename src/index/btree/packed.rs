//! The entries of a B-tree whose keys can be packed into integers.

use super::merge::merge;
use crate::btree::{KeyFormat, PackedKeys, Position, with_packed};
use crate::index::{IndexBatch, Rows, with_team_for};
use crate::pg::IndexValues;
use crate::pg::access::nbtree::Btree;

pub struct Packed<'q> {
    tree: Btree<'q>,
    keys: PackedKeys,
}

impl<'q> Packed<'q> {
    /// `None` unless every column is a key of a built-in type of fixed width.
    pub fn new(tree: Btree<'q>, format: &KeyFormat) -> Option<Self> {
        let columns = format.packed()?;
        let keys = PackedKeys::new(&columns)?;
        (tree.index().table_columns().len() == columns.len()).then_some(Self { tree, keys })
    }
}

impl IndexBatch for Packed<'_> {
    fn fixed_size(&self) -> Option<usize> {
        Some(self.keys.width())
    }

    fn push(&mut self, values: &IndexValues<'_>, position: Position) -> bool {
        self.keys.push(position, |column, half| values.key_part(column, half));
        self.tree.expect_versions(values.is_unchanged);
        true
    }

    fn push_for_merge(&mut self, values: &IndexValues<'_>, position: Position) {
        self.push(values, position);
    }

    fn forget(&mut self, position: Position) {
        self.keys.forget(position);
    }

    fn memory(&self) -> usize {
        self.keys.size()
    }

    fn merge(&mut self, rows: &mut Rows<'_, '_>) -> bool {
        let count = self.keys.size() / self.keys.width();
        let was_sorted = with_team_for(count, |team| self.keys.sort(team));
        with_packed!(&self.keys, keys => merge(&self.tree, keys, rows));
        self.keys.clear();
        was_sorted
    }
}
