//! Inserting a row at once, where the server's own loop can no longer be given it.
//!
//! Every step of `ExecInsert` and `CopyFrom` for a table is kept, in its order. The caller has routed
//! the row. INSTEAD OF triggers, ON CONFLICT and RETURNING are needless, since no such statement comes
//! here. A foreign table's rows are sent singly, as by a wrapper that has no batches.

use std::ptr::null_mut;

use crate::pg::sys::raw::guarded;
use crate::pg::{ErrorContext, InsertOptions, ResultRelInfo, Slot};

impl ResultRelInfo<'_> {
    /// All that `ExecInsert` does for a row of the root's type, or with `errors`, `CopyFrom`.
    pub fn insert_single_row(
        self,
        row: &mut Slot<'_>,
        options: InsertOptions,
        errors: Option<&ErrorContext<'_>>,
    ) {
        assert!(self.is_foreign() || self.table().is_stored_table());
        self.open_indexes();
        let Some(mut row) = self.form(row) else { return };
        if self.is_foreign() {
            self.check_partition_bounds(&mut row);
        } else {
            self.check_new_row(&mut row);
        }
        let mut store = || {
            if let Some(mut stored) = self.store(&mut row, options) {
                let recheck = self.indexed().insert_entries(&mut stored);
                self.node.count_row();
                self.queue_after_row_triggers(&mut stored, recheck);
                self.check_view_options(&mut stored);
            }
        };
        match errors.filter(|_| !self.has_before_row_trigger() && !self.is_foreign()) {
            Some(errors) => errors.as_in_batch(store),
            None => store(),
        }
    }

    /// `None` if a foreign table's wrapper skips the row.
    fn store<'r>(self, row: &'r mut Slot<'_>, options: InsertOptions) -> Option<Slot<'r>> {
        let (estate, info, table) = (self.node.estate(), self.info, self.table().as_ptr());
        let slot = row.as_ptr();
        // SAFETY: the row is of this table's type.
        unsafe {
            let stored = guarded(|| match (*info).ri_FdwRoutine.as_ref() {
                Some(foreign) => {
                    foreign.ExecForeignInsert.unwrap_unchecked()(estate, info, slot, null_mut())
                }
                None => {
                    let insert = (*(*table).rd_tableam).tuple_insert.unwrap_unchecked();
                    insert(table, slot, options.command, options.flags, null_mut());
                    slot
                }
            });
            stored.as_mut()?.tts_tableOid = self.table().oid();
            Some(Slot::from_raw(stored))
        }
    }
}
