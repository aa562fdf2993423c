//! What deferred triggers cost, which belongs to the loads that have queued them.
//!
//! The server fires them in SET CONSTRAINTS or just before the commit, and calls no hook as it starts
//! to. So they are taken to have started when the last statement outside any trigger ended.

use std::cell::{Cell, RefCell};

use super::{Mark, history};
use crate::backend;
use crate::pg::nodes::utility::Firing;
use crate::pg::{session, xact};

#[derive(Default)]
struct Deferring {
    /// The loads of this transaction that may have queued some.
    loads: RefCell<Vec<Load>>,
    since: Cell<Mark>,
    /// What ends from now on is a cursor that the commit closes.
    is_committing: Cell<bool>,
}

struct Load {
    /// In the history.
    id: u64,
    rows: u64,
    subtransaction: u32,
}

pub(super) fn expect(id: u64, rows: u64) {
    let deferring = backend::of_transaction::<Deferring>();
    let loads = &mut deferring.loads.borrow_mut();
    if loads.len() == 2 * history::LENGTH {
        loads.drain(..history::LENGTH);
    }
    loads.push(Load { id, rows: rows.max(1), subtransaction: xact::subtransaction() });
    deferring.since.set(Mark::now());
}

#[inline]
pub fn are_expected() -> bool {
    backend::has::<Deferring>()
}

/// Call after each statement, and when a commit has fired them. The loads share their cost by rows.
#[inline]
pub fn statement_ended(firing: Firing) {
    if let Some(deferring) = backend::find::<Deferring>().filter(|_| !xact::is_in_trigger()) {
        deferring.statement_ended(firing);
    }
}

impl Deferring {
    fn statement_ended(&self, firing: Firing) {
        if matches!(firing, Firing::None) && self.is_committing.get() {
            return;
        }
        let since = self.since.replace(Mark::now()).not_before(session::statement_start());
        let (cost, loads) = (since.cost_until(self.since.get()), &mut self.loads.borrow_mut());
        if matches!(firing, Firing::Some | Firing::All) {
            let all: u64 = loads.iter().map(|it| it.rows).sum();
            loads.iter().for_each(|it| history::add_cost(it.id, cost, it.rows as f64 / all as f64));
        }
        match firing {
            Firing::All => loads.clear(),
            Firing::Next => self.is_committing.set(true),
            Firing::None | Firing::Some => {}
        }
    }
}

pub fn aborted(subtransaction: u32) {
    backend::find::<Deferring>()
        .inspect(|it| it.loads.borrow_mut().retain(|load| load.subtransaction < subtransaction));
}
