//! Splitting a row of any format.

use super::{BinarySplitter, Eol, Extent, Fields, LineSplitter};

#[derive(Clone)]
pub enum Splitter {
    Lines(LineSplitter),
    Binary(BinarySplitter),
}

impl Splitter {
    /// Splits the first row of `input`, if it is whole and ordinary. A line needs its `eol`.
    #[inline(always)]
    pub fn split<'a>(
        &'a mut self,
        input: &'a [u8],
        eol: Option<Eol>,
    ) -> Option<(Extent, Fields<'a>)> {
        Some(match self {
            Self::Lines(lines) => (lines.split(input, eol?)?, lines.fields(input)),
            Self::Binary(binary) => (binary.split(input)?, binary.fields(input)),
        })
    }
}
