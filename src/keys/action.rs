//! What stands before the trigger of one foreign key's action.
//!
//! It does for each parent row what the trigger's query would, just when that would. The trigger is still called for
//! whatever is unusual, and finds the rows that are left.

use std::cell::RefCell;
use std::ffi::CString;
use std::rc::Rc;

use super::cascade::Cascade;
use super::children::Children;
use super::scans::Scans;
use crate::backend::{self, Hold};
use crate::backoff::Backoff;
use crate::decide::{self, Kind, Reason};
use crate::pg::access::referencing::{KeyValues, Snapshots, as_action};
use crate::pg::catalog::key_action::{Effect, KeyAction};
use crate::pg::executor::child_target::NewKey;
use crate::pg::intercept::key_triggers::{ActionScreen, ParentRow};
use crate::pg::sys::{elog, invalidations};
use crate::pg::{Events, Oid, QueryDesc, open, xact};

pub struct Action {
    constraint: Oid,
    event: Events,
    /// As of when `stage` was begun.
    catalogs: invalidations::Watch,
    stage: Stage,
    /// Unless it is unfit.
    effect: Option<Effect>,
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
    children: Children,
    new_key: Option<NewKey>,
    /// What keeps its rows from us has been reported.
    is_explained: bool,
}

/// Hears of the queries that a trigger runs.
struct Listener {
    child: Oid,
    statement: RefCell<Option<CString>>,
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
    }
}

impl ActionScreen for Action {
    fn new(constraint: Oid, event: Events) -> Self {
        Self {
            constraint,
            event,
            catalogs: Default::default(),
            stage: Stage::Unproven,
            effect: None,
            tries: Backoff::default(),
        }
    }

    #[inline]
    fn fire(&mut self, row: ParentRow<'_>, trigger: &mut dyn FnMut()) {
        // As the trigger's query would, which also makes another trigger's DDL known.
        let command = xact::fresh_command();
        self.act_or_call(row, command, trigger);
        if let Some(effect) = self.effect {
            Scans::action_ran(effect, command);
        }
    }
}

impl Action {
    #[inline]
    fn act_or_call(&mut self, row: ParentRow<'_>, command: u32, trigger: &mut dyn FnMut()) {
        let is_tried = self.tries.allows_try();
        let plan = match &mut self.stage {
            Stage::Batched(plan) if self.catalogs.is_current() => plan,
            Stage::Unproven | Stage::Batched(_) if is_tried => return self.begin(trigger),
            _ => return trigger(),
        };
        let reason = match is_tried.then(|| plan.act(row, command)) {
            Some(Ok(())) => return,
            Some(Err(reason)) => {
                self.tries.note_miss();
                reason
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
    }

    #[cold]
    fn begin(&mut self, trigger: &mut dyn FnMut()) {
        (self.stage, self.effect) = (Stage::Unproven, None);
        self.catalogs.catch_up();
        let action = match decide::actions::action_for(self.constraint, self.event) {
            Ok(action) => action,
            Err(reason) => {
                self.stage = Stage::Unfit;
                Cascade::note(reason);
                return trigger();
            }
        };
        self.effect = Some(action.effect);
        let _listening = Hold::new(Listener { child: action.child, statement: RefCell::default() });
        trigger();
        // NO ACTION needs no such query for a key that another row has taken over.
        let Some(statement) = backend::find::<Listener>().and_then(|it| it.statement.take()) else {
            return self.tries.note_miss();
        };
        if self.catalogs.is_current() {
            let (owner, new_key) =
                (open::locked(action.child, |it| it.owner()), NewKey::of(&action));
            let children = Children::new(action.clone());
            self.stage = Stage::Batched(Box::new(Plan {
                action,
                owner,
                statement,
                children,
                new_key,
                is_explained: false,
            }));
        }
    }
}

impl Plan {
    /// An error leaves the rest to the trigger. It has a reason if that will always be so.
    #[inline]
    fn act(
        &mut self,
        ParentRow { mut old, mut new, command: changed_by }: ParentRow<'_>,
        command: u32,
    ) -> Result<(), Option<Reason>> {
        let Self { action, owner, statement, children, new_key, .. } = self;
        let key = KeyValues::of(action, &mut old).filter(|it| !it.has_null()).ok_or(None)?;
        let change = |snapshots: Snapshots<'_>| {
            let found = children.find(&key, snapshots, (changed_by, command))?;
            if found.is_empty() {
                return Ok(());
            }
            let values = match action.effect {
                Effect::Refuse => return Err(None),
                Effect::Delete => None,
                _ => {
                    let new_key = new_key
                        .as_ref()
                        .ok_or_else(|| Kind::ChildValues.because_of(action.name.clone()))?;
                    let new = new
                        .as_mut()
                        .map(|row| KeyValues::of(action, row).ok_or(None))
                        .transpose()?;
                    Some(new_key.values(&key, new).ok_or(None)?)
                }
            };
            Cascade::current().ok_or(None)?.change(action, found, values.as_ref(), snapshots)
        };
        elog::as_statement(statement, || as_action(*owner, change))
    }
}
