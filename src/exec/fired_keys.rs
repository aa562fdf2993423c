//! Checking each distinct foreign key once, as the server fires the triggers that it has queued.
//!
//! Parents are then locked when stock locks them, and in the same order. As in `foreign_keys`, we
//! can only excuse a row from its trigger.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;

use super::foreign_keys::Answers;
use crate::fallback::{self, BatchedKey, Reason};
use crate::pg::access::referenced::Referenced;
use crate::pg::access::xact;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::executor::triggers::RowTrigger;
use crate::pg::sys::session;
use crate::pg::{Oid, Relation, Slot};
use crate::stats::LoadStats;

/// Those of one statement.
#[derive(Clone, Default)]
pub struct FiredKeys(Rc<Shared>);

#[derive(Default)]
struct Shared {
    /// By each table's id, so that none is screened twice.
    tables: RefCell<HashSet<usize>>,
    triggers: Cell<usize>,
    /// The constraints that we have checked any row for.
    batched: RefCell<HashSet<Oid>>,
    reason: Cell<Option<Reason>>,
}

impl Shared {
    fn note(&self, reason: Reason) {
        self.reason.set(self.reason.take().or(Some(reason)));
    }
}

impl FiredKeys {
    /// Call once the statement has queued its triggers for this table.
    pub fn screen(&self, result: ResultRelInfo<'_>) {
        if !result.table().may_have_triggers() {
            return;
        }
        let result = result.as_fired();
        if !self.0.tables.borrow_mut().insert(result.id()) {
            return;
        }
        let triggers = result.after_row_triggers(result.node.events());
        for trigger in triggers.filter(|trigger| trigger.foreign_key.is_some()) {
            if let Some(reason) = fallback::for_fired_key(result.table(), &trigger) {
                self.0.note(reason);
                continue;
            }
            self.0.triggers.update(|count| count + 1);
            let mut check = Check {
                shared: self.0.clone(),
                stage: Stage::First(trigger.clone()),
                answers: Answers::default(),
                command: 0,
                has_triggered: false,
                bytes: Vec::new(),
            };
            result.screen_trigger(&trigger, move |table, row| check.passes(table, row));
        }
    }

    /// Call once the triggers have fired.
    pub fn report(&self, stats: &mut LoadStats) {
        stats.batched_foreign_keys += self.0.batched.borrow().len();
        stats.foreign_key_reason = stats.foreign_key_reason.take().or(self.0.reason.take());
    }
}

enum Stage {
    /// One row would not pay for reading the catalogs.
    First(RowTrigger),
    Second(RowTrigger),
    Batched(BatchedKey),
    Unfit,
}

struct Check {
    shared: Rc<Shared>,
    stage: Stage,
    answers: Answers,
    /// The answers hold until this transaction writes again, as another trigger may.
    command: u32,
    /// Whether a key with no null has gone to the trigger, which checks the owner's privileges.
    has_triggered: bool,
    bytes: Vec<u8>,
}

impl Check {
    #[inline]
    fn passes(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        if !matches!(self.stage, Stage::Batched(_)) {
            self.advance(table);
        }
        let Stage::Batched(key) = &self.stage else { return false };
        if let Some(passes) = key.read(row, &mut self.bytes) {
            return passes;
        }
        if !std::mem::replace(&mut self.has_triggered, true) {
            return false;
        }
        let command = xact::fresh_command();
        if std::mem::replace(&mut self.command, command) != command {
            self.answers.clear();
        }
        // Nothing stays open between rows, since a later trigger may alter the parent.
        self.answers.get_or_ask(&self.bytes, || {
            let mut parent = Referenced::open(&key.lookup);
            let is_locked = parent.lock_parent_of(row);
            parent.close();
            is_locked
        })
    }

    #[cold]
    fn advance(&mut self, table: Relation<'_>) {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Unfit) {
            Stage::First(trigger) => Stage::Second(trigger),
            Stage::Second(trigger) => match BatchedKey::of(table, trigger) {
                Ok(key) => {
                    self.shared.batched.borrow_mut().extend(key.trigger.foreign_key);
                    let memory = session::maintenance_work_mem() / self.shared.triggers.get();
                    self.answers = Answers::within(memory);
                    Stage::Batched(key)
                }
                Err(reason) => {
                    self.shared.note(reason);
                    Stage::Unfit
                }
            },
            other => other,
        };
    }
}
