//! CHECK constraints, read from `pg_constraint`. The caches would lock a table, or simplify a
//! domain's expressions, which can fail.

use pgrx::pg_sys::{self, Oid};

use super::foreign_key::PG_CONSTRAINT;
use super::{ServerText, scan, tree_in};
use crate::pg::StoredTree;

#[derive(Clone, Copy)]
pub enum Checked {
    Table,
    Domain,
}

pub fn checks_of(kind: Checked, owner: Oid) -> Vec<StoredTree> {
    let (index, column) = match kind {
        Checked::Table => (2665, c"conrelid"),
        Checked::Domain => (2666, c"contypid"),
    };
    let (constraints, mut checks) = (PG_CONSTRAINT.into(), Vec::new());
    // SAFETY: the columns exist. `conbin` is a tree, or null.
    unsafe {
        let [key, tree] =
            [column, c"conbin"].map(|name| pg_sys::get_attnum(constraints, name.as_ptr()) as u32);
        scan((constraints, index), (key, owner), |row, columns| {
            checks.extend(tree_in(row, columns, tree))
        });
    }
    checks
}

pub fn name_of(constraint: Oid) -> ServerText {
    // SAFETY: returns a fresh string, or null.
    unsafe { ServerText::from_allocated(pg_sys::get_constraint_name(constraint)) }
}
