//! The COPY commands whose rows we leave to the server's own loop.

use super::reason::{Kind, Reason};
use super::search::{Part, Search};
use super::volatile::volatile_function;
use crate::pg::Format;
use crate::pg::catalog::{Volatility, partitions};
use crate::pg::commands::copy_state::CopyFromState;
use crate::settings;

/// What the settings say, before anything is set up.
pub fn for_copy_settings() -> Option<Reason> {
    if !settings::ENABLED.get() {
        Some(Kind::Disabled.into())
    } else {
        (!settings::COPY.get()).then(|| Kind::CopySetting.into())
    }
}

/// Call before any row is read. `None` if the settings cover no table that its rows could go to.
pub fn for_copy(copy: CopyFromState<'_>) -> Option<Result<(), Reason>> {
    let table = copy.table();
    if copy.is_within(settings::min_rows()) {
        return Some(Err(Kind::FewRows.into()));
    }
    if table.is_partitioned() {
        let leaves = partitions::leaves_of(table.oid());
        if !leaves.iter().any(|leaf| settings::covers(leaf.format)) {
            return None;
        }
        // Their rows would have to be inserted singly, and the others' triggers reordered.
        if leaves.iter().any(|leaf| leaf.format == Format::Other) {
            return Some(Err(Kind::UncoveredPartition.into()));
        }
        if leaves.iter().any(|leaf| leaf.has_before_row_trigger) {
            return Some(Err(Kind::BeforeTrigger.into()));
        }
    }
    Some(in_expressions(copy).map_or(Ok(()), Err))
}

/// For a table with such a trigger, which would run before we have control and could change it.
pub fn for_statement_trigger() -> Reason {
    Kind::CopyStatementTrigger.into()
}

/// Code that reads the table sees just the batches that stock has stored so far. We cannot show it
/// those, so nothing may run that could hide such code. Nor may anything tell a value's form.
fn in_expressions(copy: CopyFromState<'_>) -> Option<Reason> {
    let (table, uses_batches) = (copy.table(), copy.uses_batches());
    let expressions = copy.expressions().into_iter().chain(table.check_constraints());
    let parts: Vec<_> =
        Search::expressions(expressions).chain(Search::types(table.column_types())).collect();
    let unfit = parts.iter().find_map(|part| match part {
        Part::Call(function) => {
            let is_open = function.is_polymorphic && function.volatility == Volatility::Stable;
            let is_users = !function.is_built_in && function.symbol.is_none();
            (is_open || (is_users && uses_batches)).then(|| function.name.clone())
        }
        _ => None,
    });
    volatile_function(parts.into_iter()).or(unfit.map(|name| Kind::CopyFunction.because_of(name)))
}
