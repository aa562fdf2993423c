//! A command's load, whose rows come from the executor and have had their type checked.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_INTERNAL_ERROR;

use super::load::State;
use super::registry::Chosen;
use super::{Batch, FlushCallback, Resources, Single, Target, Totals, Writer, WriterId, binding};
use crate::page::Rows;
use crate::pg::{InsertOptions, Oid, OldRow, Relation, Slot};

pub(crate) struct ChosenLoad {
    state: State,
    writer: Chosen,
    /// Any writer but `pages` is held to storing just so many rows.
    taken: u64,
    /// Rows that the writer gets only with the next flush.
    held: Option<Batch>,
}

impl ChosenLoad {
    pub fn begin(
        writer: WriterId,
        table: Relation<'_>,
        options: InsertOptions,
        resources: Rc<Resources>,
    ) -> Self {
        let mut state = State::new(table, options, resources);
        Self { writer: writer.begin(&state.target(table, None)), state, taken: 0, held: None }
    }

    #[inline(always)]
    pub fn insert<'a>(
        &'a mut self,
        table: Relation<'a>,
        row: &mut Slot<'_>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.taken += 1;
        let target = &mut self.state.target(table, on_flush);
        match &mut self.writer {
            Chosen::Pages(pages) => pages.take(target, row),
            Chosen::Other(writer) => writer.insert(target, row),
        }
    }

    /// Takes so many encoded rows. Returns false if its writer is not `pages`.
    pub fn insert_encoded(&mut self, table: Relation<'_>, rows: Rows<'_>, count: u64) -> bool {
        let Chosen::Pages(pages) = &mut self.writer else { return false };
        self.taken += count;
        pages.take_encoded(&mut self.state.target(table, None), rows);
        true
    }

    /// For a worker. Returns false if the row needs TOAST, or its writer is not `pages`.
    #[inline(always)]
    pub fn insert_unless_large(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        let Chosen::Pages(pages) = &mut self.writer else { return false };
        let is_taken = pages.take_unless_large(&mut self.state.target(table, None), row);
        self.taken += u64::from(is_taken);
        is_taken
    }

    /// Stores a row at once, as an INSERT would. No row may be buffered.
    #[inline]
    pub fn insert_singly<'a>(
        &'a mut self,
        table: Relation<'a>,
        row: &mut Slot<'_>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        self.taken += 1;
        self.state.target(table, on_flush).store_plainly(row);
    }

    /// Takes a row, and stores none. Only this or a flush may follow.
    #[inline]
    pub fn hold(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.taken += 1;
        let is_buffered = match &mut self.writer {
            Chosen::Pages(pages) if self.held.is_none() => pages.try_to_buffer(row),
            _ => false,
        };
        if !is_buffered {
            self.held.get_or_insert_with(|| Batch::new(&self.state.target(table, None))).push(row);
        }
    }

    /// Returns whether the writer has replaced the row.
    #[inline]
    pub fn update<'a>(
        &'a mut self,
        table: Relation<'a>,
        old: OldRow<'_>,
        row: &mut Slot<'_>,
        on_flush: &'a mut dyn FlushCallback,
    ) -> bool {
        self.at_once(table, on_flush, |writer, target| match writer {
            Chosen::Pages(_) => _ = target.store_new_version(old, row),
            Chosen::Other(writer) => writer.update(target, old, row),
        })
    }

    /// Deletes rows until one has changed meanwhile, and returns how many.
    #[inline]
    pub fn delete_all<'a, 'r>(
        &'a mut self,
        table: Relation<'a>,
        rows: impl Iterator<Item = OldRow<'r>>,
        on_flush: &'a mut dyn FlushCallback,
    ) -> usize {
        let target = &mut self.state.target(table, Some(on_flush));
        match &mut self.writer {
            Chosen::Pages(pages) => rows.for_each(|old| pages.delete(target, old)),
            Chosen::Other(writer) => rows.for_each(|old| writer.delete(target, old)),
        }
        self.writer.any().flush(target);
        target.load.has_refused = false;
        let before = std::mem::replace(&mut self.taken, target.load.totals.rows);
        (self.taken - before) as usize
    }

    /// Returns whether the row is stored, and stays.
    #[inline]
    pub fn insert_speculative<'a>(
        &'a mut self,
        table: Relation<'a>,
        row: &mut Slot<'_>,
        on_flush: &'a mut dyn FlushCallback,
    ) -> bool {
        self.at_once(table, on_flush, |writer, target| match writer {
            Chosen::Pages(_) => _ = target.store_speculative_row(row),
            Chosen::Other(writer) => writer.insert_speculative(target, row),
        })
    }

    #[inline]
    fn at_once<'a>(
        &'a mut self,
        table: Relation<'a>,
        on_flush: &'a mut dyn FlushCallback,
        store: impl FnOnce(&mut Chosen, &mut Target<'_>),
    ) -> bool {
        let target = &mut self.state.target(table, Some(on_flush));
        store(&mut self.writer, target);
        let is_stored = target.load.totals.rows > self.taken;
        self.taken += u64::from(is_stored);
        is_stored
    }

    /// Stores a row at once, as the server would. Only for rows before the first `insert`.
    pub fn insert_unbatched(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.taken += 1;
        self.state.target(table, None).store_row(row);
    }

    pub fn flush<'a>(
        &'a mut self,
        table: Relation<'a>,
        on_flush: Option<&'a mut dyn FlushCallback>,
    ) {
        let target = &mut self.state.target(table, on_flush.map(|callback| callback as _));
        if let Some(mut held) = self.held.take() {
            held.rows().for_each(|mut row| self.writer.any().insert(target, &mut row));
        }
        self.writer.any().flush(target);
        self.check_all_stored();
    }

    fn check_all_stored(&self) {
        if self.needs_end() && self.taken != self.state.totals.rows {
            binding::refuse(
                ERRCODE_INTERNAL_ERROR,
                "the writer has not stored the rows that it took",
            );
        }
    }

    /// Whether [`Self::end`] has anything to do once the load is flushed.
    pub fn needs_end(&self) -> bool {
        !matches!(self.writer, Chosen::Pages(_))
    }

    /// Call once, after a flush, and take no row afterwards.
    pub fn end<'a>(&'a mut self, table: Relation<'a>, on_flush: Option<&'a mut dyn FlushCallback>) {
        if let Chosen::Other(writer) = &mut self.writer {
            let target = &mut self.state.target(table, on_flush.map(|callback| callback as _));
            std::mem::replace(writer, Box::new(Single)).end(target);
        }
        self.check_all_stored();
    }

    /// More than 0 while any row waits, and 0 after a flush.
    #[inline]
    pub fn memory(&self) -> usize {
        match &self.writer {
            Chosen::Pages(pages) => pages.memory() + self.held.as_ref().map_or(0, Batch::memory),
            _ if self.taken == self.state.totals.rows => 0,
            Chosen::Other(writer) => writer.memory().max(1),
        }
    }

    pub fn table(&self) -> Oid {
        self.state.binding.table
    }

    #[inline]
    pub fn totals(&self) -> Totals {
        self.state.totals
    }
}
