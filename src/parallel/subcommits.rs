//! Subtransactions that fail to commit while a load is in parallel mode.
//!
//! A commit starts a command if the leader has written, and parallel mode forbids that. The function's
//! own handler may catch the error, and go on with a wrong value. `fallback` plans no workers for the
//! functions that it can find, and this fails the load for any other.

use std::cell::Cell;

use pgrx::PgSqlErrorCode::ERRCODE_INVALID_TRANSACTION_STATE;

use crate::backend::{self, Hold};
use crate::pg::Error;
use crate::pg::access::xact;

#[derive(Default)]
struct Seen {
    committing: Cell<Option<u32>>,
    has_failed: Cell<bool>,
}

#[must_use]
pub struct Watch(Hold);

impl Watch {
    pub fn begin() -> Self {
        Self(Hold::new(Seen::default()))
    }

    pub fn end(self) {
        if backend::find::<Seen>().is_some_and(|seen| seen.has_failed.get()) {
            let message = "a function could not commit its subtransaction during a parallel load";
            Error::new(ERRCODE_INVALID_TRANSACTION_STATE, message)
                .detail("Its own handler has caught that error, so its results may be wrong.")
                .hint("Mark the function that the statement calls PARALLEL UNSAFE.")
                .raise();
        }
        drop(self.0);
    }
}

#[inline]
pub fn pre_commit(subtransaction: u32) {
    if let Some(seen) = backend::find::<Seen>().filter(|_| xact::is_in_parallel_mode()) {
        seen.committing.set(Some(subtransaction));
    }
}

#[inline]
pub fn aborted(subtransaction: u32) {
    if let Some(seen) =
        backend::find::<Seen>().filter(|it| it.committing.get() == Some(subtransaction))
    {
        seen.has_failed.set(true);
    }
}
