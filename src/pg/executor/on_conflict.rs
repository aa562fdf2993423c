//! The steps of ON CONFLICT, for a key that no other transaction is working on.
//!
//! As in `update`, a step that meets anything else leaves the whole row to the server.
//!
//! [`Arbiters::probe`] stands in for `ExecCheckIndexConstraints`. It keeps the order of the arbiters,
//! their predicates, the rule for nulls and the dirty snapshot. It never waits, and answers `Busy`.
//! It needs no recheck of a lossy match and no error for a deferrable arbiter, since it opens only
//! immediate B-trees. A dirty snapshot takes no predicate lock.

use std::ptr::null_mut;
use std::slice;

use pgrx::pg_sys::{self, OnConflictAction};

use crate::pg::access::descent::Path;
use crate::pg::access::key_search::{Found, KeySearch};
use crate::pg::access::nbtree::Btree;
use crate::pg::access::xact::uses_transaction_snapshot;
use crate::pg::executor::expression;
use crate::pg::executor::update::Action;
use crate::pg::sys::raw::guarded;
use crate::pg::{OpenIndex, ResultRelInfo, Slot, Tid, nodes, version};

/// With more before a key's live row, a scan marks their entries, and later searches skip those.
const MOST_DEAD_ROWS: u32 = 3;

/// What the arbiters say of a row's keys.
#[derive(PartialEq, Eq)]
pub enum Probe {
    Free,
    Conflict(Tid),
    /// Stock would wait for another transaction.
    Busy,
}

/// The scans that `ExecCheckIndexConstraints` would begin and end for each row. Between rows they
/// hold no pin. After an error the abort releases them.
#[must_use]
pub struct Arbiters<'q> {
    result: ResultRelInfo<'q>,
    scans: Vec<Scan<'q>>,
    /// A dirty snapshot, in which each scan reports the transaction to wait for.
    snapshot: pg_sys::Snapshot,
    found: *mut pg_sys::TupleTableSlot,
}

struct Scan<'q> {
    index: OpenIndex<'q>,
    scan: pg_sys::IndexScanDesc,
    keys: Vec<pg_sys::ScanKeyData>,
    /// Answers for most keys, so that the scan only fetches their rows.
    search: Option<KeySearch>,
}

impl<'q> ResultRelInfo<'q> {
    /// The indexes in which a conflict is no error. Those must be open.
    pub fn arbiters(self) -> impl Iterator<Item = OpenIndex<'q>> {
        // SAFETY: it is a list of OIDs. An empty one stands for every constraint.
        let named = unsafe { nodes::oids(self.info().ri_onConflictArbiterIndexes) };
        let is_upsert = self.node.has_on_conflict();
        self.indexes().filter(move |index| {
            is_upsert
                && (index.is_unique() || index.is_exclusion())
                && (named.is_empty() || named.contains(&index.oid()))
        })
    }
}

