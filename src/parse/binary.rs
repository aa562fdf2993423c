//! Splitting a row of the binary format into fields.

use std::ops::Range;

use super::{Extent, Field, Text};

/// Has where each field is, or `None` for a null.
pub struct BinarySplitter(Box<[Option<Range<u32>>]>);

impl BinarySplitter {
    /// For rows of so many fields.
    pub fn new(fields: usize) -> Self {
        Self(vec![None; fields].into())
    }

    /// Splits the first row of `input`, which is under 2 GB, if it is whole and well formed.
    #[inline]
    pub fn split(&mut self, input: &[u8]) -> Option<Extent> {
        if usize::from(u16::from_be_bytes(*input.first_chunk()?)) != self.0.len() {
            return None;
        }
        let mut size = 2;
        for field in &mut self.0 {
            let length = i32::from_be_bytes(*input.get(size..)?.first_chunk()?);
            size += 4;
            *field = None;
            if length != -1 {
                let start = size;
                size += usize::try_from(length).ok()?;
                *field = Some(start as u32..size as u32);
            }
        }
        (size <= input.len()).then_some(Extent { text_length: 0, size, lines: 1 })
    }

    /// The fields of the row that was last split, from the same input.
    #[inline(always)]
    pub fn fields<'a>(&'a self, input: &'a [u8]) -> impl Iterator<Item = Field<'a>> + Clone {
        self.0.iter().map(|field| match field {
            Some(range) => Field::Value(Text {
                rest: &input[range.start as usize..],
                length: (range.end - range.start) as usize,
            }),
            None => Field::Null,
        })
    }
}
