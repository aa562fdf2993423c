//! The steps of `gininsert`, taken apart.
//!
//! [`Gin::extract`] stands in for `ginExtractEntries`, and [`Gin::append`] for `ginHeapTupleFastCollect`. The
//! first leaves a row's keys unsorted, and so may give one twice. The server does all the writing and locking.

use std::cmp::Ordering;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Oid};

use super::key_order::{Comparator, bytes_of, datum_of};
use crate::btree::{Guess, HeapTid, KeyField};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{IndexValues, OpenIndex};

/// No shorter key is too long for a page.
const SAFE_LENGTH: usize = 2000;

/// A key's column in the high byte, and its `GinNullCategory`, and then its stored value. Only
/// [`Gin::extract`] makes one, and a copy of the value must be aligned to a word.
pub type Key<'a> = (u16, &'a [u8]);

pub struct Gin<'q> {
    index: OpenIndex<'q>,
    state: *mut raw::GinState,
    columns: Vec<(KeyField, Comparator)>,
    /// Holds the state.
    _memory: OwnedContext,
    scratch: OwnedContext,
}

fn tag(column: usize, category: u32) -> u16 {
    (column as u16) << 8 | category as u16
}

impl<'q> Gin<'q> {
    pub fn of(index: OpenIndex<'q>) -> Self {
        assert!(index.access_method() == pg_sys::GIN_AM_OID);
        let memory = OwnedContext::new(c"bulkheap GIN");
        // SAFETY: it is an open GIN index. The state has functions and a collation for each column.
        let (state, columns) = memory.enter(|| unsafe {
            let state = pg_sys::palloc(size_of::<raw::GinState>()).cast::<raw::GinState>();
            guarded(|| raw::initGinState(state, index.relation));
            let describe = |(number, column)| {
                let comparator = Comparator(
                    &raw mut (*state).compareFn[number],
                    (*state).supportCollation[number],
                );
                let mut field = comparator.field(column);
                if matches!(field.guess, Guess::Unknown) {
                    field.guess = if field.is_by_value {
                        Guess::Signed
                    } else {
                        Guess::Bytes { is_exact: false }
                    };
                }
                (field, comparator)
            };
            (state, index.columns().iter().enumerate().map(describe).collect())
        });
        Self {
            index,
            state,
            columns,
            _memory: memory,
            scratch: OwnedContext::for_scratch(c"bulkheap GIN keys"),
        }
    }

    /// Those that inserting calls.
    pub fn functions(&self) -> impl Iterator<Item = Oid> {
        // SAFETY: the state is complete.
        let extractor = |number: usize| unsafe { (*self.state).extractValueFn[number].fn_oid };
        self.columns
            .iter()
            .enumerate()
            .flat_map(move |(number, it)| [extractor(number), it.1.function()])
    }

    /// The bytes at which an inserter empties the pending list. `None` if inserts bypass that.
    pub fn pending_limit(&self) -> Option<usize> {
        // SAFETY: those are a GIN index's options, or there are none. The setting is this backend's.
        let (options, setting) = unsafe {
            (
                self.index.data().rd_options.cast::<raw::GinOptions>().as_ref(),
                raw::gin_pending_list_limit,
            )
        };
        let own = options.map(|it| it.pendingListCleanupSize).filter(|&size| size != -1);
        options.is_none_or(|it| it.useFastUpdate).then(|| own.unwrap_or(setting) as usize * 1024)
    }

