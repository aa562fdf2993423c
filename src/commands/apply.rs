//! Inserts by a subscription's apply worker.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use crate::am::held::{self, Held, Holding};
use crate::modify::Resources;
use crate::pg::access::xact::{self, TOP_SUBTRANSACTION};
use crate::pg::sys::session;
use crate::pg::{InsertOptions, Relation, Slot};
use crate::stats::Command;
use crate::{backend, fallback, settings};

/// The worker's transaction.
#[derive(Default)]
struct Applying {
    /// How many functions and queries the worker is inside. Their inserts are not the worker's.
    depth: Cell<usize>,
    /// The library was loaded in this transaction, so `depth` may have missed something.
    is_loaded_late: Cell<bool>,
    /// Rows since the transaction began or user code last ran, over all tables.
    run_length: Cell<u64>,
    /// What its loads share.
    resources: OnceCell<Rc<Resources>>,
    /// No less than the memory of those loads.
    memory: Cell<usize>,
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
    applying.run_length.update(|rows| rows + u64::from(is_own));
    // Only a parallel apply worker opens savepoints, and it holds nothing.
    if !is_own
        || applying.run_length.get() <= settings::min_rows()
        || xact::subtransaction() != TOP_SUBTRANSACTION
    {
        held::before_access(table);
        return false;
    }
    let resources = applying.resources.get_or_init(Resources::new);
    let obstacle = fallback::for_apply(table, applying.is_loaded_late.get());
    let load = match held::find(table, None) {
        Some(load) => {
            obstacle.into_iter().for_each(|reason| load.stop(reason));
            load
        }
        None => {
            let mut holding = Holding::new(Command::Apply, options);
            (holding.spans_commands, holding.is_read_directly) = (true, true);
            // The first rows have been let by already.
            holding.batching.unbatched_rows = 0;
            holding.batching.resources = Some(resources.clone());
            holding.begin(table, obstacle)
        }
    };
    let before = load.memory();
    let is_taken = load.insert(table, row);
    applying.memory.update(|memory| (memory + load.memory()).saturating_sub(before));
    if applying.memory.get() > resources.memory_limit {
        backend::all::<Held>().iter().for_each(|load| load.flush());
        applying.memory.set(0);
    }
    is_taken
}
