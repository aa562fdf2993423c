//! CREATE TABLE AS, SELECT INTO, and CREATE and REFRESH MATERIALIZED VIEW.

use std::rc::Rc;

use super::unpublished;
use crate::am::held::{Held, Holding};
use crate::backend::{self, Hold};
use crate::exec::{Batching, Inserter};
use crate::modify::WriterId;
use crate::parallel::planning::Request;
use crate::parallel::{Leader, subcommits};
use crate::pg::executor::dest;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::receiver::Receiver;
use crate::pg::nodes::utility::{ExplainedCreateAs, UtilityStmt};
use crate::pg::{Format, InsertOptions, Relation, Slot};
use crate::stats::{self, Command, Tracker};
use crate::{fallback, settings};

/// The innermost command, which the executor cannot tell from its query.
struct Running {
    /// `None` if it is none of these.
    command: Option<Command>,
    /// The library was loaded too late for the utility hook to see it.
    is_late: bool,
}

fn describe(statement: UtilityStmt<'_>) -> (Running, Request) {
    let command = statement.into_kind().map(Command::from);
    let suits_workers =
        statement.runs_query() && statement.parallel_target().is_some_and(settings::covers);
    let running = Running { command, is_late: statement.source.is_none() };
    (running, Request::new(suits_workers, statement.source))
}

fn running_command() -> Option<Command> {
    backend::find::<Running>()?.command
}

pub fn around_utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let (running, request) = describe(statement);
    let command = running.command;
    let _holds = (Hold::new(running), Hold::new(request));
    match command {
        Some(command) => stats::around_command(command, run),
        None => run(),
    }
}

/// For the command that made the event trigger load the library. Its run, or an abort, ends this.
pub fn enter_late(statement: UtilityStmt<'_>) {
    if running_command().is_none() && statement.runs_query() {
        let (running, request) = describe(statement);
        backend::keep(running);
        backend::keep(request);
    }
}

pub(super) fn is_refreshing() -> bool {
    running_command() == Some(Command::RefreshView)
}

/// Runs a query that fills a table.
pub fn run(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    let command = running_command();
    if backend::find::<Running>().is_some_and(|running| running.is_late) {
        backend::take(|running: &Running| running.is_late);
        backend::take(Request::is_for_any_source);
    }
    dest::run_with_receiver(query, |table, options| begin(query, command, table, options), run);
}

fn begin<'q>(
    query: QueryDesc<'q>,
    command: Option<Command>,
    table: Relation<'q>,
    options: InsertOptions,
) -> Option<IntoTable<'q>> {
    let writer = WriterId::for_table(table);
    if writer.is_none() && !settings::covers(Format::Heap) {
        return None;
    }
    let command = command.unwrap_or(match table.replaces() {
        Some(_) => Command::RefreshView,
        None => Command::CreateTableAs,
    });
    let mut tracker = Tracker::begin(table.public_name(), command, Some(query.estimated_rows()));
    let obstacle = (writer.is_none().then(|| fallback::for_storage(table)))
        .or_else(|| fallback::for_table(table, options))
        .or_else(|| fallback::for_query(query));
    let options = with_freeze_setting(options);
    let load = if obstacle.is_none()
        && let Some(node) = Leader::node_of(query, table, &mut tracker)
    {
        Load::Parallel(Leader::begin(query, node, tracker, table, options))
    } else {
        let batching = Batching::new(writer.unwrap_or(WriterId::SINGLE), options);
        Load::Serial(Inserter::of_table(tracker, table, batching, obstacle))
    };
    Some(IntoTable { query, table, load, watch: Some(subcommits::Watch::begin()) })
}

fn with_freeze_setting(options: InsertOptions) -> InsertOptions {
    if settings::freezes_rows() { options.frozen() } else { options }
}

struct IntoTable<'q> {
    query: QueryDesc<'q>,
    table: Relation<'q>,
    load: Load<'q>,
    watch: Option<subcommits::Watch>,
}

enum Load<'q> {
    Serial(Inserter<'q>),
    Parallel(Leader<'q>),
    Ended,
}

impl Receiver for IntoTable<'_> {
    #[inline]
    fn receive(&mut self, row: &mut Slot<'_>) -> bool {
        match &mut self.load {
            Load::Serial(inserter) => inserter.insert(self.table, row),
            Load::Parallel(leader) => {
                leader.insert(self.table, row);
                true
            }
            Load::Ended => false,
        }
    }

    fn shutdown(&mut self) {
        self.watch.take().into_iter().for_each(subcommits::Watch::end);
        let load = match std::mem::replace(&mut self.load, Load::Ended) {
            Load::Serial(inserter) => inserter.finish(),
            Load::Parallel(leader) => leader.finish(self.table),
            Load::Ended => return,
        };
        unpublished::add(self.query, None, load, None, 0);
    }
}

/// EXPLAIN fires no event trigger, so as a connection's first command it loads the library only
/// when its query is already running. Its rows are then held by the access method.
pub fn begin_if_explained_unseen(table: Relation<'_>, options: InsertOptions) -> Option<Rc<Held>> {
    let unseen = running_command().is_none().then(|| ExplainedCreateAs::of(table))??;
    let holding = Holding::new(unseen.kind.into(), with_freeze_setting(options));
    Some(holding.begin(table, fallback::for_expressions(unseen.rewritten())))
}
