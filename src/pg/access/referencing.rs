//! Finding the rows that refer to a parent row, in place of the query of a foreign key's action.
//!
//! | What `ri_PerformCheck` and its query do | Here |
//! |---|---|
//! | Lock the child, and check its owner's privileges | The caller has had the trigger do both |
//! | Start a command, take the latest snapshot, and run as that owner | Kept |
//! | Lock the partitions that could have the key, and their indexes | Kept, but with no wait |
//! | Use an index, or scan the table | An index is searched. A scan is the caller's, who may keep its result |
//! | Take predicate locks | Kept for the rows. A missing row needs none, as none can come while its parent is locked |
//!
//! Nothing stays open or pinned between two searches, since another trigger may alter the child.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, Datum, FmgrInfo, NodeTag, Oid};

use crate::pg::access::key_search::KeySearch;
use crate::pg::access::nbtree;
use crate::pg::access::referenced::{is_usable, with_both};
use crate::pg::catalog::foreign_key::comparison_for;
use crate::pg::catalog::key_action::{Effect, KeyAction, KeyPair, agree};
use crate::pg::catalog::{self, indexes};

use crate::pg::storage::buffer;
use crate::pg::storage::lmgr::{LockMode, try_lock};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Events, Format, OldRow, Relation, Slot, Tid, nodes, open, version, xact};

/// Where a key has any row, one of its first few entries most likely shows that.
const FIRST_LOOK: usize = 4;
const MAX_COLUMNS: usize = pg_sys::INDEX_MAX_KEYS as usize;

/// The key of a parent row, in the order of an action's columns.
pub struct KeyValues<'a> {
    pub(in crate::pg) values: [Option<Datum>; MAX_COLUMNS],
    pub action: &'a KeyAction,
}

impl<'a> KeyValues<'a> {
    /// `None` for a row that is not known to be the parent's.
    #[inline]
    pub fn of(action: &'a KeyAction, row: &'a mut Slot<'_>) -> Option<Self> {
        let mut values = (row.table() == action.parent).then_some([None; MAX_COLUMNS])?;
        for (value, KeyPair { parent, .. }) in values.iter_mut().zip(&action.columns) {
            *value = row.first_columns(parent.number + 1).datum(parent.number).map(Datum::from);
        }
        Some(Self { values, action })
    }

    #[inline]
    pub fn has_null(&self) -> bool {
        self.values[..self.action.columns.len()].contains(&None)
    }

    #[inline]
    fn get(&self, column: usize) -> Datum {
        self.values[column].expect("a key with a null has no child")
    }
}

/// What an action's query would see: its snapshot, and the transaction's if that must see each changed row too.
#[derive(Clone, Copy)]
pub struct Snapshots<'a>(pub(in crate::pg) [pg_sys::Snapshot; 2], PhantomData<&'a ()>);

