//! The B-trees whose keys can be packed into integers.

use pgrx::pg_sys;

use crate::btree::{KeyColumn, KeyKind, PackedKeys};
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

/// `None` unless every column is a key of a built-in type of fixed width.
pub fn packed_keys(tree: &Btree<'_>) -> Option<PackedKeys> {
    if tree.index.table_columns().len() > tree.options.key_columns {
        return None;
    }
    PackedKeys::new(&tree.orders().iter().map(key_column).collect::<Option<Vec<_>>>()?)
}
