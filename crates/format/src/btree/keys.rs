//! The key columns of an index's tuples, of any type.

use std::cmp::Ordering::{self, Equal, Greater};
use std::iter::Enumerate;
use std::slice::Iter;

use super::tuple::{header_size, write_header};
use super::{Guess, IndexTuple, KeyColumn, KeyKind, MAX_TUPLE_SIZE};
use crate::memory;
use crate::page::MAX_SHORT_VARLENA;
use crate::sort::common_prefix;

/// `TOAST_INDEX_TARGET`.
const MOST_UNCOMPRESSED: usize = 510;

/// How a column's values are stored and ordered.
#[derive(Clone)]
pub struct KeyField {
    /// `attlen`: -1 for a varlena, and -2 for a C string.
    pub length: i16,
    pub align: u8,
    pub is_by_value: bool,
    /// Whether a short varlena gets a header of one byte.
    pub is_packable: bool,
    pub is_descending: bool,
    pub has_nulls_first: bool,
    pub guess: Guess,
}

impl KeyField {
    /// A stored value without its header. It is empty if it is compressed or elsewhere.
    #[inline(always)]
    pub fn contents<'a>(&self, value: &'a [u8]) -> &'a [u8] {
        match value {
            _ if self.length != -1 => value,
            [short @ (2..), rest @ ..] if short & 1 == 1 => rest,
            [long, _, _, _, rest @ ..] if long & 3 == 0 => rest,
            _ => &[],
        }
    }

    /// `None` unless its values can be packed into integers.
    fn packed(&self) -> Option<KeyColumn> {
        let kind = match self.guess {
            Guess::Signed => KeyKind::Signed(self.length as u8),
            Guess::Unsigned => KeyKind::Unsigned(self.length as u8),
            Guess::Uuid => KeyKind::Uuid,
            _ => return None,
        };
        Some(KeyColumn {
            kind,
            is_descending: self.is_descending,
            has_nulls_first: self.has_nulls_first,
        })
    }
}

/// In the index's order. A value is its stored bytes, with any header, or `None` for a null.
#[derive(Clone)]
pub struct KeyFormat(pub Vec<KeyField>);

impl KeyFormat {
    /// Whether a guess is any better than none.
    pub fn is_guessable(&self) -> bool {
        !self.0.iter().any(|field| matches!(field.guess, Guess::Unknown))
    }

    /// Whether any column is guessed by a collation's weights.
    pub fn has_text(&self) -> bool {
        self.0.iter().any(|field| matches!(field.guess, Guess::Text { .. }))
    }

    #[inline(always)]
    pub(super) fn starts_compressed(&self, tuple: IndexTuple<'_>) -> bool {
        self.0[0].length == -1 && !tuple.is_null(0) && tuple.0[tuple.data_start()] & 3 == 2
    }

    /// `None` unless every column can be packed into integers.
    pub fn packed(&self) -> Option<Vec<KeyColumn>> {
        self.0.iter().map(KeyField::packed).collect()
    }

