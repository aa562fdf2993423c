//! Finding and locking the parent row of a foreign key, as its trigger's query would.
//!
//! A lookup never waits for a lock, and reports no violation. Whatever it cannot confirm is left
//! to the trigger.

use std::collections::HashMap;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Oid};

use crate::pg::catalog::foreign_key::ForeignKey;
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::version;
use crate::pg::{Relation, Slot};

const ROW_SHARE: pg_sys::LOCKMODE = pg_sys::RowShareLock as pg_sys::LOCKMODE;
const NO_LOCK: pg_sys::LOCKMODE = pg_sys::NoLock as pg_sys::LOCKMODE;
const MAX_KEYS: usize = pg_sys::INDEX_MAX_KEYS as usize;

/// A column of the parent's index, and the child's column that is looked up in it.
pub struct KeyColumn {
    /// From 0.
    child: usize,
    length: i16,
    is_by_value: bool,
    pub child_type: Oid,
    pub parent_type: Oid,
    /// The equality operator's.
    pub function: Oid,
    /// The operator's right input.
    subtype: Oid,
    collation: Oid,
}

/// How a child's key is looked up.
pub struct KeyLookup {
    parent: Oid,
    index: Oid,
    /// In the index's order.
    pub columns: Vec<KeyColumn>,
    pub is_partitioned: bool,
}

impl KeyLookup {
    /// `None` unless the index alone can answer: it is a B-tree with the column's collation, whose
    /// operator takes the child's value with no cast.
    pub fn of(key: &ForeignKey, child: Relation<'_>) -> Option<Self> {
        // SAFETY: catalog lookups. `indkey`, and the index's arrays, have an entry for each key.
        unsafe {
            let index = Referenced::open_index(key.index);
            let describe = |number: usize| {
                let indexed = *(*(*index).rd_index).indkey.values.as_ptr().add(number);
                let pair = key.columns.iter().find(|pair| pair.parent == indexed)?;
                let column = *child.columns().get(pair.child as usize - 1)?;
                let (mut parent_type, mut collation) = (Oid::INVALID, Oid::INVALID);
                pg_sys::get_atttypetypmodcoll(
                    key.parent,
                    indexed,
                    &mut parent_type,
                    &mut 0,
                    &mut collation,
                );
                let (mut left, mut subtype) = (Oid::INVALID, Oid::INVALID);
                pg_sys::op_input_types(pair.operator, &mut left, &mut subtype);
                let strategy = pg_sys::get_op_opfamily_strategy(
                    pair.operator,
                    *(*index).rd_opfamily.add(number),
                );
                let is_fit = strategy == pg_sys::BTEqualStrategyNumber as i32
                    && left == *(*index).rd_opcintype.add(number)
                    && collation == *(*index).rd_indcollation.add(number)
                    && pg_sys::IsBinaryCoercible(column.atttypid, subtype);
                is_fit.then(|| KeyColumn {
                    child: pair.child as usize - 1,
                    length: column.attlen,
                    is_by_value: column.attbyval,
                    child_type: pg_sys::getBaseType(column.atttypid),
                    parent_type: pg_sys::getBaseType(parent_type),
                    function: pg_sys::get_opcode(pair.operator),
                    subtype,
                    collation,
                })
            };
            let pg_sys::FormData_pg_class { relam, relkind, .. } = *(*index).rd_rel;
            let columns = (relam == pg_sys::BTREE_AM_OID)
                .then(|| (0..key.columns.len()).map(describe).collect());
            pg_sys::index_close(index, NO_LOCK);
            let is_partitioned = relkind as u8 == pg_sys::RELKIND_PARTITIONED_INDEX;
            Some(Self {
                parent: key.parent,
                index: key.index,
                columns: columns.flatten()?,
                is_partitioned,
            })
        }
    }

    /// Puts a row's key into `bytes`, which are the same only for equal keys. Returns how many of
    /// its columns are null.
    #[inline]
    pub fn key_of(&self, row: &mut Slot<'_>, bytes: &mut Vec<u8>) -> usize {
        let mut nulls = 0;
        bytes.clear();
        for column in &self.columns {
            match row.first_columns(column.child + 1).datum(column.child) {
                None => nulls += 1,
                Some(datum) if column.is_by_value => bytes.extend_from_slice(&datum.to_le_bytes()),
                // SAFETY: the row is of the child's type, so the datum points at so many bytes.
                Some(datum) => bytes.extend_from_slice(unsafe {
                    let size = usize::try_from(column.length)
                        .unwrap_or_else(|_| pgrx::varsize_any(datum as _));
                    std::slice::from_raw_parts(datum as *const u8, size)
                }),
            }
        }
        nulls
    }
}

