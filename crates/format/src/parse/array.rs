//! Arrays of one dimension.

use super::Parser;
use crate::memory;

/// The bytes before the elements of an array that has no null, with its varlena header.
const HEADER_SIZE: usize = 24;

/// The type of an array's elements.
#[derive(Debug, PartialEq)]
pub struct Element {
    pub(super) parser: Parser,
    pub(super) oid: u32,
    pub(super) align: usize,
    /// `array_nulls`.
    pub(super) reads_null: bool,
}

/// One array at a time.
#[derive(Default)]
pub struct Array {
    /// The elements that are not null, as they are stored.
    values: Vec<u8>,
    /// A bit for each element, which is set for those.
    present: Vec<u8>,
    count: usize,
    has_null: bool,
    unescaped: Vec<u8>,
}

/// Appends the stored form of an element's text, and leaves room for its padding.
pub type Convert<'a> = &'a mut dyn FnMut(&[u8], &mut Vec<u8>) -> Option<()>;

fn skip_spaces(text: &mut &[u8]) {
    while let [b' ', rest @ ..] = *text {
        *text = rest;
    }
}

fn take_word(bytes: &mut &[u8]) -> Option<i32> {
    Some(i32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?))
}

impl Array {
    /// For a field of so many bytes.
    fn clear(&mut self, size: usize) -> Option<()> {
        (self.count, self.has_null) = (0, false);
        self.values.clear();
        memory::try_empty(&mut self.present, size / 8 + 1)
            .and(memory::try_empty(&mut self.unescaped, size))
    }

    fn add(&mut self, element: &Element, text: Option<&[u8]>, convert: Convert<'_>) -> Option<()> {
        self.present.resize(self.count / 8 + 1, 0);
        self.present[self.count / 8] |= u8::from(text.is_some()) << (self.count % 8);
        (self.count, self.has_null) = (self.count + 1, self.has_null || text.is_none());
        text.map_or(Some(()), |text| convert(text, &mut self.values))?;
        self.values.resize((self.values.len() + element.align - 1) & !(element.align - 1), 0);
        Some(())
    }

    /// Puts what follows the varlena header in `out`.
    fn write(&self, element: &Element, lower_bound: i32, out: &mut Vec<u8>) -> Option<()> {
        let start = (HEADER_SIZE + self.present.len()).next_multiple_of(8);
        memory::try_empty(out, start + self.values.len())?;
        let [dimensions, offset] =
            [usize::from(self.count > 0), if self.has_null { start } else { 0 }];
        let header =
            [dimensions as u32, offset as u32, element.oid, self.count as u32, lower_bound as u32];
        out.extend_from_slice(header.map(u32::to_le_bytes)[..3 + 2 * dimensions].as_flattened());
        if self.has_null {
            out.extend_from_slice(&self.present);
            out.extend_from_slice(&[0; 8][..start - HEADER_SIZE - self.present.len()]);
        }
        out.extend_from_slice(&self.values);
        Some(())
    }

    /// Takes an element in quotes whole, or else one with nothing that the server might read otherwise.
    pub fn parse(
        &mut self,
        element: &Element,
        text: &[u8],
        convert: Convert<'_>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        self.clear(text.len())?;
        let (mut text, mut unescaped) =
            (text.strip_prefix(b"{")?, std::mem::take(&mut self.unescaped));
        let mut is_end = text == b"}";
        while !is_end {
            skip_spaces(&mut text);
            let value = if let [b'"', rest @ ..] = text {
                text = rest;
                unescaped.clear();
                loop {
                    unescaped
                        .extend_from_slice(text.split_off(..memchr::memchr2(b'"', b'\\', text)?)?);
                    match text.split_off_first()? {
                        b'"' => break Some(&unescaped[..]),
                        _ => unescaped.push(*text.split_off_first()?),
                    }
                }
            } else {
                let end = text
                    .iter()
                    .position(|byte| matches!(byte, b',' | b'{' | b'}' | b'"' | b'\\' | ..b' '))?;
                let word = Some(text.split_off(..end)?.trim_ascii_end())
                    .filter(|word| !word.is_empty())?;
                Some(word)
                    .filter(|word| !(element.reads_null && word.eq_ignore_ascii_case(b"NULL")))
            };
            self.add(element, value, convert)?;
            skip_spaces(&mut text);
            is_end = text == b"}";
            text = text.strip_prefix(if is_end { b"}" } else { b"," })?;
        }
        self.unescaped = unescaped;
        self.write(element, 1, out)
    }

    pub fn receive(
        &mut self,
        element: &Element,
        mut bytes: &[u8],
        convert: Convert<'_>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        self.clear(bytes.len())?;
        let bytes = &mut bytes;
        let (count, lower_bound) = match [take_word(bytes)?, take_word(bytes)?, take_word(bytes)?] {
            [_, _, oid] if oid.cast_unsigned() != element.oid => return None,
            [0, 0 | 1, _] => (0, 1),
            [1, 0 | 1, _] => (take_word(bytes).filter(|&count| count >= 0)?, take_word(bytes)?),
            _ => return None,
        };
        lower_bound.checked_add(count)?;
        for _ in 0..count {
            let value = match take_word(bytes)? {
                -1 => None,
                length => Some(bytes.split_off(..usize::try_from(length).ok()?)?),
            };
            self.add(element, value, convert)?;
        }
        bytes.is_empty().then(|| self.write(element, lower_bound, out))?
    }
}
