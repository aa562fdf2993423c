//! COPY FROM, and a subscription's initial sync.
//!
//! COPY collects batches of about five pages, and hands their TIDs to indexes and triggers
//! at once. Heap stores so small a batch as fast as we can. So we step in only where nothing uses
//! the TIDs, and hold rows from one batch to the next.

use std::cell::RefCell;

use crate::am::held::{self, Holding};
use crate::backend::{self, Hold};
use crate::fallback::{self, Reason};
use crate::modify::WriterId;
use crate::pg::nodes::utility::{self, UtilityStmt};
use crate::pg::{InsertOptions, Relation, ServerText, Slot};
use crate::stats::{Command, Tracker};

/// The innermost command, as far as it is a COPY.
#[derive(Default)]
struct Running {
    /// The table that it names, if the utility hook saw it start and will see it end.
    named: Option<ServerText>,
    /// For rows that are left to heap.
    tracker: RefCell<Option<Tracker>>,
}

pub fn around_utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let _running = Hold::new(Running { named: statement.copies_into(), ..Running::default() });
    run();
    backend::find::<Running>().iter().for_each(|copy| copy.finish());
}

/// Returns false to leave the batch to heap.
pub fn insert_batch(table: Relation<'_>, rows: &mut [Slot<'_>], options: InsertOptions) -> bool {
    if !utility::is_caller_copy() {
        held::before_access(table);
        return false;
    }
    let (load, is_first) = match (held::find(table, Some(options)), fallback::for_copy_batch(table))
    {
        (Some(load), obstacle) => {
            obstacle.into_iter().for_each(|reason| load.stop(reason));
            (load, false)
        }
        (None, Some(reason)) => {
            let copy = backend::find().unwrap_or_else(|| backend::keep(Running::default()));
            copy.count(table, reason, |tracker| {
                tracker.stats.writer = WriterId::MULTI;
                tracker.stats.totals.flushes += 1;
                tracker.count_rows(rows.len() as u64);
            });
            return false;
        }
        (None, None) => {
            let mut holding = Holding::new(Command::Copy, options);
            // Stock COPY inserts no row singly.
            holding.batching.unbatched_rows = 0;
            holding.batching.is_visible_at_once = options.is_frozen();
            (holding.begin(table, fallback::in_table(table)), true)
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
    if let Some(copy) = backend::find::<Running>().filter(|copy| copy.named.is_some()) {
        copy.count(table, fallback::for_copy_row(), |tracker| tracker.count_rows(1));
    }
}

/// Ends a COPY that the utility hook did not see.
pub fn finish_bulk_insert() {
    backend::find::<Running>()
        .iter()
        .filter(|copy| copy.named.is_none())
        .for_each(|copy| copy.finish());
}

impl Running {
    fn count(&self, table: Relation<'_>, reason: Reason, count: impl FnOnce(&mut Tracker)) {
        count(self.tracker.borrow_mut().get_or_insert_with(|| {
            let name = (self.named.as_ref())
                .map_or_else(|| table.public_name(), |name| table.ancestor_named(name));
            let mut tracker = Tracker::begin(name, Command::Copy, None);
            tracker.note(reason);
            tracker
        }));
    }

    fn finish(&self) {
        self.tracker.take().into_iter().for_each(|tracker| tracker.stats.publish());
    }
}
