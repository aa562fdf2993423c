//! What users can see of loads: the last one, the running ones, the recent ones, and totals.

mod account;
mod cumulative;
pub mod deferred_checks;
pub mod history;
mod log;
mod progress;
pub mod status;
mod tracker;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use account::Account;
pub use account::{
    Mark, after_transaction, around_builds, around_command, count_built_index,
    count_refreshed_rows, is_loading, settle,
};
pub use cumulative::{count_single_row, forget_database, reset_totals, totals};
pub use progress::{CascadeCell, Phase, PhaseCell, running_loads};
pub use tracker::Tracker;

use crate::backend;
use crate::decide::{Reason, Verdict};
use crate::modify::Totals;
use crate::pg::nodes::utility::IntoKind;

use crate::pg::{Oid, Operation, TableName, session};

const _: () = assert!(progress::WORDS + cumulative::WORDS <= crate::pg::sys::shared_memory::WORDS);

#[derive(Clone, Copy, Default, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr)]
pub enum Command {
    #[strum(to_string = "CREATE TABLE AS")]
    CreateTableAs,
    #[strum(to_string = "SELECT INTO")]
    SelectInto,
    #[strum(to_string = "CREATE MATERIALIZED VIEW")]
    CreateView,
    #[strum(to_string = "REFRESH MATERIALIZED VIEW")]
    RefreshView,
    #[default]
    #[strum(to_string = "INSERT")]
    Insert,
    #[strum(to_string = "ALTER TABLE")]
    Rewrite,
    #[strum(to_string = "COPY")]
    Copy,
    #[strum(to_string = "LOGICAL APPLY")]
    Apply,
    #[strum(to_string = "UPDATE")]
    Update,
    #[strum(to_string = "MERGE")]
    Merge,
    #[strum(to_string = "DELETE")]
    Delete,
    #[strum(to_string = "CREATE INDEX")]
    CreateIndex,
    #[strum(to_string = "REINDEX")]
    Reindex,
}

impl Command {
    /// A build has a row in the history, but stores no row. So the totals and `last_load` leave it out.
    fn is_load(self) -> bool {
        !matches!(self, Self::CreateIndex | Self::Reindex)
    }
}

impl From<Operation> for Command {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Insert | Operation::Upsert => Self::Insert,
            Operation::Update => Self::Update,
            Operation::Merge => Self::Merge,
            Operation::Delete => Self::Delete,
        }
    }
}

impl From<IntoKind> for Command {
    fn from(kind: IntoKind) -> Self {
        match kind {
            IntoKind::CreateTableAs => Self::CreateTableAs,
            IntoKind::SelectInto => Self::SelectInto,
            IntoKind::CreateView => Self::CreateView,
            IntoKind::RefreshView => Self::RefreshView,
        }
    }
}

/// A row of `bulkheap.last_load`.
#[derive(Clone)]
pub struct LoadStats {
    pub table: Rc<TableName>,
    pub command: Command,
    pub verdict: Verdict,
    /// Its rows are those of any path, the server's too.
    pub totals: Totals,
    pub workers: usize,
    /// The most memory that buffered rows took at once, plus the most that waiting entries took.
    pub peak_memory: usize,
    pub deferred_indexes: usize,
    /// The B-trees that our own code has built.
    pub built_indexes: usize,
    pub batched_indexes: usize,
    pub batched_foreign_keys: usize,
    /// The rows of a COPY, or a subscription's changes, that our own code split into fields.
    pub parsed_rows: u64,
    /// Those that foreign keys' actions have deleted or updated.
    pub cascaded_rows: u64,
    /// Its table has a deferrable trigger.
    pub may_defer_checks: bool,
}

/// What users will see of a load that has ended, once it is published.
pub struct Report {
    pub stats: LoadStats,
    /// `None` for a [small](Self::small) write, which is only for `last_load` and the totals.
    account: Option<Account>,

