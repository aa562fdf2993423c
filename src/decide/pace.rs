//! Whether batching pays, by what a load has met so far.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Allowed, Kind, Reason};
use crate::modify::{Totals, WriterId};
use crate::pg::{ModifyTableState, Operation, Relation, ServerText};
use crate::settings;

/// If forced flushes average fewer rows than this, batching is slower than not.
const MIN_ROWS_PER_FLUSH: u64 = 4;
const FLUSHES_BEFORE_JUDGING: u64 = 1000;
/// The planner guesses 1,000 rows for a function, which must not count as many.
const SURE_ESTIMATE: u64 = 16;

/// For a load that has had to flush so often, for a lack of memory or before a row for the server.
pub fn flushes(forced_flushes: u64, rows: u64) -> Allowed {
    Kind::SmallBatches.unless(forced_flushes <= FLUSHES_BEFORE_JUDGING + rows / MIN_ROWS_PER_FLUSH)
}

/// For a load that batches nothing but rows, and has stored so many singly to keep their order. We do
/// that about a tenth slower than the server's own loop.
pub fn runs_so_far(single_rows: u64, rows: u64) -> Allowed {
    Kind::ShortRuns.unless(single_rows <= rows / 4 * 3)
}

/// Whether so few rows were stored singly that the report need not say so.
pub fn runs(single_rows: u64, rows: u64) -> Allowed {
    Kind::ShortRuns.unless(single_rows <= rows / 8)
}

/// For a load that has ended. `batched` leaves out the rows that came before batching started.
pub fn totals(writer: WriterId, batched: Totals) -> Allowed {
    Kind::FewRows.unless(writer != WriterId::SINGLE)?;
    Kind::LargeRows.unless(writer != WriterId::PAGES || batched.single_rows == 0)
}

/// What this session's latest statements have lost by starting to batch, or would have, in rows.
static DEBT: AtomicU64 = AtomicU64::new(0);

/// In multiples of `bulkheap.min_rows`: the rows that win back the start of a statement and as many for each
/// of its tables, the debt that is put up with, and the rows after which a start costs too little to matter.
const BREAK_EVEN: u64 = 2;
const MOST_DEBT: u64 = 40;
const LATE_START: u64 = 16;
/// A row with a foreign key gains as much as so many without.
const WEIGHT_OF_KEY: u64 = 4;

fn is_in_debt() -> bool {
    DEBT.load(Relaxed) > MOST_DEBT * settings::min_rows()
}

/// Setting a table up for batching costs what about a hundred of its rows gain. So a statement that has
/// written to so many tables must have had this many rows, unless it is expected to have far more. No
/// estimate says whether it will end right after that, but the statements before it do.
pub fn rows_before_batching(tables: usize, estimated_rows: f64) -> u64 {
    let rows = settings::min_rows() * tables.max(1) as u64;
    match estimated_rows as u64 {
        _ if is_in_debt() => rows * LATE_START,
        estimate if estimate >= rows * SURE_ESTIMATE => settings::min_rows(),
        _ => rows,
    }
}

/// Whether the query of a foreign key's action is worth batching by itself.
#[inline]
pub fn is_large_cascade(node: ModifyTableState<'_>) -> bool {
    node.estimated_rows() > (SURE_ESTIMATE * settings::min_rows().max(1)) as f64
}

/// Even counting the rows of a small DELETE would cost it a tenth of its time.
#[inline]
pub fn expects_few_deletions(node: ModifyTableState<'_>) -> bool {
    node.operation() == Operation::Delete
        && node.estimated_rows() < (settings::min_rows() / 4) as f64
}

/// Call for each statement that could be batched, whether it was or not.
#[inline]
pub fn statement_ended(table: Relation<'_>, tables: usize, rows: u64) {
    let (min_rows, tables) = (settings::min_rows(), tables.max(1) as u64);
    if rows > min_rows * tables {
        let (debt, gain) =
            (DEBT.load(Relaxed), rows * if table.has_foreign_key() { WEIGHT_OF_KEY } else { 1 });
        // No few statements decide for the others.
        let most = (debt + 2 * BREAK_EVEN * min_rows).min(2 * MOST_DEBT * min_rows);
        DEBT.store(
            (debt + BREAK_EVEN * min_rows * (1 + tables)).saturating_sub(gain).min(most),
            Relaxed,
        );
    }
}

/// For a statement that has had no more rows than [that](rows_before_batching).
pub fn few_rows(tables: usize, rows: u64) -> Reason {
    let how = match rows > settings::min_rows() {
        true if is_in_debt() => {
            Some("it counts 16 times after many statements that were too short to gain")
        }
        true if tables > 1 => Some("it counts for each partition"),
        _ => None,
    };
    Kind::FewRows.because_of(how.map(|how| ServerText(how.into())))
}
