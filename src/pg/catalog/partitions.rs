//! What the catalogs say of a table's partitions. None is locked, so it is only a hint.

use pgrx::pg_sys::{self, Oid};

use super::constraints::{Checked, checks_of};
use super::{class_of, format_of, scan, tree_in};
use crate::pg::nodes::tree::Node;
use crate::pg::sys::raw;
use crate::pg::{Format, Relation, ServerText, nodes};

/// A partition that has none of its own. Its expressions last as long as the current memory.
pub struct Partition<'a> {
    pub oid: Oid,
    pub name: ServerText,
    /// [`Format::Other`] for a foreign table too.
    pub format: Format,
    /// The name of one for INSERT.
    pub before_row_trigger: Option<ServerText>,
    /// For INSERT too, each with its trigger's name.
    pub when_clauses: Vec<(ServerText, Node<'a>)>,
    /// Its CHECK constraints, unless it has only the root's.
    pub checks: Vec<Node<'a>>,
}

/// The table, and all that inherit from it.
pub(in crate::pg) fn members_of(
    table: Relation<'_>,
) -> impl Iterator<Item = pg_sys::FormData_pg_class> {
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
            oid: class.oid,
            format: format_of(&class),
            name: ServerText::from(&class.relname),
            before_row_trigger: None,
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
            let trigger = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_trigger>(row);
            let (flags, name) = (trigger.tgtype as u32, ServerText::from(&trigger.tgname));
            if flags & kind == kind {
                if flags & pg_sys::TRIGGER_TYPE_BEFORE != 0 {
                    self.before_row_trigger.get_or_insert(name);
                } else if let Some(clause) = tree_in(row, columns, pg_sys::Anum_pg_trigger_tgqual) {
                    self.when_clauses.push((name, clause));
                }
            }
        });
    }
}
