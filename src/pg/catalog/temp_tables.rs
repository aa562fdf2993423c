//! This backend's temporary tables, and the server's list of those to truncate at commit.

use pgrx::pg_sys::{self, Oid};

use crate::pg::storage::lmgr;
use crate::pg::{Format, Relation, ServerText, catalog, version};

/// What decides whether a table may be left off the server's list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TempTable {
    pub format: Format,
    /// Both ends of a foreign key have triggers.
    pub has_triggers: bool,
    tablespace: Oid,
    file: Oid,
}

impl TempTable {
    /// True also for a table of a third access method, which may keep its rows anywhere.
    pub fn has_pages(self) -> bool {
        // SAFETY: the table exists, and its catalog row names this file.
        self.format == Format::Other
            || unsafe {
                let file = version::open_temporary_file(self.tablespace, self.file);
                pg_sys::smgrnblocks(file, pg_sys::ForkNumber::MAIN_FORKNUM) > 0
            }
    }
}

/// Whether a table that this backend created is still there.
pub fn exists(table: Oid) -> bool {
    describe(table).is_some()
}

/// `None` if the table is gone. Another backend may have used its OID since, but only this one
/// creates tables in its schema.
pub fn describe(table: Oid) -> Option<TempTable> {
    // SAFETY: compares two OIDs.
    let is_ours =
        |class: &pg_sys::FormData_pg_class| unsafe { pg_sys::isTempNamespace(class.relnamespace) };
    let class = catalog::class_of(table).filter(is_ours)?;
    Some(TempTable {
        format: catalog::format_of(&class),
        has_triggers: class.relhastriggers,
        tablespace: class.reltablespace,
        file: class.relfilenode,
    })
}

/// The name of a relation that is being created, if it is a temporary table with storage.
pub fn name_of_new(relation: Oid) -> Option<ServerText> {
    // SAFETY: its catalog row is not visible yet, but its creator has it open in the cache.
    unsafe {
        let entry = pg_sys::RelationIdGetRelation(relation);
        let table = (!entry.is_null()).then(|| Relation::from_raw(entry))?;
        let name = (table.is_temporary() && table.is_plain_table()).then(|| table.name());
        pg_sys::RelationClose(entry);
        name
    }
}

/// Whether the transaction has used a temporary object. Only then does its commit truncate.
#[inline]
pub fn were_accessed() -> bool {
    // SAFETY: read on the backend's only thread.
    unsafe { pg_sys::MyXactFlags as u32 & pg_sys::XACT_FLAGS_ACCESSEDTEMPNAMESPACE != 0 }
}

/// Empties a table as a commit does, for a commit that is over. It holds an AccessExclusiveLock
/// only while it runs, and the current transaction can still be prepared.
pub fn truncate(table: Oid) {
    // SAFETY: callers are in a transaction, and the table is this backend's.
    lmgr::briefly(|| unsafe {
        let flags = pg_sys::MyXactFlags;
        pg_sys::heap_truncate(pg_sys::lappend_oid(std::ptr::null_mut(), table));
        pg_sys::MyXactFlags = flags;
    });
}

/// Puts a table on the server's list or takes it off. An abort undoes either. A table must not
/// be listed twice, because taking it off removes only one entry.
pub fn set_listed(table: Oid, is_listed: bool) {
    // SAFETY: both only edit the list.
    unsafe {
        if is_listed {
            pg_sys::register_on_commit_action(table, pg_sys::OnCommitAction::ONCOMMIT_DELETE_ROWS);
        } else {
            pg_sys::remove_on_commit_action(table);
        }
    }
}
