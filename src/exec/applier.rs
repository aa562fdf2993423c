//! A run of a subscription's changes to one table.
//!
//! Where a table has a key, each row is stored and claims its keys at once, by the server's own function. So a
//! conflict is the server's to report, and other transactions wait where they would in stock. Only the other index
//! entries wait. The new rows of any other table wait as an INSERT's do.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::pending::Scope;
use super::waiting_entries::WaitingEntries;
use super::{Inserter, Watch};
use crate::decide::{self, Allowed, Decided, Kind, Reason, Role, Statement};
use crate::pg::replication::{AppliedTable, Mapping, RemoteRows, SimpleTarget};
use crate::pg::storage::wal;
use crate::pg::{OpenIndex, ResultRelInfo};
use crate::replication::{Action, Change, Parcel, Transaction};
use crate::stats::{Command, LoadStats, Tracker};

/// The worker does not answer its publisher during a merge, and must not seem dead. So the first has so many rows
/// at most, and each further one as many as would take so long.
const FIRST_MERGE: u64 = 16_384;
const LONGEST_MERGE: Duration = Duration::from_secs(2);

const MOST_MEMORY: usize = 4 << 20;
const MEMORY_FOR_PARTITION: usize = 128 << 10;

/// It must be finished, or dropped, before the current subtransaction has ended.
pub struct Applier {
    /// It borrows from the table, and so is used only inside that, and dropped first.
    load: Load<'static>,
    table: AppliedTable,
}

struct Load<'q> {
    decided: Decided<'q>,
    action: Action,
    columns: usize,
    rows: RemoteRows<'q>,
    /// Those that rows have come for, by their ids.
    targets: FxHashMap<usize, SimpleTarget<'q>>,
    /// The first of them decides.
    way: Option<Way<'q>>,
    /// Those that it has taken, and those after which it merges next.
    count: u64,
    merges: [u64; 2],
}

