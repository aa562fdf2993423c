//! Rows in the executor's slots.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};
use std::slice;

use pgrx::pg_sys;

use crate::page::{self, Column, Layout, RowBuffer, Storage, TUPLE_FIELDS_SIZE, Values};
use crate::pg::catalog::types;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Relation, TupleDesc};

/// Where a row is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Tid {
    /// Its page.
    pub block: u32,
    /// Its line pointer on that page, from 1.
    pub offset: u16,
}

impl Tid {
    pub(in crate::pg) fn to_raw(self) -> pg_sys::ItemPointerData {
        let (bi_hi, bi_lo) = ((self.block >> 16) as u16, self.block as u16);
        pg_sys::ItemPointerData {
            ip_blkid: pg_sys::BlockIdData { bi_hi, bi_lo },
            ip_posid: self.offset,
        }
    }

    pub(in crate::pg) fn from_raw(raw: pg_sys::ItemPointerData) -> Self {
        let block = u32::from(raw.ip_blkid.bi_hi) << 16 | u32::from(raw.ip_blkid.bi_lo);
        Self { block, offset: raw.ip_posid }
    }
}

/// A row in a slot that nobody else uses for `'a`.
pub struct Slot<'a>(NonNull<pg_sys::TupleTableSlot>, PhantomData<&'a mut ()>);

/// Names a slot to the server, and gives no access to it.
#[derive(Clone, Copy)]
pub(crate) struct SlotPlace<'a>(pub(in crate::pg) *mut pg_sys::TupleTableSlot, PhantomData<&'a ()>);

