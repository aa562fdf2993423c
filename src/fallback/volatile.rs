//! What could read a table while rows for it are still buffered.
//!
//! A statement's own scans, and stable and immutable functions, use its snapshot, which hides the
//! rows it inserts. Only a volatile function takes a newer one.

use super::reason::{Kind, Reason};
use super::search::{Part, Search};
use crate::pg::Relation;
use crate::pg::access::index::OpenIndex;
use crate::pg::catalog::{Function, Volatility};
use crate::pg::executor::result_rel_info::ResultRelInfo;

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
    // pgcrypto and uuid-ossp
    "pg_random_bytes",
    "pg_random_uuid",
    "uuid_generate_v1",
    "uuid_generate_v1mc",
    "uuid_generate_v4",
];

fn is_harmless(function: &Function) -> bool {
    let is_listed = |symbol: &[u8]| HARMLESS.iter().any(|known| known.as_bytes() == symbol);
    function.volatility != Volatility::Volatile
        || function.symbol.as_ref().is_some_and(|symbol| is_listed(&symbol.0))
}

/// The first of these parts that could read a table.
pub fn volatile_function(mut parts: impl Iterator<Item = Part>) -> Option<Reason> {
    parts.find_map(|part| match part {
        Part::Call(function) if !is_harmless(&function) => {
            Some(Kind::VolatileFunction.because_of(function.name))
        }
        Part::UnknownPlanNode => Some(Kind::UnknownPlan.into()),
        _ => None,
    })
}

/// In a table's CHECK constraints and its columns' domains.
pub fn in_table(table: Relation<'_>) -> Option<Reason> {
    let checks = Search::expressions(table.check_constraints());
    volatile_function(checks.chain(Search::types(table.column_types())))
}

/// In its open indexes. Extensions often leave a support function in C volatile for no reason.
pub fn in_indexes(table: ResultRelInfo<'_>) -> Option<Reason> {
    let is_compiled = |part: &Part| matches!(part, Part::Call(Function { symbol: Some(_), .. }));
    let expressions = Search::expressions(table.indexes().flat_map(OpenIndex::expressions));
    let support = Search::functions(table.indexes().flat_map(OpenIndex::support_functions));
    volatile_function(expressions.chain(support).filter(|part| !is_compiled(part)))
}
