//! Writing to a table as machine code may, past the executor and every hook.

use std::cell::Cell;
use std::ffi::CString;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, *};

/// Inserts a row of nulls.
#[pgrx::pg_extern(sql = false)]
fn insert_into_heap(table: Oid) {
    // SAFETY: the row has a flag for each column.
    unsafe {
        let table = table_open(table, RowExclusiveLock as LOCKMODE);
        let mut nulls = vec![true; (*(*table).rd_att).natts as usize];
        let mut values = vec![Datum::null(); nulls.len()];
        simple_heap_insert(
            table,
            heap_form_tuple((*table).rd_att, values.as_mut_ptr(), nulls.as_mut_ptr()),
        );
        pg_sys::table_close(table, NoLock as LOCKMODE);
    }
}

thread_local! {
    static WRITTEN_AT_COMMIT: Cell<Option<Oid>> = const { Cell::new(None) };
}

/// Has [`insert_into_heap`] run in the next pre-commit callback.
#[pgrx::pg_extern(sql = false)]
fn insert_at_commit(table: Oid) {
    WRITTEN_AT_COMMIT.set(Some(table));
}

/// The callback runs after those of any library that is loaded later.
pub fn install() {
    #[pgrx::pg_guard]
    extern "C-unwind" fn transaction(event: XactEvent::Type, _data: *mut std::ffi::c_void) {
        if event == XactEvent::XACT_EVENT_PRE_COMMIT
            && let Some(table) = WRITTEN_AT_COMMIT.take()
        {
            // SAFETY: the transaction is still open. From 18, heap asserts that a writer has a snapshot.
            unsafe {
                PushActiveSnapshot(GetTransactionSnapshot());
                insert_into_heap(table);
                PopActiveSnapshot();
            }
        }
    }
    // SAFETY: the library is never unloaded.
    unsafe { RegisterXactCallback(Some(transaction), null_mut()) }
}

/// Calls `CopyFrom` on a program's output, as a utility hook that takes a COPY does.
#[pgrx::pg_extern(sql = false)]
fn copy_from_program(table: Oid, program: &str) {
    let program = CString::new(program).unwrap();
    // SAFETY: the steps of `DoCopy`.
    unsafe {
        let (parser, lock) = (make_parsestate(null_mut()), RowExclusiveLock as LOCKMODE);
        let table = table_open(table, lock);
        addRangeTableEntryForRelation(parser, table, lock, null_mut(), false, false);
        let state = BeginCopyFrom(
            parser,
            table,
            null_mut(),
            program.as_ptr(),
            true,
            None,
            null_mut(),
            null_mut(),
        );
        CopyFrom(state);
        EndCopyFrom(state);
        pg_sys::table_close(table, NoLock as LOCKMODE);
    }
}
