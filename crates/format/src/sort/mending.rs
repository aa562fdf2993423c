//! Proving an order that is nearly right, and mending the rest.

use std::cmp::Ordering::{self, Greater, Less};

use super::{Guesses, LOOK_AHEAD, above, partition_point, touch_ahead};
use crate::memory;
use crate::team::Team;

/// Compares each item with the next, and merges the runs that are in order.
pub(super) fn mend(
    words: &mut [u128],
    guesses: &impl Guesses,
    compare: impl Fn(u32, u32) -> Ordering,
    team: Team,
) {
    let by_rank = |a, b| guesses.rank(a).cmp(&guesses.rank(b));
    let is_less = |a: u128, b: u128| {
        (team.check_for_cancel)();
        let (a, b) = (a as u32, b as u32);
        compare(a, b).then_with(|| by_rank(a, b)) == Less
    };
    // Where each run starts. Like the bits of a counter, they hold ever fewer of the runs that were found.
    let (mut starts, mut found, mut merged) = (vec![0], 0usize, Vec::new());
    words.first_mut().into_iter().for_each(|word| *word = (*word as u32).into());
    for end in 1..=words.len() {
        if end.is_multiple_of(LOOK_AHEAD) {
            (team.check_for_cancel)();
        }
        touch_ahead(words, end, guesses);
        let is_last = end == words.len();
        if !is_last {
            let (previous, item) = (words[end - 1] as u32, words[end] as u32);
            let result = compare(previous, item);
            words[end] = if result == Less { above(previous, item) } else { item.into() };
            if result.then_with(|| by_rank(previous, item)) != Greater {
                continue;
            }
        }
        found += 1;
        for _ in 0..if is_last { starts.len() - 1 } else { found.trailing_zeros() as usize } {
            let (middle, start) = (starts.pop().expect("two runs"), starts[starts.len() - 1]);
            // Short runs throughout are those of no order at all, where a search for the overlap is wasted.
            let overlap_wholly = end < 4 * found && end - start <= 256;
            merge(&mut words[start..end], middle - start, overlap_wholly, &mut merged, is_less);
        }
        starts.push(end);
    }
}

/// Takes few comparisons where the two runs overlap little, or where one is short. The first of the right
/// run is less than the last of the left one.
fn merge(
    words: &mut [u128],
    middle: usize,
    overlap_wholly: bool,
    merged: &mut Vec<u64>,
    is_less: impl Fn(u128, u128) -> bool,
) {
    let (left, right) = words.split_at(middle);
    let (mut start, mut short, mut long, mut first, mut last) = (0, left, right, None, None);
    if !overlap_wholly {
        start = middle - partition_point(1..middle, 1, |n| is_less(right[0], left[middle - 1 - n]));
        let end = partition_point(1..right.len(), 1, |n| is_less(right[n], left[middle - 1]));
        (short, long) = (&left[start..middle - 1], &right[1..end]);
        (first, last) = (right.first(), left.last());
    }
    merged.clear();
    memory::reserve(merged, short.len() + long.len() + 2);
    merged.extend(first.map(|&word| word as u64));
    let mut take = |words: &[u128]| merged.extend(words.iter().map(|&word| word as u64));
    while !short.is_empty() && !long.is_empty() {
        if short.len() > long.len() {
            (short, long) = (long, short);
        }
        let step = long.len() / short.len();
        // A whole step at a time, since a growing one would waste comparisons on runs that alternate.
        if is_less(long[step - 1], short[0]) {
            take(long.split_off(..step).expect("it has a step"));
        } else {
            let before = long[..step - 1].partition_point(|&word| is_less(word, short[0]));
            take(long.split_off(..before).expect("it has a step"));
            take(short.split_off(..1).expect("it is not empty"));
        }
    }
    take(short);
    take(long);
    merged.extend(last.map(|&word| word as u64));
    words[start..].iter_mut().zip(merged).for_each(|(word, merged)| *word = (*merged).into());
}
