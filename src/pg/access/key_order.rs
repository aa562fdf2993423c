//! How an index's functions order its keys, and what can be guessed of that.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use pgrx::pg_sys::{self, Datum, FmgrInfo, Oid};

use crate::btree::{self, Guess, IndexTuple, KeyField, KeyFormat, TupleOrder, Weights};
use crate::memory;
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Function, IndexValues, TupleDesc, catalog, session};

thread_local! {
    /// By function and collation. The server too keeps what it knows of a collation for good.
    static TEXT_GUESSES: RefCell<HashMap<(Oid, Oid), Guess>> = RefCell::default();
}

/// Has one of the server's sort support functions fill in its struct, in the current memory context.
///
/// # Safety
/// The function is of that kind, and the collation fits its type.
unsafe fn sort_support(
    function: Oid,
    ssup_collation: Oid,
    abbreviate: bool,
) -> pg_sys::SortSupportData {
    // SAFETY: as `PrepareSortSupportFromIndexRel` calls it.
    unsafe {
        let ssup_cxt = pg_sys::CurrentMemoryContext;
        let mut support =
            pg_sys::SortSupportData { ssup_cxt, ssup_collation, abbreviate, ..Default::default() };
        pg_sys::OidFunctionCall1Coll(function, Oid::INVALID, (&raw mut support).into());
        support
    }
}

/// Whether the server sorts text under a collation with the very function that it has for "C".
fn sorts_as_bytes(collation: Oid) -> bool {
    let memory = OwnedContext::new(c"bulkheap sort support");
    // SAFETY: it is the function for text. Only its comparator's address is kept.
    let comparator = |collation| unsafe {
        let support =
            memory.enter(|| sort_support(pg_sys::F_BTTEXTSORTSUPPORT.into(), collation, false));
        support.comparator.map(|it| it as usize)
    };
    collation != Oid::INVALID && comparator(collation) == comparator(pg_sys::C_COLLATION_OID)
}

/// One of an open index's functions that compare two values, with its collation.
#[derive(Clone, Copy)]
pub(super) struct Comparator(pub *mut FmgrInfo, pub Oid);

impl Comparator {
    /// # Safety
    /// The function takes values of this type.
    #[inline]
    pub unsafe fn call(self, a: Datum, b: Datum) -> Ordering {
        // SAFETY: the function has been looked up, and takes these values.
        (unsafe { guarded(|| raw::FunctionCall2Coll(self.0, self.1, a, b)) }.value() as i32).cmp(&0)
    }

    pub fn function(self) -> Oid {
        // SAFETY: the index keeps it.
        unsafe { (*self.0).fn_oid }
    }

    pub fn guess(self) -> Guess {
        use pg_sys::*;
        let (function, collation) = (self.function(), self.1);
        let text = |is_padded| {
            let new = || match function == F_BTTEXTCMP.into() && sorts_as_bytes(collation) {
                true => Guess::Bytes { is_exact: true },
                false => {
                    let weights = Weights::new(session::encoding() == pg_enc::PG_UTF8 as i32);
                    Guess::Text { weights: Arc::new(weights), is_padded }
                }
            };
            TEXT_GUESSES
                .with_borrow_mut(|all| all.entry((function, collation)).or_insert_with(new).clone())
        };
        let is_citext = || {
            !catalog::is_built_in(function)
                && Function::of(function)
                    .and_then(|it| it.symbol)
                    .is_some_and(|it| it.0 == b"citext_cmp")
        };
        match function.to_u32() {
            F_BTINT2CMP | F_BTINT4CMP | F_BTINT8CMP | F_CASH_CMP => Guess::Signed,
            F_DATE_CMP | F_TIME_CMP | F_TIMESTAMP_CMP | F_TIMESTAMPTZ_CMP => Guess::Signed,
            F_BTBOOLCMP | F_BTCHARCMP | F_BTOIDCMP | F_PG_LSN_CMP | F_XID8CMP => Guess::Unsigned,
            F_UUID_CMP => Guess::Uuid,
            F_ENUM_CMP => Guess::Enum,
            F_BTFLOAT4CMP | F_BTFLOAT8CMP => Guess::Float,
            F_NUMERIC_CMP => Guess::Numeric,
            F_INTERVAL_CMP => Guess::Interval,
            F_NETWORK_CMP => Guess::Inet,
            F_BYTEACMP | F_BTTEXT_PATTERN_CMP | F_MACADDR_CMP | F_MACADDR8_CMP => {
                Guess::Bytes { is_exact: true }
            }
            F_BTNAMECMP | F_BTBPCHAR_PATTERN_CMP => Guess::Bytes { is_exact: false },
            F_BTTEXTCMP => text(false),
            F_BPCHARCMP => text(true),
            _ if is_citext() => text(false),
            _ => Guess::Unknown,
        }
    }

