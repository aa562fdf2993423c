//! The indexes of a table that a query writes to.

use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Oid};

use crate::pg::intercept::ambuild;
use crate::pg::nodes::{self, tree::Node};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Relation, ServerText, TupleDesc, version};

/// An open index, with the query's own `IndexInfo` for it.
#[derive(Clone, Copy)]
pub struct OpenIndex<'q> {
    pub(in crate::pg) relation: pg_sys::Relation,
    pub(in crate::pg) info: *mut pg_sys::IndexInfo,
    lifetime: PhantomData<&'q ()>,
}

pub(in crate::pg) const MAX_COLUMNS: usize = pg_sys::INDEX_MAX_KEYS as usize;

/// The values of one entry of an index.
pub struct IndexValues<'a> {
    pub(in crate::pg) index: OpenIndex<'a>,
    values: &'a [Datum],
    nulls: &'a [bool],
    /// The row is a new version with the old key.
    pub is_unchanged: bool,
}

impl<'a> IndexValues<'a> {
    /// # Safety
    /// Both slices begin with a value for each of the index's columns.
    #[inline(always)]
    pub(in crate::pg) unsafe fn new(
        index: OpenIndex<'a>,
        values: &'a [Datum],
        nulls: &'a [bool],
    ) -> Self {
        Self { index, values, nulls, is_unchanged: false }
    }

    /// The server only reads them.
    pub(in crate::pg) fn as_ptrs(&self) -> (*mut Datum, *mut bool) {
        (self.values.as_ptr().cast_mut(), self.nulls.as_ptr().cast_mut())
    }

    /// A column's datum, or one half of a B-tree's column of 16 bytes. `None` for a null.
    #[inline(always)]
    pub fn key_part(&self, column: usize, half: Option<usize>) -> Option<u64> {
        let datum = (!self.nulls[column]).then_some(self.values[column])?;
        let Some(half) = half else { return Some(datum.value() as u64) };
        let size = self.index.columns().get(column).map(|it| it.attlen);
        assert!(size == Some(16) && self.index.is_btree());
        // SAFETY: a B-tree's column has the length of its values.
        Some(unsafe { datum.cast_mut_ptr::<u64>().add(half & 1).read_unaligned() })
    }
}

impl<'q> OpenIndex<'q> {
    /// # Safety
    /// The index stays open while this is used, and `info` describes it.
    pub(in crate::pg) unsafe fn from_raw(
        relation: pg_sys::Relation,
        info: *mut pg_sys::IndexInfo,
    ) -> Self {
        Self { relation, info, lifetime: PhantomData }
    }

    pub(in crate::pg) fn data(&self) -> &pg_sys::RelationData {
        // SAFETY: the index is open.
        unsafe { &*self.relation }
    }

    pub(super) fn info(&self) -> &pg_sys::IndexInfo {
        // SAFETY: the description lasts as long as the index is open.
        unsafe { &*self.info }
    }

    pub(in crate::pg) fn definition(&self) -> &pg_sys::FormData_pg_index {
        // SAFETY: an open index has its catalog rows.
        unsafe { &*self.data().rd_index }
    }

