//! The rows that refer to one parent row, in any of its child's partitions.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::{Rc, Weak};

use rustc_hash::FxHashMap;

use super::Declined;
use super::scans::{Scan, Scans};
use crate::backend;
use crate::decide::Kind;
use crate::pg::access::referencing::{ChildTable, KeyValues, Snapshots};
use crate::pg::catalog::key_action::KeyAction;
use crate::pg::sys::invalidations;
use crate::pg::{Oid, Tid};

/// For more than this, starting the trigger's query costs nothing to speak of.
const MOST_ROWS: usize = 1 << 16;

/// Drop it once any relation's catalog entry has changed.
pub struct Children {
    action: Rc<KeyAction>,
    tables: FxHashMap<Oid, (ChildTable, Option<Rc<Scan>>)>,
    /// The tables that are left to search, the next one last.
    left: Vec<Oid>,
    found: FoundRows,
}

/// The partitions of one parent each have an action of their own, and share these.
#[derive(Default)]
struct Shared(RefCell<Vec<Entry>>, invalidations::Watch);

type Entry = (Rc<KeyAction>, Weak<RefCell<Children>>);

/// In the order in which the action's query would find them.
#[derive(Default)]
pub struct FoundRows {
    tids: Vec<Tid>,
    tables: Vec<(Oid, Range<usize>)>,
}

impl FoundRows {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tids.is_empty()
    }

    #[inline]
    pub fn by_table(&self) -> impl Iterator<Item = (Oid, &[Tid])> {
        self.tables.iter().map(|(table, rows)| (*table, &self.tids[rows.clone()]))
    }
}

impl Children {
    pub fn of(action: &Rc<KeyAction>) -> Rc<RefCell<Self>> {
        let shared = backend::of_transaction::<Shared>();
        let (all, is_stale) = (&mut shared.0.borrow_mut(), shared.1.catch_up());
        all.retain(|it| !is_stale && it.1.strong_count() > 0);
        all.iter()
            .find(|it| it.0.has_children_of(action))
            .and_then(|it| it.1.upgrade())
            .unwrap_or_else(|| {
                let (tables, left, found) = Default::default();
                let children =
                    Rc::new(RefCell::new(Self { action: action.clone(), tables, left, found }));
                all.push((action.clone(), Rc::downgrade(&children)));
                children
            })
    }

    /// `commands` are the one that has changed the parent, and the current one. An error leaves the search to the
    /// trigger.
    #[inline]
    pub fn find(
        &mut self,
        key: &KeyValues<'_>,
        snapshots: Snapshots<'_>,
        commands: (u32, u32),
    ) -> Result<&FoundRows, Declined> {
        let (action, FoundRows { tids, tables }) = (&self.action, &mut self.found);
        tids.clear();
        tables.clear();
        self.left.clear();
        self.left.push(action.child);
        while let Some(oid) = self.left.pop() {
            let start = tids.len();
            let most = MOST_ROWS.checked_sub(start).ok_or(Declined::Once)?;
            match self.tables.entry(oid).or_insert_with(|| (ChildTable::open(action, oid), None)) {
                (ChildTable::Partitioned(table), _) => {
                    let first = self.left.len();
                    table.partitions_for(key, &mut self.left).map(|()| self.left[first..].reverse())
                }
                (ChildTable::Indexed(table), _) => table.find(key, snapshots, most, tids),
                (ChildTable::Unindexed(table), scan) => {
                    let scan = scan.get_or_insert_with(|| Scans::of(table));
                    scan.refresh(table, key, snapshots, commands)?;
                    scan.find(table, key, snapshots, tids)
                }
                (ChildTable::OddlyIndexed, _) => {
                    return Err(Kind::ChildIndex.because_of(key.action.name.clone()).into());
                }
                (ChildTable::Closed, _) => None,
            }
            .ok_or(Declined::Once)?;
            if tids.len() > start {
                tables.push((oid, start..tids.len()));
                if action.child_event().is_none() {
                    break;
                }
            }
        }
        Ok(&self.found)
    }
}