/// A row as its slot holds it.
enum Contents<'a> {
    /// A formed tuple, without its transaction fields and TID.
    Tuple(&'a [u8]),
    Values(SlotValues<'a>),
}

impl<'s> Slot<'s> {
    /// Wraps one of the server's slots.
    ///
    /// # Safety
    /// `slot` holds a row, and is not used otherwise for the chosen lifetime.
    #[inline]
    pub unsafe fn from_raw(slot: *mut pg_sys::TupleTableSlot) -> Self {
        // SAFETY: a slot that holds a row is not null.
        Self(unsafe { NonNull::new_unchecked(slot) }, PhantomData)
    }

    /// The server's slot.
    #[inline]
    pub fn as_ptr(&self) -> *mut pg_sys::TupleTableSlot {
        self.0.as_ptr()
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> Slot<'_> {
        Slot(self.0, PhantomData)
    }

    #[inline]
    pub(crate) fn place(&self) -> SlotPlace<'s> {
        SlotPlace(self.as_ptr(), PhantomData)
    }

    /// Where the row is stored, once it has been written.
    pub fn tid(&self) -> Tid {
        // SAFETY: the slot is valid.
        Tid::from_raw(unsafe { (*self.as_ptr()).tts_tid })
    }

    /// The table whose row it is known to be.
    #[inline(always)]
    pub(in crate::pg) fn table(&self) -> pg_sys::Oid {
        // SAFETY: the slot is valid.
        unsafe { (*self.as_ptr()).tts_tableOid }
    }

    #[inline(always)]
    pub(in crate::pg) fn columns(&self) -> TupleDesc<'_> {
        // SAFETY: a slot with a row keeps its descriptor.
        unsafe { TupleDesc::from_raw((*self.as_ptr()).tts_tupleDescriptor) }
    }

    #[inline(always)]
    fn has_varlenas_in(&self, column: usize) -> bool {
        self.columns().get(column).is_some_and(|it| it.attlen == -1)
    }

    pub(crate) fn set_tid(&mut self, tid: Tid) {
        // SAFETY: nobody else uses the slot.
        unsafe { (*self.as_ptr()).tts_tid = tid.to_raw() }
    }

    /// The slot's own row type, which is what heap would form its tuple with. `None` if it has a
    /// C string column, which only catalogs can store.
    pub(crate) fn layout(&self) -> Option<RowLayout> {
        layout_of(self.columns())
    }

    /// Adds the row to `buffer`, unless it needs TOAST. Panics for a row of another type.
    #[inline(always)]
    pub(crate) fn encode(
        &mut self,
        RowLayout { layout, checked }: &RowLayout,
        buffer: &mut RowBuffer,
    ) -> bool {
        if checked.get() != self.columns().as_ptr() {
            self.check_lengths(layout.columns().iter().map(|it| it.storage.length()));
            checked.set(self.columns().as_ptr());
        }
        let is_buffered = match self.contents(layout) {
            Contents::Tuple(tuple) => buffer.push_tuple(layout, tuple),
            Contents::Values(values) => buffer.push_values(layout, &values),
        };
        is_buffered || self.encode_flattened(layout, buffer)
    }

    /// The second try, for a row with expanded values or a tuple older than one of its columns.
    #[cold]
    fn encode_flattened(&mut self, layout: &Layout, buffer: &mut RowBuffer) -> bool {
        let mut values = self.values(layout);
        let flattened = values.flatten_expanded();
        values.flattened = &flattened;
        buffer.push_values(layout, &values)
    }

    /// The formed tuple if the slot has one, and otherwise its values. `layout` is the
    /// [`Self::layout`] of a slot with the same column types.
    #[inline(always)]
    fn contents<'a>(&'a mut self, layout: &'a Layout) -> Contents<'a> {
        let slot = self.as_ptr();
        // SAFETY: the operations tell which struct the slot is. A minimal tuple has a heap
        // tuple's layout from the end of the transaction fields and TID on, and `minhdr` presents it as one.
        unsafe {
            let operations = (*slot).tts_ops;
            let tuple = if operations == &raw const pg_sys::TTSOpsBufferHeapTuple
                || operations == &raw const pg_sys::TTSOpsHeapTuple
            {
                (*slot.cast::<pg_sys::HeapTupleTableSlot>()).tuple
            } else if operations == &raw const pg_sys::TTSOpsMinimalTuple
                && !(*slot.cast::<pg_sys::MinimalTupleTableSlot>()).mintuple.is_null()
            {
                &raw mut (*slot.cast::<pg_sys::MinimalTupleTableSlot>()).minhdr
            } else {
                null_mut()
            };
            match tuple.as_ref() {
                Some(tuple) => Contents::Tuple(slice::from_raw_parts(
                    tuple.t_data.cast::<u8>().add(TUPLE_FIELDS_SIZE),
                    tuple.t_len as usize - TUPLE_FIELDS_SIZE,
                )),
                None => Contents::Values(self.values(layout)),
            }
        }
    }

    /// The row's values. `layout` is as for [`Self::contents`].
    #[inline(always)]
    fn values<'a>(&'a mut self, layout: &'a Layout) -> SlotValues<'a> {
        let count = self.deform();
        assert_eq!(count, layout.columns().len(), "a load's rows changed type");
        // SAFETY: the slot has `count` valid values, which last until it is next changed.
        unsafe {
            let slot = self.0.as_ref();
            SlotValues {
                nulls: slice::from_raw_parts(slot.tts_isnull, count),
                datums: slice::from_raw_parts(slot.tts_values.cast(), count),
                columns: layout.columns(),
                flattened: &[],
            }
        }
    }

    /// Whether it is a row of loose values, one of which is an array or record expanded in memory.
    #[inline(always)]
    pub(crate) fn has_expanded_value(&self, varlenas: &VarlenaColumns) -> bool {
        // SAFETY: a virtual slot has all its values.
        unsafe {
            let slot = self.0.as_ref();
            slot.tts_ops == &raw const pg_sys::TTSOpsVirtual
                && varlenas.0.iter().any(|&column| {
                    self.has_varlenas_in(column)
                        && !*slot.tts_isnull.add(column)
                        && is_expanded((*slot.tts_values.add(column)).cast_mut_ptr())
                })
        }
    }

    /// The size that these columns of its table's have once they are fetched and decompressed.
    #[inline]
    pub(crate) fn raw_size_of(&mut self, varlenas: &VarlenaColumns) -> usize {
        assert!(
            varlenas.0.iter().all(|&column| self.has_varlenas_in(column) || self.is_null(column))
        );
        let row = self.first_columns(varlenas.0.last().map_or(0, |last| last + 1));
        // SAFETY: each is a varlena. Only one that is compressed or external takes a call.
        let size_of = |value: usize| unsafe {
            match *(value as *const u8) {
                first if first == EXTERNAL_HEADER || first & 3 == 2 => {
                    pg_sys::toast_raw_datum_size(value.into())
                }
                _ => pgrx::varsize_any(value as _),
            }
        };
        varlenas.0.iter().flat_map(|&column| row.datum(column)).map(size_of).sum()
    }

    /// The values of its first `count` columns.
    #[inline(always)]
    pub(crate) fn first_columns(&mut self, count: usize) -> Columns<'_> {
        let slot = self.as_ptr();
        // SAFETY: the slot holds a row, whose values last until it is next changed.
        unsafe {
            if ((*slot).tts_nvalid as usize) < count {
                pg_sys::slot_getsomeattrs_int(slot, count as i32);
            }
            Columns {
                nulls: slice::from_raw_parts((*slot).tts_isnull, count),
                datums: slice::from_raw_parts((*slot).tts_values.cast(), count),
            }
        }
    }

    /// Whether two rows of one type have the same bytes in these columns, which are in order.
    #[inline]
    pub(in crate::pg) fn has_bytes_of(&mut self, other: &mut Slot<'_>, columns: &[usize]) -> bool {
        // SAFETY: a slot with a row keeps its descriptor.
        let types = unsafe { TupleDesc::from_raw(self.columns().as_ptr()) };
        let count = columns.last().map_or(0, |last| last + 1);
        let (ours, theirs) = (self.first_columns(count), other.first_columns(count));
        columns.iter().all(|&column| match (ours.datum(column), theirs.datum(column)) {
            (Some(a), Some(b)) if a != b => types.get(column).is_some_and(|kind| {
                // SAFETY: both are values of this column. Comparing them cannot fail.
                unsafe { raw::datumIsEqual(a.into(), b.into(), kind.attbyval, kind.attlen.into()) }
            }),
            (a, b) => a == b,
        })
    }

    pub(in crate::pg) fn is_null(&mut self, column: usize) -> bool {
        // SAFETY: the slot has a flag for each column.
        column < self.deform() && unsafe { *self.0.as_ref().tts_isnull.add(column) }
    }

    /// For a row of loose values that we have parsed for another table's columns. An input function
    /// gives a value a long header, which it keeps in a column of STORAGE PLAIN.
    pub(in crate::pg) fn lengthen_plain_headers(&mut self) {
        let (slot, mut copies) = (self.as_ptr(), Vec::new());
        // SAFETY: the slot has all its values, and its own copy of them before ours are freed.
        unsafe {
            let columns = TupleDesc::from_raw((*slot).tts_tupleDescriptor);
            for (number, column) in columns.iter().enumerate() {
                let value = (*slot).tts_values.add(number);
                if column.attlen == -1
                    && column.attstorage as u8 == pg_sys::TYPSTORAGE_PLAIN
                    && !*(*slot).tts_isnull.add(number)
                    && *(*value).cast_mut_ptr::<u8>() & 1 == 1
                {
                    *value = pg_sys::pg_detoast_datum_copy((*value).cast_mut_ptr()).into();
                    copies.push(*value);
                }
            }
            if !copies.is_empty() {
                self.materialize();
                copies.into_iter().for_each(|copy| pg_sys::pfree(copy.cast_mut_ptr()));
            }
        }
    }

    /// `ExecMaterializeSlot`, which flattens expanded values.
    pub(crate) fn materialize(&mut self) {
        let slot = self.as_ptr();
        // SAFETY: the slot holds a row.
        unsafe { guarded(|| (*(*slot).tts_ops).materialize.unwrap_unchecked()(slot)) }
    }

    /// `slot_getallattrs`. Returns the number of columns.
    #[inline]
    pub(in crate::pg) fn deform(&mut self) -> usize {
        let slot = self.as_ptr();
        // SAFETY: the slot holds a row.
        unsafe {
            let count = (*(*slot).tts_tupleDescriptor).natts;
            if i32::from((*slot).tts_nvalid) < count {
                pg_sys::slot_getsomeattrs_int(slot, count);
            }
            count as usize
        }
    }
}

