//! The triggers of a table that a query writes to.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, FunctionCallInfo};

use crate::pg::executor::result_rel_info::{Recheck, ResultRelInfo};
use crate::pg::nodes::tree::Node;
use crate::pg::sys::raw::called_by_server;
use crate::pg::sys::{memory, session, version};
use crate::pg::{Oid, Relation, ServerText, Slot, Tid};

/// A set of the commands that fire triggers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Events(u32);

impl Events {
    pub const INSERT: Self = Self(pg_sys::TRIGGER_TYPE_INSERT);
    pub const UPDATE: Self = Self(pg_sys::TRIGGER_TYPE_UPDATE);
    pub const DELETE: Self = Self(pg_sys::TRIGGER_TYPE_DELETE);
    pub const ALL: Self = Self::INSERT.and(Self::UPDATE).and(Self::DELETE);

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone)]
pub struct RowTrigger {
    pub name: ServerText,
    /// The constraint, if the trigger checks that a row's parent exists.
    pub foreign_key: Option<Oid>,
    /// It is on either side of a foreign key.
    pub is_referential: bool,
    pub is_deferrable: bool,
    pub has_when_clause: bool,
    enabled: u8,
    /// Among all the table's triggers.
    number: usize,
}

impl RowTrigger {
    /// Under the present `session_replication_role`.
    pub fn fires(&self) -> bool {
        let silent = if session::acts_as_replica() {
            pg_sys::TRIGGER_FIRES_ON_ORIGIN
        } else {
            pg_sys::TRIGGER_FIRES_ON_REPLICA
        };
        self.enabled != silent
    }
}

/// Stands before a trigger's function, and may excuse a row from it.
struct Screen<F> {
    function: pg_sys::PGFunction,
    excuses: F,
}

impl<'q> ResultRelInfo<'q> {
    #[inline]
    fn triggers(&self) -> Option<&pg_sys::TriggerDesc> {
        // SAFETY: the query has its own copy.
        unsafe { self.info().ri_TrigDesc.as_ref() }
    }

    fn triggers_for(&self, events: Events) -> impl Iterator<Item = (usize, &pg_sys::Trigger)> {
        // SAFETY: a trigger description has `numtriggers` entries.
        let all = self.triggers().map_or(&[][..], |all| unsafe {
            std::slice::from_raw_parts(all.triggers, all.numtriggers as usize)
        });
        all.iter().enumerate().filter(move |(_, trigger)| trigger.tgtype as u32 & events.0 != 0)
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
        let checks = [pg_sys::F_RI_FKEY_CHECK_INS, pg_sys::F_RI_FKEY_CHECK_UPD];
        self.triggers_for(events).filter(is_one).map(move |(number, trigger)| RowTrigger {
            // SAFETY: a trigger has a name.
            name: unsafe { ServerText::from_ptr(trigger.tgname) },
            foreign_key: checks.contains(&trigger.tgfoid.to_u32()).then_some(trigger.tgconstraint),
            // SAFETY: it only compares the OID.
            is_referential: unsafe { pg_sys::RI_FKey_trigger_type(trigger.tgfoid) } != 0,
            is_deferrable: trigger.tgdeferrable,
            has_when_clause: !trigger.tgqual.is_null(),
            enabled: trigger.tgenabled as u8,
            number,
        })
    }

