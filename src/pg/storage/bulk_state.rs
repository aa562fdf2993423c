//! Where a statement's pages are built.

use std::cell::{Cell, OnceCell, RefCell};

use pgrx::pg_sys;

use crate::page::PAGE_SIZE;
use crate::pg::storage::append_queue::AppendQueue;
use crate::pg::storage::direct_pages::{MAX_DIRECT_PAGES, PrivatePage};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::version;

/// A ring of shared buffers, so that a load evicts little else, and private pages that bypass them.
pub(crate) struct BulkInsertState {
    /// Made on first use.
    ring: OnceCell<(pg_sys::BufferAccessStrategy, OwnedContext)>,
    has_ring: Cell<bool>,
    /// Allocated on first use.
    pub(in crate::pg) private: RefCell<Vec<PrivatePage>>,
    pub private_pages: usize,
    pub participant: Participant,
}

/// How a process shares its table with others of the same load.
#[derive(Clone, Copy)]
pub(crate) enum Participant {
    Alone,
    /// One of those that fill a new table.
    InTurns(Turns),
}

#[derive(Clone, Copy)]
pub(crate) struct Turns {
    /// Null if no worker could start. Lives until every process has ended its load.
    pub(in crate::pg) queue: *const AppendQueue,
    /// The same in every process: the buffer manager knows nothing of blocks that are chosen and
    /// not yet written.
    pub(in crate::pg) bypasses_buffers: bool,
}

impl Participant {
    /// `None` where that is its own choice.
    pub fn bypasses_buffers(self) -> Option<bool> {
        match self {
            Self::Alone => None,
            Self::InTurns(turns) => Some(turns.bypasses_buffers),
        }
    }
}

impl BulkInsertState {
    /// It may use up to `private_size` bytes of private memory.
    pub fn new(private_size: usize, participant: Participant) -> Self {
        let (private_pages, (ring, private)) =
            ((private_size / PAGE_SIZE).min(MAX_DIRECT_PAGES), Default::default());
        Self { ring, has_ring: true.into(), private, private_pages, participant }
    }

    /// For rows that will be read again. A ring would write their pages out, only to have them read back in.
    pub fn keep_pages(&self) {
        self.has_ring.set(false);
    }

    /// Null for no ring.
    pub(in crate::pg) fn strategy(&self) -> pg_sys::BufferAccessStrategy {
        let new = || {
            let memory = OwnedContext::new(c"bulkheap ring");
            let bulk_write = pg_sys::BufferAccessStrategyType::BAS_BULKWRITE;
            // SAFETY: only allocates. A ring holds no pins.
            (memory.enter(|| unsafe { pg_sys::GetAccessStrategy(bulk_write) }), memory)
        };
        if self.has_ring.get() { self.ring.get_or_init(new).0 } else { std::ptr::null_mut() }
    }

    /// Whether heap's own insert path is ruled out, and the leader accounts for the rows.
    #[inline]
    pub fn is_shared(&self) -> bool {
        matches!(self.participant, Participant::InTurns(_))
    }

    pub(in crate::pg) fn queue(&self) -> Option<&AppendQueue> {
        let Participant::InTurns(turns) = self.participant else { return None };
        // SAFETY: the queue is null, or lasts until every process has ended its load.
        unsafe { turns.queue.as_ref() }
    }

    /// Lends heap a fresh state of its own kind. One that lasted would keep heap on its old page,
    /// and from 16 make it extend ahead, leaving empty pages between ours.
    pub(in crate::pg) fn lend(&self, insert: impl FnOnce(pg_sys::BulkInsertState)) {
        let mut state = version::bulk_insert_state(self.strategy());
        let state = (&raw mut state).cast();
        insert(state);
        // SAFETY: the state has the server's layout.
        unsafe { pg_sys::ReleaseBulkInsertStatePin(state) }
    }
}
