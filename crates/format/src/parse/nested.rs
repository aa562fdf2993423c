//! Values that are made of others, and so are built aside before they join their row.

use super::array::Array;
use super::json::{self, Document};
use super::{Encoding, Parser, Text, TimeZone, TupleBuilder, TupleSpace};

/// A longer field is the server's, so that the memory here stays small.
const MOST_BYTES: usize = 64 << 10;
/// The first byte of a `jsonb` in the binary format.
const JSONB_VERSION: u8 = 1;

/// The memory for one such value at a time.
#[derive(Default)]
pub struct Scratch {
    bytes: Vec<u8>,
    document: Document,
    array: Array,
    element: TupleSpace,
    /// For an array's elements.
    inner: Option<Box<Self>>,
}

impl Scratch {
    /// Adds a value of any type and length to `tuple`, and returns its datum.
    #[inline]
    pub(super) fn convert<const IS_BINARY: bool>(
        &mut self,
        parser: &Parser,
        text: Text<'_>,
        (encoding, zone): (Encoding, &mut impl TimeZone),
        tuple: &mut TupleBuilder<'_>,
    ) -> Option<usize> {
        let Self { bytes, document, array, element: space, inner } = self;

        match parser {
            Parser::Json | Parser::Jsonb | Parser::Array(_) if text.length > MOST_BYTES => None,
            Parser::Json | Parser::Jsonb if IS_BINARY && !encoding.allows(text) => None,
            Parser::Json => json::is_valid(text.bytes()).then(|| tuple.text(text, 0)),
            Parser::Jsonb => {
                let text = if IS_BINARY { text.after(JSONB_VERSION)? } else { text };
                document.convert(text.bytes(), encoding, bytes)?;
                tuple.grown(bytes, text.length, 4)
            }
            Parser::Array(element) => {
                let (parser, inner) = (&element.parser, inner.get_or_insert_default());
                let convert = &mut |text: &[u8], out: &mut Vec<u8>| {
                    let size = text.len() + TupleSpace::OVERHEAD + parser.padding();
                    let mut alone = space.try_begin(size, TupleSpace::spare_for(size))?;
                    inner.convert::<IS_BINARY>(
                        parser,
                        text.into(),
                        (encoding, &mut *zone),
                        &mut alone,
                    )?;
                    alone.copy_value(out)?;
                    (out.len() <= TupleSpace::spare_for(MOST_BYTES)).then_some(())
                };
                match IS_BINARY {
                    true => array.receive(element, text.bytes(), convert, bytes)?,
                    false => array.parse(element, text.bytes(), convert, bytes)?,
                }
                tuple.grown(bytes, text.length, element.align)
            }
            _ if IS_BINARY => parser.receive(text, encoding, tuple),
            _ => parser.parse(text, encoding, zone, tuple),
        }
    }
}
