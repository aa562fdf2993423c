//! Switching a table between heap and bulkheap in the catalogs. Its files are the same in both.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Oid, errcodes::PgSqlErrorCode::*};
use pgrx::{PgLogLevel, ereport};

use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::version;
use crate::pg::{Format, catalog, nodes};

const NO_LOCK: pg_sys::LOCKMODE = pg_sys::NoLock as pg_sys::LOCKMODE;

/// Gives a table, a materialized view or a whole partition tree the format `to`. Returns how
/// many tables with storage changed. `command` is for error messages.
pub fn convert(table: Oid, to: Format, command: &CStr) -> i32 {
    // SAFETY: both only raise errors.
    unsafe {
        pg_sys::PreventCommandIfReadOnly(command.as_ptr());
        pg_sys::PreventCommandIfParallelMode(command.as_ptr());
    }
    let mut changed = 0;
    let mut pending = vec![table];
    while let Some(member) = pending.pop() {
        let Some(class) = lock_if_allowed(member, member == table, command) else { continue };
        let is_partitioned = class.relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE;
        if is_partitioned {
            // SAFETY: our lock on the parent keeps its list of partitions as it is.
            pending.extend(unsafe {
                nodes::oids(guarded(|| raw::find_inheritance_children(member, NO_LOCK)))
            });
        }
        let is_unset = class.relam == Oid::INVALID;
        let from = if is_unset { Format::Heap } else { catalog::format_of(&class) };
        if from == Format::Other {
            refuse(
                ERRCODE_FEATURE_NOT_SUPPORTED,
                &class,
                "It uses an access method other than heap or bulkheap.",
            );
        }
        if from != to && (!is_partitioned || version::PARTITIONED_TABLES_HAVE_ACCESS_METHOD) {
            set_access_method(member, to);
            changed += i32::from(!is_partitioned);
        }
    }
    changed
}

/// Locks a member of the tree and returns its row, or `None` for a foreign partition.
fn lock_if_allowed(
    table: Oid,
    is_named: bool,
    command: &CStr,
) -> Option<pg_sys::FormData_pg_class> {
    // Before the lock, so that a stranger cannot block the table, and again after the wait.
    check_allowed(table, is_named)?;
    // SAFETY: the relation is closed again, and its lock kept.
    unsafe {
        let relation =
            pg_sys::relation_open(table, pg_sys::AccessExclusiveLock as pg_sys::LOCKMODE);
        let class = check_allowed(table, is_named);
        pg_sys::CheckTableNotInUse(relation, command.as_ptr());
        pg_sys::relation_close(relation, NO_LOCK);
        class
    }
}

fn check_allowed(table: Oid, is_named: bool) -> Option<pg_sys::FormData_pg_class> {
    let Some(class) = catalog::class_of(table) else {
        ereport!(
            ERROR,
            ERRCODE_UNDEFINED_TABLE,
            format!("relation with OID {} does not exist", table.to_u32())
        );
    };
    let kind = class.relkind as u8;
    if kind == pg_sys::RELKIND_FOREIGN_TABLE && !is_named {
        return None;
    }
    // SAFETY: the name ends with a zero, and the lookups accept any OID.
    unsafe {
        if !version::owns_table(table) {
            let kind = pg_sys::get_relkind_objtype(class.relkind);
            pg_sys::aclcheck_error(
                pg_sys::AclResult::ACLCHECK_NOT_OWNER,
                kind,
                class.relname.data.as_ptr(),
            );
        }
        if pg_sys::isOtherTempNamespace(class.relnamespace) {
            refuse(
                ERRCODE_FEATURE_NOT_SUPPORTED,
                &class,
                "It is a temporary table of another session.",
            );
        }
    }
    if !matches!(
        kind,
        pg_sys::RELKIND_RELATION | pg_sys::RELKIND_MATVIEW | pg_sys::RELKIND_PARTITIONED_TABLE
    ) {
        refuse(
            ERRCODE_WRONG_OBJECT_TYPE,
            &class,
            "Only tables and materialized views can be converted.",
        );
    }
    if table.to_u32() < pg_sys::FirstNormalObjectId {
        refuse(ERRCODE_INSUFFICIENT_PRIVILEGE, &class, "It is a system catalog.");
    }
    Some(class)
}

fn refuse(code: pgrx::PgSqlErrorCode, class: &pg_sys::FormData_pg_class, detail: &str) -> ! {
    // The name goes through the server's own formatting, which keeps the database's encoding.
    unsafe extern "C-unwind" {
        fn errstart(level: i32, domain: *const std::ffi::c_char) -> bool;
        fn errcode(code: i32) -> i32;
        fn errmsg(format: *const std::ffi::c_char, ...) -> i32;
        fn errdetail(format: *const std::ffi::c_char, ...) -> i32;
        fn errfinish(file: *const std::ffi::c_char, line: i32, function: *const std::ffi::c_char);
    }
    // SAFETY: `ereport`, with arguments that match the formats.
    unsafe {
        guarded(|| {
            errstart(PgLogLevel::ERROR as i32, std::ptr::null());
            errcode(code as i32);
            errmsg(
                c"cannot change the access method of \"%s\"".as_ptr(),
                class.relname.data.as_ptr(),
            );
            errdetail(c"%.*s".as_ptr(), detail.len() as i32, detail.as_ptr());
            errfinish(c"convert.rs".as_ptr(), line!() as i32, c"refuse".as_ptr());
        });
    }
    unreachable!("an error does not return")
}

fn set_access_method(table: Oid, to: Format) {
    let (tables, methods) = (pg_sys::RelationRelationId, pg_sys::AccessMethodRelationId);
    let (write, normal) =
        (pg_sys::RowExclusiveLock as pg_sys::LOCKMODE, pg_sys::DependencyType::DEPENDENCY_NORMAL);
    let address =
        |class, object| pg_sys::ObjectAddress { classId: class, objectId: object, objectSubId: 0 };
    // SAFETY: we hold the table's strongest lock, so its row exists and nobody else updates it.
    unsafe {
        let method = pg_sys::get_table_am_oid(
            if to == Format::Bulkheap { c"bulkheap" } else { c"heap" }.as_ptr(),
            false,
        );
        // Keeps a concurrent DROP EXTENSION from missing this table.
        pg_sys::LockDatabaseObject(methods, method, 0, pg_sys::AccessShareLock as pg_sys::LOCKMODE);
        if pg_sys::get_am_name(method).is_null() {
            ereport!(ERROR, ERRCODE_UNDEFINED_OBJECT, "access method \"bulkheap\" does not exist");
        }

        let catalog = pg_sys::table_open(tables, write);
        let row = catalog::read_row(pg_sys::SysCacheIdentifier::RELOID, table, |row| {
            pg_sys::heap_copytuple(row)
        })
        .expect("the table is locked");
        (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_class>(row)).relam = method;
        pg_sys::CatalogTupleUpdate(catalog, &raw mut (*row).t_self, row);
        pg_sys::table_close(catalog, write);

        // Heap is built in, so a dependency on it is not recorded.
        pg_sys::deleteDependencyRecordsForClass(tables, table, methods, normal as _);
        pg_sys::recordDependencyOn(&address(tables, table), &address(methods, method), normal);
        pg_sys::CommandCounterIncrement();
    }
}
