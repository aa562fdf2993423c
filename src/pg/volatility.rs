//! Finding what could read a table while rows for it are still buffered.
//!
//! A statement's own scans, and stable and immutable functions, use its snapshot, which hides the
//! rows it inserts. Only a volatile function takes a newer one.

use std::ffi::c_void;

use pgrx::pg_sys::{self, NodeTag, Oid, SysCacheIdentifier};

use super::query::Query;
use super::raw::called_by_server;
use super::{Relation, ServerText, catalog, node};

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

pub enum Hazard {
    /// A volatile function, by name.
    Function(ServerText),
    /// A kind of plan node whose expressions we do not know where to find.
    UnknownPlanNode,
}

/// In a query's plan and subplans, which hold its defaults, policies and check options too.
pub fn in_query(query: Query<'_>) -> Option<Hazard> {
    let mut found = None;
    let context = (&raw mut found).cast();
    // SAFETY: a started query has its plan states. A subplan that was never set up is null.
    unsafe {
        let subplans = (*query.description().estate).es_subplanstates;
        let mut roots =
            std::iter::once(query.description().planstate).chain(node::pointers(subplans));
        roots.any(|root| !root.is_null() && search_plan(root, context));
    }
    found
}

/// In a table's CHECK constraints and the WHEN clauses of its triggers.
pub fn in_table(table: Relation<'_>) -> Option<Hazard> {
    // SAFETY: the texts are parsed before any catalog lookup can rebuild the cache entry.
    unsafe {
        let constraints = (*table.data().rd_att).constr.as_ref().filter(|all| all.num_check > 0);
        let checks = constraints
            .map_or(&[][..], |all| std::slice::from_raw_parts(all.check, all.num_check.into()));
        let on_insert =
            |trigger: &&pg_sys::Trigger| trigger.tgtype as u32 & pg_sys::TRIGGER_TYPE_INSERT != 0;
        let expressions: Vec<_> = (checks.iter().map(|check| check.ccbin))
            .chain(table.triggers().iter().filter(on_insert).map(|trigger| trigger.tgqual))
            .filter(|text| !text.is_null())
            .map(|text| pg_sys::stringToNode(text))
            .collect();
        expressions.into_iter().find_map(|expression| in_expression(expression))
    }
}

/// # Safety
/// `expression` is null, an expression, a query, or a list of them.
pub(super) unsafe fn in_expression<T>(expression: *mut T) -> Option<Hazard> {
    let mut found = None;
    // SAFETY: the caller's.
    unsafe { search_expression(expression.cast(), (&raw mut found).cast()) };
    found
}

// Below, `found` points at an `Option<Hazard>`, and true ends the search.

unsafe extern "C-unwind" fn visit_plan(state: *mut pg_sys::PlanState, found: *mut c_void) -> bool {
    // SAFETY: the walker passes on what we gave it.
    unsafe { called_by_server(|| search_plan(state, found)) }
}

unsafe extern "C-unwind" fn visit_expression(node: *mut pg_sys::Node, found: *mut c_void) -> bool {
    // SAFETY: as above.
    unsafe { called_by_server(|| search_expression(node, found)) }
}

unsafe extern "C-unwind" fn visit_function(function: Oid, found: *mut c_void) -> bool {
    // SAFETY: as above.
    unsafe { called_by_server(|| report(in_function(function), found)) }
}

unsafe fn report(hazard: Option<Hazard>, found: *mut c_void) -> bool {
    let is_found = hazard.is_some();
    // SAFETY: see above.
    unsafe { *found.cast::<Option<Hazard>>() = hazard };
    is_found
}

unsafe fn search_plan(state: *mut pg_sys::PlanState, found: *mut c_void) -> bool {
    // SAFETY: a plan state has its plan.
    unsafe {
        let plan = (*state).plan;
        let Some(own) = expressions_of(plan) else {
            return report(Some(Hazard::UnknownPlanNode), found);
        };
        let common = [(*plan).targetlist.cast(), (*plan).qual.cast()];
        common.into_iter().chain(own).any(|expression| search_expression(expression, found))
            || pg_sys::planstate_tree_walker(state, Some(visit_plan), found)
    }
}

