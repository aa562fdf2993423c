//! The loads of queries that have yet to fire their AFTER triggers, and so may still fail.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::explain;
use crate::backend;
use crate::pg::QueryDesc;
use crate::stats::{Command, LoadStats, Report};

struct Unpublished {
    query: usize,
    /// The id of its ModifyTable node, if it has one.
    node: Option<usize>,
    load: RefCell<Report>,
    /// With fewer rows it is dropped.
    least: Cell<u64>,
}

fn find(query: QueryDesc<'_>, node: Option<usize>) -> Option<Rc<Unpublished>> {
    backend::all::<Unpublished>().into_iter().find(|it| (it.query, it.node) == (query.id(), node))
}

#[inline]
pub fn has(query: QueryDesc<'_>, node: usize) -> bool {
    exists() && find(query, Some(node)).is_some()
}

/// A node that runs again, as a CTE may, adds to its earlier load. Together they need `least` rows.
pub fn add(query: QueryDesc<'_>, node: Option<usize>, load: Report, least: u64) {
    match find(query, node) {
        Some(earlier) => {
            earlier.load.borrow_mut().stats.add(load.stats);
            earlier.least.update(|earlier| earlier.min(least));
        }
        None => {
            backend::keep(Unpublished {
                query: query.id(),
                node,
                load: load.into(),
                least: least.into(),
            });
        }
    }
}

/// Works on a node's load, which is made if it has none.
pub fn with_load<T>(
    query: QueryDesc<'_>,
    node: usize,
    new: impl FnOnce() -> Report,
    work: impl FnOnce(&mut Report) -> T,
) -> T {
    if !has(query, node) {
        add(query, Some(node), new(), 0);
    }
    work(&mut find(query, Some(node)).expect("it was added").load.borrow_mut())
}

/// Changes the figures of a query's first load that is not an INSERT's, or else of its first.
pub fn amend(query: QueryDesc<'_>, change: impl FnOnce(&mut LoadStats)) {
    let own = backend::all::<Unpublished>().into_iter().filter(|it| it.query == query.id());
    if let Some(first) = own.min_by_key(|it| it.load.borrow().stats.command == Command::Insert) {
        change(&mut first.load.borrow_mut().stats);
    }
}

#[inline]
pub fn exists() -> bool {
    backend::has::<Unpublished>()
}

/// Call when a query has finished.
pub fn publish(query: QueryDesc<'_>) {
    // The node at the top has ended first, and is to be the last load.
    for unpublished in backend::take(|it: &Unpublished| it.query == query.id()).into_iter().rev() {
        let Unpublished { load, least, .. } =
            Rc::into_inner(unpublished).expect("it was not shared");
        let load = load.into_inner();
        // A cascade belongs to the statement that has caused it.
        if load.stats.all_rows() >= least.get() && !query.is_cascade() {
            explain::load_ended(query, &load.stats);
            load.publish();
        }
    }
}
