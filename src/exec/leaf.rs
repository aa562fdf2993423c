//! Storing rows in one table or partition, and the steps that follow, in the server's order.
//!
//! With a batched index, the steps that depend on its entries wait for a merge. All others follow
//! each row as it is stored.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::decide::order::{Claims, Order};
use crate::decide::{Decided, Reason, Returning, TableDecision};
use crate::index::{Deferred, Due, Spool};
use crate::memory;
use crate::modify::{ChosenLoad, FlushCallback, WrittenRow};
use crate::pg::executor::result_rel_info::LateReturning;
use crate::pg::executor::triggers::TriggersByPlace;
use crate::pg::{
    ErrorContext, Events, Lines, Recheck, Relation, ResultRelInfo, Slot, Tid, open, xact,
};
use crate::stats::{Phase, PhaseCell};

pub struct Leaf<'q> {
    pub load: ChosenLoad,
    /// `None` for a table whose rows need nothing once they are stored.
    after: Option<Box<AfterStoring<'q>>>,
    has_work_after_storing: bool,
    pub order: Order,
    /// Whether its rows must have had all their steps before a MERGE changes another row.
    pub holds_up_changes: bool,
    /// What each row takes until a merge. 0 if it needs none.
    pub spooled_row_size: usize,
    /// The load's memory and pages, as its statement last counted them.
    pub counted: (usize, u64),
}

struct AfterStoring<'q> {
    decided: Decided<'q>,
    decision: Rc<TableDecision>,
    triggers: Triggers<'q>,
    /// Of the rows that have not had all their steps.
    lines: Lines<'q>,
    spool: Option<Spool<'q>>,
    claims: Claims,
    index_reason: Option<Reason>,
    /// Where the rows lie that are stored, and that RETURNING has yet to read.
    unreturned: Option<(LateReturning<'q>, VecDeque<Tid>)>,
}

/// A table's AFTER ROW triggers and transition table. Foreign keys are among the triggers.
struct Triggers<'q> {
    table: ResultRelInfo<'q>,
    has_any: bool,
    /// `None` if queuing them needs the row itself.
    by_place: Option<TriggersByPlace<'q>>,
    /// Stored rows whose triggers wait for earlier rows of other partitions.
    waiting: Option<VecDeque<(Tid, Recheck)>>,
    /// Theirs, if a WHEN clause could fail.
    lines: Lines<'q>,
}

impl Triggers<'_> {
    #[inline]
    fn queue(&mut self, row: &mut WrittenRow<'_>, recheck: Recheck) {
        match &mut self.waiting {
            _ if !self.has_any => {}
            Some(waiting) => {
                memory::push_back(waiting, (row.tid(), recheck));
                self.lines.push();
            }
            None => match self.by_place {
                Some(triggers) => triggers.queue(row.tid(), recheck),
                None => self.table.queue_after_row_triggers(&mut row.slot(), recheck),
            },
        }
    }

    /// The steps of `ExecInsert` after a row's index entries.
    #[inline]
    fn finish_row(&mut self, row: &mut Slot<'_>, recheck: Recheck) {
        self.queue(&mut WrittenRow::inserted(row.reborrow()), recheck);
        self.table.check_view_options(row);
    }
}

impl FlushCallback for AfterStoring<'_> {
    fn row_written(&mut self, written: &mut WrittenRow<'_>) {
        let (table, lines) = (self.triggers.table, &mut self.lines);
        self.unreturned.iter_mut().for_each(|(_, all)| memory::push_back(all, written.tid()));
        match &mut self.spool {
            Some(spool) => {
                if spool.has_entries_at_once() {
                    lines.blame(spool.len());
                    spool.insert_entries_at_once(&mut written.slot());
                    lines.blame_current();
                    table.node.reset_row_memory();
                }
                spool.row_stored(written.tid());
                if !self.decision.steps.triggers_follow_entries {
                    self.triggers.queue(written, Recheck::NONE);
                }
            }
            None => {
                lines.blame(0);
                if table.has_ready_index() || table.has_check_options() {
                    let row = &mut written.slot();
                    let recheck = match self.claims.at_once {
                        None if self.decision.steps.has_keys => {
                            table.indexed().insert_late_entries(row)
                        }
                        _ => table.indexed().insert_entries(row),
                    };
                    self.triggers.finish_row(row, recheck);
                } else {
                    self.triggers.queue(written, Recheck::NONE);
                }
                lines.forget_first();
                table.node.reset_row_memory();
            }
        }
    }
}

impl<'q> Leaf<'q> {
    /// For rows that need nothing but storing.
    pub fn bare(load: ChosenLoad, order: Order) -> Self {
        Self {
            load,
            after: None,
            has_work_after_storing: false,
            order,
            holds_up_changes: false,
            spooled_row_size: 0,
            counted: (0, 0),
        }
    }

