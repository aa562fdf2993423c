//! The functions behind the SQL objects, which `objects.sql` declares.

// pgrx reads each result's column names from its signature, so those cannot have an alias.
#![allow(clippy::type_complexity)]

use pgrx::prelude::*;

use crate::hooks::Bulkheap;
use crate::pg::intercept::tableam;
use crate::pg::sys::session;
use crate::pg::{Error, Format, Oid, ServerText};
use crate::{am, on_commit, stats};

extension_sql_file!("objects.sql", bootstrap);

#[pg_extern(sql = false)]
fn handler() -> pgrx::Internal {
    Some(tableam::routine::<Bulkheap>()).into()
}

/// Being called is its job: that loads the library.
#[pg_extern(sql = false)]
fn load_library() {}

#[pg_extern(sql = false)]
fn adopt(table: Oid) -> i32 {
    am::convert(table, Format::Bulkheap, c"bulkheap.adopt()")
}

#[pg_extern(sql = false)]
fn release(table: Oid) -> i32 {
    am::convert(table, Format::Heap, c"bulkheap.release()")
}

#[pg_extern(sql = false)]
fn verify(
    table: Oid,
) -> TableIterator<
    'static,
    (
        name!(relation, Oid),
        name!(blkno, Option<i64>),
        name!(offnum, Option<i32>),
        name!(attnum, Option<i32>),
        name!(msg, Option<String>),
    ),
> {
    let damage = am::verify::verify(table).into_iter();
    TableIterator::new(damage.map(|it| (it.table, it.block, it.offset, it.column, it.message)))
}

#[pg_extern(sql = false)]
fn get_last_load() -> TableIterator<
    'static,
    (
        name!(schema_name, ServerText),
        name!(table_name, ServerText),
        name!(command, &'static str),
        name!(writer, ServerText),
        name!(rows, i64),
        name!(pages, i64),
        name!(flushes, i64),
        name!(workers, i32),
        name!(deferred_indexes, i32),
        name!(peak_memory, i64),
        name!(reason, Option<ServerText>),
        name!(batched_indexes, i32),
        name!(index_reason, Option<ServerText>),
        name!(batched_foreign_keys, i32),
        name!(foreign_key_reason, Option<ServerText>),
        name!(parsed_rows, i64),
    ),
> {
    TableIterator::new(stats::last_load().map(|load| {
        (
            load.table.schema,
            load.table.table,
            load.command.into(),
            ServerText(load.verdict.writer().name().to_bytes().into()),
            load.totals.rows as i64,
            load.totals.pages as i64,
            load.totals.flushes as i64,
            load.workers as i32,
            load.deferred_indexes as i32,
            load.peak_memory as i64,
            load.verdict.reason.map(|reason| reason.describe()),
            load.batched_indexes as i32,
            load.verdict.index_reason.map(|reason| reason.describe()),
            load.batched_foreign_keys as i32,
            load.verdict.foreign_key_reason.map(|reason| reason.describe()),
            load.parsed_rows as i64,
        )
    }))
}

/// The catalogs of 0.1.0 and 0.2.0 name this function and the next, so their scripts must find both.
#[pg_extern(sql = false)]
fn last_load() {
    let message = "the view bulkheap.last_load needs ALTER EXTENSION bulkheap UPDATE";
    Error::new(PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message).raise()
}

#[pg_extern(sql = false)]
fn last_load_details() {
    last_load();
}

#[pg_extern(sql = false)]
fn on_commit_counts()
-> TableIterator<'static, (name!(tracked, i64), name!(truncated, i64), name!(skipped, i64))> {
    let counts = on_commit::counts();
    TableIterator::once((counts.tracked as i64, counts.truncated as i64, counts.skipped as i64))
}

