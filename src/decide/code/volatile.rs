//! What could read a table while rows for it are still buffered.
//!
//! A statement's own scans, and stable and immutable functions, use its snapshot, which hides the
//! rows it inserts. Only a volatile function takes a newer one. If it does that by a query, the rows
//! are stored for it then.

use super::reads_no_table::reads_no_table;
use super::search::{Part, Search};
use crate::decide::{Allowed, Kind};
use crate::pg::catalog::{self, Volatility, types};
use crate::pg::{Function, OpenIndex, Relation, ResultRelInfo};

/// The C symbols of volatile functions that read no table.
const HARMLESS: &[&str] = &[
    "array_sample",
    "array_shuffle",
    "clock_timestamp",
    "currval_oid",
    "drandom",
    "drandom_normal",
    "gen_random_uuid",
    "int4random",
    "int8random",
    "lastval",
    "nextval_oid",
    "numeric_random",
    "pg_sleep",
    "setseed",
    "setval3_oid",
    "setval_oid",
    "timeofday",
    "uuidv7",
    "uuidv7_interval",
    // Citus, which reads repartitioned rows from files
    "read_intermediate_result",
    "read_intermediate_result_array",
    // pgcrypto and uuid-ossp
    "pg_random_bytes",
    "pg_random_uuid",
    "uuid_generate_v1",
    "uuid_generate_v1mc",
    "uuid_generate_v4",
];

/// The start of the symbols of those that read tables only through queries, or change settings.
const WITHIN_THE_NET: &[&str] =
    &["pg_advisory_", "pg_notify", "pg_try_advisory_", "query_to_xml", "set_config_by_name"];

pub fn is_harmless(function: &Function) -> bool {
    let is_listed = |symbol: &[u8]| HARMLESS.iter().any(|known| known.as_bytes() == symbol);
    function.volatility != Volatility::Volatile
        || function.symbol.as_ref().is_some_and(|symbol| is_listed(&symbol.0))
}

/// Whether it could tell our parsers' short headers from the server's long ones, as `pg_column_size` can.
pub fn may_tell_form(function: &Function) -> bool {
    function.is_polymorphic && function.volatility == Volatility::Stable
}

fn is_within_the_net(function: &Function) -> bool {
    let is_listed =
        |symbol: &[u8]| WITHIN_THE_NET.iter().any(|it| symbol.starts_with(it.as_bytes()));
    function.symbol.as_ref().is_none_or(|symbol| is_listed(&symbol.0))
}

/// Refuses the first of these parts that could read a table.
pub fn no_reader(mut parts: impl Iterator<Item = Part>) -> Allowed {
    parts.try_for_each(|part| match part {
        Part::Call(function) if !is_harmless(&function) => {
            Err(Kind::VolatileFunction.because_of(function.name))
        }
        part => Kind::UnknownPlan.unless(!matches!(part, Part::UnknownPlanNode)),
    })
}

/// Whether any could change a setting or take a lock. How a user's function is marked says nothing.
pub fn may_have_effects(mut parts: impl Iterator<Item = Part>) -> bool {
    parts.any(|part| match part {
        Part::Call(function) if function.symbol.is_none() => !reads_no_table(function.oid),
        Part::Call(function) => !is_harmless(&function),
        part => matches!(part, Part::UnknownPlanNode),
    })
}

/// Whether any could tell in which order things are evaluated, as a sequence can.
pub fn tells_order(mut parts: impl Iterator<Item = Part>) -> bool {
    parts.any(|part| matches!(part, Part::Call(Function { volatility: Volatility::Volatile, .. })))
}

/// Refuses the first that could read a table with no query, as machine code can.
pub fn beyond_the_net(parts: impl Iterator<Item = Part>) -> Allowed {
    no_reader(parts.filter(|part| !matches!(part, Part::Call(it) if is_within_the_net(it))))
}

/// A table's CHECK constraints and its columns' domains.
pub fn parts_of(table: Relation<'_>) -> impl Iterator<Item = Part> {
    Search::stored(table.check_constraints()).chain(Search::types(table.column_types()))
}

/// What the access methods of its open indexes call. An operator class for any array, record or range
/// goes on to the functions of the key's type.
pub fn called_by_methods(table: ResultRelInfo<'_>) -> Search<'_> {
    let mut functions: Vec<_> = table.indexes().flat_map(OpenIndex::support_functions).collect();
    let mut left: Vec<_> =
        table.indexes().flat_map(|index| index.key_types(table.table())).collect();
    while let Some(type_id) = left.pop() {
        if !catalog::is_built_in(type_id) {
            functions.extend(types::comparisons_of(type_id));
            left.extend(types::inner_types(type_id));
        }
    }
    Search::functions(functions)
}

/// In its open indexes, which run while rows are being stored, when none could be stored for a reader.
/// Extensions often leave a support function in C volatile for no reason.
pub fn in_indexes(table: ResultRelInfo<'_>) -> Allowed {
    let reader = (Search::expressions(table.indexes().flat_map(OpenIndex::expressions)))
        .chain(called_by_methods(table))
        .filter_map(Part::into_function)
        .find(|function| function.symbol.is_none() && !reads_no_table(function.oid));
    Kind::IndexReader.if_any(reader.map(|function| function.name))
}
