//! The ModifyTable nodes of a query: the one at its top, and those of its CTEs.
//!
//! A CTE runs as the query reads it, and what is left of it when the query finishes. Each of those
//! is a load, and they are reported as one.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use super::{insert, update};
use crate::backend;
use crate::exec::FiredKeys;
use crate::modify::WriterId;
use crate::pg::Relation;
use crate::pg::executor::modify_table::{ModifyTableState, Operation};
use crate::pg::executor::query_desc::QueryDesc;
use crate::stats::LoadStats;

/// A node, with the query that it is in.
#[derive(Clone, Copy)]
pub struct Statement<'q> {
    pub query: QueryDesc<'q>,
    pub node: ModifyTableState<'q>,
    /// The query's caller wants only some of its rows.
    pub is_limited: bool,
}

#[inline]
pub fn run(query: QueryDesc<'_>, is_limited: bool, run: &mut dyn FnMut()) {
    around(query, query.modifying_ctes().chain(query.top_writer()), is_limited, run);
}

/// The top node does not run again, even if it was stopped early.
pub fn finish(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    around(query, query.modifying_ctes(), false, run);
}

fn around<'q>(
    query: QueryDesc<'q>,
    mut nodes: impl Iterator<Item = ModifyTableState<'q>> + Clone,
    is_limited: bool,
    run: &mut dyn FnMut(),
) {
    let Some(node) = nodes.find(|&node| is_ours(node)) else { return run() };
    let statement = Statement { query, node, is_limited };
    let inner = &mut || around(query, nodes.clone(), is_limited, run);
    match node.operation() {
        Operation::Insert => insert::run(statement, inner),
        _ => update::run(statement, inner),
    }
}

#[inline]
fn is_ours(node: ModifyTableState<'_>) -> bool {
    let root = node.root().table();
    // A concurrent refresh fills a table of differences, which is not the load that the user ran.
    let is_internal = || root.is_temporary() && super::create_as::is_refreshing();
    let is_bulk = match node.operation() {
        Operation::Insert | Operation::Upsert => {
            !node.is_single_row() || crate::settings::min_rows() == 0
        }
        Operation::Update | Operation::Merge => true,
        Operation::Delete => false,
    };
    is_bulk
        && !node.is_done()
        && (root.is_partitioned() || (root.is_plain_table() && is_covered(root)))
        && !is_internal()
}

pub fn is_covered(table: Relation<'_>) -> bool {
    WriterId::for_table(table).is_some()
}

/// The account of a CTE that its query has left unfinished.
struct Unfinished(usize, Weak<RefCell<LoadStats>>);

impl Statement<'_> {
    /// Publishes the account when the query has succeeded.
    pub fn report(self, mut stats: LoadStats, keys: Option<FiredKeys>) {
        let Self { query, node, .. } = self;
        stats.totals.rows = node.counted_rows().unwrap_or(stats.totals.rows);
        let earlier =
            backend::take(|it: &Unfinished| it.0 == node.id() || it.1.strong_count() == 0);
        // Callbacks run in the reverse of their order here.
        if let Some(earlier) = earlier.iter().find_map(|it| it.1.upgrade()) {
            earlier.borrow_mut().add(stats);
            return query.after_success(move || {
                _ = keys.inspect(|keys| keys.report(&mut earlier.borrow_mut()))
            });
        }
        let stats = Rc::new(RefCell::new(stats));
        if !node.is_done() {
            backend::keep(Unfinished(node.id(), Rc::downgrade(&stats)));
        }
        query.after_success(move || {
            let mut stats = Rc::unwrap_or_clone(stats).into_inner();
            keys.inspect(|keys| keys.report(&mut stats));
            stats.publish();
        });
    }
}
