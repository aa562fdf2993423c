//! The steps of `ExecInsert` before a row is stored: routing, BEFORE triggers, generated columns,
//! and checks.
//!
//! Defaults are part of the plan. The buffers are free during these steps, so that a trigger or
//! a constraint that reads the table can have them stored.

use std::rc::Rc;

use super::buffers::Buffers;
use super::foreign_keys::ForeignKeys;
use super::leaf::Leaf;
use super::pending::Pending;
use crate::fallback::{self, InsertRules, Returning};
use crate::modify::{ChosenLoad, Resources};
use crate::pg::commands::copy_lines::ErrorContext;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::executor::route_cache::RouteCache;
use crate::pg::executor::triggers::Events;
use crate::pg::{InsertOptions, Relation, ServerText, Slot, VarlenaColumns};
use crate::stats::Tracker;

pub struct Checks<'q> {
    pub insert: ModifyTableState<'q>,
    pub rules: InsertRules<'q>,
    router: RouteCache<'q>,
    options: InsertOptions,
    /// `None` outside COPY.
    errors: Option<Rc<ErrorContext<'q>>>,
    varlenas: VarlenaColumns,
    pub resources: Rc<Resources>,
    /// By each table's label. `None` for a table whose rows go to the server.
    routes: Vec<(ResultRelInfo<'q>, Option<Route>)>,
    /// An AFTER ROW trigger of any of them that is not a foreign key's.
    pub user_trigger: Option<ServerText>,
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

pub enum Checked<'a, 'q> {
    Row(CheckedRow<'a>, ResultRelInfo<'q>),
    /// By a BEFORE trigger.
    Skipped,
    /// Nothing has been checked, and the server must insert it.
    NotOurs,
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
            user_trigger: None,
        }
    }

    /// Those that rows have come for.
    pub fn tables(&self) -> impl Iterator<Item = ResultRelInfo<'q>> {
        self.routes.iter().map(|&(table, _)| table)
    }

    /// By its label, a table whose rows are ours, with its leaf.
    pub fn table(&self, label: usize) -> Option<(ResultRelInfo<'q>, usize)> {
        let (table, route) = self.routes[label];
        Some((table, route?.leaf))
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
        let Some(route) = self.routes[label].1 else { return Checked::NotOurs };
        // A constraint could edit or free an expanded value.
        let is_formed = route.needs_formed_rows || row.has_expanded_value(&self.varlenas);
        if is_formed && table.has_before_row_trigger() && self.insert.has_unsent_foreign_rows() {
            return Checked::NotOurs;
        }
        let Some(row) = check_row(table, row, is_formed) else { return Checked::Skipped };
        Checked::Row(CheckedRow { leaf: route.leaf, table: table.table(), row }, table)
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
            let batches_keys = is_covered && !self.rules.checks_keys_last;
            let own = result.after_row_triggers(Events::INSERT).find(|it| !it.is_referential);
            self.user_trigger = self.user_trigger.take().or(own.map(|trigger| trigger.name));
            let keys = foreign_keys_of(result, batches_keys, &self.user_trigger, buffers, tracker);
            let (mut leaf, reason) = Leaf::new(load, result, keys, is_covered, self.errors.clone());
            if self.rules.returning == Returning::OnceStored {
                leaf.remember_places();
            }
            tracker.note_of_index(reason);
            Route {
                leaf: buffers.with(|buffers| buffers.add(leaf)),
                needs_formed_rows: fallback::needs_formed_rows(result),
            }
        });
        result.set_label(Some(self.routes.len()));
        self.routes.push((result, route));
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

/// The keys to batch. Once any partition queues triggers for every row, all do.
fn foreign_keys_of(
    result: ResultRelInfo<'_>,
    may_batch: bool,
    user_trigger: &Option<ServerText>,
    buffers: &Pending<Buffers<'_>>,
    tracker: &mut Tracker,
) -> Option<ForeignKeys> {
    let keys = if may_batch { fallback::for_foreign_keys(result) } else { Ok(Vec::new()) };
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
        tracker.note_of_foreign_key(fallback::for_trigger_order(user_trigger.clone()));
    }
    keys
}
