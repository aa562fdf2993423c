//! Sorting by an order that is dear to ask: by a cheap guess first, which that order then proves.
//!
//! A right guess leaves one comparison for each item. A wrong one costs only time, and at worst that
//! of a merge sort.

use std::cmp::Ordering::{self, Greater, Less};
use std::ops::Range;

use crate::memory;

/// No more are sorted between two checks for a cancel.
const SORTED_AT_ONCE: usize = 1 << 20;
/// The bytes of a guess that fit a word beside the item's number.
const CHUNK_SIZE: usize = 12;
/// Items that are still tied after so many rounds are left to the true order.
const ROUNDS: usize = 16;
/// So many items are fetched into the processor's cache side by side.
const LOOK_AHEAD: usize = 32;

/// Items go by their numbers.
pub trait Order {
    /// Appends bytes that probably sort as the item does. It may stop once there are `limit`.
    fn guess(&self, item: u32, limit: usize, out: &mut Vec<u8>);

    fn compare(&self, a: u32, b: u32) -> Ordering;

    /// Reads any byte of the item.
    fn touch(&self, item: u32) -> u8;

    fn check_for_cancel(&self);
}

/// Each word has an item's number in its lowest bits. Above that is a chunk of its guess, and in the end
/// the item that it was found to be greater than.
#[derive(Default)]
pub struct Items(Vec<u128>);

impl Items {
    #[inline]
    pub fn push(&mut self, item: u32) {
        memory::push(&mut self.0, item.into());
    }

