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

/// Those of a foreign key's parent, from 0.
pub fn referenced_columns(constraint: Oid) -> Vec<usize> {
    let (cache, column) =
        (pg_sys::SysCacheIdentifier::CONSTROID, raw::Anum_pg_constraint_confkey as i16);
    // SAFETY: the column is an array of attribute numbers, or null.
    let numbers = super::read_row(cache, constraint, |row| unsafe {
        let mut is_null = false;
        <Vec<i16> as pgrx::FromDatum>::from_datum(
            pg_sys::SysCacheGetAttr(cache as i32, row, column, &mut is_null),
            is_null,
        )
    });
    numbers.flatten().into_iter().flatten().map(|number| number as usize - 1).collect()
}
