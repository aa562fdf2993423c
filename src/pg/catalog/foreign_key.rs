//! A foreign key's row in `pg_constraint`.

use std::ffi::CStr;

use pgrx::FromDatum;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::{ServerText, read_row};

pub(super) const PG_CONSTRAINT: u32 = 2606;

pub struct ForeignKey {
    pub name: ServerText,
    pub parent: Oid,
    /// The parent's unique index.
    pub index: Oid,
    pub is_match_full: bool,
    pub columns: Vec<KeyPair>,
}

#[derive(Clone, Copy)]
pub struct KeyPair {
    /// Attribute numbers.
    pub child: i16,
    pub parent: i16,
    /// Takes the parent's value, and then the child's.
    pub operator: Oid,
}

impl ForeignKey {
    /// `constraint` must be a foreign key's. Locks the parent as the trigger would, which keeps
    /// REINDEX CONCURRENTLY from dropping the index that is named.
    pub fn lock(constraint: Oid) -> Option<Self> {
        let parent = Self::read(constraint)?.parent;
        // SAFETY: it accepts any OID.
        unsafe { pg_sys::LockRelationOid(parent, pg_sys::RowShareLock as pg_sys::LOCKMODE) };
        Self::read(constraint)
    }

    pub(in crate::pg) fn read(constraint: Oid) -> Option<Self> {
        let cache = SysCacheIdentifier::CONSTROID;
        // SAFETY: none of these columns is null for a foreign key, and each is read as its type.
        read_row(cache, constraint, |row| unsafe {
            let column = |name: &CStr| {
                let number = pg_sys::get_attnum(PG_CONSTRAINT.into(), name.as_ptr());
                pg_sys::SysCacheGetAttr(cache as i32, row, number, &mut false)
            };
            let oid = |name| Oid::from(column(name).value() as u32);
            let [child, parent] =
                [c"conkey", c"confkey"].map(|name| Vec::<i16>::from_datum(column(name), false));
            let operators = Vec::<Oid>::from_datum(column(c"conpfeqop"), false)?;
            let pairs = child?.into_iter().zip(parent?).zip(operators);
            Some(Self {
                name: ServerText::from_ptr(column(c"conname").cast_mut_ptr()),
                parent: oid(c"confrelid"),
                index: oid(c"conindid"),
                is_match_full: column(c"confmatchtype").value() as u8
                    == pg_sys::FKCONSTR_MATCH_FULL,
                columns: pairs
                    .map(|((child, parent), operator)| KeyPair { child, parent, operator })
                    .collect(),
            })
        })?
    }
}
