//! Applying one change to a table or a partition at once, by the functions of `execReplication.c`.

use std::ptr::null_mut;
use std::slice;

use pgrx::pg_sys::{self, LockTupleMode, Oid};

use super::RemoteRows;
use crate::pg::executor::expression;
use crate::pg::sys::raw;
use crate::pg::version::replication::{REPORTS_CONFLICTS, is_of_other_origin};
use crate::pg::{OpenIndex, Operation, ResultRelInfo, Slot, version, xact};
use crate::replication::{Change, Column};

impl<'q> ResultRelInfo<'q> {
    /// Whether the server's checks of the current role would pass, for changes of its node's kind.
    pub fn may_be_applied_to(self) -> bool {
        let (table, is_update) = (self.table().oid(), self.node.operation() == Operation::Update);
        let needed = if is_update {
            &[pg_sys::ACL_SELECT, pg_sys::ACL_UPDATE][..]
        } else {
            &[pg_sys::ACL_INSERT]
        };
        // SAFETY: catalog lookups for an open table.
        unsafe {
            let is_granted = |&mode| {
                pg_sys::pg_class_aclcheck(table, pg_sys::GetUserId(), mode as _)
                    == pg_sys::AclResult::ACLCHECK_OK
            };
            needed.iter().all(is_granted)
                && pg_sys::check_enable_rls(table, Oid::INVALID, true)
                    != pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
        }
    }

    /// Keeps its executor from looking at triggers, of which none would fire.
    pub fn forget_triggers(self) {
        // SAFETY: the description is the executor's own copy.
        unsafe { (*self.info).ri_TrigDesc = null_mut() }
    }

    /// The open index through which an apply worker finds its rows, if that is a replica identity or a primary key.
    pub fn identity_index(self) -> Option<OpenIndex<'q>> {
        // SAFETY: a catalog lookup for an open table.
        let named = unsafe { pg_sys::RelationGetReplicaIndex(self.table().as_ptr()) };
        let is_it = |it: &OpenIndex<'_>| {
            if named == Oid::INVALID { it.definition().indisprimary } else { it.oid() == named }
        };
        self.indexes()
            .find(is_it)
            .filter(|it| it.is_btree() && it.is_valid() && it.is_unique() && !it.is_deferrable())
    }
}

pub struct SimpleTarget<'q> {
    pub result: ResultRelInfo<'q>,
    /// The indexes in which a duplicate is reported as a conflict.
    conflict_indexes: *mut pg_sys::List,
    update: Option<Updating>,
}

struct Updating {
    identity: Oid,
    /// A row, and its next version.
    slots: [*mut pg_sys::TupleTableSlot; 2],
    /// For each of the table's columns, the root's. All count from 0.
    in_root: Vec<Option<usize>>,
    /// A row that keeps these columns can meet no duplicate.
    key_columns: Option<Vec<usize>>,
}

impl<'q> SimpleTarget<'q> {
    /// For a table whose indexes are open, and whose triggers are forgotten. `None` if an UPDATE could not find its
    /// rows through a unique index.
    pub fn new(result: ResultRelInfo<'q>, rows: &RemoteRows<'q>) -> Option<Self> {
        assert!(result.table().is_plain_table() && result.info().ri_TrigDesc.is_null());
        let unique = || {
            result.indexes().filter(|it| it.is_unique() && !it.is_deferrable() && REPORTS_CONFLICTS)
        };
        result.node.enter(|| {
            // SAFETY: it is a list of OIDs.
            let conflict_indexes = unique()
                .fold(null_mut(), |list, it| unsafe { pg_sys::lappend_oid(list, it.oid()) });
            let update = match result.node.operation() {
                Operation::Update => Some(Updating::of(result, rows, unique())?),
                _ => None,
            };
            Some(Self { result, conflict_indexes, update })
        })
    }

    /// Runs `store` as the server would, which looks for conflicts only if the row `may_conflict`.
    #[inline]
    fn with_conflicts(&self, may_conflict: bool, store: impl FnOnce()) {
        let info = self.result.info;
        // SAFETY: the list is of its own indexes. The server describes a conflict's index anew each time.
        unsafe {
            (*info).ri_onConflictArbiterIndexes =
                if may_conflict { self.conflict_indexes } else { null_mut() };
            store();
            self.result.indexes().for_each(|index| (*index.info).ii_UniqueOps = null_mut());
        }
        self.result.node.reset_row_memory();
        // The next change may lock this row, to update it or to report a conflict.
        xact::fresh_command();
    }

