//! Finding and locking the parent row of a foreign key, in place of its trigger's query.
//!
//! | What `RI_FKey_check` and its query do | Here |
//! |---|---|
//! | Skip a child row that is no longer live, or whose key has a null | The caller does |
//! | Lock the parent table, and check its owner's privileges | The caller has had the trigger do both |
//! | Run as that owner, with no row security | Needless, as only compiled comparisons run |
//! | Start a command, and take a snapshot | The caller does the first. The second is kept |
//! | Lock the index, and the partitions that could have the key | Kept, but with no wait |
//! | Use only an index that is valid for the snapshot | Kept |
//! | Take predicate locks | Kept for the row. The leaf needs none, since our lock keeps its key taken |
//! | Lock the row `FOR KEY SHARE`, and the versions that follow it | Kept, but with no wait |
//! | Wait, look again at a changed row, or report a violation | Left to the trigger |
//!
//! Nothing stays open or pinned between two lookups, since another trigger may alter the parent.

use std::collections::HashMap;
use std::rc::Rc;

use crate::pg::access::key_search::{Found, KeySearch};
use crate::pg::access::nbtree;
use crate::pg::catalog::foreign_key::ForeignKey;
use crate::pg::storage::buffer;
use crate::pg::storage::lmgr::{LockMode, try_lock};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Format, Relation, Slot, Tid, open, version};
use pgrx::pg_sys::{self, Datum, Oid};

/// The parent of one foreign key. Drop it once any relation's catalog entry has changed.
pub struct Referenced {
    key: Rc<ForeignKey>,
    /// The parent, and those of its partitions that keys have led to. `None` for one that only the
    /// trigger can search.
    tables: HashMap<Oid, Option<ParentTable>>,
    /// Holds the searches' keys.
    memory: OwnedContext,
}

struct ParentTable {
    index: Oid,
    /// `None` for a partitioned table.
    search: Option<KeySearch>,
}

/// Opens two relations that are locked, for no longer than `work` takes.
#[inline]
pub(super) fn with_both<T>(
    table: Oid,
    index: Oid,
    work: impl FnOnce(Relation<'_>, Relation<'_>) -> T,
) -> Option<T> {
    // SAFETY: it accepts any OIDs, and each stays open until `work` has returned. Closing one keeps its lock.
    unsafe {
        let both = guarded(|| [table, index].map(|it| raw::RelationIdGetRelation(it)));
        let value = (!both.contains(&std::ptr::null_mut()))
            .then(|| work(Relation::from_raw(both[0]), Relation::from_raw(both[1])));
        guarded(|| {
            both.into_iter().filter(|it| !it.is_null()).for_each(|it| raw::RelationClose(it))
        });
        value
    }
}

/// The planner's rule. An index that was built over broken HOT chains misleads an old snapshot.
pub(super) fn is_usable(index: Relation<'_>) -> bool {
    // SAFETY: an open index has its catalog row.
    unsafe {
        let (row, definition) = (&*index.data().rd_indextuple, &*index.data().rd_index);
        let built_by = (*row.t_data).t_choice.t_heap.t_xmin;
        definition.indisvalid
            && (!definition.indcheckxmin
                || pg_sys::TransactionIdPrecedes(built_by, pg_sys::TransactionXmin))
    }
}

impl Referenced {
    pub fn new(key: Rc<ForeignKey>) -> Self {
        assert!(key.columns.iter().all(|column| column.comparison.is_some()));
        Self { key, tables: HashMap::new(), memory: OwnedContext::new(c"bulkheap foreign key") }
    }

    /// Whether it has locked the parent of a child row whose key has no null. What
    /// those leak is left in the current memory. The table, the index and
    /// the partitions that it searches keep a RowShareLock, whatever the answer.
    #[inline]
    pub fn lock_parent_of(&mut self, row: &mut Slot<'_>) -> bool {
        let (key, mut values) =
            (self.key.clone(), [Datum::null(); pg_sys::INDEX_MAX_KEYS as usize]);
        let key = &*key;
        assert!(key.is_of(row));
        for (value, column) in values.iter_mut().zip(&key.columns) {
            let Some(datum) = row.first_columns(column.child + 1).datum(column.child) else {
                return false;
            };
            *value = datum.into();
        }
        self.lock_in(key, key.parent, None, &values[..key.columns.len()]) == Some(true)
    }

