//! The order in which the processes of a parallel load add to their table.
//!
//! A turn has two steps, each taken in the order of arrival: choosing block numbers, and ending.
//! Between them, any number of processes build and log their pages at once. No user code runs
//! during a turn, and an error in any process ends them all, so a turn needs no cleanup.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use pgrx::pg_sys;

/// In memory that the processes share.
#[derive(Default)]
pub struct AppendQueue {
    next_ticket: AtomicU32,
    /// The ticket that may choose its blocks.
    choosing: AtomicU32,
    /// The oldest ticket whose turn has not ended.
    oldest: AtomicU32,
    /// The block after the last one that was chosen.
    next_block: AtomicU32,
    changed: UnsafeCell<pg_sys::ConditionVariable>,
}

impl AppendQueue {
    /// Call once it is in place, before any process uses it.
    pub(in crate::pg) fn initialize(&self) {
        // SAFETY: nobody waits on it yet.
        unsafe { pg_sys::ConditionVariableInit(self.changed.get()) }
    }

    /// No later turn starts until this one lets it.
    pub(in crate::pg) fn take_turn(&self) -> Turn<'_> {
        let ticket = self.next_ticket.fetch_add(1, SeqCst);
        self.wait_until(&self.choosing, ticket);
        Turn { queue: self, ticket }
    }

    /// Runs `work` while no other process adds to the table, or logs anything for it.
    pub fn alone(&self, work: impl FnOnce()) {
        let turn = self.take_turn();
        turn.wait_for_earlier();
        work();
        turn.let_next_start();
        turn.end();
    }

    fn wait_until(&self, counter: &AtomicU32, ticket: u32) {
        if counter.load(SeqCst) == ticket {
            return;
        }
        // SAFETY: it is initialized. The first call only joins the waiters, so no signal is lost.
        unsafe {
            while counter.load(SeqCst) != ticket {
                pg_sys::ConditionVariableSleep(self.changed.get(), pg_sys::PG_WAIT_EXTENSION);
            }
            pg_sys::ConditionVariableCancelSleep();
        }
    }

    fn pass_on(&self, counter: &AtomicU32, ticket: u32) {
        counter.store(ticket.wrapping_add(1), SeqCst);
        // SAFETY: it is initialized.
        unsafe { pg_sys::ConditionVariableBroadcast(self.changed.get()) }
    }
}

#[must_use]
pub(in crate::pg) struct Turn<'a> {
    queue: &'a AppendQueue,
    ticket: u32,
}

impl Turn<'_> {
    /// Returns the first of `count` blocks beyond the file's `length` and all earlier choices.
    pub fn choose_blocks(&self, length: u32, count: u32) -> u32 {
        let first = length.max(self.queue.next_block.load(SeqCst));
        self.queue.next_block.store(first.saturating_add(count), SeqCst);
        self.let_next_start();
        first
    }

    pub fn let_next_start(&self) {
        self.queue.pass_on(&self.queue.choosing, self.ticket);
    }

    pub fn wait_for_earlier(&self) {
        self.queue.wait_until(&self.queue.oldest, self.ticket);
    }

    pub fn end(self) {
        self.wait_for_earlier();
        self.queue.pass_on(&self.queue.oldest, self.ticket);
    }
}
