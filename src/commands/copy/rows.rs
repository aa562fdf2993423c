//! Our own loop over the rows of a COPY.

use super::Unbatched;
use crate::exec::Inserter;
use crate::fallback::{self, InsertRules, Reason};
use crate::pg::commands::copy_lines::ErrorContext;
use crate::pg::commands::copy_reader::CopyReader;
use crate::pg::commands::copy_state::CopyFromState;
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::sys::session;
use crate::settings;
use crate::stats::{self, Load};

/// For its rows, its TOAST values and its waiting triggers.
const MEMORY_FOR_ONE_TABLE: usize = 4 << 20;

/// Reads and stores every row, or else reads none.
pub fn load<'q>(
    copy: CopyFromState<'q>,
    target: &'q InsertTarget,
    unbatched: &Unbatched,
) -> Result<Load, Reason> {
    target.enter(|insert| {
        let rules = InsertRules::of_copy(insert, !copy.uses_batches())?;
        let (table, options) = (copy.table(), copy.options());
        ErrorContext::around(copy, |errors| {
            let tracker = unbatched.hand_over(table.public_name());
            let mut inserter = Inserter::of_copy(tracker, insert, rules, options, errors.clone());
            let mut reader =
                CopyReader::new(copy, insert, errors.clone(), settings::COPY_VECTORS.get());
            let least_size = session::min_parallel_table_scan_size();
            while let Some(mut row) = reader.next() {
                if !inserter.insert(table, &mut row) {
                    insert.route(&mut row).insert_single_row(&mut row, options, Some(errors));
                    insert.reset_row_memory();
                } else if insert.routes_rows() {
                    inserter.count_line(errors.current_length());
                }
                if reader.size_for_threads().is_some_and(|size| size >= least_size) {
                    start_threads(&mut reader, &mut inserter, insert.routes_rows());
                }
            }
            let mut load = inserter.finish();
            load.stats.totals.rows = insert.counted_rows().unwrap_or(0);
            load.stats.parsed_rows = reader.parsed_rows;
            Ok(load)
        })
    })
}

#[cold]
fn start_threads(reader: &mut CopyReader<'_>, inserter: &mut Inserter<'_>, has_partitions: bool) {
    let at_work = stats::running_loads().iter().flatten().map(|load| load.workers as usize).sum();
    let count = fallback::threads_for_copy(at_work);
    let all = settings::buffer_size();
    let spare = if has_partitions { 0 } else { all.saturating_sub(MEMORY_FOR_ONE_TABLE) };
    if let Some(threads) = reader.start_threads(count, spare.max(all / 4)) {
        inserter.tracker.use_threads(threads.count());
        inserter.set_memory_aside(threads.memory());
    }
}
