//! The tables that we know, and which of them are on the server's list.
//!
//! A table stays listed from one commit to the next until a commit finds it unwritten. So a
//! connection that keeps writing the same tables, few or all, never edits the list.

use std::collections::{BTreeMap, BTreeSet};

use crate::bloom::{Filter, Probes};
use crate::pg::Oid;
use crate::pg::catalog::temp_tables::{self, TempTable};
use crate::settings::Tables;

/// Which tables may be skipped, if any.
pub type Gate = Option<Tables>;

/// An OID behind its first probe, so that the tables of a filter bit lie together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key(u16, u32);

impl Key {
    fn of(table: Oid) -> Self {
        Self(Probes::of(table.to_u32()).first(), table.to_u32())
    }

    fn oid(self) -> Oid {
        self.1.into()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Entry {
    /// Not looked up yet.
    New,
    Known(TempTable),
    Gone,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub tracked: usize,
    pub truncated: u64,
    pub skipped: u64,
}

#[derive(Default)]
pub struct Registry {
    tables: BTreeMap<Key, Entry>,
    /// Those on the server's list, with this transaction's edits.
    listed: BTreeSet<Key>,
    /// Those whose catalog entries must be read again. Only a commit clears a suspicion.
    suspects: BTreeSet<Key>,
    /// The tables written since the last truncation.
    written: Filter,
    /// The gate under which every unlisted table was found fit to skip.
    gate: Gate,
    commit: Option<Commit>,
    counts: Counts,
}

/// A commit that can still fail.
#[derive(Default)]
struct Commit {
    /// The tables that it listed or unlisted, to undo on an abort as the server does.
    edits: Vec<Key>,
    /// Set once it has decided what to truncate.
    gate: Option<Gate>,
}

impl Registry {
    /// The tables that exist. Only a suspect can be gone.
    pub fn len(&self) -> usize {
        self.tables.len()
            - self.suspects.iter().filter(|key| self.tables[key] == Entry::Gone).count()
    }

    /// Adds a table that the server is about to list. If its creation is undone, the next lookup
    /// finds it gone.
    pub fn add(&mut self, table: Oid) {
        let key = Key::of(table);
        self.tables.insert(key, Entry::New);
        self.listed.insert(key);
        self.suspects.insert(key);
        self.mark(table);
    }

    pub fn forget(&mut self, table: Oid) {
        let key = Key::of(table);
        self.tables.remove(&key);
        self.listed.remove(&key);
        self.suspects.remove(&key);
    }

    pub fn mark(&mut self, table: Oid) {
        let key = Key::of(table);
        if self.tables.get(&key).is_some_and(|&entry| entry != Entry::Gone) {
            self.written.insert(Probes::of(table.to_u32()));
            if self.commit.as_ref().is_some_and(|commit| commit.gate.is_some()) {
                self.set_listed(key, true);
            }
        }
    }

    /// Call after a commit. Returns whether that has skipped the table.
    pub fn mark_if_skipped(&mut self, table: Oid) -> bool {
        let key = Key::of(table);
        let is_skipped = self.tables.contains_key(&key) && !self.listed.contains(&key);
        if is_skipped {
            self.mark(table);
        }
        is_skipped
    }

    pub fn mark_those_with_pages(&mut self) {
        let is_written = |(key, entry): (&Key, &Entry)| match entry {
            Entry::Known(table) => table.has_pages().then_some(key.oid()),
            _ => None,
        };
        let written: Vec<_> = self.tables.iter().filter_map(is_written).collect();
        written.into_iter().for_each(|table| self.mark(table));
    }

    pub fn suspect(&mut self, relations: Vec<Oid>) {
        self.suspects
            .extend(relations.into_iter().map(Key::of).filter(|key| self.tables.contains_key(key)));
    }

    pub fn suspect_all(&mut self) {
        self.suspects.extend(self.tables.keys());
    }

    pub fn look_up_suspects(&mut self) {
        for &key in &self.suspects {
            self.tables
                .insert(key, temp_tables::describe(key.oid()).map_or(Entry::Gone, Entry::Known));
        }
    }

    pub fn begin_commit(&mut self) {
        self.commit = Some(Commit::default());
    }

    /// Leaves on the server's list exactly the tables that this commit must truncate.
    pub fn update_list(&mut self, gate: Gate) {
        let candidates: Vec<Key> = if gate == self.gate {
            let of_bit =
                |bit| self.tables.range(Key(bit, 0)..=Key(bit, u32::MAX)).map(|(&key, _)| key);
            let marked = self.written.set_bits().flat_map(of_bit);
            marked.chain(self.listed.union(&self.suspects).copied()).collect()
        } else {
            self.tables.keys().copied().collect()
        };
        for key in candidates {
            // The server has taken a dropped table off its list itself.
            let Entry::Known(table) = self.tables[&key] else { continue };
            // The server rejects a list that has only one end of a foreign key.
            let may_skip =
                !table.has_triggers && gate.is_some_and(|tables| tables.includes(table.format));
            self.set_listed(key, !may_skip || self.written.may_contain(Probes::of(key.1)));
        }
        self.commit.get_or_insert_default().gate = Some(gate);
    }

    fn set_listed(&mut self, key: Key, is_listed: bool) {
        if self.listed.contains(&key) != is_listed {
            temp_tables::set_listed(key.oid(), is_listed);
            toggle(&mut self.listed, key);
            self.commit.get_or_insert_default().edits.push(key);
        }
    }

    pub fn end_transaction(&mut self, is_committed: bool) {
        let Some(commit) = self.commit.take() else { return };
        if !is_committed {
            commit.edits.into_iter().for_each(|key| toggle(&mut self.listed, key));
        } else if let Some(gate) = commit.gate {
            for key in std::mem::take(&mut self.suspects) {
                match self.tables[&key] {
                    Entry::Gone => self.forget(key.oid()),
                    Entry::New => drop(self.suspects.insert(key)),
                    Entry::Known(_) => {}
                }
            }
            (self.gate, self.written) = (gate, Filter::new());
            self.counts.truncated += self.listed.len() as u64;
            self.counts.skipped += (self.tables.len() - self.listed.len()) as u64;
        }
    }

    pub fn counts(&self) -> Counts {
        let exists = |key: &&Key| temp_tables::exists(key.oid());
        Counts { tracked: self.tables.keys().filter(exists).count(), ..self.counts }
    }
}

fn toggle(set: &mut BTreeSet<Key>, key: Key) {
    if !set.remove(&key) {
        set.insert(key);
    }
}
