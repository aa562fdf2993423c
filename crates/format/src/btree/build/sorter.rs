//! Sorting more entries than memory holds.

use std::ops::Range;

use super::duplicates::Duplicates;
use super::runs::{LEAST_BLOCK_SIZE, MEMORY_FACTOR, Run, Storage};
use super::{Entries, Files, Index};
use crate::btree::Options;
use crate::team::Team;

/// Less would leave no room for the blocks of a merge.
const LEAST_MEMORY: usize = 6 * MEMORY_FACTOR * LEAST_BLOCK_SIZE;

pub struct Sorter<'a, E, F, I> {
    entries: E,
    storage: Storage<F>,
    runs: Vec<Run>,
    index: &'a I,
    options: Options,
    memory: usize,
    pub team: Team,
    /// The most memory that its entries have taken.
    pub peak_memory: usize,
}

/// How many runs one merge reads. Smaller blocks would mean more seeks than another pass.
fn most_runs(memory: usize) -> usize {
    (memory / MEMORY_FACTOR / (4 * LEAST_BLOCK_SIZE)).clamp(6, 500)
}

impl<'a, E: Entries, F: Files, I: Index> Sorter<'a, E, F, I> {
    /// Every unique key that it is given twice goes to [`Index::refuse_duplicate`].
    pub fn new(
        entries: E,
        files: F,
        index: &'a I,
        options: Options,
        memory: usize,
        team: Team,
    ) -> Self {
        let (storage, memory) = (Storage::new(files), memory.max(LEAST_MEMORY));
        Self { entries, storage, runs: Vec::new(), index, options, memory, team, peak_memory: 0 }
    }

    pub fn files(&mut self) -> &mut F {
        &mut self.storage.files
    }

    #[inline(always)]
    pub fn push(&mut self, push: impl FnOnce(&mut E)) {
        push(&mut self.entries);
        if self.entries.memory() >= self.memory {
            self.spill();
        }
    }

    fn sort(&mut self) {
        self.peak_memory = self.peak_memory.max(self.entries.memory());
        self.entries.sort(self.team);
        Duplicates::default().refuse_any(&self.entries, self.options, self.index, self.team);
    }

    /// Makes a run of the entries in memory.
    #[cold]
    fn spill(&mut self) {
        if self.entries.len() > 0 {
            self.sort();
            let mut run = Run::default();
            self.storage.append(&mut run, &self.entries, self.team);
            self.runs.push(run);
            self.entries.restart();
        }
    }

    fn reduce_to(&mut self, count: usize) {
        while self.runs.len() > count {
            let merged = most_runs(self.memory).min(self.runs.len() - count + 1);
            let (runs, mut run, team) =
                (self.runs.drain(..merged).collect(), Run::default(), self.team);
            self.storage.merge(runs, &mut self.entries, (self.memory, team), |storage, slice| {
                storage.append(&mut run, slice, team)
            });
            self.runs.push(run);
        }
    }

    /// For each of so many processes that share a build, with its share of the memory. It leaves all its
    /// entries in so few runs that one merge can read those of all.
    pub fn end_part(&mut self, processes: usize) {
        self.spill();
        self.reduce_to((most_runs(self.memory * processes) / processes).max(1));
        self.entries.free();
        self.memory *= processes;
    }

    /// Returns where in its file another process finds its runs.
    pub fn export(&mut self) -> Range<u64> {
        self.storage.export(&self.runs)
    }

    pub fn import(&mut self, file: usize, exported: Range<u64>) {
        self.storage.import(file, exported, &mut self.runs);
    }

    /// Does all that can be done before the first entry is due.
    pub fn prepare(&mut self) {
        if self.runs.is_empty() {
            return self.sort();
        }
        self.spill();
        self.reduce_to(most_runs(self.memory));
    }

    /// Gives `take` all the entries in order, in slices. Call after [`Self::prepare`].
    pub fn drain(&mut self, mut take: impl FnMut(&E)) {
        if self.runs.is_empty() {
            return take(&self.entries);
        }
        let (runs, mut duplicates) = (std::mem::take(&mut self.runs), Duplicates::default());
        self.storage.merge(runs, &mut self.entries, (self.memory, self.team), |_, slice| {
            duplicates.refuse_any(slice, self.options, self.index, self.team);
            take(slice)
        });
    }
}
