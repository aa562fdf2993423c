//! Batching a B-tree: its entries are sorted, and merged in a leaf at a time.

mod merge;
mod packed;
mod sorted;

use super::{NewBatch, Unfit};
use crate::pg::access::nbtree::Btree;
use crate::pg::catalog;
use crate::pg::{Function, OpenIndex, Relation};

pub fn begin<'q>(index: OpenIndex<'q>, table: Relation<'q>) -> NewBatch<'q> {
    let tree = Btree::of(index, table).ok_or(Unfit::Method)?;
    let is_compiled = |function| {
        catalog::is_built_in(function)
            || Function::of(function).is_some_and(|it| it.symbol.is_some())
    };
    match packed::Packed::new(tree) {
        Some(packed) => Ok(Box::new(packed)),
        None if tree.orders().iter().all(|order| is_compiled(order.function)) => {
            Ok(Box::new(sorted::Sorted::new(tree)))
        }
        None => Err(Unfit::Function),
    }
}
