//! Entries of any type, as index tuples.

use std::cmp::Ordering;

use super::build::{Entries, Row};
use super::tuple::TID_SIZE;
use super::{IndexTuple, KeyFormat, Position, SortedEntries};
use crate::memory;
use crate::sort::{Guesses, Items};
use crate::team::Team;

/// A tuple's number is where it starts, in such units.
const WORD_SIZE: usize = 8;
/// In the last byte of a record's suffix: its key is greater than that of the record before it.
const IS_ABOVE_PREVIOUS: u8 = 0x80;

/// The true order of an index's tuples.
pub trait TupleOrder {
    fn format(&self) -> &KeyFormat;

    /// By the key columns. `ours` is no pivot.
    fn compare(&self, ours: IndexTuple<'_>, other: IndexTuple<'_>) -> Ordering;

    /// Runs `work` with the server's abbreviated keys for a column, if it has any. Where two differ, their
    /// order is true.
    fn with_abbreviations(
        &self,
        column: usize,
        work: impl FnOnce(&dyn Fn(IndexTuple<'_>) -> u64),
    ) -> bool;
}

/// Each tuple has a *suffix* in place of a TID: a number that names its row, and orders equal keys.
pub struct Tuples<O> {
    order: O,
    is_guessable: bool,
    bytes: Vec<u8>,
    items: Items,
    /// How many sorted runs it has been given.
    runs: usize,
    /// How many tuples start with a compressed value, of which nothing can be guessed.
    compressed: usize,
    /// The memory of its bytes and of its items that it has kept from earlier entries.
    kept: (usize, usize),
}

#[derive(Clone, Copy)]
struct View<'a>(&'a KeyFormat, &'a [u8]);

impl<'a> View<'a> {
    #[inline(always)]
    fn tuple(self, item: u32) -> IndexTuple<'a> {
        IndexTuple::first_of(&self.1[item as usize * WORD_SIZE..])
    }
}

#[inline(always)]
fn suffix_of(tuple: IndexTuple<'_>) -> u64 {
    u64::from_le_bytes(*tuple.0.first_chunk().expect("a header")) & (u64::MAX >> 17)
}

impl Guesses for View<'_> {
    #[inline]
    fn guess(&self, item: u32, limit: usize, out: &mut Vec<u8>) {
        self.0.write_guess(self.tuple(item), limit, out);
    }

    #[inline]
    fn are_same(&self, a: u32, b: u32) -> bool {
        self.tuple(a).has_bytes_of(self.tuple(b))
    }

    #[inline]
    fn rank(&self, item: u32) -> u64 {
        suffix_of(self.tuple(item))
    }

    #[inline]
    fn touch(&self, item: u32) -> u8 {
        self.tuple(item).0.last().copied().unwrap_or(0)
    }
}

impl<O: TupleOrder> Tuples<O> {
    /// With more, their numbers would overflow.
    pub const MOST_MEMORY: usize = 30 << 30;

    pub fn new(order: O) -> Self {
        let (is_guessable, (bytes, items, kept)) =
            (order.format().is_guessable(), Default::default());
        Self { order, is_guessable, bytes, items, runs: 0, compressed: 0, kept }
    }

    #[inline]
    fn view(&self) -> View<'_> {
        View(self.order.format(), &self.bytes)
    }

    #[inline]
    fn get(&self, entry: usize) -> IndexTuple<'_> {
        self.view().tuple(self.items.get(entry))
    }

    /// Adds the tuple that `write` appends, and returns its size.
    #[inline]
    pub fn push(&mut self, suffix: u64, write: impl FnOnce(&O, &mut Vec<u8>)) -> usize {
        let start = self.bytes.len();
        write(&self.order, &mut self.bytes);
        self.bytes[start..][..TID_SIZE].copy_from_slice(&suffix.to_le_bytes()[..TID_SIZE]);
        self.add_item(start)
    }

    /// Returns the size of the tuple that starts there.
    #[inline(always)]
    fn add_item(&mut self, start: usize) -> usize {
        let tuple = IndexTuple::first_of(&self.bytes[start..]);
        self.compressed += usize::from(self.order.format().starts_compressed(tuple));
        self.items.push((start / WORD_SIZE) as u32);
        tuple.0.len()
    }

    /// Takes back the latest entry, if it is of this position.
    pub fn forget(&mut self, position: Position) {
        let view = View(self.order.format(), &self.bytes);
        if let Some(item) = self.items.pop_if(|item| view.rank(item) == position.into()) {
            self.bytes.truncate(item as usize * WORD_SIZE);
        }
    }
}

impl<O: TupleOrder> SortedEntries for Tuples<O> {
    fn has_guesses(&self) -> bool {
        self.is_guessable
    }

    fn len(&self) -> usize {
        self.items.count()
    }

    #[inline]
    fn position(&self, entry: usize) -> Position {
        suffix_of(self.get(entry)) as Position
    }

