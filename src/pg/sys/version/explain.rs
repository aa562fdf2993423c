//! Adding to the output of EXPLAIN, which has a hook for that from 18.

use pgrx::pg_sys::{ExplainState, PlannedStmt};

/// Runs after a plan has been printed.
type Print = unsafe fn(*mut PlannedStmt, *mut ExplainState);

pub use hooks::install_explain_hooks;

#[cfg(feature = "pg18")]
mod hooks {
    use std::ffi::c_char;
    use std::sync::OnceLock;

    use pgrx::pg_sys::*;

    use super::Print;
    use crate::pg::sys::raw::called_by_server;

    static INSTALLED: OnceLock<(Print, explain_per_plan_hook_type)> = OnceLock::new();

    pub fn install_explain_hooks(print: Print) {
        INSTALLED.get_or_init(|| {
            (print, unsafe { (&raw mut explain_per_plan_hook).replace(Some(per_plan)) })
        });
    }

    unsafe extern "C-unwind" fn per_plan(
        plan: *mut PlannedStmt,
        into: *mut IntoClause,
        state: *mut ExplainState,
        source: *const c_char,
        parameters: ParamListInfo,
        environment: *mut QueryEnvironment,
    ) {
        let &(print, next) = INSTALLED.wait();
        unsafe {
            if let Some(next) = next {
                next(plan, into, state, source, parameters, environment);
            }
            called_by_server(|| print(plan, state));
        }
    }
}

/// EXPLAIN ends its query just after printing it. EXPLAIN EXECUTE shows its state to no hook.
#[cfg(not(feature = "pg18"))]
mod hooks {
    use std::cell::Cell;
    use std::ffi::{c_char, c_int};
    use std::sync::OnceLock;

    use pgrx::pg_sys::*;

    use super::Print;
    use crate::pg::sys::raw::{self, called_by_server, guarded};

    static INSTALLED: OnceLock<(Print, ExplainOneQuery_hook_type, ExecutorEnd_hook_type)> =
        OnceLock::new();

    thread_local! {
        /// The innermost EXPLAIN, and its text.
        static RUNNING: Cell<Option<(*mut ExplainState, *const c_char)>> = const { Cell::new(None) };
    }

    pub fn install_explain_hooks(print: Print) {
        INSTALLED.get_or_init(|| unsafe {
            let explain = (&raw mut ExplainOneQuery_hook).replace(Some(one_query));
            (print, explain, (&raw mut ExecutorEnd_hook).replace(Some(executor_end)))
        });
    }

    unsafe extern "C-unwind" fn one_query(
        query: *mut Query,
        options: c_int,
        into: *mut IntoClause,
        state: *mut ExplainState,
        source: *const c_char,
        parameters: ParamListInfo,
        environment: *mut QueryEnvironment,
    ) {
        let standard = || {
            by_version! {
                "pg17" => { unsafe {
                    standard_ExplainOneQuery(query, options, into, state, source, parameters, environment)
                } }
                _ => { unsafe {
                    let (before, start) = (pgBufferUsage, std::time::Instant::now());
                    let plan = pg_plan_query(query, source, options, parameters);
                    let time = start.elapsed();
                    let time = by_version! {
                        "pg16" => { instr_time { ticks: time.as_nanos() as i64 } }
                        _ => { instr_time { tv_sec: time.as_secs() as i64, tv_nsec: time.subsec_nanos().into() } }
                    };
                    let mut used = BufferUsage::default();
                    BufferUsageAccumDiff(&mut used, &raw const pgBufferUsage, &before);
                    let used = if (*state).buffers { &raw const used } else { std::ptr::null() };
                    ExplainOnePlan(plan, into, state, source, parameters, environment, &time, used)
                } }
            }
        };
        unsafe {
            called_by_server(|| {
                let outer = RUNNING.replace(Some((state, source)));
                scopeguard::defer!(RUNNING.set(outer));
                match INSTALLED.wait().1 {
                    Some(next) => guarded(|| {
                        next(query, options, into, state, source, parameters, environment)
                    }),
                    None => standard(),
                }
            })
        }
    }

    unsafe extern "C-unwind" fn executor_end(query: *mut QueryDesc) {
        let &(print, _, next) = INSTALLED.wait();
        unsafe {
            if let Some((state, source)) = RUNNING.get()
                && source == (*query).sourceText
            {
                called_by_server(|| print((*query).plannedstmt, state));
            }
            next.unwrap_or(raw::standard_ExecutorEnd)(query);
        }
    }
}
