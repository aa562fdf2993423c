//! What the actions of foreign keys do for one statement, while it fires its triggers.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Declined;
use super::children::FoundRows;
use super::{Action, Check, lent};
use crate::backend;
use crate::decide::{self, Reason};
use crate::pg::access::heap_delete::{PageDeleter, Wait};

use crate::pg::access::referencing::{KeyValues, Snapshots};
use crate::pg::catalog::key_action::KeyAction;
use crate::pg::executor::child_target::ChildTarget;
use crate::pg::intercept::finishing;
use crate::pg::sys::invalidations;
use crate::pg::{Events, ModifyTableState, Oid, QueryDesc, ResultRelInfo, Tid, open};
use crate::stats::{CascadeCell, LoadStats};

/// Each open one takes some 50 kB.
const MOST_TARGETS: usize = 256;

pub struct Cascade {
    query: usize,
    progress: CascadeCell,
    /// The constraints that are batched, and why the first other one is not.
    batched: RefCell<BTreeSet<u32>>,
    reason: RefCell<Option<Reason>>,
    /// The tables whose triggers have their screens, with the events that those are for.
    screened: RefCell<FxHashSet<(Oid, Events)>>,
    targets: RefCell<Targets>,
}

/// By table, and by the address of the action that each holds.
#[derive(Default)]
struct Targets(FxHashMap<(Oid, usize), Target>, invalidations::Watch);

struct Target {
    _action: Rc<KeyAction>,
    open: Result<OpenTarget, Reason>,
}

struct OpenTarget {
    target: ChildTarget,
    deleter: PageDeleter,
    /// Triggers or logical decoding see the order of its rows.
    shows_order: bool,
    offsets: Vec<u16>,
    has_changed_rows: bool,
}

impl Cascade {
    pub fn begin(query: QueryDesc<'_>, progress: CascadeCell) -> Rc<Self> {
        let (batched, reason, screened, targets) = Default::default();
        backend::keep(Self { query: query.id(), progress, batched, reason, screened, targets })
    }

    #[inline]
    pub fn of(query: QueryDesc<'_>) -> Option<Rc<Self>> {
        backend::find::<Self>().filter(|it| it.query == query.id())
    }

    /// That of the statement whose triggers are firing.
    #[inline]
    pub(super) fn current() -> Option<Rc<Self>> {
        finishing::current(|it| Self::of(it.query))?
    }

    pub(super) fn note(reason: Reason) {
        Self::current().inspect(|it| _ = it.reason.borrow_mut().get_or_insert(reason));
    }

    #[inline]
    pub fn exists() -> bool {
        backend::has::<Self>()
    }

    /// Stands before the actions that a query has queued for one of its tables. That query may be an action's, whose
    /// triggers `outer` fires.
    pub fn screen(&self, outer: ModifyTableState<'_>, result: ResultRelInfo<'_>) {
        for (trigger, decision) in decide::actions::of_table(result) {
            match decision {
                Ok(constraint) => _ = self.batched.borrow_mut().insert(constraint.to_u32()),
                Err(reason) => _ = self.reason.borrow_mut().get_or_insert(reason),
            }
            outer.as_fired(result.table().oid()).screen_action::<Action>(&trigger);
            if trigger.is_deferrable {
                lent::add(result.table().oid(), trigger.events, true);
            }
        }
    }

    /// The same for a table whose rows an action has changed, once for each kind of change.
    pub fn screen_child(&self, outer: QueryDesc<'_>, result: ResultRelInfo<'_>) {
        if self.screened.borrow_mut().insert((result.table().oid(), result.node.events())) {
            outer.writers().take(1).for_each(|outer| self.screen(outer, result));
        }
    }

    pub fn count_rows(&self, rows: u64) {
        finishing::current(|it| {
            it.cascaded_rows.update(|earlier| earlier + rows);
            self.progress.set(it.cascaded_rows.get());
        });
    }

    /// Deletes the rows, or gives them a new key. An error leaves the rest to the trigger.
    #[inline]
    pub(super) fn change(
        &self,
        action: &Rc<KeyAction>,
        found: &FoundRows,
        new_key: Option<&KeyValues<'_>>,
        snapshots: Snapshots<'_>,
        follows_index: bool,
    ) -> Result<(), Declined> {
        let targets = &mut *self.targets.try_borrow_mut().or(Err(Declined::Once))?;
        for (table, tids) in found.by_table() {
            let open = targets.get(action, table)?;
            // A scan of the table would find them in another order than the index has.
            if (open.shows_order || !follows_index) && !tids.is_sorted() {
                return Err(Declined::Once);
            }
            let count = match new_key {
                Some(key) => open.update(tids, key, snapshots),
                None => open.delete(tids, snapshots),
            };
            self.count_rows(count as u64);
            if count > 0 && !std::mem::replace(&mut open.has_changed_rows, true) {
                finishing::current(|outer| {
                    open.target.enter(snapshots, |result| {
                        self.screen_child(outer.query, result);
                        if new_key.is_some_and(|it| !it.has_null()) {
                            screen_checks(outer.query, result);
                        }
                    })
                });
            }
            (count == tids.len()).then_some(()).ok_or(Declined::Once)?;
        }
        Ok(())
    }

