//! Whether batching pays, by what a load has met so far.

use super::{Allowed, Kind};
use crate::modify::{Totals, WriterId};

/// If forced flushes average fewer rows than this, batching is slower than not.
const MIN_ROWS_PER_FLUSH: u64 = 4;
const FLUSHES_BEFORE_JUDGING: u64 = 1000;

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
