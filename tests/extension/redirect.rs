//! A utility hook that takes each COPY into a table named `redirected`, by the same calls as
//! TimescaleDB's. It stores nothing, and reports the rows that it read.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use pgrx::pg_sys::{self, *};

static PREVIOUS: OnceLock<ProcessUtility_hook_type> = OnceLock::new();

pub fn install() {
    // SAFETY: a backend has one thread.
    PREVIOUS.get_or_init(|| unsafe { (&raw mut ProcessUtility_hook).replace(Some(utility)) });
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn utility(
    planned: *mut PlannedStmt,
    source: *const c_char,
    read_only: bool,
    context: ProcessUtilityContext::Type,
    parameters: ParamListInfo,
    environment: *mut QueryEnvironment,
    destination: *mut DestReceiver,
    completion: *mut QueryCompletion,
) {
    // SAFETY: the cast follows the node's tag, and the arguments are passed on.
    unsafe {
        panic::pgrx_extern_c_guard(|| {
            let copy = (*planned).utilityStmt.cast::<CopyStmt>();
            if (*copy).type_ == NodeTag::T_CopyStmt
                && (*copy).is_from
                && CStr::from_ptr((*(*copy).relation).relname) == c"redirected"
            {
                *completion = QueryCompletion {
                    commandTag: CommandTag::CMDTAG_COPY,
                    nprocessed: read_rows(&*copy),
                };
                return;
            }
            match *PREVIOUS.wait() {
                Some(next) => ffi::pg_guard_ffi_boundary(|| {
                    next(
                        planned,
                        source,
                        read_only,
                        context,
                        parameters,
                        environment,
                        destination,
                        completion,
                    );
                }),
                None => standard_ProcessUtility(
                    planned,
                    source,
                    read_only,
                    context,
                    parameters,
                    environment,
                    destination,
                    completion,
                ),
            }
        })
    }
}

unsafe fn read_rows(copy: &CopyStmt) -> u64 {
    unsafe extern "C-unwind" {
        fn CopyFromErrorCallback(state: *mut c_void);
    }
    // SAFETY: the steps of `DoCopy` and `CopyFrom`, for input that has no errors.
    unsafe {
        let (parser, lock) = (make_parsestate(null_mut()), RowExclusiveLock as LOCKMODE);
        let table = table_openrv(copy.relation, lock);
        let entry = addRangeTableEntryForRelation(parser, table, lock, null_mut(), false, false);
        #[cfg(any(feature = "pg14", feature = "pg15"))]
        {
            (*(*entry).p_rte).requiredPerms = ACL_INSERT;
            ExecCheckRTPerms((*parser).p_rtable, true);
        }
        #[cfg(not(any(feature = "pg14", feature = "pg15")))]
        {
            (*(*entry).p_perminfo).requiredPerms = ACL_INSERT.into();
            ExecCheckPermissions((*parser).p_rtable, (*parser).p_rteperminfos, true);
        }
        let state = BeginCopyFrom(
            parser,
            table,
            null_mut(),
            copy.filename,
            false,
            None,
            copy.attlist,
            copy.options,
        );
        let slot = table_slot_create(table, null_mut());
        let previous = error_context_stack;
        let mut context = ErrorContextCallback {
            previous,
            callback: Some(CopyFromErrorCallback),
            arg: state.cast(),
        };
        error_context_stack = &mut context;
        let next = || {
            (*(*slot).tts_ops).clear.unwrap()(slot);
            NextCopyFrom(state, null_mut(), (*slot).tts_values, (*slot).tts_isnull).then_some(())
        };
        let rows = std::iter::from_fn(next).count();
        error_context_stack = previous;
        ExecDropSingleTupleTableSlot(slot);
        EndCopyFrom(state);
        pg_sys::table_close(table, NoLock as LOCKMODE);
        pgrx::notice!("redirected {rows} rows");
        rows as u64
    }
}