#[expect(clippy::large_enum_variant, reason = "a worker has one")]
enum Way<'q> {
    Waiting(Inserter<'q>),
    AtOnce(WaitingEntries<'q>, Tracker),
}

impl Applier {
    pub fn open(
        mapping: Mapping,
        action: Action,
        transaction: Transaction,
    ) -> Result<Self, Reason> {
        let columns = mapping.column_count();
        let table = AppliedTable::open(mapping, action, transaction);
        #[allow(unsafe_code)]
        // SAFETY: only the load gets the node. It never leaves this type, which calls it only inside the table.
        let node = unsafe { table.node() };
        let load = table.enter(|| {
            let rows = RemoteRows::new(&table, node);
            decide::apply::values(node.root().table(), &rows)?;
            node.root().forget_triggers();
            let decided = Decided::of(Statement { query: None, node, is_limited: false }, false)?;
            let (targets, merges) = (FxHashMap::default(), [0, FIRST_MERGE]);
            let mut load =
                Load { decided, action, columns, rows, targets, way: None, count: 0, merges };
            // Its first row may draw a default.
            if !node.routes_rows() {
                load.add_target(node.root())?;
            }
            Ok(load)
        });
        match load {
            Ok(load) => Ok(Self { load, table }),
            Err(reason) => {
                table.close();
                Err(reason)
            }
        }
    }

    /// Applies the changes from the first on. Returns how many, and why the server must take the next.
    pub fn apply(&mut self, parcel: &Parcel) -> (usize, Allowed) {
        let (Self { load, table }, mut change, mut taken) = (self, Change::default(), 0);
        let allowed = table.enter(|| {
            let allowed = parcel.changes().try_for_each(|bytes| {
                pgrx::check_for_interrupts!();
                change.read(load.action, bytes, load.columns).ok_or(Kind::ApplyChange)?;
                load.apply(&change, bytes.len()).map(|()| taken += 1)
            });
            load.merge_if_due(taken as u64);
            allowed
        });
        (taken, allowed)
    }

    /// Some of the server's functions keep a little for each row, which stock frees with its executor.
    pub fn has_grown(&self) -> bool {
        self.table.memory() > MOST_MEMORY + MEMORY_FOR_PARTITION * self.load.targets.len()
    }

    /// Stores what is left. `None` if it has taken no change.
    pub fn finish(self) -> Option<LoadStats> {
        let Self { load, table } = self;
        let stats = table.enter(|| {
            let Load { way, count, .. } = { load };
            let report = match way? {
                Way::Waiting(inserter) => inserter.finish(),
                Way::AtOnce(entries, mut tracker) => {
                    entries.finish(&mut tracker);
                    tracker.finish(Default::default())
                }
            };
            (count > 0).then_some(LoadStats { parsed_rows: count, ..report.stats })
        });
        table.close();
        stats
    }
}

impl Load<'static> {
    #[inline]
    fn apply(&mut self, change: &Change<'_>, size: usize) -> Allowed {
        let node = self.decided.statement.node;
        self.rows.fill(if change.old.is_empty() { &change.new } else { &change.old }, size);
        let result = node.route(&mut self.rows.row());
        if !self.targets.contains_key(&result.id()) {
            self.add_target(result)?;
        }
        let (target, rows) = (&self.targets[&result.id()], &mut self.rows);
        match self.way.as_mut().expect("it has a target") {
            Way::Waiting(inserter) => {
                if !inserter.insert(node.root().table(), &mut rows.row()) {
                    target.insert(&mut rows.row());
                }
            }
            Way::AtOnce(entries, tracker) => {
                match self.action {
                    Action::Insert => target.insert(&mut rows.row()),
                    Action::Update if target.update(rows, change, size) => {}
                    Action::Update => return Err(Kind::ApplyChange.into()),
                }
                tracker.count_rows(1);
                entries.merge_if_due();
            }
        }
        Ok(())
    }

    #[cold]
    fn add_target(&mut self, result: ResultRelInfo<'static>) -> Allowed {
        decide::apply::partition(result)?;
        result.forget_triggers();
        let target = SimpleTarget::new(result, &self.rows).ok_or(Kind::ApplyIdentity)?;
        let has_keys = result.indexes().any(|it| it.is_unique() || OpenIndex::is_exclusion(it));
        let is_at_once = match self.way {
            Some(Way::Waiting(_)) if has_keys => return Err(Kind::ApplyChange.into()),
            Some(Way::Waiting(_)) => false,
            Some(Way::AtOnce(..)) => true,
            None => has_keys,
        };
        let decision =
            self.decided.table(result, if is_at_once { Role::Apply } else { Role::Insert });
        decision.writer.clone()?;
        let way = self.way.get_or_insert_with(|| {
            let (node, scope) = (result.node, &Scope::unlimited());
            let tracker = Tracker::begin(node.root().table().oid(), Command::Apply, None);
            match is_at_once {
                true => {
                    Way::AtOnce(WaitingEntries::new(scope, node, tracker.progress.phase()), tracker)
                }
                false => Way::Waiting(Inserter::of_statement(
                    tracker,
                    self.decided.clone(),
                    Watch::new(scope, node),
                    false,
                )),
            }
        });
        if let Way::AtOnce(entries, tracker) = way {
            tracker.add(decision.verdict());
            entries.add_table(result, &decision);
        }
        self.targets.insert(result.id(), target);
        Ok(())
    }

    fn merge_if_due(&mut self, new_rows: u64) {
        self.count += new_rows;
        let ([last, next], start) = (self.merges, Instant::now());
        match &mut self.way {
            Some(Way::Waiting(inserter)) if self.count >= next => inserter.flush(),
            Some(Way::AtOnce(entries, _)) if self.count >= next => entries.merge(),
            _ => return wal::wake_wal_writer(),
        }
        let growth = LONGEST_MERGE.div_duration_f64(start.elapsed()).min(16.0);
        self.merges =
            [self.count, self.count.saturating_add(((self.count - last) as f64 * growth) as u64)];
    }
}
