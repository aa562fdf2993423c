//! A second utility hook, in front of those that other extensions have installed since ours.
//!
//! One of them may take a COPY and never pass it on. TimescaleDB installs its hook in each session.

use std::sync::OnceLock;

use pgrx::pg_sys::{self, NodeTag, ProcessUtility_hook_type};

use crate::pg::intercept::hooks::{Hooks, utility};
use crate::pg::sys::raw::{called_by_server, guarded};
use crate::pg::{UtilityCall, UtilityStmt};

/// The next hook for analysis, and the address of our first utility hook.
static INSTALLED: OnceLock<(pg_sys::post_parse_analyze_hook_type, Option<usize>)> = OnceLock::new();
static NEXT_UTILITY: OnceLock<ProcessUtility_hook_type> = OnceLock::new();

/// # Safety
/// Call once, when the library is loaded.
pub(in crate::pg) unsafe fn install<H: Hooks>(inner: ProcessUtility_hook_type) {
    // SAFETY: a backend has one thread.
    let next = unsafe { (&raw mut pg_sys::post_parse_analyze_hook).replace(Some(analyzed::<H>)) };
    INSTALLED.get_or_init(|| (next, inner.map(|hook| hook as usize)));
}

unsafe extern "C-unwind" fn analyzed<H: Hooks>(
    parser: *mut pg_sys::ParseState,
    query: *mut pg_sys::Query,
    constants: *mut pg_sys::JumbleState,
) {
    let Some(&(next, inner)) = INSTALLED.get() else { return };
    // SAFETY: we pass the arguments on. A backend has one thread.
    unsafe {
        if let Some(next) = next {
            next(parser, query, constants);
        }
        let first = &raw mut pg_sys::ProcessUtility_hook;
        if (*query).utilityStmt.as_ref().is_some_and(|tree| tree.type_ == NodeTag::T_CopyStmt)
            && (*first).is_some_and(|hook| Some(hook as usize) != inner)
        {
            NEXT_UTILITY.get_or_init(|| first.replace(Some(utility::<H, true>)));
        }
    }
}

pub(in crate::pg) fn next() -> ProcessUtility_hook_type {
    NEXT_UTILITY.get().copied().flatten()
}

/// # Safety
/// The arguments are those of a running utility hook, and `run` passes them on.
pub(in crate::pg) unsafe fn around<H: Hooks>(
    tree: *mut pg_sys::Node,
    completion: *mut pg_sys::QueryCompletion,
    run: impl Fn() + Copy,
) {
    // SAFETY: the statement and its completion outlast the hook.
    unsafe {
        match UtilityStmt::from_raw(tree).filter(|it| it.is_copy()) {
            Some(statement) => {
                let call = UtilityCall::new(&statement, true, completion);
                called_by_server(|| H::outer_copy(statement, call, &mut || guarded(run)));
            }
            None => run(),
        }
    }
}
