//! Putting encoded rows on the pages of one table.

use super::Resources;
use crate::page::{FillFactor, Rows, Run};
use crate::pg::storage::wal;
use crate::pg::{InsertOptions, NewPages, Relation, Tid};

/// A smaller write is not worth a signal.
const MIN_PAGES_TO_WAKE: usize = 8;
/// Fewer pages than this are left in shared buffers, where a small table is best off.
const MIN_DIRECT_PAGES: usize = 8;
/// A smaller gap on a page is not worth an entry in the free space map.
const MIN_RECORDED_GAP: usize = 256;

/// Rows that are stored, on one page.
pub(super) struct Placed<'r> {
    pub run: Run<'r>,
    block: u32,
    /// Empty on a new page, where they count from 1.
    offsets: Vec<u16>,
}

impl Placed<'_> {
    #[inline]
    pub fn tids(&self) -> impl Iterator<Item = Tid> {
        let offset = |n: u16| self.offsets.get(usize::from(n)).map_or(n + 1, |&offset| offset);
        (0..self.run.count()).map(move |n| Tid { block: self.block, offset: offset(n) })
    }
}

pub(super) struct Appender<'a, 'r> {
    table: Relation<'a>,
    options: InsertOptions,
    resources: &'a Resources,
    pub fill: FillFactor,
    /// In order.
    pub placed: Vec<Placed<'r>>,
    pub new_pages: u64,
}

impl<'a, 'r> Appender<'a, 'r> {
    pub fn new(table: Relation<'a>, options: InsertOptions, resources: &'a Resources) -> Self {
        Self {
            table,
            options,
            resources,
            fill: table.fill_factor(),
            placed: Vec::new(),
            new_pages: 0,
        }
    }

    fn pages(&self, bypasses_buffers: bool) -> NewPages<'a> {
        NewPages::new(self.table, self.options, &self.resources.bulk_state, bypasses_buffers)
    }

    /// After the write, so that a reader either sees the rows or has its lock seen.
    fn count(&self, runs: &[Run<'_>]) {
        self.table.check_serializable_conflict();
        self.table.count_inserts(runs.iter().map(|run| u64::from(run.count())).sum());
    }

    /// Gives each run a new page.
    pub fn append(&mut self, mut runs: &[Run<'r>]) {
        let (table, state) = (self.table, &self.resources.bulk_state);
        let pages = self.pages(state.participant.bypasses_buffers().unwrap_or_else(|| {
            runs.len() >= MIN_DIRECT_PAGES && self.resources.may_bypass_buffers(table, self.options)
        }));
        while !runs.is_empty() {
            let blocks = pages.append(runs);
            if pages.needs_wal && blocks.len() >= MIN_PAGES_TO_WAKE {
                wal::wake_wal_writer();
            }
            let written;
            (written, runs) = runs.split_at(blocks.len());
            self.new_pages += blocks.len() as u64;
            if let Some(&last) = blocks.last().filter(|_| !state.is_shared()) {
                self.count(written);
                table.set_target_block(last);
            }
            for (&run, block) in written.iter().zip(blocks) {
                let has_gap = run.free_space() >= self.fill.space_wanted(MIN_RECORDED_GAP);
                if has_gap && self.options.reuses_free_space() {
                    table.record_free_space(block, run.free_space());
                }
                self.placed.push(Placed { run, block, offsets: Vec::new() });
            }
        }
    }

    /// Puts all the rows on new pages. With `is_end`, they end a batch that has TOAST values.
    pub fn append_all(&mut self, mut rows: Rows<'r>, is_end: bool) {
        let mut runs = Vec::new();
        while let Some((run, rest)) = rows.split_page(self.fill) {
            runs.push(if is_end && rest.size() == 0 { run } else { run.continued() });
            rows = rest;
        }
        self.append(&runs);
    }

    /// Puts the first rows, which may be none, on a page that exists. Returns the rest.
    pub fn add_to_page(&mut self, block: u32, rows: Rows<'r>, is_end: bool) -> Rows<'r> {
        let (run, offsets, rest) = self.pages(false).add_to_page(block, rows, self.fill, is_end);
        if run.count() > 0 {
            self.count(&[run]);
            self.placed.push(Placed { run, block, offsets });
        }
        rest
    }

    /// Puts rows on each existing page that heap would choose, until one takes none. Returns the rest.
    pub fn add_to_old_pages(&mut self, mut rows: Rows<'r>, is_end: bool) -> Rows<'r> {
        while let Some(first) = rows.first()
            && let space = self.fill.space_wanted(first.tuple_size())
            && let Some((block, _)) =
                self.table.find_room(space, self.options, &self.resources.bulk_state)
            && let rest = self.add_to_page(block, rows, is_end)
            && rest.size() < rows.size()
        {
            rows = rest;
        }
        rows
    }

    /// Has heap insert the first row by itself. Returns its block, and the rest.
    pub fn insert_first(&mut self, rows: Rows<'r>) -> (u32, Rows<'r>) {
        let (run, rest) = rows.split_first(1);
        let row = rows.first().expect("there is a row");
        let Tid { block, offset } =
            self.table.insert_encoded(row, self.options, &self.resources.bulk_state);
        self.placed.push(Placed { run, block, offsets: vec![offset] });
        (block, rest)
    }
}
