//! The rows of an UPDATE, an upsert or a MERGE, other than those that a MERGE inserts.
//!
//! Each is stored at once, since other transactions must meet its lock or its key. The ordinary ones
//! go through the writer, and the server takes any other. Either way their index entries wait.

use std::collections::HashMap;
use std::rc::Rc;

use super::pending::Scope;
use super::waiting_entries::WaitingEntries;
use crate::decide::{Decided, Role, Verdict};
use crate::modify::{Change, ChosenLoad, FlushCallback, Resources, WriterId, WrittenRow};
use crate::pg::executor::on_conflict::{Arbiters, Probe};
use crate::pg::executor::update::{Action, WhenClauses};
use crate::pg::storage::wal;
use crate::pg::{ModifyTableState, Operation, Recheck, ResultRelInfo, Slot, SlotPlace, Tid, xact};
use crate::stats::Tracker;
use crate::{keys, memory};

/// About half a megabyte of WAL.
const ROWS_BETWEEN_WAKES: u32 = 2048;
/// An open scan takes about 30 kB.
const MAX_PROBED_TABLES: usize = 256;

pub struct Changer<'q> {
    node: ModifyTableState<'q>,
    decided: Decided<'q>,
    entries: WaitingEntries<'q>,
    tables: Vec<ChangedTable<'q>>,
    /// By each one's id.
    numbers: HashMap<usize, usize>,
    last: usize,
    partitions_seen: usize,
    resources: Rc<Resources>,
    rows: u32,
    /// On the tables that it has met since the caller last took this.
    pub verdict: Option<Verdict>,
    /// What RETURNING has given for the latest row.
    pub returned: Option<SlotPlace<'q>>,
}

struct ChangedTable<'q> {
    result: ResultRelInfo<'q>,
    /// `None` if the server stores all its rows.
    own: Option<OwnRows<'q>>,
}

struct OwnRows<'q> {
    load: ChosenLoad,
    after: AfterStoring<'q>,
    arbiters: Option<Arbiters<'q>>,
    clauses: WhenClauses<'q>,
}

/// The steps that follow a row's storing, in the server's order.
struct AfterStoring<'q> {
    result: ResultRelInfo<'q>,
    /// Of the speculative row that has just got its entries.
    claimed: Option<Recheck>,
    /// With RETURNING: the current row of the input, and then what that gives for it.
    input: Option<SlotPlace<'q>>,
    returned: Option<SlotPlace<'q>>,
}

impl FlushCallback for AfterStoring<'_> {
    fn claim_keys(&mut self, written: &mut WrittenRow<'_>) -> bool {
        self.claimed = self.result.indexed().claim_entries(&mut written.slot());
        self.claimed.is_some()
    }

    fn row_written(&mut self, written: &mut WrittenRow<'_>) {
        let (result, change) = (self.result, written.change());
        if written.is_deleted() {
            result.node.count_changed_row(true);
            return result.queue_after_delete_triggers(written.tid());
        }
        let row = &mut written.slot();
        match (change, self.claimed.take()) {
            (Change::Updated(old, entries), _) => {
                result.node.count_changed_row(false);
                let recheck = result.indexed().update_entries(row, entries);
                result.queue_after_update_triggers(old, row, recheck);
            }
            (Change::Speculative, Some(recheck)) => {
                result.node.count_row();
                result.queue_after_row_triggers(row, recheck);
            }
            _ => panic!(
                "a writer has inserted a row that it was to update, or to insert speculatively"
            ),
        }
        result.check_view_options(row);
        self.returned = self.input.take().map(|input| result.project_returning(row, input));
    }
}

impl OwnRows<'_> {
    /// Returns false, having stored nothing, for a row that the server must take.
    #[inline]
    fn act(&mut self, action: Action<'_>) -> bool {
        let result = self.after.result;
        match action {
            Action::Update(old, mut row) => {
                result.check_new_version(&mut row)
                    && self.load.update(result.table(), old, &mut row, &mut self.after)
            }
            Action::Delete(old) => {
                self.load.delete_all(result.table(), [old].into_iter(), &mut self.after) == 1
            }
            Action::Nothing => true,
            Action::Other => false,
        }
    }

    #[inline]
    fn upsert(&mut self, input: &mut Slot<'_>) -> Option<bool> {
        let result = self.after.result;
        let row = &mut result.form(input)?;
        result.check_new_row(row);
        let arbiters = self.arbiters.as_mut()?;
        Some(match arbiters.probe(row) {
            Probe::Free => self.load.insert_speculative(result.table(), row, &mut self.after),
            Probe::Busy => false,
            Probe::Conflict(tid) => {
                let action = arbiters.action(tid, row);
                let is_settled = self.act(action);
                self.arbiters.as_mut()?.end_conflict(is_settled);
                is_settled
            }
        })
    }
}

impl<'q> Changer<'q> {
    pub fn new(scope: &Scope<'q>, decided: Decided<'q>, tracker: &Tracker) -> Self {
        let node = decided.statement.node;
        Self {
            node,
            decided,
            entries: WaitingEntries::new(scope, node, tracker.progress.phase()),
            tables: Vec::new(),
            numbers: HashMap::new(),
            last: 0,
            partitions_seen: 0,
            resources: Resources::new(),
            rows: 0,
            verdict: None,
            returned: None,
        }
    }

