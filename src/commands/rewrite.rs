//! ALTER TABLE and ALTER MATERIALIZED VIEW, where they rewrite the table.

use std::rc::Rc;

use crate::am::held::{Held, Holding};
use crate::pg::{InsertOptions, Relation};
use crate::stats::Command;

/// Starts holding rows if this bulk insert is a rewrite's. It ignores their TIDs, builds indexes
/// afterwards, and ends with `finish_bulk_insert`. Its expressions may be volatile, as they know
/// only the old table.
pub fn begin_if_rewriting(table: Relation<'_>, options: InsertOptions) -> Option<Rc<Held>> {
    // REFRESH also fills a new heap, with frozen rows. Those that get here were left to the server.
    (table.replaces().is_some() && !options.is_frozen()).then(|| {
        Holding { is_read_directly: true, ..Holding::new(Command::Rewrite, options) }
            .begin(table, None)
    })
}
