//! Loads and rows by database, role and reason, in shared memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use strum::EnumCount;

use super::{LoadStats, progress};
use crate::decide::Kind;
use crate::pg::sys::shared_memory;
use crate::pg::{Oid, session};

/// The first line counts for every pair of a database and a role that finds no line of its own.
const LINES: usize = 512;
/// Both OIDs in one word, then loads and rows: first at full speed, then for each kind of reason.
const LINE_WORDS: usize = 1 + 2 * (1 + Kind::COUNT);
/// With the time of the last reset.
pub(super) const WORDS: usize = 1 + LINES * LINE_WORDS;

/// Those of this backend's transaction.
static SINGLE_ROWS: AtomicU64 = AtomicU64::new(0);
/// This backend's latest, among those that have an owner.
static LINE: AtomicU64 = AtomicU64::new(0);

fn counters() -> Option<(&'static AtomicU64, &'static [[AtomicU64; LINE_WORDS]])> {
    let (reset, lines) = shared_memory::counters()?[progress::WORDS..][..WORDS].split_first()?;
    Some((reset, lines.as_chunks().0))
}

#[inline]
pub(super) fn count_load(stats: &LoadStats) {
    count(stats.verdict.reason.as_ref().map(|it| it.kind), 1, stats.totals.rows);
}

#[inline]
fn count(reason: Option<Kind>, loads: u64, rows: u64) {
    let Some((_, [shared, own @ ..])) = counters() else { return };
    let us =
        u64::from(session::database().to_u32()) << 32 | u64::from(session::login_role().to_u32());
    let is_ours = |line: &[AtomicU64; LINE_WORDS]| line[0].load(Relaxed) == us;
    let claim = |line: &[AtomicU64; LINE_WORDS]| {
        line[0].load(Relaxed) == 0 && line[0].compare_exchange(0, us, Relaxed, Relaxed).is_ok()
            || is_ours(line)
    };
    let line = own.get(LINE.load(Relaxed) as usize).filter(|line| is_ours(line)).or_else(|| {
        let number = own.iter().position(is_ours).or_else(|| own.iter().position(claim))?;
        LINE.store(number as u64, Relaxed);
        Some(&own[number])
    });
    let counts = &line.unwrap_or(shared)[1 + 2 * reason.map_or(0, |kind| 1 + kind as usize)..];
    counts[0].fetch_add(loads, Relaxed);
    counts[1].fetch_add(rows, Relaxed);
}

/// For a statement that has written one row. Other backends see it when the transaction ends.
#[inline]
pub fn count_single_row() {
    SINGLE_ROWS.store(SINGLE_ROWS.load(Relaxed) + 1, Relaxed);
}

#[inline]
pub(super) fn add_single_rows() {
    let rows = SINGLE_ROWS.load(Relaxed);
    if rows > 0 {
        SINGLE_ROWS.store(0, Relaxed);
        count(Some(Kind::SingleRow), rows, rows);
    }
}

pub struct Total {
    /// Both are invalid for the pairs that share a line.
    pub database: Oid,
    pub role: Oid,
    pub reason: Option<&'static str>,
    pub loads: u64,
    pub rows: u64,
    /// When counting began.
    pub since: i64,
}

/// `None` without preloading.
pub fn totals() -> Option<Vec<Total>> {
    add_single_rows();
    let (reset, lines) = counters()?;
    let totals = lines.iter().flat_map(|[owner, counts @ ..]| {
        counts.as_chunks().0.iter().enumerate().map(|(n, [loads, rows])| Total {
            database: Oid::from((owner.load(Relaxed) >> 32) as u32),
            role: Oid::from(owner.load(Relaxed) as u32),
            reason: n.checked_sub(1).and_then(Kind::from_repr).map(Kind::describe),
            loads: loads.load(Relaxed),
            rows: rows.load(Relaxed),
            since: shared_memory::made_at().max(reset.load(Relaxed) as i64),
        })
    });
    Some(totals.filter(|total| total.loads > 0).collect())
}

/// `None` without preloading. Each line keeps its owner, who may be counting right now.
pub fn reset_totals() -> Option<()> {
    add_single_rows();
    let (reset, lines) = counters()?;
    lines.iter().flat_map(|line| &line[1..]).for_each(|count| count.store(0, Relaxed));
    reset.store(session::clock() as u64, Relaxed);
    Some(())
}

/// Frees the lines of a database that is being dropped.
pub fn forget_database(database: Oid) {
    let lines = counters().into_iter().flat_map(|(_, lines)| lines);
    for line in lines.filter(|line| line[0].load(Relaxed) >> 32 == u64::from(database.to_u32())) {
        line.iter().rev().for_each(|word| word.store(0, Relaxed));
    }
}
