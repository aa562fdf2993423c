//! Truncating at commit only the ON COMMIT DELETE ROWS tables that may have been written.
//!
//! The server truncates every table on a private list. Just before it does, we take off the list
//! the tables that no write has marked, and put back those that one has. The server still does
//! the truncating, with its own checks and errors. Tables that we never saw created stay listed.
//!
//! Heap says what was written, whoever called it: it counts each row in the transaction's
//! statistics. Where those may lack a table, we ask the size of each one's file instead.

mod registry;

use std::cell::{Cell, RefCell};

pub use registry::Counts;
use registry::{Gate, Registry};

use crate::backend::{self, Hold};
use crate::pg::access::pgstat;
use crate::pg::access::xact::{self, TOP_SUBTRANSACTION};
use crate::pg::catalog::temp_tables;
use crate::pg::{Oid, ServerText, UtilityStmt};
use crate::settings;

/// The session's, from its first ON COMMIT DELETE ROWS table on.
#[derive(Default)]
struct TempTables {
    registry: RefCell<Registry>,
    /// Apart from the registry, because invalidations arrive in the middle of catalog lookups.
    changed: RefCell<Changed>,
    /// Since the last truncation, an abort has taken its tables out of the statistics.
    has_lost_counts: Cell<bool>,
}

/// The tables that a commit has skipped although they were written.
#[derive(Default)]
struct Missed(RefCell<Vec<Oid>>);

/// The name of the table that the running command creates ON COMMIT DELETE ROWS.
struct Creating(RefCell<Option<ServerText>>);

/// A commit that has begun to edit the server's list. The server undoes that if it fails.
#[derive(Default)]
struct Committing;

impl Drop for Committing {
    fn drop(&mut self) {
        // A backend that is told to exit can get here from the middle of `pre_commit`.
        if let Ok(mut registry) = backend::of_session::<TempTables>().registry.try_borrow_mut() {
            registry.end_transaction(false);
        }
    }
}

/// The relations whose catalog entries may have changed since we last looked.
enum Changed {
    Some(Vec<Oid>),
    All,
}

impl Default for Changed {
    fn default() -> Self {
        Self::Some(Vec::new())
    }
}

/// Past this, looking at every table is no slower than keeping the list.
const MAX_CHANGED: usize = 4096;

pub fn relation_changed(relation: Option<Oid>) {
    let Some(tables) = backend::find::<TempTables>() else { return };
    match (&mut *tables.changed.borrow_mut(), relation) {
        (Changed::Some(some), Some(relation)) if some.len() < MAX_CHANGED => some.push(relation),
        (changed, _) => *changed = Changed::All,
    }
}

/// Does nothing while there is no table to care about.
fn with_registry<T>(work: impl FnOnce(&mut Registry) -> T) -> Option<T> {
    backend::find::<TempTables>().map(|tables| work(&mut tables.registry.borrow_mut()))
}

pub fn around_utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let name = statement.creates_table_emptied_on_commit();
    let _creating =
        (name.is_some() || backend::has::<Creating>()).then(|| Hold::new(Creating(name.into())));
    run();
    after_write();
}

pub fn relation_created(relation: Oid) {
    let is_expected = backend::find::<Creating>().is_some_and(|creating| {
        let is_it = |name: &mut _| temp_tables::name_of_new(relation).as_ref() == Some(name);
        creating.0.borrow_mut().take_if(is_it).is_some()
    });
    if is_expected {
        pgstat::watch_for_gaps();
        backend::of_session::<TempTables>().registry.borrow_mut().add(relation);
    } else {
        // The OID of a table that is gone may come round again.
        with_registry(|registry| registry.forget(relation));
    }
}

/// Another extension's pre-commit callback can write after ours has run.
#[inline]
pub fn after_write() {
    if backend::has::<Committing>() && xact::subtransaction() == TOP_SUBTRANSACTION {
        with_registry(mark_written);
    }
}

/// Dead rows are truncated too.
pub fn aborted() {
    if let Some(tables) = backend::find::<TempTables>().filter(|_| temp_tables::were_accessed()) {
        tables.has_lost_counts.set(true);
    }
}

fn mark_written(registry: &mut Registry) {
    match pgstat::all_written_tables() {
        Some(written) => written.iter().for_each(|it| registry.mark(it.table)),
        None => registry.mark_those_with_pages(),
    }
}

fn gate(tables: usize) -> Gate {
    let is_on = settings::ENABLED.get()
        && settings::on_commit_threshold().is_some_and(|from| tables >= from);
    is_on.then(|| settings::TABLES.get())
}

pub fn pre_commit() {
    let Some(tables) = backend::find::<TempTables>() else { return };
    backend::of_transaction::<Committing>();
    let registry = &mut *tables.registry.borrow_mut();
    registry.begin_commit();
    if temp_tables::were_accessed() {
        match tables.changed.take() {
            Changed::Some(some) => registry.suspect(some),
            Changed::All => registry.suspect_all(),
        }
        registry.look_up_suspects();
        if tables.has_lost_counts.take() {
            registry.mark_those_with_pages();
        } else {
            mark_written(registry);
        }
        registry.update_list(gate(registry.len()));
    }
}

pub fn committed() {
    with_registry(|registry| {
        registry.end_transaction(true);
        // Only such a callback that calls heap by itself leaves any.
        if temp_tables::were_accessed() {
            let written = pgstat::written_tables().into_iter().map(|it| it.table);
            for table in written.filter(|&table| registry.mark_if_skipped(table)) {
                backend::of_session::<Missed>().0.borrow_mut().push(table);
            }
        }
        pgstat::forget_gaps();
    });
}

#[inline]
pub fn has_missed_tables() -> bool {
    backend::has::<Missed>()
}

/// Call before any query or command. Rows that machine code has added since are left to its commit.
pub fn truncate_missed_tables() {
    if has_missed_tables() && xact::in_transaction() && xact::subtransaction() == TOP_SUBTRANSACTION
    {
        let missed = backend::take::<Missed>(|_| true).into_iter().flat_map(|it| it.0.take());
        let written = pgstat::written_tables();
        let is_due =
            |&table: &Oid| temp_tables::exists(table) && written.iter().all(|it| it.table != table);
        missed.filter(is_due).for_each(temp_tables::truncate);
    }
}

/// For the view.
pub fn counts() -> Counts {
    with_registry(|registry| registry.counts()).unwrap_or_default()
}
