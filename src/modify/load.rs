//! One writer on one table.

use std::rc::Rc;

use super::{Chosen, FlushCallback, Pages, Target, Totals, Writer};
use crate::pg::{InsertOptions, Oid, Relation, Slot, Team, Workspace};
use crate::settings::{self, WriterKind};

/// 64 pages of wide rows. A larger batch would fall out of the processor's cache.
const MAX_BATCH_SIZE: usize = 512 * 1024;

/// What the loads of one statement share.
pub(crate) struct Resources {
    pub workspace: Workspace,
    pub(super) batch_size: usize,
    /// The memory of all the statement's writers at which some must be flushed. It leaves room
    /// for the step by which one of them grows.
    pub memory_limit: usize,
}

impl Resources {
    pub fn new() -> Rc<Self> {
        Self::share(1, None)
    }

    /// For one of `processes` that divide `bulkheap.buffer_size` between them.
    pub fn share(processes: usize, team: Option<Team>) -> Rc<Self> {
        let budget = settings::buffer_size() / processes;
        let batch_size = (budget / 4).min(MAX_BATCH_SIZE);
        Rc::new(Self {
            workspace: Workspace::new(batch_size / 2, team),
            batch_size,
            memory_limit: budget - 2 * batch_size,
        })
    }
}

/// A bulk write to one table, from `begin` to `end`.
///
/// It keeps no reference to the table, so it can outlive the opening of it. Each call takes the
/// table again, and the callback for any rows that the call stores.
pub struct Load<W: ?Sized = dyn Writer> {
    state: State,
    writer: Box<W>,
}

struct State {
    table: Oid,
    options: InsertOptions,
    resources: Rc<Resources>,
    totals: Totals,
}

impl State {
    fn new(table: Relation<'_>, options: InsertOptions, resources: Rc<Resources>) -> Self {
        Self { table: table.oid(), options, resources, totals: Totals::default() }
    }

    #[inline]
    fn target<'a>(
        &'a mut self,
        table: Relation<'a>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) -> Target<'a> {
        assert!(table.oid() == self.table, "a load writes to one table");
        let Self { options, resources, totals, .. } = self;
        Target { table, options: *options, resources, totals, on_flush }
    }
}

impl Load {
    /// Starts a load with the writer `W`.
    pub fn begin<W: Writer + 'static>(table: Relation<'_>, options: InsertOptions) -> Self {
        let mut state = State::new(table, options, Resources::new());
        Self { writer: Box::new(W::begin(&state.target(table, None))), state }
    }
}

impl Load<Chosen> {
    /// Starts one of a statement's loads, with the writer that a setting names.
    pub(crate) fn of_kind(
        kind: WriterKind,
        table: Relation<'_>,
        options: InsertOptions,
        resources: Rc<Resources>,
    ) -> Self {
        let mut state = State::new(table, options, resources);
        Self { writer: Box::new(Chosen::new(kind, &state.target(table, None))), state }
    }
}

impl Load<Pages> {
    /// Starts one process's part in a parallel load.
    pub(crate) fn of_pages(
        table: Relation<'_>,
        options: InsertOptions,
        resources: Rc<Resources>,
    ) -> Self {
        let mut state = State::new(table, options, resources);
        Self { writer: Box::new(Pages::begin(&state.target(table, None))), state }
    }

    /// Has heap store a row at once.
    pub(crate) fn insert_through_heap(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.writer.insert_through_heap(&mut self.state.target(table, None), row);
    }

    /// Takes a row, unless it needs TOAST.
    #[inline]
    pub(crate) fn try_insert(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        self.writer.try_insert(&mut self.state.target(table, None), row)
    }
}

impl<W: Writer + ?Sized> Load<W> {
    /// Takes a row of the table's type. It is stored now or later.
    #[inline]
    pub fn insert<'a>(
        &'a mut self,
        table: Relation<'a>,
        row: &mut Slot<'_>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.writer.insert(&mut self.state.target(table, on_flush), row);
    }

    /// Stores a row at once, whatever the writer. Only for rows before the first `insert`.
    pub(crate) fn insert_unbatched(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.state.target(table, None).write_row(row);
    }

    /// Stores every row taken so far.
    pub fn flush<'a>(
        &'a mut self,
        table: Relation<'a>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.writer.flush(&mut self.state.target(table, on_flush));
    }

    /// Bytes of memory that the writer holds.
    #[inline]
    pub fn memory(&self) -> usize {
        self.writer.memory()
    }

    pub(crate) fn table(&self) -> Oid {
        self.state.table
    }

    /// What has been stored so far.
    #[inline]
    pub fn totals(&self) -> Totals {
        self.state.totals
    }

    /// Stores what is left, and returns what the load stored in all.
    pub fn end(mut self, table: Relation<'_>, on_flush: Option<&mut dyn FlushCallback>) -> Totals {
        let on_flush = on_flush.map(|callback| callback as &mut dyn FlushCallback);
        self.writer.end(&mut self.state.target(table, on_flush));
        self.state.totals
    }
}
