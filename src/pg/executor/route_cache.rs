//! Remembering which partition a key belongs in. Dates and small numbers come again and again, and
//! the server searches the bounds for each row.
//!
//! | What `ExecFindPartition` does for a row | For a known key |
//! |---|---|
//! | Checks the root's own bounds, if it is a partition | Kept: they are on other columns |
//! | Computes the key, and searches the bounds | Needless: a statement keeps one description of them |
//! | Opens the partition, and checks that it takes inserts | Needless: the key's first row has |
//! | Goes on through each further level | Needless: only the root's own leaves are remembered |
//! | Checks a default partition's bounds, as another may have been attached | Needless: none is remembered |
//! | Looks for a cancel | Needless: the row's source does |

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Slot, catalog};

/// Ten years of days.
const KEYS: usize = 4096;
/// Fewer rows would not pay for the memory.
const ROWS_BEFORE_CACHING: u32 = 1000;

pub struct RouteCache<'q> {
    insert: ModifyTableState<'q>,
    misses: u32,
    /// The key's column, from 0. Only for a key that is one column, passed by value.
    column: Option<usize>,
    entries: Box<[(usize, *mut pg_sys::ResultRelInfo)]>,
    /// By each partition's label, whether the root's key alone leads there.
    is_direct: Vec<Option<bool>>,
}

impl<'q> RouteCache<'q> {
    pub fn new(insert: ModifyTableState<'q>) -> Self {
        Self { insert, misses: 0, column: None, entries: Box::default(), is_direct: Vec::new() }
    }

    /// As [`ModifyTableState::route`].
    #[inline(always)]
    pub fn route(&mut self, row: &mut Slot<'_>) -> ResultRelInfo<'q> {
        if !self.insert.routes_rows() {
            return self.insert.root();
        }
        let key = self.column.and_then(|column| row.first_columns(column + 1).datum(column));
        match key.map(|key| self.entries[key % KEYS]) {
            Some((known, info)) if Some(known) == key && !info.is_null() => {
                self.insert.root().check_partition_bounds(row);
                ResultRelInfo { info, node: self.insert }
            }
            _ => self.search(row, key),
        }
    }

    #[inline(never)]
    fn search(&mut self, row: &mut Slot<'_>, key: Option<usize>) -> ResultRelInfo<'q> {
        let partition = self.insert.route(row);
        if let (Some(key), Some(label)) = (key, partition.label()) {
            self.is_direct.resize(self.is_direct.len().max(label + 1), None);
            let root = self.insert.root().table().oid();
            if *self.is_direct[label]
                .get_or_insert_with(|| is_direct(partition.table().oid(), root))
            {
                self.entries[key % KEYS] = (key, partition.info);
            }
        } else if self.misses <= ROWS_BEFORE_CACHING {
            self.misses += 1;
            if self.misses == ROWS_BEFORE_CACHING {
                self.column = self.key_column();
                self.entries = vec![(0, null_mut()); self.column.map_or(0, |_| KEYS)].into();
            }
        }
        partition
    }

    fn key_column(&self) -> Option<usize> {
        let root = self.insert.root().table();
        // SAFETY: a partitioned table has a key, with at least one part. An expression's number is 0.
        let (parts, number, function) = unsafe {
            let key = &*guarded(|| raw::RelationGetPartitionKey(root.as_ptr()));
            (key.partnatts, *key.partattrs as usize, (*key.partsupfunc).fn_oid)
        };
        let column =
            number.checked_sub(1).filter(|_| parts == 1 && catalog::is_built_in(function))?;
        root.columns().get(column)?.attbyval.then_some(column)
    }
}

/// Whether it is one of the root's own leaves, and not the default.
fn is_direct(partition: Oid, root: Oid) -> bool {
    // SAFETY: a catalog lookup.
    catalog::ancestors_of(partition).first() == Some(&root)
        && unsafe { guarded(|| raw::get_default_partition_oid(root)) } != partition
}
