//! ALTER TABLE and ALTER MATERIALIZED VIEW, where they rewrite the table.
//!
//! The rows reach us through the access method. A plain heap table's new heap is lent ours.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_IN_USE;

use crate::am::held::{self, Held, Holding};
use crate::backend::{self, Hold};
use crate::pg::access::pgstat;
use crate::pg::access::tableam::{AccessMethod, PosingAsOurs};
use crate::pg::nodes::utility::UtilityStmt;
use crate::pg::{Error, Format, InsertOptions, Oid, OpenRelation, Relation};
use crate::stats::{self, Command, Tracker};
use crate::{fallback, settings};

/// The innermost command.
struct Running {
    alters_table: bool,
}

pub fn around_utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let _running = Hold::new(Running { alters_table: statement.alters_table() });
    if statement.alters_table() { stats::around_command(Command::Rewrite, run) } else { run() }
}

/// A new heap whose rows do not reach us. The server's statistics count them.
struct Unbatched(Oid, Tracker);

pub fn relation_created<A: AccessMethod>(relation: Oid) {
    let is_wanted = settings::covers(Format::Heap)
        && backend::find::<Running>().is_some_and(|it| it.alters_table);
    let Some(open) = is_wanted.then(|| OpenRelation::unlocked(relation)).flatten() else { return };
    let table = open.get();
    if table.is_stored_table() && table.replaces().is_some() {
        let obstacle = match table.format() {
            Format::Heap => fallback::for_settings(),
            Format::Bulkheap => None,
            Format::Other => Some(fallback::for_storage(table)),
        };
        if let Some(reason) = obstacle {
            let mut tracker = Tracker::unlisted(table.public_name(), Command::Rewrite, None);
            tracker.note(reason);
            backend::keep(Unbatched(relation, tracker));
        } else {
            PosingAsOurs::of_new_heap::<A>(table).map(backend::keep);
        }
    }
    open.close();
}

pub fn relation_changed() {
    backend::all::<PosingAsOurs>().iter().for_each(|table| table.renew());
}

/// Gives a new heap its own routine back. Returns whether it had ours.
pub fn end_posing(relation: Oid) -> bool {
    !backend::take(|table: &PosingAsOurs| table.oid == relation).is_empty()
}

/// A cache entry that is rebuilt with no invalidation loses our routine, and with it the call that
/// ends the load. The old table is gone by now, so only failing can save the held rows.
pub fn relation_dropped(relation: Oid) {
    if end_posing(relation) && held::has_rows(relation) {
        Error::new(ERRCODE_OBJECT_IN_USE, "a rewrite has ended while bulkheap holds rows for it")
            .detail("A function that the rewrite calls has changed its new table.")
            .hint("Set bulkheap.enabled to off.")
            .raise();
    }
    let ended = backend::take(|it: &Unbatched| it.0 == relation);
    for Unbatched(_, tracker) in ended.into_iter().filter_map(Rc::into_inner) {
        tracker.finish_unbatched(pgstat::inserted_rows(relation)).publish();
    }
}

/// Starts holding rows if this bulk insert is a rewrite's. It ignores their TIDs, builds indexes
/// afterwards, and ends with `finish_bulk_insert`. Its expressions may be volatile, as they know
/// only the old table.
pub fn begin_if_rewriting(table: Relation<'_>, options: InsertOptions) -> Option<Rc<Held>> {
    // REFRESH also fills a new heap, with frozen rows. Those that get here were left to the server.
    (table.replaces().is_some() && !options.is_frozen()).then(|| {
        Holding { is_read_directly: true, ..Holding::new(Command::Rewrite, options) }
            .begin(table, None)
    })
}