    /// `errors` is for a COPY.
    pub fn new(
        load: ChosenLoad,
        table: ResultRelInfo<'q>,
        (decided, decision): (Decided<'q>, Rc<TableDecision>),
        errors: Option<Rc<ErrorContext<'q>>>,
    ) -> Self {
        let is_ordered = table.node.routes_rows() && table.has_after_row_trigger();
        let by_place = table.triggers_by_place();
        let after = AfterStoring {
            triggers: Triggers {
                table,
                has_any: decision.steps.has_triggers,
                by_place,
                waiting: is_ordered.then(VecDeque::new),
                lines: Lines::new(
                    errors.clone().filter(|_| !table.when_clauses(Events::INSERT).is_empty()),
                ),
            },
            lines: Lines::new(errors),
            spool: None,
            claims: decision.steps.claims(table.table(), false),
            index_reason: None,
            unreturned: matches!(decided.inserts, Some(Ok(Returning::OnceStored)))
                .then(|| (table.late_returning().expect("that was decided"), VecDeque::new())),
            decided,
            decision,
        };
        let mut leaf = Self { after: Some(Box::new(after)), ..Self::bare(load, Order::Any) };
        leaf.follow_decision();
        leaf
    }

    /// Sets its spool and its order up, for the indexes that are ready and the way that keys are claimed
    /// now. No row may be waiting for any step.
    pub fn follow_decision(&mut self) {
        let Some(after) = self.after.as_deref_mut() else { return };
        let (table, steps) = (after.triggers.table, after.decision.steps);
        let (spool, reason) = after.decision.spool_for_rows(table, after.claims.at_once.as_ref());
        self.spooled_row_size =
            spool.as_ref().map_or(0, |spool| spool.row_size() + after.lines.row_size());
        self.has_work_after_storing = table.has_work_after_storing() || after.unreturned.is_some();
        self.order = steps.order(&after.claims, || after.decided.locks_between_rows());
        self.holds_up_changes = steps.hold_up_changes(&after.claims, self.order, spool.is_some());
        (after.spool, after.index_reason) = (spool, after.index_reason.take().or(reason));
    }

    /// Stops adding entries to the indexes that are better built afterwards. No row may be waiting for any step.
    pub fn defer_indexes(&self) -> Option<Deferred<'q>> {
        let AfterStoring { decision, spool, triggers: Triggers { table, .. }, .. } =
            self.after.as_deref()?;
        let is_ascending = |index| spool.as_ref().is_some_and(|spool| spool.is_ascending(index));
        Deferred::begin(table.indexed(), decision.indexes_to_build(*table, is_ascending))
    }

    /// How it should claim its keys from now on, if that has changed.
    pub fn review_claims(&self, is_overtaken: bool) -> Option<Claims> {
        let after =
            self.after.as_ref().filter(|it| it.decision.steps.has_keys || it.triggers.has_any)?;
        let claims = after.decision.steps.claims(after.triggers.table.table(), is_overtaken);
        let kind = |it: &Claims| (it.at_once.is_some(), it.is_overtaken);
        (kind(&claims) != kind(&after.claims)).then_some(claims)
    }

    /// No row may be waiting for any step.
    pub fn switch_claims(&mut self, claims: Claims) {
        if let Some(after) = &mut self.after {
            after.claims = claims;
            self.follow_decision();
        }
    }

    /// The earliest row that is stored, and has not been asked for.
    pub fn next_unreturned(&mut self) -> Option<(LateReturning<'q>, Tid)> {
        let (list, rows) = self.after.as_mut()?.unreturned.as_mut()?;
        Some((*list, rows.pop_front()?))
    }

    /// Notes what the steps after storing need of a row. Returns the callback that takes them.
    #[inline(always)]
    fn expect(&mut self, row: &mut Slot<'_>) -> (&mut ChosenLoad, Option<&mut dyn FlushCallback>) {
        let mut callback = None;
        if self.has_work_after_storing
            && let Some(after) = &mut self.after
        {
            after.lines.push();
            after.spool.iter_mut().for_each(|spool| spool.push_row(row));
            callback = Some(&mut **after as _);
        }
        (&mut self.load, callback)
    }

    /// Gives a row to the writer.
    #[inline(always)]
    pub fn insert(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        let (load, callback) = self.expect(row);
        load.insert(table, row, callback.map(|it| it as _));
    }

    /// Stores a row by itself. None may be buffered.
    #[inline]
    pub fn insert_singly(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        let (load, callback) = self.expect(row);
        load.insert_singly(table, row, callback.map(|it| it as _));
    }

    /// Takes a row that must not be stored before the next flush.
    #[inline]
    pub fn hold(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.expect(row).0.hold(table, row);
    }

    /// Stores a row, and makes its index entries from the values that it came with. No row may be
    /// waiting for any step.
    pub fn insert_as_stock(&mut self, table: Relation<'_>, row: &mut Slot<'_>) {
        self.load.insert_singly(table, row, None);
        if let Some(after) = &mut self.after {
            after.unreturned.iter_mut().for_each(|(_, all)| memory::push_back(all, row.tid()));
            let (triggers, lines) = (&mut after.triggers, &after.lines);
            lines.as_in_batch(|| {
                let recheck = triggers.table.indexed().insert_entries(row);
                triggers.finish_row(row, recheck);
            });
        }
    }

