//! COPY FROM, and a subscription's initial sync.
//!
//! COPY collects its own batches and needs their positions at once, for indexes and triggers. So
//! each batch is stored whole before the call returns, and nothing is held.

use std::cell::RefCell;
use std::rc::Rc;

use crate::modify::{Load, Resources, Totals, WrittenRow, obstacle_in};
use crate::pg::utility::Statement;
use crate::pg::{InsertOptions, Oid, Relation, ServerText, Slot, Tid};
use crate::settings;
use crate::stats::{Cause, Command, Tracker};

/// The COPY that is running.
#[derive(Default)]
struct Running {
    /// The table that it names, if the utility hook saw it start and will see it end.
    named: Option<ServerText>,
    tracker: Option<Tracker>,
    resources: Option<Rc<Resources>>,
    /// For the table or partition that got the latest batch through us.
    load: Option<(Oid, InsertOptions, Load)>,
    /// Of the loads before that one.
    earlier: Totals,
}

thread_local!(static RUNNING: RefCell<Running> = RefCell::default());

pub fn around_utility(statement: Statement<'_>, run: &mut dyn FnMut()) {
    let outer = RUNNING.replace(Running { named: statement.copies_into(), ..Running::default() });
    let _restore = scopeguard::guard(outer, |outer| RUNNING.set(outer));
    run();
    RUNNING.take().finish();
}

/// Counts a row that a COPY is inserting singly.
pub fn count_single_row(table: Relation<'_>) {
    RUNNING.with_borrow_mut(|copy| {
        if copy.named.is_some() {
            let pages = copy.totals().pages;
            let tracker = copy.tracker(table);
            tracker.note(Cause::CopyRowByRow);
            tracker.advance(1, pages, 0);
        }
    });
}

/// Stores a batch and returns its rows' positions, or returns `None` to leave it to heap.
pub fn insert_batch(
    table: Relation<'_>,
    rows: &mut [Slot<'_>],
    options: InsertOptions,
) -> Option<Vec<Tid>> {
    RUNNING.with_borrow_mut(|copy| {
        // A WHEN clause may read the system columns that heap stamps into COPY's own slots.
        let obstacle = obstacle_in(table, options).or_else(|| {
            table.has_conditional_insert_trigger().then(|| Cause::CopyTriggerCondition.into())
        });
        let is_batched = obstacle.is_none() && copy.switch_to(table, options, rows.len());
        let mut tids = Vec::new();
        let mut memory = 0;
        if is_batched && let Some((.., load)) = &mut copy.load {
            tids.reserve_exact(rows.len());
            let mut record = |row: &mut WrittenRow<'_>| tids.push(row.tid());
            rows.iter_mut().for_each(|row| load.insert(table, row, Some(&mut record)));
            memory = load.memory();
            load.flush(table, Some(&mut record));
        }
        let pages = copy.totals().pages;
        let tracker = copy.tracker(table);
        tracker.advance(rows.len() as u64, pages, memory);
        obstacle.into_iter().for_each(|reason| tracker.note(reason));
        is_batched.then_some(tids)
    })
}

/// Ends a COPY that the utility hook did not see.
pub fn finish_bulk_insert() {
    if RUNNING.with_borrow(|copy| copy.named.is_none()) {
        RUNNING.take().finish();
    }
}

/// Forgets such a COPY when its transaction ends. A backend that is told to exit gets here from
/// the middle of a batch.
pub fn forget_unseen() {
    RUNNING.with(|copy| {
        if let Ok(mut copy) = copy.try_borrow_mut()
            && copy.named.is_none()
            && copy.tracker.is_some()
        {
            *copy = Running::default();
        }
    });
}

impl Running {
    fn tracker(&mut self, table: Relation<'_>) -> &mut Tracker {
        self.tracker.get_or_insert_with(|| {
            let name = self
                .named
                .as_ref()
                .map_or_else(|| table.public_name(), |name| table.ancestor_named(name));
            Tracker::begin(name, Command::Copy, None)
        })
    }

    fn totals(&self) -> Totals {
        let mut totals = self.earlier;
        totals += self.load.as_ref().map(|(.., load)| load.totals()).unwrap_or_default();
        totals
    }

    /// Readies a load for this table, unless the batch is too small to be worth a change.
    fn switch_to(&mut self, table: Relation<'_>, options: InsertOptions, rows: usize) -> bool {
        if self.load.as_ref().is_some_and(|(oid, same, _)| *oid == table.oid() && *same == options)
        {
            return true;
        }
        if rows as u64 <= settings::min_rows() {
            return false;
        }
        let writer = settings::WRITER.get();
        self.tracker(table).use_writer(writer);
        self.earlier = self.totals();
        let resources = self.resources.get_or_insert_with(|| Resources::new(1)).clone();
        self.load = Some((table.oid(), options, Load::of_kind(writer, table, options, resources)));
        true
    }

    fn finish(self) {
        let totals = self.totals();
        if let Some(tracker) = self.tracker {
            tracker.finish(totals.pages, totals.flushes, totals.single_rows).publish();
        }
    }
}
