//! Telling whether a row can be stored in a table.

use pgrx::{PgTupleDesc, pg_sys};

use crate::pg::{Oid, Relation, Slot};

/// A column's type, length and alignment. A dropped column has no type, and keeps the others.
type Attribute = (Oid, i16, u8);

/// The columns that a table had at some moment.
#[derive(PartialEq, Eq)]
pub(crate) struct RowType(Box<[Attribute]>);

fn attributes(descriptor: &PgTupleDesc<'_>) -> impl Iterator<Item = Attribute> {
    let read = |column: &pg_sys::FormData_pg_attribute| {
        (column.atttypid, column.attlen, column.attalign as u8)
    };
    descriptor.iter().map(read)
}

impl RowType {
    pub fn of(table: Relation<'_>) -> Self {
        Self(attributes(&table.columns()).collect())
    }

    pub fn is_of(&self, table: Relation<'_>) -> bool {
        attributes(&table.columns()).eq(self.0.iter().copied())
    }

    /// A null fits any column: the planner gives a dropped one a null `int`.
    pub fn fits(&self, row: &mut Slot<'_>) -> bool {
        // SAFETY: a slot keeps its descriptor while it holds a row.
        let columns =
            unsafe { PgTupleDesc::from_pg_unchecked((*row.as_ptr()).tts_tupleDescriptor) };
        columns.len() == self.0.len()
            && (attributes(&columns).zip(&self.0).enumerate())
                .all(|(number, (given, &wanted))| given == wanted || row.is_null(number))
    }
}
