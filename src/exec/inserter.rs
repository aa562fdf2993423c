//! One command's rows, from the first that it offers to the account of them all.

use std::rc::Rc;

use super::buffers::{Buffers, HasNewSums};
use super::checks::{Checked, CheckedRow, Checks};
use super::copy_order::CopyOrder;
use super::leaf::Leaf;
use super::pending::{Registered, Scope};
use super::schedule::Schedule;
use crate::decide::order::{Claims, RowSteps};
use crate::decide::{Allowed, Decided, Kind, MIN_ROWS_TO_BUILD, Reason, Returning, Role, pace};
use crate::memory::{self, Headroom};
use crate::modify::{ChosenLoad, Resources, Totals, WriterId};
use crate::page::Rows;
use crate::pg::executor::caller::Caller;
use crate::pg::{
    ErrorContext, InsertOptions, ModifyTableState, Relation, Slot, SlotPlace, SlotPool, xact,
};
use crate::stats::{self, Phase, Report, Tracker};
use crate::{keys, settings};

/// How often a statement with one table asks who else is writing to it. That takes a few microseconds.
const ROWS_BETWEEN_REVIEWS: u64 = 16_384;
/// By then it shows whether rows come in runs.
const FIRST_REVIEW: u64 = 512;

/// Takes a command's rows, and does for each what the server would.
pub struct Inserter<'q> {
    pub tracker: Tracker,
    buffers: Registered<Buffers<'q>>,
    /// `None` where rows need nothing but storing: the table is new, or the server does the rest.
    checks: Option<Checks<'q>>,
    returning: Returning,
    /// Its table's indexes may yet be left to a build.
    may_defer_indexes: bool,
    /// Without `checks`: the writer, and how many rows are stored singly before it gets any.
    writer: Option<WriterId>,
    unbatched_rows: u64,
    /// Those that were not left to the server.
    rows: u64,
    /// All further rows go to the server.
    is_stopped: bool,
    /// What RETURNING has given for the latest row.
    returned: Option<SlotPlace<'q>>,
    /// What the writers have stored, once they have ended.
    totals: Option<Totals>,
    /// What the command takes of `bulkheap.buffer_size` by itself.
    memory_aside: usize,
    headroom: Headroom,
    /// The count of rows at which keys are next reviewed.
    next_review: u64,
    may_stop: bool,
}

/// How rows that need nothing but storing are batched.
pub struct Batching {
    pub writer: WriterId,
    pub options: InsertOptions,
    /// How many rows are stored singly first.
    pub unbatched_rows: u64,
    /// In stock, every snapshot would see each row at once.
    pub is_visible_at_once: bool,
    /// Another part of the statement may write between any two rows.
    pub is_interleaved: bool,
}

impl Batching {
    pub fn new(writer: WriterId, options: InsertOptions) -> Self {
        // A row that heap inserts singly would keep its page from being all-visible.
        let wants_all_frozen = options.is_frozen() && settings::FREEZE_ROWS.get();
        let unbatched_rows = if wants_all_frozen { 0 } else { settings::min_rows() };
        Self { writer, options, unbatched_rows, is_visible_at_once: false, is_interleaved: false }
    }
}

/// Learns whether any code reads a statement's table while its first rows go to the server.
pub struct Watch<'q>(Registered<Buffers<'q>>);

impl<'q> Watch<'q> {
    pub fn new(scope: &Scope<'q>, insert: ModifyTableState<'q>) -> Self {
        Self(Registered::new(
            scope,
            insert.root().table(),
            Some(insert.options()),
            Buffers::default(),
        ))
    }

    /// Why the statement must not be batched, if any code has.
    pub fn reason(&self) -> Option<Reason> {
        self.0.reason()
    }
}

impl<'q> Inserter<'q> {
    fn new(tracker: Tracker, buffers: Registered<Buffers<'q>>) -> Self {
        Self {
            tracker,
            buffers,
            checks: None,
            returning: Returning::Never,
            may_defer_indexes: false,
            writer: None,
            unbatched_rows: 0,
            rows: 0,
            is_stopped: false,
            returned: None,
            totals: None,
            memory_aside: 0,
            headroom: Headroom::default(),
            next_review: FIRST_REVIEW,
            may_stop: true,
        }
    }

