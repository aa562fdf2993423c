//! Getting a plan in which each process can write.

use std::cell::Cell;

use crate::backend::{self, Hold};
use crate::fallback;
use crate::fallback::parallel_insert::{self, Workers};
use crate::pg::Oid;
use crate::pg::nodes::insert_query::InsertQuery;
use crate::pg::nodes::planner::{FinalStage, SourceId};
use crate::pg::nodes::tree::Node;

/// A command's wish for such a plan. The innermost command's counts.
pub struct Request {
    /// Until its query is planned, whether workers could write its rows.
    is_open: Cell<bool>,
    /// `None` for whichever query is planned next.
    source: Option<SourceId>,
}

impl Request {
    pub fn new(is_wanted: bool, source: Option<SourceId>) -> Self {
        Self { is_open: Cell::new(is_wanted && fallback::may_use_workers()), source }
    }

    pub fn is_for_any_source(&self) -> bool {
        self.source.is_none()
    }
}

/// A run of the planner, which can call functions that plan other queries.
#[derive(Default)]
struct Planning {
    may_write: bool,
    /// Also where stock would use none.
    may_add_workers: Cell<bool>,
    is_parallel_insert: Cell<bool>,
}

#[inline]
pub fn watches_planner() -> bool {
    backend::has::<Request>() || backend::has::<Planning>()
}

pub fn around_insert(query: InsertQuery<'_>, run: &mut dyn FnMut()) {
    let workers = parallel_insert::for_planning(query);
    let (may_write, is_parallel_insert) = (workers == Workers::Write, workers > Workers::None);
    let _planning = (is_parallel_insert || watches_planner()).then(|| {
        let (may_add_workers, is_parallel_insert) = (may_write.into(), is_parallel_insert.into());
        Hold::new(Planning { may_write, may_add_workers, is_parallel_insert })
    });
    run();
}

pub fn plans_workers() -> bool {
    backend::find::<Planning>().is_some_and(|planning| planning.is_parallel_insert.get())
}

/// Only the planner knows which partitions a query reads.
pub fn table_found(table: Oid) -> Option<bool> {
    let planning = backend::find::<Planning>()?;
    let was_parallel_insert = planning.is_parallel_insert.get();
    if (was_parallel_insert || planning.may_add_workers.get()) && fallback::rules_out_workers(table)
    {
        planning.may_add_workers.set(false);
        planning.is_parallel_insert.set(false);
    }
    was_parallel_insert.then(|| planning.is_parallel_insert.get())
}

pub fn around_planner(source: SourceId, query: Option<Node<'_>>, run: &mut dyn FnMut()) {
    let is_requested = backend::find::<Request>().is_some_and(|request| {
        request.source.is_none_or(|own| own == source) && request.is_open.replace(false)
    });
    let may_add_workers = (is_requested && fallback::may_plan_workers(query)).into();
    let _planning =
        Hold::new(Planning { may_write: is_requested, may_add_workers, ..Planning::default() });
    run();
}

pub fn add_path(stage: FinalStage<'_>) {
    if let Some(planning) = backend::find::<Planning>().filter(|planning| planning.may_write)
        && fallback::suits_workers(&stage)
    {
        stage.write_below_gathers();
        if planning.may_add_workers.get() {
            stage.offer_parallel_write();
        }
    }
}
