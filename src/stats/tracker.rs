//! The figures of a running load.

use std::collections::BTreeSet;

use super::account::{Account, Mark};
use super::progress::{Phase, Progress};
use super::{Command, LoadStats, Report};
use crate::decide::{Reason, Verdict, pace};
use crate::modify::{Totals, WriterId};
use crate::pg::Oid;

/// A running load: its figures so far, and its entry in the progress view.
pub struct Tracker {
    pub stats: LoadStats,
    pub progress: Progress,
    account: Option<Account>,
    /// The indexes and the constraints that have been counted as batched.
    batched: BTreeSet<u32>,
}

impl Tracker {
    pub fn begin(table: Oid, command: Command, estimated_rows: Option<f64>) -> Self {
        let mut tracker = Self::unlisted(table, command, estimated_rows);
        tracker.progress = Progress::claim(&tracker.stats.table, command, estimated_rows);
        tracker
    }

    /// For a load whose rows are counted only when it has ended.
    pub fn unlisted(table: Oid, command: Command, estimated_rows: Option<f64>) -> Self {
        let stats = LoadStats::new(table, command);
        let account = Some(Account::open(&stats, estimated_rows));
        Self { stats, progress: Progress::join(None), account, batched: BTreeSet::new() }
    }

    /// For one process's part in the parallel load that has this [entry](Progress::index).
    pub fn join(entry: Option<usize>) -> Self {
        // The leader names the load.
        let (stats, progress) =
            (LoadStats::of_name(Default::default(), Command::default()), Progress::join(entry));
        Self { stats, progress, account: None, batched: BTreeSet::new() }
    }

    /// For a load that began earlier than its tracker.
    pub fn since(self, mark: Mark) -> Self {
        self.account.iter().for_each(|account| account.0.since.set(mark));
        self
    }

    /// For a load that may be one of several of this ModifyTable node, and that fail as one.
    pub fn of_node(self, node: usize) -> Self {
        self.account.iter().for_each(|account| account.0.node.set(Some(node)));
        self
    }

    /// Changes its figures, and those that a failure would leave.
    fn set(&mut self, change: impl Fn(&mut LoadStats)) {
        change(&mut self.stats);
        self.account.iter().for_each(|account| change(&mut account.0.stats.borrow_mut()));
    }

    pub fn add(&mut self, verdict: impl Into<Verdict>) {
        let verdict = verdict.into();
        if let Some(account) = &self.account {
            account.0.stats.borrow_mut().verdict.add(verdict.clone());
        }
        self.stats.verdict.add(verdict);
    }

    /// Records why rows took a slower path, if they did.
    pub fn note(&mut self, reason: impl Into<Option<Reason>>) {
        reason.into().into_iter().for_each(|reason| self.add(reason));
    }

    pub fn note_of_index(&mut self, index_reason: Option<Reason>) {
        self.stats.verdict.add(Verdict { index_reason, ..Verdict::default() });
    }

    pub fn count_batched_index(&mut self, index: Oid) {
        self.stats.batched_indexes += usize::from(self.batched.insert(index.to_u32()));
    }

    pub fn has_batched_index(&self, index: Oid) -> bool {
        self.batched.contains(&index.to_u32())
    }

    pub fn count_batched_foreign_key(&mut self, constraint: Oid) {
        self.stats.batched_foreign_keys += usize::from(self.batched.insert(constraint.to_u32()));
    }

    /// Names the writer for a failure's sake, in a load that otherwise does so as it ends.
    pub fn draft_writer(&self, writer: WriterId) {
        self.account
            .iter()
            .for_each(|account| account.0.stats.borrow_mut().verdict.writer = Some(writer));
    }

    pub fn use_workers(&mut self, count: usize) {
        self.set(|stats| stats.workers = count);
        self.progress.set_workers(count);
    }

    #[inline]
    pub fn count_rows(&mut self, rows: u64) {
        self.stats.totals.rows += rows;
        self.progress.set_rows(self.stats.totals.rows);
        if let Some(account) = &self.account {
            account.0.rows.set(self.stats.totals.rows);
        }
    }

    /// Records the whole pages written so far, and the memory held now.
    pub fn show_usage(&mut self, pages: u64, memory: usize) {
        self.set(|stats| {
            (stats.totals.pages, stats.peak_memory) = (pages, stats.peak_memory.max(memory));
        });
        self.progress.set(self.stats.totals.rows, pages);
    }

    /// Ends the load, given what its writers stored once batching had started.
    pub fn finish(mut self, batched: Totals) -> Report {
        if self.stats.verdict.reason.is_none() {
            self.note(pace::totals(self.stats.verdict.writer(), batched).err());
        }
        self.stats.totals = Totals { rows: self.stats.totals.rows, ..batched };
        self.into_report()
    }

    /// Ends a load that was left to the server, which stored so many rows.
    pub fn finish_unbatched(mut self, rows: u64) -> Report {
        self.stats.totals.rows = 0;
        self.count_rows(rows);
        self.finish(Totals::default())
    }

    /// Ends it with its figures as they stand.
    pub fn into_report(self) -> Report {
        let checks_keys = self.stats.batched_foreign_keys > 0;
        if checks_keys {
            self.progress.phase().set(Phase::CheckingForeignKeys);
        }
        Report {
            stats: self.stats,
            account: self.account,

            progress: checks_keys.then_some(self.progress),
        }
    }
}
