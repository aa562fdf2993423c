//! Which statements and tables give the same results when their rows are stored later.

use crate::modify::{obstacle_in, obstacle_in_query};
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::{Format, Oid};
use crate::stats::{Cause, Reason};
use crate::{fallback, settings};

/// What rules out batching and costs nothing to see.
pub fn plain_obstacle(insert: ModifyTableState<'_>) -> Option<Cause> {
    if !settings::ENABLED.get() {
        Some(Cause::Disabled)
    } else if insert.has_returning() {
        Some(Cause::Returning)
    } else if insert.has_on_conflict() {
        Some(Cause::OnConflict)
    } else if insert.routes_rows() && insert.has_transition_table() {
        Some(Cause::RoutedTransitionTable)
    } else {
        None
    }
}

/// What a statement that can be batched asks of each table that it writes to.
pub struct Rules<'q> {
    query: QueryDesc<'q>,
    /// A CTE deletes from these. Whether a new key is a duplicate depends on when it arrives.
    deleted_from: Vec<Oid>,
    /// A CTE queues AFTER triggers, and ours would no longer come in between them.
    forbids_after_triggers: bool,
}

impl<'q> Rules<'q> {
    pub fn of(query: QueryDesc<'q>, insert: ModifyTableState<'_>) -> Result<Self, Reason> {
        if !insert.input_matches_table() {
            return Err(Cause::UnknownPlan.into());
        }
        if let Some(reason) = obstacle_in_query(query) {
            return Err(reason);
        }
        let others = query.other_writes();
        let rules = Self {
            query,
            forbids_after_triggers: others.iter().any(|other| other.queues_after_triggers),
            deleted_from: others.into_iter().flat_map(|other| other.tables).collect(),
        };
        match (!insert.routes_rows()).then(|| rules.obstacle_in(insert, insert.root())).flatten() {
            Some(reason) => Err(reason),
            None => Ok(rules),
        }
    }

    /// Why this table's rows must go to the server, with nothing buffered for any table.
    pub fn obstacle_in(
        &self,
        insert: ModifyTableState<'_>,
        result: ResultRelInfo<'_>,
    ) -> Option<Reason> {
        let table = result.table();
        if table.format() == Format::Other {
            Some(Cause::UncoveredPartition.into())
        } else if result.has_before_row_trigger() {
            Some(Cause::BeforeTrigger.into())
        } else if self.deleted_from.contains(&table.oid())
            || (self.forbids_after_triggers && result.has_after_row_trigger())
        {
            Some(Cause::ModifyingCte.into())
        } else {
            result.open_indexes();
            obstacle_in(table, insert.options())
                .or_else(|| fallback::in_table(table))
                .or_else(|| fallback::in_indexes(result))
                .or_else(|| fallback::after_storing(self.query, result))
        }
    }
}
