//! The leader's side of a parallel INSERT.
//!
//! Every row comes to the leader at first. Once it has appended a page to a table, it has that
//! table's lock, has used up its free space, and has a record in WAL that ties its subtransaction to
//! the transaction. Then it lets the workers append too, and does what must follow their rows.

use super::readers::InWorkers;
use super::subcommits;
use crate::exec::Inserter;
use crate::exec::pending::Registered;
use crate::fallback::parallel_insert::{self, Workers};
use crate::modify::{Resources, Totals};
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::parallel_mode::ParallelMode;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::write_node::{Job, Task, WriteNode};
use crate::pg::{Participant, Slot};
use crate::stats::{LoadStats, Tracker};

pub struct Host<'q> {
    /// `None` once the workers have ended.
    mode: Option<(ParallelMode<'q>, subcommits::Watch)>,
    /// `None` where they only read.
    node: Option<WriteNode<'q>>,
    readers: Option<Registered<InWorkers>>,
    has_any_toast_table: bool,
    /// The inserter's label for each table that workers may write to.
    open: Vec<usize>,
    /// Its own pages, when we last looked for such tables.
    pages: u64,
}

impl<'q> Host<'q> {
    /// Call before the first row is computed. `None` if the query must run with no worker.
    pub fn begin(
        query: QueryDesc<'q>,
        insert: ModifyTableState<'q>,
        tracker: Option<&Tracker>,
    ) -> Option<Self> {
        let (workers, has_any_toast_table) = parallel_insert::for_running(query, insert);
        let mode = (workers > Workers::None).then(|| query.enter_parallel_mode())?;
        let (table, options) = (insert.root().table(), insert.options());
        let node = WriteNode::below(insert).filter(|_| workers == Workers::Write);
        node.inspect(|node| {
            node.arm(Job {
                task: Task::Insert(insert.root().place_in_query()),
                options,
                processes: node.workers + 1,
                progress: tracker.and_then(|tracker| tracker.progress.index()),
            })
        });
        let readers = node.map(|_| Registered::new(table, Some(options), InWorkers));
        Some(Self {
            mode: Some((mode, subcommits::Watch::begin())),
            node,
            readers,
            has_any_toast_table,
            open: Vec::new(),
            pages: 0,
        })
    }

    /// Call before the inserter gets a row.
    pub fn prepare(&self, inserter: &mut Inserter<'q>) {
        if let Some(node) = self.node {
            inserter.use_resources(Resources::share(node.workers + 1, Participant::Host));
        }
    }

    /// Returns whether `row` was a worker's notice, and no row.
    #[inline]
    pub fn takes(&mut self, inserter: &mut Inserter<'q>, row: &mut Slot<'_>) -> bool {
        let Some(node) = self.node else { return false };
        if inserter.shareable_pages() != self.pages {
            self.open_tables(node, inserter);
        }
        let Some(stretches) = node.notice(row) else { return false };
        for same in stretches.chunk_by(|a, b| a.table == b.table) {
            inserter.adopt(self.open[same[0].table as usize], same);
        }
        true
    }

    #[cold]
    fn open_tables(&mut self, node: WriteNode<'q>, inserter: &mut Inserter<'q>) {
        self.pages = inserter.shareable_pages();
        for (label, table) in inserter.newly_appended_tables() {
            if parallel_insert::suits_guests(table, self.has_any_toast_table)
                && node.open(table.oid())
            {
                self.open.push(label);
            }
        }
    }

    /// Call after the last row, before the inserter completes the table.
    pub fn end(&mut self) {
        if let Some((mode, watch)) = self.mode.take() {
            mode.leave();
            watch.end();
        }
        // A reader may have caught its error.
        self.readers.take().inspect(|readers| _ = readers.was_read());
    }

    /// Adds what the workers wrote to the leader's account.
    pub fn report(self, stats: &mut LoadStats) {
        let Some(node) = self.node else { return };
        let (_, workers) = node.written();
        let rows = stats.totals.rows - workers.iter().map(|(wrote, _)| wrote.rows).sum::<u64>();
        node.show_leaders((Totals { rows, ..stats.totals }, stats.peak_memory));
        for &(wrote, peak_memory) in &workers {
            stats.totals += Totals { rows: 0, ..wrote };
            stats.peak_memory += peak_memory;
        }
        stats.workers = if self.open.is_empty() { 0 } else { workers.len() };
    }
}