/// A table that can hold parents, or a partitioned one above some.
struct Table {
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    /// Both null for a partitioned table.
    scan: pg_sys::IndexScanDesc,
    slot: *mut pg_sys::TupleTableSlot,
}

/// The planner's rule. An index that was built over broken HOT chains misleads an old snapshot.
///
/// # Safety
/// The index is open.
unsafe fn is_usable(index: pg_sys::Relation) -> bool {
    // SAFETY: an open index has its catalog row.
    unsafe {
        let built_by = (*(*(*index).rd_indextuple).t_data).t_choice.t_heap.t_xmin;
        let is_old =
            built_by.into_inner().wrapping_sub(pg_sys::TransactionXmin.into_inner()).cast_signed()
                < 0;
        (*(*index).rd_index).indisvalid && (is_old || !(*(*index).rd_index).indcheckxmin)
    }
}

/// The parent, open for the lookups of one batch.
#[must_use]
pub struct Referenced<'a> {
    lookup: &'a KeyLookup,
    keys: Vec<pg_sys::ScanKeyData>,
    snapshot: pg_sys::Snapshot,
    /// The parent first.
    tables: Vec<Table>,
    partitions: HashMap<Oid, Option<usize>>,
    memory: OwnedContext,
    /// For what a partition key's functions leak.
    scratch: OwnedContext,
}

impl<'a> Referenced<'a> {
    /// # Safety
    /// It is closed again.
    unsafe fn open_index(index: Oid) -> pg_sys::Relation {
        // SAFETY: the table's lock comes first, as in any query. Both last like the query's.
        unsafe {
            pg_sys::LockRelationOid(pg_sys::IndexGetRelation(index, false), ROW_SHARE);
            pg_sys::index_open(index, ROW_SHARE)
        }
    }

