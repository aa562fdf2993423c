//! Putting items in the order of their guesses, a few bytes at a time.

use super::words::{JOB_SIZE, sort_words};
use super::{Guesses, touch_ahead};
use crate::team::Team;

/// The bytes of a guess that fit a word beside the item's number.
const CHUNK_SIZE: usize = 12;

/// What some items' guesses have in common.
#[derive(Clone, Copy)]
struct Depth {
    bytes: usize,
    rounds: usize,
}

pub(super) fn sort_by_guess(words: &mut [u128], guesses: &impl Guesses, team: Team) {
    sort_from(words, guesses, Depth { bytes: 0, rounds: 0 }, team, &mut Vec::new());
}

fn are_tied(a: &u128, b: &u128) -> bool {
    *a >> 32 == *b >> 32
}

/// Gives each word its chunk. Returns whether any guess goes on after that.
fn fill(words: &mut [u128], guesses: &impl Guesses, start: usize, bytes: &mut Vec<u8>) -> bool {
    let mut goes_on = false;
    for place in 0..words.len() {
        touch_ahead(words, place, guesses);
        let item = words[place] as u32;
        bytes.clear();
        guesses.guess(item, start + CHUNK_SIZE + 1, bytes);
        goes_on |= bytes.len() > start + CHUNK_SIZE;
        bytes.extend_from_slice(&[0; 16]);
        let chunk = bytes.get(start..).and_then(<[u8]>::first_chunk).unwrap_or(&[0; 16]);
        words[place] = u128::from_be_bytes(*chunk) >> 32 << 32 | u128::from(item);
    }
    goes_on
}

fn sort_from(
    words: &mut [u128],
    guesses: &impl Guesses,
    depth: Depth,
    team: Team,
    bytes: &mut Vec<u8>,
) {
    let count = words.len();
    let mut goes_on = count <= JOB_SIZE && fill(words, guesses, depth.bytes, bytes);
    if count > JOB_SIZE {
        let mut answers = vec![false; count.div_ceil(JOB_SIZE)];
        team.share(words.chunks_mut(JOB_SIZE).zip(&mut answers).collect(), |(words, answer)| {
            *answer = fill(words, guesses, depth.bytes, &mut Vec::new());
        });
        goes_on = answers.contains(&true);
    }
    sort_words(words, team);
    let untie = |tied: &mut [u128], team, bytes: &mut Vec<u8>| {
        let next = match () {
            _ if !goes_on
                || depth.rounds == guesses.rounds()
                || are_all_same(tied, guesses, team) =>
            {
                None
            }
            _ if tied.len() == count => first_difference(tied, guesses, team, bytes),
            _ => Some(depth.bytes + CHUNK_SIZE),
        };
        match next {
            Some(next) => sort_from(
                tied,
                guesses,
                Depth { bytes: next, rounds: depth.rounds + 1 },
                team,
                bytes,
            ),
            None => sort_by_rank(tied, guesses, team),
        }
    };
    let untie_few = |words: &mut [u128], bytes: &mut Vec<u8>| {
        let ties = words.chunk_by_mut(are_tied).filter(|tied| tied.len() > 1);
        ties.for_each(|tied| untie(tied, Team::ALONE, bytes));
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

/// `None` if all have the same guess.
fn first_difference(
    words: &[u128],
    guesses: &impl Guesses,
    team: Team,
    bytes: &mut Vec<u8>,
) -> Option<usize> {
    bytes.clear();
    guesses.guess(words[0] as u32, usize::MAX, bytes);
    let (first, mut least) = (bytes.clone(), None::<usize>);
    for place in 1..words.len() {
        look_ahead(words, place, guesses, team);
        bytes.clear();
        let limit = least.unwrap_or(usize::MAX);
        guesses.guess(words[place] as u32, limit, bytes);
        let common = first.iter().zip(&*bytes).take_while(|(a, b)| a == b).count();
        if common < first.len().max(bytes.len()) {
            least = Some(common.min(limit));
        }
    }
    least
}
