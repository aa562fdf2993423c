//! Leaving an INSERT's indexes without entries, and building them when it ends.
//!
//! This is safe only while no other transaction can use the table, and while an abort would leave
//! nothing but dead rows in it: see [`Deferrable::find`].

use pgrx::PgTryBuilder;
use pgrx::pg_sys::{self, Oid, errcodes::PgSqlErrorCode};

use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::version;
use crate::pg::{Slot, Tid};

/// The indexes of an empty table that could be built afterwards.
pub struct Deferrable<'q> {
    table: ResultRelInfo<'q>,
}

impl<'q> Deferrable<'q> {
    /// Call before the first row is stored.
    pub fn find(table: ResultRelInfo<'q>) -> Option<Self> {
        let relation = table.table();
        let exclusive = pg_sys::AccessExclusiveLock as pg_sys::LOCKMODE;
        (relation.is_plain_table()
            && relation.may_have_indexes()
            && relation.has_new_storage()
            // SAFETY: the table is open.
            && unsafe { pg_sys::CheckRelationLockedByMe(relation.as_ptr(), exclusive, true) }
            && relation.block_count() == 0)
            .then_some(Self { table })
    }

    /// Stops index insertion where a build can replace it. No row may be waiting for its entries.
    pub fn defer(self) -> Option<Deferred<'q>> {
        let mut indexes = Vec::new();
        // A row that breaks two rules must be reported for the first, as the server orders them.
        let mut is_checked_later = self.table.has_check_options() || self.table.has_when_clause();
        for (index, info) in self.table.indexes().rev() {
            // SAFETY: the index is open, and the description is this query's own.
            unsafe {
                let columns = pgrx::PgTupleDesc::from_pg_unchecked((*index).rd_att);
                let can_fail = (*info).ii_Unique || columns.iter().any(|column| column.attlen < 0);
                if can_be_built_later(&*index, &*info) && !(can_fail && is_checked_later) {
                    (*info).ii_ReadyForInserts = false;
                    indexes.push((*index).rd_id);
                } else {
                    is_checked_later = true;
                }
            }
        }
        if indexes.is_empty() {
            return None;
        }
        let mut indexed_rows = vec![0; self.table.table().block_count() as usize];
        scan(self.table, |row| indexed_rows[row.tid().block as usize] = row.tid().offset);
        Some(Deferred { table: self.table, indexes, indexed_rows })
    }
}

/// A build runs as the table's owner with another `search_path`, so no expression may be in it.
unsafe fn can_be_built_later(index: &pg_sys::RelationData, info: &pg_sys::IndexInfo) -> bool {
    // SAFETY: an open index has both catalog rows.
    let (class, definition) = unsafe { (&*index.rd_rel, &*index.rd_index) };
    index.rd_refcnt == 1
        && class.relam.to_u32() < pg_sys::FirstNormalObjectId
        && definition.indisvalid
        && definition.indimmediate
        && info.ii_ReadyForInserts
        && info.ii_Expressions.is_null()
        && info.ii_Predicate.is_null()
        && info.ii_ExclusionOps.is_null()
}

/// Indexes that lack the entries of the latest rows.
#[must_use]
pub struct Deferred<'q> {
    table: ResultRelInfo<'q>,
    indexes: Vec<Oid>,
    /// By block, the last offset that already has its entries.
    indexed_rows: Vec<u16>,
}

impl Deferred<'_> {
    /// Adds the missing entries, and lets later rows add theirs. Call with every row stored.
    pub fn resume(self) {
        self.insert_entries(&self.indexes, |Tid { block, offset }| {
            self.indexed_rows.get(block as usize).is_none_or(|&last| offset > last)
        });
    }

    /// Call once every row is stored. Returns how many indexes were built, not filled row by row.
    pub fn build(self) -> usize {
        // SAFETY: the indexes are open.
        let is_in_use = |(index, _): (pg_sys::Relation, _)| unsafe {
            self.indexes.contains(&(*index).rd_id) && (*index).rd_refcnt > 1
        };
        if self.table.indexes().any(is_in_use) {
            self.resume();
            return 0;
        }
        // SAFETY: that drops what is cached of the old files. The query closes none again.
        unsafe {
            pg_sys::ExecCloseIndices(self.table.info);
            (*self.table.info).ri_NumIndices = 0;
            (*self.table.info).ri_IndexRelationDescs = std::ptr::null_mut();
        }
        let failed: Vec<Oid> =
            self.indexes.iter().copied().filter(|&index| !rebuild(self.table, index)).collect();
        // A failed build words its error differently, and shows keys that the user may not see.
        // This raises the error that an INSERT would, or succeeds where an INSERT would.
        if !failed.is_empty() {
            self.table.open_indexes();
            self.insert_entries(&failed, |_| true);
        }
        self.indexes.len() - failed.len()
    }

    fn insert_entries(&self, lacking: &[Oid], is_missing: impl Fn(Tid) -> bool) {
        // SAFETY: as in `defer`.
        let set_ready = |(index, info): (pg_sys::Relation, *mut pg_sys::IndexInfo), others| unsafe {
            let is_ready = others || lacking.contains(&(*index).rd_id);
            std::mem::replace(&mut (*info).ii_ReadyForInserts, is_ready)
        };
        let were_ready: Vec<bool> =
            self.table.indexes().map(|open| set_ready(open, false)).collect();
        scan(self.table, |row| {
            if is_missing(row.tid()) {
                // An immediate index needs no recheck.
                self.table.insert_index_entries(row);
                self.table.insert.reset_row_memory();
            }
        });
        for (open, was_ready) in self.table.indexes().zip(were_ready) {
            set_ready(open, was_ready);
        }
    }
}

