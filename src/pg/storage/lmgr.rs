//! Locks on relations that take no wait, or do not last.

use pgrx::pg_sys::{self, LOCKMODE, Oid};

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum LockMode {
    AccessShare = pg_sys::AccessShareLock,
    RowShare = pg_sys::RowShareLock,
    RowExclusive = pg_sys::RowExclusiveLock,
}

/// Takes the lock until the transaction ends, unless that would mean waiting.
pub fn try_lock(relation: Oid, mode: LockMode) -> bool {
    // SAFETY: it accepts any OID.
    unsafe { pg_sys::ConditionalLockRelationOid(relation, mode as LOCKMODE) }
}

/// Releases every lock that `work` takes. It must close what it opens.
pub(in crate::pg) fn briefly(work: impl FnOnce()) {
    // SAFETY: after an error, the abort releases the new owner with its parent.
    unsafe {
        let parent = pg_sys::CurrentResourceOwner;
        let owner = pg_sys::ResourceOwnerCreate(parent, c"bulkheap locks".as_ptr());
        pg_sys::CurrentResourceOwner = owner;
        scopeguard::defer!(pg_sys::CurrentResourceOwner = parent);
        work();
        pg_sys::CurrentResourceOwner = parent;
        use pg_sys::ResourceReleasePhase::*;
        for phase in
            [RESOURCE_RELEASE_BEFORE_LOCKS, RESOURCE_RELEASE_LOCKS, RESOURCE_RELEASE_AFTER_LOCKS]
        {
            pg_sys::ResourceOwnerRelease(owner, phase, false, false);
        }
        pg_sys::ResourceOwnerDelete(owner);
    }
}
