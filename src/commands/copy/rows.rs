//! Our own loop over the rows of a COPY.

use super::Unbatched;
use crate::decide::{self, Decided, Kind, Reason, Statement, pace};
use crate::exec::{Inserter, pending};
use crate::pg::commands::copy_reader::CopyReader;
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::sys::workers::ThreadPlaces;
use crate::pg::{CopyFromState, ErrorContext, session};
use crate::settings;
use crate::stats::Report;

/// For its rows, its TOAST values and its waiting triggers.
const MEMORY_FOR_ONE_TABLE: usize = 4 << 20;

/// Fewer would not make up for getting ready.
const LINES_BEFORE_RUNS: u64 = 100;

/// Reads and stores every row, or else reads none.
pub fn load<'q>(
    copy: CopyFromState<'q>,
    target: &'q InsertTarget,
    unbatched: &Unbatched,
) -> Result<Report, Reason> {
    target.enter(|insert| {
        let decided = Decided::of(
            Statement { query: None, node: insert, is_limited: false },
            !copy.uses_batches(),
        )?;
        decided.waiting_inserts().transpose()?;
        let (table, options) = (copy.table(), copy.options());
        pending::scope(|scope| {
            ErrorContext::around(copy, |errors| {
                let tracker = unbatched.hand_over(table.public_oid());
                let mut inserter =
                    Inserter::of_copy(scope, tracker, decided.clone(), options, errors.clone());
                let mut reader = CopyReader::new(copy, insert, errors.clone());
                let least_size = session::min_parallel_table_scan_size();
                let (mut places, mut may_have_runs) = (ThreadPlaces::default(), true);
                while let Some(mut row) = reader.next() {
                    if !inserter.insert(table, &mut row) {
                        insert.route(&mut row).insert_single_row(&mut row, options, Some(errors));
                        insert.reset_row_memory();
                    } else if insert.routes_rows() {
                        inserter.count_line(errors.current_length());
                    }
                    let wants_threads =
                        reader.size_for_threads().is_some_and(|size| size >= least_size);
                    if may_have_runs && (wants_threads || reader.lines() >= LINES_BEFORE_RUNS) {
                        may_have_runs = false;
                        decide::copy::encoder(copy, &decided)
                            .into_iter()
                            .for_each(|it| reader.allow_runs(it));
                    }
                    if wants_threads {
                        places = start_threads(&mut reader, &mut inserter, insert.routes_rows());
                    }
                    while inserter.takes_checked_rows()
                        && let Some(run) = reader.next_run()
                    {
                        inserter.insert_encoded(table, run.rows, run.count);
                    }
                }
                places.keep(0);
                if inserter.tracker.stats.totals.rows == 0
                    && reader.lines() > settings::min_rows().max(2)
                {
                    inserter.tracker.add(Reason::from(Kind::AllSkipped));
                }
                let mut load = inserter.finish();
                load.stats.totals.rows = insert.counted_rows().unwrap_or(0);
                load.stats.parsed_rows = reader.parsed_rows;
                pace::statement_ended(table, insert.opened_partitions(), load.stats.totals.rows);
                Ok(load)
            })
        })
    })
}

#[cold]
fn start_threads(
    reader: &mut CopyReader<'_>,
    inserter: &mut Inserter<'_>,
    has_partitions: bool,
) -> ThreadPlaces {
    let mut places = ThreadPlaces::take(decide::workers::threads_for_copy());
    let all = settings::buffer_size();
    let spare = if has_partitions { 0 } else { all.saturating_sub(MEMORY_FOR_ONE_TABLE) };
    let threads = reader.start_threads(places.count(), spare.max(all / 4));
    places.keep(threads.map_or(0, |threads| threads.count()));
    if let Some(threads) = threads {
        inserter.tracker.use_workers(threads.count());
        inserter.set_memory_aside(threads.memory());
    }
    places
}