    /// As `index_form_tuple`, but for the TID. Returns false, having appended nothing, for a varlena that is
    /// not plain, or that the server would try to compress. `out` is a whole number of words long.
    #[inline(always)]
    pub fn write_tuple<'a>(
        &self,
        nulls: &[bool],
        values: impl Fn(usize, &KeyField) -> &'a [u8],
        out: &mut Vec<u8>,
    ) -> bool {
        let (start, has_nulls) = (out.len(), nulls.contains(&true));
        let pad = |out: &mut Vec<u8>, align: u8| {
            let end = (out.len() + usize::from(align) - 1) & !(usize::from(align) - 1);
            memory::extend(out, &[0; 8]);
            out.truncate(end);
        };
        memory::extend(out, &[0; 16]);
        out.truncate(start + header_size(has_nulls));
        let (mut present, mut has_varwidth) = (0, false);
        for (column, field) in self.0.iter().enumerate().filter(|it| !nulls[it.0]) {
            let value = values(column, field);
            let text = field.contents(value);
            (present, has_varwidth) = (present | 1 << column, has_varwidth || field.length < 0);
            match field.length {
                1.. => {
                    pad(out, field.align);
                    memory::extend(out, value);
                }
                -1 if field.is_packable && (1..MAX_SHORT_VARLENA).contains(&text.len()) => {
                    memory::push(out, (text.len() as u8 + 1) << 1 | 1);
                    memory::extend(out, text);
                }
                -1 if text.len() >= MAX_SHORT_VARLENA && value.len() <= MOST_UNCOMPRESSED => {
                    pad(out, field.align);
                    memory::extend(out, value);
                }
                _ => {
                    out.truncate(start);
                    return false;
                }
            }
        }
        pad(out, 8);
        let is_small = out.len() - start <= MAX_TUPLE_SIZE;
        match is_small {
            true => write_header(&mut out[start..], has_nulls.then_some(present), has_varwidth),
            false => out.truncate(start),
        }
        is_small
    }

    /// As `index_deform_tuple`. A pivot has only the first few.
    #[inline(always)]
    pub fn values<'t>(&self, tuple: IndexTuple<'t>) -> impl Iterator<Item = Option<&'t [u8]>> {
        Values { fields: self.0.iter().enumerate(), tuple, at: tuple.data_start() }
    }

    #[inline(always)]
    fn compare_by<'a>(
        &self,
        mut ours: impl Iterator<Item = Option<&'a [u8]>>,
        other: IndexTuple<'_>,
        compare: impl Fn(usize, &KeyField, &[u8], &[u8]) -> Ordering,
    ) -> Ordering {
        let (kept, mut theirs) = (other.pivot_columns(), self.values(other));
        for (column, field) in self.0.iter().enumerate() {
            if kept == Some(column) {
                return Greater;
            }
            let result = match (ours.next().flatten(), theirs.next().flatten()) {
                (Some(a), Some(b)) if field.is_descending => compare(column, field, a, b).reverse(),
                (Some(a), Some(b)) => compare(column, field, a, b),
                (a, b) if field.has_nulls_first => a.is_some().cmp(&b.is_some()),
                (a, b) => b.is_some().cmp(&a.is_some()),
            };
            if result != Equal {
                return result;
            }
        }
        Equal
    }

    /// As `_bt_compare`, by the key columns alone. `ask` compares two values of a column where we cannot.
    /// A pivot is less than any tuple that has the columns it keeps.
    #[inline(always)]
    pub fn compare(
        &self,
        ours: IndexTuple<'_>,
        other: IndexTuple<'_>,
        ask: impl Fn(usize, &[u8], &[u8]) -> Ordering,
    ) -> Ordering {
        self.compare_by(
            self.values(ours),
            other,
            #[inline(always)]
            |column, field, a, b| match field.guess.decide(field.contents(a), field.contents(b)) {
                Some(order) => order,
                None if a.len() == b.len() && common_prefix(a, b) == a.len() => Equal,
                None => ask(column, a, b),
            },
        )
    }

    /// What [`Self::compare`] probably gives.
    #[inline(always)]
    pub fn guess<'a>(
        &self,
        ours: impl Iterator<Item = Option<&'a [u8]>>,
        other: IndexTuple<'_>,
    ) -> Ordering {
        self.compare_by(
            ours,
            other,
            #[inline(always)]
            |_, field, a, b| field.guess.compare(field.contents(a), field.contents(b)),
        )
    }

    /// Appends bytes that probably sort as the tuple does. It may stop once `out` has `limit`.
    #[inline]
    pub fn write_guess(&self, tuple: IndexTuple<'_>, limit: usize, out: &mut Vec<u8>) {
        let mut values = self.values(tuple);
        for field in &self.0 {
            let value = values.next().flatten();
            out.push((value.is_none() != field.has_nulls_first).into());
            if let Some(value) = value {
                let start = out.len();
                field.guess.write(field.contents(value), limit, out);
                if field.is_descending {
                    out[start..].iter_mut().for_each(|byte| *byte = !*byte);
                }
                if out.len() >= limit || matches!(field.guess, Guess::Unknown) {
                    return;
                }
            }
        }
    }
}

/// A closure in its place would not be inlined.
struct Values<'f, 't> {
    fields: Enumerate<Iter<'f, KeyField>>,
    tuple: IndexTuple<'t>,
    at: usize,
}

impl<'t> Iterator for Values<'_, 't> {
    type Item = Option<&'t [u8]>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (column, field) = self.fields.next()?;
        if self.tuple.is_null(column) {
            return Some(None);
        }
        // A varlena with a short header is not aligned, and padding is zero.
        if field.length != -1 || self.tuple.0[self.at] == 0 {
            self.at = (self.at + usize::from(field.align) - 1) & !(usize::from(field.align) - 1);
        }
        let rest = &self.tuple.0[self.at..];
        let length = match field.length {
            -1 if rest[0] & 1 == 1 => usize::from(rest[0] >> 1),
            -1 => u32::from_le_bytes(*rest.first_chunk().expect("a header")) as usize >> 2,
            -2 => memchr::memchr(0, rest).expect("a C string ends") + 1,
            length => length as usize,
        };
        self.at += length;
        Some(Some(&rest[..length]))
    }
}
