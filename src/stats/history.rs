//! The latest large loads of every backend, in a ring in shared memory.

use super::account::Cost;
use super::{Command, LoadStats};
use crate::decide::{Kind, Reason};
use crate::modify::Totals;
use crate::pg::access::xact::{self, Status};
use crate::pg::sys::shared_memory::{Locked, SharedText, reserve_locked};
use crate::pg::{Oid, ServerText, session};

pub(super) const LENGTH: usize = 1024;

static RING: Locked<Ring> = Locked::new(c"bulkheap history");

#[derive(Clone, Copy)]
struct Ring {
    /// The id of the newest.
    count: u64,
    loads: [Option<PastLoad>; LENGTH],
}

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Outcome {
    /// The statement has succeeded, and its transaction is still open.
    #[strum(to_string = "in progress")]
    InProgress,
    #[strum(to_string = "prepared")]
    Prepared,
    #[strum(to_string = "committed")]
    Committed,
    #[strum(to_string = "rolled back")]
    RolledBack,
    #[strum(to_string = "failed")]
    Failed,
}

/// A row of `bulkheap.history`.
#[derive(Clone, Copy)]
pub struct PastLoad {
    pub id: u64,
    pub pid: i32,
    pub database: Oid,
    pub role: Oid,
    pub query_id: i64,
    pub cost: Cost,
    pub outcome: Outcome,
    /// Once it has ended or is prepared.
    transaction: u64,
    pub schema: SharedText<64>,
    pub table: SharedText<64>,
    pub command: Command,
    pub writer: SharedText<64>,
    pub totals: Totals,
    pub workers: usize,
    pub deferred_indexes: usize,
    pub peak_memory: usize,
    pub reason: Option<PastReason>,
    pub batched_indexes: usize,
    pub index_reason: Option<PastReason>,
    pub batched_foreign_keys: usize,
    pub foreign_key_reason: Option<PastReason>,
    pub parsed_rows: u64,
    pub cascaded_rows: u64,
    pub built_indexes: usize,
}

#[derive(Clone, Copy)]
pub struct PastReason(Kind, Option<SharedText<128>>);

impl PastReason {
    fn of(reason: &Reason) -> Self {
        Self(reason.kind, reason.object.as_ref().map(|object| SharedText::new(&object.0)))
    }

    pub fn describe(self) -> ServerText {
        self.0.because_of(self.1.map(SharedText::get)).describe()
    }
}

/// Call when the library is loaded.
#[allow(unexpected_cfgs, reason = "pgrx's macro also tests for PostgreSQL 13")]
pub fn reserve() {
    reserve_locked!(RING = Ring { count: 0, loads: [None; LENGTH] });
}

/// Returns the load's id, or `None` without preloading. Reads no catalogs.
pub(super) fn add(stats: &LoadStats, cost: Cost, query_id: i64, outcome: Outcome) -> Option<u64> {
    let load = RING.is_reserved().then(|| PastLoad {
        id: 0,
        pid: session::process_id(),
        database: session::database(),
        role: session::login_role(),
        query_id,
        cost,
        outcome,
        transaction: 0,
        schema: SharedText::new(&stats.table.schema.0),
        table: SharedText::new(&stats.table.table.0),
        command: stats.command,
        writer: SharedText::new(stats.verdict.writer().name().to_bytes()),
        totals: stats.totals,
        workers: stats.workers,
        deferred_indexes: stats.deferred_indexes,
        peak_memory: stats.peak_memory,
        reason: stats.verdict.reason.as_ref().map(PastReason::of),
        batched_indexes: stats.batched_indexes,
        index_reason: stats.verdict.index_reason.as_ref().map(PastReason::of),
        batched_foreign_keys: stats.batched_foreign_keys,
        foreign_key_reason: stats.verdict.foreign_key_reason.as_ref().map(PastReason::of),
        parsed_rows: stats.parsed_rows,
        cascaded_rows: stats.cascaded_rows,
        built_indexes: stats.built_indexes,
    })?;
    RING.change(|ring| {
        ring.count += 1;
        ring.loads[ring.count as usize % LENGTH] = Some(PastLoad { id: ring.count, ..load });
        ring.count
    })
}

pub(super) fn set_outcome(id: u64, outcome: Outcome) {
    let transaction = xact::full_id();
    RING.change(|ring| {
        let load = ring.loads[id as usize % LENGTH].as_mut().filter(|load| load.id == id);
        load.into_iter().for_each(|load| (load.outcome, load.transaction) = (outcome, transaction));
    });
}

/// Adds a share of work that came after the load.
pub(super) fn add_cost(id: u64, later: Cost, share: f64) {
    RING.change(|ring| {
        if let Some(load) = ring.loads[id as usize % LENGTH].as_mut().filter(|load| load.id == id) {
            load.cost.microseconds += (later.microseconds as f64 * share) as i64;
            load.cost.wal_bytes += (later.wal_bytes as f64 * share) as u64;
        }
    });
}

/// Oldest first. `None` without preloading.
pub fn past_loads() -> Option<Vec<PastLoad>> {
    let mut loads: Vec<_> = RING.read(|ring| ring.loads.iter().flatten().copied().collect())?;
    loads.sort_by_key(|load| load.id);
    // Any backend may have ended it since.
    for load in loads.iter_mut().filter(|load| load.outcome == Outcome::Prepared) {
        load.outcome = match xact::status(load.transaction) {
            Some(Status::Committed) => Outcome::Committed,
            Some(Status::Aborted) => Outcome::RolledBack,
            None => Outcome::Prepared,
        };
    }
    Some(loads)
}
