//! Storing rows in one table or partition, and the steps that follow, in the server's order.
//!
//! With a batched index, the steps that depend on its entries wait for a merge. All others follow
//! each row as it is stored.

use std::collections::VecDeque;
use std::rc::Rc;

use super::runs::Order;
use crate::fallback::{self, InsertRules, Reason};
use crate::index::Spool;
use crate::memory;
use crate::modify::{ChosenLoad, FlushCallback, WrittenRow};
use crate::pg::access::index::OpenIndex;
use crate::pg::access::xact;
use crate::pg::commands::copy_lines::{ErrorContext, Lines};
use crate::pg::executor::result_rel_info::{Recheck, ResultRelInfo};
use crate::pg::{OpenRelation, Relation, Slot, Tid};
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

/// What a statement knows of one table.
pub struct Destination<'q> {
    pub table: ResultRelInfo<'q>,
    pub rules: Rc<InsertRules<'q>>,
    /// Otherwise no index is.
    pub may_batch: bool,
    pub errors: Option<Rc<ErrorContext<'q>>>,
}

struct AfterStoring<'q> {
    rules: Rc<InsertRules<'q>>,
    may_batch: bool,
    triggers: Triggers<'q>,
    /// Of the rows that have not had all their steps.
    lines: Lines<'q>,
    spool: Option<Spool<'q>>,
    /// Whether any index [claims keys](OpenIndex::claims_keys).
    has_keys: bool,
    claims: Claims,
    index_reason: Option<Reason>,
    /// Where the rows lie that are stored, and that RETURNING has yet to read.
    unreturned: Option<VecDeque<Tid>>,
}

/// When a table's unique keys are claimed.
pub struct Claims {
    /// Why that is as each row is stored, if it is. Otherwise they are late.
    at_once: Option<Reason>,
    /// A MERGE has changed a row while rows of this table were waiting.
    is_overtaken: bool,
}

impl Claims {
    fn of(table: ResultRelInfo<'_>, has_keys: bool, is_overtaken: bool) -> Self {
        let at_once = has_keys.then(|| fallback::for_late_claims(table, is_overtaken)).flatten();
        Self { at_once, is_overtaken }
    }
}

