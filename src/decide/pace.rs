//! Whether batching pays, by what a load has met so far.

use super::{Allowed, Kind, Reason};
use crate::modify::{Totals, WriterId};
use crate::pg::ServerText;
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

/// Setting a table up for batching costs what some dozens of its rows gain. So a statement that has
/// written to so many tables must have had this many rows, unless it is expected to have far more.
pub fn rows_before_batching(tables: usize, estimated_rows: f64) -> u64 {
    let rows = settings::min_rows() * tables.max(1) as u64;
    match estimated_rows as u64 {
        estimate if estimate >= rows * SURE_ESTIMATE => settings::min_rows(),
        // It is expected to end before that could pay.
        estimate if estimate > rows && estimate < 2 * rows => 2 * rows,
        _ => rows,
    }
}

/// For a statement that has had no more rows than that.
pub fn few_rows(tables: usize, is_above_setting: bool) -> Reason {
    let how = match tables {
        2.. => Some("it counts for each partition"),
        _ => is_above_setting.then_some("it counts twice where the planner expects less than that"),
    };
    Kind::FewRows.because_of(how.map(|how| ServerText(how.into())))
}
