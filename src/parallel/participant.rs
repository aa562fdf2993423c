//! One process's part in a parallel load.

use crate::exec::{Batching, Inserter};
use crate::modify::{Resources, WriterId};
use crate::pg::executor::receiver::Receiver;
use crate::pg::executor::write_node::{Job, WrittenCell};
use crate::pg::{OpenRelation, Participant, Slot};
use crate::stats::Tracker;

struct Part {
    /// `None` after the shutdown.
    load: Option<(OpenRelation, Inserter<'static>)>,
    written: WrittenCell,
}

pub fn participate(job: Job, participant: Participant, written: WrittenCell) -> Box<dyn Receiver> {
    let table = OpenRelation::for_writing(job.table);
    let batching = Batching {
        unbatched_rows: 0,
        resources: Some(Resources::share(job.processes, Some(participant))),
        ..Batching::new(WriterId::PAGES, job.options)
    };
    let inserter = Inserter::of_table(Tracker::join(job.progress), table.get(), batching, None);
    Box::new(Part { load: Some((table, inserter)), written })
}

impl Receiver for Part {
    fn receive(&mut self, row: &mut Slot<'_>) -> bool {
        self.load.as_mut().is_some_and(|(table, inserter)| inserter.insert(table.get(), row))
    }

    fn shutdown(&mut self) {
        if let Some((table, inserter)) = self.load.take() {
            let stats = inserter.finish();
            table.close();
            self.written.set(Some((stats.totals, stats.peak_memory)));
        }
    }
}
