//! What became of each load: its time, its WAL, and whether it lasted.
//!
//! A load's account is open from its start to the end of its statement. An abort finds those that are
//! still open, even in a backend that is told to exit.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::history::{self, Outcome};
use super::{Command, LoadStats, cumulative, deferred_checks, log};
use crate::backend::{self, Hold};
use crate::decide::Kind;
use crate::pg::{Oid, TableName, session, xact};
use crate::{memory, settings};

/// Taking less from the system again would cost the next load more than it is worth.
const MIN_GIVEN_BACK: usize = 1 << 20;

/// How far this backend had come at some moment.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    /// Microseconds since PostgreSQL's epoch.
    time: i64,
    wal_bytes: u64,
}

impl Mark {
    #[inline]
    pub fn now() -> Self {
        Self { time: session::clock(), wal_bytes: session::wal_usage().wal_bytes }
    }

    /// The start of this transaction, for a mark that was made as the one before it ended.
    pub fn at_transaction_start(self) -> Self {
        Self { time: xact::start(), ..self }
    }

    pub(super) fn not_before(self, time: i64) -> Self {
        Self { time: self.time.max(time), ..self }
    }

    pub(super) fn cost_until(self, end: Mark) -> Cost {
        Cost {
            started: self.time,
            microseconds: (end.time - self.time).max(0),
            wal_bytes: end.wal_bytes - self.wal_bytes,
        }
    }
}

/// What a load took.
#[derive(Clone, Copy)]
pub struct Cost {
    pub started: i64,
    pub microseconds: i64,
    pub wal_bytes: u64,
}

/// All that is known of a load if it fails.
pub(super) struct Draft {
    pub stats: RefCell<LoadStats>,
    pub rows: Cell<u64>,
    pub since: Cell<Mark>,
    pub node: Cell<Option<usize>>,
    /// The planner did not expect it to stay below `bulkheap.min_rows`.
    may_be_large: bool,
    query_id: i64,
    subtransaction: u32,
}

#[derive(Default)]
struct Ledger {
    open: RefCell<Vec<Rc<Draft>>>,
    /// The subtransaction and the history's id of each load that has yet to be committed.
    undecided: RefCell<VecDeque<(u32, u64)>>,
    /// A large load has run in this transaction, or has failed.
    may_hold_memory: Cell<bool>,
}

/// Dropping it leaves no trace of the load, unless an error does that.
pub struct Account(pub(super) Rc<Draft>);

/// A command that goes on after its loads, as a rewrite goes on to build indexes.
struct Running {
    command: Command,
    /// The end of its latest load.
    since: Cell<Mark>,
    /// That load. The rest of the command is counted with it, unless another follows.
    latest: Cell<Option<(Account, LoadStats)>>,
}

/// A load that is building its table's indexes, and how many of those builds have been ours.
struct Building(Rc<TableName>, Cell<usize>);

/// Counts the builds in `run` towards a load.
pub fn around_builds<T>(stats: &mut LoadStats, run: impl FnOnce() -> T) -> T {
    let _building = Hold::new(Building(stats.table.clone(), Cell::new(0)));
    let result = run();
    stats.built_indexes += backend::find::<Building>().map_or(0, |it| it.1.get());
    result
}

/// Shows `work` the figures of the command's latest load, if that was into this table.
fn with_latest_load(table: &TableName, work: impl FnOnce(&mut LoadStats)) -> Option<()> {
    let running = backend::find::<Running>()?;
    let mut latest = running.latest.take();
    let result = latest.as_mut().filter(|it| *it.1.table == *table).map(|it| work(&mut it.1));
    running.latest.set(latest);
    result
}

fn building(table: &TableName) -> Option<Rc<Building>> {
    backend::find::<Building>().filter(|it| *it.0 == *table)
}

/// Whether a build on this table is part of a load, and is reported with that.
pub fn is_loading(table: Oid) -> bool {
    let name = super::name_of(table);
    building(&name).is_some() || with_latest_load(&name, |_| ()).is_some()
}

/// Counts such a build as ours.
pub fn count_built_index(table: Oid) {
    let name = super::name_of(table);
    match building(&name) {
        Some(building) => building.1.update(|count| count + 1),
        None => {
            _ = with_latest_load(&name, |stats| {
                stats.built_indexes += 1;
                super::set_last_load(Some(stats.clone()));
            })
        }
    }
}

fn running(command: Command) -> Option<Rc<Running>> {
    backend::find::<Running>().filter(|running| running.command == command)
}

/// Counts all the time and WAL of `run` towards its loads.
pub fn around_command(command: Command, run: &mut dyn FnMut()) {
    let since = Cell::new(Mark::now());
    let _running = Hold::new(Running { command, since, latest: Cell::new(None) });
    let before = super::last_load();
    scopeguard::defer_on_unwind!(super::set_last_load(before));
    run();
    if let Some((account, stats)) = running(command).and_then(|running| running.latest.take()) {
        account.record(&stats, Mark::now());
    }
}

