//! Making a large row fit as heap would, without storing the values that it moves out of line.
//!
//! | What `heap_toast_insert_or_update` and `toast_save_datum` do | Here |
//! |---|---|
//! | Fetch values that are out of line in another table | Kept, by the server's helper |
//! | Compress and move out the largest values, in four rounds | Kept |
//! | Compare with the old version of an updated row | Needless: only new rows come here |
//! | Keep a value's id while CLUSTER copies a table | Left to heap |
//! | Draw an id that the TOAST table lacks | Kept. The counter cannot come round while chunks wait |
//! | Store the chunks and their entries in every ready index | The caller does, with its batch |
//! | Free what has been replaced | Needless: it is all in one context |

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::slice;

use pgrx::pg_sys::{self, Datum, Oid};

use crate::page::{self, ExternalValue, TUPLE_FIELDS_SIZE, TUPLE_HEADER_SIZE};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{IndexValues, OpenIndex, Relation, Slot, Tid, VarlenaColumns, nodes, open};

const PGLZ: u8 = b'p';
const ROW_EXCLUSIVE: pg_sys::LOCKMODE = pg_sys::RowExclusiveLock as pg_sys::LOCKMODE;

/// A row as heap would store it.
pub struct Toasted<'r> {
    _memory: OwnedContext,
    row: PhantomData<&'r ()>,
    tuple: pg_sys::HeapTuple,
    values: Vec<(Oid, *const [u8])>,
}

impl Toasted<'_> {
    /// Without its transaction fields and TID.
    pub fn tuple(&self) -> &[u8] {
        // SAFETY: it lies in our memory, or the row's.
        unsafe {
            let pg_sys::HeapTupleData { t_data, t_len, .. } = *self.tuple;
            &slice::from_raw_parts(t_data.cast(), t_len as usize)[TUPLE_FIELDS_SIZE..]
        }
    }

    /// What its pointers stand for: each value's id, and the bytes of its chunks.
    pub fn values(&self) -> impl ExactSizeIterator<Item = (Oid, &[u8])> {
        // SAFETY: they lie in our memory, or the row's.
        self.values.iter().map(|&(id, bytes)| (id, unsafe { &*bytes }))
    }
}

/// The server's helpers choose and compress the columns. All that they allocate is left in the
/// current context.
struct Toaster<'a> {
    table: Relation<'a>,
    context: raw::ToastTupleContext,
    values: Vec<(Oid, *const [u8])>,
}

impl Toaster<'_> {
    /// The next column to shrink, while the values take more than `limit` bytes.
    ///
    /// # Safety
    /// The context is set up, as for the methods below.
    unsafe fn next(&mut self, limit: usize, to_compress: bool, is_main: bool) -> Option<c_int> {
        let context = &mut self.context;
        // SAFETY: the context has a value for each of the table's columns.
        unsafe {
            let size = pg_sys::heap_compute_data_size(
                self.table.data().rd_att,
                context.ttc_values,
                context.ttc_isnull,
            );
            let find = || {
                guarded(|| raw::toast_tuple_find_biggest_attribute(context, to_compress, is_main))
            };
            (size > limit).then(find).filter(|&column| column >= 0)
        }
    }

    /// The value of a column that the helpers have chosen, which is an inline varlena.
    unsafe fn value<'v>(&mut self, column: c_int) -> (&'v mut Datum, &'v [u8]) {
        // SAFETY: the helpers choose only columns that hold an inline varlena.
        unsafe {
            let datum = &mut *self.context.ttc_values.add(column as usize);
            let size = pgrx::varsize_any(datum.cast_mut_ptr());
            let bytes = slice::from_raw_parts(datum.cast_mut_ptr(), size);
            (datum, bytes)
        }
    }

    unsafe fn compress(&mut self, column: c_int) {
        // SAFETY: the caller's. The rest follows `toast_tuple_try_compression`.
        unsafe {
            let info = &mut *self.context.ttc_attr.add(column as usize);
            let is_set = info.tai_compression != 0;
            if (if is_set {
                info.tai_compression as u8
            } else {
                raw::default_toast_compression as u8
            }) != PGLZ
                || info.tai_size > page::MOST_COMPRESSED as i32
            {
                return guarded(|| raw::toast_tuple_try_compression(&mut self.context, column));
            }
            let (datum, bytes) = self.value(column);
            let allocate = |size| slice::from_raw_parts_mut(pg_sys::palloc0(size).cast(), size);
            match page::compress_value(bytes, allocate) {
                Some(value) => {
                    (*datum, info.tai_size) = (value.as_ptr().into(), value.len() as i32);
                    self.context.ttc_flags |= raw::TOAST_NEEDS_CHANGE as u8;
                }
                None => info.tai_colflags |= raw::TOASTCOL_INCOMPRESSIBLE as u8,
            }
        }
    }

    unsafe fn move_out(&mut self, column: c_int, toast: Oid) {
        // SAFETY: the caller's. The helpers now leave the value alone.
        unsafe {
            let (datum, bytes) = self.value(column);
            let (value, id) = (ExternalValue::of(bytes), new_value_id(toast));
            *datum = nodes::allocate(value.pointer(id.to_u32(), toast.to_u32())).into();
            (*self.context.ttc_attr.add(column as usize)).tai_colflags |=
                raw::TOASTCOL_IGNORE as u8;
            self.context.ttc_flags |= raw::TOAST_NEEDS_CHANGE as u8;
            self.values.push((id, value.data));
        }
    }

    /// The four rounds of `heap_toast_insert_or_update`.
    unsafe fn shrink(&mut self, header_size: usize) {
        let (toast, target) = (self.table.toast_table(), self.table.toast_tuple_target());
        // As in the server, a target below the header's size is never reached.
        let limit = target.wrapping_sub(header_size);
        // SAFETY: the context is set up, and each column is one that the helpers have chosen.
        unsafe {
            while let Some(column) = self.next(limit, true, false) {
                let info = self.context.ttc_attr.add(column as usize);
                let storage =
                    self.table.columns().get(column as usize).map(|it| it.attstorage as u8);
                if storage == Some(pg_sys::TYPSTORAGE_EXTENDED) {
                    self.compress(column);
                } else {
                    (*info).tai_colflags |= raw::TOASTCOL_INCOMPRESSIBLE as u8;
                }
                if let Some(toast) = toast.filter(|_| (*info).tai_size as usize > limit) {
                    self.move_out(column, toast);
                }
            }
            while let Some((toast, column)) = toast.zip(self.next(limit, false, false)) {
                self.move_out(column, toast);
            }
            while let Some(column) = self.next(limit, true, true) {
                self.compress(column);
            }
            let limit = page::MAX_TUPLE_SIZE - header_size;
            while let Some((toast, column)) = toast.zip(self.next(limit, false, true)) {
                self.move_out(column, toast);
            }
        }
    }
}

