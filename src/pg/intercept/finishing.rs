//! The innermost query that is firing its AFTER triggers, which nothing tells a trigger.

use std::cell::Cell;

use crate::pg::QueryDesc;

pub struct Finishing<'q> {
    pub query: QueryDesc<'q>,
    /// How many rows its foreign keys' actions have changed so far.
    pub cascaded_rows: Cell<u64>,
}

thread_local! {
    static CURRENT: Cell<*const Finishing<'static>> = const { Cell::new(std::ptr::null()) };
}

/// Returns its cascaded rows.
#[inline]
pub fn around(query: QueryDesc<'_>, run: &mut dyn FnMut()) -> u64 {
    let finishing = Finishing { query, cascaded_rows: Cell::new(0) };
    let outer = CURRENT.replace((&raw const finishing).cast());
    scopeguard::defer!(CURRENT.set(outer));
    run();
    finishing.cascaded_rows.get()
}

/// `None` if there is none, as in an apply worker or a commit.
#[inline]
pub fn current<T>(work: impl FnOnce(&Finishing<'_>) -> T) -> Option<T> {
    // SAFETY: it is further up the stack, and so is its query.
    unsafe { CURRENT.get().as_ref() }.map(work)
}
