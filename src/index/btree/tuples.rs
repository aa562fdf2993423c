//! The entries of any other B-tree, as index tuples.

use std::cmp::Ordering;

use super::merge::merge;
use crate::btree::{HeapTid, IndexTuple, MAX_TUPLE_SIZE, Position, SortedEntries};
use crate::index::{IndexBatch, Rows};
use crate::pg::IndexValues;
use crate::pg::access::key_order::KeyOrder;
use crate::pg::access::nbtree::Btree;
use crate::sort::{Items, Order};

/// A tuple's number is where it starts, in such units.
const WORD_SIZE: usize = 8;

pub struct Tuples<'q> {
    tree: Btree<'q>,
    order: KeyOrder<'q>,
    is_guessable: bool,
    /// Each tuple has its position in place of a TID.
    bytes: Vec<u8>,
    items: Items,
}

#[inline]
fn tuple_in(bytes: &[u8], item: u32) -> IndexTuple<'_> {
    IndexTuple::first_of(&bytes[item as usize * WORD_SIZE..])
}

#[inline]
fn position_in(tuple: IndexTuple<'_>) -> Position {
    tuple.downlink()
}

impl<'q> Tuples<'q> {
    pub fn new(tree: Btree<'q>, order: KeyOrder<'q>) -> Self {
        let is_guessable = order.format.is_guessable();
        Self { tree, order, is_guessable, bytes: Vec::new(), items: Items::default() }
    }

    #[inline]
    fn get(&self, entry: usize) -> IndexTuple<'_> {
        tuple_in(&self.bytes, self.items.get(entry))
    }
}

impl IndexBatch for Tuples<'_> {
    fn fixed_size(&self) -> Option<usize> {
        None
    }

    fn push(&mut self, values: &IndexValues<'_>, position: Position) -> bool {
        self.tree.expect_versions(values.is_unchanged);
        let start = self.bytes.len();
        self.push_for_merge(values, position);
        let fits = self.bytes.len() - start <= MAX_TUPLE_SIZE;
        if !fits {
            self.forget(position);
        }
        fits
    }

    fn push_for_merge(&mut self, values: &IndexValues<'_>, position: Position) {
        let start = self.bytes.len();
        self.order.write_tuple(values, &mut self.bytes);
        HeapTid::new(position, 1).write(&mut self.bytes[start..]);
        self.items.push((start / WORD_SIZE) as u32);
    }

    fn forget(&mut self, position: Position) {
        if let Some(item) =
            self.items.pop_if(|item| position_in(tuple_in(&self.bytes, item)) == position)
        {
            self.bytes.truncate(item as usize * WORD_SIZE);
        }
    }

    fn memory(&self) -> usize {
        // Mending a sort may take its items once more.
        self.bytes.len() + 2 * self.items.memory()
    }

    fn merge(&mut self, rows: &mut Rows<'_, '_>) -> bool {
        let mut items = std::mem::take(&mut self.items);
        items.sort(self);
        self.items = items;
        merge(&self.tree, self, rows);
        (self.bytes, self.items) = Default::default();
        false
    }
}

impl Order for Tuples<'_> {
    #[inline]
    fn guess(&self, item: u32, limit: usize, out: &mut Vec<u8>) {
        self.order.format.write_guess(tuple_in(&self.bytes, item), limit, out);
    }

    #[inline]
    fn compare(&self, a: u32, b: u32) -> Ordering {
        self.order.compare(tuple_in(&self.bytes, a), tuple_in(&self.bytes, b))
    }

    #[inline]
    fn touch(&self, item: u32) -> u8 {
        tuple_in(&self.bytes, item).0.last().copied().unwrap_or(0)
    }

    #[inline]
    fn check_for_cancel(&self) {
        pgrx::check_for_interrupts!();
    }
}

impl SortedEntries for Tuples<'_> {
    fn has_guesses(&self) -> bool {
        self.is_guessable
    }

    fn len(&self) -> usize {
        self.items.count()
    }

    #[inline]
    fn position(&self, entry: usize) -> Position {
        position_in(self.get(entry))
    }

    #[inline]
    fn write(&self, entry: usize, out: &mut Vec<u8>) {
        self.items.touch_ahead(entry, self);
        out.extend_from_slice(self.get(entry).0);
    }

    fn compare(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        self.order.compare(self.get(entry), other)
    }

    fn guess(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        match self.is_guessable {
            true => self.order.format.guess(self.order.format.values(self.get(entry)), other),
            false => SortedEntries::compare(self, entry, other),
        }
    }

    fn has_key_of_previous(&self, entry: usize) -> bool {
        !self.items.is_above_previous(entry)
            && SortedEntries::compare(self, entry, self.get(entry - 1)).is_eq()
    }
}
