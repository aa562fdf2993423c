//! The batches that the server's own COPY hands to our access method.
//!
//! They are of about five pages, and their TIDs go to indexes and triggers at once. Heap stores so
//! small a batch as fast as we can. So we step in only where nothing uses the TIDs, and hold rows
//! from one batch to the next.

use super::{Running, Unbatched};
use crate::am::held::{self, Holding};
use crate::decide::Kind;
use crate::modify::WriterId;
use crate::pg::nodes::utility;
use crate::pg::{InsertOptions, Relation, Slot};
use crate::stats::{Command, status};
use crate::{backend, decide};

/// Returns false to leave the batch to heap.
pub fn insert_batch(table: Relation<'_>, rows: &mut [Slot<'_>], options: InsertOptions) -> bool {
    if !utility::is_caller_copy() {
        held::before_access(table);
        return false;
    }
    let (load, is_first) = match (held::find(table, options), decide::held::copy_batch(table)) {
        (Some(load), allowed) => {
            load.stop_unless(|| allowed.map_err(|reason| reason()));
            (load, false)
        }
        (None, Err(reason)) => {
            let copy = backend::find()
                .unwrap_or_else(|| backend::keep(Running::new(Unbatched::default())));
            let is_late = copy.call.is_none() && !status::is_preloaded();
            copy.count(
                table,
                || if is_late { Kind::CopyLoadedLate.into() } else { reason() },
                |tracker| {
                    tracker.stats.verdict.writer = Some(WriterId::MULTI);
                    tracker.stats.totals.flushes += 1;
                    tracker.count_rows(rows.len() as u64);
                },
            );
            return false;
        }
        (None, Ok(())) => {
            backend::find::<Running>().iter().for_each(|copy| copy.unbatched.give_way());
            let mut holding = Holding::new(Command::Copy, options);
            // Stock COPY inserts no row singly.
            holding.batching.unbatched_rows = 0;
            holding.batching.is_visible_at_once = options.is_frozen();
            (holding.begin(table, decide::held::copy_checks(table)), true)
        }
    };
    // A load takes every row or none.
    let is_taken = rows.iter_mut().fold(false, |_, row| load.insert(table, row));
    if is_first {
        // That shows up code which reads the table for every row, before any row is held.
        load.flush();
    }
    is_taken
}

/// Counts a row that a COPY is inserting singly. Only the utility hook sees such a COPY end.
pub fn count_single_row(table: Relation<'_>) {
    if let Some(copy) =
        backend::find::<Running>().filter(|copy| copy.call.is_some() && !copy.is_taken.get())
    {
        copy.count(
            table,
            || Kind::CopyRowByRow.because_of(table.before_row_insert_trigger()),
            |tracker| tracker.count_rows(1),
        );
    }
}

/// Ends a COPY that the utility hook did not see.
pub fn finish_bulk_insert() {
    backend::find::<Running>()
        .iter()
        .filter(|copy| copy.call.is_none())
        .for_each(|copy| copy.finish());
}