impl Relation<'_> {
    /// How its rows are stored. `None` if it has a C string column.
    pub(crate) fn layout(self) -> Option<RowLayout> {
        layout_of(self.columns())
    }
}

fn layout_of(descriptor: TupleDesc<'_>) -> Option<RowLayout> {
    let columns = descriptor.iter().map(|attribute| {
        let storage = match attribute.attlen {
            size if attribute.attbyval => Storage::ByValue(size as u8),
            size @ 1.. => Storage::Fixed(size as u16),
            -1 => Storage::Varlena {
                packable: attribute.attstorage as u8 != pg_sys::TYPSTORAGE_PLAIN,
            },
            _ => return None,
        };
        Some(Column { storage, align: types::alignment(attribute.attalign) })
    });
    let columns = columns.collect::<Option<Vec<_>>>()?;
    Some(RowLayout { layout: Layout::new(columns), checked: Cell::new(null_mut()) })
}

/// How the values of some row type are stored.
pub(crate) struct RowLayout {
    pub layout: Layout,
    /// The descriptor of the last slot that it was used for.
    checked: Cell<pg_sys::TupleDesc>,
}

/// Some columns of a row.
pub(crate) struct Columns<'a> {
    nulls: &'a [bool],
    datums: &'a [usize],
}

impl Columns<'_> {
    #[inline(always)]
    pub fn datum(&self, column: usize) -> Option<usize> {
        (!self.nulls[column]).then(|| self.datums[column])
    }
}

