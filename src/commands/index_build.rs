//! CREATE INDEX, REINDEX, and the builds that other commands run.

use crate::decide::builds;
use crate::index;
use crate::modify::WriterId;
use crate::pg::access::build::{IndexBuild, Scanned};
use crate::stats::{self, Command, Tracker};

pub fn run(build: &IndexBuild<'_>, stock: &mut dyn FnMut() -> Scanned) -> Scanned {
    if !builds::is_ours(build) {
        return stock();
    }
    let (table, allowed) = (build.table.public_oid(), builds::allowed(build));
    let ours = || index::build::build(build, builds::threads(build));
    if stats::is_loading(table) {
        let Ok(()) = allowed else { return stock() };
        let scanned = ours().scanned;
        stats::count_built_index(table);
        return scanned;
    }
    let command = if build.is_rebuilt() { Command::Reindex } else { Command::CreateIndex };
    let mut tracker = Tracker::unlisted(table, command, None);
    let scanned = match allowed {
        Ok(()) => {
            tracker.add(WriterId::PAGES);
            let built = ours();
            tracker.use_workers(built.helpers);
            tracker.show_usage(built.pages.into(), built.peak_memory);
            tracker.stats.built_indexes = 1;
            built.scanned
        }
        Err(reason) => {
            tracker.add(reason);
            stock()
        }
    };
    tracker.count_rows(scanned.entries);
    tracker.into_report().publish();
    scanned
}