/// A table's AFTER ROW triggers and transition table. Foreign keys are among the triggers.
struct Triggers<'q> {
    table: ResultRelInfo<'q>,
    has_any: bool,
    /// Whether they are queued after the row's index entries. A deferrable index says what its
    /// trigger must check, and a WHEN clause must not fail before an index would.
    follow_entries: bool,
    /// Whether queuing them needs more than the row's place.
    need_row: bool,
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
            None if self.need_row => self.table.queue_after_row_triggers(&mut row.slot(), recheck),
            None => self.table.queue_after_row_triggers_at(row.tid(), recheck),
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
        self.unreturned.iter_mut().for_each(|all| memory::push_back(all, written.tid()));
        match &mut self.spool {
            Some(spool) => {
                if spool.has_entries_at_once() {
                    lines.blame(spool.len());
                    spool.insert_entries_at_once(&mut written.slot());
                    lines.blame_current();
                    table.node.reset_row_memory();
                }
                spool.row_stored(written.tid());
                if !self.triggers.follow_entries {
                    self.triggers.queue(written, Recheck::NONE);
                }
            }
            None => {
                lines.blame(0);
                if table.has_ready_index() || table.has_check_options() {
                    let row = &mut written.slot();
                    let recheck = match self.claims.at_once {
                        None if self.has_keys => table.insert_late_entries(row),
                        _ => table.insert_index_entries(row),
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

    pub fn new(load: ChosenLoad, destination: Destination<'q>) -> Self {
        let Destination { table, rules, may_batch, errors } = destination;
        let has_when_clause = !table.when_clauses().is_empty();
        let is_ordered = table.node.routes_rows() && table.has_after_row_trigger();
        let has_keys = table.indexes().any(OpenIndex::claims_keys);
        let after = AfterStoring {
            triggers: Triggers {
                table,
                has_any: table.queues_triggers(),
                follow_entries: has_when_clause || table.indexes().any(OpenIndex::is_deferrable),
                need_row: has_when_clause || table.node.has_transition_table(),
                waiting: is_ordered.then(VecDeque::new),
                lines: Lines::new(errors.clone().filter(|_| has_when_clause)),
            },
            lines: Lines::new(errors),
            spool: None,
            has_keys,
            claims: Claims::of(table, has_keys, false),
            index_reason: None,
            unreturned: rules.returns_stored_rows().then(VecDeque::new),
            rules,
            may_batch,
        };
        let mut leaf = Self { after: Some(Box::new(after)), ..Self::bare(load, Order::Any) };
        leaf.decide();
        leaf
    }

    /// Decides which indexes are batched, and how its rows keep their order. No row may be waiting
    /// for any step.
    pub fn decide(&mut self) {
        let Some(after) = &mut self.after else { return };
        let Triggers { table, has_any, follow_entries, .. } = after.triggers;
        let (indexes, reason) = match after.may_batch {
            true => fallback::for_indexes(table, after.claims.at_once.as_ref()),
            false => Default::default(),
        };
        after.index_reason = after.index_reason.take().or(reason);
        after.spool = Spool::new(table, indexes);
        self.spooled_row_size =
            after.spool.as_ref().map_or(0, |spool| spool.row_size() + after.lines.row_size());
        self.has_work_after_storing = table.has_work_after_storing() || after.unreturned.is_some();

        let (is_decoded, is_at_once) = (table.table().is_decoded(), after.claims.at_once.is_some());
        self.order = if (is_decoded && after.rules.writes_between_rows())
            || (is_at_once && after.rules.locks_between_rows(table.node))
        {
            Order::EachRow
        } else if is_decoded || is_at_once || (after.claims.is_overtaken && has_any) {
            Order::Runs
        } else {
            Order::Any
        };
        let has_late_triggers =
            self.order == Order::Any || (follow_entries && after.spool.is_some());
        self.holds_up_changes = (after.has_keys && !is_at_once) || (has_any && has_late_triggers);
    }

    /// How it should claim its keys from now on, if that has changed.
    pub fn review_claims(&self, is_overtaken: bool) -> Option<Claims> {
        let after = self.after.as_ref().filter(|it| it.has_keys || it.triggers.has_any)?;
        let claims = Claims::of(after.triggers.table, after.has_keys, is_overtaken);
        let kind = |it: &Claims| (it.at_once.is_some(), it.is_overtaken);
        (kind(&claims) != kind(&after.claims)).then_some(claims)
    }

    /// No row may be waiting for any step.
    pub fn switch_claims(&mut self, claims: Claims) {
        if let Some(after) = &mut self.after {
            after.claims = claims;
            self.decide();
        }
    }

    /// The earliest row that is stored, and has not been asked for.
    pub fn next_unreturned(&mut self) -> Option<(ResultRelInfo<'q>, Tid)> {
        let after = self.after.as_mut()?;
        Some((after.triggers.table, after.unreturned.as_mut()?.pop_front()?))
    }

    /// Notes what the steps after storing need of a row. Returns the callback that takes them.
    #[inline(always)]
    fn expect(&mut self, row: &mut Slot<'_>) -> (&mut ChosenLoad, Option<&mut dyn FlushCallback>) {
        let mut callback = None;
        if self.has_work_after_storing
            && let Some(after) = &mut self.after
        {
            after.lines.push();
            after.spool.iter_mut().for_each(|spool| spool.push(row));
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
            after.unreturned.iter_mut().for_each(|all| memory::push_back(all, row.tid()));
            let (triggers, lines) = (&mut after.triggers, &after.lines);
            lines.as_in_batch(|| {
                let recheck = triggers.table.insert_index_entries(row);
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
        // The apply worker closes the table and drops its snapshot after each message.
        let table = OpenRelation::for_writing(self.load.table());
        xact::with_snapshot(|| step(&mut self.load, table.get(), None));
        table.close();
    }

    /// Stores its rows. Their further steps may wait for [`Self::merge`].
    pub fn flush(&mut self) {
        self.with_table(ChosenLoad::flush);
    }

    /// Takes the steps that have waited, within `memory` bytes. If another transaction has begun to
    /// write to the table, keys are claimed in the order of their rows, and from then on at once.
    pub fn merge(&mut self, memory: usize, phase: PhaseCell) {
        if self.spooled_row_size > 0 && self.load.memory() > 0 {
            self.flush();
        }
        let Some(after) = self.after.as_deref_mut() else { return };
        let Some(spool) = after.spool.as_mut().filter(|spool| spool.len() > 0) else { return };
        let triggers = &mut after.triggers;
        let is_late = after.has_keys && after.claims.at_once.is_none();
        let obstacle = is_late.then(|| fallback::for_late_claims(triggers.table, false)).flatten();
        phase.set(Phase::MergingIndexes);
        let merged = spool.merge(memory, &after.lines, obstacle.is_some());
        if triggers.has_any && triggers.follow_entries {
            merged.finish(Some(&mut |row, recheck| triggers.finish_row(row, recheck)));
        } else if triggers.table.has_view_options() {
            merged.finish(Some(&mut |row, _| triggers.table.check_view_options(row)));
        } else {
            merged.finish(None);
        }
        after.lines.forget();
        phase.set(Phase::Loading);
        if obstacle.is_some() {
            after.claims.at_once = obstacle;
            self.decide();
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
        let Some(Triggers { table, waiting: Some(waiting), lines, need_row, .. }) =
            self.after.as_mut().map(|after| &mut after.triggers)
        else {
            return false;
        };
        let Some((tid, recheck)) = waiting.pop_front() else { return false };
        if *need_row {
            lines.blame(0);
            table.with_stored_row(tid, |row| table.queue_after_row_triggers(row, recheck));
            lines.forget_first();
            table.node.reset_row_memory();
        } else {
            table.queue_after_row_triggers_at(tid, recheck);
        }
        true
    }
}