    pub fn open(lookup: &'a KeyLookup) -> Self {
        let memory = OwnedContext::new(c"bulkheap foreign key");
        // SAFETY: registering copies the snapshot, so the change is to ours alone.
        let (keys, snapshot) = memory.enter(|| unsafe {
            let key = |(column, number): (&KeyColumn, i16)| {
                let (mut key, equal) =
                    (pg_sys::ScanKeyData::default(), pg_sys::BTEqualStrategyNumber as u16);
                let KeyColumn { subtype, collation, function, .. } = *column;
                pg_sys::ScanKeyEntryInitialize(
                    &mut key,
                    0,
                    number,
                    equal,
                    subtype,
                    collation,
                    function,
                    Datum::null(),
                );
                key
            };
            pg_sys::PushCopiedSnapshot(pg_sys::GetTransactionSnapshot());
            let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetActiveSnapshot());
            pg_sys::PopActiveSnapshot();
            // The trigger's query is a later command, and sees what this one has stored.
            (*snapshot).curcid = pg_sys::GetCurrentCommandId(false) + 1;
            (lookup.columns.iter().zip(1..).map(key).collect(), snapshot)
        });
        let mut parent = Self {
            lookup,
            keys,
            snapshot,
            tables: Vec::new(),
            partitions: HashMap::new(),
            memory,
            scratch: OwnedContext::new(c"bulkheap routing"),
        };
        parent.add_table(lookup.parent, |_| lookup.index);
        parent
    }

    fn add_table(
        &mut self,
        table: Oid,
        index_of: impl FnOnce(pg_sys::Relation) -> Oid,
    ) -> Option<usize> {
        // SAFETY: `close` ends all that this begins.
        let table = self.memory.enter(|| unsafe {
            let table = pg_sys::try_table_open(table, ROW_SHARE);
            let index = (!table.is_null()).then(|| index_of(table))?;
            if index == Oid::INVALID {
                pg_sys::table_close(table, NO_LOCK);
                return None;
            }
            let mut opened =
                Table { table, index: Self::open_index(index), scan: null_mut(), slot: null_mut() };
            if !is_usable(opened.index) {
                pg_sys::index_close(opened.index, NO_LOCK);
                pg_sys::table_close(table, NO_LOCK);
                return None;
            }
            if !(*table).rd_tableam.is_null() {
                opened.scan = version::begin_index_scan(
                    table,
                    opened.index,
                    self.snapshot,
                    self.keys.len() as i32,
                );
                opened.slot = pg_sys::table_slot_create(table, null_mut());
            }
            Some(opened)
        })?;
        self.tables.push(table);
        Some(self.tables.len() - 1)
    }

    /// The partition that the key in `keys` belongs in, by the steps of `get_partition_for_tuple`.
    fn partition_of(&mut self, partitioned: usize) -> Option<usize> {
        let Table { table, index, .. } = self.tables[partitioned];
        // SAFETY: a unique index has every column of its table's partition key, with none null.
        // The descriptions are used before any invalidation can be read.
        let find = || unsafe {
            let key = &*guarded(|| raw::RelationGetPartitionKey(table));
            let indexed = (*(*index).rd_index).indkey.values.as_slice(self.keys.len());
            let mut values = [Datum::null(); MAX_KEYS];
            for (n, value) in values[..key.partnatts as usize].iter_mut().enumerate() {
                *value = self.keys
                    [indexed.iter().position(|&column| column == *key.partattrs.add(n))?]
                .sk_argument;
            }
            let description = &*pg_sys::RelationGetPartitionDesc(table, false);
            // Only the trigger has the snapshot that says whether such a partition counts.
            if description.detached_exist {
                return None;
            }
            let bounds = description.boundinfo.as_ref()?;
            let (count, functions, collations) =
                (key.partnatts.into(), key.partsupfunc, key.partcollation);
            let (values, mut is_equal) = (values.as_mut_ptr(), false);
            let bound = match key.strategy as u8 {
                b'h' => {
                    let nulls = &mut [false; MAX_KEYS];
                    let hash = pg_sys::compute_partition_hash_value(
                        count,
                        functions,
                        collations,
                        values,
                        nulls.as_mut_ptr(),
                    );
                    Some((hash % bounds.nindexes as u64) as i32)
                }
                b'l' => Some(pg_sys::partition_list_bsearch(
                    functions,
                    collations,
                    description.boundinfo,
                    *values,
                    &mut is_equal,
                ))
                .filter(|_| is_equal),
                _ => Some(
                    1 + pg_sys::partition_range_datum_bsearch(
                        functions,
                        collations,
                        description.boundinfo,
                        count,
                        values,
                        &mut is_equal,
                    ),
                ),
            };
            let number = bound
                .map(|bound| *bounds.indexes.offset(bound as isize))
                .filter(|&number| number >= 0);
            Some(
                *description
                    .oids
                    .add(usize::try_from(number.unwrap_or(bounds.default_index)).ok()?),
            )
        };
        self.scratch.reset();
        let partition = self.scratch.enter(find)?;
        if let Some(&known) = self.partitions.get(&partition) {
            return known;
        }
        // SAFETY: both are open.
        let opened = self.add_table(partition, |table| unsafe {
            guarded(|| raw::index_get_partition(table, (*index).rd_id))
        });
        self.partitions.insert(partition, opened);
        opened
    }

    /// Whether it has locked `FOR KEY SHARE` the parent of a row whose key has no null.
    pub fn lock_parent_of(&mut self, row: &mut Slot<'_>) -> bool {
        for (key, column) in self.keys.iter_mut().zip(&self.lookup.columns) {
            let Some(datum) = row.first_columns(column.child + 1).datum(column.child) else {
                return false;
            };
            key.sk_argument = datum.into();
        }
        let mut number = (!self.tables.is_empty()).then_some(0);
        while let Some(partitioned) = number.filter(|&number| self.tables[number].scan.is_null()) {
            number = self.partition_of(partitioned);
        }
        let Some(&Table { table, scan, slot, .. }) = number.map(|number| &self.tables[number])
        else {
            return false;
        };
        let (snapshot, keys) = (self.snapshot, &mut self.keys);
        // SAFETY: the scan has so many keys, and the slot is its table's kind.
        self.memory.enter(|| unsafe {
            pg_sys::index_rescan(scan, keys.as_mut_ptr(), keys.len() as i32, null_mut(), 0);
            pg_sys::index_getnext_slot(scan, pg_sys::ScanDirection::ForwardScanDirection, slot) && {
                let (mut tid, mut failure) = ((*slot).tts_tid, pg_sys::TM_FailureData::default());
                let (mode, wait) = (
                    pg_sys::LockTupleMode::LockTupleKeyShare,
                    pg_sys::LockWaitPolicy::LockWaitSkip,
                );
                let flags = pg_sys::TUPLE_LOCK_FLAG_LOCK_UPDATE_IN_PROGRESS as u8;
                let (lock, command) =
                    ((*(*table).rd_tableam).tuple_lock.unwrap_unchecked(), (*snapshot).curcid);
                guarded(|| {
                    lock(table, &mut tid, snapshot, slot, command, mode, wait, flags, &mut failure)
                }) == pg_sys::TM_Result::TM_Ok
            }
        })
    }

    /// The locks last until the transaction ends.
    pub fn close(self) {
        // SAFETY: we began each of these.
        unsafe {
            for &Table { table, index, scan, slot } in &self.tables {
                if !scan.is_null() {
                    pg_sys::index_endscan(scan);
                    pg_sys::ExecDropSingleTupleTableSlot(slot);
                }
                pg_sys::index_close(index, NO_LOCK);
                pg_sys::table_close(table, NO_LOCK);
            }
            pg_sys::UnregisterSnapshot(self.snapshot);
        }
    }
}
