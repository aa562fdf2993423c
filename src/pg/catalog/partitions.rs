//! What the catalogs say of a table's partitions. None is locked, so it is only a hint.

use pgrx::pg_sys::{self, Oid};

use super::constraints::{Checked, checks_of};
use super::triggers::triggers_for;
use super::{class_of, format_of};
use crate::pg::sys::raw;
use crate::pg::{Events, Format, Relation, ServerText, StoredTree, nodes};

/// A partition that has none of its own.
pub struct Partition {
    pub oid: Oid,
    pub name: ServerText,
    /// [`Format::Other`] for a foreign table too.
    pub format: Format,
    /// The name of one for INSERT.
    pub before_row_trigger: Option<ServerText>,
    /// For INSERT too, each with its trigger's name.
    pub when_clauses: Vec<(ServerText, StoredTree)>,
    /// Its CHECK constraints, unless it has only the root's.
    pub checks: Vec<StoredTree>,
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

/// Empty for a table that is not partitioned.
pub fn leaves_of(table: Relation<'_>) -> Vec<Partition> {
    if !table.is_partitioned() {
        return Vec::new();
    }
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

impl Partition {
    /// A disabled one counts: it too keeps the server's COPY from collecting batches.
    fn read_triggers(&mut self, table: Oid) {
        for trigger in triggers_for(table, Events::INSERT).into_iter().filter(|it| it.is_for_row) {
            if trigger.is_before {
                self.before_row_trigger.get_or_insert(trigger.name);
            } else if let Some(clause) = trigger.when_clause {
                self.when_clauses.push((trigger.name, clause));
            }
        }
    }
}

/// Invalid if it has none.
pub fn default_of(table: Oid) -> Oid {
    // SAFETY: a catalog lookup that accepts any OID.
    unsafe { raw::guarded(|| raw::get_default_partition_oid(table)) }
}
