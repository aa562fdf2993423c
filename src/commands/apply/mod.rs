//! A subscription's workers.
//!
//! A worker's connection passes through a [`Gatherer`], which takes runs of changes out of its messages. Their parcels
//! go to `run`: at once, or for a streamed transaction when the server has carried them to its turn. The initial
//! sync is a COPY. `report` sums each transaction up.

mod report;
mod run;

use std::cell::{Cell, RefCell};

pub use report::aborted;

use crate::backend;
use crate::commands::copy;
use crate::pg::intercept::mailbox;
use crate::pg::intercept::walreceiver::{self, Connection, Receiver};
use crate::pg::{UtilityCall, open, replication, session, xact};
use crate::replication::{
    Gatherer, Parcel, Publisher, Received, Run, Transaction, Worker, join_copy_data,
};
use crate::{decide, stats};

#[derive(Default)]
struct Stream {
    gatherer: RefCell<Gatherer>,
    /// While a table is being copied: its latest rows, and whether the publisher's last finding is left over.
    is_copying: Cell<bool>,
    rows: RefCell<Vec<u8>>,
    is_ahead: Cell<bool>,
}

struct Subscription;

impl Receiver for Subscription {
    #[inline]
    fn receive(publisher: &mut Connection, give: impl FnOnce(Option<&[u8]>)) {
        let stream = backend::of_session::<Stream>();
        if !stream.is_copying.get() {
            mailbox::discard();
            return give(stream.gatherer.borrow_mut().next(publisher, &mut Self));
        }
        if !stream.is_ahead.take() {
            publisher.advance();
        }
        let rows = &mut stream.rows.borrow_mut();
        let is_left = join_copy_data(publisher, rows) && !rows.is_empty();
        // The server's loop looks for the end once more after ours, when the connection would fail.
        stream.is_ahead.set(is_left || publisher.current() == Received::End);
        give((!rows.is_empty()).then_some(rows));
    }

    fn copy_started(call: UtilityCall) {
        if let Some(table) = replication::synchronized_table() {
            let is_wanted = open::locked(table, |table| copy::begin_sync(table, call));
            backend::of_session::<Stream>().is_copying.set(is_wanted);
        }
    }

    fn before_command() {
        backend::of_session::<Stream>().is_copying.set(false);
        if let Some((table, reason)) = replication::synchronized_table().zip(copy::end_sync()) {
            report::refuse(table, reason);
        }
    }
}

impl Worker for Subscription {
    #[inline]
    fn rows_before_batching(&self, transaction: Transaction) -> Option<u64> {
        decide::apply::rows_before_batching(transaction)
            .filter(|_| replication::synchronized_table().is_none())
    }

    fn is_spooling(&self) -> bool {
        // A leader has no transaction open while it passes messages to a parallel worker.
        xact::in_transaction()
    }

    fn apply(&mut self, parcel: &Parcel, transaction: Transaction) -> usize {
        run::apply(parcel, transaction)
    }
}

/// The one that this worker is applying, if we have seen it begin. A parallel worker knows only that it is streamed.
fn transaction(id_in_parallel: u32) -> Option<Transaction> {
    match replication::is_parallel_apply_worker() {
        true => {
            Some(Transaction { id: id_in_parallel, is_streamed: true, ..Transaction::default() })
        }
        // A worker that is told to exit may commit once more, with no frame unwound.
        false => backend::find::<Stream>()?.gatherer.try_borrow().ok()?.transaction(),
    }
}

/// Applies a parcel of a streamed transaction.
pub fn parcel_arrived(parcel: Parcel) {
    let taken = run::apply(&parcel, transaction(parcel.transaction).expect("it has begun"));
    // The server's file of a transaction has no subtransactions.
    let subtransaction =
        parcel.run.subtransaction.filter(|_| replication::is_parallel_apply_worker());
    let mut message = Vec::new();
    for change in parcel.changes().skip(taken) {
        pgrx::check_for_interrupts!();
        message.clear();
        Run { subtransaction, ..parcel.run }.write_message(change, &mut message);
        replication::dispatch(&mut message);
    }
}

pub fn library_loaded() {
    if session::is_apply_worker() {
        walreceiver::install::<Subscription>();
    }
}

/// Call before each commit, and before a transaction is prepared. A worker's first comes before it connects.
#[inline]
pub fn transaction_ends() {
    if session::is_apply_worker() {
        walreceiver::install::<Subscription>();
        if stats::status::loading() == stats::status::Loading::Shared {
            mailbox::open();
        }
        run::finish();
        report::publish(transaction(0));
    }
}
