//! One process's part in filling a new table in any order.

use crate::modify::{ChosenLoad, Resources, WriterId};
use crate::pg::intercept::write_node::{Fill, Part, Written};
use crate::pg::{Participant, Relation, Slot};
use crate::stats::Tracker;

struct Filler {
    load: ChosenLoad,
    tracker: Tracker,
}

pub fn participate(table: Relation<'_>, job: Fill, participant: Participant) -> Box<dyn Part> {
    let resources = Resources::share(job.processes, participant);
    let load = ChosenLoad::begin(WriterId::PAGES, table, job.options, resources);
    Box::new(Filler { load, tracker: Tracker::join(job.progress) })
}

impl Part for Filler {
    fn take(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        let Self { load, tracker } = self;
        let is_taken = load.insert_unless_large(table, row);
        tracker.count_rows(is_taken.into());
        if load.totals().pages != tracker.stats.totals.pages {
            tracker.show_usage(load.totals().pages, load.memory());
        }
        is_taken
    }

    fn end(self: Box<Self>, table: Relation<'_>) -> Written {
        let Self { mut load, tracker } = *self;
        let peak_memory = tracker.stats.peak_memory.max(load.memory());
        load.flush(table, None);

        (load.totals(), peak_memory)
    }
}
