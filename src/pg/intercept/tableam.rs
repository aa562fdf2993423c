//! The access method's routine: heap's, with a few callbacks that pass through us first.

use std::ffi::{c_char, c_int, c_void};

use std::sync::OnceLock;

use pgrx::pg_sys::{self, Oid, TableAmRoutine, TupleTableSlot};

use super::relcache::{Field, Loan};
use crate::pg::sys::raw::{self, called_by_server, guarded};
use crate::pg::sys::rendezvous::SharedList;
use crate::pg::{InsertOptions, Relation, Slot, version};

/// What the extension does when the server calls the access method.
pub trait AccessMethod {
    /// Returns false to leave the row to heap. `is_bulk`: the caller has a bulk-insert state.
    fn insert(
        table: Relation<'_>,
        row: &mut Slot<'_>,
        options: InsertOptions,
        is_bulk: bool,
    ) -> bool;
    /// Returns false to leave a batch to heap.
    fn insert_many(table: Relation<'_>, rows: &mut [Slot<'_>], options: InsertOptions) -> bool;
    fn finish_bulk_insert(table: Relation<'_>);
    /// Before anything else that starts to read the table's storage, or changes it.
    fn before_access(table: Relation<'_>);
}

static ROUTINE: OnceLock<TableAmRoutine> = OnceLock::new();

/// Where another library's copy of this crate finds it.
fn published() -> &'static SharedList<*const TableAmRoutine> {
    // SAFETY: the name is used for no other list.
    unsafe { SharedList::named(c"bulkheap access method") }
}

#[inline]
pub(in crate::pg) fn is_ours(routine: *const TableAmRoutine) -> bool {
    match ROUTINE.get() {
        Some(ours) => std::ptr::eq(routine, ours),
        None => published().iter().any(|&ours| routine == ours),
    }
}

#[inline]
pub(in crate::pg) fn heap() -> &'static TableAmRoutine {
    // SAFETY: it returns the address of a constant, and cannot fail.
    unsafe { &*raw::GetHeapamTableAmRoutine() }
}

/// Defines a callback that calls [`AccessMethod::before_access`], and then heap's.
macro_rules! forward_to_heap {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn $name<A: AccessMethod>(
            table: pg_sys::Relation, $($argument: $type),*
        ) $(-> $result)? {
            // SAFETY: the server has the table open. This frame holds nothing to drop.
            unsafe {
                called_by_server(|| A::before_access(Relation::from_raw(table)));
                heap().$name.unwrap_unchecked()(table, $($argument),*)
            }
        }
    )*};
}

// The other callbacks continue a scan, or take the TID of a row that one of these found.
forward_to_heap! {
    scan_begin(
        snapshot: pg_sys::Snapshot, key_count: c_int, keys: *mut pg_sys::ScanKeyData,
        parallel: pg_sys::ParallelTableScanDesc, flags: u32
    ) -> pg_sys::TableScanDesc;
    parallelscan_initialize(scan: pg_sys::ParallelTableScanDesc) -> usize;
    tuple_fetch_row_version(
        tid: pg_sys::ItemPointer, snapshot: pg_sys::Snapshot, slot: *mut TupleTableSlot
    ) -> bool;
    tuple_insert_speculative(
        slot: *mut TupleTableSlot, command: pg_sys::CommandId, flags: c_int,
        state: pg_sys::BulkInsertState, token: u32
    );
    relation_nontransactional_truncate();
    relation_copy_data(file: *const version::FileLocator);
    relation_size(fork: pg_sys::ForkNumber::Type) -> u64;
}

/// What the handler function returns.
pub fn routine<A: AccessMethod>() -> pg_sys::Datum {
    let routine = ROUTINE.get_or_init(|| {
        let mut routine = TableAmRoutine {
            tuple_insert: Some(tuple_insert::<A>),
            multi_insert: Some(multi_insert::<A>),
            finish_bulk_insert: Some(finish_bulk_insert::<A>),
            scan_begin: Some(scan_begin::<A>),
            parallelscan_initialize: Some(parallelscan_initialize::<A>),
            tuple_fetch_row_version: Some(tuple_fetch_row_version::<A>),
            tuple_insert_speculative: Some(tuple_insert_speculative::<A>),
            relation_nontransactional_truncate: Some(relation_nontransactional_truncate::<A>),
            relation_copy_data: Some(relation_copy_data::<A>),
            relation_size: Some(relation_size::<A>),
            relation_toast_am: Some(toast_access_method),
            index_build_range_scan: Some(index_build_range_scan::<A>),
            index_validate_scan: Some(index_validate_scan::<A>),
            ..*heap()
        };
        *version::new_file_callback(&mut routine) = Some(set_new_file::<A>);
        routine
    });
    if published().iter().len() == 0 {
        published().push(routine);
    }
    std::ptr::from_ref(routine).into()
}

