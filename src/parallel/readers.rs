//! Code that reads a table while other processes write to it, or compute its rows.
//!
//! No such query has a volatile function, but one that is not may call one. Nobody can say which
//! rows that should see.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_IN_USE;

use crate::exec::pending::{PendingRows, Registered};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::{Error, OpenRelation};

pub struct InWorkers;

impl PendingRows for InWorkers {
    fn is_empty(&self) -> bool {
        false
    }

    fn refuses_readers(&self) -> bool {
        true
    }

    fn store(&mut self) {
        Error::new(
            ERRCODE_OBJECT_IN_USE,
            "cannot read a table here during a parallel INSERT into it",
        )
        .detail("A function that is marked PARALLEL SAFE has called a volatile one.")
        .hint("Mark the function VOLATILE, or set bulkheap.parallel to off.")
        .raise()
    }
}

/// Runs a worker's part of any parallel query.
pub fn around_workers_part(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    let (tables, options) = query.leaders_targets();
    let register = |table| {
        let table = OpenRelation::for_writing(table);
        let readers = Registered::new(table.get(), Some(options), InWorkers);
        table.close();
        readers
    };
    let readers: Vec<_> = tables.into_iter().map(register).collect();
    run();
    // A reader may have caught its error.
    readers.iter().for_each(|readers| _ = readers.was_read());
}
