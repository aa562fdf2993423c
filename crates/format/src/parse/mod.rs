//! COPY's formats and the common types' spellings, as plain bytes.
//!
//! Nothing here reports an error. A line or a value is accepted only if its meaning is
//! certain, and for any other the answer is `None`: the server then reads it.

mod array;
mod binary;
mod chunk;
mod datetime;
mod encoder;
mod fields;
mod inet;
mod interval;
mod json;
mod lines;
mod nested;
mod numeric;
mod row_counter;
mod specials;
mod splitter;
pub mod sql;
#[cfg(test)]
mod tests;
mod text;
mod threads;
mod tuple;
mod values;

pub use array::Element;
pub use binary::BinarySplitter;
pub use chunk::{Chunk, ChunkParser, ParsedRow};
pub use datetime::{Date, TimeZone};
pub use encoder::{Encoder, Run, RunMaker};
pub use fields::{Field, Fields, Row, Step};
pub use lines::{Csv, Dialect, Eol, LineSplitter};
pub use nested::Scratch;
pub use row_counter::RowCounter;
pub use splitter::Splitter;
pub use text::Text;
pub use threads::{Input, Preview, Threads};
pub use tuple::{TupleBuilder, TupleSpace};
pub use values::{Encoding, Parser};

/// A row at the start of some input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Without the end of its line. 0 for a binary row, which is never shown.
    pub text_length: usize,
    /// Where the next row starts.
    pub size: usize,
    /// How far it moves COPY's line number.
    pub lines: u64,
}
