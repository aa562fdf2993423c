//! Batching a B-tree: its entries are sorted, and merged in a leaf at a time.

mod merge;
mod packed;
mod tuples;
mod unique;

pub use unique::{Placed, UniqueKeys};

use super::{NewBatch, Unfit};
use crate::pg::access::nbtree::Btree;
use crate::pg::catalog;
use crate::pg::{OpenIndex, Relation};

pub fn begin<'q>(index: OpenIndex<'q>, table: Relation<'q>) -> NewBatch<'q> {
    let tree = Btree::of(index, table).ok_or(Unfit::Method)?;
    let order = tree.order();
    match packed::Packed::new(tree, &order.format) {
        Some(packed) => Ok(Box::new(packed)),
        None if order.functions().all(catalog::functions::is_machine_code) => {
            Ok(Box::new(tuples::Tuples::new(tree, order)))
        }
        None => Err(Unfit::Function),
    }
}
