//! Which of our tables and columns are the publisher's.

use std::ffi::{CStr, CString};

use pgrx::pg_sys::{self, LOCKMODE, Oid};

use crate::pg::sys::raw::{self, guarded};
use crate::pg::xact;

/// A copy of what the server has worked out.
pub struct Mapping {
    /// This transaction has locked it for writing.
    pub table: Oid,
    /// The publisher's schema and table.
    pub(super) names: [CString; 2],
    /// The publisher's columns.
    pub(super) columns: Vec<CString>,
    /// For each of our columns, the publisher's.
    pub(super) sources: Vec<Option<Source>>,
}

#[derive(Clone, Copy)]
pub(super) struct Source {
    pub place: usize,
    /// It is part of the publisher's replica identity.
    pub is_key: bool,
}

impl Mapping {
    /// For the publisher's OID of a table. `None` while that is being synchronized.
    pub fn of(relation: u32) -> Option<Self> {
        let lock = pg_sys::RowExclusiveLock as LOCKMODE;
        // SAFETY: the server has the table closed between messages. An open one has its map, and its names.
        xact::with_snapshot(|| unsafe {
            let entry = guarded(|| raw::logicalrep_rel_open(relation, lock));
            let (remote, map) = (&(*entry).remoterel, &*(*entry).attrmap);
            let copy = |name| CStr::from_ptr(name).to_owned();
            let source = |column| {
                let place = usize::try_from(*map.attnums.add(column)).ok()?;
                Some(Source { place, is_key: pg_sys::bms_is_member(place as i32, remote.attkeys) })
            };
            let mapping = ((*entry).state as u8 == raw::SUBREL_STATE_READY).then(|| Self {
                table: (*entry).localreloid,
                names: [copy(remote.nspname), copy(remote.relname)],
                columns: (0..remote.natts as usize)
                    .map(|n| copy(*remote.attnames.add(n)))
                    .collect(),
                sources: (0..map.maplen as usize).map(source).collect(),
            });
            let released = if mapping.is_some() { pg_sys::NoLock as LOCKMODE } else { lock };
            guarded(|| raw::logicalrep_rel_close(entry, released));
            mapping
        })
    }

    /// How many the publisher sends.
    pub fn column_count(&self) -> usize {
        self.columns.len()
    }
}
