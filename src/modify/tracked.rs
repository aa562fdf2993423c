//! A load as a command runs it: under the user's settings, and with a report.

use std::rc::Rc;

use super::{Chosen, Load, Resources};
use crate::pg::query::Query;
use crate::pg::{InsertOptions, Relation, Slot, volatility};
use crate::settings::{self, WriterKind};
use crate::stats::{Cause, Command, Reason, Report, Tracker};

/// What rules out batching into this table, whatever the command.
pub(crate) fn obstacle_in(table: Relation<'_>, options: InsertOptions) -> Option<Reason> {
    if !settings::ENABLED.get() {
        Some(Cause::Disabled.into())
    } else if table.is_catalog() {
        Some(Cause::Catalog.into())
    } else if !options.is_understood() {
        Some(Cause::UnknownPlan.into())
    } else {
        None
    }
}

/// What in a query could read the table that its rows go to.
pub(crate) fn obstacle_in_query(query: Query<'_>) -> Option<Reason> {
    if query.other_writes().iter().any(|other| !other.is_plain_delete) {
        return Some(Cause::ModifyingCte.into());
    }
    volatility::in_query(query).map(Reason::from)
}

/// A load into one table whose rows need nothing once they are stored.
pub(crate) struct TrackedLoad {
    tracker: Tracker,
    /// `None` if every row takes the server's own path.
    load: Option<Load<Chosen>>,
    writer: WriterKind,
    min_rows: u64,
}

impl TrackedLoad {
    pub fn begin(
        mut tracker: Tracker,
        table: Relation<'_>,
        options: InsertOptions,
        resources: impl FnOnce() -> Rc<Resources>,
        obstacle: Option<Reason>,
    ) -> Self {
        let writer = settings::WRITER.get();
        // A row that heap inserts singly would keep its page from being all-visible.
        let wants_all_frozen = options.is_frozen() && settings::FREEZE.get();
        // Apply has let its first rows by already, and stock COPY inserts none singly.
        let has_waited = matches!(tracker.report.command, Command::Apply | Command::Copy);
        let min_rows = if wants_all_frozen || has_waited { 0 } else { settings::min_rows() };
        let load = match obstacle {
            None => Some(Load::of_kind(writer, table, options, resources())),
            Some(reason) => {
                tracker.note(reason);
                None
            }
        };
        Self { tracker, load, writer, min_rows }
    }

    /// Counts a row. Returns false if the caller must store it.
    #[inline(always)]
    pub fn offer(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        let Some(load) = &mut self.load else {
            self.tracker.advance(1, 0, 0);
            return false;
        };
        if self.tracker.report.rows < self.min_rows {
            load.insert_unbatched(table, row);
        } else {
            load.insert(table, row, None);
        }
        self.tracker.advance(1, load.totals().pages, load.memory());
        true
    }

    /// Stores the buffered rows, and leaves all later ones to the caller.
    pub fn give_up(&mut self, table: Relation<'_>, reason: Reason) {
        self.tracker.note(reason);
        if let Some(mut load) = self.load.take() {
            load.flush(table, None);
        }
    }

    pub fn flush(&mut self, table: Relation<'_>) {
        if let Some(load) = &mut self.load {
            load.flush(table, None);
        }
    }

    /// Nothing is buffered if this is 0.
    #[inline]
    pub fn memory(&self) -> usize {
        self.load.as_ref().map_or(0, Load::memory)
    }

    /// Call with nothing buffered.
    pub fn finish(mut self) -> Report {
        assert_eq!(self.memory(), 0, "rows are still buffered");
        let totals = self.load.as_ref().map(Load::totals).unwrap_or_default();
        if totals.rows > self.min_rows {
            self.tracker.use_writer(self.writer);
        }
        let large_rows = totals.single_rows.saturating_sub(self.min_rows);
        self.tracker.finish(totals.pages, totals.flushes, large_rows)
    }
}
