//! The running loads of every backend, in shared memory and without locks.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::Command;
use crate::backend::Hold;
use crate::page::PAGE_SIZE;
use crate::pg::sys::shared_memory;
use crate::pg::{Oid, ServerText, TableName, session};

/// Further loads run as usual, unseen.
const ENTRIES: usize = 1024;
const NAME_WORDS: usize = 8;
pub(super) const WORDS: usize = ENTRIES * ENTRY_WORDS;

// The words of an entry.
/// The process that has claimed the entry, or 0.
const OWNER: usize = 0;
/// Odd while the entry is complete. It changes with each load, so a reader can tell.
const VERSION: usize = 1;
const DATABASE: usize = 2;
const ROLE: usize = 3;
const COMMAND: usize = 4;
const STARTED: usize = 5;
/// One more than the estimate, or 0.
const ESTIMATE: usize = 6;
const PHASE: usize = 7;
const ROWS: usize = 8;
const PAGES: usize = 9;
/// Added to by each process of a parallel write.
const SHARED_ROWS: usize = 10;
const SHARED_PAGES: usize = 11;
const WORKERS: usize = 12;
/// Of the names.
const ENCODING: usize = 13;
const CASCADED_ROWS: usize = 14;
const SCHEMA_NAME: usize = 16;
const TABLE_NAME: usize = SCHEMA_NAME + NAME_WORDS;
const ENTRY_WORDS: usize = TABLE_NAME + NAME_WORDS;

type Entry = [AtomicU64; ENTRY_WORDS];

#[derive(Clone, Copy, strum::FromRepr, strum::IntoStaticStr)]
pub enum Phase {
    #[strum(to_string = "loading")]
    Loading,
    #[strum(to_string = "building indexes")]
    BuildingIndexes,
    #[strum(to_string = "merging indexes")]
    MergingIndexes,
    #[strum(to_string = "checking foreign keys")]
    CheckingForeignKeys,
}

