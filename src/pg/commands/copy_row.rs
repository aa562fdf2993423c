//! Making a row of a COPY from its fields.

use std::ptr::null_mut;
use std::slice;

use pgrx::pg_sys::{self, Datum, ExprState};

use super::copy_columns::{Column, SessionZone};
use super::copy_state::CopyFromState;
use crate::parse::{Dialect, Encoding, Field, Parser, Text, TupleBuilder, TupleSpace};
use crate::pg::sys::raw::guarded;
use crate::pg::{Slot, Tid};

pub struct RowMaker<'a> {
    /// Of the kind for heap tuples. It has the row's values too, or only those.
    slot: *mut pg_sys::HeapTupleTableSlot,
    columns: Box<[Column]>,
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
}

/// The value, and whether it is null.
///
/// # Safety
/// `context` has all that the expression refers to.
#[inline]
pub(super) unsafe fn evaluate(
    expression: *mut ExprState,
    context: *mut pg_sys::ExprContext,
) -> (Datum, bool) {
    let mut is_null = false;
    // SAFETY: the caller's.
    let value = unsafe {
        guarded(|| (*expression).evalfunc.unwrap_unchecked()(expression, context, &mut is_null))
    };
    (value, is_null)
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
            columns,
            odd_fields: OddFields { copy, context, dialect: copy.dialect() },
        }
    }

    pub(super) fn field_count(&self) -> usize {
        self.columns.len()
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
        // SAFETY: the caller's.
        unsafe { Slot::from_raw(self.slot.cast()) }
    }

    /// Gives the slot its values, from a row whose input has `size` bytes. `None` leaves the row to
    /// the server, with no default drawn.
    #[inline(never)]
    pub(super) fn fill<'f, const IS_BINARY: bool>(
        &mut self,
        fields: impl Iterator<Item = Field<'f>> + Clone,
        size: usize,
    ) -> Option<()> {
        // SAFETY: the slot has a value and a flag for each column, and is not in use.
        let (values, nulls) = unsafe {
            let slot = &(*self.slot).base;
            let count = slot.tts_nvalid as usize;
            (
                slice::from_raw_parts_mut(slot.tts_values, count),
                slice::from_raw_parts_mut(slot.tts_isnull, count),
            )
        };
        let Self { columns, odd_fields, zone, encoding, .. } = self;
        let marked = || {
            columns.iter().zip(fields.clone()).filter(|(_, field)| matches!(field, Field::Default))
        };
        let has_markers = !IS_BINARY && odd_fields.has_marker() && marked().next().is_some();
        if has_markers && marked().any(|(column, _)| column.default.is_none()) {
            return None;
        }

        let mut tuple = self.space.begin(nulls.len(), size + self.overhead);
        let (mut is_whole, mut has_null) =
            (self.is_in_order && !has_markers, !self.unlisted.is_empty());
        nulls.fill(false);
        for (column, mut field) in columns.iter().zip(fields.clone()) {
            if !IS_BINARY && column.is_forced {
                field = odd_fields.force(column, field);
            }
            let datum = match (&column.parser, field) {
                (Some(parser), Field::Value(bytes)) if IS_BINARY => {
                    parser.receive(bytes, *encoding, &mut tuple)
                }
                (Some(parser), Field::Value(text)) => {
                    parser.parse(text, *encoding, zone, &mut tuple)
                }
                (_, Field::Default) => continue,
                (parser, Field::Null) => {
                    (nulls[column.number], has_null) = (true, true);
                    parser.and(Some(0))
                }
                (None, Field::Value(_)) => None,
            };
            values[column.number] = match datum {
                Some(datum) => datum.into(),
                None => {
                    let text = field.value().map(|text| (tuple.terminated(text), text.len()));
                    is_whole &= text.is_none();
                    odd_fields.copy.convert(column, text)?
                }
            };
        }
        self.unlisted.iter().for_each(|&number| nulls[number] = true);
        if is_whole {
            let tuple = tuple.finish(nulls, has_null);
            // SAFETY: the bytes stay as they are until the next row. The slot has room for the header.
            unsafe {
                let header = &raw mut (*self.slot).tupdata;
                ((*header).t_len, (*header).t_data) =
                    (tuple.len() as u32, tuple.as_mut_ptr().cast());
                (*self.slot).tuple = header;
            }
            return Some(());
        }
        for (column, _) in has_markers.then(marked).into_iter().flatten() {
            (values[column.number], nulls[column.number]) =
                odd_fields.draw_default(column, &mut tuple)?;
        }
        for &(number, default) in &self.defaults {
            // SAFETY: a default refers to no column.
            (values[number], nulls[number]) = unsafe { evaluate(default, odd_fields.context) };
        }
        Some(())
    }
}

impl OddFields<'_> {
    #[inline(always)]
    fn has_marker(&self) -> bool {
        self.dialect.as_ref().is_some_and(|dialect| dialect.default.is_some())
    }

    /// FORCE_NULL and FORCE_NOT_NULL.
    #[inline(never)]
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
        let (marker, default) =
            (tuple.terminated(self.dialect.as_ref()?.default.as_ref()?), column.default?);
        // SAFETY: a default refers to no column.
        Some(self.copy.in_column(column, marker, || unsafe { evaluate(default, self.context) }))
    }
}
