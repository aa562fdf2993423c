//! The stored rows of one table that still lack their index entries.
//!
//! Keys of fixed-width built-in types are packed as each row comes. Any other entry is made at the
//! merge, from the stored row. So a row costs a few bytes until then, and runs no user code.

use bitvec::vec::BitVec;

use crate::btree::{HeapTid, PackedKeys, Position, SortedEntries, with_packed};
use crate::fallback::{BatchedIndexes, Timing};
use crate::memory::{self, Headroom};
use crate::merge::{Rows, merge, packed_keys};
use crate::pg::access::index::OpenIndex;
use crate::pg::access::nbtree::Btree;
use crate::pg::access::tuplesort::Tuplesort;
use crate::pg::commands::copy_lines::Lines;
use crate::pg::executor::result_rel_info::{Recheck, ResultRelInfo};
use crate::pg::{Oid, Slot, Tid};

/// For fewer rows than this, a merge costs more than stock's inserts.
const MIN_ROWS: usize = 8;
/// How often a sort's memory is looked at.
const ROWS_BETWEEN_LOOKS: Position = 16;

/// What follows a row's index entries.
pub type AfterEntries<'a> = &'a mut dyn FnMut(&mut Slot<'_>, Recheck);

enum Method<'q> {
    /// With the table's column for each of the index's.
    Packed(Btree<'q>, PackedKeys, Vec<usize>),
    Sorted(Btree<'q>),
    /// The server inserts each entry, after the merge.
    Stock,
    /// The server inserts each entry, as its row is stored.
    AtOnce,
}

pub struct Spool<'q> {
    result: ResultRelInfo<'q>,
    indexes: Vec<(OpenIndex<'q>, Method<'q>)>,
    /// How many of the table's first columns the packed keys need.
    packed_columns: usize,
    /// By position.
    tids: Vec<HeapTid>,
    /// The packed indexes whose keys have come out of order in any batch.
    unordered: Vec<Oid>,
    has_entries_at_once: bool,
}

impl<'q> Method<'q> {
    fn packed(tree: Btree<'q>) -> Option<Self> {
        let columns: Vec<_> = tree.index.table_columns().into_iter().collect::<Option<_>>()?;
        if tree.index.expressions().next().is_some() {
            return None;
        }
        Some(Self::Packed(tree, packed_keys(&tree)?, columns))
    }
}

impl<'q> Spool<'q> {
    /// `None` unless some index is merged.
    pub fn new(result: ResultRelInfo<'q>, indexes: BatchedIndexes<'q>) -> Option<Self> {
        indexes.iter().find(|(_, timing)| matches!(timing, Timing::Merged(_)))?;
        let method = |timing| match timing {
            Timing::Merged(tree) => Method::packed(tree).unwrap_or(Method::Sorted(tree)),
            Timing::AfterMerge => Method::Stock,
            Timing::AtOnce => Method::AtOnce,
        };
        let indexes: Vec<_> = indexes.into_iter().map(|(index, it)| (index, method(it))).collect();
        let packed_columns = indexes.iter().flat_map(|(_, method)| match method {
            Method::Packed(.., columns) => columns.iter().map(|column| column + 1).max(),
            _ => None,
        });
        let packed_columns = packed_columns.max().unwrap_or(0);
        Some(Self {
            result,
            has_entries_at_once: indexes.iter().any(|(_, method)| matches!(method, Method::AtOnce)),
            indexes,
            packed_columns,
            tids: Vec::new(),
            unordered: Vec::new(),
        })
    }

    pub fn batched(&self) -> impl Iterator<Item = OpenIndex<'q>> {
        let is_batched =
            |(_, it): &&(_, Method<'_>)| matches!(it, Method::Packed(..) | Method::Sorted(_));
        self.indexes.iter().filter(is_batched).map(|&(index, _)| index)
    }

    /// The indexes whose keys are packed, and have come in order so far.
    pub fn ascending_indexes(&self) -> Vec<Oid> {
        let packed = self.indexes.iter().filter(|(_, method)| matches!(method, Method::Packed(..)));
        packed
            .map(|(index, _)| index.oid())
            .filter(|index| !self.unordered.contains(index))
            .collect()
    }

    /// Whether a merge could find a duplicate.
    pub fn checks_rows(&self) -> bool {
        let mut late = self.indexes.iter().filter(|(_, method)| !matches!(method, Method::AtOnce));
        late.any(|(index, _)| index.is_unique() || index.is_exclusion())
    }

    /// The bytes that it takes for each row, with room to grow.
    pub fn row_size(&self) -> usize {
        let widths = self.indexes.iter().map(|(_, method)| match method {
            Method::Packed(_, keys, _) => keys.width(),
            _ => 0,
        });
        let size = size_of::<HeapTid>() + widths.sum::<usize>();
        size + (size + self.indexes.len()).div_ceil(8)
    }

    /// Takes the keys of the next row. Its TID follows when it is [stored](Self::row_stored).
    #[inline]
    pub fn push(&mut self, row: &mut Slot<'_>) {
        let row = row.first_columns(self.packed_columns);
        for (_, method) in &mut self.indexes {
            if let Method::Packed(_, keys, columns) = method {
                keys.push(|column, half| row.key_part(columns[column], half));
            }
        }
    }

    #[inline]
    pub fn has_entries_at_once(&self) -> bool {
        self.has_entries_at_once
    }

    /// Has the server add the entries that do not wait. None of them needs a recheck.
    #[inline]
    pub fn insert_entries_at_once(&self, stored: &mut Slot<'_>) {
        self.indexes.iter().for_each(|(index, it)| index.set_ready(matches!(it, Method::AtOnce)));
        self.result.insert_index_entries(stored);
        self.indexes.iter().for_each(|(index, _)| index.set_ready(true));
    }

    #[inline]
    pub fn row_stored(&mut self, tid: Tid) {
        memory::push(&mut self.tids, HeapTid::new(tid.block, tid.offset));
    }

    /// How many of its rows are stored.
    #[inline]
    pub fn len(&self) -> usize {
        self.tids.len()
    }

    /// Merges the batched indexes, with `memory` bytes to sort in. Every row must be stored. With
    /// `keeps_order`, an index that could refuse a row gets its entries in the order of their rows.
    pub fn merge<'a>(
        &'a mut self,
        memory: usize,
        lines: &'a Lines<'q>,
        keeps_order: bool,
    ) -> Merged<'a, 'q> {
        let (result, tids) = (self.result, std::mem::take(&mut self.tids));
        let mut rows = Rows { tids: &tids, lines, first_bad: Position::MAX };
        let merge_one = |(index, method): &mut (OpenIndex<'_>, Method<'_>)| {
            if index.is_unique() {
                index.before_unique_check();
            }
            let is_worth_it = tids.len() >= MIN_ROWS && !(keeps_order && index.can_fail());
            let is_left_out = match method {
                Method::AtOnce => false,
                Method::Stock => true,
                _ => !is_worth_it,
            };
            let mut left_out = memory::bits(is_left_out, tids.len());
            match method {
                Method::Packed(tree, keys, _) => {
                    if is_worth_it {
                        if !keys.sort(|| {
                            pgrx::check_for_interrupts!();
                        }) && !self.unordered.contains(&tree.index.oid())
                        {
                            self.unordered.push(tree.index.oid());
                        }
                        with_packed!(&*keys, keys => {
                            assert_eq!(keys.len(), tids.len(), "a row with keys was not stored");
                            merge(tree, keys, &mut rows, &mut left_out);
                        });
                    }
                    keys.clear();
                }
                Method::Sorted(tree) if is_worth_it => {
                    sort_and_merge(result, *tree, memory, &mut rows, &mut left_out)
                }
                _ => {}
            }
            left_out
        };
        let left_out: Vec<_> = self.indexes.iter_mut().map(merge_one).collect();
        Merged { result, indexes: &self.indexes, tids, lines, left_out }
    }
}