impl<'a> Snapshots<'a> {
    /// For a row that has been found under them.
    #[inline]
    pub fn old_row(self, table: Relation<'_>, tid: Tid) -> OldRow<'a> {
        // SAFETY: they are active for `'a`.
        unsafe { OldRow::new(table, tid, self.0) }
    }
}

/// Runs `work` as an action's query would run: with a new snapshot, and as `owner`. The caller has started a
/// command. After an error the abort undoes both.
#[inline]
pub fn as_action<T>(owner: Oid, work: impl FnOnce(Snapshots<'_>) -> T) -> T {
    let (mut role, mut flags, is_repeatable) = (Oid::INVALID, 0, xact::uses_transaction_snapshot());
    // SAFETY: the steps of `ri_PerformCheck`. A transaction's snapshot lasts as long as that does.
    unsafe {
        let snapshots = guarded(|| {
            raw::GetUserIdAndSecContext(&mut role, &mut flags);
            let own = (pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_NOFORCE_RLS) as i32;
            raw::SetUserIdAndSecContext(owner, flags | own);
            raw::PushActiveSnapshot(if is_repeatable {
                raw::GetLatestSnapshot()
            } else {
                raw::GetTransactionSnapshot()
            });
            [
                raw::GetActiveSnapshot(),
                if is_repeatable { raw::GetTransactionSnapshot() } else { std::ptr::null_mut() },
            ]
        });
        let result = work(Snapshots(snapshots, PhantomData));
        guarded(|| {
            raw::PopActiveSnapshot();
            raw::SetUserIdAndSecContext(role, flags);
        });
        result
    }
}

/// A foreign key's child, or a partition of it. Drop it once any relation's catalog entry has changed.
pub enum ChildTable {
    Partitioned(Partitioned),
    Indexed(Indexed),
    /// No index has any column of the key.
    Unindexed(Unindexed),
    /// The server would use an index that we cannot, or has no hash function for the key.
    OddlyIndexed,
    /// Only the trigger can read it, for now.
    Closed,
}

pub struct Partitioned {
    table: Oid,
    /// The attribute number of each column of the key, if they say which partition has it.
    routing: Option<Vec<i16>>,
}

pub struct Indexed {
    table: Oid,
    index: Oid,
    /// The key's column for each of the index's first.
    order: Vec<usize>,
    search: KeySearch,
    /// Holds the search's key.
    _memory: OwnedContext,
}

pub struct Unindexed {
    table: Oid,
    columns: Vec<HashedColumn>,
    /// Holds what the functions keep, and what they leak.
    _memory: OwnedContext,
    scratch: OwnedContext,
}

struct HashedColumn {
    /// From 0.
    number: usize,
    collation: Oid,
    equality: FmgrInfo,
    /// Of the parent's value, and of the child's.
    hashes: [FmgrInfo; 2],
}

impl ChildTable {
    /// The table, and an index that it will use, keep the lock that the action's query would take.
    #[cold]
    pub fn open(action: &KeyAction, oid: Oid) -> Self {
        let lock = if action.child_event().is_some() {
            LockMode::RowExclusive
        } else {
            LockMode::RowShare
        };
        let look = |table: Relation<'_>| {
            // SAFETY: a catalog lookup. A partition has every column of its table's.
            let number_of = |it: &KeyPair| unsafe {
                pg_sys::get_attnum(oid, it.child_name.to_c_string().as_ptr())
            };
            let numbers = Vec::from_iter(action.columns.iter().map(number_of));
            match table.format() {
                _ if table.is_partitioned() => {
                    Some(Self::Partitioned(Partitioned::of(action, table, numbers)))
                }
                Format::Other => None,
                _ => {
                    if let Some(event) = action.child_event() {
                        let command = if event == Events::DELETE {
                            pg_sys::CmdType::CMD_DELETE
                        } else {
                            pg_sys::CmdType::CMD_UPDATE
                        };
                        // SAFETY: the table is open. The query would check that too, even with no row.
                        unsafe { pg_sys::CheckCmdReplicaIdentity(table.as_ptr(), command) };
                    }
                    Self::of_heap(action, table, &numbers, lock)
                }
            }
        };
        try_lock(oid, lock).then(|| open::if_present(oid, look)?).flatten().unwrap_or(Self::Closed)
    }

    fn of_heap(
        action: &KeyAction,
        table: Relation<'_>,
        numbers: &[i16],
        lock: LockMode,
    ) -> Option<Self> {
        let mut related = Vec::new();
        for index in table.index_list() {
            let columns = indexes::key_columns(index)?;
            if columns.iter().any(|it| numbers.contains(&it.number)) {
                related.push((index, columns));
            }
        }
        // The planner too takes the smallest.
        related.sort_by_key(|(_, columns)| columns.len());
        for (index, columns) in &related {
            try_lock(*index, lock).then_some(())?;
            if let Some(indexed) = open::if_present(*index, |index| {
                Indexed::of(action, table, numbers, index, columns)
            })? {
                return Some(Self::Indexed(indexed));
            }
        }
        Some(
            related
                .is_empty()
                .then(|| Unindexed::of(action, table, numbers))
                .flatten()
                .map_or(Self::OddlyIndexed, Self::Unindexed),
        )
    }
}

impl Partitioned {
    fn of(action: &KeyAction, table: Relation<'_>, numbers: Vec<i16>) -> Self {
        // The planner's rule for pruning. An integer that is too large for the child just finds no row.
        let is_fit = |number, family, collation| {
            numbers.iter().zip(&action.columns).any(
                |(&own, KeyPair { parent, child, operator, .. })| {
                    let types = [parent.base_type, child.base_type];
                    let are_integers = types
                        .iter()
                        .all(|it| [pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID].contains(it));
                    // SAFETY: a catalog lookup that accepts any OIDs.
                    let is_equality = unsafe { pg_sys::op_in_opfamily(*operator, family) };
                    own == number
                        && is_equality
                        && catalog::is_built_in(family)
                        && (types[0] == types[1] || are_integers)
                        && agree([collation, child.collation])
                },
            )
        };
        Self { table: table.oid(), routing: table.has_partition_key(is_fit).then_some(numbers) }
    }

