//! One statement's rows, over all the tables that they are routed to.

use std::rc::Rc;

use super::buffers::Buffers;
use super::eligibility::Rules;
use super::leaf::Leaf;
use crate::fallback;
use crate::index::Deferrable;
use crate::modify::{Load, Resources, Totals};
use crate::pending::Registered;
use crate::pg::executor::caller::Caller;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::{Slot, VarlenaColumns};
use crate::settings::{self, WriterKind};
use crate::stats::{Cause, Phase, Tracker};

/// If forced flushes average fewer rows than this, batching is slower than not.
const MIN_ROWS_PER_FLUSH: u64 = 4;
const FLUSHES_BEFORE_JUDGING: u64 = 1000;

pub struct Batcher<'q> {
    insert: ModifyTableState<'q>,
    rules: Rules<'q>,
    varlenas: VarlenaColumns,
    resources: Rc<Resources>,
    /// By each table's label. `None` for a table whose rows go to the server.
    routes: Vec<Option<Route>>,
    buffers: Registered<Buffers<'q>>,
    rows: u64,
    deferrable: Option<Deferrable<'q>>,
    /// Why all further rows go to the server.
    stopped_by: Option<Cause>,
}

#[derive(Clone, Copy)]
struct Route {
    leaf: usize,
    needs_formed_rows: bool,
}

impl<'q> Batcher<'q> {
    pub fn new(
        insert: ModifyTableState<'q>,
        rules: Rules<'q>,
        buffers: Registered<Buffers<'q>>,
        deferrable: Option<Deferrable<'q>>,
    ) -> Self {
        buffers.with(|buffers| buffers.caller = Some(Caller::of(insert)));
        Self {
            insert,
            rules,
            varlenas: VarlenaColumns::of(insert.root().table()),
            resources: Resources::new(),
            routes: Vec::new(),
            buffers,
            rows: 0,
            deferrable,
            stopped_by: None,
        }
    }

    /// Returns false to pass the row to the server, with nothing left buffered.
    #[inline]
    pub fn take(&mut self, row: &mut Slot<'_>, tracker: &mut Tracker) -> bool {
        let is_taken = if self.buffers.was_read() || self.stopped_by.is_some() {
            self.stop(tracker);
            false
        } else {
            self.route_and_insert(row, tracker)
        };
        let (memory, pages, forced_flushes) =
            self.buffers.with(|buffers| (buffers.memory(), buffers.pages, buffers.forced_flushes));
        tracker.advance(1, pages, memory);
        if memory > self.resources.memory_limit {
            self.buffers.with(Buffers::free_memory);
        }
        if forced_flushes > FLUSHES_BEFORE_JUDGING + self.rows / MIN_ROWS_PER_FLUSH {
            self.stopped_by = Some(Cause::SmallBatches);
        }
        if self.deferrable.is_some() && tracker.report.rows >= Deferrable::MIN_ROWS {
            self.defer_indexes();
        }
        self.insert.reset_row_memory();
        is_taken
    }

    /// The steps of `ExecInsert` up to the storing. The buffers are free meanwhile, so that a
    /// constraint that reads the table can have them stored.
    #[inline]
    fn route_and_insert(&mut self, row: &mut Slot<'_>, tracker: &mut Tracker) -> bool {
        let table = self.insert.route(row);
        let label = table.label().unwrap_or_else(|| self.add_route(table, tracker));
        let Some(route) = self.routes[label] else {
            // Its triggers may read any table, and come after those of earlier rows.
            self.buffers.with(Buffers::flush);
            return false;
        };
        // A constraint could edit or free an expanded value.
        let row = &mut if route.needs_formed_rows || row.has_expanded_value(&self.varlenas) {
            table.form(row)
        } else {
            table.adapt(row)
        };
        table.check_row_security(row);
        table.check_constraints(row);
        table.check_partition_bounds(row);
        // The first row shows up code that reads the table for every row. And a statement that
        // fails then leaves a dead row, as in stock, whose own tests rely on that.
        let is_due = self.rows == 0 || self.buffers.was_read();
        self.buffers.with_next_row(|buffers| {
            buffers.insert(route.leaf, row);
            if is_due {
                buffers.flush();
            }
        });
        self.insert.count_row();
        self.rows += 1;
        true
    }

    #[cold]
    fn add_route(&mut self, result: ResultRelInfo<'q>, tracker: &mut Tracker) -> usize {
        let table = result.table();
        let writer = if let Some(reason) = self.rules.obstacle_in(self.insert, result) {
            tracker.note(reason);
            None
        } else if settings::covers(table.format()) {
            tracker.use_writer(settings::WRITER.get());
            Some(settings::WRITER.get())
        } else {
            tracker.note(Cause::UncoveredPartition);
            Some(WriterKind::Single)
        };
        let route = writer.map(|writer| {
            let load = Load::of_kind(writer, table, self.insert.options(), self.resources.clone());
            self.buffers.add_partition(table.oid());
            Route {
                leaf: self
                    .buffers
                    .with(|buffers| buffers.add(Leaf::new(self.insert, result, load))),
                needs_formed_rows: result.has_stored_generated_columns()
                    || fallback::needs_formed_rows(result),
            }
        });
        result.set_label(self.routes.len());
        self.routes.push(route);
        self.routes.len() - 1
    }

    #[cold]
    fn stop(&mut self, tracker: &mut Tracker) {
        tracker.note(*self.stopped_by.get_or_insert(Cause::TableRead));
        self.deferrable = None;
        self.buffers.with(|buffers| {
            buffers.flush();
            buffers.resume_indexes();
        });
    }

    #[cold]
    fn defer_indexes(&mut self) {
        if let Some(deferrable) = self.deferrable.take()
            && !self.buffers.was_read()
        {
            self.buffers.with(|buffers| buffers.defer_indexes(deferrable));
        }
    }

    pub fn finish(&mut self, tracker: &mut Tracker) {
        self.buffers.with(|buffers| {
            buffers.flush();
            if let Some(deferred) = buffers.take_deferred() {
                tracker.advance(0, buffers.pages, 0);
                tracker.progress.set_phase(Phase::BuildingIndexes);
                tracker.report.deferred_indexes = deferred.build();
            }
        });
        if self.buffers.was_read() {
            tracker.note(Cause::TableRead);
        }
    }

    pub fn totals(&self) -> Totals {
        self.buffers.with(|buffers| buffers.totals())
    }
}
