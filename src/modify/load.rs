//! One writer on one table.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_INVALID_TRANSACTION_STATE;

use super::binding::{self, Binding};

use super::{FlushCallback, Target, Totals, Writer};
use crate::memory;

use crate::pg::sys::elog;
use crate::pg::{BulkInsertState, InsertOptions, OldRow, Participant, Relation, Slot};
use crate::settings;

/// 64 pages of wide rows. A larger batch would fall out of the processor's cache.
const MAX_BATCH_SIZE: usize = 512 * 1024;

/// What the loads of one statement share.
pub(crate) struct Resources {
    pub bulk_state: BulkInsertState,
    pub(super) batch_size: usize,
    /// The memory of all the statement's writers at which some must be flushed. It leaves room
    /// for the step by which one of them grows.
    pub memory_limit: usize,
}

impl Resources {
    pub fn new() -> Rc<Self> {
        Self::share(1, Participant::Alone)
    }

    /// For one of `processes` that divide `bulkheap.buffer_size` between them.
    pub fn share(processes: usize, participant: Participant) -> Rc<Self> {
        Self::within(settings::buffer_size() / processes, participant)
    }

    pub(super) fn for_batches_of(size: usize) -> Rc<Self> {
        Self::within(4 * size, Participant::Alone)
    }

    fn within(budget: usize, participant: Participant) -> Rc<Self> {
        let batch_size = (budget / 4).min(MAX_BATCH_SIZE);
        Rc::new(Self {
            bulk_state: BulkInsertState::new(batch_size / 2, participant),
            batch_size,
            memory_limit: budget - 2 * batch_size,
        })
    }

    /// Whether new pages may go straight to the table's file.
    pub fn may_bypass_buffers(&self, table: Relation<'_>, options: InsertOptions) -> bool {
        self.bulk_state.private_pages > 0 && !options.is_frozen() && table.may_bypass_buffers()
    }
}

/// What a [`Target`] is made of.
pub(super) struct State {
    pub binding: Rc<Binding>,
    pub options: InsertOptions,
    pub resources: Rc<Resources>,
    pub totals: Totals,
    /// A row could not be deleted, and no flush has ended since.
    pub has_refused: bool,
}

impl State {
    pub fn new(table: Relation<'_>, options: InsertOptions, resources: Rc<Resources>) -> Self {
        let binding = Rc::new(Binding::new(table, options));
        Self { binding, options, resources, totals: Totals::default(), has_refused: false }
    }

    #[inline]
    pub fn target<'a>(
        &'a mut self,
        table: Relation<'a>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) -> Target<'a> {
        assert!(table.oid() == self.binding.table, "a load writes to one table");
        Target { table, load: self, on_flush }
    }

    fn checked_target<'a>(
        &'a mut self,
        table: Relation<'a>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) -> Target<'a> {
        self.binding.check_table(table);
        self.target(table, on_flush)
    }
}

/// A bulk write to one table, from `begin` to `end`.
///
/// It keeps no reference to the table, so it can outlive the opening of it. Each call takes the
/// table again, and the callback for any rows that the call stores. A call raises an error if it
/// gets another table, a row of another type, or comes in another subtransaction than `begin`.
pub struct Load<W: ?Sized = dyn Writer> {
    pub(super) state: State,
    writer: Box<W>,
}

impl Load {
    /// Starts a load with the writer `W`.
    pub fn begin<W: Writer + 'static>(table: Relation<'_>, options: InsertOptions) -> Self {
        if options.is_frozen() && !table.has_own_storage() {
            binding::refuse(
                ERRCODE_INVALID_TRANSACTION_STATE,
                "rows can be frozen only in storage that the current subtransaction created",
            );
        }
        Self::within::<W>(table, options, Resources::new())
    }

    pub(super) fn within<W: Writer + 'static>(
        table: Relation<'_>,
        options: InsertOptions,
        resources: Rc<Resources>,
    ) -> Self {
        // Another extension's copy of this crate has no `_PG_init`.
        memory::on_failure(elog::raise_out_of_memory);
        let mut state = State::new(table, options, resources);
        Self { writer: Box::new(W::begin(&state.target(table, None))), state }
    }
}

impl<W: Writer + ?Sized> Load<W> {
    /// Takes a row of the table's type. It is stored now or later.
    pub fn insert<'a>(
        &'a mut self,
        table: Relation<'a>,
        row: &mut Slot<'_>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.state.binding.check_row(row);
        self.writer.insert(&mut self.state.checked_target(table, on_flush), row);
    }

    /// Replaces a row at once, unless it has changed meanwhile.
    pub fn update<'a>(
        &'a mut self,
        table: Relation<'a>,
        old: OldRow<'_>,
        row: &mut Slot<'_>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.state.binding.check_row(row);
        self.writer.update(&mut self.state.checked_target(table, on_flush), old, row);
    }

    /// Takes a row of the table, which is deleted now or later. See [`Writer::delete`].
    pub fn delete<'a>(
        &'a mut self,
        table: Relation<'a>,
        old: OldRow<'_>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.writer.delete(&mut self.state.checked_target(table, on_flush), old);
    }

    /// Stores a row at once, and kills it again unless the callback claims its keys.
    pub fn insert_speculative<'a>(
        &'a mut self,
        table: Relation<'a>,
        row: &mut Slot<'_>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.state.binding.check_row(row);
        self.writer.insert_speculative(&mut self.state.checked_target(table, on_flush), row);
    }

    /// Stores every row taken so far.
    pub fn flush<'a>(
        &'a mut self,
        table: Relation<'a>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        let target = &mut self.state.checked_target(table, on_flush);
        self.writer.flush(target);
        target.load.has_refused = false;
    }

    /// Bytes of memory that the writer holds.
    #[inline]
    pub fn memory(&self) -> usize {
        self.writer.memory()
    }

    /// What has been stored so far.
    #[inline]
    pub fn totals(&self) -> Totals {
        self.state.totals
    }

    /// Stores what is left, and returns what the load stored in all.
    pub fn end(mut self, table: Relation<'_>, on_flush: Option<&mut dyn FlushCallback>) -> Totals {
        let on_flush = on_flush.map(|callback| callback as &mut dyn FlushCallback);
        self.writer.end(&mut self.state.checked_target(table, on_flush));
        table.finish_bulk_insert(self.state.options);
        self.state.totals
    }
}
