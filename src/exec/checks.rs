//! The steps of `ExecInsert` before a row is stored: routing, BEFORE triggers, generated columns,
//! and checks.
//!
//! Each is the server's own function, called in the server's order, and none is left out. Only
//! materializing the row is, where [nothing could tell](decide::needs_formed_rows).
//!
//! Defaults are part of the plan. The buffers are free during these steps, so that a trigger or
//! a constraint that reads the table can have them stored.

use std::rc::Rc;

use super::buffers::Buffers;
use super::leaf::Leaf;
use super::pending::Pending;
use super::route_cache::RouteCache;
use crate::decide::{self, Decided, LongKeys, Role};
use crate::index::Spool;
use crate::memory;
use crate::modify::{ChosenLoad, Resources};
use crate::pg::{
    ErrorContext, InsertOptions, ModifyTableState, Relation, ResultRelInfo, Slot, VarlenaColumns,
};
use crate::stats::Tracker;

pub struct Checks<'q> {
    pub insert: ModifyTableState<'q>,
    pub decided: Decided<'q>,
    router: RouteCache<'q>,
    options: InsertOptions,
    /// `None` outside COPY.
    errors: Option<Rc<ErrorContext<'q>>>,
    varlenas: VarlenaColumns,
    pub resources: Rc<Resources>,
    /// By each table's label. `None` for a table whose rows go to the server.
    routes: Vec<(ResultRelInfo<'q>, Option<Route>)>,
}

struct Route {
    leaf: usize,
    needs_formed_rows: bool,
    long_keys: LongKeys,
}

/// A row that is ready to be stored.
pub struct CheckedRow<'a> {
    pub leaf: usize,
    pub table: Relation<'a>,
    pub row: Slot<'a>,
    /// Its index entries must be made from this slot, and not from the stored row.
    pub has_long_key: bool,
}

pub enum Checked<'a, 'q> {
    Row(CheckedRow<'a>, ResultRelInfo<'q>),
    /// By a BEFORE trigger.
    Skipped,
    /// Nothing has been checked, and the server must insert it.
    NotOurs,
}

impl<'q> Checks<'q> {
    pub fn new(
        decided: Decided<'q>,
        options: InsertOptions,
        errors: Option<Rc<ErrorContext<'q>>>,
    ) -> Self {
        let insert = decided.statement.node;
        let varlenas = VarlenaColumns::of(insert.root().table());
        Self {
            insert,
            decided,
            router: RouteCache::new(insert),
            options,
            errors,
            varlenas,
            resources: Resources::new(),
            routes: Vec::new(),
        }
    }

    /// Those that rows have come for.
    pub fn tables(&self) -> impl Iterator<Item = ResultRelInfo<'q>> {
        self.routes.iter().map(|&(table, _)| table)
    }

    #[inline(always)]
    pub fn run<'a>(
        &mut self,
        row: &'a mut Slot<'_>,
        buffers: &Pending<Buffers<'q>>,
        tracker: &mut Tracker,
    ) -> Checked<'a, 'q>
    where
        'q: 'a,
    {
        let table = self.router.route(row);
        let label = table.label().unwrap_or_else(|| self.add_route(table, buffers, tracker));
        let Some(route) = &self.routes[label].1 else { return Checked::NotOurs };
        // A constraint could edit or free an expanded value.
        let is_formed = route.needs_formed_rows || row.has_expanded_value(&self.varlenas);
        if is_formed && table.has_before_row_trigger() && self.insert.has_unsent_foreign_rows() {
            return Checked::NotOurs;
        }
        let Some(mut row) = check_row(table, row, is_formed) else { return Checked::Skipped };
        let has_long_key = route.long_keys.are_in(&mut row);
        Checked::Row(
            CheckedRow { leaf: route.leaf, table: table.table(), row, has_long_key },
            table,
        )
    }

    #[cold]
    fn add_route(
        &mut self,
        result: ResultRelInfo<'q>,
        buffers: &Pending<Buffers<'q>>,
        tracker: &mut Tracker,
    ) -> usize {
        let decision = self.decided.table(result, Role::Insert);
        tracker.add(decision.verdict());
        let route = decision.writer.clone().ok().map(|writer| {
            let table = result.table();
            let load = ChosenLoad::begin(writer, table, self.options, self.resources.clone());
            buffers.add_partition(table.oid());
            let leaf =
                Leaf::new(load, result, (self.decided.clone(), decision), self.errors.clone());
            if leaf.has_triggers() || leaf.spool().is_some_and(Spool::reads_rows) {
                self.resources.bulk_state.keep_pages();
            }
            Route {
                leaf: buffers.with(|buffers| buffers.add(leaf)),
                needs_formed_rows: decide::needs_formed_rows(result),
                long_keys: LongKeys::of(result),
            }
        });
        result.set_label(Some(self.routes.len()));
        memory::push(&mut self.routes, (result, route));
        self.routes.len() - 1
    }
}

/// The steps for a row whose table is known. `None` if a BEFORE trigger skips it.
#[inline(always)]
pub fn check_row<'a>(
    table: ResultRelInfo<'_>,
    row: &'a mut Slot<'_>,
    is_formed: bool,
) -> Option<Slot<'a>> {
    let mut row = if is_formed { table.form(row)? } else { table.adapt(row) };
    table.check_new_row(&mut row);
    Some(row)
}
