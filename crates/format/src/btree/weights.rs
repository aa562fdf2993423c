//! What a collation makes of single characters, learned from its own comparison.
//!
//! Most collations first compare the letters of two texts, with no regard to case and accents, and some
//! skip punctuation. That gives a guess at their order which is nearly always right, and costs a lookup
//! for each character. Nothing relies on it.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::sort::common_prefix;

/// From here on come scripts with thousands of characters, which most collations leave in their order.
const FIRST_UNLEARNED: u32 = 0x3000;
const MOST_LEARNED: usize = 1024;
/// A lower weight takes one byte of a key.
const FIRST_LONG_WEIGHT: u32 = 0xF0;
/// Added to a character that has not been learned, which so follows all others.
const UNKNOWN: u32 = 0xFF00_0000;

/// Compares two texts by the collation.
pub type Compare<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Ordering;

/// How a character differs from the one before it.
#[derive(Clone, Copy)]
enum Step {
    None,
    /// Only if the texts are otherwise alike, as by its case.
    Minor,
    Major,
}

struct Learned {
    character: char,
    step: Step,
    is_skipped: bool,
}

#[derive(Clone, Copy)]
struct Weight {
    /// 0 for a character that is skipped.
    major: u32,
    minor: u8,
}

/// Threads read them between the times that the backend learns.
pub struct Weights {
    /// Otherwise each byte counts as a character, and only ASCII is learned.
    is_utf8: bool,
    /// In the collation's order.
    learned: Mutex<Vec<Learned>>,
    is_full: AtomicBool,
    /// By code point: the major weight, and the minor one in the lowest byte. 0 until it is learned.
    table: Box<[AtomicU32]>,
}

impl Weights {
    pub fn new(is_utf8: bool) -> Self {
        let table = (0..FIRST_UNLEARNED).map(|_| AtomicU32::new(0)).collect();
        Self { is_utf8, learned: Mutex::default(), is_full: false.into(), table }
    }

    #[inline(always)]
    fn known(&self, code: u32) -> Option<Weight> {
        let word = self.table.get(code as usize)?.load(Relaxed);
        (word != 0).then_some(Weight { major: word >> 8, minor: word as u8 })
    }

    /// Learns the characters of a text that are new to it.
    #[inline]
    pub fn learn(&self, text: &[u8], compare: Compare<'_>) {
        if self.known(' '.into()).is_none() {
            self.add(' '..='~', compare);
        }
        if self.is_utf8 && !text.is_ascii() && !self.is_full.load(Relaxed) {
            let is_new = |&code: &u32| code < FIRST_UNLEARNED && self.known(code).is_none();
            let new: Vec<_> =
                self.code_points(text).filter(is_new).flat_map(char::from_u32).collect();
            if !new.is_empty() {
                self.add(new.into_iter(), compare);
            }
        }
    }

    #[cold]
    fn add(&self, characters: impl Iterator<Item = char>, compare: Compare<'_>) {
        let mut learned = self.learned.lock().unwrap_or_else(PoisonError::into_inner);
        let mut compare = |a: &[char], b: &[char]| {
            compare(String::from_iter(a).as_bytes(), String::from_iter(b).as_bytes())
        };
        for character in characters {
            if learned.iter().any(|it| it.character == character) {
                continue;
            }
            let place =
                learned.partition_point(|it| compare(&[it.character], &[character]) == Less);
            let is_skipped = compare(&[character, '1'], &['2']) == Less
                && compare(&[character, '3'], &['2']) == Greater;
            learned.insert(place, Learned { character, step: Step::Major, is_skipped });
            for place in place.max(1)..learned.len().min(place + 2) {
                let [low, high] = [place - 1, place].map(|at| learned[at].character);
                learned[place].step = match compare(&[low, '2'], &[high, '1']) {
                    Less => Step::Major,
                    _ if compare(&[low], &[high]) == Equal => Step::None,
                    _ => Step::Minor,
                };
            }
        }
        self.is_full.store(learned.len() >= MOST_LEARNED, Relaxed);
        let (mut major, mut minor) = (1, 1u8);
        for it in &*learned {
            match it.step {
                Step::None => {}
                Step::Minor => minor = minor.saturating_add(1),
                Step::Major => (major, minor) = (major + 1, 1),
            }
            let major = if it.is_skipped { 0 } else { major };
            self.table[it.character as usize].store(major << 8 | u32::from(minor), Relaxed);
        }
    }

