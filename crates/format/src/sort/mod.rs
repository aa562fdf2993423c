//! Sorting by an order that is dear to ask: by a cheap guess first, which that order then proves.
//!
//! A right guess leaves one comparison for each item. A wrong one costs only time, and at worst that
//! of a merge sort.

mod guessing;
mod mending;
mod search;
mod words;

use std::cmp::Ordering;

use guessing::sort_by_guess;
use mending::mend;
pub use search::{partition_point, partition_point_near};
pub(crate) use words::sort_words;

use crate::memory;
use crate::team::Team;

/// So many items are fetched into the processor's cache side by side.
const LOOK_AHEAD: usize = 32;

/// What any thread can tell of the items, which go by their numbers.
pub trait Guesses: Sync {
    /// Appends bytes that probably sort as the item does. It may stop once there are `limit`.
    fn guess(&self, item: u32, limit: usize, out: &mut Vec<u8>);

    /// Whether two are equal at a glance.
    fn are_same(&self, a: u32, b: u32) -> bool;

    /// What orders equal items.
    fn rank(&self, item: u32) -> u64;

    /// Reads any byte of the item.
    fn touch(&self, item: u32) -> u8;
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

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn shrink_to(&mut self, count: usize) {
        self.0.shrink_to(count);
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// With the most that a sort takes.
    #[inline]
    pub fn memory(&self) -> usize {
        self.count() * (size_of::<u128>() + size_of::<u64>())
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
    pub fn touch_ahead(&self, place: usize, guesses: &impl Guesses) {
        touch_ahead(&self.0, place, guesses);
    }

    /// Puts them in the order of their guesses, for [`Self::mend`] to prove.
    pub fn guess(&mut self, guesses: &impl Guesses, team: Team) {
        sort_by_guess(&mut self.0, guesses, team);
    }

    /// Sorts them, quickly if they are in a few sorted runs. Only the calling thread calls `compare`.
    pub fn mend(
        &mut self,
        guesses: &impl Guesses,
        compare: impl Fn(u32, u32) -> Ordering,
        team: Team,
    ) {
        mend(&mut self.0, guesses, compare, team);
    }

    /// Sorts them by numbers whose order is true wherever they differ.
    pub fn sort_abbreviated(
        &mut self,
        abbreviate: impl Fn(u32) -> u64,
        guesses: &impl Guesses,
        compare: impl Fn(u32, u32) -> Ordering,
        team: Team,
    ) {
        sort_by_number(&mut self.0, abbreviate, team);
        let mut previous = None;
        for tied in self.0.chunk_by_mut(|a, b| *a >> 32 == *b >> 32) {
            (team.check_for_cancel)();
            if tied.len() > 1 {
                mend(tied, guesses, &compare, team);
            }
            let first = tied[0] as u32;
            tied[0] = previous.map_or(first.into(), |previous| above(previous, first));
            previous = tied.last().map(|&word| word as u32);
        }
    }

    /// For guesses that have only brought together the items that `are_alike`: numbers order each large group.
    pub fn order_groups(
        &mut self,
        are_alike: impl Fn(u32, u32) -> bool,
        number: impl Fn(u32) -> u64,
        team: Team,
    ) {
        const LEAST_GROUP: usize = 6;
        let spans = self.0.windows(LEAST_GROUP).step_by(self.count() / 64 + 1);
        let alike = spans.clone().filter(|it| are_alike(it[0] as u32, it[LEAST_GROUP - 1] as u32));
        // Finding the groups would not pay.
        if 2 * alike.count() < spans.len() {
            return;
        }
        let mut rest = &mut self.0[..];
        while let Some(&first) = rest.first() {
            (team.check_for_cancel)();
            let end =
                partition_point(1..rest.len(), 1, |n| are_alike(first as u32, rest[n] as u32));
            let group = rest.split_off_mut(..end).expect("it is so long");
            if group.len() >= LEAST_GROUP {
                sort_by_number(group, &number, team);
            }
        }
    }

    /// For items in sorted runs: whether the guesses agree with nearly all of some pairs of neighbours.
    pub fn follow_guesses(&self, guesses: &impl Guesses) -> bool {
        let guess = |word: u128| {
            let mut bytes = Vec::new();
            guesses.guess(word as u32, usize::MAX, &mut bytes);
            bytes
        };
        let pairs = self.0.windows(2).step_by(self.count() / 64 + 16);
        let most_wrong = pairs.len() / 16;
        let mut wrong = pairs.filter(|it| {
            !guesses.are_same(it[0] as u32, it[1] as u32) && guess(it[0]) >= guess(it[1])
        });
        wrong.nth(most_wrong).is_none()
    }

    /// Whether they seem to have come in order: some pairs of neighbours have, and so have those pairs.
    pub fn seem_sorted(&self, compare: impl Fn(u32, u32) -> Ordering) -> bool {
        let sample = self.0.chunks(self.count() / 64 + 32).flat_map(|part| part.iter().take(2));
        sample.is_sorted_by(|&&a, &&b| compare(a as u32, b as u32).is_le())
    }

    /// Whether nearly all of some pairs of neighbours are in order.
    pub fn seem_right(&self, compare: impl Fn(u32, u32) -> Ordering) -> bool {
        are_nearly_all_right(self.0.windows(2).step_by(self.count() / 256 + 4), compare)
    }

    /// Whether the guesses put nearly all of a sample in their true order.
    pub fn are_guessed_well(
        &self,
        guesses: &impl Guesses,
        compare: impl Fn(u32, u32) -> Ordering,
    ) -> bool {
        let mut sample = Vec::from_iter(self.0.iter().step_by(self.count() / 256 + 4).copied());
        sort_by_guess(&mut sample, guesses, Team::ALONE);
        are_nearly_all_right(sample.windows(2), compare)
    }
}

fn are_nearly_all_right<'a>(
    pairs: impl ExactSizeIterator<Item = &'a [u128]>,
    compare: impl Fn(u32, u32) -> Ordering,
) -> bool {
    let most_wrong = pairs.len() / 16;
    pairs.filter(|it| compare(it[0] as u32, it[1] as u32).is_gt()).nth(most_wrong).is_none()
}

fn sort_by_number(words: &mut [u128], number: impl Fn(u32) -> u64, team: Team) {
    for word in &mut *words {
        (team.check_for_cancel)();
        *word = u128::from(number(*word as u32)) << 32 | u128::from(*word as u32);
    }
    sort_words(words, team);
}

/// With no call, and a word at a time.
#[inline(always)]
pub(crate) fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let mut common = 0;
    for (&a, &b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        match u64::from_le_bytes(a) ^ u64::from_le_bytes(b) {
            0 => common += 8,
            difference => return common + difference.trailing_zeros() as usize / 8,
        }
    }
    common + a[common..].iter().zip(&b[common..]).take_while(|(a, b)| a == b).count()
}

