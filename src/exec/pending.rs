//! Rows that are not stored yet, and code that should see them.
//!
//! Triggers and functions can run any code, and casts, domains and operator classes run some that no
//! plan shows. But such code reads a table only by starting a query or a command, and every load
//! registers here to hear of those. Its rows are stored first, and it holds back no more. Where they
//! cannot be stored, both the reader and the load fail.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashSet;
use std::marker::PhantomData;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_IN_USE;

use crate::backend::{self, Hold};
use crate::decide::{self, Kind, Reason, Scans};
use crate::pg::nodes::utility::AnyUtilityStmt;
use crate::pg::sys::elog::ContextDepth;
use crate::pg::{Error, InsertOptions, Oid, QueryDesc, Relation, catalog, xact};

/// What a load has taken, and the table and its indexes do not show yet.
pub trait PendingRows {
    fn is_empty(&self) -> bool;
    /// Makes the table what stock would have made it by now. Runs inside the reader.
    fn store(&mut self);
    /// Stores the rows that must precede a write to any table. Returns whether there were any.
    fn before_other_write(&mut self) -> bool {
        false
    }
    /// Whether what `store` does stays when the subtransaction that it ran in is rolled back.
    fn outlasts_subtransactions(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unread,
    /// Or a function has started that could read the table from a subtransaction.
    Read,
    /// A reader was refused. It may have caught that error, and gone on to a wrong answer.
    Failed,
}

pub struct Pending<R: ?Sized> {
    table: Oid,
    /// Those that have been written to. An inheritance child, or a partition that is being detached,
    /// names no parent.
    partitions: RefCell<HashSet<Oid>>,
    /// `None` if every snapshot sees the rows.
    options: Option<InsertOptions>,
    subtransaction: u32,
    state: Cell<State>,
    reason: OnceCell<Reason>,
    /// Whatever runs above this is code that the load has called.
    depth: ContextDepth,
    rows: RefCell<R>,
}

/// A load that hears of readers, with the id of its scope.
struct Listed(Rc<Pending<dyn PendingRows>>, u64);

/// No load that borrows for `'q` is listed once its scope has ended, even if it was leaked. A scope
/// gets an id with its first load.
pub struct Scope<'q>(Cell<Option<u64>>, PhantomData<Cell<&'q ()>>);

impl Scope<'static> {
    /// For loads that borrow nothing, and outlast the call that begins them.
    pub fn unlimited() -> Self {
        Self(Cell::new(None), PhantomData)
    }
}

#[inline]
pub fn scope<'q, T>(work: impl FnOnce(&Scope<'q>) -> T) -> T {
    let scope = Scope(Cell::new(None), PhantomData);
    scopeguard::defer!(_ = scope.0.get().map(|id| backend::take(|load: &Listed| load.1 == id)));
    work(&scope)
}

/// A load's rows, which are listed no longer than this lives.
pub struct Registered<R>(Rc<Pending<R>>, Option<Hold>);

impl<R: PendingRows> Registered<R> {
    /// For rows that the current subtransaction adds to `table` or its partitions. Without
    /// `options` they are frozen.
    pub fn new<'q>(
        scope: &Scope<'q>,
        table: Relation<'_>,
        options: Option<InsertOptions>,
        rows: R,
    ) -> Self
    where
        R: 'q,
    {
        let pending = Rc::new(Pending {
            table: table.oid(),
            partitions: RefCell::default(),
            options,
            subtransaction: xact::subtransaction(),
            state: Cell::new(State::Unread),
            reason: OnceCell::new(),
            depth: ContextDepth::here(),
            rows: RefCell::new(rows),
        });
        let listed: Rc<Pending<dyn PendingRows + 'q>> = pending.clone();
        static SCOPES: AtomicU64 = AtomicU64::new(0);
        let id = scope.0.get().unwrap_or_else(|| SCOPES.fetch_add(1, Relaxed));
        scope.0.set(Some(id));
        #[allow(unsafe_code)]
        // SAFETY: only the lifetime changes. Either that is `'static`, or the scope takes the load off
        // the list before it ends. A reader's copy is gone by then, since readers run inside the scope.
        let listed: Rc<Pending<dyn PendingRows>> = unsafe { std::mem::transmute(listed) };
        Self(pending, Some(Hold::new(Listed(listed, id))))
    }

    /// For code that works on the rows too, and ends before this does.
    pub fn share(&self) -> Rc<Pending<R>> {
        self.0.clone()
    }

    /// For a load that will hold back no more rows, or whose rows no reader can see.
    pub fn unlist(&mut self) {
        self.1 = None;
    }
}

impl<R> Deref for Registered<R> {
    type Target = Pending<R>;

    fn deref(&self) -> &Pending<R> {
        &self.0
    }
}

impl<R: PendingRows + ?Sized> Pending<R> {
    /// Whether any code has read the table. If so, the load must store each row at once.
    #[inline]
    pub fn was_read(&self) -> bool {
        match self.state.get() {
            State::Unread => false,
            State::Read => true,
            State::Failed => self.refuse(),
        }
    }

    /// Why it [was read](Self::was_read).
    pub fn reason(&self) -> Option<Reason> {
        self.was_read().then(|| self.reason.get().cloned())?
    }

    pub fn add_partition(&self, partition: Oid) {
        self.partitions.borrow_mut().insert(partition);
    }

    /// Whether a call further up the stack is working on the rows.
    pub fn is_busy(&self) -> bool {
        self.rows.try_borrow_mut().is_err()
    }

