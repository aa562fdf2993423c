//! Entries of fixed-width keys as plain numbers, which sort with no call to the server.
//!
//! From its top bit down, an entry has a null flag and a value for each column, both changed so
//! that unsigned order is the index's order. Its lowest bits, the *suffix*, name its row. The index tuple is
//! made again from those bits, so nothing else is kept.

use std::cmp::Ordering;

use super::build::{Entries, Row};
use super::tuple::{header_size, write_header};
use super::{IndexTuple, Position, SortedEntries};
use crate::memory;
use crate::sort::sort_words;
use crate::team::Team;

pub(super) const POSITION_BITS: usize = 24;
const MAX_WORDS: usize = 4;

/// How a column's operator class orders its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// An integer of so many bytes, aligned to as many.
    Signed(u8),
    Unsigned(u8),
    /// 16 unaligned bytes, first to last.
    Uuid,
}

#[derive(Clone, Copy, Debug)]
pub struct KeyColumn {
    pub kind: KeyKind,
    pub is_descending: bool,
    pub has_nulls_first: bool,
}

/// Up to 64 bits of one column. A uuid has two.
#[derive(Clone, Copy)]
struct Field {
    column: usize,
    size: usize,
    align_mask: usize,
    is_big_endian: bool,
    /// Turns a value into its bits, and back.
    flip: u64,
    /// The number of its lowest bit. A column's null flag lies just above its first field.
    shift: usize,
    /// What a null sets the flag to. `None` for a second field.
    null_flag: Option<bool>,
}

impl Field {
    #[inline(always)]
    fn mask(&self) -> u64 {
        u64::MAX >> (64 - 8 * self.size)
    }
}

/// Most significant word first.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key<const N: usize>([u64; N]);

impl<const N: usize> Ord for Key<N> {
    /// Without a branch for each word, which random keys would mispredict.
    #[inline(always)]
    fn cmp(&self, other: &Self) -> Ordering {
        let wide = |key: &Self, at: usize| {
            let word = |at| key.0.get(at).copied().map_or(0, u128::from);
            word(at) << 64 | word(at + 1)
        };
        match N {
            1 => self.0[0].cmp(&other.0[0]),
            2 => wide(self, 0).cmp(&wide(other, 0)),
            _ => {
                wide(self, 0).cmp(&wide(other, 0)).then_with(|| wide(self, 2).cmp(&wide(other, 2)))
            }
        }
    }
}

impl<const N: usize> PartialOrd for Key<N> {
    #[inline(always)]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<const N: usize> Key<N> {
    #[inline(always)]
    fn put(&mut self, shift: usize, bits: u64) {
        let (word, shifted) = (N - 1 - shift / 64 % N, u128::from(bits) << (shift % 64));
        self.0[word] |= shifted as u64;
        if word > 0 {
            self.0[word - 1] |= (shifted >> 64) as u64;
        }
    }

    /// The bits from `shift` up.
    #[inline(always)]
    fn get(&self, shift: usize) -> u64 {
        let word = N - 1 - shift / 64 % N;
        let above = if word > 0 { self.0[word - 1] } else { 0 };
        ((u128::from(above) << 64 | u128::from(self.0[word])) >> (shift % 64)) as u64
    }

    /// Sets a field from the little-endian bytes of its value.
    #[inline(always)]
    fn put_field(&mut self, field: &Field, value: Option<u64>) {
        if let Some(null_flag) = field.null_flag {
            self.put(field.shift + 8 * field.size, (value.is_none() == null_flag).into());
        }
        if let Some(value) = value {
            let value = if field.is_big_endian { value.swap_bytes() } else { value };
            self.put(field.shift, (value ^ field.flip) & field.mask());
        }
    }

    #[inline(always)]
    fn without(mut self, suffix: u64) -> Self {
        self.0[N - 1] &= !suffix;
        self
    }

    #[inline(always)]
    fn read(record: &[u8]) -> Self {
        let words = &record.as_chunks().0[..N];
        Self(std::array::from_fn(|word| u64::from_ne_bytes(words[word])))
    }
}

/// Entries of `N` words.
pub struct Packed<const N: usize> {
    fields: Vec<Field>,
    /// The null flags, and their values in an entry with no null.
    flags: (Key<N>, Key<N>),
    /// The bits of the suffix.
    suffix: u64,
    keys: Vec<Key<N>>,
}

