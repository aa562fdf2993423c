//! A table's triggers, as the relation cache has them.

use pgrx::pg_sys::{self, TRIGGER_TYPE_BEFORE, TRIGGER_TYPE_ROW};

use crate::pg::{Events, Relation, ServerText, session};

const BEFORE_ROW: u32 = TRIGGER_TYPE_BEFORE | TRIGGER_TYPE_ROW;

impl Relation<'_> {
    /// True also once its last trigger is dropped, which a running command may still fire.
    #[inline]
    pub(crate) fn may_have_triggers(self) -> bool {
        self.class().relhastriggers
    }

    fn triggers(&self) -> &[pg_sys::Trigger] {
        // SAFETY: a description has `numtriggers` entries.
        unsafe {
            self.data().trigdesc.as_ref().map_or(&[], |all| {
                std::slice::from_raw_parts(all.triggers, all.numtriggers as usize)
            })
        }
    }

    /// For any command.
    pub(crate) fn has_deferrable_trigger(self) -> bool {
        self.triggers().iter().any(|it| it.tgdeferrable)
    }

    pub(crate) fn has_trigger_for(self, events: Events) -> bool {
        self.triggers().iter().any(|it| events.fires(it))
    }

    pub(crate) fn has_foreign_key(self) -> bool {
        self.triggers().iter().any(crate::pg::intercept::key_triggers::checks_key)
    }

    /// The name of the first for these events that `is_it`.
    fn trigger_where(
        self,
        events: Events,
        is_it: impl Fn(&pg_sys::Trigger) -> bool,
    ) -> Option<ServerText> {
        let found = self.triggers().iter().find(|it| events.fires(it) && is_it(it))?;
        // SAFETY: a trigger has a name.
        Some(unsafe { ServerText::from_ptr(found.tgname) })
    }

    pub(crate) fn insert_trigger(self) -> Option<ServerText> {
        self.trigger_where(Events::INSERT, |_| true)
    }

    pub(crate) fn before_statement_insert_trigger(self) -> Option<ServerText> {
        self.trigger_where(Events::INSERT, |it| {
            it.tgtype as u32 & BEFORE_ROW == TRIGGER_TYPE_BEFORE
        })
    }

    pub(crate) fn before_row_insert_trigger(self) -> Option<ServerText> {
        self.trigger_where(Events::INSERT, |it| it.tgtype as u32 & BEFORE_ROW == BEFORE_ROW)
    }

    /// One that logical replication fires for these changes.
    pub(crate) fn replica_trigger(self, events: Events) -> Option<ServerText> {
        self.trigger_where(events, |it| {
            it.tgtype as u32 & TRIGGER_TYPE_ROW != 0
                && it.tgenabled as u8 != pg_sys::TRIGGER_DISABLED
                && (it.tgenabled as u8 != pg_sys::TRIGGER_FIRES_ON_ORIGIN
                    || !session::acts_as_replica())
        })
    }
}
