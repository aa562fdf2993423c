//! What users can see of loads: the last one, those that are running, and running totals.

mod cumulative;
mod progress;
mod reason;

use std::cell::RefCell;

pub use cumulative::{reset_totals, totals};
pub use progress::{Phase, Progress, release_progress_entries, running_loads};
pub use reason::{Cause, Reason};

use crate::pg::TableName;
use crate::pg::nodes::utility::FillKind;
use crate::settings::WriterKind;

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
}

impl From<FillKind> for Command {
    fn from(kind: FillKind) -> Self {
        match kind {
            FillKind::CreateTableAs => Self::CreateTableAs,
            FillKind::SelectInto => Self::SelectInto,
            FillKind::CreateView => Self::CreateView,
            FillKind::RefreshView => Self::RefreshView,
        }
    }
}

/// The account of one load.
#[derive(Clone)]
pub struct Report {
    pub table: TableName,
    pub command: Command,
    /// The fastest writer that took part.
    pub writer: WriterKind,
    pub rows: u64,
    pub pages: u64,
    pub flushes: u64,
    pub workers: usize,
    /// The most memory that buffered rows took at once.
    pub peak_memory: usize,
    pub deferred_indexes: usize,
    /// Why some or all rows took a slower path.
    pub reason: Option<Reason>,
}

thread_local!(static LAST_LOAD: RefCell<Option<Report>> = const { RefCell::new(None) });

impl Report {
    /// Makes it this connection's last load, and adds it to the totals.
    pub fn publish(self) {
        cumulative::count(self.reason.as_ref().map(|reason| reason.cause), self.rows);
        LAST_LOAD.set(Some(self));
    }
}

pub fn last_load() -> Option<Report> {
    LAST_LOAD.with_borrow(Clone::clone)
}

/// A running load: its report so far, and its entry in the progress view.
pub struct Tracker {
    pub report: Report,
    pub progress: Progress,
}

impl Tracker {
    pub fn begin(table: TableName, command: Command, estimated_rows: Option<f64>) -> Self {
        let progress = Progress::claim(&table, command, estimated_rows);
        let report = Report {
            table,
            command,
            writer: WriterKind::Single,
            rows: 0,
            pages: 0,
            flushes: 0,
            workers: 0,
            peak_memory: 0,
            deferred_indexes: 0,
            reason: None,
        };
        Self { report, progress }
    }

    /// Records why rows took a slower path. The first reason stands.
    pub fn note(&mut self, reason: impl Into<Reason>) {
        self.report.reason.get_or_insert_with(|| reason.into());
    }

    /// Records that batching has started with `writer`.
    pub fn use_writer(&mut self, writer: WriterKind) {
        self.report.writer = writer;
        if writer != WriterKind::Pages {
            self.note(Cause::WriterSetting);
        }
    }

    /// Counts rows, and records the whole pages written and the memory held so far.
    #[inline]
    pub fn advance(&mut self, rows: u64, pages: u64, memory: usize) {
        self.report.rows += rows;
        self.report.peak_memory = self.report.peak_memory.max(memory);
        self.progress.set(self.report.rows, pages);
    }

    /// Ends the load. `large_rows` were too large for the batch that they came in.
    pub fn finish(mut self, pages: u64, flushes: u64, large_rows: u64) -> Report {
        if self.report.writer == WriterKind::Single {
            self.note(Cause::FewRows);
        } else if large_rows > 0 {
            self.note(Cause::LargeRows);
        }
        Report { pages, flushes, ..self.report }
    }
}
