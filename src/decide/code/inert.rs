//! Expressions whose answer depends only on a row's values.
//!
//! Any other could tell when it runs, or which form the row has. What is inert is listed, so
//! that whatever is unknown is not.

use pgrx::pg_sys::{self, NodeTag, WCOKind};

use super::search::{Part, Search};
use crate::decide::{Allowed, Kind, Reason, Returning};
use crate::pg::catalog::{Volatility, types};
use crate::pg::{Events, Function, OpenIndex, QueryDesc, ResultRelInfo, ServerText, StoredTree};

pub fn is_inert(part: &Part) -> bool {
    use NodeTag::*;
    match part {
        Part::Node(tag) => matches!(
            tag,
            T_Aggref
                | T_ArrayCoerceExpr
                | T_ArrayExpr
                | T_BoolExpr
                | T_BooleanTest
                | T_CaseExpr
                | T_CaseTestExpr
                | T_CaseWhen
                | T_CoalesceExpr
                | T_CoerceToDomain
                | T_CoerceToDomainValue
                | T_CoerceViaIO
                | T_CollateExpr
                | T_Const
                | T_DistinctExpr
                | T_FuncExpr
                | T_List
                | T_MinMaxExpr
                | T_NullIfExpr
                | T_NullTest
                | T_OpExpr
                | T_RelabelType
                | T_SQLValueFunction
                | T_ScalarArrayOpExpr
                | T_SubscriptingRef
                | T_TargetEntry
                | T_Var
                | T_WithCheckOption
        ),
        Part::Call(function) => {
            function.is_built_in
                && match function.volatility {
                    Volatility::Immutable => true,
                    Volatility::Stable => depends_only_on_settings(function),
                    Volatility::Volatile => false,
                }
        }
        Part::Value(type_id) => types::has_built_in_functions(*type_id),
        Part::SystemColumn(column) => *column == pg_sys::TableOidAttributeNumber,
        Part::InputColumn | Part::CurrentSchema => true,
        Part::UnversionedScan | Part::UnknownPlanNode => false,
    }
}

/// Other stable functions of the server's read tables, check domains or run casts.
fn depends_only_on_settings(function: &Function) -> bool {
    use pg_sys::{CSTRINGOID, DATEOID, INTERVALOID, TIMESTAMPOID, TIMESTAMPTZOID, TIMETZOID};
    const TYPES: [pg_sys::Oid; 6] =
        [CSTRINGOID, DATEOID, INTERVALOID, TIMESTAMPOID, TIMESTAMPTZOID, TIMETZOID];
    const NAMES: [&[u8]; 6] = [
        b"age",
        b"current_database",
        b"current_setting",
        b"current_user",
        b"session_user",
        b"to_char",
    ];
    let name = function.name.0.as_slice();
    !function.is_polymorphic
        && !name.starts_with(b"pg_")
        && (NAMES.contains(&name) || function.types.iter().any(|used| TYPES.contains(used)))
}

/// Whether a started query has anything in it that could call a user's function.
pub fn may_run_user_code(query: QueryDesc<'_>) -> bool {
    !Search::query(query).all(|part| is_inert(&part) || is_subquery(&part))
}

pub fn is_subquery(part: &Part) -> bool {
    matches!(part, Part::Node(NodeTag::T_SubPlan | NodeTag::T_Param))
}

/// For an inert part.
fn reads_settings(part: &Part) -> bool {
    matches!(
        part,
        Part::Call(Function { volatility: Volatility::Stable, .. })
            | Part::Node(NodeTag::T_SQLValueFunction)
    )
}

/// Whether nothing could tell that it is evaluated twice.
pub fn is_repeatable(part: &Part) -> bool {
    is_inert(part) || matches!(part, Part::Node(NodeTag::T_Param))
}

