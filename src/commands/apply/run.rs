//! The load of the run that a worker is in.

use std::cell::RefCell;

use super::report;
use crate::backend;
use crate::decide;
use crate::exec::Applier;
use crate::pg::replication::{self, Mapping};
use crate::pg::sys::invalidations::Watch;
use crate::pg::{Events, Oid, open, xact};
use crate::replication::{Action, Parcel, Run, Transaction};

struct Current {
    run: Run,
    table: Oid,
    subtransaction: u32,
    /// The load goes by what the catalogs said at its start.
    catalogs: Watch,
    applier: RefCell<Option<Applier>>,
}

/// Returns how many of a parcel's changes it has applied. A load is left only if those are all, and more are to come.
pub fn apply(parcel: &Parcel, transaction: Transaction) -> usize {
    // The server has started one for the run's first change, unless it is ignoring them.
    if !xact::in_transaction() {
        return 0;
    }
    replication::accept_invalidations();
    if backend::find::<Current>().is_some_and(|it| !it.catalogs.is_current()) {
        finish();
    }
    let has_changes = parcel.changes().next().is_some();
    let Some(current) =
        backend::find().or_else(|| has_changes.then(|| begin(parcel.run, transaction))?)
    else {
        return 0;
    };
    assert!(current.run == parcel.run && current.subtransaction == xact::subtransaction());
    let ((taken, allowed), has_grown) = {
        let mut applier = current.applier.borrow_mut();
        let applier = applier.as_mut().expect("it is open");
        (applier.apply(parcel), applier.has_grown())
    };
    if allowed.map_err(|reason| report::refuse(current.table, reason)).is_err()
        || parcel.is_last
        || has_grown
    {
        finish();
    }
    taken
}

fn begin(run: Run, transaction: Transaction) -> Option<std::rc::Rc<Current>> {
    let catalogs = Watch::default();
    catalogs.catch_up();
    let mapping = Mapping::of(run.relation)?;
    let (table, events) =
        (mapping.table, if run.action == Action::Insert { Events::INSERT } else { Events::UPDATE });
    let applier = open::locked(table, |it| decide::apply::table(it, events))
        .and_then(|()| Applier::open(mapping, run.action, transaction))
        .map_err(|reason| report::refuse(table, reason));
    let (subtransaction, applier) = (xact::subtransaction(), RefCell::new(Some(applier.ok()?)));
    Some(backend::keep(Current { run, table, subtransaction, catalogs, applier }))
}

/// Ends the load, if there is one.
#[inline]
pub fn finish() {
    for current in backend::take(|_: &Current| true) {
        if let Some(load) = current.applier.take().and_then(Applier::finish) {
            report::add_load(current.table, load);
        }
    }
}
