//! COPY FROM, and a subscription's initial sync.
//!
//! The command passes through every other extension's hook, and the server checks it and sets it
//! up. Only then does a [`Trap`] hand us its loop, and `rows` parses and stores them. Where the
//! server keeps the loop, `batches` may still hold the rows of a table USING bulkheap.

mod batches;
mod rows;
mod unbatched;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub use batches::{count_single_row, finish_bulk_insert, insert_batch};
use unbatched::Unbatched;
pub use unbatched::around_other_hooks;

use crate::backend::{self, Hold};
use crate::decide::{self, Reason};
use crate::keys::lent;
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::intercept::copy_trap::Trap;
use crate::pg::{CopyFromState, Events, Relation, ServerText, UtilityCall, UtilityStmt};

use crate::stats::{Report, Tracker};

/// The innermost command, as far as it is a COPY.
struct Running {
    /// The table that it names, if the utility hook saw it start and will see it end.
    named: Option<ServerText>,
    call: Option<UtilityCall>,
    is_taken: Cell<bool>,
    /// What we loaded, until the command has fired its triggers.
    loaded: Cell<Option<Box<Report>>>,
    unbatched: Unbatched,
    /// For rows that reach our access method, and are left to heap.
    tracker: RefCell<Option<Box<Tracker>>>,
}

/// A trap, with the command that it is for.
struct Set(Rc<Trap>, Rc<Running>);

pub fn around_utility(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut()) {
    let named = statement.copies_into();
    let call = named.is_some().then_some(call);
    if statement.is_copy() {
        backend::find::<Unbatched>().inspect(|outer| outer.give_way());
    }
    let _running = Hold::new(Running { named, call, ..Running::new(Unbatched::begin(statement)) });
    let Some(copy) = backend::find::<Running>() else { return };
    let take_traps = || backend::take(|set: &Set| Rc::ptr_eq(&set.1, &copy));
    scopeguard::defer_on_unwind!(drop(take_traps()));
    run();
    take_traps().iter().rev().for_each(|set| set.0.end());
    if statement.is_copy() {
        lent::take_back(false);
    }
    copy.finish();
}

#[inline]
pub fn is_running() -> bool {
    backend::has::<Running>()
}

pub fn write_permitted(table: Relation<'_>) {
    let Some(copy) = backend::find::<Running>() else { return };
    let Some(call) = copy.call.filter(|call| call.has_reached_server()) else { return };
    set_trap(table, call, copy);
}

/// Returns whether it has.
fn set_trap(table: Relation<'_>, call: UtilityCall, copy: Rc<Running>) -> bool {
    let allowed = decide::copy::command(table);
    let is_allowed = allowed
        .is_some_and(|it| it.map_err(|reason| copy.unbatched.decline(table, reason)).is_ok());
    if is_allowed {
        // The server copies the table's triggers before we have control.
        if table.may_have_triggers() && decide::keys::can_be_screened(table).is_ok() {
            lent::add(table.oid(), Events::INSERT, false);
        }
        backend::keep(Set(Trap::set(table, call, take), copy));
    }
    is_allowed
}

/// Call when a subscription's worker is about to copy a table, which passes no hook. Returns whether we may take its rows.
pub fn begin_sync(table: Relation<'_>, call: UtilityCall) -> bool {
    set_trap(
        table,
        call,
        backend::keep(Running { call: Some(call), ..Running::new(Unbatched::default()) }),
    )
}

/// Call when it has, if it has. Returns why the server has kept the rows.
pub fn end_sync() -> Option<Reason> {
    let copy = backend::take(|_: &Running| true).pop()?;
    backend::take(|_: &Set| true).iter().for_each(|set| set.0.end());
    lent::take_back(false);
    copy.finish();
    copy.unbatched.reason()
}

pub fn relation_changed() {
    backend::all::<Set>().iter().for_each(|set| set.0.correct_count());
}

fn take<'q>(state: CopyFromState<'q>, open: &dyn Fn() -> &'q InsertTarget) -> Option<u64> {
    let copy = backend::find::<Running>()?;
    let loaded = decide::copy::rows(state)?.and_then(|()| {
        copy.is_taken.set(true);
        rows::load(state, open(), &copy.unbatched)
    });
    copy.is_taken.set(loaded.is_ok());
    let load = loaded.map_err(|reason| copy.unbatched.decline(state.table(), reason)).ok()?;
    let rows = load.stats.totals.rows;
    copy.loaded.set(Some(Box::new(load)));
    Some(rows)
}

impl Running {
    /// For a command that the utility hook has not seen.
    fn new(unbatched: Unbatched) -> Self {
        let (is_taken, loaded, tracker) = Default::default();
        Self { named: None, call: None, is_taken, loaded, unbatched, tracker }
    }

    fn count(
        &self,
        table: Relation<'_>,
        reason: impl FnOnce() -> Reason,
        count: impl FnOnce(&mut Tracker),
    ) {
        count(self.tracker.borrow_mut().get_or_insert_with(|| {
            let name = (self.named.as_ref())
                .map_or_else(|| table.public_oid(), |name| table.ancestor_named(name));
            let reason = self.unbatched.reason().unwrap_or_else(reason);
            let mut tracker = self.unbatched.hand_over(name);
            tracker.note(reason);
            Box::new(tracker)
        }));
    }

    fn finish(&self) {
        match (self.loaded.take(), self.tracker.take()) {
            (Some(load), _) => load.publish(),
            (None, Some(counted)) => counted.into_report().publish(),
            (None, None) => {}
        }
        self.call.inspect(|&call| self.unbatched.finish(call));
    }
}
