//! Rows that go from the input straight to the layout of the page writer, a run at a time.
//!
//! That is for a table which only checks its rows for nulls. Any row that would not pass, or that
//! needs the server for a value or for TOAST, ends the run.

use super::{ChunkParser, Field, Fields, Row, Scratch, Step, TimeZone, TupleSpace};
use crate::page::{Layout, PAGE_SIZE, Rows, TUPLE_FIELDS_SIZE};

/// A run ends once it has so many bytes, which are still in the processor's cache when they are stored.
pub(super) const RUN_SIZE: usize = 16 * 1024;
/// What [`Encoder::encode`] needs to work in.
pub(super) const ROW_SPACE: usize = PAGE_SIZE;

/// What a table asks of a row.
#[derive(Clone)]
pub struct Encoder {
    pub layout: Layout,
    /// The columns that are NOT NULL.
    pub required: Vec<usize>,
    pub is_frozen: bool,
}

/// Consecutive rows at the start of some input.
#[derive(Clone, Copy, Default)]
pub struct Run<'a> {
    pub rows: Rows<'a>,
    pub count: u64,
    /// Of their input.
    pub size: usize,
    pub lines: u64,
}

impl Encoder {
    /// For a row that has all its values in its tuple. Returns the encoded size.
    #[inline(always)]
    pub(super) fn encode(
        &self,
        tuple: &[u8],
        nulls: Option<&[bool]>,
        out: &mut [u8],
    ) -> Option<usize> {
        let is_refused =
            nulls.is_some_and(|nulls| self.required.iter().any(|&column| nulls[column]));
        (!is_refused).then_some(())?;
        self.layout.copy(&tuple[TUPLE_FIELDS_SIZE..], self.is_frozen, out)
    }
}

/// Makes runs on the reader's own thread.
pub struct RunMaker {
    parser: ChunkParser,
    space: TupleSpace,
    scratch: Scratch,
    datums: Vec<usize>,
    nulls: Vec<bool>,
    out: Vec<u8>,
}

#[inline(always)]
fn convert<const IS_BINARY: bool>(
    fields: Fields<'_>,
    steps: &[Step],
    row: &mut Row<'_, impl TimeZone>,
) -> Option<()> {
    let mut next = 0;
    while let Some(place) = fields.convert::<IS_BINARY>(steps, next, row) {
        let (Step { parser, column, .. }, Field::Value(text)) = (&steps[place], fields.get(place))
        else {
            return None;
        };
        row.datums[usize::from(*column)] = row.convert::<IS_BINARY>(parser.as_ref()?, text)?;
        next = place + 1;
    }
    Some(())
}

impl RunMaker {
    pub fn new(parser: ChunkParser) -> Self {
        let (columns, (space, scratch)) = (parser.unlisted.len(), Default::default());
        let (datums, nulls, out) =
            (vec![0; columns], vec![false; columns], vec![0; RUN_SIZE + ROW_SPACE]);
        Self { parser, space, scratch, datums, nulls, out }
    }

    pub fn encoder(&self) -> Option<&Encoder> {
        self.parser.encoder.as_ref()
    }

    /// The rows that `input` starts with, which may be none.
    pub fn make(&mut self, input: &[u8], zone: &mut impl TimeZone) -> Run<'_> {
        let (mut run, mut used) = (Run::default(), 0);
        while used < RUN_SIZE
            && let Some(size) = self.add_row(input, zone, &mut run, used)
        {
            used += size;
        }
        Run { rows: Rows::new(&self.out[..used]), ..run }
    }

    #[inline(always)]
    fn add_row(
        &mut self,
        input: &[u8],
        zone: &mut impl TimeZone,
        run: &mut Run<'_>,
        used: usize,
    ) -> Option<usize> {
        let ChunkParser { splitter, eol, steps, unlisted, overhead, encoding, encoder, .. } =
            &mut self.parser;
        let (extent, fields) = splitter.split(&input[run.size..], *eol)?;
        self.nulls.copy_from_slice(unlisted);
        let mut row = Row {
            tuple: self.space.begin(
                unlisted.len(),
                extent.size + *overhead,
                TupleSpace::spare_for(extent.size),
            ),
            datums: &mut self.datums,
            nulls: &mut self.nulls,
            has_null: steps.len() < unlisted.len(),
            encoding: *encoding,
            zone,
            scratch: &mut self.scratch,
        };
        match eol {
            Some(_) => convert::<false>(fields, steps, &mut row)?,
            None => convert::<true>(fields, steps, &mut row)?,
        }
        let tuple = row.tuple.finish(row.nulls, row.has_null);
        let size = encoder.as_ref()?.encode(
            tuple,
            row.has_null.then_some(row.nulls),
            &mut self.out[used..],
        )?;
        (run.count, run.size, run.lines) =
            (run.count + 1, run.size + extent.size, run.lines + extent.lines);
        Some(size)
    }
}
