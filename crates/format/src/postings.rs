//! The keys of many rows, turned into the rows of each key.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::btree::Position;
use crate::memory;

/// Each value starts at a multiple of this, as any type may need.
const ALIGN: usize = 8;

#[derive(Clone, Copy)]
struct Key {
    start: u32,
    length: u32,
    tag: u16,
}

/// A key's tag, its length and its last bytes. That is all of a short one, which is so found with no look at
/// the others.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Summary([u32; 3]);

impl Summary {
    #[inline(always)]
    fn of(tag: u16, value: &[u8]) -> Self {
        let word = match (value.last_chunk(), value.first_chunk(), value.last_chunk()) {
            (Some(&last), ..) => u64::from_le_bytes(last),
            (_, Some(&first), Some(&last)) => {
                u64::from(u32::from_le_bytes(first)) << 32 | u64::from(u32::from_le_bytes(last))
            }
            _ => value.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        Self([
            u32::from(tag) << 16 | value.len().min(0xFFFF) as u32,
            (word >> 32) as u32,
            word as u32,
        ])
    }
}

/// A key is a tag and some bytes. Distinct keys are numbered from 0.
#[derive(Default)]
pub struct Postings {
    bytes: Vec<u8>,
    keys: Vec<Key>,
    numbers: HashTable<(Summary, u32)>,
    hasher: DefaultHashBuilder,
    /// The keys of all rows, one row after the other.
    entries: Vec<u32>,
    /// Each row, and where its entries start.
    rows: Vec<(Position, u32)>,
}

#[inline]
fn read<'a>(keys: &[Key], bytes: &'a [u8], number: u32) -> (u16, &'a [u8]) {
    let Key { start, length, tag } = keys[number as usize];
    (tag, &bytes[start as usize * ALIGN..][..length as usize])
}

impl Postings {
    /// Positions must grow.
    #[inline]
    pub fn begin_row(&mut self, position: Position) {
        memory::push(&mut self.rows, (position, self.entries.len() as u32));
    }

    /// Gives the latest row a key, which it may have already. Returns whether no row has had that.
    #[inline]
    pub fn add(&mut self, tag: u16, value: &[u8]) -> bool {
        let Self { bytes, keys, numbers, hasher, entries, .. } = self;
        let (hash, summary) = (hasher.hash_one((tag, value)), Summary::of(tag, value));
        let is_it = |&(other, number): &(Summary, u32)| {
            other == summary && (value.len() <= 8 || read(keys, bytes, number).1 == value)
        };
        if let Some(&(_, number)) = numbers.find(hash, is_it) {
            memory::push(entries, number);
            return false;
        }
        let number = keys.len() as u32;
        memory::push(
            keys,
            Key { start: (bytes.len() / ALIGN) as u32, length: value.len() as u32, tag },
        );
        memory::extend(bytes, value);
        memory::extend(bytes, &[0; ALIGN][..value.len().wrapping_neg() % ALIGN]);
        let rehash = |&(_, number): &(Summary, u32)| hasher.hash_one(read(keys, bytes, number));
        memory::fail_unless(numbers.try_reserve(1, rehash).is_ok(), 2 * numbers.allocation_size());
        numbers.insert_unique(hash, (summary, number), rehash);
        memory::push(entries, number);
        true
    }

    /// Drops the latest row, if it is of this position or a later one. Returns its own position.
    pub fn forget(&mut self, position: Position) -> Option<Position> {
        let row = self.rows.pop_if(|row| row.0 >= position);
        row.inspect(|&(_, start)| self.entries.truncate(start as usize)).map(|row| row.0)
    }

    #[inline]
    pub fn key(&self, number: u32) -> (u16, &[u8]) {
        read(&self.keys, &self.bytes, number)
    }

    pub fn key_count(&self) -> u32 {
        self.keys.len() as u32
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The bytes that it takes with its [lists](Self::invert), and with a sort of its keys. 0 with no row.
    #[inline]
    pub fn memory(&self) -> usize {
        const FOR_EACH_KEY: usize = size_of::<Key>() + 72;
        let of_rows = 2 * size_of_val(&self.entries[..]) + size_of_val(&self.rows[..]);
        if of_rows == 0 { 0 } else { of_rows + self.bytes.len() + self.keys.len() * FOR_EACH_KEY }
    }

    pub fn rows(&self) -> impl Iterator<Item = (Position, &[u32])> {
        self.rows.iter().enumerate().map(|(row, &(position, start))| {
            let end = self.rows.get(row + 1).map_or(self.entries.len(), |next| next.1 as usize);
            (position, &self.entries[start as usize..end])
        })
    }

    pub fn invert(&self) -> Lists {
        let mut starts = memory::filled(0, self.keys.len() + 2);
        self.entries.iter().for_each(|&key| starts[key as usize + 2] += 1);
        (1..starts.len()).for_each(|key| starts[key] += starts[key - 1]);
        let mut positions = memory::filled(0, self.entries.len());
        for (position, keys) in self.rows() {
            for &key in keys {
                positions[starts[key as usize + 1] as usize] = position;
                starts[key as usize + 1] += 1;
            }
        }
        Lists { starts, positions }
    }
}

pub struct Lists {
    starts: Vec<u32>,
    positions: Vec<Position>,
}

impl Lists {
    /// In order. A row comes as often as it was given the key.
    #[inline]
    pub fn rows_of(&self, key: u32) -> &[Position] {
        &self.positions[self.starts[key as usize] as usize..self.starts[key as usize + 1] as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn each_key_lists_the_rows_that_stay(rows in vec((vec((0..2u16, vec(0..2u8, 0..10)), 0..8), any::<bool>()), 0..200)) {
            let (mut postings, mut expected) = (Postings::default(), BTreeMap::<_, Vec<_>>::new());
            for ((keys, stays), position) in rows.iter().zip(0..) {
                postings.begin_row(position);
                for (tag, value) in keys {
                    prop_assert_eq!(postings.add(*tag, value), !expected.contains_key(&(*tag, &value[..])));
                    expected.entry((*tag, &value[..])).or_default().extend(stays.then_some(position));
                }
                prop_assert!(*stays || postings.forget(position) == Some(position));
            }
            let lists = postings.invert();
            let found = (0..postings.key_count()).map(|key| (postings.key(key), lists.rows_of(key).to_vec()));
            prop_assert_eq!(BTreeMap::from_iter(found), expected);
        }
    }
}
