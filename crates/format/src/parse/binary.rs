//! Splitting a row of the binary format into fields.

use super::fields::{Form, Span};
use super::{Extent, Fields};

#[derive(Clone)]
pub struct BinarySplitter(Box<[Span]>);

impl BinarySplitter {
    /// For rows of so many fields.
    pub fn new(fields: usize) -> Self {
        Self(vec![Span::default(); fields].into())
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
            let start = size + 4;
            size = start + if length == -1 { 0 } else { usize::try_from(length).ok()? };
            *field = Span::new(start, size, if length == -1 { Form::Null } else { Form::Plain });
        }
        (size <= input.len()).then_some(Extent { text_length: 0, size, lines: 1 })
    }

    /// The fields of the row that was last split, from the same input.
    #[inline(always)]
    pub fn fields<'a>(&'a self, input: &'a [u8]) -> Fields<'a> {
        Fields { spans: &self.0, input, decoded: &[] }
    }
}
