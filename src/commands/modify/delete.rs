//! DELETE, and a MERGE that only deletes.

use super::machine::Batcher;
use crate::exec::Deleter;
use crate::pg::intercept::receiver::Next;
use crate::pg::{Slot, SlotPlace};
use crate::stats::{Report, Tracker};

impl Batcher for Deleter<'_> {
    fn unseen_rows(&self) -> u64 {
        Deleter::unseen_rows(self)
    }

    fn count_passed(&mut self, rows: u64) {
        Deleter::count_passed(self, rows);
    }

    fn take(&mut self, input: &mut Slot<'_>) -> bool {
        Deleter::take(self, input)
    }

    fn next(&mut self) -> Next<'_> {
        Deleter::next(self)
    }

    fn give_up(&mut self) -> Option<SlotPlace<'_>> {
        Deleter::give_up(self)
    }

    fn complete(&mut self) {
        self.end_input();
    }

    fn finish(mut self: Box<Self>) -> Report {
        let totals = self.end();
        Tracker::finish(*self.tracker, totals)
    }
}
