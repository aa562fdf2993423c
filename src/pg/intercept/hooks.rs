//! The server's hooks, chained to whoever held them before.
//!
//! A statement that is of no interest goes straight to the next hook. Those frames hold nothing
//! to drop, so an error may jump over them.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use pgrx::pg_sys::{self, Oid};

use crate::pg::access::build::{IndexBuild, Scanned};
use crate::pg::access::xact::TOP_SUBTRANSACTION;
use crate::pg::intercept::key_triggers::{self, ActionScreen, Screen};
use crate::pg::intercept::values_list::ValuesList;
use crate::pg::intercept::write_plan::PlannedLoad;
use crate::pg::intercept::{ambuild, mailbox, outer_hook, plpgsql, relcache};
use crate::pg::nodes::utility::{AnyUtilityStmt, Firing};
use crate::pg::sys::raw::{self, called_by_server, guarded};
use crate::pg::sys::{invalidations, reserve};
use crate::pg::{
    Node, QueryDesc, Relation, UtilityCall, UtilityStmt, nodes, open, session, version,
};
use crate::replication::Parcel;

/// The moments in a transaction's life that matter here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TransactionEvent {
    /// Deferred triggers have run. The transaction can still write, and still fail.
    PreCommit,
    PrePrepare,
    Committed,
    Prepared,
    Aborted,
    SubtransactionPreCommit(u32),
    SubtransactionAborted(u32),
}

impl TransactionEvent {
    #[inline]
    fn dispatch<H: Hooks>(self) {
        match self {
            Self::SubtransactionAborted(id) => relcache::end_since(id),
            Self::Committed | Self::Prepared | Self::Aborted => {
                relcache::end_since(TOP_SUBTRANSACTION)
            }
            Self::PreCommit | Self::PrePrepare | Self::SubtransactionPreCommit(_) => {}
        }
        H::transaction(self);
    }
}

/// What the extension does at each hook. `run` continues with the next hook or the server.
pub trait Hooks {
    /// What stands before a trigger that has been lent the [stand-in](key_triggers).
    type Screen: Screen;
    type ActionScreen: ActionScreen;

