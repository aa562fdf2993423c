//! The steps of a load as SQL functions, so that a test can take them in any order.

use std::cell::RefCell;

use bulkheap::modify::{Batch, Load, Multi, Pages, Single, Target, Writer};
use bulkheap::pg::{InsertOptions, Oid, Relation, Slot};
use pgrx::prelude::*;

thread_local! {
    static LOAD: RefCell<Option<Load>> = const { RefCell::new(None) };
    static BATCH: RefCell<Option<Batch>> = const { RefCell::new(None) };
    static PAGES: RefCell<Option<Pages>> = const { RefCell::new(None) };
}

/// Goes on using the batch of the first load that had this writer.
struct KeptBatch;

impl Writer for KeptBatch {
    fn begin(target: &Target<'_>) -> Self {
        BATCH.with_borrow_mut(|batch| _ = batch.get_or_insert_with(|| Batch::new(target)));
        Self
    }

    fn insert(&mut self, _: &mut Target<'_>, row: &mut Slot<'_>) {
        BATCH.with_borrow_mut(|batch| batch.as_mut().unwrap().push(row));
    }

    fn flush(&mut self, target: &mut Target<'_>) {
        BATCH.with_borrow_mut(|batch| target.write_batch(batch.as_mut().unwrap()));
    }
}

/// The same with a `Pages`.
struct KeptPages;

impl Writer for KeptPages {
    fn begin(target: &Target<'_>) -> Self {
        PAGES.with_borrow_mut(|pages| _ = pages.get_or_insert_with(|| Pages::begin(target)));
        Self
    }

    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        PAGES.with_borrow_mut(|pages| pages.as_mut().unwrap().insert(target, row));
    }

    fn flush(&mut self, target: &mut Target<'_>) {
        PAGES.with_borrow_mut(|pages| pages.as_mut().unwrap().flush(target));
    }
}

fn with_table<T>(table: Oid, work: impl FnOnce(Relation<'_>) -> T) -> T {
    // SAFETY: it is open for the call.
    unsafe {
        let table = pg_sys::relation_open(table, pg_sys::RowExclusiveLock as _);
        let result = work(Relation::from_raw(table));
        pg_sys::relation_close(table, pg_sys::NoLock as _);
        result
    }
}

fn with_rows<T>(query: &str, work: impl FnOnce(&mut [Slot<'_>]) -> T) -> T {
    Spi::connect_mut(|client| {
        let count = client.update(query, None, &[]).unwrap().len();
        // SAFETY: the query has returned so many rows, which last as long as the connection.
        unsafe {
            let result = &*pg_sys::SPI_tuptable;
            let in_slot = |n| {
                let slot = pg_sys::MakeSingleTupleTableSlot(
                    result.tupdesc,
                    &raw const pg_sys::TTSOpsHeapTuple,
                );
                Slot::from_raw(pg_sys::ExecStoreHeapTuple(*result.vals.add(n), slot, false))
            };
            work(&mut (0..count).map(in_slot).collect::<Vec<_>>())
        }
    })
}

#[pg_extern(sql = false)]
fn load_begin(table: Oid, writer: &str) {
    let begin = match writer {
        "pages" => Load::begin::<Pages>,
        "multi" => Load::begin::<Multi>,
        "single" => Load::begin::<Single>,
        "kept batch" => Load::begin::<KeptBatch>,
        _ => Load::begin::<KeptPages>,
    };
    LOAD.set(Some(with_table(table, |table| begin(table, InsertOptions::current_command()))));
}

#[pg_extern(sql = false)]
fn load_insert(table: Oid, query: &str) {
    LOAD.with_borrow_mut(|load| {
        let load = load.as_mut().unwrap();
        with_rows(query, |rows| {
            with_table(table, |table| {
                rows.iter_mut().for_each(|row| load.insert(table, row, None))
            });
        });
    });
}

#[pg_extern(sql = false)]
fn load_end(table: Oid) -> i64 {
    with_table(table, |table| LOAD.take().unwrap().end(table, None).rows as i64)
}

/// Returns how often the writer has flushed.
#[pg_extern(sql = false)]
fn load_all(table: Oid, query: &str) -> i64 {
    with_rows(query, |rows| {
        with_table(table, |table| {
            let mut load = Load::begin::<Multi>(table, InsertOptions::current_command());
            rows.iter_mut().for_each(|row| load.insert(table, row, None));
            load.end(table, None).flushes as i64
        })
    })
}
