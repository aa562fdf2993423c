//! One report for each table that a transaction has changed much.
//!
//! The changes that the server has applied by itself are known only from its counts.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use crate::decide::{self, Reason, pace};
use crate::pg::access::pgstat;
use crate::pg::{Format, Oid, Relation, catalog, open};
use crate::stats::{self, Command, Mark, Report, Tracker};
use crate::{backend, settings};

/// By the table that the publisher has named, if we know that, and else by partition.
#[derive(Default)]
struct Tables(RefCell<BTreeMap<u32, Changes>>);

#[derive(Default)]
struct Changes {
    loads: Option<Report>,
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

pub fn add_load(table: Oid, load: Report) {
    change(table, |it| match &mut it.loads {
        Some(earlier) => earlier.add(load),
        none => *none = Some(load),
    });
}

fn is_reported(table: Relation<'_>) -> bool {
    table.is_plain_table() && (table.format() == Format::Bulkheap || settings::covers(Format::Heap))
}

/// Call as a transaction ends. `is_streamed` is `None` if we have not seen it begin.
pub fn publish(is_streamed: Option<bool>) {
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
        let reason = |rest| decide::apply::unbatched(is_streamed, 2 * deleted > rest);
        if let Some(mut loads) = loads {
            let stats = &mut loads.stats;
            let rest = rows.saturating_sub(stats.parsed_rows);
            let is_much = rest > 2 * settings::min_rows() && pace::runs(rest, rows).is_err();
            refusal
                .or_else(|| is_much.then(|| reason(rest)))
                .into_iter()
                .for_each(|it| stats.verdict.add(it.into()));
            stats.totals.rows += rest;
            loads.publish();
        } else if rows >= least {
            let mut tracker = Tracker::unlisted(table.into(), Command::Apply, None)
                .since(previous.at_transaction_start());
            tracker.add(refusal.unwrap_or_else(|| reason(rows)));
            tracker.finish_unbatched(rows).publish();
        }
    }
}