    /// For rows that need every step. Call from the statement's own row loop.
    pub fn of_statement(
        tracker: Tracker,
        decided: Decided<'q>,
        Watch(buffers): Watch<'q>,
        may_defer_indexes: bool,
    ) -> Self {
        let options = decided.statement.node.options();
        Self {
            may_defer_indexes,
            ..Self::with_checks(tracker, Checks::new(decided, options, None), buffers)
        }
    }

    /// For the rows of a COPY. No index is deferred, since a failed build could not name a line.
    pub fn of_copy(
        scope: &Scope<'q>,
        tracker: Tracker,
        decided: Decided<'q>,
        options: InsertOptions,
        errors: Rc<ErrorContext<'q>>,
    ) -> Self {
        let insert = decided.statement.node;
        let mut buffers = Buffers::default();
        buffers.copy_order =
            (insert.routes_rows() && errors.is_in_batches()).then(CopyOrder::default);
        let seen_as = (!options.is_frozen()).then_some(options);
        let buffers = Registered::new(scope, insert.root().table(), seen_as, buffers);
        Self::with_checks(tracker, Checks::new(decided, options, Some(errors)), buffers)
    }

    fn with_checks(tracker: Tracker, checks: Checks<'q>, buffers: Registered<Buffers<'q>>) -> Self {
        let caller = Caller::of(checks.insert);
        buffers.with(|buffers| {
            (buffers.caller, buffers.phase) = (Some(caller), tracker.progress.phase());
            buffers.schedule = Schedule::of(checks.insert);
        });
        let returning =
            checks.decided.inserts.clone().and_then(Result::ok).expect("its rows can wait");
        Self { checks: Some(checks), returning, ..Self::new(tracker, buffers) }
    }

    /// For rows that need nothing but storing. Unless that is `allowed`, it only counts them.
    pub fn of_table(
        scope: &Scope<'q>,
        tracker: Tracker,
        table: Relation<'_>,
        batching: Batching,
        allowed: Allowed,
    ) -> Self {
        let Batching { writer, options, unbatched_rows, is_interleaved, .. } = batching;
        let seen_as = (!batching.is_visible_at_once).then_some(options);
        let mut inserter =
            Self::new(tracker, Registered::new(scope, table, seen_as, Buffers::default()));
        if let Err(reason) = allowed {
            inserter.stop(reason);
            return inserter;
        }
        let load = ChosenLoad::begin(writer, table, options, Resources::new());
        let steps =
            RowSteps { is_decoded: table.is_decoded(), is_interleaved, ..RowSteps::default() };
        let order = steps.order(&Claims::default(), || false);
        inserter.buffers.with(|buffers| buffers.add(Leaf::bare(load, order)));
        Self { writer: Some(writer), unbatched_rows, ..inserter }
    }

    /// Takes a row for `table`, the one that the command names. Returns false to pass the row on,
    /// with nothing buffered that it could miss.
    #[inline(always)]
    pub fn insert(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        if self.buffers.was_read() && !self.is_stopped {
            self.buffers.reason().into_iter().for_each(|reason| self.stop(reason));
        }
        if self.is_stopped {
            self.tracker.count_rows(1);
            return false;
        }
        let Some(checks) = &mut self.checks else {
            self.take(CheckedRow { leaf: 0, table, row: row.reborrow(), has_long_key: false });
            return true;
        };
        let (insert, returning, input) = (checks.insert, self.returning, row.place());
        let (CheckedRow { leaf, table, mut row, has_long_key }, result) =
            match checks.run(row, &self.buffers, &mut self.tracker) {
                Checked::Row(row, result) => (row, result),
                Checked::Skipped => {
                    self.tracker.count_rows(1);
                    insert.reset_row_memory();
                    return true;
                }
                Checked::NotOurs => return self.leave_to_server(),
            };
        if returning == Returning::OnceStored {
            self.buffers.with(|buffers| memory::push_back(&mut buffers.return_order, leaf as u32));
        }
        self.take(CheckedRow { leaf, table, row: row.reborrow(), has_long_key });
        insert.count_row();
        if self.may_defer_indexes && self.tracker.stats.totals.rows >= MIN_ROWS_TO_BUILD {
            self.defer_indexes();
        }
        insert.reset_row_memory();
        if returning == Returning::AtOnce {
            self.returned = Some(result.project_returning(&mut row, input));
        }
        true
    }