/// Builds an index in a new file. If that fails, leaves it valid and empty, and returns false.
///
/// Only the build runs in a subtransaction, and it changes no catalog row but in place. So it
/// takes no transaction id, 64 of which would overflow every snapshot in the cluster. A worker
/// would need one to lock the index, so there is none.
fn rebuild(table: ResultRelInfo<'_>, index: Oid) -> bool {
    let (persistence, table) = (table.table().class().relpersistence, table.table().as_ptr());
    // SAFETY: the steps of `reindex_index`, under the table's strongest lock. Nobody else has
    // the index open.
    unsafe {
        let index = pg_sys::index_open(index, pg_sys::AccessExclusiveLock as pg_sys::LOCKMODE);
        guarded(|| raw::TransferPredicateLocksToHeapRelation(index));
        version::set_new_file(index, persistence);
        let is_built = succeeds_in_subtransaction(|| {
            pg_sys::index_build(table, index, pg_sys::BuildIndexInfo(index), true, false)
        });
        if !is_built {
            version::set_new_file(index, persistence);
            let info = pg_sys::BuildIndexInfo(index);
            let no_row = pg_sys::makeBoolConst(false, false);
            (*info).ii_Predicate = pg_sys::lappend(std::ptr::null_mut(), no_row.cast());
            pg_sys::index_build(table, index, info, true, false);
        }
        pg_sys::index_close(index, pg_sys::NoLock as pg_sys::LOCKMODE);
        is_built
    }
}

/// Visits the rows that this transaction has stored, in physical order.
fn scan(table: ResultRelInfo<'_>, mut visit: impl FnMut(&mut Slot<'_>)) {
    use pg_sys::ScanOptions::{SO_ALLOW_STRAT, SO_TYPE_SEQSCAN};
    let (table, none) = (table.table().as_ptr(), std::ptr::null_mut());
    // SAFETY: the table is stored as heap, and the slot is of its kind.
    unsafe {
        let slot = pg_sys::table_slot_create(table, std::ptr::null_mut());
        let snapshot = &raw mut pg_sys::SnapshotSelfData;
        let scan = pg_sys::heap_beginscan(
            table,
            snapshot,
            0,
            none,
            none.cast(),
            SO_TYPE_SEQSCAN | SO_ALLOW_STRAT,
        );
        while pg_sys::heap_getnextslot(scan, pg_sys::ScanDirection::ForwardScanDirection, slot) {
            (*slot).tts_tableOid = (*table).rd_id;
            visit(&mut Slot::from_raw(slot));
        }
        pg_sys::ExecDropSingleTupleTableSlot(slot);
        pg_sys::heap_endscan(scan);
    }
}

/// Undoes `work` if it fails. A cancel or a timeout is raised again.
fn succeeds_in_subtransaction(work: impl FnOnce()) -> bool {
    // SAFETY: the steps are those of a PL/pgSQL EXCEPTION block. `work` calls only the server,
    // so whatever it throws is on the server's error stack.
    unsafe {
        let (memory, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        pg_sys::CurrentMemoryContext = memory;
        let attempt = std::panic::AssertUnwindSafe(|| {
            work();
            pg_sys::ReleaseCurrentSubTransaction();
            None
        });
        let error =
            PgTryBuilder::new(attempt).catch_others(|_| Some(pg_sys::CopyErrorData())).execute();
        if error.is_some() {
            pg_sys::RollbackAndReleaseCurrentSubTransaction();
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (memory, owner);
        if let Some(error) = error
            && (*error).sqlerrcode == PgSqlErrorCode::ERRCODE_QUERY_CANCELED as i32
        {
            pg_sys::ReThrowError(error);
        }
        error.is_none()
    }
}