    /// Adds the partitions that could have a key, in a query's order. `None` if only a query can tell.
    pub fn partitions_for(&self, key: &KeyValues<'_>, found: &mut Vec<Oid>) -> Option<()> {
        open::if_present(self.table, |table| {
            // SAFETY: each part of the partition key is a column whose values the parent's can stand for.
            let only = self.routing.as_ref().and_then(|numbers| unsafe {
                table.partition_for(|number| {
                    Some(key.get(numbers.iter().position(|&it| it == number)?))
                })
            });
            match only {
                Some(_) => found.extend(only),
                None => table.partitions(|partition| found.push(partition))?,
            }
            Some(())
        })?
    }
}

/// Whether an index has every row whose key has no null.
fn has_all_keys(index: Oid, numbers: &[i16]) -> bool {
    // SAFETY: a predicate is a list of expressions, each of which is read as what its tag says.
    unsafe {
        nodes::pointers::<pg_sys::Node>(indexes::expressions(index)[1]).all(|clause| {
            nodes::cast::<_, pg_sys::NullTest>(clause, NodeTag::T_NullTest).is_some_and(|test| {
                let column = nodes::cast::<_, pg_sys::Var>((*test).arg, NodeTag::T_Var);
                (*test).nulltesttype == pg_sys::NullTestType::IS_NOT_NULL
                    && !(*test).argisrow
                    && column.is_some_and(|it| numbers.contains(&(*it).varattno))
            })
        })
    }
}

impl Indexed {
    fn of(
        action: &KeyAction,
        table: Relation<'_>,
        numbers: &[i16],
        index: Relation<'_>,
        columns: &[indexes::KeyColumn],
    ) -> Option<Self> {
        // SAFETY: it is asked only of an open B-tree.
        let is_fit = index.class().relam == pg_sys::BTREE_AM_OID
            && is_usable(index)
            && unsafe { nbtree::version_of(index.as_ptr()) }.0;
        let first = columns
            .get(..numbers.len())
            .filter(|_| is_fit && has_all_keys(index.oid(), numbers))?;
        let order: Vec<_> = first
            .iter()
            .map(|column| numbers.iter().position(|&it| it == column.number))
            .collect::<Option<_>>()?;
        (0..numbers.len()).all(|it| order.contains(&it)).then_some(())?;
        let compare = |(column, &place): (&indexes::KeyColumn, &usize)| {
            let pair = &action.columns[place];
            // SAFETY: a catalog lookup that accepts any OID.
            let operator = Some(unsafe { pg_sys::get_commutator(pair.operator) })
                .filter(|&it| it != Oid::INVALID)?;
            comparison_for(column, operator, pair.parent.kind).filter(|&it| {
                catalog::functions::is_machine_code(it)
                    && agree([column.collation, pair.child.collation])
            })
        };
        let comparisons: Vec<_> = first.iter().zip(&order).map(compare).collect::<Option<_>>()?;
        let memory = OwnedContext::new(c"bulkheap child index");
        // SAFETY: the memory goes with the search, and the functions are of the index's family.
        let search = memory
            .enter(|| unsafe { KeySearch::new(index.as_ptr(), comparisons.into_iter().map(Some)) });
        Some(Self { table: table.oid(), index: index.oid(), order, search, _memory: memory })
    }

