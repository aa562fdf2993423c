//! CHECK constraints, read from `pg_constraint`. The caches would lock a table, or simplify a
//! domain's expressions, which can fail.

use pgrx::pg_sys::{self, Oid};

use super::{ServerText, scan, tree_in};
use crate::pg::StoredTree;
use crate::pg::sys::raw;

#[derive(Clone, Copy)]
pub enum Checked {
    Table,
    Domain,
}

pub fn checks_of(kind: Checked, owner: Oid) -> Vec<StoredTree> {
    let (index, column) = match kind {
        Checked::Table => (raw::ConstraintRelidTypidNameIndexId, raw::Anum_pg_constraint_conrelid),
        Checked::Domain => (raw::ConstraintTypidIndexId, raw::Anum_pg_constraint_contypid),
    };
    let mut checks = Vec::new();
    // SAFETY: `conbin` is a tree, or null.
    scan((raw::ConstraintRelationId.into(), index), (column, owner), |row, columns| unsafe {
        checks.extend(tree_in(row, columns, raw::Anum_pg_constraint_conbin))
    });
    checks
}

pub fn name_of(constraint: Oid) -> ServerText {
    // SAFETY: returns a fresh string, or null.
    unsafe { ServerText::from_allocated(pg_sys::get_constraint_name(constraint)) }
}
