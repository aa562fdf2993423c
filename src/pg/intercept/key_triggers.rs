//! Standing before the triggers of foreign keys.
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
use crate::pg::{
    Events, Format, ModifyTableState, Oid, Relation, ResultRelInfo, Slot, open, version,
};

/// Any function in SQL that every database has would do. No trigger can be created with this one.
const STAND_IN: u32 = pg_sys::F_PG_SLEEP_UNTIL;
/// The one for NO ACTION, the only action that can be deferred.
const PARENT_STAND_IN: u32 = pg_sys::F_PG_SLEEP_FOR;

static WAS_LENT: AtomicBool = AtomicBool::new(false);

/// May excuse rows from one trigger, for as long as one executor state fires it.
pub trait Screen: 'static {
    fn new(constraint: Oid) -> Self;

    /// Gets each new row that is still live. Whatever it allocates is freed before the next.
    fn excuses(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool;
}

/// May do the work of a foreign key's action, for as long as one executor state fires that.
pub trait ActionScreen: 'static {
    /// `event` is DELETE or UPDATE.
    fn new(constraint: Oid, event: Events) -> Self;

    /// Gets each parent row, and may call `trigger` for it. Whatever it allocates is freed before the next.
    fn fire(&mut self, row: ParentRow<'_>, trigger: &mut dyn FnMut());
}

pub struct ParentRow<'a> {
    pub old: Slot<'a>,
    /// For an UPDATE.
    pub new: Option<Slot<'a>>,
    /// The command that has deleted or replaced it.
    pub command: u32,
}

/// Whether it is the server's own action of a foreign key.
pub(in crate::pg) fn acts_on_children(trigger: &pg_sys::Trigger) -> bool {
    // SAFETY: it only compares the OID.
    let is_action =
        unsafe { raw::RI_FKey_trigger_type(trigger.tgfoid) } as u32 == pg_sys::RI_TRIGGER_PK;
    trigger.tgisinternal && (is_action || trigger.tgfoid.to_u32() == PARENT_STAND_IN)
}

/// Whether it is the server's own check of a new row's foreign key.
pub(in crate::pg) fn checks_key(trigger: &pg_sys::Trigger) -> bool {
    let functions = [pg_sys::F_RI_FKEY_CHECK_INS, pg_sys::F_RI_FKEY_CHECK_UPD, STAND_IN];
    trigger.tgisinternal && functions.contains(&trigger.tgfoid.to_u32())
}

impl<'q> ModifyTableState<'q> {
    /// A locked table, with the triggers that the query fires. Unless that writes to it, it is opened anew.
    pub fn as_fired(self, table: Oid) -> ResultRelInfo<'q> {
        // SAFETY: the query closes it when it ends.
        ResultRelInfo { info: unsafe { version::trigger_table(self.estate(), table) }, node: self }
    }
}

impl ResultRelInfo<'_> {
    /// Puts a screen before one of its triggers, for the events that the query itself fires.
    pub fn screen_check<S: Screen>(self, trigger: &RowTrigger) {
        self.replace_function(trigger, checks_key, call_screened::<S>);
    }

    pub fn screen_action<S: ActionScreen>(self, trigger: &RowTrigger) {
        self.replace_function(trigger, acts_on_children, call_action::<S>);
    }

    fn replace_function(
        self,
        trigger: &RowTrigger,
        is_it: fn(&pg_sys::Trigger) -> bool,
        ours: unsafe extern "C-unwind" fn(FunctionCallInfo) -> Datum,
    ) {
        let own = self.triggers_for(Events::ALL).find(|&(number, _)| number == trigger.number);
        let Some(oid) = own.filter(|(_, own)| is_it(own)).map(|(_, own)| own.tgfoid) else {
            return;
        };
        // SAFETY: the query has a lookup for each trigger, which it makes only if none has been made. The server's own
        // functions keep nothing there.
        unsafe {
            let function = self.info().ri_TrigFunctions.add(trigger.number);
            if (*function).fn_oid == Oid::INVALID {
                pg_sys::fmgr_info_cxt(oid, function, (*self.node.estate()).es_query_cxt);
            } else if is_stand_in(oid) {
                return;
            }
            (*function).fn_addr = Some(ours);
        }
    }
}

/// Gives the stand-ins to a locked table's checks and deferrable actions for these events, or gives them their own
/// functions back. A rebuild of the table's cache entry does the latter too.
pub fn lend_stand_in(table: Oid, events: Events, is_lent: bool) {
    WAS_LENT.store(true, Relaxed);
    // SAFETY: the description is this backend's own.
    open::if_present(table, |table| unsafe {
        set_stand_ins(table.data().trigdesc, events, is_lent)
    });
}

/// # Safety
/// The description is null, or this backend's own.
pub(in crate::pg) unsafe fn set_stand_ins(
    description: *mut pg_sys::TriggerDesc,
    events: Events,
    is_lent: bool,
) {
    // SAFETY: it has `numtriggers` entries.
    unsafe {
        let all = description.as_ref().map_or(&mut [][..], |all| {
            std::slice::from_raw_parts_mut(all.triggers, all.numtriggers as usize)
        });
        for trigger in all.iter_mut().filter(|it| events.fires(it)) {
            let (stand_in, own) = match (checks_key(trigger), Events::UPDATE.fires(trigger)) {
                (true, true) => (STAND_IN, pg_sys::F_RI_FKEY_CHECK_UPD),
                (true, false) => (STAND_IN, pg_sys::F_RI_FKEY_CHECK_INS),
                (false, true) => (PARENT_STAND_IN, pg_sys::F_RI_FKEY_NOACTION_UPD),
                (false, false) => (PARENT_STAND_IN, pg_sys::F_RI_FKEY_NOACTION_DEL),
            };
            if trigger.tgisinternal
                && [stand_in, own].contains(&trigger.tgfoid.to_u32())
                && (stand_in == STAND_IN || trigger.tgdeferrable)
            {
                trigger.tgfoid = if is_lent { stand_in } else { own }.into();
            }
        }
    }
}

