//! COPY FROM, and a subscription's initial sync.
//!
//! COPY collects batches of about five pages, and hands their positions to indexes and triggers
//! at once. Heap stores so small a batch as fast as we can. So we step in only where nothing uses
//! the positions, and hold rows from one batch to the next.

use std::cell::RefCell;

use crate::pg::nodes::utility::{self, UtilityStmt};
use crate::pg::{InsertOptions, Relation, ServerText, Slot};
use crate::settings::WriterKind;
use crate::stats::{Cause, Command, Tracker};
use crate::{am, fallback};

/// The COPY that is running.
#[derive(Default)]
struct Running {
    /// The table that it names, if the utility hook saw it start and will see it end.
    named: Option<ServerText>,
    /// For rows that are left to heap.
    tracker: Option<Tracker>,
}

thread_local!(static RUNNING: RefCell<Running> = RefCell::default());

pub fn around_utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let outer = RUNNING.replace(Running { named: statement.copies_into(), tracker: None });
    let _restore = scopeguard::guard(outer, |outer| RUNNING.set(outer));
    run();
    RUNNING.take().finish();
}

/// Returns false to leave the batch to heap.
pub fn insert_batch(table: Relation<'_>, rows: &mut [Slot<'_>], options: InsertOptions) -> bool {
    if !utility::is_caller_copy() {
        am::flush(table);
        return false;
    }
    // A sibling partition's BEFORE trigger expects to see what COPY has handed over.
    let needs_positions =
        table.may_have_indexes() || table.may_have_triggers() || table.is_partition();
    let has_begun = am::has_begun(table, options);
    if needs_positions && has_begun {
        am::give_up(table, options, Cause::CopyNeedsPositions.into());
    } else if needs_positions {
        RUNNING.with_borrow_mut(|copy| {
            let tracker = copy.tracker(table, Cause::CopyNeedsPositions);
            tracker.report.writer = WriterKind::Multi;
            tracker.report.flushes += 1;
            tracker.advance(rows.len() as u64, 0, 0);
        });
        return false;
    } else if !has_begun {
        am::begin(table, options, Command::Copy, fallback::in_table(table));
    }
    // A load takes every row or none.
    let offered = rows.iter_mut().filter_map(|row| am::offer(table, row, options));
    let is_taken = offered.filter(|&is_taken| is_taken).count() > 0;
    if !has_begun {
        // That shows up code which reads the table for every row, before any row is held.
        am::store(table, options);
    }
    is_taken
}

/// Counts a row that a COPY is inserting singly. Only the utility hook sees such a COPY end.
pub fn count_single_row(table: Relation<'_>) {
    RUNNING.with_borrow_mut(|copy| {
        if copy.named.is_some() {
            copy.tracker(table, Cause::CopyRowByRow).advance(1, 0, 0);
        }
    });
}

/// Ends a COPY that the utility hook did not see.
pub fn finish_bulk_insert() {
    if RUNNING.with_borrow(|copy| copy.named.is_none()) {
        RUNNING.take().finish();
    }
}

/// Forgets such a COPY if it failed. A backend that is told to exit gets here without unwinding.
pub fn forget_unseen() {
    RUNNING.with(|copy| {
        if let Ok(mut copy) = copy.try_borrow_mut()
            && copy.named.is_none()
        {
            copy.tracker = None;
        }
    });
}

impl Running {
    fn tracker(&mut self, table: Relation<'_>, cause: Cause) -> &mut Tracker {
        self.tracker.get_or_insert_with(|| {
            let name = self
                .named
                .as_ref()
                .map_or_else(|| table.public_name(), |name| table.ancestor_named(name));
            let mut tracker = Tracker::begin(name, Command::Copy, None);
            tracker.note(cause);
            tracker
        })
    }

    fn finish(self) {
        if let Some(tracker) = self.tracker {
            tracker.report.publish();
        }
    }
}
