//! Visiting all that a plan, an expression or a type is made of.
//!
//! A search keeps its own list of what is left, so it needs no more stack for a deep tree than for
//! a flat one. It evaluates nothing and locks no table, so it fails nowhere that stock would not.

use pgrx::pg_sys::NodeTag::{self, *};
use rustc_hash::FxHashSet;

use crate::memory;
use crate::pg::catalog::constraints::{Checked, checks_of};
use crate::pg::catalog::{self, functions, types};
use crate::pg::nodes::tree::PlanState;
use crate::pg::{Function, Node, Oid, QueryDesc, StoredTree};

/// One thing that a search meets.
pub enum Part {
    /// A node of an expression.
    Node(NodeTag),
    /// A function, the first time that anything calls it.
    Call(Function),
    /// The type of a column, a constant or a result.
    Value(Oid),
    SystemColumn(i32),
    /// Asking for it can create the temporary schema.
    CurrentSchema,
    /// A column of a plan node's input.
    InputColumn,
    /// A scan that a snapshot does not govern: of a sequence, or by another extension.
    UnversionedScan,
    /// A kind of plan node whose expressions we do not know where to find.
    UnknownPlanNode,
}

impl Part {
    pub fn into_function(self) -> Option<Function> {
        if let Self::Call(function) = self { Some(function) } else { None }
    }
}

enum Step<'a> {
    Plan(PlanState<'a>),
    Expression(Node<'a>),
    Stored(StoredTree),
    LookUp(Object),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Object {
    Function(Oid),
    /// The default arguments of a function.
    Defaults(Oid),
    /// The constraints of every domain within a type.
    Type(Oid),
}

/// An iterator over [`Part`]s, in no useful order. Use it up before its query goes on.
#[derive(Default)]
pub struct Search<'a> {
    steps: Vec<Step<'a>>,
    parts: Vec<Part>,
    looked_up: FxHashSet<Object>,
    /// The constants and columns that have been met. Another of the same kind would add nothing.
    leaves: FxHashSet<(Oid, Option<i32>, bool)>,
    left_out: Option<PlanState<'a>>,
}

impl<'a> Search<'a> {
    fn of(steps: impl IntoIterator<Item = Step<'a>>) -> Self {
        Self { steps: Vec::from_iter(steps), ..Self::default() }
    }

    pub fn expressions(trees: impl IntoIterator<Item = Node<'a>>) -> Self {
        Self::of(trees.into_iter().map(Step::Expression))
    }

    pub fn stored(trees: impl IntoIterator<Item = StoredTree>) -> Self {
        Self::of(trees.into_iter().map(Step::Stored))
    }

    pub fn plans(plans: impl IntoIterator<Item = PlanState<'a>>) -> Self {
        Self::of(plans.into_iter().map(Step::Plan))
    }

    /// A query's plan and subplans, which hold its defaults, policies and check options too.
    pub fn query(query: QueryDesc<'a>) -> Self {
        Self::plans(query.subplans().chain(query.plan()))
    }

    pub fn types(all: impl IntoIterator<Item = Oid>) -> Self {
        Self::of(all.into_iter().map(Object::Type).map(Step::LookUp))
    }

    pub fn functions(all: impl IntoIterator<Item = Oid>) -> Self {
        Self::of(all.into_iter().map(Object::Function).map(Step::LookUp))
    }

    /// Leaves out a node, and its input.
    pub fn without(self, left_out: Option<PlanState<'a>>) -> Self {
        Self { left_out, ..self }
    }

    fn add(&mut self, kind: fn(Oid) -> Object, objects: Vec<Oid>) {
        self.steps.extend(objects.into_iter().map(kind).map(Step::LookUp));
    }

    fn look_up(&mut self, object: Object) {
        match object {
            Object::Type(id) if catalog::is_built_in(id) => {}
            _ if !self.looked_up.insert(object) => {}
            Object::Function(id) => {
                self.add(Object::Function, functions::aggregate_parts(id));
                self.parts.extend(Function::of(id).map(Part::Call));
            }
            Object::Defaults(id) => {
                self.steps.extend(functions::default_arguments(id).map(Step::Stored));
            }
            Object::Type(id) => {
                self.add(Object::Type, types::inner_types(id));
                self.steps.extend(checks_of(Checked::Domain, id).into_iter().map(Step::Stored));
            }
        }
    }

    fn visit_plan(&mut self, plan: PlanState<'a>) {
        let Some(expressions) = plan.plan().expressions() else {
            return self.parts.push(Part::UnknownPlanNode);
        };
        if matches!(plan.tag(), T_ForeignScan | T_CustomScan) || plan.scans_sequence() {
            self.parts.push(Part::UnversionedScan);
        }
        plan.for_each_child(|child| self.steps.push(Step::Plan(child)));
        self.steps.extend(expressions.map(Step::Expression));
    }

    fn visit_expression(&mut self, tree: Node<'a>) {
        if !matches!(tree.tag(), T_Const | T_Var) {
            // VALUES may have any number of them, and the walker must not fail.
            let mut has_room = true;
            tree.for_each_child(|child| {
                let is_new = |leaf| {
                    has_room &= self.leaves.try_reserve(1).is_ok();
                    has_room && self.leaves.insert(leaf)
                };
                if child.as_leaf().is_none_or(is_new) {
                    has_room &= memory::try_push(&mut self.steps, Step::Expression(child))
                }
            });
            memory::fail_unless(has_room, size_of_val(&self.steps[..]));
        }
        self.visit_node(tree);
    }

    fn visit_node(&mut self, tree: Node<'_>) {
        self.parts.push(Part::Node(tree.tag()));
        self.parts.extend(tree.is_current_schema().then_some(Part::CurrentSchema));
        if let Some(system @ ..0) = tree.column() {
            return self.parts.push(Part::SystemColumn(system));
        }
        if tree.is_input_column() {
            self.parts.push(Part::InputColumn);
        }
        let is_leaf = matches!(tree.tag(), T_Const | T_Var);
        // Input functions and `jsonb_populate_record` check domains with no node for it.
        let makes_value = matches!(tree.tag(), T_CoerceToDomain | T_CoerceViaIO | T_FuncExpr);
        if !is_leaf {
            tree.for_each_function(|id| self.steps.push(Step::LookUp(Object::Function(id))));
        }
        if is_leaf || makes_value {
            let result = tree.result_type();
            self.parts.push(Part::Value(result));
            if makes_value {
                self.steps.push(Step::LookUp(Object::Type(result)));
            }
        }
        // Only the planner fills in the arguments that a call leaves out.
        if let Some((id, given)) = tree.call()
            && !catalog::is_built_in(id)
            && given < functions::argument_count(id)
        {
            self.steps.push(Step::LookUp(Object::Defaults(id)));
        }
    }
}

impl Iterator for Search<'_> {
    type Item = Part;

    fn next(&mut self) -> Option<Part> {
        while self.parts.is_empty() {
            match self.steps.pop()? {
                Step::Plan(plan) if Some(plan) == self.left_out => {}
                Step::Plan(plan) => self.visit_plan(plan),
                Step::Expression(tree) => self.visit_expression(tree),
                Step::Stored(tree) => {
                    _ = tree.read(|it| it.all_nodes().for_each(|it| self.visit_node(it)))
                }
                Step::LookUp(object) => self.look_up(object),
            }
        }
        self.parts.pop()
    }
}
