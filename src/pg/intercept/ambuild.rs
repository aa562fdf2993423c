//! Standing in for `btbuild`.
//!
//! Each entry of the relation cache has its own copy of an index's routine, which an invalidation leaves
//! alone while the index is open. No hook comes before a build. But the server invalidates the index just
//! before, as it makes the new index or the new file visible, and we then put our function in that copy.
//! It stays there, and passes on every build that is not for us.

use std::cell::Cell;

use pgrx::pg_sys::{self, Oid};

use super::hooks::{Hooks, around_server};
use crate::pg::access::build::{IndexBuild, Scanned};
use crate::pg::open;
use crate::pg::sys::raw::{self, guarded};

thread_local! {
    /// An index that is to be built after its next invalidation, and is not being reindexed.
    static EXPECTED: Cell<Oid> = const { Cell::new(Oid::INVALID) };
}

/// For a relation that has just been created, or an index that is about to be built.
pub(super) fn expect_build<H: Hooks>(relation: Oid) {
    open::if_present(relation, |index| {
        let class = index.class();
        if class.relkind as u8 != pg_sys::RELKIND_INDEX || class.relam != pg_sys::BTREE_AM_OID {
            return;
        }
        let stock: unsafe extern "C-unwind" fn(_, _, _) -> _ = raw::btbuild;
        // SAFETY: the routine is this entry's own. Another extension's function is left in it.
        match unsafe { index.data().rd_indam.as_mut() } {
            None => EXPECTED.set(relation),
            Some(routine) if routine.ambuild.is_some_and(|it| std::ptr::fn_addr_eq(it, stock)) => {
                routine.ambuild = Some(build::<H>)
            }
            Some(_) => {}
        }
    });
}

/// For an open index that is about to get a new file.
pub(in crate::pg) fn expect_new_file(index: Oid) {
    EXPECTED.set(index);
}

/// Call after the invalidation of one relation.
pub(super) fn relation_changed<H: Hooks>(relation: Oid) {
    // SAFETY: both only read variables.
    let is_due = relation.to_u32() >= pg_sys::FirstNormalObjectId
        && unsafe {
            (EXPECTED.get() == relation || raw::ReindexIsProcessingIndex(relation))
                && pg_sys::IsTransactionState()
        };
    if is_due {
        EXPECTED.set(Oid::INVALID);
        expect_build::<H>(relation);
    }
}

unsafe extern "C-unwind" fn build<H: Hooks>(
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    info: *mut pg_sys::IndexInfo,
) -> *mut pg_sys::IndexBuildResult {
    // SAFETY: the server passes the arguments of a B-tree's build, which we pass on.
    unsafe {
        around_server(|| {
            let mut stock = || {
                let result = *guarded(|| raw::btbuild(table, index, info));
                Scanned {
                    live_rows: result.heap_tuples,
                    entries: result.index_tuples as u64,
                    has_broken_chain: false,
                }
            };
            let scanned = H::index_build(&IndexBuild::from_raw(table, index, info), &mut stock);
            (*info).ii_BrokenHotChain |= scanned.has_broken_chain;
            let result = pg_sys::palloc0(size_of::<pg_sys::IndexBuildResult>())
                .cast::<pg_sys::IndexBuildResult>();
            ((*result).heap_tuples, (*result).index_tuples) =
                (scanned.live_rows, scanned.entries as f64);
            result
        })
    }
}
