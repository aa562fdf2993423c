//! What a statement's foreign keys cascade to, which counts as a part of that statement.

use std::cell::Cell;
use std::rc::Rc;

use super::{modify, unpublished};
use crate::decide::{self, Kind};
use crate::keys::Cascade;
use crate::pg::intercept::finishing;
use crate::pg::{ModifyTableState, Operation, QueryDesc};
use crate::settings;
use crate::stats::{Mark, Report};

thread_local! {
    /// When the innermost statement began to fire its triggers.
    static SINCE: Cell<Mark> = Cell::default();
}

/// Call once a large statement has queued its triggers, and left its report.
pub fn screen(query: QueryDesc<'_>, node: ModifyTableState<'_>) {
    let tables = node.tables().chain(node.partitions_since(0));
    let tables =
        tables.filter(|it| it.table().may_have_triggers() && modify::is_covered(it.table()));
    for result in tables.filter(|&it| !decide::actions::of_table(it).is_empty()) {
        follow(query, node).screen(node, result);
    }
}

fn follow(query: QueryDesc<'_>, node: ModifyTableState<'_>) -> Rc<Cascade> {
    Cascade::of(query).unwrap_or_else(|| {
        let small = || {
            let rows = node.counted_rows().unwrap_or(0);
            Report::small(
                node.root().table().oid(),
                node.operation().into(),
                rows,
                Kind::FewRows.into(),
            )
        };
        Cascade::begin(
            query,
            unpublished::with_load(query, node.id(), small, |it| it.follow_cascades(SINCE.get())),
        )
    })
}

/// Call when the query of an action has run. With a few parents and many children, that is the first sign of a large
/// statement.
#[inline]
pub fn action_ran(action: QueryDesc<'_>) {
    finishing::current(|outer| {
        let rows = action.counted_rows();
        let writer = || outer.query.writers().find(|it| it.operation() != Operation::Insert);
        let is_large = rows > 0 && outer.cascaded_rows.get() + rows > settings::min_rows();
        match is_large.then(writer).flatten().filter(|&it| modify::is_tracked(it)) {
            Some(node) => {
                let cascade = follow(outer.query, node);
                cascade.count_rows(rows);
                let tables = action.top_writer().into_iter().flat_map(ModifyTableState::tables);
                tables
                    .filter(|it| modify::is_covered(it.table()))
                    .for_each(|it| cascade.screen_child(outer.query, it));
            }
            None => outer.cascaded_rows.update(|earlier| earlier + rows),
        }
    });
}

/// Fires a query's triggers, and adds what they have cascaded to its report.
#[inline]
pub fn around_finish(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    if !query.has_modifying_cte() && !query.may_cascade() {
        return run();
    }
    let outer = SINCE.replace(Mark::now());
    let rows = finishing::around(query, run);
    SINCE.set(outer);
    let cascade = Cascade::exists().then(|| Cascade::end(query)).flatten();
    if rows > 0 || cascade.is_some() {
        unpublished::amend(query, |stats| {
            stats.cascaded_rows = rows;
            cascade.iter().for_each(|it| it.report(stats));
        });
    }
}
