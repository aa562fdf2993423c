//! Putting items in the order of their guesses, a few bytes at a time.

use super::words::{JOB_SIZE, sort_words};
use super::{Guesses, LOOK_AHEAD, common_prefix, touch_ahead};
use crate::team::Team;

/// The bytes of a guess that fit a word beside the item's number.
const CHUNK_SIZE: usize = 12;
/// The true order settles the ties that are left after so many.
const MOST_ROUNDS: usize = 24;

/// One look at the guesses of some items.
#[derive(Clone, Copy)]
struct Round<'a> {
    number: usize,
    /// So many bytes they all have in common.
    depth: usize,
    /// The guess of one of them. Each chunk then starts where its item parts from that one, which skips
    /// prefixes of any length.
    pivot: Option<&'a [u8]>,
}

impl Round<'_> {
    /// After a pivot, the first bytes of a chunk tell where it starts, and on which side.
    const PLACE_SIZE: usize = 2;

    /// Returns a word with no item, and whether the guess goes on after its chunk.
    #[inline(always)]
    fn chunk(self, item: u32, guesses: &impl Guesses, bytes: &mut Vec<u8>) -> (u128, bool) {
        let from = |start: usize, bytes: &mut Vec<u8>| {
            bytes.extend_from_slice(&[0; 16]);
            u128::from_be_bytes(
                *bytes.get(start..).and_then(<[u8]>::first_chunk).unwrap_or(&[0; 16]),
            )
        };
        let Some(pivot) = self.pivot else {
            bytes.clear();
            guesses.guess(item, self.depth + CHUNK_SIZE + 1, bytes);
            let goes_on = bytes.len() > self.depth + CHUNK_SIZE;
            return (from(self.depth, bytes), goes_on);
        };
        let mut limit = self.depth + 4 * CHUNK_SIZE;
        let start = loop {
            bytes.clear();
            guesses.guess(item, limit, bytes);
            let start = common_prefix(bytes, pivot);
            if bytes.len() < limit || start + CHUNK_SIZE < limit {
                break start;
            }
            limit *= 4;
        };
        let goes_on = bytes.len() > start + CHUNK_SIZE - Self::PLACE_SIZE;
        let place = start.min(i16::MAX as usize) as u16;
        let place = if bytes.get(start) > pivot.get(start) { !place } else { place };
        (u128::from(place) << 112 | from(start, bytes) >> 16, goes_on)
    }

    /// What the items that tie with this word have in common.
    fn depth_of(self, word: u128) -> usize {
        let place = (word >> 112) as u16;
        match self.pivot {
            Some(_) => usize::from(place.min(!place)) + CHUNK_SIZE - Self::PLACE_SIZE,
            None => self.depth + CHUNK_SIZE,
        }
    }

    /// Gives each word its chunk. Returns whether any guess goes on after that.
    fn fill(self, words: &mut [u128], guesses: &impl Guesses, bytes: &mut Vec<u8>) -> bool {
        let mut any_goes_on = false;
        for place in 0..words.len() {
            touch_ahead(words, place, guesses);
            let item = words[place] as u32;
            let (chunk, goes_on) = self.chunk(item, guesses, bytes);
            words[place] = chunk >> 32 << 32 | u128::from(item);
            any_goes_on |= goes_on;
        }
        any_goes_on
    }
}

pub(super) fn sort_by_guess(words: &mut [u128], guesses: &impl Guesses, team: Team) {
    sort_from(words, guesses, Round { number: 0, depth: 0, pivot: None }, team, &mut Vec::new());
}

fn are_tied(a: &u128, b: &u128) -> bool {
    *a >> 32 == *b >> 32
}

fn sort_from(
    words: &mut [u128],
    guesses: &impl Guesses,
    round: Round<'_>,
    team: Team,
    bytes: &mut Vec<u8>,
) {
    let count = words.len();
    let mut goes_on = count <= JOB_SIZE && round.fill(words, guesses, bytes);
    if count > JOB_SIZE {
        let mut answers = vec![false; count.div_ceil(JOB_SIZE)];
        team.share(words.chunks_mut(JOB_SIZE).zip(&mut answers).collect(), |(words, answer)| {
            *answer = round.fill(words, guesses, &mut Vec::new());
        });
        goes_on = answers.contains(&true);
    }
    sort_words(words, team);
    let untie = |tied: &mut [u128], team, bytes: &mut Vec<u8>| {
        if !goes_on || round.number == MOST_ROUNDS || are_all_same(tied, guesses, team) {
            return sort_by_rank(tied, guesses, team);
        }
        let is_slow = round.number > 1 || 2 * tied.len() > count;
        let pivot = is_slow.then(|| {
            let mut pivot = Vec::new();
            guesses.guess(tied[tied.len() / 2] as u32, usize::MAX, &mut pivot);
            pivot
        });
        let (number, depth) = (round.number + 1, round.depth_of(tied[0]));
        sort_from(tied, guesses, Round { number, depth, pivot: pivot.as_deref() }, team, bytes);
    };
    let untie_few = |words: &mut [u128], bytes: &mut Vec<u8>| {
        let mut ties = words.chunk_by_mut(are_tied).filter(|tied| tied.len() > 1);
        // The items of several ties are fetched side by side.
        while let Some(first) = ties.next() {
            let mut next: [_; LOOK_AHEAD / 2] = std::array::from_fn(|_| ties.next());
            let firsts = next.iter().flatten().flat_map(|tied| &tied[..2]);
            std::hint::black_box(firsts.fold(0, |all, &word| all ^ guesses.touch(word as u32)));
            untie(first, Team::ALONE, bytes);
            next.iter_mut().flatten().for_each(|tied| untie(tied, Team::ALONE, bytes));
        }
    };
    if count <= JOB_SIZE {
        return untie_few(words, bytes);
    }
    // A long tie is work for the whole team. Short ones are gathered into jobs.
    let (mut jobs, mut rest) = (Vec::new(), words);
    while let Some(&last) = rest.get(JOB_SIZE).or(rest.last()) {
        let start = rest.partition_point(|word| *word < last && !are_tied(word, &last));
        let length = rest[start..].partition_point(|word| are_tied(word, &last));
        let is_long = length > JOB_SIZE;
        jobs.extend(rest.split_off_mut(..if is_long { start } else { start + length }));
        if is_long {
            untie(rest.split_off_mut(..length).expect("it is so long"), team, bytes);
        }
    }
    team.share(jobs, |words| untie_few(words, &mut Vec::new()));
}

/// Call for each place in turn.
#[inline]
fn look_ahead(words: &[u128], place: usize, guesses: &impl Guesses, team: Team) {
    if (place + 1).is_multiple_of(JOB_SIZE) {
        (team.check_for_cancel)();
    }
    touch_ahead(words, place, guesses);
}

fn are_all_same(words: &[u128], guesses: &impl Guesses, team: Team) -> bool {
    (1..words.len()).all(|place| {
        look_ahead(words, place, guesses, team);
        guesses.are_same(words[0] as u32, words[place] as u32)
    })
}

fn sort_by_rank(words: &mut [u128], guesses: &impl Guesses, team: Team) {
    for place in 0..words.len() {
        look_ahead(words, place, guesses, team);
        let item = words[place] as u32;
        words[place] = u128::from(guesses.rank(item)) << 32 | u128::from(item);
    }
    sort_words(words, team);
}