#[pg_extern(sql = false)]
fn progress() -> TableIterator<
    'static,
    (
        name!(pid, i32),
        name!(datid, Oid),
        name!(usesysid, Oid),
        name!(schema_name, Option<ServerText>),
        name!(table_name, Option<ServerText>),
        name!(command, Option<&'static str>),
        name!(phase, Option<&'static str>),
        name!(started, Option<TimestampWithTimeZone>),
        name!(rows, Option<i64>),
        name!(bytes, Option<i64>),
        name!(estimated_rows, Option<i64>),
        name!(workers, Option<i32>),
    ),
> {
    TableIterator::new(preloaded(stats::running_loads()).into_iter().map(|load| {
        let is_shown = session::may_watch(load.role);
        (
            load.pid,
            load.database,
            load.role,
            is_shown.then_some(load.table.schema),
            is_shown.then_some(load.table.table),
            is_shown.then_some(load.command.into()),
            is_shown.then_some(load.phase.into()),
            load.started.try_into().ok().filter(|_| is_shown),
            is_shown.then_some(load.rows as i64),
            is_shown.then_some(load.bytes as i64),
            load.estimated_rows
                .filter(|_| is_shown)
                .map(|rows| rows.try_into().unwrap_or(i64::MAX)),
            is_shown.then_some(load.workers as i32),
        )
    }))
}

#[pg_extern(sql = false)]
fn history() -> TableIterator<
    'static,
    (
        name!(id, i64),
        name!(pid, i32),
        name!(datid, Oid),
        name!(usesysid, Oid),
        name!(query_id, Option<i64>),
        name!(started, Option<TimestampWithTimeZone>),
        name!(duration, Option<Interval>),
        name!(wal_bytes, Option<i64>),
        name!(outcome, Option<&'static str>),
        name!(schema_name, Option<ServerText>),
        name!(table_name, Option<ServerText>),
        name!(command, Option<&'static str>),
        name!(writer, Option<ServerText>),
        name!(rows, Option<i64>),
        name!(pages, Option<i64>),
        name!(flushes, Option<i64>),
        name!(workers, Option<i32>),
        name!(deferred_indexes, Option<i32>),
        name!(peak_memory, Option<i64>),
        name!(reason, Option<ServerText>),
        name!(batched_indexes, Option<i32>),
        name!(index_reason, Option<ServerText>),
        name!(batched_foreign_keys, Option<i32>),
        name!(foreign_key_reason, Option<ServerText>),
        name!(parsed_rows, Option<i64>),
    ),
> {
    TableIterator::new(preloaded(stats::history::past_loads()).into_iter().map(|load| {
        let shown = session::may_watch(load.role).then_some(&load);
        (
            load.id as i64,
            load.pid,
            load.database,
            load.role,
            shown.map(|it| it.query_id).filter(|&id| id != 0),
            shown.and_then(|it| it.cost.started.try_into().ok()),
            shown.map(|it| Interval::from_micros(it.cost.microseconds)),
            shown.map(|it| it.cost.wal_bytes as i64),
            shown.map(|it| it.outcome.into()),
            shown.map(|it| it.schema.get()),
            shown.map(|it| it.table.get()),
            shown.map(|it| it.command.into()),
            shown.map(|it| it.writer.get()),
            shown.map(|it| it.totals.rows as i64),
            shown.map(|it| it.totals.pages as i64),
            shown.map(|it| it.totals.flushes as i64),
            shown.map(|it| it.workers as i32),
            shown.map(|it| it.deferred_indexes as i32),
            shown.map(|it| it.peak_memory as i64),
            shown.and_then(|it| Some(it.reason?.describe())),
            shown.map(|it| it.batched_indexes as i32),
            shown.and_then(|it| Some(it.index_reason?.describe())),
            shown.map(|it| it.batched_foreign_keys as i32),
            shown.and_then(|it| Some(it.foreign_key_reason?.describe())),
            shown.map(|it| it.parsed_rows as i64),
        )
    }))
}

#[pg_extern(sql = false)]
fn totals() -> TableIterator<
    'static,
    (
        name!(usesysid, Oid),
        name!(reason, Option<&'static str>),
        name!(loads, i64),
        name!(rows, i64),
    ),
> {
    let visible =
        preloaded(stats::totals()).into_iter().filter(|total| session::may_watch(total.role));
    TableIterator::new(
        visible.map(|total| (total.role, total.reason, total.loads as i64, total.rows as i64)),
    )
}

#[pg_extern(sql = false)]
fn reset_stats() {
    preloaded(stats::reset_totals());
}

fn preloaded<T>(shared: Option<T>) -> T {
    shared.unwrap_or_else(|| {
        let message = "bulkheap must be loaded via shared_preload_libraries for this";
        Error::new(PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint("Add bulkheap to shared_preload_libraries and restart the server.")
            .raise()
    })
}