    /// Works on the rows. Code that reads the table from inside `work` is refused.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut R) -> T) -> T {
        work(&mut self.rows.borrow_mut())
    }

    fn shares_rows_with(&self, relation: Oid) -> bool {
        relation == self.table
            || catalog::ancestors_of(self.table).contains(&relation)
            || self.partitions.borrow().contains(&relation)
            || catalog::ancestors_of(relation).contains(&self.table)
    }

    fn is_seen_by(&self, query: QueryDesc<'_>) -> bool {
        // A worker runs functions of which we hear nothing, and may take a snapshot of its own.
        let in_workers = query.may_use_workers()
            && self.options.is_none_or(InsertOptions::is_of_earlier_command)
            && decide::may_run_user_code(query);
        // A write meets the rows in unique checks, whatever its snapshot.
        let is_visible = query.writes() || self.options.is_none_or(|rows| query.sees(rows));
        in_workers || (is_visible && query.relations().any(|table| self.shares_rows_with(table)))
    }

    fn is_in_own_subtransaction(&self) -> bool {
        self.subtransaction == xact::subtransaction()
    }

    /// Stores the rows while that is still possible, for code that may start a subtransaction and
    /// read the table there.
    fn forestall(&self, function: Option<Oid>) {
        let is_at_risk = self.state.get() == State::Unread
            && self.is_in_own_subtransaction()
            && self.rows.try_borrow().is_ok_and(|rows| !rows.outlasts_subtransactions());
        if is_at_risk {
            self.reason.get_or_init(|| decide::subtransaction_in(function));
            self.store_for_reader();
        }
    }

    fn store_for_reader(&self) {
        self.reason.get_or_init(|| Kind::TableRead.because_of(self.depth.callee()));
        let is_ready = self.state.get() != State::Failed
            && match self.rows.try_borrow_mut() {
                Ok(rows) if rows.is_empty() => true,
                Ok(mut rows)
                    if self.is_in_own_subtransaction() || rows.outlasts_subtransactions() =>
                {
                    // The reader may catch an error that leaves the work half done.
                    scopeguard::defer_on_unwind!(self.state.set(State::Failed));
                    self.state.set(State::Read);
                    rows.store();
                    self.was_read()
                }
                // They would be lost if the reader's subtransaction rolled back, or are half stored.
                _ => false,
            };
        if !is_ready {
            self.refuse();
        }
        if self.state.get() == State::Unread {
            self.state.set(State::Read);
        }
    }

    #[cold]
    fn refuse(&self) -> ! {
        self.state.set(State::Failed);
        Error::new(
            ERRCODE_OBJECT_IN_USE,
            "cannot read a table here while bulkheap holds rows for it",
        )
        .detail(
            "Machine code that a load calls has used its table from a subtransaction or an index.",
        )
        .hint("Set bulkheap.enabled to off for this statement.")
        .raise()
    }
}

/// Whether there is any load to tell of a reader.
#[inline]
pub fn is_watching() -> bool {
    backend::has::<Listed>()
}

/// Returns whether any rows were waiting.
fn store_where(is_read: impl Fn(&Pending<dyn PendingRows>) -> bool) -> bool {
    let mut has_stored = false;
    // Storing can start and end other loads.
    for load in backend::all::<Listed>() {
        if is_read(&load.0) {
            has_stored |= load.0.rows.try_borrow().is_ok_and(|rows| !rows.is_empty());
            load.0.store_for_reader();
        }
    }
    has_stored
}

/// Call before a query starts, and before each fetch from it.
pub fn before_query(query: QueryDesc<'_>) {
    let mut has_stored = store_where(|load| load.is_seen_by(query));
    has_stored |= query.writes() && before_other_write();
    // TOAST values take the current command id, and a command cannot delete its own.
    if has_stored && query.writes() {
        xact::start_next_command();
    }
}

/// A load that is busy, or in another subtransaction, has stored its rows for the function that
/// has led here, unless that is known to write nothing.
fn before_other_write() -> bool {
    let store = |load: &Rc<Listed>| {
        let rows = load.0.rows.try_borrow_mut().ok().filter(|_| load.0.is_in_own_subtransaction());
        rows.is_some_and(|mut rows| {
            // The writer may catch an error that leaves the work half done.
            scopeguard::defer_on_unwind!(load.0.state.set(State::Failed));
            rows.before_other_write()
        })
    };
    backend::all::<Listed>().iter().filter(|load| store(load)).count() > 0
}

/// An expression of this transaction's may write a message for logical decoding, at any time.
#[derive(Default)]
struct Emitter;

pub fn before_messages() {
    backend::of_transaction::<Emitter>();
    before_other_write();
}

#[inline]
pub fn may_emit_messages() -> bool {
    backend::has::<Emitter>()
}

fn forestall_all(function: Option<Oid>) {
    backend::all::<Listed>().iter().for_each(|load| load.0.forestall(function));
}

/// Call before a function runs, at least if it may start a subtransaction.
pub fn before_function(function: Oid) {
    if backend::has::<Listed>() && decide::may_use_tables_in_subtransaction(function) {
        forestall_all(Some(function));
    }
}

/// Call before reading a table in some other way.
pub fn before_scan(table: Oid) {
    store_where(|load| load.shares_rows_with(table));
}

/// Call before a command that is not a query.
pub fn before_utility(statement: AnyUtilityStmt<'_>) {
    let scans = Scans::of(statement);
    if let Scans::InSubtransaction = scans {
        forestall_all(None);
    }
    before_other_write();
    store_where(|load| match scans {
        Scans::Nothing | Scans::InSubtransaction => false,
        Scans::Table(table) => load.shares_rows_with(table),
        Scans::AnyTable => true,
    });
}
