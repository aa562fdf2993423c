//! A table's triggers, read with no lock on it.

use pgrx::pg_sys::{self, Oid};

use super::{ServerText, scan, tree_in};
use crate::pg::sys::raw;
use crate::pg::{Events, StoredTree};

pub struct Trigger {
    pub name: ServerText,
    pub is_for_row: bool,
    pub is_before: bool,
    pub is_disabled: bool,
    pub has_transition_table: bool,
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
pub fn triggers_for(table: Oid, events: Events) -> Vec<Trigger> {
    let (key, mut triggers) = ((pg_sys::Anum_pg_trigger_tgrelid, table), Vec::new());
    // SAFETY: that is what the row begins with. `tgqual` is a tree, or null.
    scan((pg_sys::TriggerRelationId, raw::TriggerRelidNameIndexId), key, |row, columns| unsafe {
        let trigger = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_trigger>(row);
        let flags = trigger.tgtype as u32;
        if events.are_among(flags) {
            let tables = [pg_sys::Anum_pg_trigger_tgoldtable, pg_sys::Anum_pg_trigger_tgnewtable];
            triggers.push(Trigger {
                is_for_row: flags & pg_sys::TRIGGER_TYPE_ROW != 0,
                is_disabled: trigger.tgenabled as u8 == pg_sys::TRIGGER_DISABLED,
                has_transition_table: tables
                    .iter()
                    .any(|&it| !pg_sys::heap_attisnull(row, it as i32, columns)),
                name: ServerText::from(&trigger.tgname),
                is_before: flags & pg_sys::TRIGGER_TYPE_BEFORE != 0,
                when_clause: tree_in(row, columns, pg_sys::Anum_pg_trigger_tgqual),
            });
        }
    });
    triggers
}
