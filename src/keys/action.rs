//! What stands before the trigger of one foreign key's action.
//!
//! It does for each parent row what the trigger's query would, just when that would. The trigger is still called for
//! whatever is unusual, and finds the rows that are left.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::rc::Rc;

use super::Declined;
use super::cascade::Cascade;
use super::children::Children;
use super::scans::Scans;
use crate::backend::{self, Hold};
use crate::backoff::Backoff;
use crate::decide::{self, Kind};
use crate::pg::access::referencing::{KeyValues, Snapshots, as_action};
use crate::pg::catalog::key_action::{Effect, KeyAction};
use crate::pg::executor::child_target::NewKey;
use crate::pg::intercept::key_triggers::{ActionScreen, ParentRow};
use crate::pg::sys::{elog, invalidations};
use crate::pg::{Events, Oid, QueryDesc, Relation, open, xact};

pub struct Action {
    constraint: Oid,
    event: Events,
    /// As of when `stage` was begun.
    catalogs: invalidations::Watch,
    stage: Stage,
    /// Its effect, if the trigger's own query gives no row a key that it did not have.
    harmless: Option<Effect>,
    /// Each try that fails comes on top of the trigger's work.
    tries: Backoff,
}

enum Stage {
    /// The trigger has yet to be seen running its query on the child, which takes the lock and checks the owner's
    /// privileges.
    Unproven,
    Batched(Box<Plan>),
    Unfit,
}

struct Plan {
    action: Rc<KeyAction>,
    owner: Oid,
    /// That of the trigger's query, for errors.
    statement: CString,
    children: Rc<RefCell<Children>>,
    /// That query has found its rows by an index. A scan of the table may have them in another order.
    follows_index: bool,
    new_key: Option<NewKey>,
    /// What keeps its rows from us has been reported.
    is_explained: bool,
}

/// Hears of the queries that a trigger runs.
struct Listener {
    child: Oid,
    statement: RefCell<Option<CString>>,
    follows_index: Cell<bool>,
}

#[inline]
pub fn is_listening() -> bool {
    backend::has::<Listener>()
}

pub fn before_query(query: QueryDesc<'_>) {
    if let Some(listener) =
        backend::find::<Listener>().filter(|it| query.relations().any(|table| table == it.child))
    {
        listener.statement.borrow_mut().get_or_insert_with(|| query.text().to_c_string());
        listener.follows_index.set(query.top_writer().is_some_and(|it| it.reads_by_index()));
    }
}

impl ActionScreen for Action {
    fn new(constraint: Oid, event: Events) -> Self {
        Self {
            constraint,
            event,
            catalogs: Default::default(),
            stage: Stage::Unproven,
            harmless: None,
            tries: Backoff::default(),
        }
    }

    #[inline]
    fn fire(&mut self, row: ParentRow<'_>, trigger: &mut dyn FnMut()) {
        // As the trigger's query would, which also makes another trigger's DDL known.
        let command = xact::fresh_command();
        let own = self.act_or_call(row, command, trigger).filter(|&it| it == Effect::SetNull);
        if let Some(effect) = self.harmless.or(own) {
            Scans::action_ran(effect, command);
        }
    }
}

impl Action {
    /// Returns its effect, unless it has called the trigger.
    #[inline]
    fn act_or_call(
        &mut self,
        row: ParentRow<'_>,
        command: u32,
        trigger: &mut dyn FnMut(),
    ) -> Option<Effect> {
        let is_tried = self.tries.allows_try();
        let plan = match &mut self.stage {
            Stage::Batched(plan) if self.catalogs.is_current() => plan,
            Stage::Unproven | Stage::Batched(_) if is_tried => {
                self.begin(trigger);
                return None;
            }
            _ => {
                trigger();
                return None;
            }
        };
        let reason = match is_tried.then(|| plan.act(row, command)) {
            Some(Ok(())) => return Some(plan.action.effect),
            Some(Err(Declined::UntilScanned(reason))) => reason,
            Some(Err(declined)) => {
                self.tries.note_miss();
                if let Declined::Because(reason) = declined { Some(reason) } else { None }
            }
            None => {
                (!plan.is_explained).then(|| Kind::ChildOrder.because_of(plan.action.name.clone()))
            }
        };
        if let Some(reason) = reason.filter(|_| !plan.is_explained) {
            plan.is_explained = true;
            Cascade::note(reason);
        }
        trigger();
        None
    }

    #[cold]
    fn begin(&mut self, trigger: &mut dyn FnMut()) {
        (self.stage, self.harmless) = (Stage::Unproven, None);
        self.catalogs.catch_up();
        let action = match decide::actions::action_for(self.constraint, self.event) {
            Ok(action) => action,
            Err(reason) => {
                self.stage = Stage::Unfit;
                Cascade::note(reason);
                return trigger();
            }
        };
        self.harmless =
            Some(action.effect).filter(|it| matches!(it, Effect::Refuse | Effect::Delete));
        let _listening = Hold::new(Listener {
            child: action.child,
            statement: RefCell::default(),
            follows_index: false.into(),
        });
        trigger();
        // NO ACTION needs no such query for a key that another row has taken over.
        let heard = backend::find::<Listener>()
            .and_then(|it| Some((it.statement.take()?, it.follows_index.get())));
        let Some((statement, follows_index)) = heard else {
            return self.tries.note_miss();
        };
        if self.catalogs.is_current() {
            // A trigger, a generated column or a move to another partition could turn a null into more.
            let only_sets = |child: Relation<'_>| {
                !child.is_partitioned() && decide::actions::may_change(&action, child).is_ok()
            };
            if action.effect == Effect::SetNull && open::locked(action.child, only_sets) {
                self.harmless = Some(action.effect);
            }
            let (owner, new_key) =
                (open::locked(action.child, |it| it.owner()), NewKey::of(&action));
            let children = Children::of(&action);
            self.stage = Stage::Batched(Box::new(Plan {
                action,
                owner,
                statement,
                children,
                follows_index,
                new_key,
                is_explained: false,
            }));
        }
    }
}

impl Plan {
    /// An error leaves the rest to the trigger.
    #[inline]
    fn act(
        &mut self,
        ParentRow { mut old, mut new, command: changed_by }: ParentRow<'_>,
        command: u32,
    ) -> Result<(), Declined> {
        let Self { action, owner, statement, children, follows_index, new_key, .. } = self;
        let key =
            KeyValues::of(action, &mut old).filter(|it| !it.has_null()).ok_or(Declined::Once)?;
        let change = |snapshots: Snapshots<'_>| {
            let children = &mut children.try_borrow_mut().or(Err(Declined::Once))?;
            let found = children.find(&key, snapshots, (changed_by, command))?;
            if found.is_empty() {
                return Ok(());
            }
            let values = match action.effect {
                Effect::Refuse => return Err(Declined::Once),
                Effect::Delete => None,
                _ => {
                    let new_key = new_key
                        .as_ref()
                        .ok_or_else(|| Kind::ChildValues.because_of(action.name.clone()))?;
                    let new = new
                        .as_mut()
                        .map(|row| KeyValues::of(action, row).ok_or(Declined::Once))
                        .transpose()?;
                    Some(new_key.values(&key, new).ok_or(Declined::Once)?)
                }
            };
            Cascade::current().ok_or(Declined::Once)?.change(
                action,
                found,
                values.as_ref(),
                snapshots,
                *follows_index,
            )
        };
        elog::as_statement(statement, || as_action(*owner, change))
    }
}