    /// Its entry in the progress view, while the statement's triggers check its foreign keys.
    progress: Option<progress::Progress>,
}

#[derive(Default)]
struct LastLoad(RefCell<Option<LoadStats>>);

/// An apply worker's rows in this transaction, by each table's name.
#[derive(Default)]
struct Published(RefCell<HashMap<Vec<u8>, u64>>);

fn name_of(table: Oid) -> Rc<TableName> {
    backend::cached(table, || Rc::new(TableName::of(table)))
}

impl LoadStats {
    fn new(table: Oid, command: Command) -> Self {
        Self::of_name(name_of(table), command)
    }

    fn of_name(table: Rc<TableName>, command: Command) -> Self {
        let (verdict, totals) = Default::default();
        Self {
            table,
            command,
            verdict,
            totals,
            workers: 0,
            peak_memory: 0,
            deferred_indexes: 0,
            built_indexes: 0,
            batched_indexes: 0,
            batched_foreign_keys: 0,
            parsed_rows: 0,
            cascaded_rows: 0,
            may_defer_checks: false,
        }
    }
    /// What `bulkheap.min_rows` and `bulkheap.log_min_rows` are compared with.
    pub fn all_rows(&self) -> u64 {
        self.totals.rows + self.cascaded_rows
    }

    /// Adds the rest of the same load.
    pub fn add(&mut self, later: Self) {
        let earlier = std::mem::replace(self, later);
        self.totals += earlier.totals;
        self.parsed_rows += earlier.parsed_rows;
        self.peak_memory = self.peak_memory.max(earlier.peak_memory);
        // The part with more rows speaks for both.
        if 2 * earlier.totals.rows > self.totals.rows {
            let Self { totals, parsed_rows, peak_memory, .. } = *self;
            *self = Self { totals, parsed_rows, peak_memory, ..earlier };
        }
    }
}

impl Report {
    /// For a write with too few rows for the history or the log. It costs little.
    pub fn small(table: Oid, command: Command, rows: u64, reason: Reason) -> Self {
        let mut stats = LoadStats::new(table, command);
        (stats.totals.rows, stats.verdict.reason) = (rows, Some(reason));
        Self { stats, account: None, progress: None }
    }

    /// For a write whose foreign keys' actions may make it large, however few its own rows are.
    pub fn follow_cascades(&mut self, since: Mark) -> CascadeCell {
        if self.account.is_none() {
            self.account.insert(Account::open(&self.stats, None)).0.since.set(since);
        }
        let progress = self.progress.take().filter(|it| it.index().is_some());
        let progress = progress.unwrap_or_else(|| {
            progress::Progress::claim(&self.stats.table, self.stats.command, None)
        });
        progress.set_rows(self.stats.totals.rows);
        progress.phase().set(Phase::CheckingForeignKeys);
        self.progress.insert(progress).cascades()
    }

    /// Makes it this connection's last load, and adds it to the totals, the history and the log.
    pub fn publish(self) {
        let Self { stats, account, .. } = self;
        if session::is_apply_worker() {
            let published = backend::of_transaction::<Published>();
            *published.0.borrow_mut().entry(stats.table.qualified().0).or_default() +=
                stats.totals.rows;
        }
        match account {
            Some(account) => account.close(&stats),
            None => cumulative::count_load(&stats),
        }
        if stats.command.is_load() {
            set_last_load(Some(stats));
        }
    }
}

pub fn last_load() -> Option<LoadStats> {
    backend::find::<LastLoad>()?.0.borrow().clone()
}

fn set_last_load(stats: Option<LoadStats>) {
    backend::of_session::<LastLoad>().0.replace(stats);
}

/// How many rows of a table an apply worker has reported in this transaction.
pub fn published_rows(table: Oid) -> u64 {
    let rows =
        |published: &Published| published.0.borrow().get(&name_of(table).qualified().0).copied();
    backend::find::<Published>().and_then(|published| rows(&published)).unwrap_or(0)
}