/// The numbers of some of a table's variable-length columns, in order.
pub(crate) struct VarlenaColumns(Vec<usize>);

impl VarlenaColumns {
    pub fn of(table: Relation<'_>) -> Self {
        Self::among(table, |_| true)
    }

    pub fn among(table: Relation<'_>, is_wanted: impl Fn(usize) -> bool) -> Self {
        let all = 0..table.columns().len();
        Self(all.filter(|&column| table.has_varlenas_in(column) && is_wanted(column)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The values of a slot's row.
pub(crate) struct SlotValues<'a> {
    nulls: &'a [bool],
    datums: &'a [usize],
    columns: &'a [Column],
    pub flattened: &'a [Flattened],
}

/// A column's number, and the stored form of its expanded value. Words, for alignment.
pub(crate) struct Flattened(usize, Vec<u64>);

const EXTERNAL_HEADER: u8 = 0x01;

/// # Safety
/// `value` is a varlena.
#[inline]
unsafe fn is_expanded(value: *const u8) -> bool {
    use pg_sys::vartag_external::{VARTAG_EXPANDED_RO, VARTAG_EXPANDED_RW};
    // SAFETY: an external value has its tag in its second byte.
    unsafe {
        *value == EXTERNAL_HEADER
            && matches!((*value.add(1)).into(), VARTAG_EXPANDED_RO | VARTAG_EXPANDED_RW)
    }
}

impl SlotValues<'_> {
    #[inline(always)]
    fn varlena_pointer(&self, column: usize) -> Option<*const u8> {
        let is_varlena = matches!(self.columns[column].storage, Storage::Varlena { .. });
        (is_varlena && !self.nulls[column]).then_some(self.datums[column] as *const u8)
    }

    /// The stored form of the arrays and records that are expanded in memory. Stops at one that
    /// would need TOAST anyway.
    pub fn flatten_expanded(&self) -> Vec<Flattened> {
        let mut flattened = Vec::new();
        for column in 0..self.datums.len() {
            let Some(value) = self.varlena_pointer(column) else { continue };
            // SAFETY: the flat form is written to as many aligned bytes as the object asked for.
            unsafe {
                if !is_expanded(value) {
                    continue;
                }
                let object = pg_sys::DatumGetEOHP(value.into());
                let size = pg_sys::EOH_get_flat_size(object);
                if size > page::TOAST_THRESHOLD {
                    break;
                }
                let mut flat = vec![0; size.div_ceil(8)];
                pg_sys::EOH_flatten_into(object, flat.as_mut_ptr().cast(), size);
                flattened.push(Flattened(column, flat));
            }
        }
        flattened
    }
}

impl Values for SlotValues<'_> {
    #[inline]
    fn nulls(&self) -> &[bool] {
        self.nulls
    }

    #[inline]
    fn words(&self) -> &[usize] {
        self.datums
    }

    #[inline]
    fn fixed(&self, column: usize) -> &[u8] {
        match self.columns[column].storage {
            // SAFETY: the datum of such a column points at this many bytes.
            Storage::Fixed(size) if !self.nulls[column] => unsafe {
                slice::from_raw_parts(self.datums[column] as *const u8, size.into())
            },
            _ => &[],
        }
    }

    #[inline(always)]
    fn varlena(&self, column: usize) -> Option<&[u8]> {
        let mut value = self.varlena_pointer(column)?;
        // SAFETY: a varlena that is not external begins with its size, in one byte or four.
        unsafe {
            if *value == EXTERNAL_HEADER {
                value = self.flattened.iter().find(|flat| flat.0 == column)?.1.as_ptr().cast();
            }
            let size = match *value {
                first if first & 1 == 1 => usize::from(first >> 1),
                _ => value.cast::<u32>().read_unaligned() as usize >> 2,
            };
            Some(slice::from_raw_parts(value, size))
        }
    }
}
