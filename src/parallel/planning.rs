//! Getting a plan in which each process can write.

use std::cell::Cell;

use crate::backend::{self, Hold};
use crate::fallback;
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
struct Planning {
    is_requested: bool,
    /// Also where stock would use none.
    may_add_workers: bool,
}

#[inline]
pub fn watches_planner() -> bool {
    backend::find::<Request>().is_some_and(|request| request.is_open.get())
        || backend::has::<Planning>()
}

pub fn around_planner(source: SourceId, query: Option<Node<'_>>, run: &mut dyn FnMut()) {
    let is_requested = backend::find::<Request>().is_some_and(|request| {
        request.source.is_none_or(|own| own == source) && request.is_open.replace(false)
    });
    let may_add_workers = is_requested && fallback::may_plan_workers(query);
    let _planning = Hold::new(Planning { is_requested, may_add_workers });
    run();
}

pub fn add_path(stage: FinalStage<'_>) {
    if let Some(planning) = backend::find::<Planning>().filter(|planning| planning.is_requested)
        && fallback::suits_workers(&stage)
    {
        stage.write_below_gathers();
        if planning.may_add_workers {
            stage.offer_parallel_write();
        }
    }
}
