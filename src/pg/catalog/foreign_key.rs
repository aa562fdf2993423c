//! A foreign key, as the catalogs describe it. Its parent is not locked.

use pgrx::FromDatum;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::{ServerText, class_of, indexes, read_row};
use crate::pg::sys::raw;
use crate::pg::{Relation, Slot};

pub struct ForeignKey {
    pub name: ServerText,
    pub child: Oid,
    pub parent: Oid,
    /// The parent's unique index.
    pub index: Oid,
    pub is_match_full: bool,
    pub is_partitioned: bool,
    /// In the index's order.
    pub columns: Vec<KeyColumn>,
}

/// A column of the parent's index, and the child's column that is looked up in it.
pub struct KeyColumn {
    /// From 0.
    pub child: usize,
    length: i16,
    is_by_value: bool,
    pub child_type: Oid,
    pub parent_type: Oid,
    /// The index's function that compares the parent's value with the child's. `None` unless the
    /// index alone can answer: it is a B-tree with the column's collation, and needs no cast.
    pub comparison: Option<Oid>,
}

/// The B-tree function that agrees with `operator` on a value of this type, if there is one.
pub(in crate::pg) fn comparison_for(
    column: &indexes::KeyColumn,
    operator: Oid,
    value_type: Oid,
) -> Option<Oid> {
    let (mut left, mut right) = (Oid::INVALID, Oid::INVALID);
    // SAFETY: catalog lookups, for objects that the constraint depends on.
    unsafe {
        let family = pg_sys::get_opclass_family(column.class);
        pg_sys::op_input_types(operator, &mut left, &mut right);
        let is_fit = pg_sys::get_op_opfamily_strategy(operator, family)
            == pg_sys::BTEqualStrategyNumber as i32
            && left == pg_sys::get_opclass_input_type(column.class)
            && pg_sys::IsBinaryCoercible(value_type, right);
        Some(pg_sys::get_opfamily_proc(family, left, right, raw::BTORDER_PROC as i16))
            .filter(|&function| is_fit && function != Oid::INVALID)
    }
}

impl ForeignKey {
    /// `constraint` must be a foreign key of `child`. `None` if REINDEX CONCURRENTLY has just
    /// replaced the parent's index.
    pub fn of(constraint: Oid, child: Relation<'_>) -> Option<Self> {
        let cache = SysCacheIdentifier::CONSTROID;
        // SAFETY: none of these columns is null for a foreign key, and each is read as its type.
        read_row(cache, constraint, |row| unsafe {
            let column =
                |number: u32| pg_sys::SysCacheGetAttr(cache as i32, row, number as i16, &mut false);
            let [parent, index] =
                [raw::Anum_pg_constraint_confrelid, raw::Anum_pg_constraint_conindid]
                    .map(|it| Oid::from(column(it).value() as u32));
            let children = Vec::<i16>::from_datum(column(raw::Anum_pg_constraint_conkey), false)?;
            let parents = Vec::<i16>::from_datum(column(raw::Anum_pg_constraint_confkey), false)?;
            let operators =
                Vec::<Oid>::from_datum(column(raw::Anum_pg_constraint_conpfeqop), false)?;
            let class = class_of(index)?;
            let describe = |indexed: indexes::KeyColumn| {
                let place = parents.iter().position(|&number| number == indexed.number)?;
                let number = children[place] as usize - 1;
                let own = *child.columns().get(number)?;
                let (mut kind, mut collation) = (Oid::INVALID, Oid::INVALID);
                pg_sys::get_atttypetypmodcoll(
                    parent,
                    indexed.number,
                    &mut kind,
                    &mut 0,
                    &mut collation,
                );
                let is_plain =
                    class.relam == pg_sys::BTREE_AM_OID && collation == indexed.collation;
                Some(KeyColumn {
                    child: number,
                    length: own.attlen,
                    is_by_value: own.attbyval,
                    child_type: pg_sys::getBaseType(own.atttypid),
                    parent_type: pg_sys::getBaseType(kind),
                    comparison: is_plain
                        .then(|| comparison_for(&indexed, operators[place], own.atttypid))
                        .flatten(),
                })
            };
            Some(Self {
                child: child.oid(),
                name: ServerText::from_ptr(column(raw::Anum_pg_constraint_conname).cast_mut_ptr()),
                parent,
                index,
                is_match_full: column(raw::Anum_pg_constraint_confmatchtype).value() as u8
                    == pg_sys::FKCONSTR_MATCH_FULL,
                is_partitioned: class.relkind as u8 == pg_sys::RELKIND_PARTITIONED_INDEX,
                columns: indexes::key_columns(index)?
                    .into_iter()
                    .map(describe)
                    .collect::<Option<_>>()?,
            })
        })?
    }

    #[inline]
    pub(in crate::pg) fn is_of(&self, row: &Slot<'_>) -> bool {
        row.table() == self.child
    }

    /// Adds a child row's key to `bytes`, which are the same only for equal keys. Returns how many
    /// of its columns are null, or `None` for a row that is not known to be the child's.
    #[inline]
    pub fn read(&self, row: &mut Slot<'_>, bytes: &mut Vec<u8>) -> Option<usize> {
        let mut nulls = self.is_of(row).then_some(0)?;
        for column in &self.columns {
            match row.first_columns(column.child + 1).datum(column.child) {
                None => nulls += 1,
                Some(datum) if column.is_by_value => bytes.extend_from_slice(&datum.to_le_bytes()),
                // SAFETY: the row is of the child's type, so the datum points at so many bytes.
                Some(datum) => bytes.extend_from_slice(unsafe {
                    let size = usize::try_from(column.length)
                        .unwrap_or_else(|_| pgrx::varsize_any(datum as _));
                    std::slice::from_raw_parts(datum as *const u8, size)
                }),
            }
        }
        Some(nulls)
    }
}