unsafe extern "C-unwind" fn tuple_insert<A: AccessMethod>(
    table: pg_sys::Relation,
    slot: *mut TupleTableSlot,
    command: pg_sys::CommandId,
    flags: c_int,
    state: pg_sys::BulkInsertState,
) {
    let options = InsertOptions::new(command, flags);
    // SAFETY: the server has the table open. The slot holds a row.
    unsafe {
        let insert = || {
            A::insert(
                Relation::from_raw(table),
                &mut Slot::from_raw(slot),
                options,
                !state.is_null(),
            )
        };
        if !called_by_server(insert) {
            heap().tuple_insert.unwrap_unchecked()(table, slot, command, flags, state);
        }
    }
}

unsafe extern "C-unwind" fn multi_insert<A: AccessMethod>(
    table: pg_sys::Relation,
    slots: *mut *mut TupleTableSlot,
    count: c_int,
    command: pg_sys::CommandId,
    flags: c_int,
    state: pg_sys::BulkInsertState,
) {
    // SAFETY: the server has the table open. Each slot holds a row.
    unsafe {
        let is_taken = called_by_server(|| {
            let mut rows: Vec<_> =
                (0..count as usize).map(|n| Slot::from_raw(*slots.add(n))).collect();
            A::insert_many(Relation::from_raw(table), &mut rows, InsertOptions::new(command, flags))
        });
        if !is_taken {
            heap().multi_insert.unwrap_unchecked()(table, slots, count, command, flags, state);
        }
    }
}

/// Heap has nothing to do here.
unsafe extern "C-unwind" fn finish_bulk_insert<A: AccessMethod>(table: pg_sys::Relation, _: c_int) {
    // SAFETY: the server has the table open.
    unsafe { called_by_server(|| A::finish_bulk_insert(Relation::from_raw(table))) }
}

unsafe extern "C-unwind" fn set_new_file<A: AccessMethod>(
    table: pg_sys::Relation,
    file: *const version::FileLocator,
    persistence: c_char,
    frozen: *mut pg_sys::TransactionId,
    oldest_multi: *mut pg_sys::MultiXactId,
) {
    // SAFETY: the server has the table open. The table still points at its old file.
    unsafe {
        called_by_server(|| A::before_access(Relation::from_raw(table)));
        version::new_file_callback(&mut { *heap() }).unwrap_unchecked()(
            table,
            file,
            persistence,
            frozen,
            oldest_multi,
        );
    }
}

/// TOAST tables stay plain heap, since the toaster writes to them directly.
extern "C-unwind" fn toast_access_method(_: pg_sys::Relation) -> Oid {
    pg_sys::HEAP_TABLE_AM_OID
}

/// Defines a callback that runs one of heap's index scans. Those call `heap_getnext`, which rejects
/// any routine but heap's own, so the table is lent that.
macro_rules! scan_as_heap {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn $name<A: AccessMethod>(
            table: pg_sys::Relation, $($argument: $type),*
        ) $(-> $result)? {
            // SAFETY: the table stays open until after an error has unwound this frame.
            unsafe {
                called_by_server(|| {
                    A::before_access(Relation::from_raw(table));
                    let _loan = Loan::new(Relation::from_raw(table), Field::Routine(heap()));
                    guarded(|| heap().$name.unwrap_unchecked()(table, $($argument),*))
                })
            }
        }
    )*};
}

scan_as_heap! {
    index_build_range_scan(
        index: pg_sys::Relation, info: *mut pg_sys::IndexInfo, allow_sync: bool, any_visible: bool,
        progress: bool, start: pg_sys::BlockNumber, blocks: pg_sys::BlockNumber,
        callback: pg_sys::IndexBuildCallback, state: *mut c_void, scan: pg_sys::TableScanDesc
    ) -> f64;
    index_validate_scan(
        index: pg_sys::Relation, info: *mut pg_sys::IndexInfo, snapshot: pg_sys::Snapshot,
        state: *mut pg_sys::ValidateIndexState
    );
}
