//! The rows that refer to one parent row, in any of its child's partitions.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::scans::{Scan, Scans};
use crate::decide::{Kind, Reason};
use crate::pg::access::referencing::{ChildTable, KeyValues, Snapshots};
use crate::pg::catalog::key_action::KeyAction;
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
    pub fn new(action: Rc<KeyAction>) -> Self {
        Self { action, tables: FxHashMap::default(), left: Vec::new(), found: FoundRows::default() }
    }

    /// `commands` are the one that has changed the parent, and the current one. An error leaves the search to the
    /// trigger.
    #[inline]
    pub fn find(
        &mut self,
        key: &KeyValues<'_>,
        snapshots: Snapshots<'_>,
        commands: (u32, u32),
    ) -> Result<&FoundRows, Option<Reason>> {
        let (action, FoundRows { tids, tables }) = (&self.action, &mut self.found);
        tids.clear();
        tables.clear();
        self.left.clear();
        self.left.push(action.child);
        while let Some(oid) = self.left.pop() {
            let start = tids.len();
            let most = MOST_ROWS.checked_sub(start).ok_or(None)?;
            match self.tables.entry(oid).or_insert_with(|| (ChildTable::open(action, oid), None)) {
                (ChildTable::Partitioned(table), _) => {
                    let first = self.left.len();
                    table.partitions_for(key, &mut self.left).map(|()| self.left[first..].reverse())
                }
                (ChildTable::Indexed(table), _) => table.find(key, snapshots, most, tids),
                (ChildTable::Unindexed(table), scan) => scan
                    .get_or_insert_with(|| Scans::of(table))
                    .find(table, key, snapshots, commands, tids),
                (ChildTable::OddlyIndexed, _) => {
                    return Err(Some(Kind::ChildIndex.because_of(action.name.clone())));
                }
                (ChildTable::Closed, _) => None,
            }
            .ok_or(None)?;
            if tids.len() > start {
                tables.push((oid, start..tids.len()));
            }
        }
        Ok(&self.found)
    }
}
