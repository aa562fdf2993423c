//! A table's triggers, read with no lock on it.

use pgrx::pg_sys::{self, Oid};

use super::{ServerText, scan, tree_in};
use crate::pg::StoredTree;
use crate::pg::sys::raw;

pub(super) struct RowTrigger {
    pub name: ServerText,
    pub is_before: bool,

    pub when_clause: Option<StoredTree>,
}

/// PostgreSQL itself never makes one.
pub fn has_internal_truncate_trigger(table: Oid) -> bool {
    let (key, mut is_found) = ((pg_sys::Anum_pg_trigger_tgrelid, table), false);
    scan((pg_sys::TriggerRelationId, raw::TriggerRelidNameIndexId), key, |row, _| {
        // SAFETY: that is what the row begins with.
        let trigger =
            unsafe { &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_trigger>(row) };
        is_found |=
            trigger.tgisinternal && trigger.tgtype as u32 & pg_sys::TRIGGER_TYPE_TRUNCATE != 0;
    });
    is_found
}

/// In the order of their names.
pub(super) fn row_insert_triggers(table: Oid) -> Vec<RowTrigger> {
    let kind = pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_INSERT;
    let (key, mut triggers) = ((pg_sys::Anum_pg_trigger_tgrelid, table), Vec::new());
    // SAFETY: that is what the row begins with. `tgqual` is a tree, or null.
    scan((pg_sys::TriggerRelationId, raw::TriggerRelidNameIndexId), key, |row, columns| unsafe {
        let trigger = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_trigger>(row);
        let flags = trigger.tgtype as u32;
        if flags & kind == kind {
            triggers.push(RowTrigger {
                name: ServerText::from(&trigger.tgname),
                is_before: flags & pg_sys::TRIGGER_TYPE_BEFORE != 0,
                when_clause: tree_in(row, columns, pg_sys::Anum_pg_trigger_tgqual),
            });
        }
    });
    triggers
}
