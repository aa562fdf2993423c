//! The COPY commands whose rows we leave to the server's own loop.

use pgrx::pg_sys::TableOidAttributeNumber;

use super::code::search::{Part, Search};
use super::code::{inert, volatile};
use super::{Allowed, Decided, Kind, Role, enabled, pace, why_no_writer};
use crate::modify::WriterId;
use crate::parse::{Encoder, RowCounter};
use crate::pg::catalog::partitions::{self, Partition};
use crate::pg::{CopyFromState, Format, Relation};
use crate::settings;

/// What can be seen before the server has set the command up. `None` if it is not to be reported.
pub fn command(table: Relation<'_>) -> Option<Allowed> {
    if !(table.is_partitioned() || (table.is_plain_table() && settings::covers(table.format()))) {
        return settings::covers(Format::Heap).then(|| Err(why_no_writer(table)));
    }
    // Such a trigger would run before we have control, and could change the table.
    let trigger = || Kind::CopyStatementTrigger.if_any(table.before_statement_insert_trigger());
    Some(enabled().and(Kind::CopySetting.unless(settings::COPY.get())).and_then(|()| trigger()))
}

/// Call before any row is read. `None` if the settings leave out all that its rows could go to.
pub fn rows(copy: CopyFromState<'_>) -> Option<Allowed> {
    let (table, mut counter) = (copy.table(), RowCounter::new(copy.binary_fields()));
    let few = pace::rows_before_batching(table.partition_count(), 0.0);
    let mut rows = 0;
    if copy.ends_while(|bytes| (rows = counter.add(bytes), rows <= few).1) {
        pace::statement_ended(table, table.partition_count(), rows);
        return Some(Err(pace::few_rows(table.partition_count(), rows)));
    }
    let (leaves, uses_batches) = (partitions::leaves_of(table), copy.uses_batches());
    if table.is_partitioned() && !leaves.iter().any(|leaf| settings::covers(leaf.format)) {
        return settings::covers(Format::Heap).then(|| Err(why_no_writer(table)));
    }
    let partitions = leaves.iter().try_for_each(|leaf| partition(leaf, uses_batches));
    Some(partitions.and_then(|()| expressions(copy, leaves, uses_batches)))
}

/// `None` unless the table does nothing with a new row but check it for nulls and store it.
pub fn encoder(copy: CopyFromState<'_>, decided: &Decided<'_>) -> Option<Encoder> {
    let (result, table) = (decided.statement.node.root(), copy.table());
    let is_plain = table.is_plain_table()
        && decided
            .table(result, Role::Insert)
            .writer
            .as_ref()
            .is_ok_and(|&it| it == WriterId::PAGES)
        && result.only_checks_nulls()
        && !result.has_work_after_storing();
    let layout = is_plain.then(|| table.layout())??.layout;
    Some(Encoder {
        layout,
        required: table.required_columns(),
        is_frozen: copy.options().is_frozen(),
    })
}

/// Its rows would have to be inserted singly, and the triggers of the others' reordered.
fn partition(partition: &Partition, uses_batches: bool) -> Allowed {
    Kind::UncoveredPartition
        .if_any((partition.format == Format::Other).then(|| partition.name.clone()))?;
    Kind::BeforeTrigger.if_any(partition.before_row_trigger.clone().filter(|_| uses_batches))?;
    inert::when_clauses(&partition.when_clauses, true, || !uses_batches)
}

/// Code that reads the table sees just the batches that stock has stored so far. We cannot show it
/// those, so nothing may run that could hide such code. Nor may anything tell a value's form.
fn expressions(copy: CopyFromState<'_>, leaves: Vec<Partition>, uses_batches: bool) -> Allowed {
    let checks = Search::stored(leaves.into_iter().flat_map(|leaf| leaf.checks));
    let parts: Vec<_> = Search::expressions(copy.expressions())
        .chain(checks)
        .chain(volatile::parts_of(copy.table()))
        .collect();
    let fits = parts.iter().try_for_each(|part| match part {
        Part::Call(function) => {
            let is_open = volatile::may_tell_form(function);
            let is_users = !function.is_built_in && function.symbol.is_none();
            Kind::CopyFunction
                .if_any((is_open || (is_users && uses_batches)).then(|| function.name.clone()))
        }
        Part::SystemColumn(column) => Kind::CopyFunction.unless(*column == TableOidAttributeNumber),
        _ => Ok(()),
    });
    let search = if uses_batches { volatile::no_reader } else { volatile::beyond_the_net };
    search(parts.into_iter()).and(fits)
}