    #[inline]
    pub fn has_work_after_storing(&self) -> bool {
        self.has_work_after_storing
    }

    fn with_table(
        &mut self,
        step: impl for<'a> FnOnce(&'a mut ChosenLoad, Relation<'a>, Option<&'a mut dyn FlushCallback>),
    ) {
        if let Some(after) = &mut self.after {
            let table = after.triggers.table.table();
            return step(
                &mut self.load,
                table,
                self.has_work_after_storing.then_some(&mut **after),
            );
        }
        // Held rows may be stored as their transaction ends, when the table is closed and no snapshot is set.
        open::for_writing(self.load.table(), |table| {
            xact::with_snapshot(|| step(&mut self.load, table, None))
        });
    }

    /// Stores its rows. Their further steps may wait for [`Self::merge`].
    pub fn flush(&mut self) {
        self.with_table(ChosenLoad::flush);
    }

    /// Takes the steps that have waited, within `memory` bytes. If another transaction has begun to
    /// write to the table, keys are claimed in the order of their rows, and from then on at once.
    pub fn merge(&mut self, due: Due, memory: usize, phase: PhaseCell) {
        if self.spooled_row_size > 0 && self.load.memory() > 0 {
            self.flush();
        }
        let Some(after) = self.after.as_deref_mut() else { return };
        let Some(spool) = after.spool.as_mut().filter(|spool| spool.len() > 0) else { return };
        let triggers = &mut after.triggers;
        let (steps, table, lines) = (after.decision.steps, triggers.table, &after.lines);
        let is_late = after.claims.at_once.is_none();
        let obstacle = is_late.then(|| steps.claims(table.table(), false).at_once).flatten();
        phase.set(Phase::MergingIndexes);
        let has_late_triggers = steps.has_triggers && steps.triggers_follow_entries;
        let finish = &mut |row: &mut Slot<'_>, recheck| match has_late_triggers {
            true => triggers.finish_row(row, recheck),
            false => table.check_view_options(row),
        };
        let finish = (has_late_triggers || table.has_view_options()).then_some(finish as _);
        spool.merge_rows(due, memory, lines, obstacle.is_some(), finish);
        if spool.len() == 0 {
            after.lines.forget()
        } else {
            after.lines.blame_current()
        }
        phase.set(Phase::Loading);
        if obstacle.is_some() {
            after.claims.at_once = obstacle;
            self.follow_decision();
        }
    }

    /// Call once, after a merge.
    pub fn end(&mut self) {
        if self.load.needs_end() {
            self.with_table(ChosenLoad::end);
        }
    }

    /// From now on, triggers wait for [`Self::queue_next_triggers`].
    pub fn hold_triggers(&mut self) {
        if let Some(after) = self.after.as_mut().filter(|after| after.triggers.has_any) {
            after.triggers.waiting.get_or_insert_default();
        }
    }

    fn waiting(&self) -> Option<&VecDeque<(Tid, Recheck)>> {
        self.after.as_ref()?.triggers.waiting.as_ref()
    }

    pub fn waiting_triggers(&self) -> usize {
        self.waiting().map_or(0, VecDeque::len)
    }

    pub fn has_triggers(&self) -> bool {
        self.after.as_ref().is_some_and(|after| after.triggers.has_any)
    }

    /// Whether its triggers are queued only through [`Self::queue_next_triggers`].
    #[inline]
    pub fn has_ordered_triggers(&self) -> bool {
        self.waiting().is_some()
    }

    /// Whether a merge could find a row at fault, which stock would have reported at once.
    pub fn merge_checks_rows(&self) -> bool {
        self.after.as_ref().is_some_and(|after| {
            (after.spool.as_ref())
                .is_some_and(|spool| spool.checks_rows() || after.triggers.table.has_view_options())
        })
    }

    pub fn spool(&self) -> Option<&Spool<'q>> {
        self.after.as_ref()?.spool.as_ref()
    }

    /// Why an index has not been batched, for some rows or all.
    pub fn index_reason(&self) -> Option<Reason> {
        self.after.as_ref()?.index_reason.clone()
    }

    /// Queues the triggers of the earliest waiting row. Returns false if none is stored yet.
    pub fn queue_next_triggers(&mut self) -> bool {
        let Some(Triggers { table, waiting: Some(waiting), lines, by_place, .. }) =
            self.after.as_mut().map(|after| &mut after.triggers)
        else {
            return false;
        };
        let Some((tid, recheck)) = waiting.pop_front() else { return false };
        if let Some(triggers) = by_place {
            triggers.queue(tid, recheck);
        } else {
            lines.blame(0);
            table.with_stored_row(tid, |row| table.queue_after_row_triggers(row, recheck));
            lines.forget_first();
            table.node.reset_row_memory();
        }
        true
    }
}
