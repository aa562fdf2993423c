//! The steps of `execIndexing.c`, for a table that needs no plan node.

use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum};

use crate::pg::access::heapam::NewEntries;
use crate::pg::access::index::MAX_COLUMNS;
use crate::pg::executor::expression;
use crate::pg::sys::memory;
use crate::pg::{IndexValues, Oid, OpenIndex, Relation, Slot, nodes, version};

/// A table with its open indexes, and the executor state in which their expressions run.
#[derive(Clone, Copy)]
pub struct IndexedTable<'q> {
    info: *mut pg_sys::ResultRelInfo,
    estate: *mut pg_sys::EState,
    lifetime: PhantomData<&'q ()>,
}

/// The deferrable indexes in which a row may have a duplicate.
pub struct Recheck(Vec<Oid>);

impl Recheck {
    pub const NONE: Self = Self(Vec::new());

    pub fn append(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// Lends it to the server as a list.
    #[inline]
    pub(in crate::pg) fn lend(self, work: impl FnOnce(*mut pg_sys::List)) {
        // SAFETY: it is a list of OIDs.
        let list =
            self.0.iter().fold(null_mut(), |list, &it| unsafe { pg_sys::lappend_oid(list, it) });
        work(list);
        if !list.is_null() {
            // SAFETY: the list is ours, and the server has kept none of it.
            unsafe { pg_sys::list_free(list) }
        }
    }
}

impl Relation<'_> {
    /// Opens its indexes for the length of `work`. Each keeps a RowExclusiveLock until the
    /// transaction ends.
    pub(crate) fn with_indexes<T>(self, work: impl FnOnce(IndexedTable<'_>) -> T) -> T {
        let mut info = pg_sys::ResultRelInfo::default();
        // SAFETY: the steps of the apply worker. After an error the abort closes the indexes.
        unsafe {
            let estate = pg_sys::CreateExecutorState();
            let table = IndexedTable::from_raw(&raw mut info, estate);
            let value = memory::within((*estate).es_query_cxt, || {
                pg_sys::InitResultRelInfo(table.info, self.as_ptr(), 0, null_mut(), 0);
                pg_sys::ExecOpenIndices(table.info, false);
                work(table)
            });
            for index in table.indexes() {
                index.end_inserts();
                pg_sys::index_close(index.relation, pg_sys::NoLock as pg_sys::LOCKMODE);
            }
            pg_sys::FreeExecutorState(estate);
            value
        }
    }
}

impl<'q> IndexedTable<'q> {
    /// # Safety
    /// Both last for `'q`, and no index is closed meanwhile.
    #[inline]
    pub(in crate::pg) unsafe fn from_raw(
        info: *mut pg_sys::ResultRelInfo,
        estate: *mut pg_sys::EState,
    ) -> Self {
        Self { info, estate, lifetime: PhantomData }
    }

    #[inline]
    pub fn table(self) -> Relation<'q> {
        // SAFETY: it is open for as long as its description lasts.
        unsafe { Relation::from_raw((*self.info).ri_RelationDesc) }
    }