    pub fn pop_if(&mut self, is_wanted: impl FnOnce(u32) -> bool) -> Option<u32> {
        self.0.pop_if(|word| is_wanted(*word as u32)).map(|word| word as u32)
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn memory(&self) -> usize {
        size_of_val(&self.0[..])
    }

    #[inline]
    pub fn get(&self, place: usize) -> u32 {
        self.0[place] as u32
    }

    /// Whether the sort has seen that it does not equal the item before it.
    #[inline]
    pub fn is_above_previous(&self, place: usize) -> bool {
        self.0[place] == above(self.get(place - 1), self.get(place))
    }

    /// Call for each place in turn, to have the items there fetched in time.
    #[inline]
    pub fn touch_ahead(&self, place: usize, order: &impl Order) {
        touch_ahead(&self.0, place, order);
    }

    /// Equal items end in the order of their numbers.
    pub fn sort(&mut self, order: &impl Order) {
        sort_by_guess(&mut self.0, order, (0, ROUNDS), &mut Vec::new());
        mend(&mut self.0, order);
    }
}

fn above(previous: u32, item: u32) -> u128 {
    1 << 64 | u128::from(previous) << 32 | u128::from(item)
}

/// `sort_unstable`, in pieces.
pub(crate) fn sort_words<T: Ord>(words: &mut [T], check_for_cancel: &mut impl FnMut()) {
    check_for_cancel();
    if words.len() <= SORTED_AT_ONCE {
        words.sort_unstable();
    } else {
        let (low, _, high) = words.select_nth_unstable(words.len() / 2);
        sort_words(low, check_for_cancel);
        sort_words(high, check_for_cancel);
    }
}

#[inline]
fn touch_ahead(words: &[u128], place: usize, order: &impl Order) {
    if place.is_multiple_of(LOOK_AHEAD) {
        order.check_for_cancel();
        let next = words[place..].iter().take(LOOK_AHEAD);
        std::hint::black_box(next.fold(0, |all, &word| all ^ order.touch(word as u32)));
    }
}

/// The items' guesses have their first `depth` bytes in common.
fn sort_by_guess(
    words: &mut [u128],
    order: &impl Order,
    (depth, rounds): (usize, usize),
    bytes: &mut Vec<u8>,
) {
    let (count, mut goes_on) = (words.len(), false);
    for place in 0..count {
        touch_ahead(words, place, order);
        let item = words[place] as u32;
        bytes.clear();
        order.guess(item, depth + CHUNK_SIZE + 1, bytes);
        goes_on |= bytes.len() > depth + CHUNK_SIZE;
        bytes.extend_from_slice(&[0; 16]);
        let chunk = bytes.get(depth..).and_then(<[u8]>::first_chunk).unwrap_or(&[0; 16]);
        words[place] = u128::from_be_bytes(*chunk) >> 32 << 32 | u128::from(item);
    }
    sort_words(words, &mut || order.check_for_cancel());
    let ties = words.chunk_by_mut(|a, b| *a >> 32 == *b >> 32).filter(|tied| tied.len() > 1);
    for tied in ties.take_while(|_| goes_on && rounds > 0) {
        let next = match tied.len() == count {
            true => first_difference(tied, order, bytes),
            false => Some(depth + CHUNK_SIZE),
        };
        next.inspect(|&depth| sort_by_guess(tied, order, (depth, rounds - 1), bytes));
    }
}

/// `None` if all have the same guess.
fn first_difference(words: &[u128], order: &impl Order, bytes: &mut Vec<u8>) -> Option<usize> {
    bytes.clear();
    order.guess(words[0] as u32, usize::MAX, bytes);
    let (first, mut least) = (bytes.clone(), None::<usize>);
    for place in 1..words.len() {
        touch_ahead(words, place, order);
        bytes.clear();
        let limit = least.unwrap_or(usize::MAX);
        order.guess(words[place] as u32, limit, bytes);
        let common = first.iter().zip(&*bytes).take_while(|(a, b)| a == b).count();
        if common < first.len().max(bytes.len()) {
            least = Some(common.min(limit));
        }
    }
    least
}

/// Compares each item with the next, and merges the runs that are in order.
fn mend(words: &mut [u128], order: &impl Order) {
    let is_less = |a: u128, b: u128| {
        order.check_for_cancel();
        let (a, b) = (a as u32, b as u32);
        order.compare(a, b).then(a.cmp(&b)) == Less
    };
    // Where each run starts. Like the bits of a counter, they hold ever fewer of the runs that were found.
    let (mut starts, mut found, mut merged) = (vec![0], 0usize, Vec::new());
    words.first_mut().into_iter().for_each(|word| *word = (*word as u32).into());
    for end in 1..=words.len() {
        touch_ahead(words, end, order);
        let is_last = end == words.len();
        if !is_last {
            let (previous, item) = (words[end - 1] as u32, words[end] as u32);
            let result = order.compare(previous, item);
            words[end] = if result == Less { above(previous, item) } else { item.into() };
            if result.then(previous.cmp(&item)) != Greater {
                continue;
            }
        }
        found += 1;
        for _ in 0..if is_last { starts.len() - 1 } else { found.trailing_zeros() as usize } {
            let (middle, start) = (starts.pop().expect("two runs"), starts[starts.len() - 1]);
            merge(&mut words[start..end], middle - start, &mut merged, is_less);
        }
        starts.push(end);
    }
}

/// Takes few comparisons where the two runs overlap little, or where one is short.
fn merge(
    words: &mut [u128],
    middle: usize,
    merged: &mut Vec<u128>,
    is_less: impl Fn(u128, u128) -> bool,
) {
    let (left, right) = words.split_at(middle);
    let start = middle - partition_point(0..middle, 1, |n| is_less(right[0], left[middle - 1 - n]));
    let end = partition_point(0..right.len(), 1, |n| is_less(right[n], left[middle - 1]));
    let (mut short, mut long) = (&left[start..], &right[..end]);
    merged.clear();
    memory::reserve(merged, short.len() + long.len());
    while !short.is_empty() && !long.is_empty() {
        if short.len() > long.len() {
            (short, long) = (long, short);
        }
        let step = long.len() / short.len();
        // A whole step at a time, since a growing one would waste comparisons on runs that alternate.
        if is_less(long[step - 1], short[0]) {
            merged.extend_from_slice(long.split_off(..step).expect("it has a step"));
        } else {
            let before = long[..step - 1].partition_point(|&word| is_less(word, short[0]));
            merged.extend_from_slice(long.split_off(..before).expect("it has a step"));
            merged.extend(short.split_off_first());
        }
    }
    merged.extend(short.iter().chain(long));
    words[start..][..merged.len()].copy_from_slice(merged);
}

/// The first of `range` that is not `is_before`. It is expected about `step` from the start.
#[inline(always)]
pub fn partition_point(
    range: Range<usize>,
    step: usize,
    mut is_before: impl FnMut(usize) -> bool,
) -> usize {
    let (Range { start: mut low, end: mut high }, mut step) = (range, step.max(1));
    while low + step <= high {
        if !is_before(low + step - 1) {
            high = low + step - 1;
            break;
        }
        low += step;
        step *= 2;
    }
    while low < high {
        let middle = low + (high - low) / 2;
        if is_before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}

/// The same where it is expected at `guess`, which two questions then prove.
#[inline(always)]
pub fn partition_point_near(
    range: Range<usize>,
    guess: usize,
    mut is_before: impl FnMut(usize) -> bool,
) -> usize {
    if guess > range.start && !is_before(guess - 1) {
        partition_point(range.start..guess - 1, range.len(), is_before)
    } else {
        partition_point(guess..range.end, 1, is_before)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    struct Strings {
        keys: Vec<Vec<u8>>,
        guesses: Vec<Vec<u8>>,
        comparisons: Cell<usize>,
    }

    impl Order for Strings {
        fn guess(&self, item: u32, limit: usize, out: &mut Vec<u8>) {
            out.extend(self.guesses[item as usize].iter().take(limit));
        }

        fn compare(&self, a: u32, b: u32) -> Ordering {
            self.comparisons.update(|count| count + 1);
            self.keys[a as usize].cmp(&self.keys[b as usize])
        }

        fn touch(&self, _: u32) -> u8 {
            0
        }

        fn check_for_cancel(&self) {}
    }

    /// Returns how many comparisons it took.
    fn check(keys: Vec<Vec<u8>>, guess: impl Fn(usize, &[u8]) -> Vec<u8>) -> usize {
        let guesses = keys.iter().enumerate().map(|(n, key)| guess(n, key)).collect();
        let (order, mut items) =
            (Strings { keys, guesses, comparisons: 0.into() }, Items::default());
        let mut expected = Vec::from_iter(0..order.keys.len() as u32);
        expected.iter().for_each(|&item| items.push(item));
        expected.sort_by_key(|&item| &order.keys[item as usize]);
        items.sort(&order);
        assert_eq!(Vec::from_iter((0..items.count()).map(|place| items.get(place))), expected);
        for place in (1..items.count()).filter(|&place| items.is_above_previous(place)) {
            assert_ne!(
                order.keys[expected[place - 1] as usize],
                order.keys[expected[place] as usize]
            );
        }
        order.comparisons.get()
    }

    fn keys() -> impl Strategy<Value = Vec<Vec<u8>>> {
        let key =
            (prop::sample::select(&[0, 11, 12, 13, 300]), prop::collection::vec(1..4u8, 0..30));
        prop::collection::vec(
            key.prop_map(|(common, rest)| [vec![2; common], rest].concat()),
            0..600,
        )
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_right_guess_takes_one_comparison_for_each_item(keys in keys()) {
            let count = keys.len();
            prop_assert!(check(keys, |_, key| key.to_vec()) <= count);
        }

        #[test]
        fn any_guess_gives_the_true_order(keys in keys(), wrong in 1..50usize) {
            let count = keys.len();
            let guess = |n: usize, key: &[u8]| match n % wrong {
                0 => key.iter().rev().copied().collect(),
                _ => key.to_vec(),
            };
            prop_assert!(check(keys, guess) <= count * (count.max(1).ilog2() as usize + 4));
        }
    }
}
