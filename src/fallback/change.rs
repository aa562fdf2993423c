//! Which UPDATEs, upserts and MERGEs give the same results when their index entries wait.

use super::inert::is_repeatable;
use super::other_writers::OtherWriters;
use super::reason::{Kind, Reason};
use super::search::Search;
use super::{for_query, for_settings, for_storage, for_table, for_target, volatile};
use crate::modify::WriterId;
use crate::pg::Format;
use crate::pg::access::index::OpenIndex;
use crate::pg::access::xact;
use crate::pg::executor::modify_table::{ModifyTableState, Operation};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::executor::update::WhenClauses;

pub struct ChangeRules {
    others: OtherWriters,
}

impl ChangeRules {
    pub fn of(query: QueryDesc<'_>, node: ModifyTableState<'_>) -> Result<Self, Reason> {
        for_target(node).or_else(for_settings).map_or(Ok(()), Err)?;
        if node.operation() == Operation::Upsert && !node.input_matches_table() {
            return Err(Kind::UnknownPlan.into());
        }
        if node.operation() == Operation::Merge && only_deletes(node) {
            return Err(Kind::Delete.into());
        }
        for_query(query).map_or(Ok(Self { others: OtherWriters::of(query, node) }), Err)
    }

    /// An error says why the table is left to the server altogether.
    pub fn writer_for(&self, result: ResultRelInfo<'_>) -> Result<WriterId, Reason> {
        let table = result.table();
        let writer = WriterId::for_table(table)
            .ok_or_else(|| Kind::UncoveredPartition.because_of(table.name()))?;
        if table.format() == Format::Other {
            let is_upsert = result.node.operation() == Operation::Upsert;
            return Err(if is_upsert { Kind::OnConflict.into() } else { for_storage(table) });
        }
        (self.others.for_table(table))
            .or_else(|| for_table(table, result.node.options()))
            .or_else(|| volatile::in_table(table))
            .map_or(Ok(writer), Err)
    }
}

fn only_deletes(merge: ModifyTableState<'_>) -> bool {
    let mut clauses = merge.tables().flat_map(ResultRelInfo::when_changing);
    !WhenClauses::not_matched(merge).may_insert() && !clauses.any(|it| it.may_update())
}

/// Whether we may start on a row of this table, and still leave it to the server when it turns out
/// not to be ordinary. All that we evaluate until then is evaluated again.
pub fn can_be_retaken(result: ResultRelInfo<'_>) -> bool {
    let (node, table) = (result.node, result.table());
    let is_upsert = node.operation() == Operation::Upsert;
    let is_merge = node.operation() == Operation::Merge;
    let when_matched = result.when_matched();
    let expressions = (table.check_constraints().into_iter())
        .chain(table.generation_expressions())
        .chain(result.table().partition_bounds())
        .chain(result.all_check_options())
        .chain(result.arbiters().flat_map(OpenIndex::expressions))
        .chain(node.on_conflict_expressions())
        .chain(when_matched.expressions());
    let needs_server = node.has_returning()
        || node.has_transition_table()
        || result.has_before_update_trigger()
        || (is_upsert && result.has_before_row_trigger())
        || (is_merge && result.has_check_options())
        // Minor releases differ in how they check a conflicting row, and in its predicate lock.
        || (is_upsert && (result.has_check_options() || xact::is_serializable()))
        || !result.when_not_matched_by_source().is_empty();
    !needs_server && Search::expressions(expressions).all(|part| is_repeatable(&part))
}

/// For a MERGE that has too often had to finish its inserts before it could change a row.
pub fn for_merge_order() -> Reason {
    Kind::MergeOrder.into()
}
