//! Catching the entries that the server is about to put into an open index.
//!
//! The index gets a copy of its routine with another `aminsert`, which a cache invalidation leaves
//! alone while the index is open. An entry that is not caught goes in as usual.

use std::slice;

use pgrx::pg_sys::{self, Datum, IndexAmRoutine, IndexUniqueCheck};

use crate::pg::sys::raw::called_by_server;
use crate::pg::{IndexValues, OpenIndex, Tid};

pub trait Catcher {
    /// Gets the entries of the query that opened the index. Returns true to insert one itself, and otherwise
    /// has the index ready for its check. With `needs_answer` that also says that its key is unique.
    fn offer(&self, values: IndexValues<'_>, tid: Tid, needs_answer: bool) -> bool;
    /// Before anyone else in this backend looks for a duplicate while inserting.
    fn before_unique_check(&self);
    /// The row at `tid` may have a duplicate. A speculative one will be killed.
    fn conflict_found(&self, tid: Tid);
}

#[repr(C)]
struct Routine<'q> {
    base: IndexAmRoutine,
    previous: *mut IndexAmRoutine,
    index: OpenIndex<'q>,
    catcher: Box<dyn Catcher + 'q>,
}

/// Dropping it gives the index its routine back. An error does that before the index is closed.
pub struct CaughtIndex<'q>(*mut Routine<'q>);

impl<'q> OpenIndex<'q> {
    /// `None` if an outer statement has caught it.
    pub fn catch(self, catcher: impl Catcher + 'q) -> Option<CaughtIndex<'q>> {
        if self.catcher().is_some() {
            return None;
        }
        // SAFETY: an open index has a routine, which the server neither frees nor replaces.
        unsafe {
            let previous = self.data().rd_indam;
            let base = IndexAmRoutine { aminsert: INSERT, ..*previous };
            let catcher = Box::new(catcher);
            let routine = Box::into_raw(Box::new(Routine { base, previous, index: self, catcher }));
            (*self.relation).rd_indam = routine.cast();
            Some(CaughtIndex(routine))
        }
    }

    fn catcher(&self) -> Option<&dyn Catcher> {
        let routine = self.data().rd_indam;
        // SAFETY: only our routines have this function. One outlasts any call that it leads to.
        unsafe {
            let is_ours = (*routine).aminsert.map(|it| it as usize) == INSERT.map(|it| it as usize);
            is_ours.then(|| &*(*routine.cast::<Routine<'_>>()).catcher)
        }
    }

    /// Call before adding keys to a unique index by any other way than its routine.
    pub fn before_unique_check(self) {
        self.catcher().inspect(|catcher| catcher.before_unique_check());
    }
}

impl Drop for CaughtIndex<'_> {
    fn drop(&mut self) {
        // SAFETY: `catch` made the routine, and the index is still open.
        unsafe {
            let routine = Box::from_raw(self.0);
            (*routine.index.relation).rd_indam = routine.previous;
        }
    }
}

/// One address for the function, however often the compiler copies it.
static INSERT: pg_sys::aminsert_function = Some(insert);

#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn insert(
    index: pg_sys::Relation,
    values: *mut Datum,
    nulls: *mut bool,
    raw_tid: pg_sys::ItemPointer,
    table: pg_sys::Relation,
    check: IndexUniqueCheck::Type,
    is_unchanged: bool,
    info: *mut pg_sys::IndexInfo,
) -> bool {
    // SAFETY: the server reached this through our routine, and passes a value for each column. This
    // frame holds nothing to drop.
    unsafe {
        let routine = &*(*index).rd_indam.cast::<Routine<'_>>();
        let (count, tid) = (routine.index.definition().indnatts as usize, Tid::from_raw(*raw_tid));
        let (is_own, needs_answer) =
            (info == routine.index.info, check == IndexUniqueCheck::UNIQUE_CHECK_PARTIAL);
        let is_taken = called_by_server(|| {
            let (values, nulls) =
                (slice::from_raw_parts(values, count), slice::from_raw_parts(nulls, count));
            let mut entry = IndexValues::new(routine.index, values, nulls);
            entry.is_unchanged = is_unchanged;
            if !is_own && check != IndexUniqueCheck::UNIQUE_CHECK_NO {
                routine.catcher.before_unique_check();
            }
            is_own && routine.catcher.offer(entry, tid, needs_answer)
        });
        if is_taken {
            return true;
        }
        let insert = (*routine.previous).aminsert.unwrap_unchecked();
        let is_unique = insert(index, values, nulls, raw_tid, table, check, is_unchanged, info);
        if is_own && needs_answer && !is_unique && !routine.index.is_deferrable() {
            called_by_server(|| routine.catcher.conflict_found(tid));
        }
        is_unique
    }
}
