//! Looking at the tables of a write that will not run, as EXPLAIN does.
//!
//! That waits for no lock and keeps none. A table that would need a wait is passed over.

use pgrx::pg_sys::{self, LOCKMODE, Oid};

use crate::pg::catalog::{self, partitions};
use crate::pg::executor::update::has_any_column;
use crate::pg::storage::lmgr::{LockMode, briefly, try_lock};
use crate::pg::{ModifyTableState, ResultRelInfo, nodes};

impl ResultRelInfo<'_> {
    /// `look` finds the table's indexes open.
    pub fn preview(self, look: impl FnOnce(ResultRelInfo<'_>)) {
        briefly(|| {
            let indexes = self.table().index_list();
            if indexes.iter().all(|&it| try_lock(it, LockMode::RowExclusive)) {
                if !self.info().ri_IndexRelationDescs.is_null() {
                    return look(self);
                }
                // Only a copy has them, so that none can be used once it is closed.
                let mut info = *self.info();
                let copy = Self { info: &raw mut info, ..self };
                copy.open_unprepared(&indexes);
                look(copy);
                // SAFETY: they are open. This releases the locks that opening them took.
                unsafe { pg_sys::ExecCloseIndices(copy.info) };
            }
        });
    }

    /// `ExecOpenIndices` would simplify their expressions, which calls functions.
    fn open_unprepared(self, indexes: &[Oid]) {
        // SAFETY: none is open yet. The arrays last as long as the current memory, and each entry is
        // counted once it is filled.
        unsafe {
            let array = || pg_sys::palloc(indexes.len() * size_of::<usize>());
            let result = &mut *self.info;
            (result.ri_IndexRelationDescs, result.ri_IndexRelationInfo) =
                (array().cast(), array().cast());
            for (n, &oid) in indexes.iter().enumerate() {
                let index = pg_sys::index_open(oid, pg_sys::RowExclusiveLock as LOCKMODE);
                let info = &mut *pg_sys::BuildDummyIndexInfo(index);
                [info.ii_Expressions, info.ii_Predicate] = catalog::indexes::expressions(oid);
                if (*(*index).rd_index).indisexclusion {
                    pg_sys::RelationGetExclusionInfo(
                        index,
                        &mut info.ii_ExclusionOps,
                        &mut info.ii_ExclusionProcs,
                        &mut info.ii_ExclusionStrats,
                    );
                }
                *result.ri_IndexRelationDescs.add(n) = index;
                *result.ri_IndexRelationInfo.add(n) = info;
                result.ri_NumIndices += 1;
            }
        }
    }

    /// Whether an UPDATE's SET clause has any of these columns, from 0. Unlike
    /// [`Self::assigns_any`], it prepares no generated column, which could fail.
    pub fn names_any(self, columns: &[usize]) -> bool {
        // SAFETY: the set is the query's, or new.
        unsafe {
            has_any_column(pg_sys::ExecGetUpdatedCols(self.info, self.node.estate()), columns)
        }
    }
}

impl ModifyTableState<'_> {
    /// [Previews](ResultRelInfo::preview) each stored table that a new row could go to.
    pub fn preview_targets(self, mut look: impl FnMut(ResultRelInfo<'_>)) {
        let root = self.root();
        if !root.table().is_partitioned() {
            return root.preview(look);
        }
        let members = partitions::members_of(root.table());
        for class in members.filter(|class| class.relkind as u8 == pg_sys::RELKIND_RELATION) {
            briefly(|| {
                if try_lock(class.oid, LockMode::RowExclusive) {
                    self.with_partition(class.oid, |partition| partition.preview(&mut look));
                }
            });
        }
    }

    /// Sets a locked partition up as routing would, but for its map of columns.
    fn with_partition(self, partition: Oid, work: impl FnOnce(ResultRelInfo<'_>)) {
        let (root, mut info) = (self.root(), pg_sys::ResultRelInfo::default());
        // SAFETY: the partition is open for `work`. The arbiters are lists of OIDs.
        unsafe {
            let table = pg_sys::try_relation_open(partition, pg_sys::NoLock as LOCKMODE);
            if table.is_null() {
                return;
            }
            pg_sys::InitResultRelInfo(&mut info, table, 0, root.info, 0);
            info.ri_WithCheckOptions = root.info().ri_WithCheckOptions;
            let arbiters = nodes::oids(root.info().ri_onConflictArbiterIndexes);
            for index in crate::pg::Relation::from_raw(table).index_list() {
                if catalog::ancestors_of(index).iter().any(|above| arbiters.contains(above)) {
                    info.ri_onConflictArbiterIndexes =
                        pg_sys::lappend_oid(info.ri_onConflictArbiterIndexes, index);
                }
            }
            work(ResultRelInfo { info: &mut info, node: self });
            pg_sys::relation_close(table, pg_sys::NoLock as LOCKMODE);
        }
    }
}
