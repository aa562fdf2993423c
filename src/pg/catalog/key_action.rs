//! What a foreign key does to its child once a parent row is deleted or gets another key. No table is locked.

use pgrx::FromDatum;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::{ServerText, class_of, read_row};
use crate::pg::sys::raw;
use crate::pg::{Events, version};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// NO ACTION or RESTRICT.
    Refuse,
    Delete,
    /// CASCADE, for an UPDATE.
    Follow,
    SetNull,
    SetDefault,
}

pub struct KeyAction {
    pub name: ServerText,
    pub parent: Oid,
    pub child: Oid,
    pub effect: Effect,
    pub columns: Vec<KeyPair>,
}

/// A column of the parent's key, and the child's that refers to it.
pub struct KeyPair {
    pub parent: Column,
    pub child: Column,
    /// What a partition of the child has it as.
    pub(in crate::pg) child_name: ServerText,
    /// It takes the parent's value first.
    pub(in crate::pg) operator: Oid,
    /// That operator's function. `None` unless it needs no cast, and both columns' collations give the same answers.
    pub equality: Option<Oid>,
    /// Whether an effect that updates the child changes it.
    pub is_set: bool,
}

#[derive(Clone, Copy)]
pub struct Column {
    /// From 0.
    pub number: usize,
    pub kind: Oid,
    pub base_type: Oid,
    pub modifier: i32,
    pub(in crate::pg) collation: Oid,
}

impl Column {
    fn of(table: Oid, number: i16) -> Self {
        let (mut kind, mut modifier, mut collation) = (Oid::INVALID, 0, Oid::INVALID);
        // SAFETY: catalog lookups, for a column that a constraint depends on.
        let base_type = unsafe {
            pg_sys::get_atttypetypmodcoll(table, number, &mut kind, &mut modifier, &mut collation);
            pg_sys::getBaseType(kind)
        };
        Self { number: number as usize - 1, kind, base_type, modifier, collation }
    }
}

/// Whether the same values are equal under both.
pub(in crate::pg) fn agree(collations: [Oid; 2]) -> bool {
    // SAFETY: a catalog lookup, for a collation that a column or an index depends on.
    let is_bytewise =
        |&it: &Oid| it == Oid::INVALID || unsafe { pg_sys::get_collation_isdeterministic(it) };
    collations[0] == collations[1] || collations.iter().all(is_bytewise)
}

impl KeyAction {
    /// `event` is DELETE or UPDATE. `None` for a key with a period, or one that has been dropped.
    pub fn of(constraint: Oid, event: Events) -> Option<Self> {
        let cache = SysCacheIdentifier::CONSTROID;
        // SAFETY: each column is read as its type. Only the list of columns to set can be null.
        read_row(cache, constraint, |row| unsafe {
            let column = |number: u32| {
                let mut is_null = false;
                (pg_sys::SysCacheGetAttr(cache as i32, row, number as i16, &mut is_null), is_null)
            };
            let numbers = |number| Vec::<i16>::from_datum(column(number).0, column(number).1);
            let [parent, child, index] = [
                raw::Anum_pg_constraint_confrelid,
                raw::Anum_pg_constraint_conrelid,
                raw::Anum_pg_constraint_conindid,
            ]
            .map(|it| Oid::from(column(it).0.value() as u32));
            (class_of(index)?.relam == pg_sys::BTREE_AM_OID).then_some(())?;
            let is_delete = event == Events::DELETE;
            let code = if is_delete {
                raw::Anum_pg_constraint_confdeltype
            } else {
                raw::Anum_pg_constraint_confupdtype
            };
            let effect = match column(code).0.value() as u8 {
                pg_sys::FKCONSTR_ACTION_NOACTION | pg_sys::FKCONSTR_ACTION_RESTRICT => {
                    Effect::Refuse
                }
                pg_sys::FKCONSTR_ACTION_CASCADE if is_delete => Effect::Delete,
                pg_sys::FKCONSTR_ACTION_CASCADE => Effect::Follow,
                pg_sys::FKCONSTR_ACTION_SETNULL => Effect::SetNull,
                pg_sys::FKCONSTR_ACTION_SETDEFAULT => Effect::SetDefault,
                _ => return None,
            };
            let set = version::columns_set_on_delete().filter(|_| is_delete).and_then(numbers);
            let operators =
                Vec::<Oid>::from_datum(column(raw::Anum_pg_constraint_conpfeqop).0, false)?;
            let pairs = numbers(raw::Anum_pg_constraint_confkey)?
                .into_iter()
                .zip(numbers(raw::Anum_pg_constraint_conkey)?);
            let describe = |((of_parent, of_child), operator)| {
                let child_name =
                    ServerText::from_allocated(pg_sys::get_attname(child, of_child, false));
                let (parent, child) = (Column::of(parent, of_parent), Column::of(child, of_child));
                let (mut left, mut right) = (Oid::INVALID, Oid::INVALID);
                pg_sys::op_input_types(operator, &mut left, &mut right);
                let is_plain = pg_sys::IsBinaryCoercible(parent.kind, left)
                    && pg_sys::IsBinaryCoercible(child.kind, right)
                    && agree([parent.collation, child.collation]);
                let is_set = set.as_ref().is_none_or(|set| set.contains(&of_child));
                KeyPair {
                    parent,
                    child,
                    child_name,
                    operator,
                    equality: is_plain.then(|| pg_sys::get_opcode(operator)),
                    is_set,
                }
            };
            let name =
                ServerText::from_ptr(column(raw::Anum_pg_constraint_conname).0.cast_mut_ptr());
            Some(Self {
                name,
                parent,
                child,
                effect,
                columns: pairs.zip(operators).map(describe).collect(),
            })
        })?
    }

    /// Whether it looks for the same rows as another does, by values of the same types.
    pub fn has_children_of(&self, other: &Self) -> bool {
        let search = |it: &KeyPair| (it.child.number, it.operator, it.parent.kind);
        (self.child, self.effect) == (other.child, other.effect)
            && self.columns.iter().map(search).eq(other.columns.iter().map(search))
    }

    /// What its query does to the child's rows. `None` if it only reads them.
    pub fn child_event(&self) -> Option<Events> {
        match self.effect {
            Effect::Refuse => None,
            Effect::Delete => Some(Events::DELETE),
            _ => Some(Events::UPDATE),
        }
    }
}
