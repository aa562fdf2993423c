//! The fields of a row that has been split, and the loop that converts the common ones.

use super::{Encoding, Parser, Scratch, Text, TimeZone, TupleBuilder};

/// What a field says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field<'a> {
    Null,
    /// The marker of COPY's DEFAULT option.
    Default,
    /// With no quotes or escapes left.
    Value(Text<'a>),
}

impl<'a> Field<'a> {
    pub fn value(self) -> Option<&'a [u8]> {
        if let Self::Value(text) = self { Some(text.bytes()) } else { None }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Form {
    /// In the input, perhaps inside a pair of quotes.
    #[default]
    Plain,
    /// In [`Fields::decoded`].
    Decoded,
    Null,
    Default,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    start: u32,
    length: u32,
    form: Form,
}

impl Span {
    #[inline(always)]
    pub fn new(start: usize, end: usize, form: Form) -> Self {
        Self { start: start as u32, length: (end - start) as u32, form }
    }
}

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub(super) spans: &'a [Span],
    pub(super) input: &'a [u8],
    pub(super) decoded: &'a [u8],
}

/// What becomes of a field.
#[derive(Clone)]
pub struct Step {
    /// `None` if the caller must look at it.
    pub parser: Option<Parser>,
    /// For such a field, if the caller need only check the value that this makes.
    pub unchecked: Option<Parser>,
    pub column: u16,
}

/// A row in the making.
pub struct Row<'a, Z> {
    pub tuple: TupleBuilder<'a>,
    /// By column. A null is not stored.
    pub datums: &'a mut [usize],
    pub nulls: &'a mut [bool],
    pub has_null: bool,
    pub encoding: Encoding,
    pub zone: &'a mut Z,
    pub scratch: &'a mut Scratch,
}

/// Within so many bytes of input, the compiler can drop nearly every check of a bound.
const WINDOW: usize = 64;

impl<'a> Fields<'a> {
    pub fn get(self, place: usize) -> Field<'a> {
        let Span { start, length, form } = self.spans[place];
        let buffer = match form {
            Form::Plain => self.input,
            Form::Decoded => self.decoded,
            Form::Null => return Field::Null,
            Form::Default => return Field::Default,
        };
        Field::Value(Text { rest: &buffer[start as usize..], length: length as usize })
    }

    /// The places of those that are [`Field::Default`].
    pub fn marked(self) -> impl Iterator<Item = usize> {
        (0..).zip(self.spans).filter(|(_, span)| span.form == Form::Default).map(|(place, _)| place)
    }

    /// Converts the fields from `first` on, while they are null or short and plain. Returns the
    /// place of the one that it stops at.
    #[inline(never)]
    pub fn convert<const IS_BINARY: bool>(
        &self,
        steps: &[Step],
        first: usize,
        row: &mut Row<'_, impl TimeZone>,
    ) -> Option<usize> {
        let (input, encoding, datums) = (self.input, row.encoding, &mut *row.datums);
        let mut tuple = std::mem::take(&mut row.tuple);
        let stop = steps[first..].iter().zip(&self.spans[first..]).position(|(step, span)| {
            let Some(parser) = &step.parser else { return true };
            if span.form == Form::Null {
                (row.nulls[usize::from(step.column)], row.has_null) = (true, true);
                return false;
            }
            let (start, length) = (span.start as usize, span.length as usize);
            let Some(rest) = input
                .get(start..start + WINDOW)
                .filter(|_| span.form == Form::Plain && length <= WINDOW)
            else {
                return true;
            };
            let text = Text { rest, length };
            let datum = tuple.in_window(
                #[inline(always)]
                |tuple| match parser {
                    Parser::Char(length) if *length as usize > WINDOW => None,
                    _ if IS_BINARY => parser.receive(text, encoding, tuple),
                    _ => parser.parse(text, encoding, row.zone, tuple),
                },
            );
            datum.map(|datum| datums[usize::from(step.column)] = datum).is_none()
        });
        row.tuple = tuple;
        stop.map(|count| first + count)
    }
}

impl<Z: TimeZone> Row<'_, Z> {
    /// Converts one value of any length.
    #[inline(never)]
    pub fn convert<const IS_BINARY: bool>(
        &mut self,
        parser: &Parser,
        text: Text<'_>,
    ) -> Option<usize> {
        self.scratch.convert::<IS_BINARY>(parser, text, (self.encoding, self.zone), &mut self.tuple)
    }
}