/// REFRESH CONCURRENTLY fills a temporary table, and then changes the view's rows where those differ.
/// Only the changes are its load.
pub fn count_refreshed_rows(rows: u64) {
    let Some(running) = running(Command::RefreshView) else { return };
    let Some((account, earlier)) = running.latest.take() else { return };
    let is_change = earlier.verdict.reason.is_some_and(|it| it.kind == Kind::ConcurrentRefresh);
    let mut stats = LoadStats::of_name(earlier.table, earlier.command);
    stats.verdict.reason = Some(Kind::ConcurrentRefresh.into());
    stats.totals.rows = rows + if is_change { earlier.totals.rows } else { 0 };
    stats.peak_memory = earlier.peak_memory;
    super::set_last_load(Some(stats.clone()));
    running.latest.set(Some((account, stats)));
}

impl Account {
    pub(super) fn open(stats: &LoadStats, estimated_rows: Option<f64>) -> Self {
        let draft = Rc::new(Draft {
            stats: RefCell::new(stats.clone()),
            rows: Cell::new(0),
            node: Cell::new(None),
            since: Cell::new(running(stats.command).map_or_else(Mark::now, |it| it.since.get())),
            may_be_large: estimated_rows.is_none_or(|rows| rows >= settings::min_rows() as f64),
            query_id: session::query_id(),
            subtransaction: xact::subtransaction(),
        });
        backend::of_session::<Ledger>().open.borrow_mut().push(draft.clone());
        Self(draft)
    }

    /// For a load that has succeeded.
    pub(super) fn close(self, stats: &LoadStats) {
        let Some(running) = running(stats.command) else { return self.record(stats, Mark::now()) };
        self.0.rows.set(stats.totals.rows);
        self.0.stats.replace(stats.clone());
        let end = running.since.replace(Mark::now());
        if let Some((account, stats)) = running.latest.replace(Some((self, stats.clone()))) {
            account.record(&stats, end);
        }
    }

    fn record(self, stats: &LoadStats, end: Mark) {
        let (cost, query_id) = (self.0.since.get().cost_until(end), self.0.query_id);
        drop(self);
        if stats.command.is_load() {
            cumulative::count_load(stats);
        }
        if stats.peak_memory >= MIN_GIVEN_BACK {
            memory::give_back();
            backend::of_session::<Ledger>().may_hold_memory.set(true);
        }
        if stats.all_rows() >= settings::min_rows()
            && let Some(id) = history::add(stats, cost, query_id, Outcome::InProgress)
        {
            let ledger = backend::of_session::<Ledger>();
            let undecided = &mut ledger.undecided.borrow_mut();
            if undecided.len() == history::LENGTH {
                undecided.pop_front();
            }
            undecided.push_back((xact::subtransaction(), id));
            if stats.may_defer_checks {
                deferred_checks::expect(id, stats.totals.rows);
            }
        }
        log::write(stats, cost);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if let Some(ledger) = backend::find::<Ledger>().filter(|_| !std::thread::panicking()) {
            ledger.open.borrow_mut().retain(|draft| !Rc::ptr_eq(draft, &self.0));
        }
    }
}

impl Draft {
    fn record_failure(&self) {
        let stats = &mut self.stats.borrow_mut();
        stats.totals.rows = self.rows.get();
        if self.may_be_large || stats.totals.rows >= settings::min_rows() {
            history::add(
                stats,
                self.since.get().cost_until(Mark::now()),
                self.query_id,
                Outcome::Failed,
            );
        }
    }
}

/// Call when a subtransaction has ended with those in it, before their values are dropped.
#[inline]
pub fn settle(subtransaction: u32, outcome: Outcome) {
    if let Some(ledger) = backend::find::<Ledger>() {
        ledger.settle(subtransaction, outcome);
    }
}

/// Call when a transaction has ended, and its values are dropped.
#[inline]
pub fn after_transaction() {
    cumulative::add_single_rows();
    if backend::find::<Ledger>().is_some_and(|ledger| ledger.may_hold_memory.take()) {
        memory::give_back();
    }
}

impl Ledger {
    fn settle(&self, subtransaction: u32, outcome: Outcome) {
        let is_ended = |draft: &mut Rc<Draft>| draft.subtransaction >= subtransaction;
        let mut ended: Vec<_> = self.open.borrow_mut().extract_if(.., is_ended).collect();
        while let Some(draft) = ended.pop().filter(|_| outcome == Outcome::RolledBack) {
            match ended.iter().find(|it| it.node.get().is_some() && it.node == draft.node) {
                Some(earlier) => earlier.rows.update(|rows| rows + draft.rows.get()),
                None => {
                    self.may_hold_memory
                        .update(|it| it || draft.rows.get() >= settings::min_rows());
                    draft.record_failure()
                }
            }
        }
        let undecided = &mut self.undecided.borrow_mut();
        let kept = undecided.iter().rposition(|load| load.0 < subtransaction).map_or(0, |n| n + 1);
        undecided.drain(kept..).for_each(|(_, id)| history::set_outcome(id, outcome));
    }
}
