//! ALTER TABLE and ALTER MATERIALIZED VIEW, where they rewrite the table.

use crate::am;
use crate::pg::{InsertOptions, Relation};
use crate::stats::Command;

/// Starts holding rows if this bulk insert is a rewrite's. It ignores their positions, builds
/// indexes afterwards, and ends with `finish_bulk_insert`. Its expressions may be volatile, as
/// they know only the old table.
pub fn begin_if_rewriting(table: Relation<'_>, options: InsertOptions) -> bool {
    // REFRESH also fills a new heap, with frozen rows. Those that get here were left to the server.
    let is_rewrite = table.replaces().is_some() && !options.is_frozen();
    if is_rewrite {
        am::begin(table, options, Command::Rewrite, None);
    }
    is_rewrite
}
