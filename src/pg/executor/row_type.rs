//! Telling whether a row can be stored in a table.

use pgrx::pg_sys;

use crate::pg::{Oid, Relation, Slot};

/// A column's type, length and alignment. A dropped column has no type, and keeps the others.
type Attribute = (Oid, i16, u8);

/// The columns that a table had at some moment.
#[derive(PartialEq, Eq)]
pub(crate) struct RowType(Box<[Attribute]>);

fn attribute(column: &pg_sys::FormData_pg_attribute) -> Attribute {
    (column.atttypid, column.attlen, column.attalign as u8)
}

impl RowType {
    pub fn of(table: Relation<'_>) -> Self {
        Self(table.columns().iter().map(attribute).collect())
    }

    pub fn is_of(&self, table: Relation<'_>) -> bool {
        table.columns().iter().map(attribute).eq(self.0.iter().copied())
    }

    /// A null fits any column: the planner gives a dropped one a null `int`.
    pub fn fits(&self, row: &mut Slot<'_>) -> bool {
        // The row is asked for its nulls meanwhile, so its descriptor cannot stay borrowed.
        let given = |row: &Slot<'_>, number| row.columns().get(number).map(attribute);
        row.columns().len() == self.0.len()
            && self
                .0
                .iter()
                .enumerate()
                .all(|(number, &wanted)| given(row, number) == Some(wanted) || row.is_null(number))
    }
}

impl Slot<'_> {
    /// Panics unless its values can be read as those of columns with these lengths.
    #[cold]
    pub(in crate::pg) fn check_lengths(&mut self, lengths: impl ExactSizeIterator<Item = i16>) {
        let fits = lengths.len() == self.columns().len()
            && lengths.enumerate().all(|(number, wanted)| {
                self.columns().get(number).is_some_and(|it| it.attlen == wanted)
                    || self.is_null(number)
            });
        assert!(fits, "a row is not of its table's type");
    }
}

impl Relation<'_> {
    /// The slot of a row that is about to be read as this table's. Panics for a row of another type.
    /// The server names a row's table in its slot, and so do we once we have checked the row.
    #[inline(always)]
    pub(in crate::pg) fn own_row(self, row: &mut Slot<'_>) -> *mut pg_sys::TupleTableSlot {
        if row.table() != self.oid() {
            self.check_row(row);
        }
        row.as_ptr()
    }

    #[cold]
    pub(in crate::pg) fn check_row(self, row: &mut Slot<'_>) {
        let columns = self.columns();
        row.check_lengths(
            (0..columns.len()).map(|number| columns.get(number).map_or(0, |it| it.attlen)),
        );
    }
}
