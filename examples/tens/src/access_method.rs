//! A stand-in for a real access method: heap, counting the batches that it is given.
//! It lacks concurrent index builds.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{Relation, TableAmRoutine};
use pgrx::prelude::*;

static BATCHES: AtomicI64 = AtomicI64::new(0);

fn heap() -> &'static TableAmRoutine {
    // SAFETY: it returns the address of a constant.
    unsafe { &*pg_sys::GetHeapamTableAmRoutine() }
}

#[pg_extern(sql = false)]
fn handler() -> pgrx::Internal {
    static ROUTINE: OnceLock<TableAmRoutine> = OnceLock::new();
    let routine = ROUTINE.get_or_init(|| TableAmRoutine {
        multi_insert: Some(multi_insert),
        relation_toast_am: Some(toast_access_method),
        index_build_range_scan: Some(scan_for_index),
        ..*heap()
    });
    Some(pg_sys::Datum::from(std::ptr::from_ref(routine))).into()
}

#[pg_extern(sql = false)]
fn batches() -> i64 {
    BATCHES.load(Relaxed)
}

#[pg_guard]
unsafe extern "C-unwind" fn multi_insert(
    table: Relation,
    slots: *mut *mut pg_sys::TupleTableSlot,
    count: c_int,
    command: pg_sys::CommandId,
    flags: c_int,
    state: pg_sys::BulkInsertState,
) {
    BATCHES.fetch_add(1, Relaxed);
    // SAFETY: the server's arguments, passed on.
    unsafe { pg_sys::heap_multi_insert(table, slots, count, command, flags, state) }
}

extern "C-unwind" fn toast_access_method(_: Relation) -> pg_sys::Oid {
    pg_sys::HEAP_TABLE_AM_OID
}

/// Heap's scan refuses a table that has another routine, so the table has heap's meanwhile.
#[pg_guard]
#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn scan_for_index(
    table: Relation,
    index: Relation,
    info: *mut pg_sys::IndexInfo,
    sync: bool,
    any_visible: bool,
    progress: bool,
    start: pg_sys::BlockNumber,
    blocks: pg_sys::BlockNumber,
    callback: pg_sys::IndexBuildCallback,
    state: *mut c_void,
    scan: pg_sys::TableScanDesc,
) -> f64 {
    let build = heap().index_build_range_scan.expect("a required callback");
    // SAFETY: the server has the table open, and we pass its arguments on.
    unsafe {
        let ours = (&raw mut (*table).rd_tableam).replace(heap());
        PgTryBuilder::new(|| {
            pg_guard_ffi_boundary(|| {
                build(
                    table,
                    index,
                    info,
                    sync,
                    any_visible,
                    progress,
                    start,
                    blocks,
                    callback,
                    state,
                    scan,
                )
            })
        })
        .finally(|| (*table).rd_tableam = ours)
        .execute()
    }
}
