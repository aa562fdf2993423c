//! What users can see of loads: the last one, those that are running, and running totals.

mod cumulative;
mod progress;

use std::cell::RefCell;
use std::collections::BTreeSet;

pub use cumulative::{reset_totals, totals};
use progress::Progress;
pub use progress::{Phase, PhaseCell, running_loads};

use crate::backend;
use crate::fallback::{self, Reason};
use crate::modify::{Totals, WriterId};
use crate::pg::nodes::utility::IntoKind;
use crate::pg::{Oid, TableName};

const _: () = assert!(progress::WORDS + cumulative::WORDS <= crate::pg::sys::shared_memory::WORDS);

#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr, strum::IntoStaticStr)]
pub enum Command {
    #[strum(to_string = "CREATE TABLE AS")]
    CreateTableAs,
    #[strum(to_string = "SELECT INTO")]
    SelectInto,
    #[strum(to_string = "CREATE MATERIALIZED VIEW")]
    CreateView,
    #[strum(to_string = "REFRESH MATERIALIZED VIEW")]
    RefreshView,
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
    pub table: TableName,
    pub command: Command,
    /// The fastest writer that took part.
    pub writer: WriterId,
    /// Its rows are those of any path, the server's too.
    pub totals: Totals,
    pub workers: usize,
    /// The most memory that buffered rows took at once.
    pub peak_memory: usize,
    pub deferred_indexes: usize,
    /// Why some or all rows took a slower path.
    pub reason: Option<Reason>,
    pub batched_indexes: usize,
    pub batched_foreign_keys: usize,
    /// Why an index or a foreign key of a batched load was not batched itself.
    pub index_reason: Option<Reason>,
    pub foreign_key_reason: Option<Reason>,
    /// The rows of a COPY that our own code split into fields.
    pub parsed_rows: u64,
}

#[derive(Default)]
struct LastLoad(RefCell<Option<LoadStats>>);

impl LoadStats {
    /// Adds the rest of the same load.
    pub fn add(&mut self, later: Self) {
        let earlier = std::mem::replace(self, later);
        self.totals += earlier.totals;
        self.peak_memory = self.peak_memory.max(earlier.peak_memory);
        // The part with more rows speaks for both.
        if 2 * earlier.totals.rows > self.totals.rows {
            *self = Self { totals: self.totals, peak_memory: self.peak_memory, ..earlier };
        }
    }

    /// Makes it this connection's last load, and adds it to the totals.
    pub fn publish(self) {
        cumulative::count(self.reason.as_ref(), self.totals.rows);
        backend::of_session::<LastLoad>().0.replace(Some(self));
    }
}

pub fn last_load() -> Option<LoadStats> {
    backend::find::<LastLoad>()?.0.borrow().clone()
}

/// A running load: its figures so far, and its entry in the progress view.
pub struct Tracker {
    pub stats: LoadStats,
    pub progress: Progress,
    batched_indexes: BTreeSet<u32>,
}

impl Tracker {
    pub fn begin(table: TableName, command: Command, estimated_rows: Option<f64>) -> Self {
        Self::new(Progress::claim(&table, command, estimated_rows), table, command)
    }

    /// For a load that has ended already.
    pub fn afterwards(table: TableName, command: Command) -> Self {
        Self::new(Progress::join(None), table, command)
    }

    /// For one process's part in the parallel load that has this [entry](Progress::index).
    pub fn join(entry: Option<usize>) -> Self {
        // The leader names the load.
        Self::new(Progress::join(entry), TableName::default(), Command::Insert)
    }

    fn new(progress: Progress, table: TableName, command: Command) -> Self {
        let stats = LoadStats {
            table,
            command,
            writer: WriterId::SINGLE,
            totals: Totals::default(),
            workers: 0,
            peak_memory: 0,
            deferred_indexes: 0,
            reason: None,
            batched_indexes: 0,
            batched_foreign_keys: 0,
            index_reason: None,
            foreign_key_reason: None,
            parsed_rows: 0,
        };
        Self { stats, progress, batched_indexes: BTreeSet::new() }
    }

    /// Records why rows took a slower path, if they did. The first reason stands.
    pub fn note(&mut self, reason: impl Into<Option<Reason>>) {
        if self.stats.reason.is_none() {
            self.stats.reason = reason.into();
        }
    }

    pub fn note_of_index(&mut self, reason: Option<Reason>) {
        self.stats.index_reason = self.stats.index_reason.take().or(reason);
    }

    pub fn count_batched_index(&mut self, index: Oid) {
        self.stats.batched_indexes += usize::from(self.batched_indexes.insert(index.to_u32()));
    }

    pub fn has_batched_index(&self, index: Oid) -> bool {
        self.batched_indexes.contains(&index.to_u32())
    }

    pub fn note_of_foreign_key(&mut self, reason: Reason) {
        self.stats.foreign_key_reason.get_or_insert(reason);
    }

    /// Records that batching has started with `writer`.
    pub fn use_writer(&mut self, writer: WriterId) {
        if self.stats.writer != WriterId::PAGES {
            self.stats.writer = writer;
        }
        self.note(fallback::for_writer(writer));
    }

    pub fn use_threads(&mut self, count: usize) {
        self.stats.workers = count;
        self.progress.set_workers(count);
    }

    #[inline]
    pub fn count_rows(&mut self, rows: u64) {
        self.stats.totals.rows += rows;
        self.progress.set_rows(self.stats.totals.rows);
    }

    /// Records the whole pages written so far, and the memory held now.
    pub fn show_usage(&mut self, pages: u64, memory: usize) {
        self.stats.peak_memory = self.stats.peak_memory.max(memory);
        self.progress.set(self.stats.totals.rows, pages);
    }

    /// Ends the load, given what its writers stored once batching had started.
    pub fn finish(mut self, batched: Totals) -> LoadStats {
        self.note(fallback::for_totals(self.stats.writer, batched));
        LoadStats { totals: Totals { rows: self.stats.totals.rows, ..batched }, ..self.stats }
    }
}
