//! Choosing between a new page's record and a compressed image of it.

use std::cell::Cell;

/// What a record takes besides its rows.
const RECORD_OVERHEAD: usize = 52;
/// While images keep losing, one page in two to this power is still tried.
const MOST_LOSSES: u32 = 8;

/// For one table. Only the server can tell an image's size, and only by logging it.
#[derive(Default)]
pub struct ImageTrials {
    losses: Cell<u32>,
    records_due: Cell<u32>,
}

impl ImageTrials {
    /// Has `log_image` run, unless images have lately been larger than records of `rows` bytes.
    /// That returns the bytes which it has logged.
    pub fn try_one(&self, rows: usize, log_image: impl FnOnce() -> u64) -> bool {
        if let Some(due) = self.records_due.get().checked_sub(1) {
            self.records_due.set(due);
            return false;
        }
        if log_image() < (rows + RECORD_OVERHEAD) as u64 {
            self.losses.set(0);
        } else {
            self.losses.update(|losses| (losses + 1).min(MOST_LOSSES));
            self.records_due.set((1 << self.losses.get()) - 1);
        }
        true
    }
}

#[test]
fn images_are_tried_ever_more_rarely_until_one_wins() {
    let trials = ImageTrials::default();
    let tried = |size, pages| Vec::from_iter((0..pages).filter(|_| trials.try_one(1000, || size)));
    assert_eq!(tried(2000, 14), [0, 2, 6]);
    assert_eq!(tried(500, 3), [0, 1, 2]);
}
