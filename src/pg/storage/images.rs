//! Choosing between a new page's record and a compressed image of it.

use std::cell::Cell;

use pgrx::pg_sys;

/// What a record takes besides its rows.
const RECORD_OVERHEAD: usize = 52;
/// While images keep losing, one page in two to this power is still tried.
const MOST_LOSSES: u32 = 8;

/// For one table. Only the server can tell an image's size, and only by logging it.
#[derive(Default)]
pub(crate) struct ImageTrials {
    losses: Cell<u32>,
    records_due: Cell<u32>,
}

impl ImageTrials {
    /// Has `log_image` run, unless images have lately been larger than records of `rows` bytes.
    pub(super) fn try_one(&self, rows: usize, log_image: impl FnOnce()) -> bool {
        if let Some(due) = self.records_due.get().checked_sub(1) {
            self.records_due.set(due);
            return false;
        }
        // SAFETY: a counter of the backend's only thread.
        let logged = || unsafe { pg_sys::pgWalUsage.wal_bytes };
        let before = logged();
        log_image();
        if logged() - before < (rows + RECORD_OVERHEAD) as u64 {
            self.losses.set(0);
        } else {
            self.losses.update(|losses| (losses + 1).min(MOST_LOSSES));
            self.records_due.set((1 << self.losses.get()) - 1);
        }
        true
    }
}