    /// For a row of the root's type that belongs here.
    #[inline]
    pub fn insert(&self, row: &mut Slot<'_>) {
        let (result, row) = (self.result, self.result.adapt(row));
        // SAFETY: the row is of this table's type.
        self.with_conflicts(true, || unsafe {
            pg_sys::ExecSimpleRelationInsert(result.info, result.node.estate(), row.as_ptr())
        });
    }

    /// `rows` has the row to look for, which belongs here. Returns false for a change that the server must take, having
    /// at most locked the row as the server will.
    #[inline]
    pub fn update(&self, rows: &mut RemoteRows<'q>, change: &Change<'_>, size: usize) -> bool {
        let Self { result, update: Some(update), .. } = self else {
            panic!("the run is of INSERTs")
        };
        // The server would not compute a column again that depends only on such values.
        if result.has_stored_generated_columns() && change.new.contains(&Column::Unchanged) {
            return false;
        }
        let (table, estate, [old, new]) = (result.table(), result.node.estate(), update.slots);
        // SAFETY: the steps of `apply_handle_update_internal` and `slot_modify_data`, with slots of this table's
        // type. With no trigger, nothing asks for EvalPlanQual.
        unsafe {
            // No partition may keep a page pinned.
            scopeguard::defer_on_success!(
                update.slots.into_iter().for_each(|slot| expression::clear(slot))
            );
            let mut sent = result.adapt(&mut rows.row()).as_ptr();
            let lock = LockTupleMode::LockTupleExclusive;
            if !pg_sys::RelationFindReplTupleByIndex(
                table.as_ptr(),
                update.identity,
                lock,
                sent,
                old,
            ) || is_of_other_origin(old)
            {
                return false;
            }
            if !change.old.is_empty() {
                rows.fill(&change.new, size);
                sent = result.adapt(&mut rows.row()).as_ptr();
            }
            let count = Slot::from_raw(old).deform();
            let values = slice::from_raw_parts_mut((*new).tts_values, count);
            let nulls = slice::from_raw_parts_mut((*new).tts_isnull, count);
            for (n, in_root) in update.in_root.iter().enumerate() {
                let from = if in_root.is_some_and(|it| rows.assigns(&change.new, it)) {
                    &*sent
                } else {
                    &*old
                };
                (values[n], nulls[n]) = (*from.tts_values.add(n), *from.tts_isnull.add(n));
            }
            raw::ExecStoreVirtualTuple(new);
            (*new).tts_tableOid = table.oid();
            if result.is_routed() && !pg_sys::ExecPartitionCheck(result.info, new, estate, false) {
                return false;
            }
            let keeps =
                |keys: &Vec<_>| Slot::from_raw(old).has_bytes_of(&mut Slot::from_raw(new), keys);
            self.with_conflicts(!update.key_columns.as_ref().is_some_and(keeps), || {
                pg_sys::ExecSimpleRelationUpdate(result.info, estate, null_mut(), old, new)
            });
        }
        true
    }
}

impl Updating {
    fn of<'q>(
        result: ResultRelInfo<'q>,
        rows: &RemoteRows<'q>,
        unique: impl Iterator<Item = OpenIndex<'q>>,
    ) -> Option<Self> {
        let (table, estate, identity) =
            (result.table(), result.node.estate(), result.identity_index()?);
        // SAFETY: only a partition of another layout has a map, with an entry for each of its columns.
        let in_root: Vec<_> = unsafe {
            let map = result
                .is_routed()
                .then(|| version::root_to_partition_map(result.info, estate).as_ref())
                .flatten();
            let of = |n| {
                map.map_or(Some(n), |map| usize::try_from(*(*map.attrMap).attnums.add(n) - 1).ok())
            };
            (0..table.columns().len()).map(of).collect()
        };
        identity
            .key_columns()?
            .into_iter()
            .all(|it| in_root[it].is_some_and(|it| rows.sends_as_key(it)))
            .then_some(())?;

        // A generated column is computed only after we have compared.
        let is_given =
            |&column: &usize| table.columns().get(column).is_some_and(|it| it.attgenerated == 0);
        let keys = unique
            .map(|it| it.key_columns().filter(|all| it.is_valid() && all.iter().all(is_given)));
        let mut key_columns = keys.collect::<Option<Vec<_>>>().map(|all| all.concat());
        key_columns.iter_mut().for_each(|all| all.sort_unstable());
        // SAFETY: the executor's state owns the slots. Only a ModifyTable node has an old row of its own.
        let slots = unsafe {
            let slots = [(); 2].map(|()| {
                pg_sys::table_slot_create(table.as_ptr(), &raw mut (*estate).es_tupleTable)
            });
            (*result.info).ri_oldTupleSlot = slots[0];
            slots
        };
        Some(Self { identity: identity.oid(), slots, in_root, key_columns })
    }
}
