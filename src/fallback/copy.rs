//! The COPY commands whose rows we leave to the server's own loop.

use pgrx::pg_sys::TableOidAttributeNumber;

use super::inert;
use super::reason::{Kind, Reason};
use super::search::{Part, Search};
use super::{for_settings, for_storage, volatile};
use crate::pg::catalog::Volatility;
use crate::pg::catalog::partitions::{self, Partition};
use crate::pg::commands::copy_state::CopyFromState;
use crate::pg::nodes::tree::Node;
use crate::pg::{Format, Relation};
use crate::settings;

/// What the settings say, before anything is set up.
pub fn for_copy_settings() -> Option<Reason> {
    for_settings().or_else(|| (!settings::COPY.get()).then(|| Kind::CopySetting.into()))
}

/// Call before any row is read. `None` if the settings leave out all that its rows could go to.
pub fn for_copy(copy: CopyFromState<'_>) -> Option<Result<(), Reason>> {
    let table = copy.table();
    if copy.is_within(settings::min_rows()) {
        return Some(Err(Kind::FewRows.into()));
    }
    let leaves = if table.is_partitioned() { partitions::leaves_of(table) } else { Vec::new() };
    if table.is_partitioned() && !leaves.iter().any(|leaf| settings::covers(leaf.format)) {
        return settings::covers(Format::Heap).then(|| Err(for_storage(table)));
    }
    let uses_batches = copy.uses_batches();
    let checks = leaves.iter().flat_map(|leaf| &leaf.checks).copied();
    Some(
        leaves
            .iter()
            .find_map(|leaf| in_partition(leaf, uses_batches))
            .or_else(|| in_expressions(copy, checks, uses_batches))
            .map_or(Ok(()), Err),
    )
}

/// Its rows would have to be inserted singly, and the triggers of the others' reordered.
fn in_partition(partition: &Partition<'_>, uses_batches: bool) -> Option<Reason> {
    if partition.format == Format::Other {
        Some(Kind::UncoveredPartition.because_of(partition.name.clone()))
    } else if let Some(name) = partition.before_row_trigger.as_ref().filter(|_| uses_batches) {
        Some(Kind::BeforeTrigger.because_of(name.clone()))
    } else {
        inert::in_when_clauses(&partition.when_clauses, true, || !uses_batches)
    }
}

/// Such a trigger would run before we have control, and could change the table.
pub fn for_statement_trigger(table: Relation<'_>) -> Option<Reason> {
    table.before_statement_insert_trigger().map(|name| Kind::CopyStatementTrigger.because_of(name))
}

/// Code that reads the table sees just the batches that stock has stored so far. We cannot show it
/// those, so nothing may run that could hide such code. Nor may anything tell a value's form.
fn in_expressions<'a>(
    copy: CopyFromState<'a>,
    checks: impl Iterator<Item = Node<'a>>,
    uses_batches: bool,
) -> Option<Reason> {
    let table = copy.table();
    let expressions = copy.expressions().into_iter().chain(table.check_constraints()).chain(checks);
    let parts: Vec<_> =
        Search::expressions(expressions).chain(Search::types(table.column_types())).collect();
    let unfit = parts.iter().find_map(|part| match part {
        Part::Call(function) => {
            let is_open = function.is_polymorphic && function.volatility == Volatility::Stable;
            let is_users = !function.is_built_in && function.symbol.is_none();
            (is_open || (is_users && uses_batches))
                .then(|| Kind::CopyFunction.because_of(function.name.clone()))
        }
        Part::SystemColumn(column) if *column != TableOidAttributeNumber => {
            Some(Kind::CopyFunction.into())
        }
        _ => None,
    });
    let search = if uses_batches { volatile::any_reader } else { volatile::beyond_the_net };
    search(parts.into_iter()).or(unfit)
}
