//! The triggers of a table that a query writes to.

use std::ptr::null_mut;

use pgrx::pg_sys;

use crate::pg::intercept::key_triggers;
use crate::pg::{Oid, Recheck, ResultRelInfo, ServerText, Slot, StoredTree, Tid, session, version};

/// A set of the commands that fire triggers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Events(u32);

impl Events {
    pub const INSERT: Self = Self(pg_sys::TRIGGER_TYPE_INSERT);
    pub const UPDATE: Self = Self(pg_sys::TRIGGER_TYPE_UPDATE);
    pub const DELETE: Self = Self(pg_sys::TRIGGER_TYPE_DELETE);
    pub const ALL: Self = Self::INSERT.and(Self::UPDATE).and(Self::DELETE);

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether any of them fires the trigger.
    pub(in crate::pg) fn fires(self, trigger: &pg_sys::Trigger) -> bool {
        self.are_among(trigger.tgtype as u32)
    }

    pub(in crate::pg) fn are_among(self, flags: u32) -> bool {
        flags & self.0 != 0
    }
}

pub struct RowTrigger {
    pub name: ServerText,
    pub events: Events,
    /// The constraint, if the trigger checks that a row's parent exists.
    pub foreign_key: Option<Oid>,
    /// The constraint, if the trigger acts on the children of a row that is gone or has another key.
    pub action: Option<Oid>,
    pub is_deferrable: bool,
    enabled: u8,
    /// Among all the table's triggers.
    pub(in crate::pg) number: usize,
}

impl RowTrigger {
    /// Under the present `session_replication_role`.
    fn fires(&self) -> bool {
        let silent = if session::acts_as_replica() {
            pg_sys::TRIGGER_FIRES_ON_ORIGIN
        } else {
            pg_sys::TRIGGER_FIRES_ON_REPLICA
        };
        self.enabled != silent
    }
}

impl<'q> ResultRelInfo<'q> {
    #[inline]
    fn triggers(&self) -> Option<&pg_sys::TriggerDesc> {
        // SAFETY: the query has its own copy.
        unsafe { self.info().ri_TrigDesc.as_ref() }
    }

    pub(in crate::pg) fn triggers_for(
        &self,
        events: Events,
    ) -> impl Iterator<Item = (usize, &pg_sys::Trigger)> {
        // SAFETY: a trigger description has `numtriggers` entries.
        let all = self.triggers().map_or(&[][..], |all| unsafe {
            std::slice::from_raw_parts(all.triggers, all.numtriggers as usize)
        });
        all.iter().enumerate().filter(move |(_, trigger)| events.fires(trigger))
    }

    /// For a row or for the statement, before or after.
    pub fn has_trigger(self, events: Events) -> bool {
        self.triggers_for(events).next().is_some()
    }

    /// Those that are not disabled.
    pub fn after_row_triggers(&self, events: Events) -> impl Iterator<Item = RowTrigger> {
        let kind = pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_TIMING_MASK;
        let is_one = move |(_, trigger): &(_, &pg_sys::Trigger)| {
            trigger.tgtype as u32 & kind == pg_sys::TRIGGER_TYPE_ROW
                && trigger.tgenabled as u8 != pg_sys::TRIGGER_DISABLED
        };
        self.triggers_for(events).filter(is_one).map(move |(number, trigger)| RowTrigger {
            // SAFETY: a trigger has a name.
            name: unsafe { ServerText::from_ptr(trigger.tgname) },
            events: Events(trigger.tgtype as u32 & Events::ALL.0),
            foreign_key: key_triggers::checks_key(trigger).then_some(trigger.tgconstraint),
            action: key_triggers::acts_on_children(trigger).then_some(trigger.tgconstraint),
            is_deferrable: trigger.tgdeferrable,
            enabled: trigger.tgenabled as u8,
            number,
        })
    }

    /// The checks of foreign keys that these events may queue.
    pub fn key_checks(self, events: Events) -> Vec<RowTrigger> {
        let triggers = self.after_row_triggers(events);
        triggers.filter(|trigger| trigger.foreign_key.is_some() && trigger.fires()).collect()
    }

    /// The actions of foreign keys that these events may queue.
    pub fn key_actions(self, events: Events) -> Vec<RowTrigger> {
        self.after_row_triggers(events)
            .filter(|trigger| trigger.action.is_some() && trigger.fires())
            .collect()
    }