/// Where a running load shows its phase.
#[derive(Clone, Copy, Default)]
pub struct PhaseCell(Option<&'static AtomicU64>);

impl PhaseCell {
    pub fn set(self, phase: Phase) {
        self.0.inspect(|word| word.store(phase as u64, Relaxed));
    }
}

/// Where a running load shows the rows that foreign keys' actions have changed.
#[derive(Clone, Copy, Default)]
pub struct CascadeCell(Option<&'static AtomicU64>);

impl CascadeCell {
    #[inline]
    pub fn set(self, rows: u64) {
        self.0.inspect(|word| word.store(rows, Relaxed));
    }
}

fn entries() -> Option<&'static [Entry]> {
    Some(shared_memory::counters()?[..WORDS].as_chunks().0)
}

/// The ownership of an entry.
struct Claim(&'static Entry);

impl Drop for Claim {
    fn drop(&mut self) {
        let Self(entry) = self;
        entry[VERSION].store(entry[VERSION].load(Relaxed).next_multiple_of(2), Relaxed);
        entry[OWNER].store(0, Release);
    }
}

/// A load's entry. Without preloading there is none, and every method does nothing.
pub struct Progress {
    entry: Option<(usize, &'static Entry)>,
    /// `None` in a process that has only joined.
    claim: Option<Hold>,
    /// The rows and pages that such a process has added.
    added: (u64, u64),
}

impl Progress {
    pub(super) fn claim(table: &TableName, command: Command, estimated_rows: Option<f64>) -> Self {
        let pid = session::process_id() as usize;
        let entry = entries().and_then(|entries| {
            (pid..pid + ENTRIES).map(|n| (n % ENTRIES, &entries[n % ENTRIES])).find(|(_, entry)| {
                entry[OWNER].compare_exchange(0, pid as u64, Acquire, Relaxed).is_ok()
            })
        });
        if let Some((_, entry)) = entry {
            fence(Release);
            entry[DATABASE..].iter().for_each(|word| word.store(0, Relaxed));
            entry[DATABASE].store(session::database().to_u32().into(), Relaxed);
            entry[ROLE].store(session::login_role().to_u32().into(), Relaxed);
            entry[ENCODING].store(session::encoding() as u64, Relaxed);
            entry[COMMAND].store(command as u64, Relaxed);
            entry[STARTED].store(session::statement_start() as u64, Relaxed);
            entry[ESTIMATE].store(estimated_rows.map_or(0, |rows| (rows + 1.0) as u64), Relaxed);
            store_name(&entry[SCHEMA_NAME..TABLE_NAME], &table.schema);
            store_name(&entry[TABLE_NAME..], &table.table);
            entry[VERSION].fetch_add(1, Release);
        }
        Self { entry, claim: entry.map(|(_, entry)| Hold::new(Claim(entry))), added: (0, 0) }
    }

    /// What another process needs to join it.
    pub fn index(&self) -> Option<usize> {
        self.entry.map(|(index, _)| index)
    }

    /// The entry of a parallel write, for one of its processes to add to.
    pub(super) fn join(index: Option<usize>) -> Self {
        let entry = index.zip(entries()).map(|(index, entries)| (index, &entries[index]));
        if let Some((_, entry)) = entry {
            let is_worker = entry[OWNER].load(Relaxed) != session::process_id() as u64;
            entry[WORKERS].fetch_add(is_worker.into(), Relaxed);
        }
        Self { entry, claim: None, added: (0, 0) }
    }

    /// Does nothing in a process that has joined: they would contend for the counter.
    #[inline]
    pub(super) fn set_rows(&self, rows: u64) {
        if let (Some(_), Some((_, entry))) = (&self.claim, self.entry) {
            entry[ROWS].store(rows, Relaxed);
        }
    }

    pub(super) fn set(&mut self, rows: u64, pages: u64) {
        let Some((_, entry)) = self.entry else { return };
        if self.claim.is_some() {
            entry[PAGES].store(pages, Relaxed);
        } else {
            entry[SHARED_ROWS].fetch_add(rows - self.added.0, Relaxed);
            entry[SHARED_PAGES].fetch_add(pages - self.added.1, Relaxed);
            self.added = (rows, pages);
        }
    }

    pub(super) fn set_workers(&self, count: usize) {
        self.entry.inspect(|(_, entry)| entry[WORKERS].store(count as u64, Relaxed));
    }

    pub(super) fn cascades(&self) -> CascadeCell {
        CascadeCell(self.entry.map(|(_, entry)| &entry[CASCADED_ROWS]))
    }

    pub fn phase(&self) -> PhaseCell {
        PhaseCell(self.entry.map(|(_, entry)| &entry[PHASE]))
    }
}

fn store_name(words: &[AtomicU64], name: &ServerText) {
    for (word, bytes) in words.iter().zip(name.0.chunks(8)) {
        word.store(bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
    }
}

fn load_name(words: &[u64], encoding: u64) -> ServerText {
    let bytes = words.iter().flat_map(|word| word.to_le_bytes()).take_while(|&byte| byte != 0);
    ServerText::of_other_database(bytes.collect(), encoding as i32)
}

/// A copy of an entry.
pub struct RunningLoad {
    pub pid: i32,
    pub database: Oid,
    pub role: Oid,
    pub table: TableName,
    pub command: Command,
    pub phase: Phase,
    pub started: i64,
    pub rows: u64,
    pub bytes: u64,
    pub estimated_rows: Option<u64>,
    pub workers: u64,
    pub cascaded_rows: u64,
}

/// `None` without preloading.
pub fn running_loads() -> Option<Vec<RunningLoad>> {
    Some(entries()?.iter().filter_map(read).collect())
}

fn read(entry: &Entry) -> Option<RunningLoad> {
    let version = Some(entry[VERSION].load(Acquire)).filter(|version| version % 2 == 1)?;
    let words = entry.each_ref().map(|word| word.load(Relaxed));
    fence(Acquire);
    if entry[VERSION].load(Relaxed) != version || words[OWNER] == 0 {
        return None;
    }
    Some(RunningLoad {
        pid: words[OWNER] as i32,
        database: Oid::from(words[DATABASE] as u32),
        role: Oid::from(words[ROLE] as u32),
        table: TableName {
            schema: load_name(&words[SCHEMA_NAME..TABLE_NAME], words[ENCODING]),
            table: load_name(&words[TABLE_NAME..], words[ENCODING]),
        },
        command: Command::from_repr(words[COMMAND] as usize)?,
        phase: Phase::from_repr(words[PHASE] as usize)?,
        started: words[STARTED] as i64,
        rows: words[ROWS] + words[SHARED_ROWS],
        bytes: (words[PAGES] + words[SHARED_PAGES]) * PAGE_SIZE as u64,
        estimated_rows: words[ESTIMATE].checked_sub(1),
        workers: words[WORKERS],
        cascaded_rows: words[CASCADED_ROWS],
    })
}
