//! CREATE TABLE AS, SELECT INTO, and CREATE and REFRESH MATERIALIZED VIEW.

use std::rc::Rc;

use super::unpublished;
use crate::am::held::{Held, Holding};

use crate::exec::pending::{self, Scope};
use crate::exec::{Batching, Inserter};
use crate::modify::WriterId;
use crate::parallel::{Host, Leader};
use crate::pg::intercept::dest;
use crate::pg::intercept::receiver::Receiver;
use crate::pg::intercept::write_node::WriteNode;
use crate::pg::nodes::utility;
use crate::pg::{Format, InsertOptions, QueryDesc, Relation, Slot};
use crate::stats::{Command, Tracker};
use crate::{decide, settings};

fn running_command() -> Option<Command> {
    super::utility::running().filter(|&command| command != Command::Rewrite)
}

/// Runs a query that fills a table.
pub fn run(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    // The utility hook has not seen a command whose event trigger has loaded the library.
    let command = running_command().or_else(|| utility::clients_into_kind().map(Command::from));
    pending::scope(|scope| {
        dest::run_with_receiver(
            query,
            |table, options| begin(scope, query, command, table, options),
            run,
        );
    });
}

fn begin<'q>(
    scope: &Scope<'q>,
    query: QueryDesc<'q>,
    command: Option<Command>,
    table: Relation<'q>,
    options: InsertOptions,
) -> Option<IntoTable<'q>> {
    if WriterId::for_table(table).is_none() && !settings::covers(Format::Heap) {
        return None;
    }
    let command = command.unwrap_or(match table.replaces() {
        Some(_) => Command::RefreshView,
        None => Command::CreateTableAs,
    });
    let mut tracker = Tracker::begin(table.public_oid(), command, Some(query.estimated_rows()));
    let writer = decide::new_table(query, decide::writer_of(table, options));
    let options = with_freeze_setting(options);
    let node = WriteNode::of(query).filter(|_| matches!(writer, Ok(WriterId::PAGES)));
    if let Some(node) = node.filter(|node| !node.keeps_order) {
        match decide::workers::may_write(table) {
            Err(reason) => tracker.note(reason),
            Ok(()) => {
                let filling =
                    Filling::Parallel(Leader::begin(query, node, tracker, table, options));
                return Some(IntoTable { query, table, filling });
            }
        }
    }
    let host = node.filter(|node| node.keeps_order).map(|node| Host::begin(node, None, options));
    let batching = Batching {
        is_interleaved: query.has_modifying_cte(),
        ..Batching::new(writer.clone().unwrap_or(WriterId::SINGLE), options)
    };
    let filling = Filling::InOrder(
        Inserter::of_table(scope, tracker, table, batching, writer.map(drop)),
        host,
    );
    Some(IntoTable { query, table, filling })
}

fn with_freeze_setting(options: InsertOptions) -> InsertOptions {
    if settings::FREEZE_ROWS.get() { options.frozen() } else { options }
}

struct IntoTable<'q> {
    query: QueryDesc<'q>,
    table: Relation<'q>,
    filling: Filling<'q>,
}

enum Filling<'q> {
    InOrder(Inserter<'q>, Option<Host<'q>>),
    Parallel(Leader<'q>),
    Ended,
}

impl Receiver for IntoTable<'_> {
    #[inline]
    fn receive(&mut self, row: &mut Slot<'_>) -> bool {
        match &mut self.filling {
            Filling::InOrder(inserter, host) => {
                let is_taken = inserter.insert(self.table, row);
                if let Some(host) = host.as_mut().filter(|_| is_taken) {
                    host.take_rest(self.table, inserter);
                }
                is_taken
            }
            Filling::Parallel(leader) => {
                leader.insert(self.table, row);
                true
            }
            Filling::Ended => false,
        }
    }

    fn shutdown(&mut self) {
        let load = match std::mem::replace(&mut self.filling, Filling::Ended) {
            Filling::InOrder(inserter, host) => {
                let mut load = inserter.finish();
                if let Some(host) = host {
                    self.query.count_rows(host.rows);
                    host.report(&mut load.stats);
                }
                load
            }
            Filling::Parallel(leader) => leader.finish(self.table),
            Filling::Ended => return,
        };
        unpublished::add(self.query, None, load, 0);
    }
}

/// EXPLAIN fires no event trigger, so as a connection's first command it loads the library only
/// when its query is already running. Its rows are then held by the access method.
pub fn begin_if_explained_unseen(table: Relation<'_>, options: InsertOptions) -> Option<Rc<Held>> {
    let (kind, query) =
        running_command().is_none().then(|| utility::explained_create_as(table))??;
    let holding = Holding::new(kind.into(), with_freeze_setting(options));
    Some(holding.begin(table, decide::held::unseen_query(query)))
}
