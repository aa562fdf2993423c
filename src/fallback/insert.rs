//! Which INSERTs and tables give the same results when their rows are stored later.

use super::reason::{Kind, Reason};
use super::{for_query, for_table, inert, volatile};
use crate::modify::WriterId;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::{Format, Oid};
use crate::settings;

/// What rules out batching and costs nothing to see.
pub fn for_insert(insert: ModifyTableState<'_>) -> Option<Reason> {
    let kind = if !settings::ENABLED.get() {
        Kind::Disabled
    } else if insert.has_returning() {
        Kind::Returning
    } else if insert.has_on_conflict() {
        Kind::OnConflict
    } else if insert.routes_rows() && insert.has_transition_table() {
        Kind::RoutedTransitionTable
    } else {
        return None;
    };
    Some(kind.into())
}

/// What a statement that can be batched asks of each table that it writes to.
pub struct InsertRules<'q> {
    /// `None` for COPY.
    query: Option<QueryDesc<'q>>,
    /// A CTE deletes from these. Whether a new key is a duplicate depends on when it arrives.
    deleted_from: Vec<Oid>,
    /// A CTE queues AFTER triggers, and ours would no longer come in between them.
    forbids_after_triggers: bool,
}

impl<'q> InsertRules<'q> {
    pub fn of(query: QueryDesc<'q>, insert: ModifyTableState<'_>) -> Result<Self, Reason> {
        if !insert.input_matches_table() {
            return Err(Kind::UnknownPlan.into());
        }
        for_query(query).map_or(Ok(()), Err)?;
        let others = || query.modifying_ctes().flat_map(ModifyTableState::tables);
        let rules = Self {
            query: Some(query),
            forbids_after_triggers: others().any(|other| other.delete_triggers().next().is_some()),
            deleted_from: others().map(|other| other.table().oid()).collect(),
        };
        if !insert.routes_rows() {
            rules.writer_for(insert.root())?;
        }
        Ok(rules)
    }

    pub fn of_copy(insert: ModifyTableState<'_>) -> Result<Self, Reason> {
        let rules = Self { query: None, deleted_from: Vec::new(), forbids_after_triggers: false };
        if !insert.routes_rows() {
            rules.writer_for(insert.root())?;
        } else if insert.has_transition_table() {
            return Err(Kind::RoutedTransitionTable.into());
        }
        Ok(rules)
    }

    /// The table's writer, with a reason if the settings leave the table out. An error says why
    /// its rows must go to the server, with nothing buffered for any table.
    pub fn writer_for(
        &self,
        result: ResultRelInfo<'_>,
    ) -> Result<(WriterId, Option<Reason>), Reason> {
        let table = result.table();
        let writer = match WriterId::for_table(table) {
            Some(writer) => (writer, None),
            None if table.format() == Format::Other => return Err(Kind::UncoveredPartition.into()),
            None => (WriterId::SINGLE, Some(Kind::UncoveredPartition.into())),
        };
        if result.has_before_row_trigger() {
            return Err(Kind::BeforeTrigger.into());
        }
        if self.deleted_from.contains(&table.oid())
            || (self.forbids_after_triggers && result.has_after_row_trigger())
        {
            return Err(Kind::ModifyingCte.into());
        }
        result.open_indexes();
        for_table(table, result.node.options())
            .or_else(|| volatile::in_table(table))
            .or_else(|| volatile::in_indexes(result))
            .or_else(|| inert::after_storing(self.query, result))
            .map_or(Ok(writer), Err)
    }
}