    /// For INSERT.
    #[inline]
    pub fn has_before_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_before_row)
    }

    pub fn has_before_update_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_update_before_row)
    }

    pub fn has_before_delete_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_delete_before_row)
    }

    /// For INSERT. Foreign keys and deferrable constraints count.
    pub fn has_after_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_after_row)
    }

    /// The WHEN clauses of the triggers that the query fires after a row, each with
    /// its trigger's name.
    pub fn when_clauses(self, events: Events) -> Vec<(ServerText, StoredTree)> {
        let triggers = self.triggers_for(events).filter(|(_, trigger)| {
            trigger.tgtype as u32 & (pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_TIMING_MASK)
                == pg_sys::TRIGGER_TYPE_ROW
                && !trigger.tgqual.is_null()
        });
        // SAFETY: a trigger has a name, and a clause is the text of an expression.
        let read = |(_, trigger): (_, &pg_sys::Trigger)| unsafe {
            (ServerText::from_ptr(trigger.tgname), StoredTree::from_ptr(trigger.tgqual))
        };
        triggers.map(read).collect()
    }

    /// One that the statement fires, and that has a transition table.
    pub fn transition_trigger(self) -> Option<ServerText> {
        let mut triggers = self.triggers_for(self.node.events()).map(|(_, trigger)| trigger);
        let found = triggers.find(|it| !it.tgnewtable.is_null() || !it.tgoldtable.is_null());
        // SAFETY: a trigger has a name.
        found.map(|trigger| unsafe { ServerText::from_ptr(trigger.tgname) })
    }

    /// The functions of the statement's BEFORE ROW triggers that are not disabled.
    pub fn before_row_functions(self) -> Vec<Oid> {
        let kind = pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_BEFORE;
        let triggers = self.triggers_for(self.node.events()).filter(|(_, trigger)| {
            trigger.tgtype as u32 & kind == kind
                && trigger.tgenabled as u8 != pg_sys::TRIGGER_DISABLED
        });
        triggers.map(|(_, trigger)| trigger.tgfoid).collect()
    }

    /// Returns false if one of them skips the row, which must be [formed](Self::form).
    pub(in crate::pg) fn fire_before_row_triggers(self, row: &mut Slot<'_>) -> bool {
        // SAFETY: the row is of this table's type, in a slot that a trigger may refill.
        let is_kept =
            unsafe { pg_sys::ExecBRInsertTriggers(self.node.estate(), self.info, row.as_ptr()) };
        if is_kept {
            // A trigger's row may lie in memory that storing other rows resets.
            row.materialize();
        }
        is_kept
    }

    /// Also adds the row to the transition table.
    #[inline]
    pub fn queue_after_row_triggers(self, stored: &mut Slot<'_>, recheck: Recheck) {
        let (estate, transition) = (self.node.estate(), self.node.state().mt_transition_capture);
        if self.triggers().is_some() || !transition.is_null() {
            let row = self.table().own_row(stored);
            // SAFETY: the row is of this table's type.
            recheck.lend(|list| unsafe {
                pg_sys::ExecARInsertTriggers(estate, self.info, row, list, transition)
            });
        }
    }

    /// `None` if queuing a new row's triggers needs more than the row's place.
    pub fn triggers_by_place(self) -> Option<TriggersByPlace<'q>> {
        let needs_row = self.node.has_transition_table()
            || self.is_foreign()
            || !self.when_clauses(Events::INSERT).is_empty();
        (!needs_row).then_some(TriggersByPlace(self))
    }

    /// For a row that has just been deleted. Also adds it to the transition table.
    #[inline]
    pub fn queue_after_delete_triggers(self, old: Tid) {
        let (estate, transition) = (self.node.estate(), self.node.state().mt_transition_capture);
        if self.triggers().is_some_and(|it| it.trig_delete_after_row) || !transition.is_null() {
            // SAFETY: the table has had a row there.
            unsafe {
                version::queue_delete_triggers(self.info, &mut old.to_raw(), estate, transition)
            }
        }
    }

    /// For a statement with no transition table, which has just replaced the row at `old`.
    #[inline]
    pub fn queue_after_update_triggers(self, old: Tid, stored: &mut Slot<'_>, recheck: Recheck) {
        if self.triggers().is_some() {
            let (mut old, estate) = (old.to_raw(), self.node.estate());
            let rows = (&raw mut old, self.table().own_row(stored));
            // SAFETY: the row is of this table's type.
            recheck.lend(|list| unsafe {
                version::queue_update_triggers(self.info, rows, estate, list)
            });
        }
    }
}

/// The triggers of a table for which the server keeps only each new row's place.
#[derive(Clone, Copy)]
pub struct TriggersByPlace<'q>(ResultRelInfo<'q>);

impl TriggersByPlace<'_> {
    #[inline]
    pub fn queue(self, tid: Tid, recheck: Recheck) {
        let mut place = pg_sys::TupleTableSlot { tts_tid: tid.to_raw(), ..Default::default() };
        // SAFETY: with no WHEN clause and no transition table, `AfterTriggerSaveEvent` reads nothing else.
        recheck.lend(|list| unsafe {
            pg_sys::ExecARInsertTriggers(
                self.0.node.estate(),
                self.0.info,
                &mut place,
                list,
                null_mut(),
            )
        });
    }
}
