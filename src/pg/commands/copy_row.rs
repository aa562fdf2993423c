//! Making a row of a COPY from its fields.

use std::ptr::null_mut;
use std::slice;

use pgrx::pg_sys::{self, Datum, ExprState};

use super::copy_columns::{Column, SessionZone};
use super::copy_state::CopyFromState;
use crate::parse::{
    ChunkParser, Dialect, Encoding, Field, Fields, ParsedRow, Parser, Row, Splitter, Step, Text,
    TimeZone, TupleBuilder, TupleSpace,
};
use crate::pg::executor::expression::evaluate;
use crate::pg::sys::raw::guarded;
use crate::pg::{Slot, Tid};

pub struct RowMaker<'a> {
    /// Of the kind for heap tuples. It has the row's values too, or only those.
    slot: *mut pg_sys::HeapTupleTableSlot,
    columns: Box<[Column]>,
    steps: Box<[Step]>,
    /// The columns that the input lacks.
    unlisted: Vec<usize>,
    defaults: Vec<(usize, *mut ExprState)>,
    /// Whether the fields come in the table's order, and are all its values.
    is_in_order: bool,
    encoding: Encoding,
    zone: SessionZone,
    space: TupleSpace,
    /// What that needs beyond the size of a row's input.
    overhead: usize,
    odd_fields: OddFields<'a>,
}

/// For the fields that are not plain values of a type that we parse.
struct OddFields<'a> {
    copy: CopyFromState<'a>,
    /// Its memory is not the statement's per-tuple memory, which is reset as earlier rows are stored.
    context: *mut pg_sys::ExprContext,
    dialect: Option<Dialect>,
    /// What an error shows of a field that asks for its default.
    default_text: Option<Vec<u8>>,
}

impl<'a> RowMaker<'a> {
    /// # Safety
    /// The executor's state outlasts it.
    pub(super) unsafe fn new(copy: CopyFromState<'a>, estate: *mut pg_sys::EState) -> Self {
        let (columns, defaults) = (copy.columns(), copy.defaults());
        let mut is_listed = vec![false; copy.table().columns().len()];
        columns.iter().for_each(|column| is_listed[column.number] = true);
        let overhead =
            |column: &Column| TupleSpace::OVERHEAD + column.parser.map_or(0, Parser::padding);
        let step = |column: &Column| Step {
            parser: column.parser.filter(|_| !column.forces_null && !column.forces_not_null),
            column: column.number as u16,
        };
        // SAFETY: the executor's state owns both, and frees them.
        let (slot, context) = unsafe {
            let (row_type, kind) = (copy.table().data().rd_att, &raw const pg_sys::TTSOpsHeapTuple);
            (
                pg_sys::ExecInitExtraTupleSlot(estate, row_type, kind),
                pg_sys::CreateExprContext(estate),
            )
        };
        Self {
            slot: slot.cast(),
            unlisted: (0..is_listed.len()).filter(|&number| !is_listed[number]).collect(),
            is_in_order: defaults.is_empty() && columns.is_sorted_by_key(|column| column.number),
            defaults,
            encoding: copy.encoding(),
            zone: SessionZone::default(),
            space: TupleSpace::default(),
            overhead: columns.iter().map(overhead).sum(),
            steps: columns.iter().map(step).collect(),
            columns,
            odd_fields: OddFields {
                copy,
                context,
                dialect: copy.dialect(),
                default_text: copy.dialect().and_then(|it| it.default_text()),
            },
        }
    }

    pub(super) fn field_count(&self) -> usize {
        self.columns.len()
    }

    /// For making the same rows with no server.
    pub(super) fn chunk_parser(&mut self, splitter: Splitter) -> ChunkParser {
        let copy = self.odd_fields.copy;
        ChunkParser {
            splitter,
            eol: copy.eol(),
            steps: self.steps.clone(),
            unlisted: (0..copy.table().columns().len())
                .map(|n| self.unlisted.contains(&n))
                .collect(),
            overhead: self.overhead,
            encoding: self.encoding,
            is_z_utc: self.zone.is_z_utc(),
        }
    }

