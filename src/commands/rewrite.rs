//! ALTER TABLE and ALTER MATERIALIZED VIEW, where they rewrite the table.
//!
//! The rows reach us through the access method. A plain heap table's new heap is lent ours.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_IN_USE;

use crate::am::held::{self, Held, Holding};
use crate::backend;
use crate::pg::access::pgstat;
use crate::pg::intercept::relcache;
use crate::pg::intercept::tableam::AccessMethod;
use crate::pg::{Error, Format, InsertOptions, Oid, Relation, open};
use crate::stats::{Command, Tracker};
use crate::{decide, settings};

/// A new heap whose rows do not reach us. The server's statistics count them.
struct Unbatched(Oid, Tracker);

pub fn relation_created<A: AccessMethod>(relation: Oid) {
    let is_wanted =
        settings::covers(Format::Heap) && super::utility::running() == Some(Command::Rewrite);
    if is_wanted {
        open::if_present(relation, begin_new_heap::<A>);
    }
}

fn begin_new_heap<A: AccessMethod>(table: Relation<'_>) {
    if !table.is_stored_table() || table.replaces().is_none() {
        return;
    }
    let allowed = match table.format() {
        Format::Heap => decide::enabled(),
        Format::Bulkheap => Ok(()),
        Format::Other => Err(decide::why_no_writer(table)),
    };
    match allowed {
        Ok(()) => relcache::lend_to_new_heap::<A>(table),
        Err(reason) => {
            let mut tracker = Tracker::unlisted(table.public_oid(), Command::Rewrite, None);
            tracker.note(reason);
            backend::keep(Unbatched(table.oid(), tracker));
        }
    }
}

/// A cache entry that is rebuilt with no invalidation loses our routine, and with it the call that
/// ends the load. The old table is gone by now, so only failing can save the held rows.
pub fn relation_dropped(relation: Oid, was_lent: bool) {
    if was_lent && held::has_rows(relation) {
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
            .begin(table, Ok(()))
    })
}