impl<const N: usize> Packed<N> {
    fn new(fields: Vec<Field>, suffix_bits: usize) -> Self {
        let mut flags = (Key([0; N]), Key([0; N]));
        for field in &fields {
            if let Some(null_flag) = field.null_flag {
                flags.0.put(field.shift + 8 * field.size, 1);
                flags.1.put(field.shift + 8 * field.size, (!null_flag).into());
            }
        }
        Self { fields, flags, suffix: (1 << suffix_bits) - 1, keys: Vec::new() }
    }

    /// `value` gives a column's bytes, little-endian.
    #[inline(always)]
    pub fn push(&mut self, suffix: u64, mut value: impl FnMut(usize, KeyPart) -> Option<u64>) {
        assert!(suffix <= self.suffix);
        let mut key = Key([0; N]);
        key.0[N - 1] = suffix;
        for field in &self.fields {
            let part = field.is_big_endian.then(|| usize::from(field.null_flag.is_none()));
            key.put_field(field, value(field.column, part));
        }
        memory::push(&mut self.keys, key);
    }

    #[inline(always)]
    fn key_of(&self, tuple: IndexTuple<'_>, columns: usize) -> Key<N> {
        let (mut key, mut at) = (Key([0; N]), tuple.data_start());
        for field in self.fields.iter().take_while(|field| field.column < columns) {
            let value = (!tuple.is_null(field.column)).then(|| {
                let start = (at + field.align_mask) & !field.align_mask;
                at = start + field.size;
                // A word that ends with the value lies within the tuple, thanks to its header.
                let word = tuple.0[at - 8..at].try_into().expect("eight bytes");
                u64::from_le_bytes(word) >> (64 - 8 * field.size)
            });
            key.put_field(field, value);
        }
        key
    }
}

impl<const N: usize> SortedEntries for Packed<N> {
    #[inline]
    fn len(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    fn position(&self, entry: usize) -> Position {
        (self.keys[entry].0[N - 1] & self.suffix) as Position
    }

    #[inline(always)]
    fn write(&self, entry: usize, out: &mut Vec<u8>) {
        let key = self.keys[entry];
        let has_nulls =
            (0..N).any(|word| key.0[word] & self.flags.0.0[word] != self.flags.1.0[word]);
        let start = out.len();
        // No tuple is longer, with its padding and a word to spare.
        out.extend_from_slice(&[0; 96]);
        let tuple = &mut out[start..];
        let (mut at, mut present, mut is_null) = (header_size(has_nulls), 0, false);
        for field in &self.fields {
            if let Some(null_flag) = field.null_flag.filter(|_| has_nulls) {
                is_null = (key.get(field.shift + 8 * field.size) & 1 == 1) == null_flag;
                present |= u32::from(!is_null) << field.column;
            }
            if !is_null {
                let value = (key.get(field.shift) ^ field.flip) & field.mask();
                let value = if field.is_big_endian { value.swap_bytes() } else { value };
                at = (at + field.align_mask) & !field.align_mask;
                tuple[at..at + 8].copy_from_slice(&value.to_le_bytes());
                at += field.size;
            }
        }
        out.truncate(start + at.next_multiple_of(8));
        write_header(&mut out[start..], has_nulls.then_some(present), false);
    }

    #[inline(always)]
    fn compare(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        let key = self.keys[entry].without(self.suffix);
        match other.pivot_columns() {
            Some(kept) if self.fields.last().is_some_and(|last| kept <= last.column) => {
                key.cmp(&self.key_of(other, kept)).then(Ordering::Greater)
            }
            _ => key.cmp(&self.key_of(other, usize::MAX)),
        }
    }

    #[inline]
    fn has_key_of_previous(&self, entry: usize) -> bool {
        self.keys[entry].without(self.suffix) == self.keys[entry - 1].without(self.suffix)
    }
}

impl<const N: usize> Entries for Packed<N> {
    #[inline]
    fn memory(&self) -> usize {
        size_of_val(&self.keys[..])
    }

    fn sort(&mut self, team: Team) {
        sort_words(&mut self.keys, team);
    }

    fn clear(&mut self) {
        self.keys.clear();
    }

    fn free(&mut self) {
        self.keys = Vec::new();
    }

    #[inline]
    fn row(&self, entry: usize) -> Row {
        Row(self.keys[entry].0[N - 1] & self.suffix)
    }

