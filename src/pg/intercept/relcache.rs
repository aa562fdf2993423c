//! Lending a table another routine or access method, in its entry of the relation cache.
//!
//! An invalidation rebuilds the entry in place, and so takes the loan back. Each loan is therefore
//! listed here, and renewed after every invalidation. An abort ends it before it closes the table.

use std::cell::{Cell, RefCell};
use std::mem::{ManuallyDrop, replace};

use pgrx::pg_sys::{self, Oid, TableAmRoutine};

use super::tableam::{self, AccessMethod};
use crate::pg::{Format, Relation, xact};

/// A value for one field of a cache entry.
#[derive(Clone, Copy)]
pub(in crate::pg) enum Field {
    Routine(*const TableAmRoutine),
    AccessMethod(Oid),
}

struct Entry {
    /// `None` for a rewrite's new heap, whose loan has no owner.
    serial: Option<u64>,
    subtransaction: u32,
    oid: Oid,
    table: pg_sys::Relation,
    lent: Field,
    own: Field,
}

thread_local! {
    /// Oldest first, so that the innermost loan of a field is the one in force.
    static LOANS: ManuallyDrop<RefCell<Vec<Entry>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    static SERIALS: Cell<u64> = const { Cell::new(0) };
}

impl Field {
    /// Returns the value that it has replaced.
    ///
    /// # Safety
    /// The entry is still in the cache.
    unsafe fn put_in(self, table: pg_sys::Relation) -> Self {
        // SAFETY: the entry is this backend's own, and has its `pg_class` row.
        unsafe {
            match self {
                Self::Routine(new) => Self::Routine(replace(&mut (*table).rd_tableam, new)),
                Self::AccessMethod(new) => {
                    Self::AccessMethod(replace(&mut (*(*table).rd_rel).relam, new))
                }
            }
        }
    }
}

/// # Safety
/// The entry stays in the cache until the loan ends, and a routine lasts as long.
unsafe fn lend(table: Relation<'_>, lent: Field, serial: Option<u64>) {
    let (subtransaction, oid, table) = (xact::subtransaction(), table.oid(), table.as_ptr());
    // SAFETY: the table is open.
    let own = unsafe { lent.put_in(table) };
    LOANS
        .with(|all| all.borrow_mut().push(Entry { serial, subtransaction, oid, table, lent, own }));
}

/// Returns whether it has ended any.
#[inline]
fn end_where(is_ended: impl Fn(&Entry) -> bool) -> bool {
    let ended: Vec<_> =
        LOANS.with(|all| all.borrow_mut().extract_if(.., |it| is_ended(it)).collect());
    // SAFETY: a listed entry is still in the cache.
    ended.iter().rev().for_each(|it| _ = unsafe { it.own.put_in(it.table) });
    !ended.is_empty()
}

/// Call after each invalidation of the relation cache.
pub(super) fn renew() {
    // SAFETY: a listed entry is still in the cache.
    LOANS.with(|all| all.borrow().iter().for_each(|it| _ = unsafe { it.lent.put_in(it.table) }));
}

/// Call when a subtransaction has failed, or the transaction has ended.
#[inline]
pub(super) fn end_since(subtransaction: u32) {
    end_where(|loan| loan.subtransaction >= subtransaction);
}

/// A loan that ends when this is dropped.
pub(in crate::pg) struct Loan(u64);

impl Loan {
    /// # Safety
    /// The table stays open until this is dropped or its subtransaction fails. A routine lasts as
    /// long, and what is lent can read and write the table's files.
    pub unsafe fn new(table: Relation<'_>, lent: Field) -> Self {
        let serial = SERIALS.replace(SERIALS.get() + 1);
        // SAFETY: an open table stays in the cache.
        unsafe { lend(table, lent, Some(serial)) };
        Self(serial)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        end_where(|loan| loan.serial == Some(self.0));
    }
}

/// Runs `work` while a table `USING bulkheap` names heap as its access method.
pub fn listed_as_heap<T>(table: Relation<'_>, work: impl FnOnce() -> T) -> T {
    let heap = Field::AccessMethod(pg_sys::HEAP_TABLE_AM_OID);
    // SAFETY: the table is open for this call, and its files are heap's.
    let _loan = (table.format() == Format::Bulkheap).then(|| unsafe { Loan::new(table, heap) });
    work()
}

/// Lends our routine to a rewrite's new heap that has just been created, if it is plain heap.
pub fn lend_to_new_heap<A: AccessMethod>(table: Relation<'_>) {
    assert!(table.was_created_in_this_transaction() && table.replaces().is_some());
    if table.class().relam == pg_sys::HEAP_TABLE_AM_OID {
        // SAFETY: the server keeps a new table's entry until it is dropped or its transaction ends.
        // Our hooks end the loan before either.
        unsafe { lend(table, Field::Routine(tableam::routine::<A>().cast_mut_ptr()), None) }
    }
}

/// Gives a new heap its own routine back. Returns whether it had ours.
pub fn end_for_new_heap(table: Oid) -> bool {
    end_where(|loan| loan.serial.is_none() && loan.oid == table)
}