    /// Adds the rows that have a key. `None` if the index has more than `most` entries for it, or if a scan of the
    /// index and a bitmap of it would give the rows in different orders. An action that only refuses may get just the first.
    #[inline]
    pub fn find(
        &mut self,
        key: &KeyValues<'_>,
        snapshots: Snapshots<'_>,
        most: usize,
        rows: &mut Vec<Tid>,
    ) -> Option<()> {
        let (mut values, start) = ([Datum::null(); MAX_COLUMNS], rows.len());
        values.iter_mut().zip(&self.order).for_each(|(value, &column)| *value = key.get(column));
        // SAFETY: the search is of this index, and its comparisons take the parent's values. The snapshot was taken
        // first, so it sees no row that comes to a place after its entry was read.
        with_both(self.table, self.index, |table, index| unsafe {
            let values = &values[..self.order.len()];
            let only_refuses = key.action.effect == Effect::Refuse;
            let mut find_up_to = |most: usize, rows: &mut Vec<Tid>| {
                let add = |tid| {
                    let is_in_order = only_refuses || rows[start..].last() < Some(&tid);
                    is_in_order && crate::memory::try_push(rows, tid) && rows.len() - start <= most
                };
                let count = self.search.find_all(index.as_ptr(), table.as_ptr(), values, add);
                version::count_index_scan(index.as_ptr(), count as i64);
                let is_whole = count == rows.len() - start && count <= most;
                if count > 0 && (is_whole || only_refuses) {
                    keep_visible(table, snapshots, rows, start);
                }
                is_whole
            };

            let is_settled = only_refuses && (find_up_to(FIRST_LOOK, rows) || rows.len() > start);
            (is_settled || find_up_to(most, rows)).then_some(())
        })?
    }
}

/// Replaces each TID from `start` on by that of the version which the snapshot sees, or drops it.
///
/// # Safety
/// The table is stored as heap, and its index has had these TIDs since the snapshot was taken.
#[inline]
unsafe fn keep_visible(
    table: Relation<'_>,
    snapshots: Snapshots<'_>,
    rows: &mut Vec<Tid>,
    start: usize,
) {
    let (mut next, mut kept, table) = (start, start, table.as_ptr());
    // SAFETY: the steps of `heapam_index_fetch_tuple`, with one lock for the rows of a page.
    let look_at_all = || unsafe {
        while let Some(&Tid { block, .. }) = rows.get(next) {
            let buffer = buffer::read_again(table, block);
            raw::heap_page_prune_opt(table, buffer);
            raw::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
            while let Some(&root) = rows.get(next).filter(|it| it.block == block) {
                let (tid, tuple) = (&mut root.to_raw(), &mut pg_sys::HeapTupleData::default());
                if raw::heap_hot_search_buffer(
                    tid,
                    table,
                    buffer,
                    snapshots.0[0],
                    tuple,
                    std::ptr::null_mut(),
                    true,
                ) {
                    *rows.get_unchecked_mut(kept) = Tid::from_raw(*tid);
                    kept += 1;
                }
                next += 1;
            }
            raw::UnlockReleaseBuffer(buffer);
        }
    };
    // SAFETY: it holds nothing to drop.
    unsafe { guarded(look_at_all) };
    rows.truncate(kept);
}

impl Unindexed {
    fn of(action: &KeyAction, table: Relation<'_>, numbers: &[i16]) -> Option<Self> {
        let memory = OwnedContext::new(c"bulkheap child scan");
        // SAFETY: catalog lookups. What the functions keep goes to memory that lasts as long.
        let describe = |(pair, &number): (&KeyPair, &i16)| unsafe {
            let look_up = |function| {
                let mut info = FmgrInfo::default();
                catalog::functions::is_machine_code(function)
                    .then(|| memory.enter(|| pg_sys::fmgr_info(function, &mut info)))?;
                Some(info)
            };
            let (mut left, mut right) = (Oid::INVALID, Oid::INVALID);
            (pg_sys::op_hashjoinable(pair.operator, pair.parent.base_type)
                && pg_sys::get_op_hash_functions(pair.operator, &mut left, &mut right))
            .then_some(())?;
            let (equality, hashes) = (look_up(pair.equality?)?, [look_up(left)?, look_up(right)?]);
            Some(HashedColumn {
                number: number as usize - 1,
                collation: pair.child.collation,
                equality,
                hashes,
            })
        };
        let columns = action.columns.iter().zip(numbers).map(describe).collect::<Option<_>>()?;
        Some(Self {
            table: table.oid(),
            columns,
            _memory: memory,
            scratch: OwnedContext::for_scratch(c"bulkheap child keys"),
        })
    }

