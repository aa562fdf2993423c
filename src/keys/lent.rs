//! The tables whose key checks have the [stand-in](key_triggers), and when.
//!
//! A trigger for UPDATE or DELETE has it only between such statements. While the server queues triggers, it goes by
//! their function to leave out the rows that keep their key, or have a null in it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use crate::backend;
use crate::pg::intercept::key_triggers::{self, lend_stand_in};
use crate::pg::sys::invalidations;
use crate::pg::{Events, Oid, xact};

/// Those of this transaction.
#[derive(Default)]
struct Lent {
    inserts: Tables,
    updates: Tables,
    /// When `inserts` were last lent it.
    inserts_lent: invalidations::Watch,
    /// It has seen nothing while `updates` do not have it.
    updates_lent: invalidations::Watch,
}

/// Lending it to more tables again after each UPDATE would slow the small ones down.
const MOST_LENT_AGAIN: usize = 8;

const CHANGES: Events = Events::UPDATE.and(Events::DELETE);

type Tables = RefCell<BTreeMap<u32, Loan>>;

#[derive(Clone, Copy)]
struct Loan {
    /// Its abort releases the table's lock.
    subtransaction: u32,
    is_until_commit: bool,
}

thread_local! {
    /// How many queries further up the stack may still queue triggers.
    static UPDATERS: Cell<u32> = const { Cell::new(0) };
}

/// Unless `is_until_commit`, it is for the COPY that is running.
pub fn add(table: Oid, event: Events, is_until_commit: bool) {
    let lent = backend::of_transaction::<Lent>();
    let tables = if event == Events::INSERT { &lent.inserts } else { &lent.updates };
    let loan = Loan { subtransaction: xact::subtransaction(), is_until_commit };
    tables.borrow_mut().entry(table.to_u32()).or_insert(loan).is_until_commit |= is_until_commit;
    if event == Events::INSERT {
        lend_stand_in(table, event, true);
    }
}

#[inline]
pub fn exists() -> bool {
    backend::has::<Lent>()
}

fn lend_all(tables: &Tables, event: Events, is_lent: bool) {
    let tables: Vec<_> = tables.borrow().keys().copied().collect();
    tables.into_iter().for_each(|table| lend_stand_in(table.into(), event, is_lent));
}

#[inline]
fn before_updater() {
    if let Some(lent) = backend::find::<Lent>()
        && lent.updates_lent.forget()
    {
        lend_all(&lent.updates, CHANGES, false);
        if lent.updates.borrow().len() > MOST_LENT_AGAIN {
            lent.updates.take();
        }
    }
}

/// Starts, runs or finishes a query that may update. Each of those can copy a table's triggers, also
/// after it has run another query.
#[inline]
pub fn around_updater(run: &mut dyn FnMut()) {
    before_updater();
    UPDATERS.set(UPDATERS.get() + 1);
    scopeguard::defer!(UPDATERS.set(UPDATERS.get() - 1));
    run();
}

/// Call wherever deferred triggers could fire next: after each query, and before each command.
pub fn renew() {
    let Some(lent) = backend::find::<Lent>().filter(|_| xact::in_transaction()) else { return };
    if lent.inserts_lent.catch_up() {
        lend_all(&lent.inserts, Events::INSERT, true);
    }
    if UPDATERS.get() == 0 && lent.updates_lent.catch_up() {
        lend_all(&lent.updates, CHANGES, true);
    }
}

fn end_where(is_ended: impl Fn(Loan) -> bool, end: impl Fn(Oid, Events)) {
    let Some(lent) = backend::find::<Lent>() else { return };
    for (tables, event) in [(&lent.inserts, Events::INSERT), (&lent.updates, CHANGES)] {
        let (ended, kept) = tables.take().into_iter().partition(|&(_, loan)| is_ended(loan));
        tables.replace(kept);
        BTreeMap::into_keys(ended).for_each(|table| end(table.into(), event));
    }
}

/// Call once a COPY has fired its triggers, or with `is_commit` once the transaction has.
#[inline]
pub fn take_back(is_commit: bool) {
    end_where(
        |loan| is_commit || !loan.is_until_commit,
        |table, event| lend_stand_in(table, event, false),
    );
}

pub fn aborted(subtransaction: u32) {
    end_where(
        |loan| loan.subtransaction >= subtransaction,
        |table, _| key_triggers::forget_stand_in(table),
    );
}