    #[inline]
    fn write(&self, entry: usize, out: &mut Vec<u8>) {
        self.items.touch_ahead(entry, &self.view());
        out.extend_from_slice(self.get(entry).0);
    }

    fn compare(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        self.order.compare(self.get(entry), other)
    }

    fn guess(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        let format = self.order.format();
        match self.is_guessable {
            true => format.guess(format.values(self.get(entry)), other),
            false => self.compare(entry, other),
        }
    }

    fn has_key_of_previous(&self, entry: usize) -> bool {
        !self.items.is_above_previous(entry) && self.compare(entry, self.get(entry - 1)).is_eq()
    }
}

impl<O: TupleOrder> Entries for Tuples<O> {
    #[inline]
    fn memory(&self) -> usize {
        self.bytes.len().max(self.kept.0) + self.items.memory().max(self.kept.1)
    }

    fn sort(&mut self, team: Team) {
        const LEAST_SAMPLED: usize = 2048;
        let (order, items) = (&self.order, &mut self.items);
        let view = View(order.format(), &self.bytes);
        let compare = |a: u32, b: u32| {
            let (ours, other) = (view.tuple(a), view.tuple(b));
            let is_known = other.0[TID_SIZE - 1] & IS_ABOVE_PREVIOUS != 0
                && ours.0.as_ptr_range().end == other.0.as_ptr();
            if is_known { Ordering::Less } else { order.compare(ours, other) }
        };
        let is_large = items.count() >= LEAST_SAMPLED;
        let is_legible = self.compressed <= items.count() / 256;
        // A guess that is wrong would undo an order that is there already.
        let has_order = match self.runs {
            0 => is_large && items.seem_sorted(compare),
            1 => true,
            _ => !(is_legible && items.follow_guesses(&view)),
        };
        if has_order {
            return items.mend(&view, compare, team);
        }
        // It is the first string whose guesses can be far out.
        let column = view.0.0.iter().position(|field| field.guess.is_string()).unwrap_or(0);
        let may_abbreviate = self.runs == 0 && is_large;
        let is_sorted = may_abbreviate
            && column == 0
            && !(is_legible && items.are_guessed_well(&view, compare))
            && order.with_abbreviations(column, |abbreviate| {
                items.sort_abbreviated(|item| abbreviate(view.tuple(item)), &view, compare, team)
            });
        if is_sorted {
            return;
        }
        items.guess(&view, team);
        if may_abbreviate && column > 0 && !items.seem_right(compare) {
            let leading = |item| view.0.values(view.tuple(item)).take(column);
            order.with_abbreviations(column, |abbreviate| {
                let are_alike = |a, b| leading(a).eq(leading(b));
                items.order_groups(are_alike, |item| abbreviate(view.tuple(item)), team)
            });
        }
        items.mend(&view, compare, team);
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.items.clear();
        (self.runs, self.compressed) = (0, 0);
    }

    /// It gives an eighth back, so that longer or shorter keys can shift the memory between the two.
    fn restart(&mut self) {
        let (size, count) = (self.bytes.len() / 8 * 7, self.items.count() / 8 * 7);
        self.kept = (size, self.items.memory() / 8 * 7);
        self.clear();
        self.bytes.shrink_to(size);
        self.items.shrink_to(count);
    }

    fn free(&mut self) {
        (self.bytes, self.items, self.runs, self.compressed, self.kept) = Default::default();
    }

    #[inline]
    fn row(&self, entry: usize) -> Row {
        Row(suffix_of(self.get(entry)))
    }

    #[inline]
    fn has_bytes_of_previous(&self, entry: usize) -> Option<bool> {
        if self.items.is_above_previous(entry) {
            return Some(false);
        }
        self.items.touch_ahead(entry, &self.view());
        self.get(entry).has_bytes_of(self.get(entry - 1)).then_some(true)
    }

    #[inline]
    fn write_record(&self, entry: usize, out: &mut Vec<u8>) {
        let mark = out.len() + TID_SIZE - 1;
        self.write(entry, out);
        let is_above = entry > 0 && self.items.is_above_previous(entry);
        out[mark] = out[mark] & !IS_ABOVE_PREVIOUS | if is_above { IS_ABOVE_PREVIOUS } else { 0 };
    }

    #[inline]
    fn record_size(bytes: &[u8]) -> usize {
        IndexTuple(bytes).size()
    }

    fn compare_records(&self, a: &[u8], b: &[u8]) -> Ordering {
        let (a, b) = (IndexTuple(a), IndexTuple(b));
        self.order.compare(a, b).then(suffix_of(a).cmp(&suffix_of(b)))
    }

    fn add_run(&mut self, records: &[u8]) {
        let mut at = self.bytes.len();
        memory::extend(&mut self.bytes, records);
        // What lies before it now is of another run.
        self.bytes[at + TID_SIZE - 1] &= !IS_ABOVE_PREVIOUS;
        while at < self.bytes.len() {
            at += self.add_item(at);
        }
        self.runs += 1;
    }
}
