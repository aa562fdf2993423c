//! Reading the rows of a COPY: ordinary ones by our own parsers, and any other by the server's.

use std::rc::Rc;
use std::slice;

use pgrx::pg_sys::{self, Datum, ExprState};

use super::copy_columns::{Column, SessionZone};
use super::copy_input::show_progress;
use super::copy_lines::ErrorContext;
use super::copy_state::CopyFromState;
use crate::parse::{Arena, BinarySplitter, Dialect, Encoding, Field, LineSplitter, Parser};
use crate::pg::Slot;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::sys::raw::guarded;
use crate::pg::sys::{memory, version};

enum Splitter {
    Lines(LineSplitter),
    Binary(BinarySplitter),
}

pub struct CopyReader<'a> {
    errors: Rc<ErrorContext<'a>>,
    insert: ModifyTableState<'a>,
    splitter: Option<Splitter>,
    row: RowMaker<'a>,
    excluded: u64,
    /// Those that the server has not had to read for us.
    pub parsed_rows: u64,
}

/// Fills a slot from fields.
struct RowMaker<'a> {
    copy: CopyFromState<'a>,
    slot: *mut pg_sys::TupleTableSlot,
    /// Its memory is not the statement's per-tuple memory, which is reset as earlier rows are stored.
    context: *mut pg_sys::ExprContext,
    columns: Box<[Column]>,
    /// The columns that the input lacks.
    unlisted: Vec<usize>,
    defaults: Vec<(usize, *mut ExprState)>,
    /// Which of `columns` have the DEFAULT marker in this row.
    marked: Vec<usize>,
    dialect: Option<Dialect>,
    encoding: Encoding,
    zone: SessionZone,
    arena: Arena,
    /// What the arena needs beyond the size of a row's input.
    overhead: usize,
}

impl<'a> CopyReader<'a> {
    pub fn new(
        copy: CopyFromState<'a>,
        insert: ModifyTableState<'a>,
        errors: Rc<ErrorContext<'a>>,
        may_use_vectors: bool,
    ) -> Self {
        let (columns, dialect, estate) = (copy.columns(), copy.dialect(), insert.estate());
        let splitter = match dialect.clone() {
            _ if copy.skips_fields() => None,
            Some(dialect) => {
                LineSplitter::new(dialect, columns.len(), may_use_vectors).map(Splitter::Lines)
            }
            None => Some(Splitter::Binary(BinarySplitter::new(columns.len()))),
        };
        let mut is_listed = vec![false; copy.table().columns().len()];
        columns.iter().for_each(|column| is_listed[column.number] = true);
        let overhead = |column: &Column| Arena::OVERHEAD + column.parser.map_or(0, Parser::padding);
        // SAFETY: the executor's state owns both, and frees them.
        let (slot, context) = unsafe {
            let (row_type, kind) = (copy.table().data().rd_att, &raw const pg_sys::TTSOpsVirtual);
            (
                pg_sys::ExecInitExtraTupleSlot(estate, row_type, kind),
                pg_sys::CreateExprContext(estate),
            )
        };
        let row = RowMaker {
            copy,
            slot,
            context,
            unlisted: (0..is_listed.len()).filter(|&number| !is_listed[number]).collect(),
            defaults: copy.defaults(),
            marked: Vec::new(),
            dialect,
            encoding: copy.encoding(),
            zone: SessionZone::default(),
            arena: Arena::default(),
            overhead: columns.iter().map(overhead).sum(),
            columns,
        };
        Self { errors, insert, splitter, row, excluded: 0, parsed_rows: 0 }
    }