    #[inline]
    pub(super) fn columns(&self) -> TupleDesc<'_> {
        // SAFETY: an open index keeps its descriptor.
        unsafe { TupleDesc::from_raw(self.data().rd_att) }
    }

    pub(in crate::pg) fn check_table(self, table: Relation<'_>) {
        assert!(self.definition().indrelid == table.oid(), "the index is of another table");
    }

    /// Drops what inserts have cached of its file, with any pin.
    pub fn end_inserts(self) {
        // SAFETY: it is open, and the description is its own.
        unsafe { version::end_index_inserts(self.relation, self.info) }
    }

    pub fn oid(self) -> Oid {
        self.data().rd_id
    }

    pub fn name(self) -> ServerText {
        // SAFETY: an open index has its catalog rows.
        ServerText::from(unsafe { &(*self.data().rd_rel).relname })
    }

    pub fn is_btree(self) -> bool {
        self.access_method() == pg_sys::BTREE_AM_OID
    }

    /// For each of its columns, INCLUDE too, the table's column from 0, or `None` for an expression.
    pub fn table_columns(self) -> Vec<Option<usize>> {
        let columns = &self.info().ii_IndexAttrNumbers[..self.info().ii_NumIndexAttrs as usize];
        columns.iter().map(|&number| usize::try_from(number - 1).ok()).collect()
    }

    /// The table's columns, from 0, whose values its tuples hold in whatever form they come.
    pub fn copied_columns(self) -> Vec<usize> {
        let keys = if self.is_btree() { 0 } else { self.info().ii_NumIndexKeyAttrs as usize };
        self.table_columns().into_iter().skip(keys).flatten().collect()
    }

    /// The table's columns, from 0 and in order, that decide a row's key and whether it has an
    /// entry. `None` if the whole row does.
    pub fn key_columns(self) -> Option<Vec<usize>> {
        let keys = self.table_columns().into_iter().take(self.info().ii_NumIndexKeyAttrs as usize);
        let mut columns: Vec<_> = keys.flatten().collect();
        for tree in self.expressions() {
            columns.extend(tree.columns()?);
        }
        columns.sort_unstable();
        Some(columns)
    }

    pub fn access_method(self) -> Oid {
        // SAFETY: an open index has its catalog rows.
        unsafe { (*self.data().rd_rel).relam }
    }

    /// Whether anything else in this backend has it open, such as a cursor.
    pub fn has_other_users(self) -> bool {
        self.data().rd_refcnt > 1
    }

    pub fn is_valid(self) -> bool {
        self.definition().indisvalid
    }

    pub fn is_unique(self) -> bool {
        self.info().ii_Unique
    }

    pub fn is_deferrable(self) -> bool {
        !self.definition().indimmediate
    }

    pub fn is_exclusion(self) -> bool {
        !self.info().ii_ExclusionOps.is_null()
    }

    /// Whether an entry makes other writers of its key wait, and may wait for them. A deferrable
    /// constraint does both only when its trigger fires.
    pub fn claims_keys(self) -> bool {
        (self.is_unique() || self.is_exclusion()) && !self.is_deferrable()
    }

    /// Whether it has a constraint or an expression.
    pub fn checks_values(self) -> bool {
        self.is_unique() || self.is_exclusion() || self.expressions().next().is_some()
    }

    pub fn has_variable_length(self) -> bool {
        self.columns().iter().any(|column| column.attlen < 0)
    }

    /// Whether it could refuse a row for any reason.
    pub fn can_fail(self) -> bool {
        self.checks_values() || self.has_variable_length()
    }

    /// Whether the query adds entries to it.
    #[inline]
    pub fn is_ready(self) -> bool {
        self.info().ii_ReadyForInserts
    }

    pub fn set_ready(self, is_ready: bool) {
        // SAFETY: the description is this query's own.
        unsafe { (*self.info).ii_ReadyForInserts = is_ready }
    }

    /// Those of its columns, and its predicate.
    pub fn expressions(self) -> impl Iterator<Item = Node<'q>> {
        let trees = [self.info().ii_Expressions, self.info().ii_Predicate];
        // SAFETY: they last as long as the query.
        trees.into_iter().filter_map(|tree| unsafe { Node::from_raw(tree) })
    }

    /// Those of the table's columns and of the expressions that it holds.
    pub fn key_types(self, table: Relation<'_>) -> Vec<Oid> {
        let all = table.columns();
        let columns = self.table_columns().into_iter().flatten().filter_map(|it| all.get(it));
        // SAFETY: the list holds expressions.
        let computed =
            unsafe { nodes::pointers(self.info().ii_Expressions).map(|it| pg_sys::exprType(it)) };
        columns.map(|column| column.atttypid).chain(computed).collect()
    }

    /// With those of an exclusion constraint's operators, and 0 for those that its classes lack.
    pub fn support_functions(self) -> Vec<Oid> {
        // SAFETY: an open index lists so many functions.
        unsafe {
            let count =
                self.info().ii_NumIndexKeyAttrs * i32::from((*self.data().rd_indam).amsupport);
            let operators = if self.is_exclusion() { self.info().ii_NumIndexKeyAttrs } else { 0 };
            (0..count as usize)
                .map(|n| *self.data().rd_support.add(n))
                .chain((0..operators as usize).map(|n| *self.info().ii_ExclusionProcs.add(n)))
                .collect()
        }
    }
}

/// The steps of `reindex_index`, for an index that nobody is scanning.
#[must_use]
pub struct Reindex<'a> {
    table: Relation<'a>,
    index: pg_sys::Relation,
}

impl<'a> Reindex<'a> {
    /// Gives the index a new file, which one of the builds must then fill. The table must have an
    /// AccessExclusiveLock, and the index gets one too.
    pub fn begin(table: Relation<'a>, index: Oid) -> Self {
        assert!(table.is_locked_exclusively());
        // SAFETY: nobody else can use the table.
        let reindex = unsafe {
            let index = pg_sys::index_open(index, pg_sys::AccessExclusiveLock as pg_sys::LOCKMODE);
            assert!((*(*index).rd_index).indrelid == table.oid());
            guarded(|| raw::TransferPredicateLocksToHeapRelation(index));
            Self { table, index }
        };
        ambuild::expect_new_file(index);
        reindex.set_new_file();
        reindex
    }

    fn set_new_file(&self) {
        // SAFETY: the index is open, and nobody else can use its table.
        unsafe { version::set_new_file(self.index, self.table.class().relpersistence) }
    }

    /// Builds it with no workers. That changes no catalog row but in place, so it needs no
    /// transaction id.
    pub fn build(&self) {
        // SAFETY: its file is new.
        unsafe {
            let info = pg_sys::BuildIndexInfo(self.index);
            pg_sys::index_build(self.table.as_ptr(), self.index, info, true, false);
        }
    }

    /// After a failed build, makes it a valid index of no rows.
    pub fn build_empty(&self) {
        self.set_new_file();
        // SAFETY: its file is new, and the description is ours to change.
        unsafe {
            let info = pg_sys::BuildIndexInfo(self.index);
            let no_row = pg_sys::makeBoolConst(false, false);
            (*info).ii_Predicate = pg_sys::lappend(null_mut(), no_row.cast());
            pg_sys::index_build(self.table.as_ptr(), self.index, info, true, false);
        }
    }

    /// Closes the index, which stays locked.
    pub fn end(self) {
        // SAFETY: we opened it.
        unsafe { pg_sys::index_close(self.index, pg_sys::NoLock as pg_sys::LOCKMODE) }
    }
}