    /// Runs `work` in memory that is freed right after.
    fn briefly<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: no method returns what it has allocated, and none that allocates is called from another.
        unsafe { self.scratch.enter_briefly(work) }
    }

    /// Gives each key of an entry to `take`, which returns whether it is new. Stops at one that the index would
    /// refuse, and then returns false.
    #[inline]
    pub fn extract(&self, entry: &IndexValues<'_>, mut take: impl FnMut(Key<'_>) -> bool) -> bool {
        assert!(entry.index.relation == self.index.relation);
        let (values, nulls) = entry.as_ptrs();
        // SAFETY: there is a value for each column. Its function returns so many keys of the column's type.
        let each = |(column, (field, comparator)): (usize, &(KeyField, Comparator))| unsafe {
            if *nulls.add(column) {
                take((tag(column, raw::GIN_CAT_NULL_ITEM), &[]));
                return true;
            }
            let (mut count, mut flags) = (0i32, null_mut::<bool>());
            let (function, value) =
                (&raw mut (*self.state).extractValueFn[column], *values.add(column));
            let results = ((&raw mut count).into(), (&raw mut flags).into());
            let keys = guarded(|| {
                raw::FunctionCall3Coll(function, comparator.1, value, results.0, results.1)
            });
            if keys.is_null() || count <= 0 {
                take((tag(column, raw::GIN_CAT_EMPTY_ITEM), &[]));
                return true;
            }
            (0..count as usize).all(|number| {
                if !flags.is_null() && *flags.add(number) {
                    take((tag(column, raw::GIN_CAT_NULL_KEY), &[]));
                    return true;
                }
                let mut datum = *keys.cast_mut_ptr::<Datum>().add(number);
                if field.length == -1 && pgrx::varatt_is_1b_e(datum.cast_mut_ptr()) {
                    datum = pg_sys::detoast_external_attr(datum.cast_mut_ptr()).into();
                }
                let key = (tag(column, raw::GIN_CAT_NORM_KEY), bytes_of(field, &datum));
                let fits = key.1.len() <= SAFE_LENGTH || !self.tuple_of(key).is_null();
                if fits && take(key) {
                    comparator.learn(field, key.1);
                }
                fits
            })
        };
        self.briefly(|| self.columns.iter().enumerate().all(each))
    }

    /// Its column's number, its value and its category.
    #[inline]
    fn arguments(&self, (tag, value): Key<'_>) -> (u16, Datum, raw::GinNullCategory) {
        let datum = if tag as u8 == 0 {
            datum_of(&self.columns[column_of(tag)].0, value)
        } else {
            Datum::null()
        };
        ((tag >> 8) + 1, datum, tag as raw::GinNullCategory)
    }

    /// With no rows. It is null if it would be too long.
    fn tuple_of(&self, key: Key<'_>) -> pg_sys::IndexTuple {
        let (column, value, category) = self.arguments(key);
        // SAFETY: the key is one of this index's.
        unsafe {
            guarded(|| {
                raw::GinFormTuple(self.state, column, value, category, null_mut(), 0, 0, false)
            })
        }
    }

    /// `ginCompareAttEntries`.
    #[inline]
    pub fn compare(&self, a: Key<'_>, b: Key<'_>) -> Ordering {
        a.0.cmp(&b.0).then_with(|| {
            let (field, comparator) = &self.columns[column_of(a.0)];
            match a.1 == b.1 {
                true => Ordering::Equal,
                // SAFETY: both are keys of this column, and not null.
                false => unsafe { comparator.call(datum_of(field, a.1), datum_of(field, b.1)) },
            }
        })
    }

    pub fn fields(&self) -> Vec<KeyField> {
        self.columns.iter().map(|column| column.0.clone()).collect()
    }

    /// Frees what comparisons have left behind.
    pub fn sorting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.briefly(work)
    }

    /// Adds rows to a key in the tree. They are in order, and no row comes twice.
    pub fn insert(&self, key: Key<'_>, rows: &[HeapTid]) {
        let ((column, value, category), count) = (self.arguments(key), rows.len() as u32);
        // SAFETY: the key is one of this index's. A `HeapTid` has the layout of the server's, which only
        // reads them. With no statistics of a build, it writes WAL.
        self.briefly(|| unsafe {
            guarded(|| {
                raw::ginEntryInsert(
                    self.state,
                    column,
                    value,
                    category,
                    rows.as_ptr() as _,
                    count,
                    null_mut(),
                )
            })
        })
    }

    /// Adds a row to the pending list, which the server may then empty. Its keys are in order, and all differ.
    pub fn append<'a>(&self, keys: impl Iterator<Item = Key<'a>>, row: HeapTid) {
        // SAFETY: each tuple is new, and begins with its TID. `extract` has made sure that it is not null.
        self.briefly(|| unsafe {
            let (mut tuples, mut sumsize) = (Vec::from_iter(keys.map(|key| self.tuple_of(key))), 0);
            for &tuple in &tuples {
                row.write(tuple.cast::<[u8; 6]>().as_mut().expect("the key fits"));
                sumsize += u32::from((*tuple).t_info) & pg_sys::INDEX_SIZE_MASK;
            }
            let (ntuples, tuples) = (tuples.len() as u32, tuples.as_mut_ptr());
            let collector =
                &mut raw::GinTupleCollector { tuples, ntuples, lentuples: ntuples, sumsize };
            guarded(|| raw::ginHeapTupleFastInsert(self.state, collector));
        })
    }
}

/// From 0, given a key's tag.
#[inline]
pub fn column_of(tag: u16) -> usize {
    (tag >> 8).into()
}