/// Has a table's cache entry rebuilt when it is next used. This reads no catalog during an abort.
pub fn forget_stand_in(table: Oid) {
    // SAFETY: it accepts any OID.
    unsafe { pg_sys::RelationCacheInvalidateEntry(table) }
}

/// Whether the function hook must hear of this function's calls.
#[inline]
pub(in crate::pg) fn is_stand_in(function: Oid) -> bool {
    [STAND_IN, PARENT_STAND_IN].contains(&function.to_u32()) && WAS_LENT.load(Relaxed)
}

/// # Safety
/// The function hook has been called for the stand-in, with this lookup.
#[inline]
pub(in crate::pg) unsafe fn replace_stand_in<S: Screen, A: ActionScreen>(
    function: *mut pg_sys::FmgrInfo,
) {
    // SAFETY: the server calls through the lookup once the hook returns.
    unsafe {
        (*function).fn_addr = Some(if (*function).fn_oid.to_u32() == STAND_IN {
            call_screened::<S>
        } else {
            call_action::<A>
        });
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
            return call_for_its_own_sake(call);
        };
        let (function, is_insert) = ((*call).flinfo, (*data).tg_newslot.is_null());
        let row = if is_insert { (*data).tg_trigslot } else { (*data).tg_newslot };
        let table = Relation::from_raw((*data).tg_relation);
        let is_excused = around_server(|| {
            let screen = screen_of(function, || S::new((*(*data).tg_trigger).tgconstraint));
            // The trigger itself asks nothing of a row that has been replaced since.
            !table.sees(row, &raw mut pg_sys::SnapshotSelfData)
                || screen.excuses(table, &mut Slot::from_raw(row))
        });
        match (is_excused, is_insert) {
            (true, _) => null_mut::<()>().into(),
            (false, true) => raw::RI_FKey_check_ins(call),
            (false, false) => raw::RI_FKey_check_upd(call),
        }
    }
}

/// # Safety
/// The lookup has an `S` or no extra state. That lasts as long as the lookup, and is not in use.
#[inline]
unsafe fn screen_of<'a, S: 'static>(
    function: *mut pg_sys::FmgrInfo,
    new: impl FnOnce() -> S,
) -> &'a mut S {
    // SAFETY: it is dropped with the lookup's memory.
    unsafe {
        if (*function).fn_extra.is_null() {
            let screen = Box::into_raw(Box::new(new()));
            memory::on_reset((*function).fn_mcxt, move || drop(Box::from_raw(screen)));
            (*function).fn_extra = screen.cast();
        }
        &mut *(*function).fn_extra.cast()
    }
}

unsafe extern "C-unwind" fn call_action<S: ActionScreen>(call: FunctionCallInfo) -> Datum {
    // SAFETY: as above. One executor state fires one event at a time, and the event's old row has been changed by this
    // transaction.
    unsafe {
        let tag = pg_sys::NodeTag::T_TriggerData;
        let Some(data) = crate::pg::nodes::cast::<_, pg_sys::TriggerData>((*call).context, tag)
        else {
            return call_for_its_own_sake(call);
        };
        let (function, data) = ((*call).flinfo, &*data);
        around_server(|| {
            let is_delete = data.tg_newslot.is_null();
            let (screen, own) = screen_of(function, || {
                let mut own = pg_sys::FmgrInfo::default();
                let oid = match ((*function).fn_oid.to_u32(), is_delete) {
                    (PARENT_STAND_IN, true) => pg_sys::F_RI_FKEY_NOACTION_DEL,
                    (PARENT_STAND_IN, false) => pg_sys::F_RI_FKEY_NOACTION_UPD,
                    (oid, _) => oid,
                };
                pg_sys::fmgr_info(oid.into(), &mut own);
                let event = if is_delete { Events::DELETE } else { Events::UPDATE };
                (
                    S::new((*data.tg_trigger).tgconstraint, event),
                    own.fn_addr.expect("it is built in"),
                )
            });
            let mut trigger = || _ = raw::guarded(|| own(call));
            // A partitioned table fires for a row that has moved, which has no header there.
            if Relation::from_raw(data.tg_relation).format() == Format::Other {
                return trigger();
            }
            let command = raw::HeapTupleHeaderGetCmax((*data.tg_trigtuple).t_data);
            let (old, new) = (
                Slot::from_raw(data.tg_trigslot),
                (!is_delete).then(|| Slot::from_raw(data.tg_newslot)),
            );
            screen.fire(ParentRow { old, new, command }, &mut trigger);
        });
        null_mut::<()>().into()
    }
}

/// # Safety
/// The server has called a stand-in, which is in SQL.
unsafe fn call_for_its_own_sake(call: FunctionCallInfo) -> Datum {
    // SAFETY: it returns `void`, which is not null where the planner has inlined it. Our hook prevents that.
    unsafe {
        raw::fmgr_sql(call);
        (*call).isnull = false;
    }
    Datum::null()
}
