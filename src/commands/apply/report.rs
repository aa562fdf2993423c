//! One report for each table that a transaction has changed much.
//!
//! The changes that the server has applied by itself are known only from its counts.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use crate::decide::{self, Reason, pace};
use crate::pg::access::pgstat;
use crate::pg::{Format, Oid, Relation, catalog, open, xact};
use crate::replication::Transaction;
use crate::stats::{self, Command, LoadStats, Mark, Tracker};
use crate::{backend, memory, settings};

/// By the table that the publisher has named, if we know that, and else by partition.
#[derive(Default)]
struct Tables(RefCell<BTreeMap<u32, Changes>>);

#[derive(Default)]
struct Changes {
    /// The sum for each subtransaction that had any, oldest first.
    loads: Vec<(u32, LoadStats)>,
    /// The first reason for which a load has left any to the server.
    refusal: Option<Reason>,
    counted: u64,
    deleted: u64,
}

/// Where the worker's previous transaction ended.
#[derive(Default)]
struct Previous(Cell<Mark>);

fn change(table: Oid, work: impl FnOnce(&mut Changes)) {
    work(backend::of_transaction::<Tables>().0.borrow_mut().entry(table.to_u32()).or_default());
}

pub fn refuse(table: Oid, reason: Reason) {
    change(table, |it| _ = it.refusal.get_or_insert(reason));
}

pub fn add_load(table: Oid, load: LoadStats) {
    change(table, |it| match it.loads.last_mut() {
        Some((subtransaction, sum)) if *subtransaction == xact::subtransaction() => sum.add(load),
        _ => memory::push(&mut it.loads, (xact::subtransaction(), load)),
    });
}

/// Forgets the loads of a subtransaction that has been rolled back, and of those within it.
#[inline]
pub fn aborted(subtransaction: u32) {
    if let Some(tables) = backend::find::<Tables>() {
        for Changes { loads, .. } in tables.0.borrow_mut().values_mut() {
            while loads.pop_if(|load| load.0 >= subtransaction).is_some() {}
        }
    }
}

fn is_reported(table: Relation<'_>) -> bool {
    table.is_plain_table() && (table.format() == Format::Bulkheap || settings::covers(Format::Heap))
}

/// Call as a transaction ends. It is `None` if we have not seen it begin.
pub fn publish(transaction: Option<Transaction>) {
    let previous = backend::of_session::<Previous>().0.replace(Mark::now());
    let (written, least) = (pgstat::written_tables(), settings::least_reported().max(1));
    if !backend::has::<Tables>() && written.iter().all(|it| it.rows < least) {
        return;
    }
    let mut tables = backend::of_transaction::<Tables>().0.take();
    for it in written {
        if !catalog::is_built_in(it.table) && open::if_present(it.table, is_reported) == Some(true)
        {
            let mut own_first = std::iter::once(it.table).chain(catalog::ancestors_of(it.table));
            let named = own_first
                .find(|&it| tables.contains_key(&it.to_u32()) || stats::published_rows(it) > 0);
            let changes = tables.entry(named.unwrap_or(it.table).to_u32()).or_default();
            (changes.counted, changes.deleted) =
                (changes.counted + it.rows, changes.deleted + it.deleted);
        }
    }
    for (table, Changes { loads, refusal, counted, deleted }) in tables {
        // An initial sync, and a trigger's statement, have reports of their own.
        let rows = counted.saturating_sub(stats::published_rows(table.into()));
        let sum = loads.into_iter().map(|it| it.1).reduce(|mut sum, later| (sum.add(later), sum).1);
        if sum.is_none() && rows < least {
            continue;
        }
        let mut tracker = Tracker::unlisted(table.into(), Command::Apply, None)
            .since(previous.at_transaction_start());
        sum.into_iter().for_each(|sum| tracker.stats = sum);
        let rest = rows.saturating_sub(tracker.stats.parsed_rows);
        tracker.count_rows(rest);
        // The first changes of any run are the server's.
        let is_much =
            rest == rows || (rest > 2 * settings::min_rows() && pace::runs(rest, rows).is_err());
        tracker.note(refusal.or_else(|| {
            (is_much && rest > 0).then(|| decide::apply::unbatched(transaction, 2 * deleted > rest))
        }));
        tracker.into_report().publish();
    }
}
