//! CREATE TABLE AS, SELECT INTO, and CREATE and REFRESH MATERIALIZED VIEW.

use std::cell::Cell;

use super::parallel::{self, ParallelLoad};
use crate::modify::{Resources, TrackedLoad, obstacle_in, obstacle_in_query};
use crate::pg::executor::dest::{self, Sink};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::nodes::planner::SourceId;
use crate::pg::nodes::utility::{ExplainedFill, UtilityStmt};
use crate::pg::{InsertOptions, Relation, Slot};
use crate::settings;
use crate::stats::{Command, Tracker};
use crate::{am, fallback};

/// What the planner and the executor cannot tell of the command that they are running for.
#[derive(Clone, Copy)]
struct Announcement {
    command: Command,
    /// `None` if the library was loaded too late for the utility hook to see the command.
    source: Option<SourceId>,
    /// Until the command's query is planned, whether its workers could write.
    wants_parallel_plan: bool,
}

thread_local!(static CURRENT: Cell<Option<Announcement>> = const { Cell::new(None) });

fn announcement_of(statement: UtilityStmt<'_>) -> Option<Announcement> {
    Some(Announcement {
        command: statement.fill_kind()?.into(),
        source: statement.source,
        wants_parallel_plan: parallel::is_allowed()
            && statement.runs_query()
            && statement.parallel_target().is_some_and(settings::covers),
    })
}

pub fn around_utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let outer = CURRENT.replace(announcement_of(statement));
    scopeguard::defer!(CURRENT.set(outer));
    run();
}

/// For the command that made the event trigger load the library. Its run, or an abort, ends this.
pub fn announce_late(statement: UtilityStmt<'_>) {
    if CURRENT.get().is_none() && statement.runs_query() {
        CURRENT.set(announcement_of(statement));
    }
}

pub fn forget_late_announcement() {
    CURRENT.set(CURRENT.get().filter(|current| current.source.is_some()));
}

pub(super) fn is_refreshing() -> bool {
    CURRENT.get().is_some_and(|current| current.command == Command::RefreshView)
}

#[inline]
pub fn awaits_planner() -> bool {
    CURRENT.get().is_some_and(|current| current.wants_parallel_plan)
}

/// Whether the query that is about to be planned is the command's own, and could write in
/// parallel. True at most once for a command.
pub fn claim_planning(source: SourceId) -> bool {
    let own = CURRENT.get().filter(|current| {
        current.wants_parallel_plan && current.source.is_none_or(|own| own == source)
    });
    own.inspect(|&own| CURRENT.set(Some(Announcement { wants_parallel_plan: false, ..own })))
        .is_some()
}

/// Runs a query that fills a table.
pub fn run(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    let command = CURRENT.get().map(|current| current.command);
    forget_late_announcement();
    dest::run_with_sink(query, |table, options| begin(query, command, table, options), run);
}

fn begin<'q>(
    query: QueryDesc<'q>,
    command: Option<Command>,
    table: Relation<'_>,
    options: InsertOptions,
) -> Option<Fill<'q>> {
    if !settings::covers(table.format()) {
        return None;
    }
    let command = command.unwrap_or(match table.replaces() {
        Some(_) => Command::RefreshView,
        None => Command::CreateTableAs,
    });
    let mut tracker = Tracker::begin(table.public_name(), command, Some(query.estimated_rows()));
    let obstacle = obstacle_in(table, options).or_else(|| obstacle_in_query(query));
    let options = with_freeze_setting(options);
    if obstacle.is_none()
        && let Some(node) = parallel::node_of(query, table, &mut tracker)
    {
        return Some(Fill::Parallel(ParallelLoad::begin(query, node, tracker, table, options)));
    }
    let load = TrackedLoad::begin(tracker, table, options, Resources::new, obstacle);
    Some(Fill::Serial(query, load))
}

fn with_freeze_setting(options: InsertOptions) -> InsertOptions {
    if settings::FREEZE.get() { options.frozen() } else { options }
}

enum Fill<'q> {
    Serial(QueryDesc<'q>, TrackedLoad),
    Parallel(ParallelLoad<'q>),
}

impl Sink for Fill<'_> {
    #[inline]
    fn take(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        match self {
            Self::Serial(_, load) => load.offer(table, row),
            Self::Parallel(load) => {
                load.insert_large(table, row);
                true
            }
        }
    }

    fn finish(self, table: Relation<'_>) {
        let (query, report) = match self {
            Self::Serial(query, load) => (query, load.finish()),
            Self::Parallel(load) => (load.query, load.finish(table)),
        };
        query.after_success(|| report.publish());
    }
}

/// EXPLAIN fires no event trigger, so as a connection's first command it loads the library only
/// when its query is already running. Its rows are then held by the access method.
pub fn begin_if_explained_unseen(table: Relation<'_>, options: InsertOptions) -> bool {
    let unseen = CURRENT.get().is_none().then(|| ExplainedFill::of(table)).flatten();
    unseen
        .map(|fill| {
            am::begin(
                table,
                with_freeze_setting(options),
                fill.kind.into(),
                fallback::volatile_function(fallback::Search::expressions(fill.rewritten())),
            )
        })
        .is_some()
}
