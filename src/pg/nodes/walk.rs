//! Visiting all that a plan, an expression or a type is made of.
//!
//! A walk keeps its own list of what is left, so it needs no more stack for a deep tree than for
//! a flat one. It evaluates nothing and locks no table, so it fails nowhere that stock would not.

use std::collections::HashSet;
use std::ffi::c_void;

use pgrx::pg_sys::{self, NodeTag, Oid};

use crate::pg::catalog::{self, Function};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::{Relation, nodes};

/// One thing that a walk meets.
pub enum Part {
    /// A node of an expression.
    Node(NodeTag),
    /// A function, the first time that anything calls it.
    Call(Function),
    /// The type of a column, a constant or a result.
    Value(Oid),
    SystemColumn(i32),
    /// A scan that a snapshot does not govern: of a sequence, or by another extension.
    UnversionedScan,
    /// A kind of plan node whose expressions we do not know where to find.
    UnknownPlanNode,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Plan(*mut pg_sys::PlanState),
    Expression(*mut pg_sys::Node),
    Function(Oid),
    /// The default arguments of a function.
    Defaults(Oid),
    /// The constraints of every domain within a type.
    Type(Oid),
}

/// An iterator over [`Part`]s, in no useful order. Use it up before its query goes on.
#[derive(Default)]
pub struct Walk {
    steps: Vec<Step>,
    parts: Vec<Part>,
    looked_up: HashSet<Step>,
    enters_types: bool,
}

impl Walk {
    fn of(steps: impl IntoIterator<Item = Step>) -> Self {
        Self { steps: Vec::from_iter(steps), ..Self::default() }
    }

    /// # Safety
    /// Each is null, an expression, a query, or a list of them, and outlives the walk.
    pub(in crate::pg) unsafe fn expressions<T>(trees: impl IntoIterator<Item = *mut T>) -> Self {
        Self::of(trees.into_iter().map(|tree| Step::Expression(tree.cast())))
    }

    /// A query's plan and subplans, which hold its defaults, policies and check options too.
    pub fn query(query: QueryDesc<'_>) -> Self {
        let mut walk = Self::subplans(query);
        walk.steps.push(Step::Plan(query.data().planstate));
        walk
    }

    pub fn subplans(query: QueryDesc<'_>) -> Self {
        // SAFETY: a started query has its plan states. A subplan that was never set up is null.
        let all = unsafe { nodes::pointers((*query.data().estate).es_subplanstates) };
        Self::of(all.map(Step::Plan))
    }

    pub fn column_domains(table: Relation<'_>) -> Self {
        Self::of(table.columns().iter().map(|column| Step::Type(column.atttypid)))
    }

    pub fn check_constraints(table: Relation<'_>) -> Self {
        // SAFETY: everything is copied before a catalog lookup can rebuild the cache entry.
        unsafe {
            let all = (*table.data().rd_att).constr.as_ref().filter(|all| all.num_check > 0);
            let checks = all
                .map_or(&[][..], |all| std::slice::from_raw_parts(all.check, all.num_check.into()));
            Self::expressions(checks.iter().map(|check| pg_sys::stringToNode(check.ccbin)))
        }
    }

    /// The bounds of a partition that a statement names.
    pub fn partition_bounds(table: ResultRelInfo<'_>) -> Self {
        // SAFETY: it returns a copy.
        unsafe {
            let relation = table.table().as_ptr();
            let bounds = || {
                crate::pg::sys::raw::guarded(|| {
                    crate::pg::sys::raw::RelationGetPartitionQual(relation)
                })
            };
            Self::expressions(table.must_check_bounds().then(bounds))
        }
    }

    /// The options of one kind: row security policies, or the check options of views.
    pub fn check_options(table: ResultRelInfo<'_>, kind: pg_sys::WCOKind::Type) -> Self {
        // SAFETY: the list holds check options, and lasts as long as the query.
        unsafe {
            let all = nodes::pointers::<pg_sys::WithCheckOption>((*table.info).ri_WithCheckOptions);
            Self::expressions(all.filter(|&option| (*option).kind == kind))
        }
    }

    /// The WHEN clauses of the row triggers that the query fires for an inserted row.
    pub fn when_clauses(table: ResultRelInfo<'_>) -> Self {
        let kind = pg_sys::TRIGGER_TYPE_INSERT | pg_sys::TRIGGER_TYPE_ROW;
        let clauses = (table.trigger_list().iter())
            .filter(|trigger| trigger.tgtype as u32 & kind == kind && !trigger.tgqual.is_null());
        // SAFETY: a clause is the text of an expression.
        unsafe { Self::expressions(clauses.map(|trigger| pg_sys::stringToNode(trigger.tgqual))) }
    }

    /// The expressions and predicates of the open indexes.
    pub fn index_expressions(table: ResultRelInfo<'_>) -> Self {
        // SAFETY: the descriptions last as long as the query.
        unsafe {
            let trees = table.indexes().map(|(_, info)| &*info);
            Self::expressions(trees.flat_map(|info| [info.ii_Expressions, info.ii_Predicate]))
        }
    }

    /// Those, and their support functions.
    pub fn indexes(table: ResultRelInfo<'_>) -> Self {
        let mut walk = Self::index_expressions(table);
        for (index, info) in table.indexes() {
            // SAFETY: an open index lists so many functions, with 0 for those that it lacks.
            unsafe {
                let count = (*info).ii_NumIndexKeyAttrs * i32::from((*(*index).rd_indam).amsupport);
                let functions = (0..count as usize).map(|n| *(*index).rd_support.add(n));
                walk.steps.extend(functions.map(Step::Function));
            }
        }
        walk
    }

