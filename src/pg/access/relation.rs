//! An open table, and what the relation cache says of it.

use std::marker::PhantomData;
use std::ptr::NonNull;

use pgrx::pg_sys::{self, Oid};

use crate::page::{FillFactor, TOAST_THRESHOLD};
use crate::pg::catalog::{self, ServerText, TableName};
use crate::pg::intercept::tableam;
use crate::pg::nodes::{self, tree::StoredTree};
use crate::pg::storage::lmgr::{LockMode, try_lock};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{TupleDesc, session, version, xact};

/// A table that someone holds open and locked for `'a`.
#[derive(Clone, Copy)]
pub struct Relation<'a>(NonNull<pg_sys::RelationData>, PhantomData<&'a ()>);

/// Which access method stores a table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Bulkheap,
    Heap,
    /// A third access method, or a relation with no storage.
    Other,
}

impl Relation<'_> {
    /// Wraps one of the server's relations.
    ///
    /// # Safety
    /// `relation` stays open and locked for the chosen lifetime.
    #[inline]
    pub unsafe fn from_raw(relation: pg_sys::Relation) -> Self {
        // SAFETY: an open relation is not null.
        Self(unsafe { NonNull::new_unchecked(relation) }, PhantomData)
    }

    /// The server's relation.
    #[inline]
    pub fn as_ptr(self) -> pg_sys::Relation {
        self.0.as_ptr()
    }

    /// Do not keep the result across a server call: an invalidation rebuilds it in place.
    #[inline]
    pub(in crate::pg) fn data(&self) -> &pg_sys::RelationData {
        // SAFETY: the relation is open.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(in crate::pg) fn class(&self) -> &pg_sys::FormData_pg_class {
        // SAFETY: every relation has its pg_class row.
        unsafe { &*self.data().rd_rel }
    }

    fn options(&self) -> Option<&pg_sys::StdRdOptions> {
        let options = self.is_stored_table().then_some(self.data().rd_options)?;
        // SAFETY: tables and materialized views have the standard options, or none.
        unsafe { options.cast::<pg_sys::StdRdOptions>().as_ref() }
    }

    pub(in crate::pg) fn columns(&self) -> TupleDesc<'_> {
        // SAFETY: an open table keeps its descriptor.
        unsafe { TupleDesc::from_raw(self.data().rd_att) }
    }

    pub(crate) fn column_types(self) -> Vec<Oid> {
        self.columns().iter().map(|column| column.atttypid).collect()
    }

    /// Those, from 0, that are NOT NULL.
    pub(crate) fn required_columns(self) -> Vec<usize> {
        (0..).zip(self.columns().iter()).filter(|(_, it)| it.attnotnull).map(|it| it.0).collect()
    }

    /// Whether a column, from 0, is of variable length.
    pub(crate) fn has_varlenas_in(self, column: usize) -> bool {
        self.columns().get(column).is_some_and(|it| it.attlen == -1)
    }

    /// Whether it is such a column, and never compressed.
    pub(crate) fn stores_plain(self, column: usize) -> bool {
        let is_plain =
            |it: &pg_sys::FormData_pg_attribute| it.attstorage as u8 == pg_sys::TYPSTORAGE_PLAIN;
        self.has_varlenas_in(column) && self.columns().get(column).is_some_and(is_plain)
    }

    pub(crate) fn check_constraints(self) -> Vec<StoredTree> {
        // SAFETY: everything is copied before a catalog lookup can rebuild the cache entry.
        unsafe {
            let all = (*self.data().rd_att).constr.as_ref().filter(|all| all.num_check > 0);
            let checks = all
                .map_or(&[][..], |all| std::slice::from_raw_parts(all.check, all.num_check.into()));
            checks.iter().map(|check| StoredTree::from_ptr(check.ccbin)).collect()
        }
    }

    pub(crate) fn generation_expressions(self) -> Vec<StoredTree> {
        let columns = self.columns();
        // SAFETY: as above. A default is that of a column, from 1.
        unsafe {
            let all = (*self.data().rd_att).constr.as_ref().filter(|all| all.num_defval > 0);
            let defaults = all.map_or(&[][..], |all| {
                std::slice::from_raw_parts(all.defval, all.num_defval.into())
            });
            let is_generated = |default: &&pg_sys::AttrDefault| {
                columns.get(default.adnum as usize - 1).is_some_and(|it| it.attgenerated != 0)
            };
            defaults.iter().filter(is_generated).map(|it| StoredTree::from_ptr(it.adbin)).collect()
        }
    }

    /// Those of a partition, with its ancestors'. It may wait for an AccessShareLock on each of those,
    /// which the transaction keeps.
    pub(crate) fn partition_bounds(self) -> Option<StoredTree> {
        // SAFETY: it returns a list of expressions.
        self.is_partition().then(|| unsafe {
            StoredTree::of(guarded(|| raw::RelationGetPartitionQual(self.as_ptr())))
        })
    }

    /// Locks the tables above a partition as a query does, unless that takes a wait.
    pub(crate) fn try_to_lock_ancestors(self) -> bool {
        catalog::ancestors_of(self.oid()).into_iter().all(|it| try_lock(it, LockMode::AccessShare))
    }

    /// The table's OID.
    #[inline]
    pub fn oid(self) -> Oid {
        self.data().rd_id
    }

    pub(crate) fn format(self) -> Format {
        match self.data().rd_tableam {
            routine if routine.is_null() => Format::Other,
            routine if std::ptr::eq(routine, tableam::heap()) => Format::Heap,
            routine if tableam::is_ours(routine) => Format::Bulkheap,
            _ => Format::Other,
        }
    }

    /// `None` for a relation with no storage.
    pub(crate) fn access_method_name(self) -> Option<ServerText> {
        // SAFETY: returns a fresh string, or null.
        self.is_stored_table()
            .then(|| unsafe { ServerText::from_allocated(pg_sys::get_am_name(self.class().relam)) })
    }

    pub(crate) fn name(self) -> ServerText {
        ServerText::from(&self.class().relname)
    }

    /// The table that users know it as. A rewrite's new heap goes by the table that it replaces.
    pub(crate) fn public_oid(self) -> Oid {
        self.replaces().unwrap_or(self.oid())
    }

    /// The table itself, or the partitioned table above it that is called `name`.
    pub(crate) fn ancestor_named(self, name: &ServerText) -> Oid {
        let mut tables = std::iter::once(self.oid()).chain(catalog::ancestors_of(self.oid()));
        tables.find(|&it| TableName::of(it).table == *name).unwrap_or(self.public_oid())
    }

    /// The table whose contents this one will become, if it is a rewrite's new heap.
    #[inline]
    pub(crate) fn replaces(self) -> Option<Oid> {
        Some(self.class().relrewrite).filter(|&oid| oid != Oid::INVALID)
    }

    pub(crate) fn owner(self) -> Oid {
        self.class().relowner
    }

    pub(crate) fn is_stored_table(self) -> bool {
        matches!(self.class().relkind as u8, pg_sys::RELKIND_RELATION | pg_sys::RELKIND_MATVIEW)
    }

    pub(crate) fn is_plain_table(self) -> bool {
        self.class().relkind as u8 == pg_sys::RELKIND_RELATION
    }

    #[inline]
    pub(crate) fn is_materialized_view(self) -> bool {
        self.class().relkind as u8 == pg_sys::RELKIND_MATVIEW
    }

    pub(crate) fn is_partitioned(self) -> bool {
        self.class().relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE
    }

    #[inline]
    pub(crate) fn is_temporary(self) -> bool {
        self.class().relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
    }

    /// Whether it is a system catalog or declared one. Their rows need more WAL than we write.
    pub(crate) fn is_catalog(self) -> bool {
        self.is_system_catalog() || self.options().is_some_and(|options| options.user_catalog_table)
    }

    pub(crate) fn is_system_catalog(self) -> bool {
        self.oid().to_u32() < pg_sys::FirstNormalObjectId
    }

    /// True also for a table whose last index was dropped, until it is vacuumed.
    #[inline]
    pub(crate) fn may_have_indexes(self) -> bool {
        self.class().relhasindex
    }

    pub(crate) fn index_list(self) -> Vec<Oid> {
        // SAFETY: the table is open. It returns a list of OIDs.
        unsafe { nodes::oids(pg_sys::RelationGetIndexList(self.as_ptr())) }
    }

    pub(crate) fn first_index(self) -> Option<ServerText> {
        self.index_list().first().map(|&index| TableName::of(index).table)
    }

    pub(crate) fn is_locked_exclusively(self) -> bool {
        let exclusive = pg_sys::AccessExclusiveLock as pg_sys::LOCKMODE;
        // SAFETY: the table is open.
        unsafe { pg_sys::CheckRelationLockedByMe(self.as_ptr(), exclusive, true) }
    }

    pub(crate) fn was_created_in_this_transaction(self) -> bool {
        self.data().rd_createSubid != 0
    }

    pub(crate) fn has_new_storage(self) -> bool {
        self.was_created_in_this_transaction() || version::new_storage(self.data()).0 != 0
    }

    /// Whether the current subtransaction created its file, so that a failure would remove it.
    pub(crate) fn has_own_storage(self) -> bool {
        [self.data().rd_createSubid, version::new_storage(self.data()).1]
            .contains(&xact::subtransaction())
    }

    pub(crate) fn fill_factor(self) -> FillFactor {
        FillFactor::new(self.options().map_or(100, |options| options.fillfactor as usize))
    }

    /// How many it asks for, whatever its size.
    pub(crate) fn parallel_workers(self) -> Option<usize> {
        self.options()?.parallel_workers.try_into().ok()
    }

    pub(crate) fn toast_table(self) -> Option<Oid> {
        Some(self.class().reltoastrelid).filter(|&oid| oid != Oid::INVALID)
    }

    /// The size to which TOAST shrinks a row.
    pub(in crate::pg) fn toast_tuple_target(self) -> usize {
        self.options().map_or(TOAST_THRESHOLD, |options| options.toast_tuple_target as usize)
    }

    /// `RelationNeedsWAL`.
    pub(in crate::pg) fn needs_wal(self) -> bool {
        self.class().relpersistence as u8 == pg_sys::RELPERSISTENCE_PERMANENT
            && (session::wal_level() >= pg_sys::WalLevel::WAL_LEVEL_REPLICA
                || !self.has_new_storage())
    }

    /// `RelationIsLogicallyLogged`, but for a rewrite's new heap, whose rows a decoder skips.
    pub(crate) fn is_decoded(self) -> bool {
        session::wal_level() >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL
            && self.needs_wal()
            && self.replaces().is_none()
    }

    pub(crate) fn block_count(self) -> u32 {
        let main = pg_sys::ForkNumber::MAIN_FORKNUM;
        // SAFETY: the relation is open, and callers ask only of tables with storage.
        unsafe { pg_sys::RelationGetNumberOfBlocksInFork(self.as_ptr(), main) }
    }

    /// As the planner takes them to be.
    pub(crate) fn estimated_rows(self) -> f64 {
        let (mut pages, mut rows, mut visible) = (0, 0.0, 0.0);
        // SAFETY: the relation is open.
        unsafe {
            pg_sys::estimate_rel_size(
                self.as_ptr(),
                std::ptr::null_mut(),
                &mut pages,
                &mut rows,
                &mut visible,
            )
        };
        rows
    }

    #[inline]
    pub(crate) fn is_partition(self) -> bool {
        self.class().relispartition
    }
}