    #[inline]
    fn has_bytes_of_previous(&self, entry: usize) -> Option<bool> {
        Some(self.has_key_of_previous(entry))
    }

    #[inline]
    fn write_record(&self, entry: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.keys[entry].0.map(u64::to_ne_bytes).as_flattened());
    }

    #[inline]
    fn record_size(_: &[u8]) -> usize {
        size_of::<Key<N>>()
    }

    fn compare_records(&self, a: &[u8], b: &[u8]) -> Ordering {
        Key::<N>::read(a).cmp(&Key::read(b))
    }

    fn add_run(&mut self, records: &[u8]) {
        let keys = records.chunks_exact(size_of::<Key<N>>()).map(Key::read);
        memory::reserve(&mut self.keys, keys.len());
        self.keys.extend(keys);
    }
}

/// `None` for a value in a datum, or which eight bytes of a uuid.
pub type KeyPart = Option<usize>;

/// Entries of as few words as their columns need.
pub enum PackedKeys {
    One(Packed<1>),
    Two(Packed<2>),
    Three(Packed<3>),
    Four(Packed<4>),
}

/// Runs `$body` with `$packed` as the [`Packed`] inside a [`PackedKeys`].
#[macro_export]
macro_rules! with_packed {
    ($keys:expr, $packed:ident => $body:expr) => {
        match $keys {
            PackedKeys::One($packed) => $body,
            PackedKeys::Two($packed) => $body,
            PackedKeys::Three($packed) => $body,
            PackedKeys::Four($packed) => $body,
        }
    };
}

impl PackedKeys {
    /// For entries that end in their positions. `None` if the columns are too wide.
    pub fn new(columns: &[KeyColumn]) -> Option<Self> {
        Self::with_suffix(columns, POSITION_BITS)
    }

    pub fn with_suffix(columns: &[KeyColumn], bits: usize) -> Option<Self> {
        let (mut fields, mut shift) = (Vec::new(), bits);
        for (number, column) in columns.iter().enumerate().rev() {
            let (size, parts) = match column.kind {
                KeyKind::Signed(size) | KeyKind::Unsigned(size) => (usize::from(size), 1),
                KeyKind::Uuid => (8, 2),
            };
            let sign = u64::from(matches!(column.kind, KeyKind::Signed(_))) << (8 * size - 1);
            for part in (0..parts).rev() {
                fields.push(Field {
                    column: number,
                    size,
                    align_mask: if parts == 2 { 0 } else { size - 1 },
                    is_big_endian: parts == 2,
                    flip: if column.is_descending { !sign } else { sign },
                    shift,
                    null_flag: (part == 0).then_some(!column.has_nulls_first),
                });
                shift += 8 * size;
            }
            shift += 1;
        }
        fields.reverse();
        Some(match shift.div_ceil(64) {
            1 => Self::One(Packed::new(fields, bits)),
            2 => Self::Two(Packed::new(fields, bits)),
            3 => Self::Three(Packed::new(fields, bits)),
            MAX_WORDS => Self::Four(Packed::new(fields, bits)),
            _ => return None,
        })
    }

    /// Adds the entry of a position below [`MAX_ROWS`](super::MAX_ROWS).
    #[inline]
    pub fn push(&mut self, position: Position, value: impl FnMut(usize, KeyPart) -> Option<u64>) {
        with_packed!(self, packed => packed.push(position.into(), value));
    }

    /// Takes back the latest entry, if it is of this position.
    pub fn forget(&mut self, position: Position) {
        with_packed!(self, packed => {
            let last = packed.len().checked_sub(1);
            last.filter(|&last| packed.position(last) == position).inspect(|&last| packed.keys.truncate(last));
        });
    }

    /// The bytes of all its entries.
    pub fn size(&self) -> usize {
        with_packed!(self, packed => packed.memory())
    }

    /// Returns whether they were in order already.
    pub fn sort(&mut self, team: Team) -> bool {
        with_packed!(self, packed => sort_words(&mut packed.keys, team))
    }

    /// Bytes for each entry.
    pub fn width(&self) -> usize {
        with_packed!(self, packed => size_of_val(&packed.flags.0))
    }

    /// Forgets the entries, and frees their memory.
    pub fn clear(&mut self) {
        with_packed!(self, packed => packed.free());
    }
}