/// One that no chunk in the table has.
fn new_value_id(toast: Oid) -> Oid {
    // SAFETY: it is a TOAST table, whose index begins with the id.
    open::for_writing(toast, |table| unsafe {
        let index = guarded(|| raw::toast_get_valid_index(toast, ROW_EXCLUSIVE));
        pg_sys::GetNewOidWithIndex(table.as_ptr(), index, 1)
    })
}

impl Relation<'_> {
    /// `None` for a row that heap would store as it is, or for a table that CLUSTER is filling. A value
    /// that moves out of line leaves the TOAST table and its indexes locked for writing.
    pub(crate) fn toast<'r>(self, row: &'r mut Slot<'_>) -> Option<Toasted<'r>> {
        let (memory, count) = (OwnedContext::new(c"bulkheap toast"), self.columns().len());
        let (mut datums, mut nulls) = (vec![Datum::null(); count], vec![false; count]);
        let blank = |_| raw::ToastAttrInfo {
            tai_oldexternal: null_mut(),
            tai_size: 0,
            tai_colflags: 0,
            tai_compression: 0,
        };
        let mut columns = Vec::from_iter((0..count).map(blank));
        let context = raw::ToastTupleContext {
            ttc_rel: self.as_ptr(),
            ttc_values: datums.as_mut_ptr(),
            ttc_isnull: nulls.as_mut_ptr(),
            ttc_oldvalues: null_mut(),
            ttc_oldisnull: null_mut(),
            ttc_flags: 0,
            ttc_attr: columns.as_mut_ptr(),
        };
        let (values, is_null) = (context.ttc_values, context.ttc_isnull);
        let mut toaster = Toaster { table: self, context, values: Vec::new() };
        // As heap does, which lets an expanded value have a short header.
        if row.has_expanded_value(&VarlenaColumns::of(self)) {
            row.materialize();
        }
        // SAFETY: the row is of the table's type, and each array has an entry for each column.
        let tuple = memory.enter(|| unsafe {
            let slot = self.own_row(row);
            let tuple = pg_sys::ExecFetchSlotHeapTuple(slot, false, null_mut());
            let flags = u32::from((*(*tuple).t_data).t_infomask);
            let is_large = (*tuple).t_len as usize > page::TOAST_THRESHOLD
                || flags & pg_sys::HEAP_HASEXTERNAL != 0;
            if !is_large || self.data().rd_toastoid != Oid::INVALID {
                return None;
            }
            pg_sys::heap_deform_tuple(tuple, self.data().rd_att, values, is_null);
            guarded(|| raw::toast_tuple_init(&mut toaster.context));
            let has_null = slice::from_raw_parts(is_null, count).contains(&true);
            toaster.shrink(
                (TUPLE_HEADER_SIZE + usize::from(has_null) * count.div_ceil(8)).next_multiple_of(8),
            );
            // Forming it again could shorten a value's header.
            if toaster.context.ttc_flags & raw::TOAST_NEEDS_CHANGE as u8 == 0 {
                return Some(tuple);
            }
            Some(pg_sys::heap_form_tuple(self.data().rd_att, values, is_null))
        })?;
        Some(Toasted { _memory: memory, row: PhantomData, tuple, values: toaster.values })
    }
}

impl OpenIndex<'_> {
    /// Runs `work` on the entry of a TOAST chunk, whose key is a value's id and the chunk's number.
    pub fn with_chunk_values<T>(
        self,
        key: [u32; 2],
        work: impl FnOnce(&IndexValues<'_>) -> T,
    ) -> T {
        assert!(self.columns().iter().map(|it| it.attbyval).eq([true; 2]));
        let values = key.map(Datum::from);
        // SAFETY: both columns are passed by value.
        work(&unsafe { IndexValues::new(self, &values, &[false; 2]) })
    }
}

impl IndexValues<'_> {
    /// Inserts the entry into a unique index of `table`. It may wait for a transaction with its key.
    pub fn insert_unique(&self, table: Relation<'_>, tid: Tid) {
        let (index, (values, nulls)) = (self.index, self.as_ptrs());
        let (tid, check) = (&mut tid.to_raw(), pg_sys::IndexUniqueCheck::UNIQUE_CHECK_YES);
        index.check_table(table);
        // SAFETY: the values are the index's.
        unsafe {
            pg_sys::index_insert(
                index.relation,
                values,
                nulls,
                tid,
                table.as_ptr(),
                check,
                false,
                index.info,
            )
        };
    }
}