    /// Also visits all that the server could call through the type of any value.
    pub fn entering_types(self) -> Self {
        Self { enters_types: true, ..self }
    }

    fn context(&mut self) -> *mut c_void {
        (&raw mut self.steps).cast()
    }

    /// # Safety
    /// The step's node is valid.
    unsafe fn take(&mut self, step: Step) {
        // SAFETY: the caller's.
        unsafe {
            match step {
                Step::Plan(state) if !state.is_null() => self.visit_plan(state),
                Step::Expression(tree) if !tree.is_null() => self.visit_expression(tree),
                Step::Function(id) if self.looked_up.insert(step) => {
                    self.steps.extend(catalog::aggregate_parts(id).into_iter().map(Step::Function));
                    self.parts.extend(Function::of(id).map(Part::Call));
                }
                Step::Defaults(id) if self.looked_up.insert(step) => {
                    self.steps.push(Step::Expression(catalog::default_arguments(id)));
                }
                Step::Type(id) if !catalog::is_built_in(id) && self.looked_up.insert(step) => {
                    self.steps.extend(catalog::inner_types(id).into_iter().map(Step::Type));
                    self.steps.extend(catalog::domain_checks(id).into_iter().map(Step::Expression));
                    if self.enters_types {
                        let functions = catalog::functions_of_type(id);
                        self.steps.extend(functions.into_iter().map(Step::Function));
                    }
                }
                _ => {}
            }
        }
    }

    unsafe fn visit_plan(&mut self, state: *mut pg_sys::PlanState) {
        // SAFETY: a plan state has its plan, and each cast follows the node's tag.
        unsafe {
            let plan = (*state).plan;
            let Some(own) = expressions_of(plan) else {
                return self.parts.push(Part::UnknownPlanNode);
            };
            let is_unversioned = match (*plan).type_ {
                NodeTag::T_ForeignScan | NodeTag::T_CustomScan => true,
                NodeTag::T_SeqScan | NodeTag::T_TidScan | NodeTag::T_TidRangeScan => {
                    let table = (*state.cast::<pg_sys::ScanState>()).ss_currentRelation;
                    (*(*table).rd_rel).relkind as u8 == pg_sys::RELKIND_SEQUENCE
                }
                _ => false,
            };
            self.parts.extend(is_unversioned.then_some(Part::UnversionedScan));
            pg_sys::planstate_tree_walker(state, Some(add_plan), self.context());
            let common = [(*plan).targetlist.cast(), (*plan).qual.cast()];
            self.steps.extend(own.into_iter().chain(common).map(Step::Expression));
        }
    }

    unsafe fn visit_expression(&mut self, tree: *mut pg_sys::Node) {
        use NodeTag::*;
        // SAFETY: each cast follows the node's tag.
        unsafe {
            let tag = (*tree).type_;
            self.parts.push(Part::Node(tag));
            match tag {
                T_Const => self.parts.push(Part::Value((*tree.cast::<pg_sys::Const>()).consttype)),
                T_Var => {
                    let column = &*tree.cast::<pg_sys::Var>();
                    self.parts.push(match column.varattno {
                        0.. => Part::Value(column.vartype),
                        system => Part::SystemColumn(system.into()),
                    });
                }
                T_Query => {
                    pg_sys::query_tree_walker(tree.cast(), Some(add_expression), self.context(), 0);
                }
                _ => {
                    pg_sys::expression_tree_walker(tree, Some(add_expression), self.context());
                    pg_sys::check_functions_in_node(tree, Some(add_function), self.context());
                }
            }
            // Input functions and `jsonb_populate_record` check domains with no node for it.
            if matches!(tag, T_CoerceToDomain | T_CoerceViaIO | T_FuncExpr) {
                let result = pg_sys::exprType(tree);
                self.parts.push(Part::Value(result));
                self.steps.push(Step::Type(result));
            }
            // Only the planner fills in the arguments that a call leaves out.
            if let Some(call) = nodes::cast::<_, pg_sys::FuncExpr>(tree, T_FuncExpr)
                && !catalog::is_built_in((*call).funcid)
                && nodes::pointers::<()>((*call).args).len()
                    < pg_sys::get_func_nargs((*call).funcid) as usize
            {
                self.steps.push(Step::Defaults((*call).funcid));
            }
        }
    }
}

impl Iterator for Walk {
    type Item = Part;

    fn next(&mut self) -> Option<Part> {
        while self.parts.is_empty() {
            let step = self.steps.pop()?;
            // SAFETY: the constructors and the server's walkers add only valid nodes.
            unsafe { self.take(step) };
        }
        self.parts.pop().inspect(|part| match part {
            Part::Value(type_id) if self.enters_types => self.steps.push(Step::Type(*type_id)),
            _ => {}
        })
    }
}

/// Defines a callback for the server's walkers, which notes a child and does not descend.
macro_rules! adding {
    ($($name:ident($type:ty) => $step:ident;)*) => {$(
        unsafe extern "C-unwind" fn $name(child: $type, steps: *mut c_void) -> bool {
            // SAFETY: the walker passes on what `Walk::context` gave it.
            unsafe { (*steps.cast::<Vec<Step>>()).push(Step::$step(child)) };
            false
        }
    )*};
}

adding! {
    add_plan(*mut pg_sys::PlanState) => Plan;
    add_expression(*mut pg_sys::Node) => Expression;
    add_function(Oid) => Function;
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
