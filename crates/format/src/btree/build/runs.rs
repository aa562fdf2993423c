//! Sorted runs of records in temporary files, and merging them.
//!
//! A merge does not take one record at a time. It reads a block of each run, and finds the least of their
//! last records. All records up to that one are the next *slice* of the result, which is then sorted in
//! memory like any other entries: by guesses, and on threads.

use std::collections::VecDeque;
use std::ops::Range;

use super::Entries;
use crate::memory;
use crate::sort::partition_point;
use crate::team::Team;

/// No record is longer.
pub(super) const LEAST_BLOCK_SIZE: usize = 8192;
const MOST_BLOCK_SIZE: usize = 512 * 1024;
const WRITTEN_AT_ONCE: usize = 32 * 1024;
/// A block's records take up to so many times its size: in the block, in the slice, and in its sort.
pub(super) const MEMORY_FACTOR: usize = 5;

/// The temporary files of a build. Number 0 is this process's own.
pub trait Files {
    /// Writes to file 0, at most at its end.
    fn write(&mut self, start: u64, bytes: &[u8]);

    fn read(&mut self, file: usize, start: u64, out: &mut [u8]);
}

type Extents = VecDeque<Range<u64>>;

#[derive(Default)]
pub(super) struct Run {
    file: usize,
    extents: Extents,
}

fn add_extent(extents: &mut Extents, new: Range<u64>) {
    match extents.back_mut() {
        Some(last) if last.end == new.start => last.end = new.end,
        _ => memory::push_back(extents, new),
    }
}

fn take_extent(extents: &mut Extents, most: usize) -> Option<Range<u64>> {
    let first = extents.front_mut()?;
    let taken = first.start..first.end.min(first.start + most as u64);
    first.start = taken.end;
    if first.is_empty() {
        extents.pop_front();
    }
    Some(taken)
}

/// What has been read is written over, so that a merge into a longer run needs no more of the disk.
pub(super) struct Storage<F> {
    pub files: F,
    free: Extents,
    end: u64,
}

impl<F: Files> Storage<F> {
    pub fn new(files: F) -> Self {
        Self { files, free: Extents::new(), end: 0 }
    }

