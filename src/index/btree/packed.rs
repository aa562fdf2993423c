//! The entries of a B-tree whose keys can be packed into integers.

use pgrx::pg_sys;

use super::merge::merge;
use crate::btree::{KeyColumn, KeyKind, PackedKeys, Position, with_packed};
use crate::index::{IndexBatch, Rows};
use crate::pg::IndexValues;
use crate::pg::access::nbtree::{Btree, Order};

fn key_column(order: &Order) -> Option<KeyColumn> {
    use pg_sys::*;
    let kind = match order.function.to_u32() {
        F_BTBOOLCMP => KeyKind::Unsigned(1),
        F_BTINT2CMP => KeyKind::Signed(2),
        F_BTINT4CMP | F_DATE_CMP => KeyKind::Signed(4),
        F_BTOIDCMP => KeyKind::Unsigned(4),
        F_BTINT8CMP | F_TIME_CMP | F_TIMESTAMP_CMP | F_TIMESTAMPTZ_CMP => KeyKind::Signed(8),
        F_UUID_CMP => KeyKind::Uuid,
        _ => return None,
    };
    Some(KeyColumn {
        kind,
        is_descending: order.is_descending,
        has_nulls_first: order.has_nulls_first,
    })
}

pub struct Packed<'q> {
    tree: Btree<'q>,
    keys: PackedKeys,
}

impl<'q> Packed<'q> {
    /// `None` unless every column is a key of a built-in type of fixed width.
    pub fn new(tree: Btree<'q>) -> Option<Self> {
        let columns: Vec<_> = tree.orders().iter().map(key_column).collect::<Option<_>>()?;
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
        let was_sorted = self.keys.sort(|| {
            pgrx::check_for_interrupts!();
        });
        with_packed!(&self.keys, keys => merge(&self.tree, keys, rows));
        self.keys.clear();
        was_sorted
    }
}
