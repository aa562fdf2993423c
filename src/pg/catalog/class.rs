//! A relation's `pg_class` row, without opening it.

use std::ffi::CStr;

use pgrx::ereport;
use pgrx::pg_sys::{self, Oid, errcodes::PgSqlErrorCode::*};

use super::ServerText;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Format, catalog, nodes, version};

const NO_LOCK: pg_sys::LOCKMODE = pg_sys::NoLock as pg_sys::LOCKMODE;

/// A copy of the row.
pub struct PgClass(pg_sys::FormData_pg_class);

impl PgClass {
    pub fn of(relation: Oid) -> Option<Self> {
        catalog::class_of(relation).map(Self)
    }

    pub fn name(&self) -> ServerText {
        ServerText::from(&self.0.relname)
    }

    /// One of the `RELKIND_` constants.
    pub fn kind(&self) -> u8 {
        self.0.relkind as u8
    }

    /// `None` if it names no access method.
    pub fn format(&self) -> Option<Format> {
        (self.0.relam != Oid::INVALID).then(|| catalog::format_of(&self.0))
    }

    pub fn has_rules(&self) -> bool {
        self.0.relhasrules
    }

    /// Partitions do not count.
    pub fn has_inheritance_children(&self) -> bool {
        // SAFETY: a catalog lookup that accepts any OID.
        self.kind() != pg_sys::RELKIND_PARTITIONED_TABLE
            && unsafe { !guarded(|| raw::find_inheritance_children(self.0.oid, NO_LOCK)).is_null() }
    }

    /// Partitions do not count.
    pub fn inherits(&self) -> bool {
        // SAFETY: a catalog lookup that accepts any OID.
        !self.0.relispartition && unsafe { guarded(|| raw::has_superclass(self.0.oid)) }
    }

    pub fn is_of_other_session(&self) -> bool {
        // SAFETY: it accepts any OID.
        unsafe { pg_sys::isOtherTempNamespace(self.0.relnamespace) }
    }

    /// Fails unless the current role has the owner's privileges.
    pub fn check_owner(&self) {
        if !version::owns_table(self.0.oid) {
            // SAFETY: the name ends with a zero.
            unsafe {
                let kind = pg_sys::get_relkind_objtype(self.0.relkind);
                pg_sys::aclcheck_error(
                    pg_sys::AclResult::ACLCHECK_NOT_OWNER,
                    kind,
                    self.0.relname.data.as_ptr(),
                );
            }
        }
    }
}

/// A relation on which this transaction has the strongest lock.
pub struct LockedRelation(Oid);

impl LockedRelation {
    /// Fails if a query of this backend is using it. `command` is for that message. `recheck` runs
    /// first, once the wait is over.
    pub fn new<T>(relation: Oid, command: &CStr, recheck: impl FnOnce() -> T) -> (Self, T) {
        // SAFETY: the relation is closed again, and its lock kept.
        unsafe {
            let open =
                pg_sys::relation_open(relation, pg_sys::AccessExclusiveLock as pg_sys::LOCKMODE);
            let checked = recheck();
            pg_sys::CheckTableNotInUse(open, command.as_ptr());
            pg_sys::relation_close(open, NO_LOCK);
            (Self(relation), checked)
        }
    }

    pub fn children(&self) -> Vec<Oid> {
        // SAFETY: our lock keeps the list as it is.
        unsafe { nodes::oids(guarded(|| raw::find_inheritance_children(self.0, NO_LOCK))) }
    }

    /// Changes the catalogs alone, so both access methods must be heap's in their files. The new one
    /// keeps an AccessShareLock until the transaction ends.
    pub fn set_access_method(&self, to: Format) {
        let table = self.0;
        let (tables, methods) = (pg_sys::RelationRelationId, pg_sys::AccessMethodRelationId);
        let (write, normal) = (
            pg_sys::RowExclusiveLock as pg_sys::LOCKMODE,
            pg_sys::DependencyType::DEPENDENCY_NORMAL,
        );
        let address = |class, object| pg_sys::ObjectAddress {
            classId: class,
            objectId: object,
            objectSubId: 0,
        };
        // SAFETY: we hold the table's strongest lock, so its row exists and nobody else updates it.
        unsafe {
            let method = pg_sys::get_table_am_oid(
                if to == Format::Bulkheap { c"bulkheap" } else { c"heap" }.as_ptr(),
                false,
            );
            // Keeps a concurrent DROP EXTENSION from missing this table.
            pg_sys::LockDatabaseObject(
                methods,
                method,
                0,
                pg_sys::AccessShareLock as pg_sys::LOCKMODE,
            );
            if pg_sys::get_am_name(method).is_null() {
                ereport!(
                    ERROR,
                    ERRCODE_UNDEFINED_OBJECT,
                    "access method \"bulkheap\" does not exist"
                );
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
}