    /// Call before any command, which may want a child to itself.
    pub fn close_targets() {
        for cascade in backend::all::<Self>() {
            cascade.targets.try_borrow_mut().into_iter().for_each(|mut it| it.close());
        }
    }

    /// Call when a query has fired its triggers.
    pub fn end(query: QueryDesc<'_>) -> Option<Rc<Self>> {
        let cascade = backend::take(|it: &Self| it.query == query.id()).pop()?;
        cascade.targets.borrow_mut().close();
        Some(cascade)
    }

    pub fn report(&self, stats: &mut LoadStats) {
        stats.batched_foreign_keys += self.batched.borrow().len();
        stats.verdict.foreign_key_reason =
            stats.verdict.foreign_key_reason.take().or(self.reason.take());
    }
}

/// A child's new key is checked in its turn.
fn screen_checks(outer: QueryDesc<'_>, result: ResultRelInfo<'_>) {
    for (outer, trigger) in outer.writers().take(1).cycle().zip(result.key_checks(Events::UPDATE)) {
        outer.as_fired(result.table().oid()).screen_check::<Check>(&trigger);
    }
}

impl Targets {
    #[inline]
    fn get(&mut self, action: &Rc<KeyAction>, table: Oid) -> Result<&mut OpenTarget, Reason> {
        if self.1.catch_up() || self.0.len() > MOST_TARGETS {
            self.close();
        }
        let open = || Target { _action: action.clone(), open: OpenTarget::open(action, table) };
        self.0
            .entry((table, Rc::as_ptr(action) as usize))
            .or_insert_with(open)
            .open
            .as_mut()
            .map_err(|it| it.clone())
    }

    fn close(&mut self) {
        self.0.drain().flat_map(|(_, it)| it.open).for_each(|it| it.target.close());
    }
}

impl OpenTarget {
    #[cold]
    fn open(action: &KeyAction, table: Oid) -> Result<Self, Reason> {
        open::locked(table, |table| {
            decide::actions::may_change(action, table)?;
            let shows_order = table.is_decoded()
                || action.child_event().is_some_and(|it| table.has_trigger_for(it));
            let (target, deleter) =
                (ChildTarget::open(action, table), PageDeleter::new(table, Wait::No));
            Ok(Self { target, deleter, shows_order, offsets: Vec::new(), has_changed_rows: false })
        })
    }

    /// Returns how many, as the next does. It stops at a row that is locked or has changed. The trigger then waits for
    /// that, and goes on under one snapshot.
    #[inline]
    fn delete(&mut self, tids: &[Tid], snapshots: Snapshots<'_>) -> usize {
        self.target.enter(snapshots, |result| {
            let (table, options, mut done) = (result.table(), result.node.options(), 0);
            for page in tids.chunk_by(|a, b| a.block == b.block) {
                pgrx::check_for_interrupts!();
                let count = if snapshots.old_row(table, page[0]).is_plain_row_of(table) {
                    self.offsets.clear();
                    self.offsets.extend(page.iter().map(|it| it.offset));
                    self.deleter.delete(table, page[0].block, &self.offsets, options)
                } else {
                    page.iter()
                        .take_while(|&&tid| {
                            table.delete_one(snapshots.old_row(table, tid), options, Wait::No)
                        })
                        .count()
                };
                page[..count].iter().for_each(|&tid| result.queue_after_delete_triggers(tid));
                result.node.reset_row_memory();
                done += count;
                if count < page.len() {
                    break;
                }
            }
            done
        })
    }

    #[inline]
    fn update(&mut self, tids: &[Tid], key: &KeyValues<'_>, snapshots: Snapshots<'_>) -> usize {
        self.target.enter(snapshots, |result| {
            let update = |&&tid: &&Tid| {
                pgrx::check_for_interrupts!();
                result.node.reset_row_memory();
                self.target
                    .with_new_version(result, tid, key, |row| {
                        let (table, options) = (result.table(), result.node.options());
                        result.check_new_version(row).then_some(())?;
                        let entries =
                            table.update_one(snapshots.old_row(table, tid), row, options)?;
                        let recheck = result.indexed().update_entries(row, entries);
                        result.queue_after_update_triggers(tid, row, recheck);
                        Some(())
                    })
                    .is_some()
            };
            tids.iter().take_while(update).count()
        })
    }
}
