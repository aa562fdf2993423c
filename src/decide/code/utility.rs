//! The commands that could meet waiting rows without starting a query.

use pgrx::pg_sys::NodeTag::*;

use crate::pg::Oid;
use crate::pg::nodes::utility::AnyUtilityStmt;

/// The tables that a command may read or write, other than through queries.
#[derive(Clone, Copy)]
pub enum Scans {
    Nothing,
    /// None, but its queries may run in a subtransaction.
    InSubtransaction,
    Table(Oid),
    AnyTable,
}

impl Scans {
    /// What is harmless is listed, so that whatever is unknown is not.
    pub fn of(statement: AnyUtilityStmt<'_>) -> Self {
        if let Some(table) = statement.only_table() {
            return table.map_or(Self::Nothing, Self::Table);
        }
        match statement.tag() {
            // Like TRUNCATE, it refuses a table that is being loaded.
            T_DropStmt if statement.drops_table() => Self::Nothing,
            T_CallStmt | T_DoStmt => Self::InSubtransaction,
            // A new partition has the default one checked.
            T_CreateStmt if !statement.creates_partition() => Self::Nothing,
            T_AlterSeqStmt | T_CheckPointStmt | T_ClosePortalStmt | T_CommentStmt
            | T_CreateSeqStmt | T_CreateTableAsStmt | T_DeallocateStmt | T_DeclareCursorStmt
            | T_ExecuteStmt | T_ExplainStmt | T_FetchStmt | T_GrantRoleStmt | T_GrantStmt
            | T_ListenStmt | T_LockStmt | T_NotifyStmt | T_PrepareStmt | T_TransactionStmt
            | T_TruncateStmt | T_UnlistenStmt | T_VariableSetStmt | T_VariableShowStmt
            | T_ViewStmt => Self::Nothing,
            _ => Self::AnyTable,
        }
    }
}
