//! What a command asks of its inserts.

use std::ffi::c_int;

use pgrx::pg_sys;

use super::query::Query;
use super::volatility;
use crate::page::Stamp;

/// What a command asks of every row that it inserts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InsertOptions {
    pub(super) command: pg_sys::CommandId,
    pub(super) flags: c_int,
    pub(super) company: Company,
}

/// Which other processes of this transaction are at work while a table is filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Company {
    /// None, unless the query has workers of which nothing is known.
    None,
    /// Any workers only produce rows, and cannot read the table.
    Producers,
    Writers,
    /// One might cache a block that another has reserved and not yet written past the cache.
    WritersThatMayRead,
}

impl InsertOptions {
    pub(super) fn new(command: pg_sys::CommandId, flags: c_int) -> Self {
        Self { command, flags, company: Company::None }
    }

    /// For the processes of `query`, which together fill a table that its command created.
    pub(crate) fn shared(self, query: Query<'_>) -> Self {
        let may_read = volatility::calls_user_code(query);
        Self {
            company: if may_read { Company::WritersThatMayRead } else { Company::Writers },
            ..self
        }
    }

    /// For the leader of `query`, which alone fills a table that its command created.
    pub(crate) fn serial(self, query: Query<'_>) -> Self {
        let is_unread = query.may_use_workers() && !volatility::calls_user_code(query);
        Self { company: if is_unread { Company::Producers } else { Company::None }, ..self }
    }

    /// Whether other processes append too, which rules out heap's own insert path.
    #[inline]
    pub(crate) fn is_shared(self) -> bool {
        matches!(self.company, Company::Writers | Company::WritersThatMayRead)
    }
    /// An ordinary insert by the current command.
    pub fn current_command() -> Self {
        // SAFETY: raises an error where writing is not allowed.
        Self::new(unsafe { pg_sys::GetCurrentCommandId(true) }, 0)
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
    pub(crate) fn stamp(self) -> Stamp {
        // SAFETY: raises an error where no id can be assigned.
        let transaction = unsafe { pg_sys::GetCurrentTransactionId() }.into_inner();
        Stamp { transaction, command: self.command }
    }
}