/// When a table's RETURNING list can be computed. The row is read back for its place, and by then
/// a lock or a reader may have changed the rest of its header.
pub fn returning(
    table: ResultRelInfo<'_>,
    may_change_settings: impl Fn() -> bool,
) -> Result<Returning, Reason> {
    use pg_sys::{MinTransactionIdAttributeNumber as XMIN, SelfItemPointerAttributeNumber as CTID};
    let Some(list) = table.returning_list() else { return Ok(Returning::Never) };
    let parts = || Search::expressions([list]);
    let is_of_header = |part: Part| matches!(part, Part::SystemColumn(_)) && !is_inert(&part);
    let can_wait = |part: &Part| match *part {
        Part::SystemColumn(CTID) => true,
        Part::SystemColumn(XMIN) => !table.node.routes_rows(),
        Part::InputColumn => false,
        _ => is_repeatable(part) && !(reads_settings(part) && may_change_settings()),
    };
    match parts().any(is_of_header) {
        false => Ok(Returning::AtOnce),
        true if parts().all(|part| can_wait(&part)) => Ok(Returning::OnceStored),
        true => {
            let function = parts().filter(|part| !can_wait(part)).find_map(Part::into_function);
            Err(Kind::Returning.because_of(function.map(|function| function.name)))
        }
    }
}

/// Whether a table's WHEN clauses and check options can wait for the rest of the batch. By then
/// later rows have drawn their sequence values, and run whatever else the query calls.
pub fn after_storing(
    query: Option<QueryDesc<'_>>,
    table: ResultRelInfo<'_>,
    may_change_settings: impl Fn() -> bool,
) -> Allowed {
    let options = || Search::expressions(table.check_options(WCOKind::WCO_VIEW_CHECK));
    let subqueries = query
        .filter(|_| options().any(|part| is_subquery(&part)))
        .into_iter()
        .flat_map(|query| Search::plans(query.subplans()));
    let (view, is_routed) = (|| table.checked_view(), table.is_routed());
    in_late_parts(view, options().chain(subqueries), is_routed, &may_change_settings)?;
    when_clauses(&table.when_clauses(Events::INSERT), is_routed, may_change_settings)
}

/// Each comes with its trigger's name. None can have a subquery.
pub fn when_clauses(
    clauses: &[(ServerText, StoredTree)],
    is_routed: bool,
    may_change_settings: impl Fn() -> bool,
) -> Allowed {
    clauses.iter().try_for_each(|(trigger, clause)| {
        let (name, parts) = (|| Some(trigger.clone()), Search::stored([clause.clone()]));
        in_late_parts(name, parts, is_routed, &may_change_settings)
    })
}

/// The reason names a function, or else the `owner` of the parts.
fn in_late_parts(
    owner: impl FnOnce() -> Option<ServerText>,
    parts: impl Iterator<Item = Part>,
    is_routed: bool,
    may_change_settings: impl Fn() -> bool,
) -> Allowed {
    let is_fit = |part: &Part| match *part {
        // A batch may place a row elsewhere, and a reader may update it. A routed row may have no
        // header in stock.
        Part::SystemColumn(pg_sys::MinTransactionIdAttributeNumber) => !is_routed,
        _ if reads_settings(part) && may_change_settings() => false,
        _ => is_inert(part) || is_subquery(part),
    };
    let unfit = parts.filter(|part| !is_fit(part));
    let reasons = unfit.map(|part| match part {
        Part::Call(function) if function.volatility == Volatility::Volatile => {
            Kind::VolatileFunction.because_of(function.name)
        }
        Part::Call(function) => Kind::LateCheck.because_of(function.name),
        _ => Kind::LateCheck.into(),
    });
    let worst = reasons.min_by_key(|it| (it.kind != Kind::VolatileFunction, it.object.is_none()));
    worst.map_or(Ok(()), |Reason { kind, object }| Err(kind.because_of(object.or_else(owner))))
}

/// Whether its checks or indexes could tell a row of loose values from the slot that stock shows them.
pub fn needs_formed_rows(table: ResultRelInfo<'_>) -> bool {
    let planned = (table.check_options(WCOKind::WCO_RLS_INSERT_CHECK))
        .chain(table.check_options(WCOKind::WCO_VIEW_CHECK))
        .chain(table.returning_list())
        .chain(table.indexes().flat_map(OpenIndex::expressions));
    let stored = (table.table().check_constraints().into_iter())
        .chain(table.must_check_bounds().then(|| table.table().partition_bounds()).flatten())
        .chain(table.when_clauses(Events::INSERT).into_iter().map(|(_, clause)| clause));
    table.has_before_row_trigger()
        || table.has_stored_generated_columns()
        || !Search::expressions(planned).chain(Search::stored(stored)).all(|part| is_inert(&part))
}