    #[inline(always)]
    pub(super) fn context(&self) -> *mut pg_sys::ExprContext {
        self.odd_fields.context
    }

    /// Lets go of the last row, and leaves the slot to be given values.
    #[inline(always)]
    pub(super) fn start_row(&mut self) -> *mut pg_sys::TupleTableSlot {
        let slot = self.slot.cast::<pg_sys::TupleTableSlot>();
        // SAFETY: `ExecClearTuple` and `ExecStoreVirtualTuple`. Only a materialized slot owns anything.
        unsafe {
            if u32::from((*slot).tts_flags) & pg_sys::TTS_FLAG_SHOULDFREE != 0 {
                guarded(|| (*(*slot).tts_ops).clear.unwrap_unchecked()(slot));
            }
            (*self.slot).tuple = null_mut();
            (*slot).tts_flags &= !(pg_sys::TTS_FLAG_EMPTY as u16);
            (*slot).tts_nvalid = (*(*slot).tts_tupleDescriptor).natts as i16;
            (*slot).tts_tid = Tid { block: pg_sys::InvalidBlockNumber, offset: 0 }.to_raw();
            (*slot).tts_tableOid = self.odd_fields.copy.table().oid();
        }
        slot
    }

    /// # Safety
    /// The slot has been given all its values since [`Self::start_row`].
    #[inline(always)]
    pub(super) unsafe fn row(&mut self) -> Slot<'_> {
        // SAFETY: the slot has just been filled, and is lent until the next row.
        unsafe { Slot::from_raw(self.slot.cast()) }
    }

    /// The slot's values and their flags.
    ///
    /// # Safety
    /// The slot is not in use, and they are not kept.
    #[inline(always)]
    unsafe fn values<'s>(&self) -> (&'s mut [usize], &'s mut [bool]) {
        // SAFETY: the slot has a value and a flag for each column.
        unsafe {
            let slot = &(*self.slot).base;
            let count = slot.tts_nvalid as usize;
            (
                slice::from_raw_parts_mut(slot.tts_values.cast(), count),
                slice::from_raw_parts_mut(slot.tts_isnull, count),
            )
        }
    }

    /// Gives the slot its values, from a row whose input has `size` bytes. `None` leaves the row to
    /// the server, with no default drawn.
    #[inline(never)]
    pub(super) fn fill<const IS_BINARY: bool>(
        &mut self,
        fields: Fields<'_>,
        size: usize,
    ) -> Option<()> {
        // SAFETY: the last row has been let go of.
        let (datums, nulls) = unsafe { self.values() };
        let Self { columns, odd_fields, .. } = self;
        let has_markers = !IS_BINARY && odd_fields.has_marker() && fields.marked().next().is_some();
        if has_markers && fields.marked().any(|place| columns[place].default.is_none()) {
            return None;
        }
        nulls.fill(false);
        self.unlisted.iter().for_each(|&number| nulls[number] = true);
        let mut row = Row {
            tuple: self.space.begin(nulls.len(), size + self.overhead),
            datums,
            nulls,
            has_null: !self.unlisted.is_empty(),
            encoding: self.encoding,
            zone: &mut self.zone,
        };
        let (mut is_whole, mut next) = (self.is_in_order && !has_markers, 0);
        while let Some(place) = fields.convert::<IS_BINARY>(&self.steps, next, &mut row) {
            is_whole &=
                odd_fields.convert::<IS_BINARY>(&columns[place], fields.get(place), &mut row)?;
            next = place + 1;
        }
        if is_whole {
            // SAFETY: the bytes stay as they are until the next row.
            unsafe { store_tuple(self.slot, row.tuple.finish(row.nulls, row.has_null)) };
            return Some(());
        }
        for column in
            has_markers.then(|| fields.marked()).into_iter().flatten().map(|place| &columns[place])
        {
            let (datum, is_null) = odd_fields.draw_default(column, &mut row.tuple)?;
            (row.datums[column.number], row.nulls[column.number]) = (datum.value(), is_null);
        }
        self.draw_defaults(datums, nulls);
        Some(())
    }

    /// Makes the row from one that a thread has parsed, whose chunk is kept until the next row.
    #[inline(always)]
    pub(super) fn fill_from(&mut self, parsed: ParsedRow<'_>) -> Option<()> {
        // SAFETY: the last row has been let go of.
        let (datums, nulls) = unsafe { self.values() };
        datums.copy_from_slice(parsed.datums);
        nulls.copy_from_slice(parsed.nulls);
        if self.is_in_order && parsed.odd_fields().len() == 0 {
            // SAFETY: the bytes stay as they are until the next row.
            unsafe { store_tuple(self.slot, &mut parsed.space[parsed.tuple]) };
            return Some(());
        }
        let mut row = Row {
            tuple: self.space.begin(nulls.len(), parsed.extent.size + self.overhead),
            datums,
            nulls,
            has_null: false,
            encoding: self.encoding,
            zone: &mut self.zone,
        };
        for (place, field) in parsed.odd_fields() {
            match self.odd_fields.dialect {
                Some(_) => {
                    self.odd_fields.convert::<false>(&self.columns[place], field, &mut row)?
                }
                None => self.odd_fields.convert::<true>(&self.columns[place], field, &mut row)?,
            };
        }
        self.draw_defaults(datums, nulls);
        Some(())
    }

    #[inline(always)]
    fn draw_defaults(&self, datums: &mut [usize], nulls: &mut [bool]) {
        for &(number, default) in &self.defaults {
            // SAFETY: a default refers to no column.
            let (datum, is_null) = unsafe { evaluate(default, self.odd_fields.context) };
            (datums[number], nulls[number]) = (datum.value(), is_null);
        }
    }
}

