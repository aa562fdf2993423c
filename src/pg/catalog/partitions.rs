//! What the catalogs say of a table's partitions. None is locked, so it is only a hint.

use pgrx::pg_sys::{self, Oid};

use super::{class_of, format_of, scan};
use crate::pg::sys::raw;
use crate::pg::{Format, nodes};

/// A partition that has none of its own.
pub struct Partition {
    /// [`Format::Other`] for a foreign table too.
    pub format: Format,
    pub has_before_row_trigger: bool,
}

pub fn leaves_of(table: Oid) -> Vec<Partition> {
    let (no_lock, no_parents) = (pg_sys::NoLock as pg_sys::LOCKMODE, std::ptr::null_mut());
    // SAFETY: it returns a list of OIDs.
    let members = unsafe {
        nodes::oids(raw::guarded(|| raw::find_all_inheritors(table, no_lock, no_parents)))
    };
    let classes = members.into_iter().filter_map(class_of);
    let leaves = classes.filter(|class| class.relkind as u8 != pg_sys::RELKIND_PARTITIONED_TABLE);
    let describe = |class: pg_sys::FormData_pg_class| Partition {
        format: format_of(&class),
        has_before_row_trigger: class.relhastriggers && has_before_row_trigger(class.oid),
    };
    leaves.map(describe).collect()
}

/// For INSERT.
fn has_before_row_trigger(table: Oid) -> bool {
    const BY_TABLE: u32 = 2701;
    let kind = pg_sys::TRIGGER_TYPE_BEFORE | pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_INSERT;
    let mut is_found = false;
    scan(
        (pg_sys::TriggerRelationId, BY_TABLE),
        (pg_sys::Anum_pg_trigger_tgrelid, table),
        |row, _| {
            // SAFETY: that is what the row begins with.
            let trigger =
                unsafe { &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_trigger>(row) };
            is_found |= trigger.tgtype as u32 & kind == kind;
        },
    );
    is_found
}