impl<'q> Arbiters<'q> {
    /// `None` unless there are some, and all are immediate, unique B-trees that take entries.
    pub fn open(result: ResultRelInfo<'q>) -> Option<Self> {
        let indexes: Vec<_> = result.arbiters().collect();
        let is_plain = |index: &OpenIndex<'_>| {
            index.is_btree() && index.is_ready() && !index.is_deferrable() && !index.is_exclusion()
        };
        if indexes.is_empty() || !indexes.iter().all(is_plain) {
            return None;
        }
        let (table, snapshot_type) =
            (result.table().as_ptr(), pg_sys::SnapshotType::SNAPSHOT_DIRTY);
        // SAFETY: indexes that were opened for ON CONFLICT have an equality operator for each key.
        result.node.enter(|| unsafe {
            let snapshot =
                nodes::allocate(pg_sys::SnapshotData { snapshot_type, ..Default::default() });
            let begin = |index: OpenIndex<'q>| {
                let info = &*index.info;
                let key = |column: usize| {
                    let mut key = pg_sys::ScanKeyData::default();
                    pg_sys::ScanKeyEntryInitialize(
                        &mut key,
                        0,
                        column as i16 + 1,
                        *info.ii_UniqueStrats.add(column),
                        pg_sys::InvalidOid,
                        *index.data().rd_indcollation.add(column),
                        *info.ii_UniqueProcs.add(column),
                        pg_sys::Datum::null(),
                    );
                    key
                };
                let count = info.ii_NumIndexKeyAttrs;
                let scan = version::begin_index_scan(table, index.relation, snapshot, count);
                let search = Btree::of(index, result.table())
                    .map(|_| KeySearch::new(index.relation, std::iter::repeat(None)));
                Scan { index, scan, keys: (0..count as usize).map(key).collect(), search }
            };
            let scans = indexes.into_iter().map(begin).collect();
            Some(Self {
                result,
                scans,
                snapshot,
                found: pg_sys::table_slot_create(table, null_mut()),
            })
        })
    }

    /// Each index that it searches, and where its latest search has ended.
    pub fn paths(&self) -> impl Iterator<Item = (pg_sys::Oid, &Path)> {
        self.scans.iter().filter_map(|scan| Some((scan.index.oid(), &scan.search.as_ref()?.path)))
    }

    #[inline]
    pub fn probe(&mut self, row: &mut Slot<'_>) -> Probe {
        let mut answer = Probe::Free;
        for scan in &mut self.scans {
            self.result.indexed().with_values(scan.index, row, |entry| {
                let (values, nulls) = entry.as_ptrs();
                // SAFETY: there is a value for each key, and the slot is the table's kind.
                answer = unsafe { scan.probe(values, nulls, self.snapshot, self.found) };
            });
            if answer != Probe::Free {
                break;
            }
        }
        answer
    }

    /// What the statement does for `excluded`, which conflicts with the row at `tid`. Not for a
    /// table with check options. For DO UPDATE it locks that row if it can without a wait, and pins its
    /// page until [`Self::end_conflict`].
    #[inline]
    pub fn action(&mut self, tid: Tid, excluded: &mut Slot<'_>) -> Action<'q> {
        let Self { result, found, .. } = *self;
        if result.node.plan().onConflictAction == OnConflictAction::ONCONFLICT_NOTHING {
            // SAFETY: the slot is the table's kind.
            let is_visible = !uses_transaction_snapshot()
                || unsafe {
                    let is_visible =
                        result.table().fetch_into(found, tid) && self.is_visible(found);
                    expression::clear(found);
                    is_visible
                };
            return if is_visible { Action::Nothing } else { Action::Other };
        }
        // SAFETY: the steps of `ExecOnConflictUpdate`.
        unsafe {
            let upsert = &*result.info().ri_onConflict;
            let (existing, context) = (upsert.oc_Existing, result.node.state().ps.ps_ExprContext);
            if !self.lock(tid, existing)
                || (uses_transaction_snapshot() && !self.is_visible(existing))
            {
                return Action::Other;
            }
            (*context).ecxt_scantuple = existing;
            (*context).ecxt_innertuple = result.table().own_row(excluded);
            (*context).ecxt_outertuple = null_mut();
            if !expression::holds(upsert.oc_WhereClause, context) {
                result.node.instrument(|counts| counts.nfiltered1 += 1.0);
                return Action::Nothing;
            }
            result.replace(tid, expression::project(upsert.oc_ProjInfo))
        }
    }

    /// Call after each [`Self::action`], and whatever that asked for.
    #[inline]
    pub fn end_conflict(&mut self, is_settled: bool) {
        self.result.node.instrument(|counts| counts.ntuples2 += f64::from(is_settled));
        // SAFETY: the old row is no longer in use.
        unsafe {
            if let Some(upsert) = self.result.info().ri_onConflict.as_ref() {
                expression::clear(upsert.oc_Existing);
            }
        }
    }

    /// Never waits: what follows a wait depends on the isolation level, and is the server's.
    ///
    /// # Safety
    /// `slot` is the table's kind, and an arbiter has just found the row.
    unsafe fn lock(&self, tid: Tid, slot: *mut pg_sys::TupleTableSlot) -> bool {
        let (table, estate) = (self.result.table().as_ptr(), self.result.node.estate());
        let (tid, failure) = (&mut tid.to_raw(), &mut pg_sys::TM_FailureData::default());
        // SAFETY: the slot is the table's kind, and the query has its snapshot.
        unsafe {
            let (mode, wait) = (
                pg_sys::ExecUpdateLockMode(estate, self.result.info),
                pg_sys::LockWaitPolicy::LockWaitSkip,
            );
            let (snapshot, command) = ((*estate).es_snapshot, (*estate).es_output_cid);
            let lock = (*(*table).rd_tableam).tuple_lock.unwrap_unchecked();
            guarded(|| lock(table, tid, snapshot, slot, command, mode, wait, 0, failure))
                == pg_sys::TM_Result::TM_Ok
        }
    }

    /// # Safety
    /// `slot` has a row of the table, in its buffer.
    unsafe fn is_visible(&self, slot: *mut pg_sys::TupleTableSlot) -> bool {
        // SAFETY: the row is this table's, and the query has its snapshot.
        unsafe { self.result.table().sees(slot, (*self.result.node.estate()).es_snapshot) }
    }

    pub fn close(self) {
        // SAFETY: we began each of these.
        unsafe {
            self.scans.iter().for_each(|scan| pg_sys::index_endscan(scan.scan));
            pg_sys::ExecDropSingleTupleTableSlot(self.found);
        }
    }
}

