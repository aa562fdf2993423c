//! Executor state that outlasts a message.

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use pgrx::pg_sys::{self, CmdType, Oid};

use super::Mapping;
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::sys::{raw, reserve};
use crate::pg::version::replication::{ApplyContext, as_applier, describe_apply};
use crate::pg::{ModifyTableState, open, xact};
use crate::replication::{Action, Transaction};

/// The table of a run. After an error the abort releases it.
#[must_use]
pub struct AppliedTable {
    target: InsertTarget,
    owner: Oid,
    pub(super) subject: Rc<Subject>,
}

/// What an error is about.
pub(super) struct Subject {
    pub mapping: Mapping,
    pub action: Action,
    transaction: Transaction,
    origin: CString,
    /// The publisher's column whose input function is running.
    pub column: Cell<Option<usize>>,
}

unsafe extern "C-unwind" fn describe(subject: *mut c_void) {
    // SAFETY: `enter` has passed the subject. This frame holds nothing to drop.
    unsafe {
        let Subject { mapping, action, transaction, origin, column } = &*subject.cast();
        describe_apply(&ApplyContext {
            origin,
            action: if *action == Action::Insert { c"INSERT" } else { c"UPDATE" },
            table: mapping.names.each_ref().map(|name| name.as_ptr()),
            column: column.get().map_or(null(), |place| mapping.columns[place].as_ptr()),
            transaction: transaction.id,
            finish_lsn: transaction.finish_lsn,
        });
    }
}

impl AppliedTable {
    /// It must be closed, or dropped, before the current subtransaction has ended.
    pub fn open(mapping: Mapping, action: Action, transaction: Transaction) -> Self {
        let is_update = action == Action::Update;
        let sent =
            (0..mapping.sources.len()).filter(|&it| is_update && mapping.sources[it].is_some());
        // SAFETY: the steps of `create_edata_for_relation`, in memory that outlasts the message. Only a
        // subscription's worker has a mapping.
        unsafe {
            let (target, owner) = open::locked(mapping.table, |table| {
                let open = || InsertTarget::open_kept(c"bulkheap apply", table, sent);
                (xact::with_snapshot(open), table.owner())
            });
            if is_update {
                (*target.node().0).operation = CmdType::CMD_UPDATE;
            }
            let origin = format!("pg_{}", (*raw::MySubscription).oid.to_u32());
            let origin = CString::new(origin).expect("it has no zero");
            let subject = Subject { mapping, action, transaction, origin, column: Cell::new(None) };
            Self { target, owner, subject: Rc::new(subject) }
        }
    }

    /// # Safety
    /// It is used only inside [`Self::enter`].
    pub unsafe fn node<'q>(&self) -> ModifyTableState<'q> {
        // SAFETY: it is open for as long as it can be entered.
        unsafe { self.target.node() }
    }

    /// Runs `work` as the server would run a change. The transaction goes on to its next command afterwards.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the steps of `begin_replication_step` and `end_replication_step`. Our entry takes the place
        // of the worker's only one, while this frame lasts. After an error the abort pops the snapshot.
        unsafe {
            let mut ours = pg_sys::ErrorContextCallback {
                previous: null_mut(),
                callback: Some(describe),
                arg: Rc::as_ptr(&self.subject).cast_mut().cast(),
            };
            let theirs = (&raw mut pg_sys::error_context_stack).replace(&raw mut ours);
            scopeguard::defer!(pg_sys::error_context_stack = theirs);
            pg_sys::SetCurrentStatementStartTimestamp();
            pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
            // Rows that wait keep the first command's id, and the next command must see them.
            pg_sys::GetCurrentCommandId(true);
            let result = self.target.enter(|node| {
                (*node.estate()).es_snapshot = pg_sys::GetActiveSnapshot();
                reserve::around(|| as_applier(self.owner, work))
            });
            pg_sys::PopActiveSnapshot();
            pg_sys::CommandCounterIncrement();
            result
        }
    }

    /// The bytes that its executor has taken.
    pub fn memory(&self) -> usize {
        // SAFETY: it is open.
        unsafe {
            pg_sys::MemoryContextMemAllocated((*self.target.node().estate()).es_query_cxt, false)
        }
    }

    pub fn close(self) {
        // SAFETY: it is from `open_kept`.
        unsafe { self.target.close_kept() }
    }
}