    /// The open indexes, in the order in which a row enters them.
    #[inline]
    pub fn indexes(self) -> impl DoubleEndedIterator<Item = OpenIndex<'q>> {
        // SAFETY: both arrays have `ri_NumIndices` entries.
        unsafe {
            let (indexes, infos) =
                ((*self.info).ri_IndexRelationDescs, (*self.info).ri_IndexRelationInfo);
            (0..(*self.info).ri_NumIndices as usize)
                .map(move |n| OpenIndex::from_raw(*indexes.add(n), *infos.add(n)))
        }
    }

    /// Frees what expressions have allocated for a row.
    #[inline(always)]
    pub fn reset_row_memory(self) {
        // SAFETY: the server resets it between rows, so nothing in it outlives a row.
        unsafe {
            if let Some(context) = (*self.estate).es_per_tuple_exprcontext.as_ref() {
                memory::reset_if_used(context.ecxt_per_tuple_memory);
            }
        }
    }

    #[inline]
    fn add_entries(
        self,
        stored: &mut Slot<'_>,
        update: Option<NewEntries>,
        conflict: *mut bool,
    ) -> Recheck {
        if self.indexes().next().is_none() || update == Some(NewEntries::None) {
            return Recheck::NONE;
        }
        let row = self.table().own_row(stored);
        // SAFETY: the row is of the table's type. It returns a new list of OIDs.
        unsafe {
            let list = version::insert_index_tuples(self.info, row, self.estate, update, conflict);
            let recheck = Recheck(nodes::oids(list));
            if !list.is_null() {
                pg_sys::list_free(list);
            }
            recheck
        }
    }

    /// Adds a new row to each ready index. It may wait for a transaction that has the same key.
    #[inline]
    pub fn insert_entries(self, stored: &mut Slot<'_>) -> Recheck {
        self.add_entries(stored, None, null_mut())
    }

    /// Adds a row's new version to the indexes that need it. It may wait as an insert does.
    #[inline]
    pub fn update_entries(self, stored: &mut Slot<'_>, entries: NewEntries) -> Recheck {
        self.add_entries(stored, Some(entries), null_mut())
    }

    /// Adds a speculative row to each ready index. `None` if an arbiter may have its key.
    #[inline]
    pub fn claim_entries(self, stored: &mut Slot<'_>) -> Option<Recheck> {
        let mut has_conflict = false;
        let recheck = self.add_entries(stored, None, &raw mut has_conflict);
        (!has_conflict).then_some(recheck)
    }

    /// Runs `work` on a row's values for one index, unless its predicate leaves the row out.
    pub fn with_values(
        self,
        index: OpenIndex<'_>,
        row: &mut Slot<'_>,
        work: impl FnOnce(&IndexValues<'_>),
    ) {
        index.check_table(self.table());
        let (estate, info, row) = (self.estate, index.info, self.table().own_row(row));
        let (mut values, mut nulls) = ([Datum::null(); MAX_COLUMNS], [false; MAX_COLUMNS]);
        // SAFETY: the steps of `ExecInsertIndexTuples`, for a row of the index's table.
        unsafe {
            let mut context = (*estate).es_per_tuple_exprcontext;
            if context.is_null() {
                context = pg_sys::MakePerTupleExprContext(estate);
            }
            (*context).ecxt_scantuple = row;
            if !(*info).ii_Predicate.is_null() {
                if (*info).ii_PredicateState.is_null() {
                    (*info).ii_PredicateState =
                        pg_sys::ExecPrepareQual((*info).ii_Predicate, estate);
                }
                if !expression::holds((*info).ii_PredicateState, context) {
                    return;
                }
            }
            pg_sys::FormIndexDatum(info, row, estate, values.as_mut_ptr(), nulls.as_mut_ptr());
            work(&IndexValues::new(index, &values, &nulls));
        }
    }
}

/// Reads the values of an index that has only plain columns, and no predicate.
pub struct KeyColumns<'q> {
    table: Relation<'q>,
    index: OpenIndex<'q>,
    /// The table's column for each of the index's, and how many of the table's those need.
    places: Vec<usize>,
    needed: usize,
    values: [Datum; MAX_COLUMNS],
    nulls: [bool; MAX_COLUMNS],
}

impl<'q> KeyColumns<'q> {
    pub fn of(table: IndexedTable<'q>, index: OpenIndex<'q>) -> Option<Self> {
        index.check_table(table.table());
        let places: Vec<_> = index.table_columns().into_iter().collect::<Option<_>>()?;
        let (needed, values, nulls) =
            (places.iter().max()? + 1, [Datum::null(); MAX_COLUMNS], [false; MAX_COLUMNS]);
        let keys = Self { table: table.table(), index, places, needed, values, nulls };
        index.expressions().next().is_none().then_some(keys)
    }

    #[inline(always)]
    pub fn read<'a>(&'a mut self, row: &'a mut Slot<'_>) -> IndexValues<'a> {
        self.table.own_row(row);
        let row = row.first_columns(self.needed);
        for ((value, is_null), &place) in
            self.values.iter_mut().zip(&mut self.nulls).zip(&self.places)
        {
            let datum = row.datum(place);
            (*value, *is_null) = (datum.unwrap_or(0).into(), datum.is_none());
        }
        // SAFETY: they are the index's columns, of a row that stays borrowed.
        unsafe { IndexValues::new(self.index, &self.values, &self.nulls) }
    }
}
