//! What a load is tied to, and the errors for using it with anything else.

use pgrx::PgSqlErrorCode::{self, *};

use crate::pg::{Error, InsertOptions, Oid, Relation, RowType, Slot, xact};

/// One table, with the columns that it had, in one subtransaction.
#[derive(PartialEq, Eq)]
pub(super) struct Binding {
    pub table: Oid,
    row_type: RowType,
    subtransaction: (u32, u32),
}

#[cold]
pub(super) fn refuse(code: PgSqlErrorCode, message: &str) -> ! {
    Error::new(code, message).raise()
}

impl Binding {
    pub fn new(table: Relation<'_>, options: InsertOptions) -> Self {
        if !table.is_stored_table() {
            refuse(ERRCODE_WRONG_OBJECT_TYPE, "a load needs a table or a materialized view");
        }
        if options.is_of_later_command() {
            refuse(
                ERRCODE_INVALID_TRANSACTION_STATE,
                "the insert options are of another transaction",
            );
        }
        Self { table: table.oid(), row_type: RowType::of(table), subtransaction: xact::identity() }
    }

    /// A WAL record takes the current transaction id, and recovery makes that the rows' `xmin`.
    #[inline]
    pub fn check_subtransaction(&self) {
        if self.subtransaction != xact::identity() {
            refuse(
                ERRCODE_INVALID_TRANSACTION_STATE,
                "a load cannot be used outside the subtransaction that began it",
            );
        }
    }

    pub fn check_table(&self, table: Relation<'_>) {
        self.check_subtransaction();
        if table.oid() != self.table {
            refuse(ERRCODE_INVALID_PARAMETER_VALUE, "a load cannot write to another table");
        }
        if !self.row_type.is_of(table) {
            refuse(ERRCODE_DATATYPE_MISMATCH, "the table's columns have changed during a load");
        }
    }

    pub fn check_row(&self, row: &mut Slot<'_>) {
        if !self.row_type.fits(row) {
            refuse(ERRCODE_DATATYPE_MISMATCH, "the row is not of the type of the load's table");
        }
    }

    /// For rows that were buffered under `self`, and are about to be stored under `other`.
    #[inline]
    pub fn check_same(&self, other: &Self) {
        if !std::ptr::eq(self, other) && self != other {
            refuse(ERRCODE_INVALID_PARAMETER_VALUE, "the rows were buffered for another load");
        }
    }
}