/// Rows that lack the entries of unbatched indexes, and any that a merge has left out.
#[must_use]
pub struct Merged<'a, 'q> {
    result: ResultRelInfo<'q>,
    indexes: &'a [(OpenIndex<'q>, Method<'q>)],
    tids: Vec<HeapTid>,
    lines: &'a Lines<'q>,
    /// For each index, by position.
    left_out: Vec<BitVec>,
}

impl Merged<'_, '_> {
    /// Has the server add those entries, row by row and index by index.
    pub fn finish(self, mut after: Option<AfterEntries<'_>>) {
        let lacking: Vec<_> =
            self.indexes.iter().zip(&self.left_out).filter(|(_, rows)| rows.any()).collect();
        if lacking.is_empty() && after.is_none() {
            return;
        }
        let lacks_entry = |position: usize| lacking.iter().any(|(_, rows)| rows[position]);
        let is_for_all = after.is_some();
        let rows = self
            .tids
            .iter()
            .copied()
            .zip(0..)
            .filter(|&(_, position)| is_for_all || lacks_entry(position));
        self.indexes.iter().for_each(|(index, _)| index.set_ready(false));
        self.result.table().read_own_rows(rows, |row, position| {
            self.lines.blame(position);
            let mut recheck = Recheck::NONE;
            if lacks_entry(position) {
                lacking.iter().for_each(|((index, _), rows)| index.set_ready(rows[position]));
                recheck = self.result.insert_late_entries(row);
            }
            if let Some(after) = &mut after {
                after(row, recheck);
            }
            self.result.node.reset_row_memory();
            true
        });
        self.indexes.iter().for_each(|(index, _)| index.set_ready(true));
    }
}

/// Makes entries from the stored rows, as many at a time as fit in `memory`.
fn sort_and_merge(
    result: ResultRelInfo<'_>,
    tree: Btree<'_>,
    memory: usize,
    rows: &mut Rows<'_, '_>,
    left_out: &mut BitVec,
) {
    let (mut next, count) = (0, rows.tids.len() as Position);
    while next < count.min(rows.first_bad) {
        let (mut sort, mut headroom) = (Tuplesort::new(tree), Headroom::default());
        let unread = (next..count.min(rows.first_bad))
            .map(|position| (rows.tids[position as usize], position));
        result.table().read_own_rows(unread, |row, position| {
            rows.lines.blame(position as usize);
            sort.push(result, row, position);
            result.node.reset_row_memory();
            next = position + 1;
            // The rest is for the sorted copy, and for the sort's last growth.
            let has_room = |size| size < memory / 3 && headroom.allows(size);
            next % ROWS_BETWEEN_LOOKS != 0 || Some(sort.memory()).is_some_and(has_room)
        });
        merge(&tree, &sort.sort(), rows, left_out);
    }
    left_out[next as usize..].fill(true);
}
