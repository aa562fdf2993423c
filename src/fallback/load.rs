//! The reasons that hold for any command.

use super::reason::{Kind, Reason};
use super::search::Search;
use super::volatile;
use crate::modify::{Totals, WriterId};
use crate::pg::executor::modify_table::{ModifyTableState, Operation};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::{Format, InsertOptions, Relation, ServerText};
use crate::settings;

/// If forced flushes average fewer rows than this, batching is slower than not.
const MIN_ROWS_PER_FLUSH: u64 = 4;
const FLUSHES_BEFORE_JUDGING: u64 = 1000;

/// What rules out batching of any kind.
pub fn for_settings() -> Option<Reason> {
    (!settings::ENABLED.get()).then(|| Kind::Disabled.into())
}

/// What rules out batching into this table.
pub fn for_table(table: Relation<'_>, options: InsertOptions) -> Option<Reason> {
    if let Some(reason) = for_settings() {
        Some(reason)
    } else if table.is_catalog() {
        Some(Kind::Catalog.because_of(table.name()))
    } else if !options.is_understood() {
        Some(Kind::UnknownPlan.into())
    } else {
        None
    }
}

/// What in a query could look at the table that its rows go to, with no query of its own.
pub fn for_query(query: QueryDesc<'_>) -> Option<Reason> {
    volatile::beyond_the_net(Search::query(query))
}

/// For a table that no writer takes.
pub fn for_storage(table: Relation<'_>) -> Reason {
    match table.access_method_name() {
        Some(name) if table.format() == Format::Other => Kind::OtherAccessMethod.because_of(name),
        Some(_) if !table.is_materialized_view() => {
            Kind::UncoveredPartition.because_of(table.name())
        }
        None if table.is_partitioned() => Kind::UncoveredPartition.into(),
        _ => Kind::NoStorage.because_of(table.name()),
    }
}

/// False for a write that is only ever counted.
#[inline]
pub fn is_batchable(node: ModifyTableState<'_>) -> bool {
    let table = node.root().table();
    node.operation() != Operation::Delete
        && (table.is_partitioned() || WriterId::for_table(table).is_some())
}

/// Why it is not [batchable](is_batchable).
pub fn for_target(node: ModifyTableState<'_>) -> Option<Reason> {
    (!is_batchable(node)).then(|| match node.operation() {
        Operation::Delete => Kind::Delete.into(),
        _ => for_storage(node.root().table()),
    })
}

pub fn for_other_extension(plan_node: Option<ServerText>) -> Reason {
    Kind::OtherExtension.because_of(plan_node)
}

/// For a load whose table some code has used.
pub fn for_reader(code: Option<ServerText>) -> Reason {
    Kind::TableRead.because_of(code)
}

/// For a load that has had to flush so often, for a lack of memory or before a row for the server.
pub fn for_flushes(forced_flushes: u64, rows: u64) -> Option<Reason> {
    (forced_flushes > FLUSHES_BEFORE_JUDGING + rows / MIN_ROWS_PER_FLUSH)
        .then(|| Kind::SmallBatches.into())
}

/// For a load that has stored so many of its rows singly, to keep them in order.
pub fn for_runs(single_rows: u64, rows: u64) -> Option<Reason> {
    (single_rows > rows / 8).then(|| Kind::ShortRuns.into())
}

/// For one that batches nothing but rows, and may end early. We store a row singly about a tenth slower
/// than the server's own loop does.
pub fn for_runs_so_far(single_rows: u64, rows: u64) -> Option<Reason> {
    (single_rows > rows / 4 * 3).then(|| Kind::ShortRuns.into())
}

/// For a load that has started to batch.
pub fn for_writer(writer: WriterId) -> Option<Reason> {
    (writer != WriterId::PAGES && !writer.has_access_method()).then(|| Kind::WriterSetting.into())
}

/// For a load that has ended. `batched` leaves out the rows that came before batching started.
pub fn for_totals(writer: WriterId, batched: Totals) -> Option<Reason> {
    match writer {
        WriterId::SINGLE => Some(Kind::FewRows.into()),
        WriterId::PAGES if batched.single_rows > 0 => Some(Kind::LargeRows.into()),
        _ => None,
    }
}
