//! Rows held between calls to the access method.
//!
//! A callback may hold a row back only if its caller will not use the row's TID. Held rows are
//! stored before anything that could see them touches their table, and before their subtransaction
//! ends.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_IN_USE;

use crate::backend;
use crate::decide::{self, Allowed};
use crate::exec::pending::Scope;
use crate::exec::{Batching, Inserter};
use crate::modify::WriterId;
use crate::pg::{Error, InsertOptions, Oid, Relation, Slot, xact};
use crate::stats::{Command, Tracker};

/// A table's OID and a command id: a function that one COPY calls can run another, into the same
/// table.
type Key = (u32, u32);

/// One load. Its subtransaction owns it.
pub struct Held {
    key: Key,
    subtransaction: u32,
    is_read_directly: bool,
    /// Borrowed while rows are being stored, which calls the access method too.
    inserter: RefCell<Option<Inserter<'static>>>,
}

#[derive(Default)]
struct ByTable(RefCell<BTreeMap<Key, Weak<Held>>>);

/// How a command holds rows.
pub struct Holding {
    pub command: Command,
    pub batching: Batching,
    /// The command may go on to read the table with no query. Other readers are heard of through
    /// [`pending`](crate::exec::pending).
    pub is_read_directly: bool,
}

impl Holding {
    pub fn new(command: Command, options: InsertOptions) -> Self {
        let batching = Batching::new(WriterId::of_setting(), options);
        Self { command, batching, is_read_directly: false }
    }

    /// Starts holding rows for a table, or just counting them unless that is `allowed`.
    pub fn begin(self, table: Relation<'_>, allowed: Allowed) -> Rc<Held> {
        let options = self.batching.options;
        let key = (table.oid().to_u32(), options.command_id());
        let tracker = Tracker::begin(table.public_oid(), self.command, None);
        let allowed = decide::storable(table, options).and(allowed);
        let held = backend::keep(Held {
            key,
            subtransaction: xact::subtransaction(),
            is_read_directly: self.is_read_directly,
            inserter: Some(Inserter::of_table(
                &Scope::unlimited(),
                tracker,
                table,
                self.batching,
                allowed,
            ))
            .into(),
        });
        backend::of_transaction::<ByTable>().0.borrow_mut().insert(key, Rc::downgrade(&held));
        held
    }
}

/// The load of one command.
#[inline]
pub fn find(table: Relation<'_>, options: InsertOptions) -> Option<Rc<Held>> {
    let key = (table.oid().to_u32(), options.command_id());
    backend::find::<ByTable>()?.0.borrow().get(&key)?.upgrade()
}

/// Call before anything reads or changes a table's storage.
#[inline]
pub fn before_access(table: Relation<'_>) {
    let Some(by_table) = backend::find::<ByTable>() else { return };
    let table = table.oid().to_u32();
    let loads: Vec<_> = (by_table.0.borrow().range((table, 0)..=(table, u32::MAX)))
        .filter_map(|(_, held)| held.upgrade().filter(|held| held.is_read_directly))
        .collect();
    loads.iter().for_each(|held| held.flush());
}

/// Whether any rows are held for the table.
pub fn has_rows(table: Oid) -> bool {
    let has_rows = |held: &Held| held.with(|inserter| inserter.has_rows()) != Some(false);
    backend::all::<Held>().iter().any(|held| held.key.0 == table.to_u32() && has_rows(held))
}

/// Stores a table's held rows and reports its load.
pub fn finish(table: Relation<'_>) {
    let (table, current) = (table.oid().to_u32(), xact::subtransaction());
    finish_where(|held| held.key.0 == table && held.subtransaction == current);
}

/// Stores the held rows of every load that began in `subtransaction` or within it, and reports them.
pub fn finish_since(subtransaction: u32) {
    finish_where(|held| held.subtransaction >= subtransaction);
}

fn finish_where(is_ended: impl Fn(&Held) -> bool) {
    let Some(by_table) = backend::find::<ByTable>() else { return };
    for held in backend::take(|held: &Held| is_ended(held) && held.inserter.try_borrow().is_ok()) {
        held.flush();
        by_table.0.borrow_mut().remove(&held.key);
        held.inserter.take().into_iter().for_each(|inserter| inserter.finish().publish());
    }
}

impl Held {
    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce(&mut Inserter<'static>) -> T) -> Option<T> {
        self.inserter.try_borrow_mut().ok()?.as_mut().map(work)
    }

    /// Returns false to leave the row to heap.
    #[inline]
    pub fn insert(&self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        self.check_subtransaction();
        self.with(|inserter| inserter.insert(table, row)) == Some(true)
    }

    pub fn flush(&self) {
        if self.with(|inserter| inserter.has_rows()) == Some(true) {
            self.check_subtransaction();
            self.with(Inserter::flush);
        }
    }

    /// Unless it is still `allowed`, stores the held rows and holds no more. Once it has, it does not ask.
    #[inline]
    pub fn stop_unless(&self, allowed: impl FnOnce() -> Allowed) {
        if self.with(|inserter| inserter.is_stopped()) == Some(false)
            && let Err(reason) = allowed()
        {
            self.with(|inserter| inserter.stop(reason));
        }
    }

    /// Rows stored in a later subtransaction would be lost if that one rolled back. Those who
    /// hold rows flush them before one can start, so this is only a last defence.
    #[inline]
    fn check_subtransaction(&self) {
        if self.subtransaction != xact::subtransaction() {
            let message =
                "cannot access a table in a subtransaction while bulkheap holds rows for it";
            Error::new(ERRCODE_OBJECT_IN_USE, message)
                .detail("Setting bulkheap.enabled to off stops rows from being held.")
                .raise();
        }
    }
}
