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

use crate::pg::catalog::partitions;
use crate::pg::{ModifyTableState, ResultRelInfo, Slot, catalog};

/// Ten years of days.
const KEYS: usize = 4096;
/// Fewer rows would not pay for the memory.
const ROWS_BEFORE_CACHING: u32 = 1000;

pub struct RouteCache<'q> {
    insert: ModifyTableState<'q>,
    misses: u32,
    /// The key's column, from 0. Only for a key that is one column, passed by value.
    column: Option<usize>,
    /// Keys, each with its partition's label.
    entries: Box<[Option<(usize, u32)>]>,
    /// By label, each partition that rows have gone to, if the root's key alone leads there.
    direct: Vec<Option<Option<ResultRelInfo<'q>>>>,
}

impl<'q> RouteCache<'q> {
    pub fn new(insert: ModifyTableState<'q>) -> Self {
        Self { insert, misses: 0, column: None, entries: Box::default(), direct: Vec::new() }
    }

    /// The table that `row` belongs in. A partition's first row locks it for writing.
    #[inline(always)]
    pub fn route(&mut self, row: &mut Slot<'_>) -> ResultRelInfo<'q> {
        if !self.insert.routes_rows() {
            return self.insert.root();
        }
        let key = self.column.and_then(|column| row.first_columns(column + 1).datum(column));
        let entry = key.and_then(|key| self.entries[key % KEYS].filter(|entry| entry.0 == key));
        match entry.and_then(|(_, label)| self.direct[label as usize].flatten()) {
            Some(partition) => {
                self.insert.root().check_partition_bounds(row);
                partition
            }
            None => self.search(row, key),
        }
    }

    #[inline(never)]
    fn search(&mut self, row: &mut Slot<'_>, key: Option<usize>) -> ResultRelInfo<'q> {
        let partition = self.insert.route(row);
        if let (Some(key), Some(label)) = (key, partition.label()) {
            self.direct.resize(self.direct.len().max(label + 1), None);
            let (root, oid) = (self.insert.root().table().oid(), partition.table().oid());
            let is_direct = || {
                catalog::ancestors_of(oid).first() == Some(&root)
                    && partitions::default_of(root) != oid
            };
            self.direct[label].get_or_insert_with(|| is_direct().then_some(partition));
            self.entries[key % KEYS] = Some((key, label as u32));
        } else if self.misses <= ROWS_BEFORE_CACHING {
            self.misses += 1;
            if self.misses == ROWS_BEFORE_CACHING {
                self.column = self.insert.root().table().partition_key_by_value();
                self.entries = vec![None; self.column.map_or(0, |_| KEYS)].into();
            }
        }
        partition
    }
}
