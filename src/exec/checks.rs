//! The steps of `ExecInsert` before a row is stored: routing, generated columns, and checks.
//!
//! Defaults are part of the plan. The buffers are free during these steps, so that a constraint
//! that reads the table can have them stored.

use std::rc::Rc;

use super::buffers::Buffers;
use super::foreign_keys::ForeignKeys;
use super::leaf::Leaf;
use super::pending::Pending;
use crate::fallback::{self, InsertRules};
use crate::modify::{ChosenLoad, Resources};
use crate::pg::commands::copy_lines::ErrorContext;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::executor::route_cache::RouteCache;
use crate::pg::{InsertOptions, Relation, Slot, VarlenaColumns};
use crate::stats::Tracker;

pub struct Checks<'q> {
    pub insert: ModifyTableState<'q>,
    rules: InsertRules<'q>,
    router: RouteCache<'q>,
    options: InsertOptions,
    /// `None` outside COPY.
    errors: Option<Rc<ErrorContext<'q>>>,
    varlenas: VarlenaColumns,
    pub resources: Rc<Resources>,
    /// By each table's label. `None` for a table whose rows go to the server.
    routes: Vec<Option<Route>>,
}

#[derive(Clone, Copy)]
struct Route {
    leaf: usize,
    needs_formed_rows: bool,
}

/// A row that is ready to be stored.
pub struct CheckedRow<'a> {
    pub leaf: usize,
    pub table: Relation<'a>,
    pub row: Slot<'a>,
}

impl<'q> Checks<'q> {
    pub fn new(
        insert: ModifyTableState<'q>,
        rules: InsertRules<'q>,
        options: InsertOptions,
        errors: Option<Rc<ErrorContext<'q>>>,
    ) -> Self {
        let varlenas = VarlenaColumns::of(insert.root().table());
        Self {
            insert,
            rules,
            router: RouteCache::new(insert),
            options,
            errors,
            varlenas,
            resources: Resources::new(),
            routes: Vec::new(),
        }
    }

    pub fn is_for_copy(&self) -> bool {
        self.errors.is_some()
    }

    /// Returns `None`, having checked nothing, for a row that the server must insert.
    #[inline(always)]
    pub fn run<'a>(
        &mut self,
        row: &'a mut Slot<'_>,
        buffers: &Pending<Buffers<'q>>,
        tracker: &mut Tracker,
    ) -> Option<CheckedRow<'a>>
    where
        'q: 'a,
    {
        let table = self.router.route(row);
        let label = table.label().unwrap_or_else(|| self.add_route(table, buffers, tracker));
        let route = self.routes[label]?;
        // A constraint could edit or free an expanded value.
        let mut row = if route.needs_formed_rows || row.has_expanded_value(&self.varlenas) {
            table.form(row)
        } else {
            table.adapt(row)
        };
        table.check_row_security(&mut row);
        table.check_constraints(&mut row);
        table.check_partition_bounds(&mut row);
        Some(CheckedRow { leaf: route.leaf, table: table.table(), row })
    }

    #[cold]
    fn add_route(
        &mut self,
        result: ResultRelInfo<'q>,
        buffers: &Pending<Buffers<'q>>,
        tracker: &mut Tracker,
    ) -> usize {
        let writer = self.rules.writer_for(result).map_err(|reason| tracker.note(reason)).ok();
        let route = writer.map(|(writer, reason)| {
            let is_covered = reason.is_none();
            match reason {
                Some(reason) => tracker.note(reason),
                None => tracker.use_writer(writer),
            }
            let table = result.table();
            let load = ChosenLoad::begin(writer, table, self.options, self.resources.clone());
            buffers.add_partition(table.oid());
            let keys = foreign_keys_of(result, is_covered, buffers, tracker);
            let (leaf, reason) = Leaf::new(load, result, keys, is_covered, self.errors.clone());
            tracker.note_of_index(reason);
            Route {
                leaf: buffers.with(|buffers| buffers.add(leaf)),
                needs_formed_rows: result.has_stored_generated_columns()
                    || fallback::needs_formed_rows(result),
            }
        });
        result.set_label(self.routes.len());
        self.routes.push(route);
        self.routes.len() - 1
    }
}

/// The keys to batch. Once any partition queues triggers for every row, all do.
fn foreign_keys_of(
    result: ResultRelInfo<'_>,
    is_covered: bool,
    buffers: &Pending<Buffers<'_>>,
    tracker: &mut Tracker,
) -> Option<ForeignKeys> {
    let keys = if is_covered { fallback::for_foreign_keys(result) } else { Ok(Vec::new()) };
    let mut keys =
        keys.map_err(|reason| tracker.note_of_foreign_key(reason)).ok().and_then(ForeignKeys::new);
    let has_lost_keys = buffers.with(|buffers| match keys {
        Some(_) => buffers.orders_triggers() && keys.take().is_some(),
        None => {
            result.is_routed()
                && result.has_after_row_trigger()
                && buffers.start_ordering_triggers()
        }
    });
    if has_lost_keys {
        tracker.note_of_foreign_key(fallback::for_trigger_order());
    }
    keys
}