    #[inline(always)]
    fn take(&mut self, checked: CheckedRow<'_>) {
        let has_new_sums = self.store(checked);
        self.rows += 1;
        self.tracker.count_rows(1);
        if has_new_sums || self.rows == self.next_review {
            self.look_at_sums();
        }
    }

    /// What RETURNING gives for the earliest row that it has taken and not returned, once that is known.
    #[inline]
    pub fn next_returned(&mut self) -> Option<SlotPlace<'q>> {
        self.returned.take().or_else(|| {
            self.buffers.with(Buffers::next_unreturned).map(|(list, tid)| list.project(tid))
        })
    }

    #[inline(always)]
    fn store(&mut self, checked: CheckedRow<'_>) -> HasNewSums {
        let CheckedRow { leaf, table, mut row, has_long_key } = checked;
        if self.rows < self.unbatched_rows {
            self.buffers.with(|buffers| buffers.insert_unbatched(leaf, table, &mut row));
            return false;
        }
        if has_long_key || (self.checks.is_some() && (self.rows == 0 || self.buffers.was_read())) {
            self.store_at_once(CheckedRow { leaf, table, row, has_long_key });
            return true;
        }
        self.buffers.with(
            #[inline(always)]
            |buffers| buffers.insert(leaf, table, &mut row),
        )
    }

    /// The first row shows up code that reads the table for every row. And a statement that fails
    /// then leaves a dead row, as in stock, whose own tests rely on that.
    #[cold]
    fn store_at_once(&mut self, CheckedRow { leaf, table, mut row, has_long_key }: CheckedRow<'_>) {
        if has_long_key {
            self.may_defer_indexes = false;
            return self.buffers.with(|buffers| buffers.insert_as_stock(leaf, table, &mut row));
        }
        self.buffers.with(|buffers| {
            buffers.insert(leaf, table, &mut row);
            buffers.flush();
        });
    }

    /// For a load whose rows have no other way to the table from now on.
    pub fn keep_to_the_end(&mut self) {
        self.may_stop = false;
    }

    /// By then its transaction has an id, and it will start no index build.
    pub fn may_enter_parallel_mode(&self) -> bool {
        !self.may_defer_indexes && self.rows > self.unbatched_rows && xact::has_id()
    }

    /// Whether it has batched a row, and nothing has stopped it since.
    #[inline]
    pub fn takes_checked_rows(&self) -> bool {
        self.rows > 0 && !self.is_stopped && !self.buffers.was_read()
    }

    /// Takes so many rows for its only table, which a worker or COPY's reader has checked.
    pub fn insert_encoded(&mut self, table: Relation<'_>, rows: Rows<'_>, count: u64) {
        let insert = self.checks.as_ref().map(|checks| checks.insert);
        insert.inspect(|insert| insert.count_rows(count));
        if self.buffers.with(|buffers| buffers.insert_encoded(table, rows, count)) {
            self.rows += count;
            self.tracker.count_rows(count);
            return self.look_at_sums();
        }
        let mut pool = SlotPool::new(table);
        for row in rows.iter() {
            // It needs no TOAST, so each value is in the form that it came in.
            self.take(CheckedRow {
                leaf: 0,
                table,
                row: pool.decode_new(row, table),
                has_long_key: false,
            });
            insert.inspect(|insert| insert.reset_row_memory());
        }
    }

    /// Call for each row that is taken from a COPY into partitions.
    #[inline]
    pub fn count_line(&mut self, length: usize) {
        if self.buffers.with(|buffers| buffers.count_line(length)) {
            self.look_at_sums();
        }
    }

    /// The row's triggers may read any table, and come after those of earlier rows.
    #[inline(never)]
    fn leave_to_server(&mut self) -> bool {
        self.tracker.count_rows(1);
        self.buffers.with(Buffers::flush_for_server);
        self.after_flush();
        false
    }

    /// Call before a MERGE updates or deletes a row. If that takes a flush too often, it stops.
    #[inline]
    pub fn before_change(&mut self) {
        if self.buffers.with(Buffers::before_change) {
            let flushes = self.buffers.with(|buffers| buffers.forced_flushes);
            if pace::flushes(flushes, self.rows).is_err() {
                self.stop(Kind::MergeOrder.into());
            }
            self.after_flush();
        }
    }

    fn after_flush(&mut self) {
        self.look_at_sums();
        self.checks.iter().for_each(|checks| checks.insert.reset_row_memory());
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn set_memory_aside(&mut self, size: usize) {
        self.memory_aside = size;
        self.look_at_sums();
    }

    #[inline(never)]
    fn look_at_sums(&mut self) {
        let (memory, pages, forced_flushes) =
            self.buffers.with(|buffers| (buffers.memory(), buffers.pages, buffers.forced_flushes));
        let memory = memory + self.memory_aside;
        self.tracker.show_usage(pages, memory);
        self.writer.inspect(|&writer| self.tracker.draft_writer(writer));
        // A single writer keeps to its batch size by itself.
        let Some(checks) = &self.checks else { return };
        if memory > checks.resources.memory_limit
            || !self.headroom.allows(memory - self.memory_aside)
        {
            self.buffers.with(Buffers::free_memory);
        }
        let mut single_rows = 0;
        if self.rows >= self.next_review {
            let leaves = self.buffers.with(|buffers| {
                buffers.review_claims();
                single_rows = buffers.rows_without_gain();
                buffers.leaf_count() as u64
            });
            self.next_review = self.rows + ROWS_BETWEEN_REVIEWS * (1 + leaves / 64);
        }
        // A COPY's own loop can no longer be given its rows.
        if checks.decided.statement.query.is_some()
            && self.may_stop
            && let Err(reason) = pace::flushes(forced_flushes, self.rows)
                .and(pace::runs_so_far(single_rows, self.rows))
        {
            self.stop(reason);
        }
    }

    #[cold]
    fn defer_indexes(&mut self) {
        self.may_defer_indexes = false;
        if !self.buffers.was_read() {
            self.buffers.with(Buffers::defer_indexes);
        }
    }

    /// Stores the buffered rows, and leaves all later ones to the server.
    #[cold]
    pub fn stop(&mut self, reason: Reason) {
        self.tracker.note(reason);
        (self.is_stopped, self.may_defer_indexes) = (true, false);
        self.buffers.with(|buffers| {
            buffers.flush_for_server();
            buffers.resume_indexes();
        });
        self.buffers.unlist();
    }

    /// Stores the buffered rows.
    pub fn flush(&mut self) {
        self.buffers.with(Buffers::flush);
    }

    /// Whether a flush has anything to do. One that has called the access method has not.
    #[inline]
    pub fn has_rows(&self) -> bool {
        !self.buffers.is_busy() && self.buffers.with(|buffers| buffers.needs_flush())
    }

    /// Stores what is left, and completes the indexes. Rows may still be left to return.
    fn end(&mut self) -> Totals {
        let Self { tracker, buffers, totals, .. } = self;
        *totals.get_or_insert_with(|| {
            buffers.with(|buffers| {
                let totals = buffers.end();
                tracker.show_usage(totals.pages, 0);
                buffers.report(tracker);
                if let Some(deferred) = buffers.take_deferred() {
                    tracker.progress.phase().set(Phase::BuildingIndexes);
                    tracker.stats.deferred_indexes =
                        stats::around_builds(&mut tracker.stats, || deferred.build());
                }
                totals
            })
        })
    }

    /// Stores what is left, and gets ready for the statement's triggers, which fire next.
    pub fn complete(&mut self) {
        self.end();
        self.tracker.note(self.buffers.reason());
        self.buffers.unlist();
        let Some(checks) = self.checks.take() else { return };
        for table in checks.tables() {
            // The rest of a CTE's rows are another load's.
            table.set_label(None);
            keys::screen(table, &checks.decided.table(table, Role::Insert), &mut self.tracker);
        }
    }

    pub fn finish(mut self) -> Report {
        self.complete();
        let mut totals = self.end();
        if let Some(writer) = self.writer.filter(|_| self.rows > self.unbatched_rows) {
            self.tracker.add(writer);
        }
        totals.single_rows = totals.single_rows.saturating_sub(self.unbatched_rows);
        self.tracker.finish(totals)
    }
}
