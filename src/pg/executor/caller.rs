//! Doing a statement's work from inside a function that it has called.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

use crate::pg::ModifyTableState;
use crate::pg::sys::{memory, raw};

/// What a function can change around itself, as it was where an INSERT runs.
pub struct Caller<'q> {
    insert: ModifyTableState<'q>,
    user: (Oid, i32),
    replication_role: i32,
    search_path: CString,
    error_context: *mut pg_sys::ErrorContextCallback,
    owner: pg_sys::ResourceOwner,
}

fn current_user() -> (Oid, i32) {
    let (mut user, mut restrictions) = (Oid::INVALID, 0);
    // Without `pg_sys`'s guard, as this is asked for every row that has triggers.
    // SAFETY: reads two variables.
    unsafe { raw::GetUserIdAndSecContext(&mut user, &mut restrictions) };
    (user, restrictions)
}

impl<'q> Caller<'q> {
    /// Call from the statement's own row loop.
    pub fn of(insert: ModifyTableState<'q>) -> Self {
        // SAFETY: variables of the backend's only thread. The path is never null.
        unsafe {
            Self {
                insert,
                user: current_user(),
                replication_role: pg_sys::SessionReplicationRole,
                search_path: CStr::from_ptr(pg_sys::namespace_search_path).into(),
                error_context: pg_sys::error_context_stack,
                owner: pg_sys::CurrentResourceOwner,
            }
        }
    }

    /// Whether a trigger that is queued now would be queued as it was then.
    #[inline]
    pub fn has_same_roles(&self) -> bool {
        // SAFETY: a setting, read on the backend's only thread.
        self.user == current_user()
            && self.replication_role == unsafe { pg_sys::SessionReplicationRole }
    }

    pub fn renew(&self) -> Self {
        Self::of(self.insert)
    }

    /// Runs `work` as the statement would, and leaves alone the row that it is in the middle of.
    /// The subtransaction must be the statement's, whose abort restores all this after an error.
    pub fn resume(&self, work: impl FnOnce()) {
        let (estate, node, user) = (self.insert.estate(), self.insert.0, current_user());
        // SAFETY: the statement's frames, with their error contexts and owner, are further up
        // this stack. The executor makes a per-tuple context whenever it finds none.
        unsafe {
            let per_tuple = (&raw mut (*estate).es_per_tuple_exprcontext).replace(null_mut());
            let of_node = (&raw mut (*node).ps.ps_ExprContext).replace(null_mut());
            let error_context = pg_sys::error_context_stack;
            let mut live =
                std::iter::successors(Some(error_context), |it| Some(it.as_ref()?.previous));
            pg_sys::error_context_stack =
                live.find(|&it| it == self.error_context).unwrap_or(error_context);
            let owner = (&raw mut pg_sys::CurrentResourceOwner).replace(self.owner);
            pg_sys::SetUserIdAndSecContext(self.user.0, self.user.1);
            let role = (&raw mut pg_sys::SessionReplicationRole).replace(self.replication_role);
            scopeguard::defer!(pg_sys::SessionReplicationRole = role);
            let level = pg_sys::NewGUCNestLevel();
            pg_sys::set_config_option(
                c"search_path".as_ptr(),
                self.search_path.as_ptr(),
                pg_sys::GucContext::PGC_USERSET,
                pg_sys::GucSource::PGC_S_SESSION,
                pg_sys::GucAction::GUC_ACTION_SAVE,
                true,
                0,
                false,
            );
            pg_sys::PushActiveSnapshot((*estate).es_snapshot);

            memory::within((*estate).es_query_cxt, work);

            pg_sys::PopActiveSnapshot();
            pg_sys::AtEOXact_GUC(true, level);
            pg_sys::SetUserIdAndSecContext(user.0, user.1);
            (pg_sys::CurrentResourceOwner, pg_sys::error_context_stack) = (owner, error_context);
            (*node).ps.ps_ExprContext = of_node;
            (*estate).es_per_tuple_exprcontext = per_tuple;
        }
    }
}