    #[inline(always)]
    fn code_points(&self, mut text: &[u8]) -> impl Iterator<Item = u32> {
        let is_utf8 = self.is_utf8;
        std::iter::from_fn(move || {
            let &first = text.split_off_first()?;
            if first < 0xC0 || !is_utf8 {
                return Some(first.into());
            }
            let length = first.leading_ones().min(4);
            let (rest, start) = (text.split_off(..length as usize - 1)?, first & (0x7F >> length));
            Some(rest.iter().fold(start.into(), |code, &byte| code << 6 | u32::from(byte & 0x3F)))
        })
    }

    #[inline(always)]
    fn weights(&self, text: &[u8]) -> impl Iterator<Item = Weight> {
        self.code_points(text)
            .map(|code| self.known(code).unwrap_or(Weight { major: UNKNOWN | code, minor: 1 }))
    }

    #[inline(always)]
    fn majors(&self, text: &[u8]) -> impl Iterator<Item = u32> {
        self.weights(text).map(|it| it.major).filter(|&major| major > 0)
    }

    #[inline(always)]
    pub(super) fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        let common = common_prefix(a, b);
        let major = |text: &[u8]| {
            let byte = text.get(common).filter(|byte| byte.is_ascii())?;
            Some(self.known((*byte).into())?.major).filter(|&major| major > 0)
        };
        match (major(a), major(b)) {
            (Some(a), Some(b)) if a != b => a.cmp(&b),
            _ => self.compare_from(a, b, common),
        }
    }

    #[inline(never)]
    fn compare_from(&self, a: &[u8], b: &[u8], mut common: usize) -> Ordering {
        while common > 0 && a.get(common).is_some_and(|byte| byte & 0xC0 == 0x80) {
            common -= 1;
        }
        let (a, b, minor) = (&a[common..], &b[common..], |it: Weight| it.minor);
        (self.majors(a).cmp(self.majors(b)))
            .then_with(|| self.weights(a).map(minor).cmp(self.weights(b).map(minor)))
    }

    /// Appends bytes that sort as [`Self::compare`] does, or stops once `out` has `limit`.
    #[inline]
    pub(super) fn write(&self, text: &[u8], limit: usize, out: &mut Vec<u8>) {
        for major in self.majors(text) {
            match major {
                ..FIRST_LONG_WEIGHT => out.push(major as u8),
                FIRST_LONG_WEIGHT..UNKNOWN => {
                    out.extend([(FIRST_LONG_WEIGHT + (major >> 8)) as u8, major as u8])
                }
                _ => out.extend(major.to_be_bytes()),
            }
            if out.len() >= limit {
                return;
            }
        }
        out.push(0);
        let room = limit.saturating_sub(out.len());
        out.extend(self.weights(text).map(|it| it.minor).chain([0]).take(room));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Skips hyphens, and sees case only in texts that are otherwise alike.
    fn collate(a: &[u8], b: &[u8]) -> Ordering {
        let key = |text| {
            let text = str::from_utf8(text).unwrap();
            let letters = text.replace('-', "").to_lowercase();
            (letters, Vec::from_iter(text.chars().map(char::is_uppercase)))
        };
        key(a).cmp(&key(b))
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_plain_collation_is_guessed_right(texts in prop::collection::vec("[-aAbB1.éÉЖж漢字]{0,5}", 1..40)) {
            let weights = Weights::new(true);
            texts.iter().for_each(|text| weights.learn(text.as_bytes(), &mut collate));
            let key = |text| {
                let mut key = Vec::new();
                weights.write(text, usize::MAX, &mut key);
                key
            };
            for (a, b) in texts.iter().flat_map(|a| texts.iter().map(move |b| (a.as_bytes(), b.as_bytes()))) {
                prop_assert_eq!(weights.compare(a, b), collate(a, b));
                prop_assert_eq!(key(a).cmp(&key(b)), collate(a, b));
            }
        }
    }
}
