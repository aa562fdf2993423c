//! Making a row of a COPY from its fields.

use std::ptr::null_mut;
use std::slice;

use pgrx::pg_sys::{self, Datum, ExprState};

use super::copy_columns::{Column, SessionZone};
use super::copy_state::CopyFromState;
use super::copy_types::reads_null_elements;
use crate::parse::{
    ChunkParser, Dialect, Encoder, Encoding, Field, Fields, ParsedRow, Row, Scratch, Splitter,
    Step, Text, TimeZone, TupleBuilder, TupleSpace,
};
use crate::pg::executor::expression::evaluate;
use crate::pg::sys::invalidations;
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
    has_checks: bool,
    may_grow: bool,
    scratch: Scratch,
    /// What its parsers have been chosen by.
    catalogs: invalidations::Watch,
    reads_null_elements: bool,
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
        let catalogs = invalidations::Watch::default();
        catalogs.catch_up();
        let (columns, defaults) = (copy.columns(), copy.defaults());
        let mut is_listed = vec![false; copy.table().columns().len()];
        columns.iter().for_each(|column| is_listed[column.number] = true);
        let readings = || columns.iter().flat_map(|column| &column.reading);
        let step = |column: &Column| {
            let reading =
                column.reading.as_ref().filter(|_| !column.forces_null && !column.forces_not_null);
            let parser = |is_checked| {
                reading
                    .filter(|it| it.checked_as.is_some() == is_checked)
                    .map(|it| it.parser.clone())
            };
            Step { parser: parser(false), unchecked: parser(true), column: column.number as u16 }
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
            scratch: Scratch::default(),
            overhead: columns.len() * TupleSpace::OVERHEAD
                + readings().map(|it| it.parser.padding()).sum::<usize>(),
            has_checks: readings().any(|it| it.checked_as.is_some()),
            may_grow: readings().any(|it| it.parser.grows()),
            catalogs,
            reads_null_elements: reads_null_elements(),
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

    /// Whether its parsers still fit their types, which a function or another session could have altered.
    #[inline(always)]
    pub(super) fn is_current(&self) -> bool {
        let is_unchanged = || {
            self.catalogs.catch_up();
            let now = self.odd_fields.copy.columns();
            now.iter().zip(&self.columns).all(|(now, then)| now.reading == then.reading)
        };
        reads_null_elements() == self.reads_null_elements
            && (self.catalogs.is_current() || is_unchanged())
    }

    /// The sizes for [`TupleSpace::begin`]. A field that is checked takes room for its value and for its text.
    #[inline(always)]
    fn room_for(&self, size: usize) -> (usize, usize) {
        (
            (size + self.overhead) << u8::from(self.has_checks),
            if self.may_grow { TupleSpace::spare_for(size) } else { 0 },
        )
    }

    /// Whether our parsers alone can make a whole tuple of a row.
    pub(super) fn makes_tuples(&self) -> bool {
        self.is_in_order && self.steps.iter().all(|step| step.parser.is_some())
    }

    pub(super) fn zone(&mut self) -> &mut SessionZone {
        &mut self.zone
    }

    /// For making the same rows with no server.
    pub(super) fn chunk_parser(
        &mut self,
        splitter: Splitter,
        encoder: Option<Encoder>,
    ) -> ChunkParser {
        let copy = self.odd_fields.copy;
        ChunkParser {
            splitter,
            eol: copy.eol(),
            steps: self.steps.clone(),
            unlisted: (0..copy.table().columns().len())
                .map(|n| self.unlisted.contains(&n))
                .collect(),
            overhead: self.overhead,
            has_checks: self.has_checks,
            encoding: self.encoding,
            is_z_utc: self.zone.is_z_utc(),
            encoder,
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
        let (size, spare) = self.room_for(size);
        let Self { columns, odd_fields, .. } = self;
        let has_markers = !IS_BINARY && odd_fields.has_marker() && fields.marked().next().is_some();
        if has_markers && fields.marked().any(|place| columns[place].default.is_none()) {
            return None;
        }
        nulls.fill(false);
        self.unlisted.iter().for_each(|&number| nulls[number] = true);
        let mut row = Row {
            tuple: self.space.begin(nulls.len(), size, spare),
            datums,
            nulls,
            has_null: !self.unlisted.is_empty(),
            encoding: self.encoding,
            zone: &mut self.zone,
            scratch: &mut self.scratch,
        };
        let (mut is_whole, mut next) = (self.is_in_order && !has_markers, 0);
        while let Some(place) = fields.convert::<IS_BINARY>(&self.steps, next, &mut row) {
            is_whole &= odd_fields.convert::<IS_BINARY>(
                &columns[place],
                fields.get(place),
                false,
                &mut row,
            )?;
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
        let (size, spare) = self.room_for(parsed.extent.size);
        let mut row = Row {
            tuple: self.space.begin(nulls.len(), size, spare),
            datums,
            nulls,
            has_null: false,
            encoding: self.encoding,
            zone: &mut self.zone,
            scratch: &mut self.scratch,
        };
        for (place, is_parsed, field) in parsed.odd_fields() {
            match self.odd_fields.dialect {
                Some(_) => self.odd_fields.convert::<false>(
                    &self.columns[place],
                    field,
                    is_parsed,
                    &mut row,
                )?,
                None => self.odd_fields.convert::<true>(
                    &self.columns[place],
                    field,
                    is_parsed,
                    &mut row,
                )?,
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

    /// With `is_parsed` the row has the field's value, which is not checked yet. Returns whether the row's tuple
    /// is still whole.
    #[inline(never)]
    fn convert<const IS_BINARY: bool>(
        &self,
        column: &Column,
        field: Field<'_>,
        is_parsed: bool,
        row: &mut Row<'_, SessionZone>,
    ) -> Option<bool> {
        let (field, domain) =
            (self.force(column, field), column.reading.as_ref().and_then(|it| it.checked_as));
        let parsed = match (&column.reading, field) {
            (_, Field::Default) => return Some(false),
            (_, Field::Value(_)) if is_parsed => Some(row.datums[column.number]),
            (Some(reading), Field::Value(text)) => row.convert::<IS_BINARY>(&reading.parser, text),
            (None, Field::Value(_)) => None,
            (reading, Field::Null) => {
                (row.nulls[column.number], row.has_null) = (true, true);
                (reading.is_some() && domain.is_none()).then_some(0)
            }
        };
        let text = field
            .value()
            .filter(|_| parsed.is_none() || domain.is_some())
            .map(|text| (row.tuple.terminated(text), text.len()));
        if let (Some(value), Some(domain), Some((text, _))) = (parsed, domain, text) {
            self.copy.check(column, domain, text, value)?;
        }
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
