//! Foreign keys' actions whose trigger must run for every parent row.

use std::rc::Rc;

use super::code::search::Search;
use super::{Allowed, Kind, Reason, deletes, enabled, ownership};
use crate::pg::catalog::class::PgClass;
use crate::pg::catalog::key_action::{KeyAction, KeyPair};
use crate::pg::catalog::triggers::{self, Trigger};
use crate::pg::catalog::{constraints, types};
use crate::pg::executor::triggers::RowTrigger;
use crate::pg::{Events, Format, Function, Oid, Operation, Relation, ResultRelInfo, open};
use crate::{backend, settings};

/// The action, if a parent with no child needs nothing of its trigger. This takes no lock.
pub fn action_for(constraint: Oid, event: Events) -> Result<Rc<KeyAction>, Reason> {
    enabled()?;
    Kind::KeySetting.unless(settings::BATCH_FOREIGN_KEYS.get())?;
    backend::cached((constraint, event), || {
        let action =
            KeyAction::of(constraint, event).filter(|it| it.columns.iter().all(runs_no_sql));
        let action =
            action.ok_or_else(|| Kind::KeyLookup.because_of(constraints::name_of(constraint)))?;
        ownership::of_key(action.parent, action.child, &action.name)?;
        let name = || Some(action.name.clone());
        let runs_for_each_parent = |event| {
            PgClass::of(action.child).is_some_and(|it| it.has_rules())
                || enabled_triggers(action.child, event).any(|it| !it.is_for_row)
        };
        Kind::ChildStatement
            .if_any(action.child_event().is_some_and(runs_for_each_parent).then(name).flatten())?;
        Ok(Rc::new(action))
    })
}

fn enabled_triggers(table: Oid, event: Events) -> impl Iterator<Item = Trigger> {
    triggers::triggers_for(table, event).into_iter().filter(|it| !it.is_disabled)
}

/// The trigger would run such code as the child's owner.
fn runs_no_sql(pair: &KeyPair) -> bool {
    pair.equality.and_then(Function::of).is_some_and(|function| {
        function.symbol.is_some()
            && (!function.is_polymorphic || types::has_built_in_functions(pair.child.base_type))
    })
}

/// Whether no trigger of the child, or of one of its partitions, needs the action's own query.
fn has_fit_triggers(action: &KeyAction, table: Oid) -> Allowed {
    #[derive(Clone)]
    struct IsFit(bool);
    let Some(event) = action.child_event() else { return Ok(()) };
    let is_fit = |it: Trigger| {
        !it.is_for_row
            || (!it.is_before
                && !it.has_transition_table
                && deletes::cannot_tell(Search::stored(it.when_clause)).is_ok())
    };
    let IsFit(is_fit) =
        backend::cached((table, event), || IsFit(enabled_triggers(table, event).all(is_fit)));
    Kind::ChildTrigger.if_any((!is_fit).then(|| action.name.clone()))
}

/// Whether we may change the rows that an action has found in its child, or in one of that's partitions.
pub fn may_change(action: &KeyAction, table: Relation<'_>) -> Allowed {
    Kind::Catalog.if_any(table.is_catalog().then(|| table.name()))?;
    Kind::UncoveredChild.if_any((!settings::covers(table.format())).then(|| table.name()))?;
    has_fit_triggers(action, table.oid())?;
    let is_plain = || {
        table.generation_expressions().is_empty()
            && open::locked(action.child, |root| table.has_layout_of(root))
    };
    Kind::ChildValues.if_any(
        (action.child_event() == Some(Events::UPDATE) && !is_plain()).then(|| action.name.clone()),
    )
}

/// The actions that a statement may queue for a table, each with its constraint if it is batched.
pub fn of_table(result: ResultRelInfo<'_>) -> Vec<(RowTrigger, Result<Oid, Reason>)> {
    let clauses = result.when_changing();
    let events = match (result.node.operation(), clauses.may_update(), clauses.may_delete()) {
        _ if result.table().format() == Format::Other => return Vec::new(),
        (Operation::Insert, ..) | (Operation::Merge, false, false) => return Vec::new(),
        (Operation::Delete, ..) | (Operation::Merge, false, true) => Events::DELETE,
        (Operation::Merge, true, true) => Events::UPDATE.and(Events::DELETE),
        _ => Events::UPDATE,
    };
    let decide = |trigger: RowTrigger| {
        let constraint = trigger.action?;
        // An UPDATE that leaves the key alone queues none.
        if trigger.events == Events::UPDATE && !result.has_before_update_trigger() {
            result
                .names_any(&backend::cached(constraint, || {
                    constraints::referenced_columns(constraint)
                }))
                .then_some(())?;
        }
        let action = action_for(constraint, trigger.events);
        Some((trigger, action.and_then(|it| has_fit_triggers(&it, it.child)).map(|()| constraint)))
    };
    result.key_actions(events).into_iter().filter_map(decide).collect()
}