    pub fn block_count(&self) -> u32 {
        open::locked(self.table, |table| table.block_count())
    }

    /// `None` if a value is null.
    ///
    /// # Safety
    /// The values are the parent's for side 0, and the child's for side 1.
    #[inline]
    unsafe fn hash(
        &mut self,
        side: usize,
        mut value_of: impl FnMut(usize, usize) -> Option<Datum>,
    ) -> Option<u32> {
        let add = |hash: u32, (place, column): (usize, &mut HashedColumn)| {
            let value = value_of(place, column.number)?;
            // SAFETY: the function takes such a value.
            let own = unsafe {
                guarded(|| {
                    raw::FunctionCall1Coll(&mut column.hashes[side], column.collation, value)
                })
            };
            Some(hash.rotate_left(5) ^ own.value() as u32)
        };
        // SAFETY: only a number is kept.
        unsafe {
            self.scratch.enter_briefly(|| self.columns.iter_mut().enumerate().try_fold(0, add))
        }
    }

    pub fn hash_of(&mut self, key: &KeyValues<'_>) -> Option<u32> {
        // SAFETY: they are the parent's.
        unsafe { self.hash(0, |place, _| key.values[place]) }
    }

    /// Visits each row whose key has no null, with that key's hash.
    pub fn scan(&mut self, snapshots: Snapshots<'_>, mut visit: impl FnMut(u32, Tid)) {
        // SAFETY: the snapshot is active, and the values are the child's.
        open::locked(self.table, |table| unsafe {
            table.scan_under(snapshots.0[0], |row| {
                let hash = self.hash(1, |_, number| {
                    row.first_columns(number + 1).datum(number).map(Datum::from)
                });
                hash.inspect(|&hash| visit(hash, row.tid()));
            })
        })
    }

    /// Adds those of the rows that have the key. `None` if one has changed since the scan that found it, or if the action
    /// only refuses and has one.
    pub fn find(
        &mut self,
        key: &KeyValues<'_>,
        snapshots: Snapshots<'_>,
        among: impl Iterator<Item = Tid>,
        rows: &mut Vec<Tid>,
    ) -> Option<()> {
        let mut among = among.peekable();
        if among.peek().is_none() {
            return Some(());
        }
        // SAFETY: the slot is the table's kind. Each function takes the parent's value and then the child's.
        open::locked(self.table, |table| unsafe {
            let slot = pg_sys::table_slot_create(table.as_ptr(), std::ptr::null_mut());
            let found = among.try_for_each(|tid| {
                pgrx::check_for_interrupts!();
                (table.fetch_into(slot, tid) && table.sees(slot, snapshots.0[0])).then_some(())?;
                let row = &mut Slot::from_raw(slot);
                let is_equal = |(place, column): (usize, &mut HashedColumn)| {
                    row.first_columns(column.number + 1).datum(column.number).is_some_and(|value| {
                        let (function, parent) = (&mut column.equality, key.get(place));
                        guarded(|| {
                            raw::FunctionCall2Coll(function, column.collation, parent, value.into())
                        })
                        .value()
                            != 0
                    })
                };
                (!self.columns.iter_mut().enumerate().all(is_equal)
                    || (key.action.effect != Effect::Refuse && crate::memory::try_push(rows, tid)))
                .then_some(())
            });

            pg_sys::ExecDropSingleTupleTableSlot(slot);
            found
        })
    }
}
