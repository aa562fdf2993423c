//! Which of a subscription's changes are batched.

use super::code::reads_no_table::reads_no_table;
use super::code::search::{Part, Search};
use super::code::volatile;
use super::{Allowed, Kind, Reason, enabled, why_no_writer};
use crate::pg::intercept::mailbox;
use crate::pg::replication::{self, RemoteRows};
use crate::pg::{Events, OpenIndex, Relation, ResultRelInfo};
use crate::replication::Transaction;
use crate::settings;

/// Whether a transaction's changes may be taken out of its messages. Of a streamed one, not even the tables are
/// known by then.
#[inline]
fn messages(is_streamed: bool) -> Allowed {
    enabled()?;
    if is_streamed {
        Kind::ApplyStreamed
            .unless(replication::CAN_DISPATCH && !replication::has_temp_file_limit())?;
        // If ours is, so is that of each parallel worker.
        Kind::ApplyLoadedLate.unless(mailbox::is_open())?;
    }
    Ok(())
}

/// How many changes of a run go to the server first. `None` if all do.
#[inline]
pub fn rows_before_batching(transaction: Transaction) -> Option<u64> {
    let is_wanted = transaction.is_streamed || !replication::is_skipped(transaction);
    (is_wanted && messages(transaction.is_streamed).is_ok()).then(settings::min_rows)
}

/// What costs little to see, for the table that the publisher names and for each partition.
pub fn table(table: Relation<'_>, events: Events) -> Allowed {
    if table.is_partitioned() {
        return enabled();
    } else if !table.is_plain_table() || !settings::covers(table.format()) {
        return Err(why_no_writer(table));
    }
    enabled().and(Kind::ApplyTrigger.if_any(table.replica_trigger(events)))
}

/// For the table that the publisher names. The server would draw a default again for a row whose partition we refuse.
pub fn values(root: Relation<'_>, rows: &RemoteRows<'_>) -> Allowed {
    Kind::ApplyDefault.unless(!(root.is_partitioned() && rows.has_volatile_default()))?;
    sees_nothing(Search::expressions(rows.defaults()).chain(Search::types(root.column_types())))
}

/// For a table or a partition that rows have come for. It opens the indexes.
pub fn partition(result: ResultRelInfo<'_>) -> Allowed {
    let own = result.table();
    table(own, result.node.events())?;
    Kind::ApplyChange.unless(result.may_be_applied_to())?;
    result.open_indexes();
    let stored = [
        own.check_constraints(),
        own.generation_expressions(),
        Vec::from_iter(own.partition_bounds()),
    ];
    let indexed = Search::expressions(result.indexes().flat_map(OpenIndex::expressions));
    sees_nothing(Search::stored(stored.concat()).chain(indexed))?;
    volatile::in_indexes(result)
}

/// Stock gives each row a snapshot that shows the earlier ones, and values with long headers.
fn sees_nothing(parts: impl Iterator<Item = Part>) -> Allowed {
    let could_tell = parts.filter_map(Part::into_function).find(|it| match it.symbol {
        Some(_) => !volatile::is_harmless(it) || volatile::may_tell_form(it),
        None => !reads_no_table(it.oid),
    });
    Kind::ApplyFunction.if_any(could_tell.map(|function| function.name))
}

/// Why many changes to a table have come to no load, though none was refused. The transaction is `None` if we have not
/// seen it begin.
pub fn unbatched(transaction: Option<Transaction>, are_most_deletions: bool) -> Reason {
    match transaction {
        _ if are_most_deletions => Kind::ApplyDelete.into(),
        None => Kind::ApplyLoadedLate.into(),
        Some(it) if it.has_outgrown_file => Kind::ApplyFileSize.into(),
        Some(it) => messages(it.is_streamed).err().unwrap_or(Kind::ApplyShortRuns.into()),
    }
}