    /// Whether to call [`Self::before_query`] and [`Self::before_utility`]. Must not fail.
    fn watches_readers() -> bool;
    /// Before a query starts, and before each of its runs.
    fn before_query(query: QueryDesc<'_>);
    fn before_utility(statement: AnyUtilityStmt<'_>);
    /// Whether [`Self::before_function`] must hear of a function's calls, whenever they come.
    fn watches_function(function: Oid) -> bool;
    /// Before such a call, and some others, while it watches readers.
    fn before_function(function: Oid);
    /// When an expression is set up that writes messages for logical decoding.
    fn before_messages();
    /// Around the start of a query that [may update](QueryDesc::may_update).
    fn updater_start(start: &mut dyn FnMut());
    /// Whether to call [`Self::load_planned`] for a plan of this cost. Must not fail.
    fn watches_cost(cost: f64) -> bool;

    /// Before an INSERT of such a list is planned.
    fn before_planning(values: ValuesList);
    /// Before a load's query starts.
    fn load_planned(load: PlannedLoad<'_>);
    /// Around the run of a query that writes. With `is_limited` the caller wants only some of its rows.
    fn executor_run(query: QueryDesc<'_>, is_limited: bool, run: &mut dyn FnMut());
    /// After the start of a query that may be explained. Unless `will_run`, that is all it is for.
    fn explained_query_started(query: QueryDesc<'_>, will_run: bool);
    /// Whether to call [`Self::executor_finish`] for any query, and [`Self::after_utility`]. Must not fail.
    fn watches_finish() -> bool;
    /// Around the finish of a query, at least if that may run its data-modifying CTEs or a foreign key's action.
    fn executor_finish(query: QueryDesc<'_>, run: &mut dyn FnMut());
    /// After any command that is not a query.
    fn after_utility(firing: Firing);
    /// Around a command that creates or fills a table.
    fn utility(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut());
    /// Around a COPY FROM, before hooks that were installed after ours and may keep it from us.
    fn outer_copy(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut());
    /// Whether to call [`Self::write_permitted`]. Must not fail.
    fn watches_permissions() -> bool;
    /// For a command that uses just one table, and writes to it.
    fn write_permitted(table: Relation<'_>);
    fn relation_created(relation: Oid);
    /// Just before it is. `was_lent`: it is a new heap that still had our routine.
    fn relation_dropped(relation: Oid, was_lent: bool);
    /// In place of the build of a B-tree, which `stock` runs.
    fn index_build(build: &IndexBuild<'_>, stock: &mut dyn FnMut() -> Scanned) -> Scanned;
    fn database_dropped(database: Oid);
    /// `None` means any relation. Must not read catalogs.
    fn relation_changed(relation: Option<Oid>);
    fn transaction(event: TransactionEvent);
    /// In a subscription's worker, inside the message that has brought it.
    fn parcel_arrived(parcel: Parcel);
}

struct Previous {
    planner: pg_sys::planner_hook_type,
    executor_start: pg_sys::ExecutorStart_hook_type,
    executor_run: pg_sys::ExecutorRun_hook_type,
    executor_finish: pg_sys::ExecutorFinish_hook_type,
    utility: pg_sys::ProcessUtility_hook_type,
    check_permissions: pg_sys::ExecutorCheckPerms_hook_type,
    object_access: pg_sys::object_access_hook_type,
    needs_function_hook: pg_sys::needs_fmgr_hook_type,
    function: pg_sys::fmgr_hook_type,
}

static PREVIOUS: OnceLock<Previous> = OnceLock::new();

fn previous() -> &'static Previous {
    PREVIOUS.get().expect("set when the hooks are installed")
}

/// Call once, when the library is loaded.
pub fn install<H: Hooks>() {
    macro_rules! replace {
        ($hook:ident, $ours:ident $(, $variant:literal)?) => {
            (&raw mut pg_sys::$hook).replace(Some($ours::<H $(, $variant)?>))
        };
    }
    // SAFETY: a backend has one thread, and the library is never unloaded.
    PREVIOUS.get_or_init(|| unsafe {
        pg_sys::RegisterXactCallback(Some(transaction::<H>), std::ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(subtransaction::<H>), std::ptr::null_mut());
        pg_sys::CacheRegisterRelcacheCallback(Some(relation_changed::<H>), 0.into());
        invalidations::install();
        reserve::fill();
        plpgsql::install::<H>();
        // PL/pgSQL then looks its functions up again, and so through our hook.
        pg_sys::ResetPlanCache();
        outer_hook::install::<H>(Some(utility::<H, false>));
        Previous {
            planner: replace!(planner_hook, planner),
            executor_start: replace!(ExecutorStart_hook, executor_start),
            executor_run: replace!(ExecutorRun_hook, executor_run),
            executor_finish: replace!(ExecutorFinish_hook, executor_finish),
            utility: replace!(ProcessUtility_hook, utility, false),
            check_permissions: replace!(ExecutorCheckPerms_hook, check_permissions),
            object_access: replace!(object_access_hook, object_access),
            function: replace!(fmgr_hook, function),
            needs_function_hook: replace!(needs_fmgr_hook, needs_function_hook),
        }
    });
}

/// [`called_by_server`], for work that has the server run a part of a statement.
///
/// # Safety
/// As for that.
#[inline]
pub(super) unsafe fn around_server<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the server has called us.
    unsafe { called_by_server(|| reserve::around(work)) }
}

unsafe extern "C-unwind" fn planner<H: Hooks>(
    query: *mut pg_sys::Query,
    source: *const c_char,
    options: c_int,
    parameters: pg_sys::ParamListInfo,
) -> *mut pg_sys::PlannedStmt {
    // SAFETY: the server passes a query to be planned, which we pass on with its arguments.
    unsafe {
        if let Some(values) = ValuesList::of(query, parameters) {
            called_by_server(|| H::before_planning(values));
        }
        previous().planner.unwrap_or(raw::standard_planner)(query, source, options, parameters)
    }
}

unsafe extern "C-unwind" fn executor_start<H: Hooks>(
    description: *mut pg_sys::QueryDesc,
    flags: c_int,
) {
    // SAFETY: the server passes a planned query, which we pass on with its arguments.
    unsafe {
        if H::watches_readers() {
            called_by_server(|| H::before_query(QueryDesc::from_raw(description)));
        }
        if let Some(load) = PlannedLoad::of(QueryDesc::from_raw(description), H::watches_cost) {
            called_by_server(|| H::load_planned(load));
        }
        let next = previous().executor_start.unwrap_or(raw::standard_ExecutorStart);
        if QueryDesc::from_raw(description).may_update() {
            around_server(|| H::updater_start(&mut || guarded(|| next(description, flags))));
        } else {
            next(description, flags);
        }
        let will_run = flags as u32 & pg_sys::EXEC_FLAG_EXPLAIN_ONLY == 0;
        if !will_run || (*description).instrument_options != 0 {
            let query = QueryDesc::from_raw(description);
            called_by_server(|| H::explained_query_started(query, will_run));
        }
    }
}

macro_rules! define_executor_run {
    ($($extra:ident: $type:ty)?) => {
        unsafe extern "C-unwind" fn executor_run<H: Hooks>(
            description: *mut pg_sys::QueryDesc,
            direction: pg_sys::ScanDirection::Type,
            count: u64,
            $($extra: $type)?
        ) {
            let next = previous().executor_run.unwrap_or(raw::standard_ExecutorRun);
            // SAFETY: the server passes a started query, which we pass on with its arguments.
            unsafe {
                let query = QueryDesc::from_raw(description);
                let run = || next(description, direction, count, $($extra)?);
                if H::watches_readers() {
                    called_by_server(|| H::before_query(query));
                }
                if query.writes() {
                    around_server(|| H::executor_run(query, count > 0, &mut || guarded(run)));
                } else {
                    run();
                }
            }
        }
    };
}
version::with_executor_run_arguments!(define_executor_run);

unsafe extern "C-unwind" fn executor_finish<H: Hooks>(description: *mut pg_sys::QueryDesc) {
    let next = previous().executor_finish.unwrap_or(raw::standard_ExecutorFinish);
    // SAFETY: the server passes a started query, which we pass on.
    unsafe {
        let query = QueryDesc::from_raw(description);
        if query.has_modifying_cte() || query.may_cascade() || H::watches_finish() {
            around_server(|| H::executor_finish(query, &mut || guarded(|| next(description))));
        } else {
            next(description);
        }
    }
}

/// With `IS_OUTER`, the one of [`outer_hook`].
#[allow(clippy::too_many_arguments)]
pub(in crate::pg) unsafe extern "C-unwind" fn utility<H: Hooks, const IS_OUTER: bool>(
    planned: *mut pg_sys::PlannedStmt,
    source: *const c_char,
    is_shared: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    params: pg_sys::ParamListInfo,
    env: *mut pg_sys::QueryEnvironment,
    dest: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    // A SQL function asks for no command tag, and we need a COPY's.
    let mut own = pg_sys::QueryCompletion::default();
    let completion = if completion.is_null() { &raw mut own } else { completion };
    let next = if IS_OUTER { outer_hook::next() } else { previous().utility };
    let next = next.unwrap_or(raw::standard_ProcessUtility);
    // SAFETY: the statement outlives the call, and we pass it on with its arguments.
    unsafe {
        let run = || {
            next(planned, source, is_shared, context, params, env, dest, completion);
        };
        if IS_OUTER {
            return outer_hook::around::<H>((*planned).utilityStmt, completion, run);
        }
        if H::watches_readers()
            && let Some(tree) = Node::from_raw((*planned).utilityStmt)
        {
            called_by_server(|| H::before_utility(AnyUtilityStmt(tree)));
        }
        // A command that ends a transaction may free its own tree.
        let firing = Node::from_raw((*planned).utilityStmt)
            .map_or(Firing::None, |it| AnyUtilityStmt(it).firing());
        match UtilityStmt::from_raw((*planned).utilityStmt) {
            Some(statement) => {
                let call = UtilityCall::new(&statement, previous().utility.is_some(), completion);
                around_server(|| H::utility(statement, call, &mut || guarded(run)));
            }
            None => run(),
        }
        if H::watches_finish() {
            called_by_server(|| H::after_utility(firing));
        }
    }
}

macro_rules! define_check_permissions {
    ($($extra:ident: $type:ty)?) => {
        unsafe extern "C-unwind" fn check_permissions<H: Hooks>(
            tables: *mut pg_sys::List,
            $($extra: $type,)?
            raises: bool,
        ) -> bool {
            // SAFETY: we pass the arguments on. The list is a range table.
            unsafe {
                let next = previous().check_permissions;
                let is_permitted = next.is_none_or(|next| next(tables, $($extra,)? raises));
                if is_permitted && H::watches_permissions() {
                    called_by_server(|| write_permitted::<H>(tables));
                }
                is_permitted
            }
        }
    };
}
version::with_check_permissions_arguments!(define_check_permissions);

/// # Safety
/// `tables` is the range table of a running command.
unsafe fn write_permitted<H: Hooks>(tables: *mut pg_sys::List) {
    // SAFETY: a range table holds entries, which outlast the command.
    let (count, entry) = unsafe {
        let mut entries = nodes::pointers::<pg_sys::RangeTblEntry>(tables);
        (entries.len(), entries.next().map(|entry| &*entry))
    };
    if let (1, Some(entry)) = (count, entry)
        && entry.rtekind == pg_sys::RTEKind::RTE_RELATION
        && entry.rellockmode == pg_sys::RowExclusiveLock as i32
    {
        open::locked(entry.relid, H::write_permitted);
    }
}

unsafe extern "C-unwind" fn object_access<H: Hooks>(
    access: pg_sys::ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    column: c_int,
    argument: *mut c_void,
) {
    // SAFETY: we only pass the arguments on.
    unsafe {
        if let Some(next) = previous().object_access {
            next(access, class, object, column, argument);
        }
        // The two forms of `pg_logical_emit_message`, whose constants are named by version.
        let emitters = [3577, 3578];
        match access {
            pg_sys::ObjectAccessType::OAT_FUNCTION_EXECUTE
                if emitters.contains(&object.to_u32()) =>
            {
                called_by_server(H::before_messages)
            }
            pg_sys::ObjectAccessType::OAT_DROP if class == pg_sys::DatabaseRelationId => {
                called_by_server(|| H::database_dropped(object))
            }
            pg_sys::ObjectAccessType::OAT_NAMESPACE_SEARCH if session::is_apply_worker() => {
                around_server(|| mailbox::take().into_iter().for_each(H::parcel_arrived))
            }
            _ if class != pg_sys::RelationRelationId || column != 0 => {}
            pg_sys::ObjectAccessType::OAT_POST_CREATE => called_by_server(|| {
                ambuild::expect_build::<H>(object);
                H::relation_created(object)
            }),
            pg_sys::ObjectAccessType::OAT_DROP => {
                called_by_server(|| H::relation_dropped(object, relcache::end_for_new_heap(object)))
            }
            _ => {}
        }
    }
}

unsafe extern "C-unwind" fn relation_changed<H: Hooks>(_: pg_sys::Datum, relation: Oid) {
    // SAFETY: the server called us.
    unsafe {
        called_by_server(|| {
            relcache::renew();
            ambuild::relation_changed::<H>(relation);
            H::relation_changed(Some(relation).filter(|&oid| oid != Oid::INVALID));
        })
    }
}

unsafe extern "C-unwind" fn transaction<H: Hooks>(event: pg_sys::XactEvent::Type, _: *mut c_void) {
    use pg_sys::XactEvent::*;
    let event = match event {
        XACT_EVENT_PRE_COMMIT => TransactionEvent::PreCommit,
        XACT_EVENT_PRE_PREPARE => TransactionEvent::PrePrepare,
        XACT_EVENT_COMMIT | XACT_EVENT_PARALLEL_COMMIT => TransactionEvent::Committed,
        XACT_EVENT_PREPARE => TransactionEvent::Prepared,
        XACT_EVENT_ABORT | XACT_EVENT_PARALLEL_ABORT => TransactionEvent::Aborted,
        _ => return,
    };
    // SAFETY: the server called us.
    unsafe { called_by_server(|| event.dispatch::<H>()) }
}

unsafe extern "C-unwind" fn subtransaction<H: Hooks>(
    event: pg_sys::SubXactEvent::Type,
    id: pg_sys::SubTransactionId,
    _parent: pg_sys::SubTransactionId,
    _: *mut c_void,
) {
    use pg_sys::SubXactEvent::*;
    let event = match event {
        SUBXACT_EVENT_PRE_COMMIT_SUB => TransactionEvent::SubtransactionPreCommit(id),
        SUBXACT_EVENT_ABORT_SUB => TransactionEvent::SubtransactionAborted(id),
        _ => return,
    };
    // SAFETY: the server called us.
    unsafe { called_by_server(|| event.dispatch::<H>()) }
}

unsafe extern "C-unwind" fn needs_function_hook<H: Hooks>(function: Oid) -> bool {
    // SAFETY: the server called us.
    unsafe {
        previous().needs_function_hook.is_some_and(|next| next(function))
            || key_triggers::is_stand_in(function)
            || called_by_server(|| H::watches_function(function))
    }
}

unsafe extern "C-unwind" fn function<H: Hooks>(
    event: pg_sys::FmgrHookEventType::Type,
    function: *mut pg_sys::FmgrInfo,
    private: *mut pg_sys::Datum,
) {
    // SAFETY: we only pass the arguments on.
    unsafe {
        if let Some(next) = previous().function {
            next(event, function, private);
        }
        let starts = event == pg_sys::FmgrHookEventType::FHET_START;
        if key_triggers::is_stand_in((*function).fn_oid) {
            return key_triggers::replace_stand_in::<H::Screen, H::ActionScreen>(function);
        }
        if starts && H::watches_readers() {
            called_by_server(|| H::before_function((*function).fn_oid));
        }
    }
}