    /// Improves its guess for values like this one.
    ///
    /// # Safety
    /// The field has its guess.
    #[inline(always)]
    pub unsafe fn learn(self, field: &KeyField, value: &[u8]) {
        let Guess::Text { weights, .. } = &field.guess else { return };
        let varlena = |text: &[u8]| [&[(text.len() as u8 + 1) << 1 | 1], text].concat();
        weights.learn(field.contents(value), &mut |a, b| {
            let (a, b) = (varlena(a), varlena(b));
            // SAFETY: the function compares texts, and these are a few characters with a short header.
            unsafe { self.call(a.as_ptr().into(), b.as_ptr().into()) }
        });
    }

    /// For the values of a column, in ascending order.
    pub fn field(self, column: &pg_sys::FormData_pg_attribute) -> KeyField {
        field_of(column, self.guess())
    }
}

fn field_of(column: &pg_sys::FormData_pg_attribute, guess: Guess) -> KeyField {
    KeyField {
        length: column.attlen,
        align: catalog::types::alignment(column.attalign),
        is_by_value: column.attbyval,
        is_packable: column.attstorage as u8 != pg_sys::TYPSTORAGE_PLAIN,
        is_descending: false,
        has_nulls_first: false,
        guess,
    }
}

/// A stored value as the server's functions take it.
#[inline(always)]
pub(super) fn datum_of(field: &KeyField, value: &[u8]) -> Datum {
    if field.is_by_value { btree::signed(value).into() } else { value.as_ptr().into() }
}

/// The reverse of [`datum_of`]. A varlena may be compressed, or point elsewhere.
///
/// # Safety
/// The datum is of the field's type, and its value lasts as long as it is borrowed.
#[inline(always)]
pub(super) unsafe fn bytes_of<'a>(field: &KeyField, datum: &'a Datum) -> &'a [u8] {
    // SAFETY: a datum is little-endian, or points at a value of so many bytes.
    unsafe {
        let start: *const u8 =
            if field.is_by_value { std::ptr::from_ref(datum).cast() } else { datum.cast_mut_ptr() };
        let length = match field.length {
            -1 => pgrx::varsize_any(start.cast()),
            -2 => libc::strlen(start.cast()) + 1,
            length => length as usize,
        };
        std::slice::from_raw_parts(start, length)
    }
}

/// The order of a B-tree's tuples.
pub struct KeyOrder<'q> {
    pub format: KeyFormat,
    /// With the INCLUDE columns.
    stored: KeyFormat,
    has_text: bool,
    comparators: Vec<Comparator>,
    index: pg_sys::Relation,
    lifetime: PhantomData<&'q ()>,
}

impl<'q> KeyOrder<'q> {
    /// # Safety
    /// It is a B-tree that stays open for `'q`.
    pub(super) unsafe fn of(index: pg_sys::Relation) -> Self {
        // SAFETY: an open index keeps its descriptor.
        let columns = unsafe { TupleDesc::from_raw((*index).rd_att) };
        // SAFETY: the index has a function, a collation and options for each key column, and keeps them.
        let (fields, comparators) = unsafe {
            let describe = |(number, column)| {
                let function =
                    pg_sys::index_getprocinfo(index, number as i16 + 1, raw::BTORDER_PROC as u16);
                let comparator = Comparator(function, *(*index).rd_indcollation.add(number));
                let flags = *(*index).rd_indoption.add(number) as u32;
                let field = KeyField {
                    is_descending: flags & pg_sys::INDOPTION_DESC != 0,
                    has_nulls_first: flags & pg_sys::INDOPTION_NULLS_FIRST != 0,
                    ..comparator.field(column)
                };
                (field, comparator)
            };
            columns
                .iter()
                .enumerate()
                .take((*(*index).rd_index).indnkeyatts as usize)
                .map(describe)
                .unzip()
        };
        let stored = KeyFormat(columns.iter().map(|it| field_of(it, Guess::Unknown)).collect());
        let format = KeyFormat(fields);
        let has_text = format.has_text();
        Self { format, stored, has_text, comparators, index, lifetime: PhantomData }
    }