    /// For INSERT.
    #[inline]
    pub fn has_before_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_before_row)
    }

    pub fn has_before_update_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_update_before_row)
    }

    /// For INSERT. Foreign keys and deferrable constraints count.
    pub fn has_after_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_after_row)
    }

    /// The WHEN clauses of the triggers that the query fires once it has inserted a row, each with
    /// its trigger's name.
    pub fn when_clauses(self) -> Vec<(ServerText, Node<'q>)> {
        let triggers = self.triggers_for(Events::INSERT).filter(|(_, trigger)| {
            trigger.tgtype as u32 & (pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_TIMING_MASK)
                == pg_sys::TRIGGER_TYPE_ROW
                && !trigger.tgqual.is_null()
        });
        // SAFETY: a trigger has a name, and a clause is the text of an expression.
        let read = |(_, trigger): (_, &pg_sys::Trigger)| unsafe {
            Some((ServerText::from_ptr(trigger.tgname), Node::parse(trigger.tgqual)?))
        };
        triggers.filter_map(read).collect()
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
    pub(super) fn fire_before_row_triggers(self, row: &mut Slot<'_>) -> bool {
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
            // SAFETY: the row is of this table's type. The list is ours to free.
            unsafe {
                let (row, list) = (stored.as_ptr(), recheck.0);
                pg_sys::ExecARInsertTriggers(estate, self.info, row, list, transition);
                pg_sys::list_free(list);
            }
        }
    }

    /// For a statement with no transition table.
    #[inline]
    pub fn queue_after_update_triggers(self, old: Tid, stored: &mut Slot<'_>, recheck: Recheck) {
        if self.triggers().is_some() {
            let (mut old, estate) = (old.to_raw(), self.node.estate());
            // SAFETY: as above. This statement has just replaced the old row.
            unsafe {
                let rows = (&raw mut old, stored.as_ptr());
                version::queue_update_triggers(self.info, rows, estate, recheck.0);
                pg_sys::list_free(recheck.0);
            }
        }
    }

    /// The same table with the triggers that the query fires. A partition is opened anew for that.
    pub fn as_fired(self) -> Self {
        // SAFETY: the query closes it when it ends.
        let info = unsafe { version::trigger_table(self.node.estate(), self.table().oid()) };
        Self { info, ..self }
    }

    /// When the query fires `trigger`, a new row that `excuses` accepts is not passed to it.
    pub fn screen_trigger<F>(self, trigger: &RowTrigger, excuses: F)
    where
        F: FnMut(Relation<'_>, &mut Slot<'_>) -> bool + 'static,
    {
        assert!(trigger.foreign_key.is_some(), "any other function may use `fn_extra` itself");
        // SAFETY: the query has its own lookup of each function, which it makes only if none has
        // been made. The screen lasts as long as that does.
        unsafe {
            let function = self.info().ri_TrigFunctions.add(trigger.number);
            let oid = (*(*self.info().ri_TrigDesc).triggers.add(trigger.number)).tgfoid;
            let context = (*self.node.estate()).es_query_cxt;
            pg_sys::fmgr_info_cxt(oid, function, context);
            let screen = Box::into_raw(Box::new(Screen { function: (*function).fn_addr, excuses }));
            memory::on_reset(context, move || drop(Box::from_raw(screen)));
            (*function).fn_addr = Some(call_screened::<F>);
            (*function).fn_extra = screen.cast();
        }
    }
}

unsafe extern "C-unwind" fn call_screened<F>(call: FunctionCallInfo) -> Datum
where
    F: FnMut(Relation<'_>, &mut Slot<'_>) -> bool,
{
    // SAFETY: the server calls this as a row trigger, and `screen_trigger` set its extra state. This
    // frame holds nothing to drop.
    unsafe {
        let screen = (*(*call).flinfo).fn_extra.cast::<Screen<F>>();
        let data = &*(*call).context.cast::<pg_sys::TriggerData>();
        let row = if data.tg_newslot.is_null() { data.tg_trigslot } else { data.tg_newslot };
        let table = Relation::from_raw(data.tg_relation);
        // The function itself asks nothing of a row that has been replaced since.
        let is_excused = || {
            table.sees(row, &raw mut pg_sys::SnapshotSelfData)
                && ((*screen).excuses)(table, &mut Slot::from_raw(row))
        };
        if called_by_server(is_excused) {
            return null_mut::<()>().into();
        }
        (*screen).function.unwrap_unchecked()(call)
    }
}
