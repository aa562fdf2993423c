//! Switching a table between heap and bulkheap in the catalogs. Its files are the same in both.

use std::ffi::CStr;

use pgrx::PgSqlErrorCode::{self, *};
use pgrx::pg_sys::{
    RELKIND_FOREIGN_TABLE, RELKIND_MATVIEW, RELKIND_PARTITIONED_TABLE, RELKIND_RELATION,
};

use crate::pg::catalog::class::{LockedRelation, PgClass};
use crate::pg::sys::elog;
use crate::pg::{Error, Format, Oid, catalog, version};

/// Gives a table, a materialized view or a whole partition tree the format `to`. Returns how
/// many tables with storage changed. `command` is for error messages.
pub fn convert(table: Oid, to: Format, command: &CStr) -> i32 {
    elog::prevent_if_unable_to_write(command);
    let mut changed = 0;
    let mut pending = vec![table];
    while let Some(member) = pending.pop() {
        // Before the lock, so that a stranger cannot block the table, and again after the wait.
        let check = || check_allowed(member, member == table);
        let Some((locked, Some(class))) =
            check().map(|_| LockedRelation::new(member, command, check))
        else {
            continue;
        };
        let is_partitioned = class.kind() == RELKIND_PARTITIONED_TABLE;
        if is_partitioned {
            pending.extend(locked.children());
        }
        let from = class.format().unwrap_or(Format::Heap);
        if from == Format::Other {
            refuse(
                ERRCODE_FEATURE_NOT_SUPPORTED,
                &class,
                "It uses an access method other than heap or bulkheap.",
            );
        }
        if from != to && (!is_partitioned || version::PARTITIONED_TABLES_HAVE_ACCESS_METHOD) {
            locked.set_access_method(to);
            changed += i32::from(!is_partitioned);
        }
    }
    changed
}

/// Returns the table's row, or `None` for a foreign partition.
fn check_allowed(table: Oid, is_named: bool) -> Option<PgClass> {
    let class = PgClass::of(table).unwrap_or_else(|| elog::raise_missing_relation(table));
    if class.kind() == RELKIND_FOREIGN_TABLE && !is_named {
        return None;
    }
    class.check_owner();
    if class.is_of_other_session() {
        refuse(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            &class,
            "It is a temporary table of another session.",
        );
    }
    if !matches!(class.kind(), RELKIND_RELATION | RELKIND_MATVIEW | RELKIND_PARTITIONED_TABLE) {
        refuse(
            ERRCODE_WRONG_OBJECT_TYPE,
            &class,
            "Only tables and materialized views can be converted.",
        );
    }
    if catalog::is_built_in(table) {
        refuse(ERRCODE_INSUFFICIENT_PRIVILEGE, &class, "It is a system catalog.");
    }
    Some(class)
}

fn refuse(code: PgSqlErrorCode, class: &PgClass, detail: &str) -> ! {
    let message = [b"cannot change the access method of \"", &class.name().0[..], b"\""].concat();
    Error::new(code, &message).detail(detail).raise()
}
