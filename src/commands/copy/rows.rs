//! Our own loop over the rows of a COPY.

use crate::exec::Inserter;
use crate::fallback::{InsertRules, Reason};
use crate::pg::commands::copy_lines::ErrorContext;
use crate::pg::commands::copy_reader::CopyReader;
use crate::pg::commands::copy_state::CopyFromState;
use crate::pg::executor::copy_target::CopyTarget;
use crate::settings;
use crate::stats::{Command, LoadStats, Tracker};

/// Reads and stores every row, or else reads none.
pub fn load<'q>(copy: CopyFromState<'q>, target: &'q CopyTarget) -> Result<LoadStats, Reason> {
    target.enter(|insert| {
        let rules = InsertRules::of_copy(insert, !copy.uses_batches())?;
        let (table, options) = (copy.table(), copy.options());
        ErrorContext::around(copy, |errors| {
            let tracker = Tracker::begin(table.public_name(), Command::Copy, None);
            let mut inserter = Inserter::of_copy(tracker, insert, rules, options, errors.clone());
            let mut reader =
                CopyReader::new(copy, insert, errors.clone(), settings::COPY_VECTORS.get());
            while let Some(mut row) = reader.next() {
                if !inserter.insert(table, &mut row) {
                    insert.route(&mut row).insert_single_row(&mut row, options, Some(errors));
                    insert.reset_row_memory();
                } else if insert.routes_rows() {
                    inserter.count_line(errors.current_length());
                }
            }
            let mut stats = inserter.finish();
            stats.totals.rows = insert.counted_rows().unwrap_or(0);
            stats.parsed_rows = reader.parsed_rows;
            Ok(stats)
        })
    })
}