/// It fits 64 bits.
fn above(previous: u32, item: u32) -> u128 {
    u128::from(previous + 1) << 32 | u128::from(item)
}

/// Call for each place below `count` in turn. `touch` reads a little of what is at a place.
#[inline(always)]
pub(crate) fn touch_each_ahead(place: usize, count: usize, touch: impl Fn(usize) -> u8) {
    if place.is_multiple_of(LOOK_AHEAD) {
        let next = (place..count).take(LOOK_AHEAD);
        std::hint::black_box(next.fold(0, |all, place| all ^ touch(place)));
    }
}

#[inline]
fn touch_ahead(words: &[u128], place: usize, guesses: &impl Guesses) {
    touch_each_ahead(place, words.len(), |place| guesses.touch(words[place] as u32));
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    struct Strings {
        keys: Vec<Vec<u8>>,
        guesses: Vec<Vec<u8>>,
    }

    impl Guesses for Strings {
        fn guess(&self, item: u32, limit: usize, out: &mut Vec<u8>) {
            out.extend(self.guesses[item as usize].iter().take(limit));
        }

        fn are_same(&self, a: u32, b: u32) -> bool {
            self.keys[a as usize] == self.keys[b as usize]
        }

        fn rank(&self, item: u32) -> u64 {
            item.reverse_bits().into()
        }

        fn touch(&self, _: u32) -> u8 {
            0
        }
    }

    /// Returns how many comparisons it took.
    fn check(keys: Vec<Vec<u8>>, guess: impl Fn(usize, &[u8]) -> Vec<u8>) -> usize {
        let guesses = keys.iter().enumerate().map(|(n, key)| guess(n, key)).collect();
        let (order, mut items, comparisons) =
            (Strings { keys, guesses }, Items::default(), Cell::new(0));
        let mut expected = Vec::from_iter(0..order.keys.len() as u32);
        expected.iter().for_each(|&item| items.push(item));
        expected.sort_by_key(|&item| (&order.keys[item as usize], order.rank(item)));
        let compare = |a: u32, b: u32| {
            comparisons.update(|count| count + 1);
            order.keys[a as usize].cmp(&order.keys[b as usize])
        };
        let team = Team { threads: 2, ..Team::ALONE };
        items.guess(&order, team);
        items.mend(&order, compare, team);
        assert_eq!(Vec::from_iter((0..items.count()).map(|place| items.get(place))), expected);
        for place in (1..items.count()).filter(|&place| items.is_above_previous(place)) {
            assert_ne!(
                order.keys[expected[place - 1] as usize],
                order.keys[expected[place] as usize]
            );
        }
        comparisons.get()
    }

    #[test]
    fn threads_share_long_and_short_ties() {
        let key = |n: u32| {
            let (hash, common) = (n.wrapping_mul(0x9E37_79B9), [0, 20, 40][n as usize % 3]);
            let rest = format!("{}", hash % [7, 5000, u32::MAX][n as usize / 3 % 3]);
            [vec![b'x'; common], rest.into_bytes()].concat()
        };
        assert!(check((0..100_000).map(key).collect(), |_, key| key.to_vec()) <= 100_000);
    }

    #[test]
    fn prefixes_of_every_length_are_skipped() {
        let key = |n: u32| {
            let hash = n.wrapping_mul(0x9E37_79B9);
            [vec![b'x'; hash as usize % 2000], hash.to_string().into_bytes()].concat()
        };
        assert!(check((0..5000).map(key).collect(), |_, key| key.to_vec()) <= 5000);
    }

    #[test]
    fn no_guess_takes_little_more_than_a_merge_sort() {
        let key = |n: u64| (n * n % 1_000_003 * n % 65_521).to_be_bytes().to_vec();
        assert!(check((0..1 << 14).map(key).collect(), |_, _| Vec::new()) <= 14 << 14);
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
