//! INSERT ... SELECT and multi-row VALUES.

use super::machine::Batcher;
use crate::decide::{self, Decided, Statement};
use crate::exec::pending::Scope;
use crate::exec::{Inserter, Watch};
use crate::parallel::Host;
use crate::pg::intercept::receiver::Next;
use crate::pg::intercept::write_node::WriteNode;
use crate::pg::{Relation, Slot};
use crate::stats::{LoadStats, Report, Tracker};

/// What must begin before the first row, though batching may never start.
pub struct Early<'q> {
    pub(super) watch: Option<Watch<'q>>,
    may_defer_indexes: bool,
    /// If the query may have workers.
    host: Option<Host<'q>>,
}

impl<'q> Early<'q> {
    /// Call once BEFORE STATEMENT triggers have run.
    #[inline]
    pub fn begin(statement: Statement<'q>) -> Self {
        let (node, root) = (statement.node, statement.node.root());
        let below = WriteNode::below(node).filter(|_| statement.obstacle().is_none());
        Self {
            watch: None,
            may_defer_indexes: decide::may_build_indexes(root.table())
                && statement.obstacle().is_none(),
            host: below.map(|it| Host::begin(it, Some(root.place_in_query()), node.options())),
        }
    }

    /// Indexes are deferred, and workers started, only for a table that no other code has touched.
    #[inline]
    pub fn must_hear_all(&self) -> bool {
        self.may_defer_indexes || self.host.is_some()
    }

    pub fn watch(&mut self, scope: &Scope<'q>, statement: Statement<'q>) {
        if self.watch.is_none() && statement.obstacle().is_none() {
            self.watch = Some(Watch::new(scope, statement.node));
        }
    }

    pub fn report(self, stats: &mut LoadStats) {
        self.host.into_iter().for_each(|host| host.report(stats));
    }
}

struct Inserts<'q> {
    table: Relation<'q>,
    inserter: Inserter<'q>,
    host: Option<Host<'q>>,
}

pub fn begin<'q>(
    decided: Decided<'q>,
    mut tracker: Box<Tracker>,
    early: &mut Early<'q>,
) -> Box<dyn Batcher + 'q> {
    let (root, watch) =
        (decided.statement.node.root(), early.watch.take().expect("it begins once"));
    if let Some(reason) = decided.waiting_inserts().and_then(Result::err).or_else(|| watch.reason())
    {
        tracker.note(reason);
        return tracker;
    }
    let inserter = Inserter::of_statement(*tracker, decided, watch, early.may_defer_indexes);
    let host = early.host.take().filter(|_| decide::workers::suits_parallel_mode(root));
    Box::new(Inserts { table: root.table(), inserter, host })
}

impl Batcher for Inserts<'_> {
    fn unseen_rows(&self) -> u64 {
        if self.inserter.is_stopped() { u64::MAX } else { 0 }
    }

    fn count_passed(&mut self, rows: u64) {
        self.inserter.tracker.count_rows(rows);
    }

    fn take(&mut self, row: &mut Slot<'_>) -> bool {
        let is_taken = self.inserter.insert(self.table, row);
        if let Some(host) = self.host.as_mut().filter(|_| is_taken) {
            host.take_rest(self.table, &mut self.inserter);
        }
        is_taken
    }

    fn next(&mut self) -> Next<'_> {
        self.inserter.next_returned().into()
    }

    fn complete(&mut self) {
        self.inserter.complete();
    }

    fn finish(self: Box<Self>) -> Report {
        let mut report = self.inserter.finish();
        self.host.into_iter().for_each(|host| host.report(&mut report.stats));
        report
    }
}