    fn write(&mut self, run: &mut Run, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let at_end = self.end..self.end + bytes.len() as u64;
            let extent = take_extent(&mut self.free, bytes.len()).unwrap_or(at_end);
            let part = bytes.split_off(..(extent.end - extent.start) as usize).expect("it fits");
            self.files.write(extent.start, part);
            self.end = self.end.max(extent.end);
            add_extent(&mut run.extents, extent);
        }
    }

    /// Adds sorted entries to a run of file 0.
    pub fn append(&mut self, run: &mut Run, entries: &impl Entries, team: Team) {
        let mut bytes = Vec::new();
        for entry in 0..entries.len() {
            entries.write_record(entry, &mut bytes);
            if bytes.len() >= WRITTEN_AT_ONCE || entry + 1 == entries.len() {
                (team.check_for_cancel)();
                self.write(run, &bytes);
                bytes.clear();
            }
        }
    }

    /// Takes bytes off the start of a run, until `out` has `size` or the run ends.
    fn read(&mut self, run: &mut Run, size: usize, out: &mut Vec<u8>) {
        while out.len() < size
            && let Some(extent) = take_extent(&mut run.extents, size - out.len())
        {
            let start = out.len();
            memory::resize(out, start + (extent.end - extent.start) as usize, 0);
            self.files.read(run.file, extent.start, &mut out[start..]);
            if run.file == 0 {
                add_extent(&mut self.free, extent);
            }
        }
    }

    /// Writes where these runs lie, for another process. Returns where that list lies.
    pub fn export(&mut self, runs: &[Run]) -> Range<u64> {
        // An empty extent ends each run.
        let extents = runs.iter().flat_map(|run| run.extents.iter().chain([&(0..0)]));
        let start = self.end;
        for extent in extents {
            let bytes = [extent.start, extent.end].map(u64::to_ne_bytes);
            self.files.write(self.end, bytes.as_flattened());
            self.end += size_of_val(&bytes) as u64;
        }
        start..self.end
    }

    pub fn import(&mut self, file: usize, list: Range<u64>, runs: &mut Vec<Run>) {
        let (mut extents, mut bytes) = (Extents::new(), [[0; 8]; 2]);
        for start in list.step_by(size_of_val(&bytes)) {
            self.files.read(file, start, bytes.as_flattened_mut());
            match bytes.map(u64::from_ne_bytes) {
                [_, 0] => runs.push(Run { file, extents: std::mem::take(&mut extents) }),
                [start, end] => memory::push_back(&mut extents, start..end),
            }
        }
    }

    /// Gives `take` each slice in turn, sorted in `entries`.
    pub fn merge<E: Entries>(
        &mut self,
        runs: Vec<Run>,
        entries: &mut E,
        (memory, team): (usize, Team),
        mut take: impl FnMut(&mut Self, &E),
    ) {
        let size = (memory / MEMORY_FACTOR / runs.len()).clamp(LEAST_BLOCK_SIZE, MOST_BLOCK_SIZE);
        let mut readers = Vec::from_iter(runs.into_iter().map(Reader::new));
        entries.free();
        loop {
            (team.check_for_cancel)();
            readers.retain_mut(|reader| reader.fill::<E>(self, size));
            if readers.is_empty() {
                return;
            }
            // A run that has been read to its end holds no other back.
            let bound = (readers.iter().filter(|reader| !reader.run.extents.is_empty()))
                .map(|reader| reader.record(reader.count() - 1))
                .min_by(|a, b| entries.compare_records(a, b));
            let end_of = |reader: &Reader| {
                let is_within = |record| {
                    bound
                        .is_none_or(|it| entries.compare_records(reader.record(record), it).is_le())
                };
                // Input that came in order gives runs which lie wholly beyond the bound.
                let (first, count) = (reader.next, reader.count());
                if is_within(first) {
                    partition_point(first + 1..count, count, is_within)
                } else {
                    first
                }
            };
            let ends: Vec<_> = readers.iter().map(end_of).collect();
            entries.clear();
            for (reader, end) in readers.iter_mut().zip(ends).filter(|(it, end)| it.next < *end) {
                entries.add_run(reader.records(reader.next..end));
                reader.next = end;
            }
            entries.sort(team);
            take(self, entries);
        }
    }
}

/// The block of a run that is in memory.
struct Reader {
    run: Run,
    bytes: Vec<u8>,
    /// Where each whole record starts, and where the last one ends.
    starts: Vec<u32>,
    /// The first record that no slice has had.
    next: usize,
}

impl Reader {
    fn new(run: Run) -> Self {
        Self { run, bytes: Vec::new(), starts: vec![0], next: 0 }
    }

    fn count(&self) -> usize {
        self.starts.len() - 1
    }

    fn records(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[self.starts[range.start] as usize..self.starts[range.end] as usize]
    }

    fn record(&self, number: usize) -> &[u8] {
        self.records(number..number + 1)
    }

    /// Reads on if half of the block is used up. Returns whether any record is left.
    fn fill<E: Entries>(&mut self, storage: &mut Storage<impl Files>, size: usize) -> bool {
        if 2 * self.next >= self.count() && !self.run.extents.is_empty() {
            self.bytes.drain(..self.starts[self.next] as usize);
            storage.read(&mut self.run, size, &mut self.bytes);
            self.starts.truncate(1);
            self.next = 0;
            let mut rest = &self.bytes[..];
            while rest.len() >= 8 && rest.split_off(..E::record_size(rest)).is_some() {
                memory::push(&mut self.starts, (self.bytes.len() - rest.len()) as u32);
            }
        }
        let has_more = self.next < self.count();
        let is_whole =
            self.run.extents.is_empty() && self.starts[self.next] == self.bytes.len() as u32;
        assert!(has_more || is_whole, "a temporary file has a damaged record");
        has_more
    }
}
