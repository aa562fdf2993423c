//! The functions behind the SQL objects, which `objects.sql` declares.

// pgrx reads each result's column names from its signature, so those cannot have an alias.
#![allow(clippy::type_complexity)]

use pgrx::prelude::*;

use crate::hooks::Bulkheap;
use crate::pg::intercept::tableam;
use crate::pg::{Error, Format, Oid, ServerText, session};
use crate::stats::status;
use crate::{am, on_commit, stats};

extension_sql_file!("objects.sql", bootstrap);

/// Defines a function that returns a row for each item. The columns of a second group are null unless
/// its condition holds, and where their value ends early with `?`.
macro_rules! table_function {
    ($function:ident($($argument:ident: Oid)?) for $item:ident in $items:expr => {
        $($name:ident: $type:ty = $value:expr,)*
    } $(if $is_shown:expr => { $($more:ident: $more_type:ty = $more_value:expr,)* })?) => {
        #[pg_extern(sql = false)]
        fn $function($($argument: Oid)?) -> TableIterator<
            'static, ($(name!($name, $type),)* $($(name!($more, Option<$more_type>),)*)?)
        > {
            TableIterator::new($items.into_iter().map(|$item| {
                $(let shown = $is_shown.then_some(());)?
                ($($value,)* $($(shown.and_then(|()| Some($more_value)),)*)?)
            }))
        }
    };
}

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

table_function! {
    verify(table: Oid) for it in am::verify::verify(table) => {
        relation: Oid = it.table,
        blkno: Option<i64> = it.block,
        offnum: Option<i32> = it.offset,
        attnum: Option<i32> = it.column,
        msg: Option<String> = it.message,
    }
}

table_function! {
    get_last_load() for it in stats::last_load() => {
        schema_name: ServerText = it.table.schema.clone(),
        table_name: ServerText = it.table.table.clone(),
        command: &'static str = it.command.into(),
        writer: ServerText = ServerText(it.verdict.writer().name().to_bytes().into()),
        rows: i64 = it.totals.rows as i64,
        pages: i64 = it.totals.pages as i64,
        flushes: i64 = it.totals.flushes as i64,
        workers: i32 = it.workers as i32,
        deferred_indexes: i32 = it.deferred_indexes as i32,
        peak_memory: i64 = it.peak_memory as i64,
        reason: Option<ServerText> = it.verdict.reason.map(|it| it.describe()),
        batched_indexes: i32 = it.batched_indexes as i32,
        index_reason: Option<ServerText> = it.verdict.index_reason.map(|it| it.describe()),
        batched_foreign_keys: i32 = it.batched_foreign_keys as i32,
        foreign_key_reason: Option<ServerText> = it.verdict.foreign_key_reason.map(|it| it.describe()),
        parsed_rows: i64 = it.parsed_rows as i64,
        cascaded_rows: i64 = it.cascaded_rows as i64,
        built_indexes: i32 = it.built_indexes as i32,
    }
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

table_function! {
    on_commit_counts() for it in [on_commit::counts()] => {
        tracked: i64 = it.tracked as i64,
        truncated: i64 = it.truncated as i64,
        skipped: i64 = it.skipped as i64,
    }
}

table_function! {
    progress() for it in preloaded(stats::running_loads()) => {
        pid: i32 = it.pid,
        datid: Oid = it.database,
        usesysid: Oid = it.role,
    } if session::may_watch(it.role) => {
        schema_name: ServerText = it.table.schema,
        table_name: ServerText = it.table.table,
        command: &'static str = it.command.into(),
        phase: &'static str = it.phase.into(),
        started: TimestampWithTimeZone = it.started.try_into().ok()?,
        rows: i64 = it.rows as i64,
        bytes: i64 = it.bytes as i64,
        estimated_rows: i64 = it.estimated_rows?.try_into().unwrap_or(i64::MAX),
        workers: i32 = it.workers as i32,
        cascaded_rows: i64 = it.cascaded_rows as i64,
    }
}

table_function! {
    history() for it in preloaded(stats::history::past_loads()) => {
        id: i64 = it.id as i64,
        pid: i32 = it.pid,
        datid: Oid = it.database,
        usesysid: Oid = it.role,
    } if session::may_watch(it.role) => {
        query_id: i64 = Some(it.query_id).filter(|&id| id != 0)?,
        started: TimestampWithTimeZone = it.cost.started.try_into().ok()?,
        duration: Interval = Interval::from_micros(it.cost.microseconds),
        wal_bytes: i64 = it.cost.wal_bytes as i64,
        outcome: &'static str = it.outcome.into(),
        schema_name: ServerText = it.schema.get(),
        table_name: ServerText = it.table.get(),
        command: &'static str = it.command.into(),
        writer: ServerText = it.writer.get(),
        rows: i64 = it.totals.rows as i64,
        pages: i64 = it.totals.pages as i64,
        flushes: i64 = it.totals.flushes as i64,
        workers: i32 = it.workers as i32,
        deferred_indexes: i32 = it.deferred_indexes as i32,
        peak_memory: i64 = it.peak_memory as i64,
        reason: ServerText = it.reason?.describe(),
        batched_indexes: i32 = it.batched_indexes as i32,
        index_reason: ServerText = it.index_reason?.describe(),
        batched_foreign_keys: i32 = it.batched_foreign_keys as i32,
        foreign_key_reason: ServerText = it.foreign_key_reason?.describe(),
        parsed_rows: i64 = it.parsed_rows as i64,
        cascaded_rows: i64 = it.cascaded_rows as i64,
        built_indexes: i32 = it.built_indexes as i32,
    }
}

// New columns go last, so that the catalog of an older release still gets the ones that it names.
table_function! {
    totals() for it in preloaded(stats::totals()).into_iter().filter(|it| session::may_watch(it.role)) => {
        usesysid: Oid = it.role,
        reason: Option<&'static str> = it.reason,
        loads: i64 = it.loads as i64,
        rows: i64 = it.rows as i64,
        datid: Oid = it.database,
        stats_reset: Option<TimestampWithTimeZone> = it.since.try_into().ok(),
    }
}

table_function! {
    get_status() for it in [status::loading()] => {
        loaded_by: &'static str = it.into(),
        covered_tables: &'static str = status::covered_tables(),
        library_version: &'static str = env!("CARGO_PKG_VERSION"),
        advice: Option<&'static str> = status::advice(),
    }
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