impl Scan<'_> {
    /// # Safety
    /// There is a value for each key. The snapshot is the scan's, and `found` its table's kind.
    #[inline]
    unsafe fn probe(
        &mut self,
        values: *mut pg_sys::Datum,
        nulls: *mut bool,
        snapshot: pg_sys::Snapshot,
        found: *mut pg_sys::TupleTableSlot,
    ) -> Probe {
        let (scan, index, count) = (self.scan, self.index, self.keys.len());
        // SAFETY: the caller's. A scan that is not running fetches the row that it is told to.
        unsafe {
            let (values, nulls) =
                (slice::from_raw_parts(values, count), slice::from_raw_parts(nulls, count));
            let has_null = nulls.contains(&true);
            if has_null && version::has_distinct_nulls(index.definition()) {
                return Probe::Free;
            }
            let fetch = |tid: Tid| {
                ((*scan).xs_heaptid, (*scan).xs_heap_continue) = (tid.to_raw(), false);
                pg_sys::index_fetch_heap(scan, found)
            };
            let release_page = || {
                let reset = (*(*(*scan).heapRelation).rd_tableam).index_fetch_reset;
                guarded(|| reset.unwrap_unchecked()((*scan).xs_heapfetch));
            };
            let search = self.search.as_mut().filter(|_| !has_null);
            let (is_found, is_scanned) = match search.map(|it| {
                it.find(index.relation, (*scan).heapRelation, values, MOST_DEAD_ROWS + 1, fetch)
            }) {
                Some(Found::Refused(rows)) => {
                    version::count_index_scan(index.relation, rows.into());
                    if rows > 0 {
                        release_page();
                    }
                    return Probe::Free;
                }
                Some(Found::Accepted) => {
                    version::count_index_scan(index.relation, 1);
                    (true, false)
                }

                _ => (self.scan_for(values, nulls, found), true),
            };
            if !is_found {
                return Probe::Free;
            }
            let tid = Tid::from_raw((*found).tts_tid);
            let is_busy = [(*snapshot).xmin, (*snapshot).xmax] != [pg_sys::InvalidTransactionId; 2];
            // VACUUM would wait for these pins while we wait for a lock.
            expression::clear(found);
            if is_scanned {
                pg_sys::index_rescan(scan, null_mut(), count as i32, null_mut(), 0);
            } else {
                release_page();
            }
            if is_busy { Probe::Busy } else { Probe::Conflict(tid) }
        }
    }

    /// # Safety
    /// Each of its keys has a value, and the slot is the table's kind.
    #[inline(never)]
    unsafe fn scan_for(
        &mut self,
        values: &[pg_sys::Datum],
        nulls: &[bool],
        found: *mut pg_sys::TupleTableSlot,
    ) -> bool {
        for (key, (&value, &is_null)) in self.keys.iter_mut().zip(values.iter().zip(nulls)) {
            key.sk_flags = i32::from(is_null) * (pg_sys::SK_ISNULL | pg_sys::SK_SEARCHNULL) as i32;
            key.sk_argument = value;
        }
        // SAFETY: the scan is open, and each of its keys has a value.
        unsafe {
            pg_sys::index_rescan(
                self.scan,
                self.keys.as_mut_ptr(),
                values.len() as i32,
                null_mut(),
                0,
            );
            pg_sys::index_getnext_slot(
                self.scan,
                pg_sys::ScanDirection::ForwardScanDirection,
                found,
            )
        }
    }
}