    pub fn functions(&self) -> impl Iterator<Item = Oid> {
        self.comparators.iter().map(|it| it.function())
    }

    /// Improves its guesses for tuples like this one.
    #[inline]
    fn learn(&self, tuple: IndexTuple<'_>) {
        let mut values = self.format.values(tuple);
        for (field, comparator) in self.format.0.iter().zip(&self.comparators) {
            // SAFETY: it has made the field.
            values.next().flatten().inspect(|value| unsafe { comparator.learn(field, value) });
        }
    }

    /// Appends the tuple of an entry, whose TID is not set, and learns from it.
    #[inline]
    pub fn write_tuple(&self, entry: &IndexValues<'_>, out: &mut Vec<u8>) {
        let ((values, nulls), start) = (entry.as_ptrs(), out.len());
        assert!(entry.index.relation == self.index);
        // SAFETY: the values are this index's. A tuple has its size in its header.
        unsafe {
            let value = |column, field: &KeyField| bytes_of(field, &*values.add(column));
            let are_null = std::slice::from_raw_parts(nulls, self.stored.0.len());
            if !self.stored.write_tuple(are_null, value, out) {
                let tuple = pg_sys::index_form_tuple((*self.index).rd_att, values, nulls);
                let size = usize::from((*tuple).t_info) & pg_sys::INDEX_SIZE_MASK as usize;
                memory::extend(out, std::slice::from_raw_parts(tuple.cast(), size));
                pg_sys::pfree(tuple.cast());
            }
        }
        if self.has_text {
            self.learn(IndexTuple(&out[start..]));
        }
    }
}

impl TupleOrder for KeyOrder<'_> {
    #[inline]
    fn format(&self) -> &KeyFormat {
        &self.format
    }

    /// Only those of strings, which sort as unsigned numbers.
    fn with_abbreviations(
        &self,
        column: usize,
        work: impl FnOnce(&dyn Fn(IndexTuple<'_>) -> u64),
    ) -> bool {
        let (field, memory) =
            (&self.format.0[column], OwnedContext::new(c"bulkheap abbreviations"));
        // SAFETY: the index has so many support functions, or 0 for one that it lacks.
        let function = unsafe {
            pg_sys::index_getprocid(self.index, column as i16 + 1, raw::BTSORTSUPPORT_PROC as u16)
        };
        let of_strings = {
            use pg_sys::*;
            [
                F_BTTEXTSORTSUPPORT,
                F_BPCHAR_SORTSUPPORT,
                F_BYTEA_SORTSUPPORT,
                F_BTTEXT_PATTERN_SORTSUPPORT,
                F_BTBPCHAR_PATTERN_SORTSUPPORT,
            ]
        };
        if !of_strings.contains(&function.to_u32()) {
            return false;
        }
        // SAFETY: it is this column's. What it allocates lasts until we return.
        let mut support =
            memory.enter(|| unsafe { sort_support(function, self.comparators[column].1, true) });
        let (Some(convert), support) = (support.abbrev_converter, &raw mut support) else {
            return false;
        };
        work(&|tuple| match self.format.values(tuple).nth(column).flatten() {
            None => u64::from(!field.has_nulls_first).wrapping_neg(),
            Some(value) => {
                // SAFETY: it is a value of that column.
                let key =
                    unsafe { guarded(|| convert(datum_of(field, value), support)) }.value() as u64;
                if field.is_descending { !key } else { key }
            }
        });
        true
    }

    #[inline]
    fn compare(&self, ours: IndexTuple<'_>, other: IndexTuple<'_>) -> Ordering {
        assert!((ours.0.as_ptr().addr() | other.0.as_ptr().addr()).is_multiple_of(8));
        self.format.compare(
            ours,
            other,
            #[inline(always)]
            |column, a, b| {
                let field = &self.format.0[column];
                // SAFETY: both are values of this column, aligned as they are stored.
                unsafe { self.comparators[column].call(datum_of(field, a), datum_of(field, b)) }
            },
        )
    }
}
