//! One process's part in filling a new table.

use crate::exec::{Batching, Inserter};
use crate::modify::{Resources, WriterId};
use crate::pg::executor::write_node::{Job, Part, Written};
use crate::pg::{Oid, OpenRelation, Participant, Slot};
use crate::stats::Tracker;

/// `None` after the end.
struct Filler(Option<(OpenRelation, Inserter<'static>)>);

pub fn participate(job: Job, table: Oid, participant: Participant) -> Box<dyn Part> {
    let table = OpenRelation::for_writing(table);
    let batching = Batching {
        unbatched_rows: 0,
        resources: Some(Resources::share(job.processes, participant)),
        ..Batching::new(WriterId::PAGES, job.options)
    };
    let inserter = Inserter::of_table(Tracker::join(job.progress), table.get(), batching, None);
    Box::new(Filler(Some((table, inserter))))
}

impl Part for Filler {
    fn take(&mut self, row: &mut Slot<'_>) -> bool {
        self.0.as_mut().is_some_and(|(table, inserter)| inserter.insert(table.get(), row))
    }

    fn end(&mut self) -> Written {
        let (table, inserter) = self.0.take().expect("a part ends once");
        let stats = inserter.finish().stats;
        table.close();
        (stats.totals, stats.peak_memory)
    }
}
