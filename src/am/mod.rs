//! Rows held between calls to the access method.
//!
//! A callback may hold a row back only if its caller will not use the row's position. Held rows
//! are stored before anything that could see them touches their table, and before their
//! subtransaction ends. Each table's rows all get the command id of the first: nothing can read them in between.

use std::cell::RefCell;
use std::rc::Rc;

use pgrx::{PgSqlErrorCode, ereport};

use crate::modify::{Resources, TrackedLoad, obstacle_in};
use crate::pg::{InsertOptions, Oid, OpenRelation, Relation, Slot, session};
use crate::stats::{Command, Reason, Tracker};

struct HeldTable {
    table: Oid,
    subtransaction: u32,
    /// The command runs no volatile code, so whatever reads the table meanwhile has a snapshot
    /// that hides these rows, and may do so from a subtransaction.
    is_hidden: bool,
    load: TrackedLoad,
}

struct Held {
    tables: Vec<HeldTable>,
    resources: Option<Rc<Resources>>,
    /// Over all tables.
    memory: usize,
}

thread_local! {
    static HELD: RefCell<Held> = const { RefCell::new(Held { tables: Vec::new(), resources: None, memory: 0 }) };
}

/// Does nothing if we are inside already: storing rows calls the access method too.
#[inline]
fn with_held<T>(work: impl FnOnce(&mut Held) -> T) -> Option<T> {
    HELD.with(|held| Some(work(&mut *held.try_borrow_mut().ok()?)))
}

/// Starts holding rows for a table, or with an obstacle just counting them.
pub fn begin(
    table: Relation<'_>,
    options: InsertOptions,
    command: Command,
    obstacle: Option<Reason>,
) {
    with_held(|held| {
        let tracker = Tracker::begin(table.public_name(), command, None);
        let resources = || held.resources.get_or_insert_with(|| Resources::new(1)).clone();
        let obstacle = obstacle_in(table, options).or(obstacle);
        let load = TrackedLoad::begin(tracker, table, options, resources, obstacle);
        held.tables.push(HeldTable {
            table: table.oid(),
            subtransaction: session::subtransaction(),
            is_hidden: !matches!(command, Command::Apply | Command::Rewrite),
            load,
        });
    });
}

pub fn has_begun(table: Relation<'_>) -> bool {
    with_held(|held| held.entry(table.oid()).is_some()) == Some(true)
}

/// Whether the row was taken, or `None` if nothing has [begun](begin) for this table.
#[inline]
pub fn offer(table: Relation<'_>, row: &mut Slot<'_>) -> Option<bool> {
    with_held(|held| {
        let entry = held.entry(table.oid())?;
        entry.check_subtransaction();
        let before = entry.load.memory();
        let is_taken = entry.load.offer(table, row);
        let after = entry.load.memory();
        if after != before {
            held.memory = held.memory + after - before;
            if held.resources.as_ref().is_some_and(|resources| held.memory > resources.memory_limit)
            {
                held.flush_where(|_| true);
            }
        }
        Some(is_taken)
    })?
}

/// Stores a table's held rows.
#[inline]
pub fn flush(table: Relation<'_>) {
    with_held(|held| held.flush_where(|entry| entry.table == table.oid() && !entry.is_hidden));
}

/// Stores a table's held rows, and holds no more of them.
pub fn give_up(table: Relation<'_>, reason: Reason) {
    flush(table);
    with_held(|held| held.entry(table.oid()).map(|entry| entry.load.give_up(table, reason)));
}

/// Stores a table's held rows and reports its load.
pub fn finish(table: Relation<'_>) {
    with_held(|held| held.finish_where(|entry| entry.table == table.oid()));
}

/// The same for every load that began in `subtransaction` or within it.
pub fn finish_since(subtransaction: u32) {
    with_held(|held| held.finish_where(|entry| entry.subtransaction >= subtransaction));
}

/// Drops the rows that die with an aborted `subtransaction`.
pub fn discard_since(subtransaction: u32) {
    with_held(|held| {
        held.tables.retain(|entry| entry.subtransaction < subtransaction);
        held.memory = held.tables.iter().map(|entry| entry.load.memory()).sum();
        held.release_if_empty();
    });
}

impl Held {
    #[inline]
    fn entry(&mut self, table: Oid) -> Option<&mut HeldTable> {
        self.tables.iter_mut().rfind(|entry| entry.table == table)
    }

    #[inline]
    fn flush_where(&mut self, selected: impl Fn(&HeldTable) -> bool) {
        if self.memory == 0 {
            return;
        }
        for entry in
            self.tables.iter_mut().filter(|entry| selected(entry) && entry.load.memory() > 0)
        {
            entry.check_subtransaction();
            self.memory -= entry.load.memory();
            // The apply worker closes the table and drops its snapshot after each message.
            let table = OpenRelation::for_writing(entry.table);
            session::with_snapshot(|| entry.load.flush(table.get()));
            table.close();
        }
    }

    fn finish_where(&mut self, selected: impl Fn(&HeldTable) -> bool) {
        self.flush_where(&selected);
        self.tables
            .extract_if(.., |entry| selected(entry))
            .for_each(|entry| entry.load.finish().publish());
        self.release_if_empty();
    }

    fn release_if_empty(&mut self) {
        if self.tables.is_empty() {
            self.resources = None;
        }
    }
}

impl HeldTable {
    /// Rows stored in a later subtransaction would be lost if that one rolled back. Those who
    /// hold rows flush them before one can start, so this is only a last defence.
    #[inline]
    fn check_subtransaction(&self) {
        if self.subtransaction != session::subtransaction() {
            ereport!(
                ERROR,
                PgSqlErrorCode::ERRCODE_OBJECT_IN_USE,
                "cannot access a table in a subtransaction while bulkheap holds rows for it",
                "Setting bulkheap.enabled to off stops rows from being held."
            );
        }
    }
}