    /// Call before each row, whoever takes it.
    #[inline]
    pub fn next_row(&mut self) {
        self.entries.merge_if_due();
        if self.partitions_seen != self.node.opened_partitions() {
            self.add_routed_partitions();
        }
        self.rows = self.rows.wrapping_add(1);
        if self.rows.is_multiple_of(ROWS_BETWEEN_WAKES) {
            wal::wake_wal_writer();
            self.add_partitions();
        }
    }

    #[cold]
    fn add_routed_partitions(&mut self) {
        let seen = std::mem::replace(&mut self.partitions_seen, self.node.opened_partitions());
        self.node.partitions_since(seen).into_iter().for_each(|result| self.watch(result));
    }

    /// A row may be routed to a partition of the plan's too, which no list then shows.
    fn add_partitions(&mut self) {
        self.add_routed_partitions();
        if self.node.routes_rows() {
            self.node
                .tables()
                .filter(|it| it.indexes().next().is_some())
                .for_each(|it| self.watch(it));
        }
    }

    /// Catches the entries of a table that the server may write to.
    #[inline]
    pub fn watch(&mut self, result: ResultRelInfo<'q>) {
        self.table(result);
    }

    #[inline]
    fn table(&mut self, result: ResultRelInfo<'q>) -> &mut ChangedTable<'q> {
        if self.tables.get(self.last).is_none_or(|last| last.result.id() != result.id()) {
            let known = self.numbers.get(&result.id()).copied();
            self.last = known.unwrap_or_else(|| self.add_table(result));
        }
        &mut self.tables[self.last]
    }

    #[cold]
    fn add_table(&mut self, result: ResultRelInfo<'q>) -> usize {
        let decision = self.decided.table(result, Role::Change);
        self.verdict.get_or_insert_default().add(decision.verdict());
        let mut own = None;
        if let Ok(writer) = decision.writer {
            self.entries.add_table(result, &decision);
            own = decision.can_be_retaken.then(|| self.own_rows(result, writer)).flatten();
            let paths =
                own.iter().flat_map(|own: &OwnRows<'_>| &own.arbiters).flat_map(Arbiters::paths);
            paths.for_each(|(index, path)| self.entries.follow(index, path));
        }
        self.numbers.insert(result.id(), self.tables.len());
        memory::push(&mut self.tables, ChangedTable { result, own });
        self.tables.len() - 1
    }

    fn own_rows(&self, result: ResultRelInfo<'q>, writer: WriterId) -> Option<OwnRows<'q>> {
        let mut arbiters = None;
        if self.node.operation() == Operation::Upsert {
            let open = || Arbiters::open(result);
            // Minor releases differ in their predicate lock on a conflicting row.
            let may_probe = self.tables.len() < MAX_PROBED_TABLES && !xact::is_serializable();
            arbiters = Some(may_probe.then(open)??);
        }
        let (options, resources) = (self.node.options(), self.resources.clone());
        Some(OwnRows {
            load: ChosenLoad::begin(writer, result.table(), options, resources),
            after: AfterStoring { result, claimed: None, input: None, returned: None },
            arbiters,
            clauses: result.when_changing(),
        })
    }

    #[inline]
    fn take(
        &mut self,
        result: ResultRelInfo<'q>,
        input: &mut Slot<'_>,
        step: impl FnOnce(&mut OwnRows<'q>, &mut Slot<'_>) -> bool,
    ) -> bool {
        let (node, mut returned) = (self.node, None);
        let is_taken = self.table(result).own.as_mut().is_some_and(|own| {
            own.after.input = node.has_returning().then(|| node.input_place(input));
            let is_taken = step(own, input);
            returned = own.after.returned.take();
            is_taken
        });
        // What is returned lies in that memory.
        if returned.is_none() {
            node.reset_row_memory();
        }
        self.returned = returned;
        is_taken
    }

    /// Returns false to pass the row on, as the next two do.
    #[inline]
    pub fn update(&mut self, result: ResultRelInfo<'q>, tid: Tid, input: &mut Slot<'_>) -> bool {
        self.take(result, input, |own, input| own.act(result.updated_row(tid, input)))
    }

    #[inline]
    pub fn merge_matched(
        &mut self,
        result: ResultRelInfo<'q>,
        tid: Tid,
        input: &mut Slot<'_>,
    ) -> bool {
        self.take(result, input, |own, input| own.act(own.clauses.action(tid, input)))
    }

    /// `input` is a row of the root's type.
    #[inline]
    pub fn upsert(&mut self, input: &mut Slot<'_>) -> bool {
        let result = self.node.route(input);
        self.take(result, input, |own, input| own.upsert(input) == Some(true))
    }

    /// Merges the entries that are left.
    pub fn finish(mut self, tracker: &mut Tracker) {
        self.add_partitions();
        tracker.add(self.verdict.unwrap_or_default());
        for ChangedTable { result, own } in self.tables {
            if let Some(OwnRows { mut load, arbiters, .. }) = own {
                arbiters.into_iter().for_each(Arbiters::close);
                load.end(result.table(), None);
            }
            let decision = self.decided.table(result, Role::Change);
            if decision.writer.is_ok() {
                keys::screen(result, &decision, tracker);
            }
        }
        self.entries.finish(tracker);
    }
}
