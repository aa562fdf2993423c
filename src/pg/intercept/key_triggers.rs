//! Standing before the triggers that check a row's foreign keys.
//!
//! A query looks each trigger's function up once, and we can do that for it. A commit and a COPY
//! fire triggers in an executor state that is out of reach, and that copies the table's cached
//! description of them. There we lend a trigger the OID of another function, the stand-in. The
//! server's own checks are built in, and pass no hook. The stand-in does, and is then replaced.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgrx::pg_sys::{self, Datum, FunctionCallInfo};

use super::hooks::around_server;
use crate::pg::executor::triggers::RowTrigger;
use crate::pg::sys::memory;
use crate::pg::sys::raw;
use crate::pg::{Events, Oid, Relation, ResultRelInfo, Slot, open, version};

/// Any function in SQL that every database has would do. No trigger can be created with this one.
const STAND_IN: u32 = pg_sys::F_PG_SLEEP_UNTIL;

static WAS_LENT: AtomicBool = AtomicBool::new(false);

/// May excuse rows from one trigger, for as long as one executor state fires it.
pub trait Screen: 'static {
    fn new(constraint: Oid) -> Self;

    /// Gets each new row that is still live. Whatever it allocates is freed before the next.
    fn excuses(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool;
}

/// Whether it is the server's own check of a new row's foreign key.
pub(in crate::pg) fn checks_key(trigger: &pg_sys::Trigger) -> bool {
    let functions = [pg_sys::F_RI_FKEY_CHECK_INS, pg_sys::F_RI_FKEY_CHECK_UPD, STAND_IN];
    trigger.tgisinternal && functions.contains(&trigger.tgfoid.to_u32())
}

impl ResultRelInfo<'_> {
    /// This table with the triggers that the query fires. A partition is opened anew for that.
    pub fn as_fired(self) -> Self {
        // SAFETY: the query closes it when it ends.
        let info = unsafe { version::trigger_table(self.node.estate(), self.table().oid()) };
        Self { info, ..self }
    }

    /// Puts a screen before one of its triggers, for the events that the query itself fires.
    pub fn screen_trigger<S: Screen>(self, trigger: &RowTrigger) {
        let own = self.triggers_for(Events::ALL).find(|&(number, _)| number == trigger.number);
        let Some(oid) = own.filter(|(_, own)| checks_key(own)).map(|(_, own)| own.tgfoid) else {
            return;
        };
        // SAFETY: the query has a lookup for each trigger, which it makes only if none has been made.
        unsafe {
            let function = self.info().ri_TrigFunctions.add(trigger.number);
            if (*function).fn_oid == Oid::INVALID {
                pg_sys::fmgr_info_cxt(oid, function, (*self.node.estate()).es_query_cxt);
                (*function).fn_addr = Some(call_screened::<S>);
            }
        }
    }
}

/// Gives the stand-in to a locked table's checks for one event, or gives them their own function
/// back. A rebuild of the table's cache entry does the latter too.
pub fn lend_stand_in(table: Oid, event: Events, is_lent: bool) {
    let function = match (is_lent, event) {
        (true, _) => STAND_IN,
        (false, Events::INSERT) => pg_sys::F_RI_FKEY_CHECK_INS,
        (false, _) => pg_sys::F_RI_FKEY_CHECK_UPD,
    };
    WAS_LENT.store(true, Relaxed);
    // SAFETY: the description is this backend's own, and has `numtriggers` entries.
    open::if_present(table, |table| unsafe {
        if let Some(all) = table.data().trigdesc.as_ref() {
            for trigger in std::slice::from_raw_parts_mut(all.triggers, all.numtriggers as usize) {
                if event.fires(trigger) && checks_key(trigger) {
                    trigger.tgfoid = function.into();
                }
            }
        }
    });
}

/// Has a table's cache entry rebuilt when it is next used. This reads no catalog during an abort.
pub fn forget_stand_in(table: Oid) {
    // SAFETY: it accepts any OID.
    unsafe { pg_sys::RelationCacheInvalidateEntry(table) }
}

/// Whether the function hook must hear of this function's calls.
#[inline]
pub(in crate::pg) fn is_stand_in(function: Oid) -> bool {
    function.to_u32() == STAND_IN && WAS_LENT.load(Relaxed)
}

/// # Safety
/// The function hook has been called for the stand-in, with this lookup.
#[inline]
pub(in crate::pg) unsafe fn replace_stand_in<S: Screen>(function: *mut pg_sys::FmgrInfo) {
    // SAFETY: the server calls through the lookup once the hook returns.
    unsafe {
        (*function).fn_addr = Some(call_screened::<S>);
        // As for a built-in function, whose calls are never counted.
        (*function).fn_stats = pg_sys::TrackFunctionsLevel::TRACK_FUNC_ALL as u8;
    }
}

unsafe extern "C-unwind" fn call_screened<S: Screen>(call: FunctionCallInfo) -> Datum {
    // SAFETY: the tag says that this is the call of a trigger, whose lookup has our screen or no
    // extra state. The screen lasts as long as the lookup. This frame holds nothing to drop.
    unsafe {
        let tag = pg_sys::NodeTag::T_TriggerData;
        let Some(data) = crate::pg::nodes::cast::<_, pg_sys::TriggerData>((*call).context, tag)
        else {
            // Somebody has called the stand-in for its own sake.
            return raw::fmgr_sql(call);
        };
        let (function, is_insert) = ((*call).flinfo, (*data).tg_newslot.is_null());
        let row = if is_insert { (*data).tg_trigslot } else { (*data).tg_newslot };
        let table = Relation::from_raw((*data).tg_relation);
        let is_excused = around_server(|| {
            if (*function).fn_extra.is_null() {
                let screen = Box::into_raw(Box::new(S::new((*(*data).tg_trigger).tgconstraint)));
                memory::on_reset((*function).fn_mcxt, move || drop(Box::from_raw(screen)));
                (*function).fn_extra = screen.cast();
            }
            // The trigger itself asks nothing of a row that has been replaced since.
            !table.sees(row, &raw mut pg_sys::SnapshotSelfData)
                || (*(*function).fn_extra.cast::<S>()).excuses(table, &mut Slot::from_raw(row))
        });
        match (is_excused, is_insert) {
            (true, _) => null_mut::<()>().into(),
            (false, true) => raw::RI_FKey_check_ins(call),
            (false, false) => raw::RI_FKey_check_upd(call),
        }
    }
}
