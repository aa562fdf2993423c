//! COPY FROM, and a subscription's initial sync.
//!
//! The command passes through every other extension's hook, and the server checks it and sets it
//! up. Only then does a [`Trap`] hand us its loop, and `rows` parses and stores them. Where the
//! server keeps the loop, `batches` may still hold the rows of a table USING bulkheap.

mod batches;
mod rows;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub use batches::{count_single_row, finish_bulk_insert, insert_batch};

use crate::backend::{self, Hold};
use crate::fallback::{self, Reason};
use crate::modify::Totals;
use crate::pg::commands::copy_state::CopyFromState;
use crate::pg::commands::copy_trap::{Trap, UtilityCall};
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::nodes::utility::UtilityStmt;
use crate::pg::{Format, Oid, Relation, ServerText, TableName};
use crate::settings;
use crate::stats::{Command, LoadStats, Tracker};

/// The innermost command, as far as it is a COPY.
#[derive(Default)]
struct Running {
    /// The table that it names, if the utility hook saw it start and will see it end.
    named: Option<ServerText>,
    call: Option<UtilityCall>,
    is_taken: Cell<bool>,
    /// What we loaded, until the command has fired its triggers.
    loaded: Cell<Option<LoadStats>>,
    /// A table that is ours to report on, and why the server has kept its rows.
    declined: Cell<Option<(Oid, Reason)>>,
    /// For rows that reach our access method, and are left to heap.
    tracker: RefCell<Option<Tracker>>,
}

/// A trap, with the command that it is for.
struct Set(Rc<Trap>, Rc<Running>);

pub fn around_utility(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut()) {
    let named = statement.copies_into();
    let call = named.is_some().then_some(call);
    let _running = Hold::new(Running { named, call, ..Running::default() });
    let Some(copy) = backend::find::<Running>() else { return };
    let take_traps = || backend::take(|set: &Set| Rc::ptr_eq(&set.1, &copy));
    scopeguard::defer_on_unwind!(drop(take_traps()));
    run();
    take_traps().iter().rev().for_each(|set| set.0.end());
    copy.finish();
}

#[inline]
pub fn is_running() -> bool {
    backend::has::<Running>()
}

pub fn write_permitted(table: Relation<'_>) {
    let Some(copy) = backend::find::<Running>() else { return };
    let is_ours =
        table.is_partitioned() || (table.is_plain_table() && settings::covers(table.format()));
    let Some(call) = copy.call.filter(|call| is_ours && call.has_reached_server()) else { return };
    let trigger =
        || table.has_before_statement_insert_trigger().then(fallback::for_statement_trigger);
    match fallback::for_copy_settings().or_else(trigger) {
        Some(reason) => copy.decline(table, reason),
        None => drop(backend::keep(Set(Trap::set(table, call, take), copy))),
    }
}

pub fn relation_changed() {
    backend::all::<Set>().iter().for_each(|set| set.0.relation_changed());
}

fn take<'q>(state: CopyFromState<'q>, open: &dyn Fn() -> &'q InsertTarget) -> Option<u64> {
    let copy = backend::find::<Running>()?;
    let loaded = fallback::for_copy(state)?.and_then(|()| {
        copy.is_taken.set(true);
        rows::load(state, open())
    });
    copy.is_taken.set(loaded.is_ok());
    let stats = loaded.map_err(|reason| copy.decline(state.table(), reason)).ok()?;
    let rows = stats.totals.rows;
    copy.loaded.set(Some(stats));
    Some(rows)
}

impl Running {
    fn decline(&self, table: Relation<'_>, reason: Reason) {
        // Otherwise its rows concern us only if they reach the access method.
        if !table.is_partitioned() || settings::covers(Format::Heap) {
            self.declined.set(Some((table.oid(), reason)));
        }
    }

    fn count(&self, table: Relation<'_>, reason: Reason, count: impl FnOnce(&mut Tracker)) {
        count(self.tracker.borrow_mut().get_or_insert_with(|| {
            let name = (self.named.as_ref())
                .map_or_else(|| table.public_name(), |name| table.ancestor_named(name));
            let mut tracker = Tracker::begin(name, Command::Copy, None);
            tracker.note(reason);
            tracker
        }));
    }

    fn finish(&self) {
        let declined = || {
            let (table, reason) = self.declined.take()?;
            let mut tracker = Tracker::afterwards(TableName::of(table), Command::Copy);
            tracker.note(reason);
            tracker.count_rows(self.call?.counted_rows()?);
            Some(tracker.finish(Totals::default()))
        };
        let counted = || self.tracker.take().map(|tracker| tracker.stats);
        self.loaded
            .take()
            .or_else(counted)
            .or_else(declined)
            .into_iter()
            .for_each(LoadStats::publish);
    }
}
