//! Rows held between calls to the access method.
//!
//! A callback may hold a row back only if its caller will not use the row's position. Held rows
//! are stored before anything that could see them touches their table, and before their
//! subtransaction ends. A load's rows all get the command id of its first: nothing can read them in
//! between.

mod convert;

pub use convert::convert;

use std::cell::RefCell;
use std::rc::Rc;

use pgrx::{PgSqlErrorCode, ereport};

use crate::modify::{Resources, TrackedLoad, obstacle_in};
use crate::pg::access::xact;
use crate::pg::{InsertOptions, Oid, Relation, Slot};
use crate::stats::{Command, Reason, Tracker};

struct HeldTable {
    table: Oid,
    options: InsertOptions,
    subtransaction: u32,
    command: Command,
    load: TrackedLoad,
}

struct Held {
    tables: Vec<HeldTable>,
    /// What an apply worker's loads share. Any other load is a statement of its own.
    resources: Option<Rc<Resources>>,
    /// No less than the memory of those loads.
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
        let resources = || match command {
            Command::Apply => held.resources.get_or_insert_with(Resources::new).clone(),
            _ => Resources::new(),
        };
        let obstacle = obstacle_in(table, options).or(obstacle);
        let load = TrackedLoad::begin(tracker, table, options, resources, obstacle);
        held.tables.push(HeldTable {
            table: table.oid(),
            options,
            subtransaction: xact::subtransaction(),
            command,
            load,
        });
    });
}

pub fn has_begun(table: Relation<'_>, options: InsertOptions) -> bool {
    with_held(|held| held.entry(table.oid(), options).is_some()) == Some(true)
}

/// Whether the row was taken, or `None` if its command has not [begun](begin) for this table.
#[inline]
pub fn offer(table: Relation<'_>, row: &mut Slot<'_>, options: InsertOptions) -> Option<bool> {
    with_held(|held| {
        let entry = held.entry(table.oid(), options)?;
        entry.check_subtransaction();
        let before = entry.load.memory();
        let is_taken = entry.load.offer(table, row);
        let after = entry.load.memory();
        if after != before && entry.is_applied() {
            held.memory = held.memory + after - before;
            if held.resources.as_ref().is_some_and(|resources| held.memory > resources.memory_limit)
            {
                held.flush_where(HeldTable::is_applied);
                held.memory = 0;
            }
        }
        Some(is_taken)
    })?
}

/// Stores the rows of an apply worker or a rewrite, whose callers may go on to read the table with
/// no query. Other readers are heard of through [`pending`](crate::pending).
#[inline]
pub fn flush(table: Relation<'_>) {
    let is_read = |entry: &HeldTable| {
        entry.table == table.oid() && matches!(entry.command, Command::Apply | Command::Rewrite)
    };
    with_held(|held| held.flush_where(is_read));
}

/// Stores a command's held rows for a table.
pub fn store(table: Relation<'_>, options: InsertOptions) {
    with_held(|held| held.entry(table.oid(), options).map(|entry| entry.load.flush()));
}

/// Stores a command's held rows for a table, and holds no more of them.
pub fn give_up(table: Relation<'_>, options: InsertOptions, reason: Reason) {
    with_held(|held| held.entry(table.oid(), options).map(|entry| entry.load.give_up(reason)));
}

/// Stores a table's held rows and reports its load.
pub fn finish(table: Relation<'_>) {
    let current = xact::subtransaction();
    let is_ended =
        |entry: &HeldTable| entry.table == table.oid() && entry.subtransaction == current;
    with_held(|held| held.finish_where(is_ended));
}

/// The same for every load that began in `subtransaction` or within it.
pub fn finish_since(subtransaction: u32) {
    with_held(|held| held.finish_where(|entry| entry.subtransaction >= subtransaction));
}

/// Drops the rows that die with an aborted `subtransaction`.
pub fn discard_since(subtransaction: u32) {
    with_held(|held| {
        held.tables.retain(|entry| entry.subtransaction < subtransaction);
        held.release_if_empty();
    });
}

impl Held {
    #[inline]
    fn entry(&mut self, table: Oid, options: InsertOptions) -> Option<&mut HeldTable> {
        // A function that one COPY calls can run another, into the same table.
        (self.tables.iter_mut()).rfind(|entry| {
            entry.table == table && (entry.is_applied() || entry.options.has_command_of(options))
        })
    }

    #[inline]
    fn flush_where(&mut self, selected: impl Fn(&HeldTable) -> bool) {
        for entry in
            self.tables.iter_mut().filter(|entry| selected(entry) && entry.load.memory() > 0)
        {
            entry.check_subtransaction();
            if entry.is_applied() {
                self.memory -= entry.load.memory();
            }
            entry.load.flush();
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
            (self.resources, self.memory) = (None, 0);
        }
    }
}

impl HeldTable {
    #[inline]
    fn is_applied(&self) -> bool {
        self.command == Command::Apply
    }

    /// Rows stored in a later subtransaction would be lost if that one rolled back. Those who
    /// hold rows flush them before one can start, so this is only a last defence.
    #[inline]
    fn check_subtransaction(&self) {
        if self.subtransaction != xact::subtransaction() {
            ereport!(
                ERROR,
                PgSqlErrorCode::ERRCODE_OBJECT_IN_USE,
                "cannot access a table in a subtransaction while bulkheap holds rows for it",
                "Setting bulkheap.enabled to off stops rows from being held."
            );
        }
    }
}