/// # Safety
/// `tuple` has the slot's values, and outlasts its row.
#[inline(always)]
unsafe fn store_tuple(slot: *mut pg_sys::HeapTupleTableSlot, tuple: &mut [u8]) {
    // SAFETY: the slot has room for the header.
    unsafe {
        let header = &raw mut (*slot).tupdata;
        ((*header).t_len, (*header).t_data) = (tuple.len() as u32, tuple.as_mut_ptr().cast());
        (*header).t_self = (*slot).base.tts_tid;
        (*slot).tuple = header;
    }
}

impl OddFields<'_> {
    #[inline(always)]
    fn has_marker(&self) -> bool {
        self.dialect.as_ref().is_some_and(|dialect| dialect.default.is_some())
    }

    /// Returns whether the row's tuple is still whole.
    #[inline(never)]
    fn convert<const IS_BINARY: bool>(
        &self,
        column: &Column,
        field: Field<'_>,
        row: &mut Row<'_, SessionZone>,
    ) -> Option<bool> {
        let field = self.force(column, field);
        let parsed = match (column.parser, field) {
            (_, Field::Default) => return Some(false),
            (Some(parser), Field::Value(text)) => row.convert::<IS_BINARY>(parser, text),
            (None, Field::Value(_)) => None,
            (parser, Field::Null) => {
                (row.nulls[column.number], row.has_null) = (true, true);
                parser.and(Some(0))
            }
        };
        let text = field
            .value()
            .filter(|_| parsed.is_none())
            .map(|text| (row.tuple.terminated(text), text.len()));
        row.datums[column.number] =
            parsed.or_else(|| Some(self.copy.convert(column, text)?.value()))?;
        Some(text.is_none())
    }

    /// FORCE_NULL and FORCE_NOT_NULL.
    fn force<'f>(&'f self, column: &Column, field: Field<'f>) -> Field<'f> {
        let null = self.dialect.as_ref().map(|dialect| Text::from(&dialect.null[..]));
        match (field, null) {
            (Field::Null, Some(null)) if column.forces_not_null => Field::Value(null),
            (Field::Value(text), Some(null)) if column.forces_null && text == null => Field::Null,
            _ => field,
        }
    }

    #[inline(always)]
    fn draw_default(&self, column: &Column, tuple: &mut TupleBuilder<'_>) -> Option<(Datum, bool)> {
        let (marker, default) = (tuple.terminated(self.default_text.as_ref()?), column.default?);
        // SAFETY: a default refers to no column.
        Some(self.copy.in_column(column, marker, || unsafe { evaluate(default, self.context) }))
    }
}
