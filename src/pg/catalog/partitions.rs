//! What the catalogs say of a table's partitions. None is locked, so it is only a hint.

use pgrx::pg_sys::{self, Oid};

use super::constraints::{Checked, checks_of};
use super::{class_of, format_of, scan, tree_in};
use crate::pg::nodes::tree::Node;
use crate::pg::sys::raw;
use crate::pg::{Format, Relation, nodes};

/// A partition that has none of its own. Its expressions last as long as the current memory.
pub struct Partition<'a> {
    /// [`Format::Other`] for a foreign table too.
    pub format: Format,
    /// For INSERT, as are the clauses.
    pub has_before_row_trigger: bool,
    pub when_clauses: Vec<Node<'a>>,
    /// Its CHECK constraints, unless it has only the root's.
    pub checks: Vec<Node<'a>>,
}

/// The table, and all that inherit from it.
pub(super) fn members_of(table: Relation<'_>) -> impl Iterator<Item = pg_sys::FormData_pg_class> {
    let (root, no_lock) = (table.oid(), pg_sys::NoLock as pg_sys::LOCKMODE);
    // SAFETY: it returns a list of OIDs.
    let members = unsafe {
        nodes::oids(raw::guarded(|| raw::find_all_inheritors(root, no_lock, std::ptr::null_mut())))
    };
    members.into_iter().filter_map(class_of)
}

pub fn leaves_of<'a>(table: Relation<'_>) -> Vec<Partition<'a>> {
    let classes = members_of(table);
    let leaves = classes.filter(|class| class.relkind as u8 != pg_sys::RELKIND_PARTITIONED_TABLE);
    let describe = |class: pg_sys::FormData_pg_class| {
        let has_own_checks = class.relchecks > table.class().relchecks;
        let mut partition = Partition {
            format: format_of(&class),
            has_before_row_trigger: false,
            when_clauses: Vec::new(),
            checks: if has_own_checks { checks_of(Checked::Table, class.oid) } else { Vec::new() },
        };
        if class.relhastriggers {
            partition.read_triggers(class.oid);
        }
        partition
    };
    leaves.map(describe).collect()
}

impl Partition<'_> {
    fn read_triggers(&mut self, table: Oid) {
        const BY_TABLE: u32 = 2701;
        let kind = pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_INSERT;
        let key = (pg_sys::Anum_pg_trigger_tgrelid, table);
        // SAFETY: that is what the row begins with. `tgqual` is a tree, or null.
        scan((pg_sys::TriggerRelationId, BY_TABLE), key, |row, columns| unsafe {
            let flags =
                (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_trigger>(row)).tgtype as u32;
            if flags & kind == kind {
                if flags & pg_sys::TRIGGER_TYPE_BEFORE != 0 {
                    self.has_before_row_trigger = true;
                } else {
                    self.when_clauses.extend(tree_in(row, columns, pg_sys::Anum_pg_trigger_tgqual));
                }
            }
        });
    }
}
