//! What a command asks of its inserts.

use std::ffi::c_int;

use pgrx::pg_sys;

use crate::page::HeapTupleFields;

/// What a command asks of every row that it inserts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct InsertOptions {
    pub(in crate::pg) command: pg_sys::CommandId,
    pub(in crate::pg) flags: c_int,
}

impl InsertOptions {
    pub(in crate::pg) fn new(command: pg_sys::CommandId, flags: c_int) -> Self {
        Self { command, flags }
    }

    /// An ordinary insert by the current command.
    pub fn current_command() -> Self {
        // SAFETY: raises an error where writing is not allowed.
        Self::new(unsafe { pg_sys::GetCurrentCommandId(true) }, 0)
    }

    /// The rows' `cmin`.
    #[inline]
    pub fn command_id(self) -> u32 {
        self.command
    }

    /// The `TABLE_INSERT_` flags.
    pub fn flags(self) -> i32 {
        self.flags
    }

    /// Whether this transaction has not come to the command yet.
    pub(crate) fn is_of_later_command(self) -> bool {
        // SAFETY: only reads a variable.
        self.command > unsafe { pg_sys::GetCurrentCommandId(false) }
    }

    /// Whether a new snapshot of this transaction would see the rows.
    pub(crate) fn is_of_earlier_command(self) -> bool {
        // SAFETY: only reads a variable.
        self.command < unsafe { pg_sys::GetCurrentCommandId(false) }
    }

    pub(in crate::pg) fn is_seen_by(self, snapshot: &pg_sys::SnapshotData) -> bool {
        snapshot.snapshot_type != pg_sys::SnapshotType::SNAPSHOT_MVCC
            || snapshot.curcid > self.command
    }

    /// Whether the rows are at once visible to every transaction.
    #[inline]
    pub fn is_frozen(self) -> bool {
        self.flags & pg_sys::TABLE_INSERT_FROZEN as c_int != 0
    }

    /// Only for storage that the current subtransaction created, and an abort would remove.
    pub(crate) fn frozen(self) -> Self {
        Self { flags: self.flags | pg_sys::TABLE_INSERT_FROZEN as c_int, ..self }
    }

    /// Whether rows may go into earlier pages that have room, and so out of order.
    pub(crate) fn reuses_free_space(self) -> bool {
        self.flags & pg_sys::TABLE_INSERT_SKIP_FSM as c_int == 0
    }

    /// Whether we know what every flag asks for.
    pub(crate) fn is_understood(self) -> bool {
        self.flags as u32 & !(pg_sys::TABLE_INSERT_FROZEN | pg_sys::TABLE_INSERT_SKIP_FSM) == 0
    }

    /// Assigns the transaction an id if it has none.
    pub(crate) fn tuple_fields(self) -> HeapTupleFields {
        // SAFETY: raises an error where no id can be assigned.
        let transaction = unsafe { pg_sys::GetCurrentTransactionId() }.into_inner();
        HeapTupleFields { transaction, command: self.command }
    }
}