    /// The next row that passes the WHERE clause, with its defaults.
    #[inline(always)]
    pub fn next(&mut self) -> Option<Slot<'_>> {
        let RowMaker { copy, slot, context, .. } = self.row;
        // SAFETY: the steps of `CopyFrom`, on a virtual slot of the table's type.
        unsafe {
            loop {
                pgrx::check_for_interrupts!();
                if u32::from((*slot).tts_flags) & pg_sys::TTS_FLAG_SHOULDFREE != 0 {
                    guarded(|| (*(*slot).tts_ops).clear.unwrap_unchecked()(slot));
                }
                let row_memory = (*context).ecxt_per_tuple_memory;
                memory::reset_if_used(row_memory);
                show_progress(
                    pg_sys::PROGRESS_COPY_TUPLES_PROCESSED,
                    self.insert.counted_rows().unwrap_or(0),
                );
                let is_wanted = memory::within(
                    row_memory,
                    #[inline(always)]
                    || {
                        if self.parse_row().is_none() && !self.have_row_read()? {
                            return Some(false);
                        }
                        (*slot).tts_flags &= !(pg_sys::TTS_FLAG_EMPTY as u16);
                        (*slot).tts_nvalid = (*(*slot).tts_tupleDescriptor).natts as i16;
                        (*slot).tts_tableOid = copy.table().oid();
                        Some(copy.data().qualexpr.is_null() || self.passes_filter())
                    },
                )?;
                if is_wanted {
                    return Some(Slot::from_raw(slot));
                }
            }
        }
    }

    /// `None`, with nothing consumed, for a row that is not ordinary.
    #[inline(always)]
    fn parse_row(&mut self) -> Option<()> {
        let copy = self.row.copy;
        // SAFETY: only `have_row_read` has the server read, and it first lets go of the text.
        let input = unsafe { copy.unread() };
        let line = copy.data().cur_lineno;
        let (extent, is_made) = match self.splitter.as_mut()? {
            Splitter::Lines(splitter) => {
                let extent = splitter.split(input, copy.eol()?)?;
                // SAFETY: as above.
                unsafe { self.errors.set_current(Some(&input[..extent.text_length])) };
                copy.change(|state| state.cur_lineno += extent.lines);
                (extent, self.row.fill::<false>(splitter.fields(input), extent.size))
            }
            Splitter::Binary(splitter) => {
                let extent = splitter.split(input)?;
                copy.change(|state| state.cur_lineno += extent.lines);
                (extent, self.row.fill::<true>(splitter.fields(input), extent.size))
            }
        };
        copy.change(|state| state.cur_lineno = line);
        is_made?;
        copy.consume(extent);
        self.parsed_rows += 1;
        Some(())
    }

    /// Has the server read a row. False if ON_ERROR skips it, and `None` after the last.
    #[inline(never)]
    fn have_row_read(&mut self) -> Option<bool> {
        let RowMaker { copy, slot, context, .. } = self.row;
        // SAFETY: the row's memory is current, as `NextCopyFrom` requires.
        unsafe {
            self.errors.set_current(None);
            copy.change(|state| state.line_buf_valid = false);
            copy.gather_messages();
            if !pg_sys::NextCopyFrom(copy.0.cast(), context, (*slot).tts_values, (*slot).tts_isnull)
            {
                copy.end_input();
                return None;
            }
            Some(!version::skips_row(copy.0))
        }
    }

    #[inline(never)]
    fn passes_filter(&mut self) -> bool {
        let RowMaker { copy, slot, context, .. } = self.row;
        // SAFETY: `ExecQual`, for a row of the table's type.
        let passes = unsafe {
            (*context).ecxt_scantuple = slot;
            evaluate(copy.data().qualexpr, context).0.value() as u8 != 0
        };
        if !passes {
            self.excluded += 1;
            show_progress(pg_sys::PROGRESS_COPY_TUPLES_EXCLUDED, self.excluded);
        }
        passes
    }
}

/// The value, and whether it is null.
///
/// # Safety
/// `context` has all that the expression refers to.
#[inline]
unsafe fn evaluate(expression: *mut ExprState, context: *mut pg_sys::ExprContext) -> (Datum, bool) {
    let mut is_null = false;
    // SAFETY: the caller's.
    let value = unsafe {
        guarded(|| (*expression).evalfunc.unwrap_unchecked()(expression, context, &mut is_null))
    };
    (value, is_null)
}

impl RowMaker<'_> {
    /// `None` leaves the row to the server. No default has been drawn by then.
    #[inline(always)]
    fn fill<'f, const IS_BINARY: bool>(
        &mut self,
        fields: impl Iterator<Item = Field<'f>>,
        size: usize,
    ) -> Option<()> {
        // SAFETY: the slot has a value and a flag for each column, and is not in use.
        let (values, nulls) = unsafe {
            let count = (*(*self.slot).tts_tupleDescriptor).natts as usize;
            (
                slice::from_raw_parts_mut((*self.slot).tts_values, count),
                slice::from_raw_parts_mut((*self.slot).tts_isnull, count),
            )
        };
        let Self { copy, arena, zone, .. } = self;
        arena.reset(size + self.overhead);
        self.marked.clear();
        for (place, (column, field)) in self.columns.iter().zip(fields).enumerate() {
            let mut text = match field {
                Field::Value(text) => Some(text),
                Field::Null => None,
                Field::Default => {
                    self.marked.push(column.default.and(Some(place))?);
                    continue;
                }
            };
            if column.is_forced {
                let null = &self.dialect.as_ref()?.null[..];
                text = match text {
                    None => column.forces_not_null.then_some(null),
                    text => text.filter(|&text| !column.forces_null || text != null),
                };
            }
            let datum = match (column.parser, text) {
                (Some(parser), Some(bytes)) if IS_BINARY => {
                    parser.receive(bytes, self.encoding, arena)
                }
                (Some(parser), Some(text)) => parser.parse(text, self.encoding, zone, arena),
                (Some(_), None) => Some(0),
                (None, _) => None,
            };
            values[column.number] = match datum {
                Some(datum) => datum.into(),
                None => copy.convert(column, text, arena)?,
            };
            nulls[column.number] = text.is_none();
        }
        self.unlisted.iter().for_each(|&number| nulls[number] = true);
        for column in self.marked.iter().map(|&place| &self.columns[place]) {
            let marker = arena.terminated(self.dialect.as_ref()?.default.as_ref()?);
            // SAFETY: a default refers to no column.
            let draw = || column.default.map(|default| unsafe { evaluate(default, self.context) });
            (values[column.number], nulls[column.number]) = copy.in_column(column, marker, draw)?;
        }
        for &(number, default) in &self.defaults {
            // SAFETY: as above.
            (values[number], nulls[number]) = unsafe { evaluate(default, self.context) };
        }
        Some(())
    }
}
