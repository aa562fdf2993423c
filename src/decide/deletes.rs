//! Whether the rows of a page may wait to be deleted together.
//!
//! Such a row may have to go back to the server, which no reader could wait for. So unlike a new row it
//! cannot be stored for code that turns up later, and the statement must have no code that could tell.

use pgrx::pg_sys::{
    MinTransactionIdAttributeNumber as XMIN, SelfItemPointerAttributeNumber as CTID,
};

use super::code::inert::{is_inert, is_subquery};
use super::code::reads_no_table::reads_no_table;
use super::code::search::{Part, Search};
use super::code::volatile;
use super::other_writers::OtherWriters;
use super::{Allowed, Kind};
use crate::pg::catalog::types;
use crate::pg::{Events, ModifyTableState, OpenIndex, Operation, QueryDesc, ResultRelInfo};

/// Whether none of these parts can read a table, take a lock or change a setting.
pub(super) fn cannot_tell(mut parts: impl Iterator<Item = Part>) -> Allowed {
    let is_blind = |function| Search::functions([function]).all(|part| is_blind_call(&part));
    parts.try_for_each(|part| {
        let is_fit = match &part {
            Part::Call(_) => is_blind_call(&part),
            Part::Value(kind) => {
                is_inert(&part) || types::functions_of(*kind).into_iter().all(is_blind)
            }
            Part::Node(_) | Part::SystemColumn(CTID | XMIN) => true,
            _ => is_inert(&part) || is_subquery(&part),
        };
        let function = || part.into_function().map(|it| it.name);
        if is_fit { Ok(()) } else { Err(Kind::DeleteFunction.because_of(function())) }
    })
}

fn is_blind_call(part: &Part) -> bool {
    match part {
        Part::Call(function) if function.is_built_in => volatile::is_harmless(function),
        Part::Call(function) => reads_no_table(function.oid),
        _ => true,
    }
}

pub(super) fn can_wait(
    query: QueryDesc<'_>,
    node: ModifyTableState<'_>,
    others: &OtherWriters,
) -> Allowed {
    Kind::DeleteOrder.unless(!query.locks_rows())?;
    cannot_tell(Search::query(query))?;
    // The input is read ahead of what is returned.
    Kind::Returning
        .unless(!node.has_returning() || !volatile::tells_order(Search::query(query)))?;
    if !others.is_interleaved {
        return Ok(());
    }
    // That is how rows are moved to an archive. A further CTE could ask for rows once this run has dropped them.
    let top = query.top_writer().filter(|_| query.modifying_ctes().eq([node]));
    top.map_or(Err(Kind::DeleteOrder.into()), only_appends)
}

/// Whether a node takes no lock, shows no order and runs no code of its table's for a row.
fn only_appends(node: ModifyTableState<'_>) -> Allowed {
    let (result, table) = (node.root(), node.root().table());
    let is_plain =
        node.operation() == Operation::Insert && table.is_plain_table() && !table.is_decoded();
    Kind::DeleteOrder.unless(is_plain && !result.has_trigger(Events::INSERT))?;
    result.open_indexes();
    Kind::DeleteOrder.unless(!result.indexes().any(OpenIndex::claims_keys))?;
    volatile::in_indexes(result)?;
    let stored = table.generation_expressions().into_iter().chain(table.partition_bounds());
    cannot_tell(volatile::parts_of(table).chain(Search::stored(stored)))
}

/// The part of that which is about one table.
pub(super) fn of_table(result: ResultRelInfo<'_>) -> Allowed {
    Kind::DeleteTrigger
        .if_any(result.has_before_delete_trigger().then(|| result.table().name()))?;
    cannot_tell(Search::stored(result.when_clauses(Events::DELETE).into_iter().map(|it| it.1)))
}