/// What a plan node evaluates besides its target list and filter.
unsafe fn expressions_of(plan: *mut pg_sys::Plan) -> Option<Vec<*mut pg_sys::Node>> {
    macro_rules! fields {
        ($type:ident: $($($field:ident).+),+) => {
            vec![$((*plan.cast::<pg_sys::$type>()).$($field).+.cast()),+]
        };
    }
    use NodeTag::*;
    // SAFETY: each cast follows the node's tag.
    Some(unsafe {
        match (*plan).type_ {
            T_Result => fields!(Result: resconstantqual),
            T_ModifyTable => fields!(ModifyTable: withCheckOptionLists, returningLists),
            T_SampleScan => fields!(SampleScan: tablesample),
            T_IndexScan => fields!(IndexScan: indexqualorig, indexorderbyorig),
            T_IndexOnlyScan => fields!(IndexOnlyScan: indexqual, indexorderby),
            T_BitmapIndexScan => fields!(BitmapIndexScan: indexqualorig),
            T_BitmapHeapScan => fields!(BitmapHeapScan: bitmapqualorig),
            T_TidScan => fields!(TidScan: tidquals),
            T_TidRangeScan => fields!(TidRangeScan: tidrangequals),
            T_FunctionScan => fields!(FunctionScan: functions),
            T_TableFuncScan => fields!(TableFuncScan: tablefunc),
            T_ValuesScan => fields!(ValuesScan: values_lists),
            T_ForeignScan => fields!(ForeignScan: fdw_exprs, fdw_recheck_quals),
            T_CustomScan => fields!(CustomScan: custom_exprs),
            T_NestLoop => fields!(NestLoop: join.joinqual),
            T_MergeJoin => fields!(MergeJoin: join.joinqual, mergeclauses),
            T_HashJoin => fields!(HashJoin: join.joinqual, hashclauses),
            T_Memoize => fields!(Memoize: param_exprs),
            T_WindowAgg => fields!(WindowAgg: startOffset, endOffset),
            T_Limit => fields!(Limit: limitOffset, limitCount),
            T_Agg
            | T_Append
            | T_BitmapAnd
            | T_BitmapOr
            | T_CteScan
            | T_Gather
            | T_GatherMerge
            | T_Group
            | T_Hash
            | T_IncrementalSort
            | T_LockRows
            | T_Material
            | T_MergeAppend
            | T_NamedTuplestoreScan
            | T_ProjectSet
            | T_RecursiveUnion
            | T_SeqScan
            | T_SetOp
            | T_Sort
            | T_SubqueryScan
            | T_Unique
            | T_WorkTableScan => Vec::new(),
            _ => return None,
        }
    })
}

unsafe fn search_expression(node: *mut pg_sys::Node, found: *mut c_void) -> bool {
    // SAFETY: each cast follows the node's tag.
    unsafe {
        let Some(&pg_sys::Node { type_ }) = node.as_ref() else { return false };
        match type_ {
            NodeTag::T_Const | NodeTag::T_Var => false,
            NodeTag::T_Query => {
                pg_sys::query_tree_walker(node.cast(), Some(visit_expression), found, 0)
            }
            _ => {
                pg_sys::check_functions_in_node(node, Some(visit_function), found)
                    || (type_ == NodeTag::T_CoerceToDomain
                        && search_domain(
                            (*node.cast::<pg_sys::CoerceToDomain>()).resulttype,
                            found,
                        ))
                    || pg_sys::expression_tree_walker(node, Some(visit_expression), found)
            }
        }
    }
}

unsafe fn search_domain(domain: Oid, found: *mut c_void) -> bool {
    // SAFETY: the reference lives in the context that it registers with, and pins the list.
    unsafe {
        let reference = node::allocate(pg_sys::DomainConstraintRef::default());
        pg_sys::InitDomainConstraintRef(domain, reference, pg_sys::CurrentMemoryContext, false);
        node::pointers::<pg_sys::DomainConstraintState>((*reference).constraints)
            .any(|constraint| search_expression((*constraint).check_expr.cast(), found))
    }
}

fn in_function(function: Oid) -> Option<Hazard> {
    let cache = SysCacheIdentifier::PROCOID;
    // SAFETY: the row is a pg_proc row, whose `prosrc` is text and never null.
    catalog::read_row(cache, function, |row| unsafe {
        let form = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row);
        if form.prokind as u8 == pg_sys::PROKIND_AGGREGATE {
            return in_aggregate(function);
        }
        if form.provolatile as u8 != pg_sys::PROVOLATILE_VOLATILE {
            return None;
        }
        let source = pg_sys::SysCacheGetAttr(
            cache as i32,
            row,
            pg_sys::Anum_pg_proc_prosrc as i16,
            &mut false,
        );
        let symbol = ServerText::from_allocated(pg_sys::text_to_cstring(source.cast_mut_ptr()));
        let is_harmless =
            catalog::is_compiled(form) && HARMLESS.iter().any(|known| known.as_bytes() == symbol.0);
        (!is_harmless).then(|| Hazard::Function(ServerText::from(&form.proname)))
    })?
}

/// An aggregate is always marked immutable, whatever its parts are.
fn in_aggregate(aggregate: Oid) -> Option<Hazard> {
    /// From `aggtransfn` to `aggmfinalfn`.
    const FUNCTION_COLUMNS: std::ops::RangeInclusive<i16> = 4..=11;
    let cache = SysCacheIdentifier::AGGFNOID;
    catalog::read_row(cache, aggregate, |row| {
        FUNCTION_COLUMNS.into_iter().find_map(|column| {
            // SAFETY: these columns are OIDs and never null. An unused one is 0.
            let function =
                unsafe { pg_sys::SysCacheGetAttr(cache as i32, row, column, &mut false) };
            in_function(Oid::from(function.value() as u32))
        })
    })?
}
