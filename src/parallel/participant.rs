//! One process's part in filling a new table in any order.

use crate::modify::{ChosenLoad, Resources, WriterId};
use crate::pg::executor::write_node::{Fill, Part, Written};
use crate::pg::{OpenRelation, Participant, Slot};
use crate::stats::Tracker;

struct Filler {
    table: OpenRelation,
    load: ChosenLoad,
    tracker: Tracker,
}

pub fn participate(job: Fill, participant: Participant) -> Box<dyn Part> {
    let table = OpenRelation::for_writing(job.table);
    let resources = Resources::share(job.processes, participant);
    let load = ChosenLoad::begin(WriterId::PAGES, table.get(), job.options, resources);
    Box::new(Filler { table, load, tracker: Tracker::join(job.progress) })
}

impl Part for Filler {
    fn take(&mut self, row: &mut Slot<'_>) -> bool {
        let Self { table, load, tracker } = self;
        let is_taken = load.insert_unless_large(table.get(), row);
        tracker.count_rows(is_taken.into());
        if load.totals().pages != tracker.stats.totals.pages {
            tracker.show_usage(load.totals().pages, load.memory());
        }
        is_taken
    }

    fn end(self: Box<Self>) -> Written {
        let Self { table, mut load, tracker } = *self;
        let peak_memory = tracker.stats.peak_memory.max(load.memory());
        load.flush(table.get(), None);
        table.close();
        (load.totals(), peak_memory)
    }
}
