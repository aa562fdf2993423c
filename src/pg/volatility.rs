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

/// When an expression runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    /// As its row arrives, as it does in the server.
    OnArrival,
    /// Once its row is stored. By then later rows have drawn their sequence values and random
    /// numbers, and the row may have been compressed.
    AfterStoring,
    /// While other processes write. Even a read under the statement's snapshot matters then.
    BesideWriters,
}

/// The context of the walkers below, each of which returns true to end the search.
struct Search {
    timing: Timing,
    found: Option<Hazard>,
}

fn search(timing: Timing, walk: impl FnOnce(*mut c_void) -> bool) -> Option<Hazard> {
    let mut search = Search { timing, found: None };
    walk((&raw mut search).cast());
    search.found
}

/// In a query's plan and subplans, which hold its defaults, policies and check options too.
pub fn in_query(query: Query<'_>) -> Option<Hazard> {
    search_query(query, Timing::OnArrival)
}

/// Whether a query calls any function that is not built in.
pub(super) fn calls_user_code(query: Query<'_>) -> bool {
    search_query(query, Timing::BesideWriters).is_some()
}

fn search_query(query: Query<'_>, timing: Timing) -> Option<Hazard> {
    // SAFETY: a started query has its plan states. A subplan that was never set up is null.
    search(timing, |found| unsafe {
        let subplans = node::pointers((*query.description().estate).es_subplanstates);
        let mut roots = std::iter::once(query.description().planstate).chain(subplans);
        roots.any(|root| !root.is_null() && search_plan(root, found))
    })
}

/// In a table's CHECK constraints, its columns' domains, and the WHEN clauses of its triggers.
pub fn in_table(table: Relation<'_>) -> Option<Hazard> {
    // SAFETY: everything is copied before a catalog lookup can rebuild the cache entry.
    unsafe {
        let constraints = (*table.data().rd_att).constr.as_ref().filter(|all| all.num_check > 0);
        let checks = constraints
            .map_or(&[][..], |all| std::slice::from_raw_parts(all.check, all.num_check.into()));
        let expressions: Vec<_> = (checks.iter().map(|check| (Timing::OnArrival, check.ccbin)))
            .chain(table.insert_triggers().map(|trigger| (Timing::AfterStoring, trigger.tgqual)))
            .filter(|(_, text)| !text.is_null())
            .map(|(timing, text)| (timing, pg_sys::stringToNode(text)))
            .collect();
        let types: Vec<Oid> = table.columns().iter().map(|column| column.atttypid).collect();
        (expressions.into_iter())
            .find_map(|(timing, tree)| {
                search(timing, |found| search_expression(tree.cast(), found))
            })
            .or_else(|| {
                search(Timing::OnArrival, |found| types.iter().any(|&id| search_type(id, found)))
            })
    }
}

/// # Safety
/// `expression` is null, an expression, a query, or a list of them.
pub(super) unsafe fn in_expression<T>(expression: *mut T) -> Option<Hazard> {
    // SAFETY: the caller's.
    search(Timing::OnArrival, |found| unsafe { search_expression(expression.cast(), found) })
}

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
    unsafe {
        called_by_server(|| report(in_function(function, (*found.cast::<Search>()).timing), found))
    }
}

unsafe fn report(hazard: Option<Hazard>, found: *mut c_void) -> bool {
    let is_found = hazard.is_some();
    // SAFETY: the context is a `Search`.
    unsafe { (*found.cast::<Search>()).found = hazard };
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
            NodeTag::T_WithCheckOption => {
                let option = &*node.cast::<pg_sys::WithCheckOption>();
                let is_late = option.kind == pg_sys::WCOKind::WCO_VIEW_CHECK;
                let timing = if is_late { Timing::AfterStoring } else { Timing::OnArrival };
                report(search(timing, |found| search_expression(option.qual, found)), found)
            }
            _ => {
                // Input functions and `jsonb_populate_record` check domains with no node for it.
                let makes_value = matches!(
                    type_,
                    NodeTag::T_CoerceToDomain | NodeTag::T_CoerceViaIO | NodeTag::T_FuncExpr
                );
                pg_sys::check_functions_in_node(node, Some(visit_function), found)
                    || (makes_value && search_type(pg_sys::exprType(node), found))
                    || pg_sys::expression_tree_walker(node, Some(visit_expression), found)
            }
        }
    }
}

/// In the constraints of every domain within a type.
unsafe fn search_type(type_id: Oid, found: *mut c_void) -> bool {
    if type_id.to_u32() < pg_sys::FirstNormalObjectId {
        return false;
    }
    // SAFETY: a domain's reference lives in the context that it registers with, and pins the list.
    unsafe {
        pg_sys::check_stack_depth();
        match pg_sys::get_typtype(type_id) as u8 {
            pg_sys::TYPTYPE_DOMAIN => {
                let reference = node::allocate(pg_sys::DomainConstraintRef::default());
                pg_sys::InitDomainConstraintRef(
                    type_id,
                    reference,
                    pg_sys::CurrentMemoryContext,
                    false,
                );
                node::pointers::<pg_sys::DomainConstraintState>((*reference).constraints)
                    .any(|constraint| search_expression((*constraint).check_expr.cast(), found))
                    || search_type(pg_sys::getBaseType(type_id), found)
            }
            pg_sys::TYPTYPE_COMPOSITE => {
                let fields = pgrx::PgTupleDesc::from_pg_is_copy(
                    pg_sys::lookup_rowtype_tupdesc_copy(type_id, -1),
                );
                fields.iter().any(|field| search_type(field.atttypid, found))
            }
            pg_sys::TYPTYPE_RANGE => search_type(pg_sys::get_range_subtype(type_id), found),
            pg_sys::TYPTYPE_MULTIRANGE => search_type(pg_sys::get_multirange_range(type_id), found),
            _ => search_type(pg_sys::get_element_type(type_id), found),
        }
    }
}

fn in_function(function: Oid, timing: Timing) -> Option<Hazard> {
    let cache = SysCacheIdentifier::PROCOID;
    // SAFETY: the row is a pg_proc row, whose `prosrc` is text and never null.
    catalog::read_row(cache, function, |row| unsafe {
        let form = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row);
        let name = || ServerText::from(&form.proname);
        if timing == Timing::BesideWriters {
            return (function.to_u32() >= pg_sys::FirstNormalObjectId)
                .then(|| Hazard::Function(name()));
        }
        if form.prokind as u8 == pg_sys::PROKIND_AGGREGATE {
            return in_aggregate(function);
        }
        let is_volatile = form.provolatile as u8 == pg_sys::PROVOLATILE_VOLATILE;
        if timing == Timing::AfterStoring {
            let sees_storage = name().0.starts_with(b"pg_column_");
            return (is_volatile || sees_storage).then(|| Hazard::Function(name()));
        }
        if !is_volatile {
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
        (!is_harmless).then(|| Hazard::Function(name()))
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
            in_function(Oid::from(function.value() as u32), Timing::OnArrival)
        })
    })?
}