    /// For a partition, `above` is the index of the table that it is a partition of.
    fn lock_in(
        &mut self,
        key: &ForeignKey,
        oid: Oid,
        above: Option<Oid>,
        values: &[Datum],
    ) -> Option<bool> {
        let open = || self.memory.enter(|| ParentTable::open(key, oid, above));
        let &mut ParentTable { index, ref mut search } =
            self.tables.entry(oid).or_insert_with(open).as_mut()?;
        if let Some(search) = search {
            // SAFETY: the search is of this index, and has a comparison for each of the values.
            return with_both(oid, index, |table, index| unsafe {
                lock_row(table, index, search, values)
            });
        }
        // SAFETY: a unique index has every column of its table's partition key. The caller has made
        // sure that the child's values are of those columns' types.
        let partition = with_both(oid, index, |table, index| unsafe {
            let columns = (*index.data().rd_index).indkey.values.as_slice(values.len());
            table.partition_for(|number| Some(values[columns.iter().position(|&it| it == number)?]))
        })??;
        self.lock_in(key, partition, Some(index), values)
    }
}

impl ParentTable {
    #[cold]
    fn open(key: &ForeignKey, oid: Oid, above: Option<Oid>) -> Option<Self> {
        try_lock(oid, LockMode::RowShare).then_some(())?;
        let index = open::if_present(oid, |table| {
            // SAFETY: the table is open.
            above.map_or(key.index, |above| unsafe {
                guarded(|| raw::index_get_partition(table.as_ptr(), above))
            })
        })?;
        (index != Oid::INVALID && try_lock(index, LockMode::RowShare)).then_some(())?;
        with_both(oid, index, |table, open| {
            if !is_usable(open) {
                None
            } else if table.is_partitioned() {
                Some(Self { index, search: None })
            } else {
                // SAFETY: the key's index is a B-tree, and so is each of its partitions.
                (table.format() != Format::Other && unsafe { nbtree::version_of(open.as_ptr()) }.0)
                    .then(|| {
                        let comparisons = key.columns.iter().map(|column| column.comparison);
                        // SAFETY: the memory is the search's owner's, and the functions the index's.
                        let search = unsafe { KeySearch::new(open.as_ptr(), comparisons) };
                        Self { index, search: Some(search) }
                    })
            }
        })?
    }
}

/// # Safety
/// `table` is stored as heap, `search` is of its `index`, and the values suit its comparisons.
#[inline]
unsafe fn lock_row(
    table: Relation<'_>,
    index: Relation<'_>,
    search: &mut KeySearch,
    values: &[Datum],
) -> bool {
    let (table, index) = (table.as_ptr(), index.as_ptr());
    let (mut tuple, mut page) = (pg_sys::HeapTupleData::default(), 0);
    // SAFETY: the steps of `heapam_index_fetch_tuple` and `heapam_tuple_lock`. The snapshot keeps
    // a row that it sees in its place once the leaf is released.
    unsafe {
        let snapshot = guarded(|| {
            raw::PushActiveSnapshot(raw::GetTransactionSnapshot());
            raw::GetActiveSnapshot()
        });
        let is_visible = |tid: Tid| {
            let tid = &mut tid.to_raw();
            guarded(|| {
                if page != 0 {
                    raw::ReleaseBuffer(page);
                }
                page = buffer::read_again(table, Tid::from_raw(*tid).block);
                raw::LockBuffer(page, pg_sys::BUFFER_LOCK_SHARE as i32);
                let is_found = raw::heap_hot_search_buffer(
                    tid,
                    table,
                    page,
                    snapshot,
                    &mut tuple,
                    std::ptr::null_mut(),
                    true,
                );
                raw::LockBuffer(page, pg_sys::BUFFER_LOCK_UNLOCK as i32);
                is_found
            })
        };
        let found = search.find(index, table, values, u32::MAX, is_visible);
        version::count_index_scan(index, (found == Found::Accepted).into());
        guarded(|| {
            let is_locked = found == Found::Accepted && {
                let (mut pinned, failure) = (0, &mut pg_sys::TM_FailureData::default());
                let result = raw::heap_lock_tuple(
                    table,
                    &mut tuple,
                    (*snapshot).curcid,
                    pg_sys::LockTupleMode::LockTupleKeyShare,
                    pg_sys::LockWaitPolicy::LockWaitSkip,
                    true,
                    &mut pinned,
                    failure,
                );
                raw::ReleaseBuffer(pinned);
                result == pg_sys::TM_Result::TM_Ok
            };
            if page != 0 {
                raw::ReleaseBuffer(page);
            }
            raw::PopActiveSnapshot();
            is_locked
        })
    }
}
