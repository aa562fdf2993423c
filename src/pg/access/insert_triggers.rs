//! A table's triggers for INSERT, as the relation cache has them.

use pgrx::pg_sys::{self, TRIGGER_TYPE_BEFORE, TRIGGER_TYPE_INSERT, TRIGGER_TYPE_ROW};

use crate::pg::{Relation, ServerText, session};

const BEFORE_ROW: u32 = TRIGGER_TYPE_BEFORE | TRIGGER_TYPE_ROW;

impl Relation<'_> {
    /// True also once its last trigger is dropped, which a running command may still fire.
    #[inline]
    pub(crate) fn may_have_triggers(self) -> bool {
        self.class().relhastriggers
    }

    /// The name of the first that `is_it`.
    fn insert_trigger_where(self, is_it: impl Fn(&pg_sys::Trigger) -> bool) -> Option<ServerText> {
        // SAFETY: a description has `numtriggers` entries, and each of those has a name.
        unsafe {
            let all = self.data().trigdesc.as_ref()?;
            let mut all = std::slice::from_raw_parts(all.triggers, all.numtriggers as usize).iter();
            let found = all.find(|it| it.tgtype as u32 & TRIGGER_TYPE_INSERT != 0 && is_it(it))?;
            Some(ServerText::from_ptr(found.tgname))
        }
    }

    pub(crate) fn insert_trigger(self) -> Option<ServerText> {
        self.insert_trigger_where(|_| true)
    }

    pub(crate) fn before_statement_insert_trigger(self) -> Option<ServerText> {
        self.insert_trigger_where(|it| it.tgtype as u32 & BEFORE_ROW == TRIGGER_TYPE_BEFORE)
    }

    pub(crate) fn before_row_insert_trigger(self) -> Option<ServerText> {
        self.insert_trigger_where(|it| it.tgtype as u32 & BEFORE_ROW == BEFORE_ROW)
    }

    /// One that an insert by logical replication fires.
    pub(crate) fn replica_insert_trigger(self) -> Option<ServerText> {
        self.insert_trigger_where(|trigger| {
            trigger.tgenabled as u8 != pg_sys::TRIGGER_DISABLED
                && (trigger.tgenabled as u8 != pg_sys::TRIGGER_FIRES_ON_ORIGIN
                    || !session::acts_as_replica())
        })
    }
}
