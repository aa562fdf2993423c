//! Changes by a subscription's apply worker.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use pgrx::pg_sys::TRIGGEROID;

use crate::am::held::{self, Held, Holding};

use crate::modify::Resources;
use crate::pg::access::pgstat::{self, Written};
use crate::pg::access::xact::{self, TOP_SUBTRANSACTION};
use crate::pg::sys::invalidations;
use crate::pg::{Format, Function, InsertOptions, Oid, Relation, Slot, catalog, open, session};
use crate::stats::{self, Command, Mark, Tracker};
use crate::{backend, decide, settings};

/// The worker's transaction.
#[derive(Default)]
struct Applying {
    /// How many functions and queries the worker is inside. Their inserts are not the worker's.
    depth: Cell<usize>,
    /// The library was loaded in this transaction, so `depth` may have missed something.
    is_loaded_late: Cell<bool>,
    /// Rows since the transaction began or user code last ran, over all tables.
    run_length: Cell<u64>,
    /// Those of them that went by before any was held, by table. Its load counts them.
    first_rows: RefCell<HashMap<u32, u64>>,
    /// What its loads share.
    resources: OnceCell<Rc<Resources>>,
    /// No less than the memory of those loads.
    memory: Cell<usize>,
    /// The load that has the latest row, and its table.
    latest: Cell<Option<(Oid, Weak<Held>)>>,
}

#[derive(Default)]
struct Subscription {
    has_only_our_tables: Cell<bool>,
    catalogs: invalidations::Watch,
}

/// Whether we hear of every change that the worker makes.
fn has_only_our_tables() -> bool {
    let known = backend::of_session::<Subscription>();
    if known.catalogs.catch_up() {
        // An error leaves the safe answer.
        known.has_only_our_tables.set(false);
        let formats = catalog::subscribed_formats();
        known.has_only_our_tables.set(formats.iter().all(|&format| format == Format::Bulkheap));
    }
    known.has_only_our_tables.get()
}

impl Applying {
    fn end_run_unless(&self, goes_on: impl FnOnce(Oid) -> bool) {
        match self.latest.take() {
            Some(latest) if goes_on(latest.0) => self.latest.set(Some(latest)),
            latest => latest
                .and_then(|(_, load)| load.upgrade())
                .iter()
                .for_each(|it| it.before_other_write()),
        }
    }
}

/// The worker reads a table only to change it, and a decoder must see earlier inserts first.
#[inline]
pub fn before_access(table: Relation<'_>) {
    if session::is_apply_worker() {
        backend::find::<Applying>()
            .inspect(|applying| applying.end_run_unless(|latest| latest == table.oid()));
    }
}

pub fn library_loaded() {
    if session::is_apply_worker() && xact::in_transaction() {
        backend::of_transaction::<Applying>().is_loaded_late.set(true);
    }
}

/// Ends every load. A function may alter their tables, or open a subtransaction, in which it is
/// too late to store their rows.
pub fn enter_user_code() {
    let applying = backend::of_transaction::<Applying>();
    if applying.depth.get() == 0 {
        held::finish_since(TOP_SUBTRANSACTION);
        applying.run_length.set(0);
        applying.first_rows.borrow_mut().clear();
    }
    applying.depth.update(|depth| depth + 1);
}

pub fn leave_user_code() {
    if let Some(applying) = backend::find::<Applying>() {
        applying.depth.update(|depth| depth.saturating_sub(1));
    }
}

/// Takes a plain `tuple_insert` in an apply worker. Returns false to leave the row to heap.
pub fn insert(table: Relation<'_>, row: &mut Slot<'_>, options: InsertOptions) -> bool {
    let applying = backend::of_transaction::<Applying>();
    let is_own = applying.depth.get() == 0;
    applying.end_run_unless(|latest| latest == table.oid());
    applying.run_length.update(|rows| rows + u64::from(is_own));
    let is_early = is_own && applying.run_length.get() <= settings::min_rows();
    if is_early {
        *applying.first_rows.borrow_mut().entry(table.oid().to_u32()).or_default() += 1;
    }
    // Only a parallel apply worker opens savepoints, and it holds nothing.
    if !is_own || is_early || xact::subtransaction() != TOP_SUBTRANSACTION {
        held::before_access(table);
        return false;
    }
    let resources = applying.resources.get_or_init(Resources::new);
    let allowed = || {
        decide::held::applied_row(table, applying.is_loaded_late.get())?;
        decide::held::applied_order(table, has_only_our_tables)
    };
    let load = match held::find(table, None) {
        Some(load) => {
            load.stop_unless(allowed);
            load
        }
        None => {
            let mut holding = Holding::new(Command::Apply, options);
            (holding.spans_commands, holding.is_read_directly) = (true, true);
            // The first rows have been let by already.
            holding.batching.unbatched_rows = 0;
            holding.earlier_rows =
                applying.first_rows.borrow_mut().remove(&table.oid().to_u32()).unwrap_or(0);
            holding.batching.resources = Some(resources.clone());
            holding.begin(table, allowed())
        }
    };
    let before = load.memory();
    let is_taken = load.insert(table, row);
    applying.latest.set(Some((table.oid(), Rc::downgrade(&load))));
    applying.memory.update(|memory| (memory + load.memory()).saturating_sub(before));
    if applying.memory.get() > resources.memory_limit {
        backend::all::<Held>().iter().for_each(|load| load.flush());
        applying.memory.set(0);
    }
    is_taken
}

/// Where the worker's previous transaction ended.
#[derive(Default)]
struct Previous(Cell<Mark>);

/// Reports the large changes that no load has counted. Call as a transaction ends.
#[inline]
pub fn report_other_changes() {
    if !session::is_apply_worker() {
        return;
    }
    let previous = backend::of_session::<Previous>().0.replace(Mark::now());
    let least = settings::least_reported().max(1);
    for written in pgstat::written_tables() {
        if written.rows >= least && !catalog::is_built_in(written.table) {
            open::for_reading(written.table, |table| {
                report_rest(table, written, least, previous.at_transaction_start())
            });
        }
    }
}

fn report_rest(table: Relation<'_>, written: Written, least: u64, start: Mark) {
    let is_ours = table.format() == Format::Bulkheap;
    let reported = stats::published_rows(table.oid());
    let rows = written.rows.saturating_sub(reported);
    if rows >= least && table.is_plain_table() && (is_ours || settings::covers(Format::Heap)) {
        let mut tracker = Tracker::unlisted(table.oid(), Command::Apply, None).since(start);
        tracker.add(decide::held::unheld_changes(table, written.inserted > reported));
        tracker.finish_unbatched(rows).publish();
    }
}

/// Whether a function may run SQL or open a subtransaction. Other C functions, such as a type's input
/// function, run for every row and do neither.
#[inline]
pub fn watches_function(function: Oid) -> bool {
    let runs_sql = |it: Function| it.symbol.is_none() || it.types.last() == Some(&TRIGGEROID);
    session::is_apply_worker() && Function::of(function).is_some_and(runs_sql)
}
