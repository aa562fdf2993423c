//! Which tables can take batched rows, whatever the command.

use super::code::search::Search;
use super::code::volatile;
use super::{Allowed, Kind, Reason};
use crate::modify::WriterId;
use crate::pg::{Format, InsertOptions, QueryDesc, Relation};
use crate::settings;

pub fn enabled() -> Allowed {
    Kind::Disabled.unless(settings::ENABLED.get())
}

/// Whether rows with these options can be stored later, by any writer.
pub fn storable(table: Relation<'_>, options: InsertOptions) -> Allowed {
    enabled()?;
    Kind::Catalog.if_any(table.is_catalog().then(|| table.name()))?;
    Kind::UnknownPlan.unless(options.is_understood())
}

pub fn writer_of(table: Relation<'_>, options: InsertOptions) -> Result<WriterId, Reason> {
    let writer = WriterId::for_table(table).ok_or_else(|| why_no_writer(table))?;
    storable(table, options).map(|()| writer)
}

pub fn why_no_writer(table: Relation<'_>) -> Reason {
    match table.access_method_name() {
        Some(name) if table.format() == Format::Other => Kind::OtherAccessMethod.because_of(name),
        Some(_) if !table.is_materialized_view() => {
            Kind::UncoveredPartition.because_of(table.name())
        }
        None if table.is_partitioned() => Kind::UncoveredPartition.into(),
        _ => Kind::NoStorage.because_of(table.name()),
    }
}

/// The whole decision for a query that fills a new table, whose rows need nothing but storing.
pub fn new_table(
    query: QueryDesc<'_>,
    writer: Result<WriterId, Reason>,
) -> Result<WriterId, Reason> {
    let writer = writer?;
    enabled()?;
    volatile::beyond_the_net(Search::query(query)).map(|()| writer)
}
