//! A stretch of input, parsed before the reader comes to it.
//!
//! Where its first row starts is a guess, since a line can end inside quotes. A wrong guess only
//! wastes time: a row is given out only for the very bytes that it was parsed from.

use std::ops::Range;

use super::encoder::{ROW_SPACE, RUN_SIZE};
use super::{
    Date, Encoder, Encoding, Eol, Extent, Field, Row, Run, Scratch, Splitter, Step, Text, TimeZone,
    TupleBuilder,
};
use crate::memory;
use crate::page::Rows;

/// Each try may read to the chunk's end.
const MOST_FAILURES_IN_A_ROW: usize = 64;

/// What a COPY's rows look like.
#[derive(Clone)]
pub struct ChunkParser {
    pub splitter: Splitter,
    /// `None` in the binary format.
    pub eol: Option<Eol>,
    pub steps: Box<[Step]>,
    /// For each of the table's columns, whether the input lacks it.
    pub unlisted: Box<[bool]>,
    /// What a row's values may take beyond the size of its input.
    pub overhead: usize,
    /// Whether any step is [unchecked](Step::unchecked). Such a field takes room for its value and for its text.
    pub has_checks: bool,
    pub encoding: Encoding,
    pub is_z_utc: bool,
    /// `None` unless rows may be taken in runs.
    pub encoder: Option<Encoder>,
}

/// Local times are left to the reader, which can ask the server.
pub(super) struct UnknownZone {
    pub is_z_utc: bool,
}

impl TimeZone for UnknownZone {
    fn offset(&mut self, _: Date, _: u32) -> Option<i32> {
        None
    }

    fn is_z_utc(&mut self) -> bool {
        self.is_z_utc
    }
}

struct Entry {
    /// In the text.
    start: u32,
    extent: Extent,
    /// In the space.
    tuple: Range<u32>,
    /// The space has its encoded row in place of its tuple and its values.
    is_encoded: bool,
    odd_fields: Range<u32>,
}

/// One that the reader must look at: its place in the row, whether it has its [unchecked](Step::unchecked)
/// value, and its text in the space unless it is null.
type OddField = (u16, bool, Option<Range<u32>>);

pub struct Chunk {
    /// The positions in the input at which its rows may start.
    pub starts: Range<u64>,
    /// The input from the byte before those, with the last row's end if that is near.
    pub text: Vec<u8>,
    /// Whether it ran out of room before their end.
    pub is_cut_short: bool,
    entries: Vec<Entry>,
    /// The first that the reader has not passed.
    next: usize,
    columns: usize,
    datums: Vec<usize>,
    nulls: Vec<bool>,
    odd_fields: Vec<OddField>,
    /// Datums point into this, so it never moves.
    space: Box<[u8]>,
}

pub struct ParsedRow<'a> {
    pub extent: Extent,
    /// By column.
    pub datums: &'a [usize],
    pub nulls: &'a [bool],
    /// It holds the fields in the input's order, and only if none is odd.
    pub tuple: Range<usize>,
    pub space: &'a mut [u8],
    odd_fields: &'a [OddField],
}

impl ParsedRow<'_> {
    /// The fields that are not done, each with its place and whether it only needs checking.
    pub fn odd_fields(&self) -> impl ExactSizeIterator<Item = (usize, bool, Field<'_>)> {
        self.odd_fields.iter().map(|(place, is_parsed, text)| {
            let text = text.as_ref().map(|text| Text::from(&self.space[widen(text)]));
            (usize::from(*place), *is_parsed, text.map_or(Field::Null, Field::Value))
        })
    }
}

fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl Chunk {
    /// For a table of so many columns. It takes `memory` bytes, given no more than
    /// [`Self::most_text`].
    pub fn new(memory: usize, columns: usize) -> Self {
        let rows = memory / 3 / (size_of::<Entry>() + columns * (size_of::<usize>() + 1));
        Self {
            starts: 0..0,
            text: memory::with_capacity(Self::most_text(memory)),
            is_cut_short: false,
            entries: memory::with_capacity(rows),
            next: 0,
            columns,
            datums: memory::filled(0, rows * columns),
            nulls: memory::filled(false, rows * columns),
            odd_fields: memory::with_capacity(memory / 12 / size_of::<OddField>()),
            space: memory::filled(0, memory / 3).into(),
        }
    }

    pub fn most_text(memory: usize) -> usize {
        memory / 4
    }

    /// Parses the rows that seem to start within [`Self::starts`].
    pub fn parse(&mut self, parser: &mut ChunkParser) {
        (self.next, self.is_cut_short) = (0, false);
        self.entries.clear();
        self.odd_fields.clear();
        let (text, scratch) =
            (std::mem::take(&mut self.text), &mut (Scratch::default(), [0; ROW_SPACE]));
        let end = text.len().min(1 + (self.starts.end - self.starts.start) as usize);
        let (mut start, mut used, mut failures) = (parser.guess_start(&text, 0), 0, 0);
        while start < end && failures < MOST_FAILURES_IN_A_ROW && !self.is_cut_short {
            let size = match parser.eol {
                Some(_) => self.add_row::<false>(parser, scratch, &text, start, &mut used),
                None => self.add_row::<true>(parser, scratch, &text, start, &mut used),
            };
            (start, failures) = match size {
                Some(size) => (start + size, 0),
                None => (parser.guess_start(&text, start), failures + 1),
            };
        }
        self.text = text;
    }

    /// Returns the size of its input.
    #[inline(always)]
    fn add_row<const IS_BINARY: bool>(
        &mut self,
        parser: &mut ChunkParser,
        (scratch, encoded): &mut (Scratch, [u8; ROW_SPACE]),
        text: &[u8],
        start: usize,
        used: &mut usize,
    ) -> Option<usize> {
        let (extent, fields) = parser.splitter.split(&text[start..], parser.eol)?;
        let values = self.entries.len() * self.columns..(self.entries.len() + 1) * self.columns;
        let has_room = values.end <= self.datums.len()
            && self.odd_fields.len() + parser.steps.len() <= self.odd_fields.capacity();
        let base = self.space.as_ptr().addr();
        let tuple = TupleBuilder::within(
            &mut self.space[*used..],
            self.columns,
            (extent.size + parser.overhead) << u8::from(parser.has_checks),
        );
        let Some(tuple) = tuple.filter(|_| has_room) else {
            self.is_cut_short = true;
            return None;
        };
        self.nulls[values.clone()].copy_from_slice(&parser.unlisted);
        let mut row = Row {
            tuple,
            datums: &mut self.datums[values.clone()],
            nulls: &mut self.nulls[values],
            has_null: parser.steps.len() < self.columns,
            encoding: parser.encoding,
            zone: &mut UnknownZone { is_z_utc: parser.is_z_utc },
            scratch,
        };
        let place_of =
            |address: usize, size| (address - base) as u32..(address - base + size) as u32;
        let (first_odd, mut next) = (self.odd_fields.len() as u32, 0);
        while let Some(place) = fields.convert::<IS_BINARY>(&parser.steps, next, &mut row) {
            let (step, field) = (&parser.steps[place], fields.get(place));
            let datum = match (step.parser.as_ref().or(step.unchecked.as_ref()), field) {
                (_, Field::Default) => return None,
                (Some(parser), Field::Value(text)) => row.convert::<IS_BINARY>(parser, text),
                _ => None,
            };
            row.datums[usize::from(step.column)] = datum.unwrap_or(0);
            if datum.is_none() || step.parser.is_none() {
                let keep = |text| place_of(row.tuple.terminated(text).addr(), text.len());
                self.odd_fields.push((place as u16, datum.is_some(), field.value().map(keep)));
            }
            next = place + 1;
        }
        let tuple = row.tuple.finish(row.nulls, row.has_null);
        let odd_fields = first_odd..self.odd_fields.len() as u32;
        let encoder = parser.encoder.as_ref().filter(|_| odd_fields.is_empty());
        let size =
            encoder.and_then(|it| it.encode(tuple, row.has_null.then_some(row.nulls), encoded));
        let mut tuple = place_of(tuple.as_ptr().addr(), tuple.len());
        if let Some(size) = size {
            self.space[*used..][..size].copy_from_slice(&encoded[..size]);
            tuple = place_of(base + *used, size);
        }
        *used = tuple.end as usize;
        self.entries.push(Entry {
            start: start as u32,
            extent,
            tuple,
            is_encoded: size.is_some(),
            odd_fields,
        });
        Some(extent.size)
    }

    /// Passes the rows before a position, which must not go back.
    #[inline(always)]
    fn seek(&mut self, position: u64) -> Option<()> {
        let start = position.checked_sub(self.starts.start)? as usize + 1;
        while (self.entries.get(self.next)?.start as usize) < start {
            self.next += 1;
        }
        Some(())
    }

    /// The encoded rows that `input` starts with, which may be none. `None` if its first row has not been
    /// parsed here.
    pub fn run_at(&mut self, position: u64, input: &[u8]) -> Option<Run<'_>> {
        self.seek(position)?;
        let (first, mut run) = (&self.entries[self.next], Run::default());
        (self.starts.start + u64::from(first.start) == position + 1).then_some(())?;
        let (start, mut rows) = (first.start as usize, first.tuple.start..first.tuple.start);
        for entry in &self.entries[self.next..] {
            let follows = entry.is_encoded && entry.start as usize == start + run.size;
            if !follows || run.size + entry.extent.size >= input.len() || rows.len() >= RUN_SIZE {
                break;
            }
            (run.count, run.lines) = (run.count + 1, run.lines + entry.extent.lines);
            (run.size, rows.end) = (run.size + entry.extent.size, entry.tuple.end);
        }
        let is_same = input.starts_with(&self.text[start..][..run.size]);
        is_same.then(|| Run { rows: Rows::new(&self.space[widen(&rows)]), ..run })
    }

    /// The row that `input` starts with, if it has been parsed here and not encoded. `position` says where to look.
    #[inline(always)]
    pub fn row_at(&mut self, position: u64, input: &[u8]) -> Option<ParsedRow<'_>> {
        self.seek(position)?;
        let (entry, values) =
            (&self.entries[self.next], self.next * self.columns..(self.next + 1) * self.columns);
        // The server looks past a carriage return before it ends the line.
        let text = &self.text[entry.start as usize..][..entry.extent.size];
        (!entry.is_encoded && input.len() > text.len() && input.starts_with(text)).then(|| {
            ParsedRow {
                extent: entry.extent,
                datums: &self.datums[values.clone()],
                nulls: &self.nulls[values],
                tuple: widen(&entry.tuple),
                space: &mut self.space,
                odd_fields: &self.odd_fields[widen(&entry.odd_fields)],
            }
        })
    }
}

impl ChunkParser {
    /// The first place after `known` at which a row could start, or the text's end.
    fn guess_start(&self, text: &[u8], known: usize) -> usize {
        let found = match self.eol {
            Some(Eol::Cr) => memchr::memchr(b'\r', &text[known..]),
            Some(Eol::Nl | Eol::CrNl) => memchr::memchr(b'\n', &text[known..]),
            None => {
                let count = (self.steps.len() as u16).to_be_bytes();
                memchr::memmem::find(text.get(known + 1..).unwrap_or_default(), &count)
            }
        };
        found.map_or(text.len(), |found| known + found + 1)
    }
}
