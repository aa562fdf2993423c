//! A load as a command runs it: under the user's settings, and with a report.

use std::rc::Rc;

use super::{Chosen, Load, Resources, Totals};
use crate::fallback;
use crate::pending::{PendingRows, Registered};
use crate::pg::access::xact;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::{InsertOptions, OpenRelation, Relation, Slot};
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
pub(crate) fn obstacle_in_query(query: QueryDesc<'_>) -> Option<Reason> {
    if query.other_writes().iter().any(|other| !other.is_plain_delete) {
        return Some(Cause::ModifyingCte.into());
    }
    fallback::volatile_function(fallback::Search::query(query))
}

/// A load into one table whose rows need nothing once they are stored.
pub(crate) struct TrackedLoad {
    tracker: Tracker,
    /// `None` if every row takes the server's own path.
    load: Option<Registered<Load<Chosen>>>,
    /// All further rows take it.
    has_given_up: bool,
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
            None => {
                let load = Load::of_kind(writer, table, options, resources());
                // Stock would not have frozen the rows that our setting freezes.
                let is_frozen = options.is_frozen() && tracker.report.command == Command::Copy;
                Some(Registered::new(table, (!is_frozen).then_some(options), load))
            }
            Some(reason) => {
                tracker.note(reason);
                None
            }
        };
        Self { tracker, load, has_given_up: false, writer, min_rows }
    }

    /// Counts a row. Returns false if the caller must store it.
    #[inline(always)]
    pub fn offer(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        match &self.load {
            Some(load) if !self.has_given_up && !load.was_read() => load.with(|load| {
                if self.tracker.report.rows < self.min_rows {
                    load.insert_unbatched(table, row);
                } else {
                    load.insert(table, row, None);
                }
                self.tracker.advance(1, load.totals().pages, load.memory());
                true
            }),
            _ => {
                self.tracker.advance(1, self.totals().pages, 0);
                false
            }
        }
    }

    /// Stores the buffered rows, and leaves all later ones to the caller.
    pub fn give_up(&mut self, reason: Reason) {
        self.tracker.note(reason);
        self.has_given_up = true;
        self.flush();
    }

    pub fn flush(&mut self) {
        if let Some(load) = &self.load
            && self.memory() > 0
        {
            load.with(PendingRows::store);
        }
    }

    /// Nothing is buffered if this is 0.
    #[inline]
    pub fn memory(&self) -> usize {
        self.load.as_ref().map_or(0, |load| load.with(|load| load.memory()))
    }

    fn totals(&self) -> Totals {
        self.load.as_ref().map(|load| load.with(|load| load.totals())).unwrap_or_default()
    }

    /// Stores what is left.
    pub fn finish(mut self) -> Report {
        if self.load.as_ref().is_some_and(|load| load.was_read()) {
            self.tracker.note(Cause::TableRead);
        }
        self.flush();
        let totals = self.totals();
        if totals.rows > self.min_rows {
            self.tracker.use_writer(self.writer);
        }
        let large_rows = totals.single_rows.saturating_sub(self.min_rows);
        self.tracker.finish(totals.pages, totals.flushes, large_rows)
    }
}

impl PendingRows for Load<Chosen> {
    fn is_empty(&self) -> bool {
        self.memory() == 0
    }

    fn store(&mut self) {
        // The apply worker closes the table and drops its snapshot after each message.
        let table = OpenRelation::for_writing(self.table());
        xact::with_snapshot(|| self.flush(table.get(), None));
        table.close();
    }
}
