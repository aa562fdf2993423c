//! The stored rows of one table that still lack their index entries.
//!
//! Keys of fixed-width built-in types are packed as each row comes. Any other entry is made at the
//! merge, from the stored row. So a row costs a few bytes until then, and runs no user code.

use bitvec::vec::BitVec;

use crate::btree::{HeapTid, PackedKeys, Position, SortedEntries, push_sparingly, with_packed};
use crate::fallback::BatchedIndexes;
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
    Stock,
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
    /// The rows come from several processes, so their order means nothing.
    pub has_any_order: bool,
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
    pub fn new(result: ResultRelInfo<'q>, indexes: BatchedIndexes<'q>) -> Self {
        let method = |tree| Method::packed(tree).unwrap_or(Method::Sorted(tree));
        let indexes: Vec<_> = indexes
            .into_iter()
            .map(|(index, tree)| (index, tree.map_or(Method::Stock, method)))
            .collect();
        let packed_columns = indexes.iter().flat_map(|(_, method)| match method {
            Method::Packed(.., columns) => columns.iter().map(|column| column + 1).max(),
            _ => None,
        });
        let packed_columns = packed_columns.max().unwrap_or(0);
        Self {
            result,
            indexes,
            packed_columns,
            tids: Vec::new(),
            unordered: Vec::new(),
            has_any_order: false,
        }
    }

    pub fn batched(&self) -> impl Iterator<Item = OpenIndex<'q>> {
        let is_batched = |(_, method): &&(_, Method<'_>)| !matches!(method, Method::Stock);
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
        self.indexes.iter().any(|(index, _)| index.is_unique() || index.is_exclusion())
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
    pub fn row_stored(&mut self, tid: Tid) {
        push_sparingly(&mut self.tids, HeapTid::new(tid.block, tid.offset));
    }

    pub fn is_empty(&self) -> bool {
        self.tids.is_empty()
    }

    /// A merge is fast only where equal keys come in the order of their TIDs.
    fn order_by_place(&mut self) {
        let (mut pages, mut start) = (Vec::new(), 0);
        for page in self.tids.chunk_by(|a, b| a.block() == b.block()) {
            pages.push(start..start + page.len());
            start += page.len();
        }
        pages.sort_by_key(|page| self.tids[page.start]);
        let mut positions = vec![0; self.tids.len()];
        pages.iter().cloned().flatten().zip(0..).for_each(|(old, new)| positions[old] = new);
        for (_, method) in &mut self.indexes {
            if let Method::Packed(_, keys, _) = method {
                keys.renumber(&positions);
            }
        }
        drop(positions);
        let mut tids = Vec::with_capacity(self.tids.len());
        pages.into_iter().for_each(|page| tids.extend_from_slice(&self.tids[page]));
        self.tids = tids;
    }

    /// Merges the batched indexes, with `memory` bytes to sort in. Every row must be stored.
    pub fn merge<'a>(&'a mut self, memory: usize, lines: &'a Lines<'q>) -> Merged<'a, 'q> {
        if self.has_any_order && !self.tids.is_sorted() {
            self.order_by_place();
        }
        let (result, tids) = (self.result, std::mem::take(&mut self.tids));
        let mut rows = Rows { tids: &tids, lines, first_bad: Position::MAX };
        let is_worth_it = tids.len() >= MIN_ROWS;
        let merge_one = |(index, method): &mut (OpenIndex<'_>, Method<'_>)| {
            if index.is_unique() {
                index.before_unique_check();
            }
            let mut left_out =
                BitVec::repeat(!is_worth_it || matches!(method, Method::Stock), tids.len());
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
                recheck = self.result.insert_index_entries(row);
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
        let mut sort = Tuplesort::new(tree);
        let unread = (next..count.min(rows.first_bad))
            .map(|position| (rows.tids[position as usize], position));
        result.table().read_own_rows(unread, |row, position| {
            rows.lines.blame(position as usize);
            sort.push(result, row, position);
            result.node.reset_row_memory();
            next = position + 1;
            // The rest is for the sorted copy, and for the sort's last growth.
            next % ROWS_BETWEEN_LOOKS != 0 || sort.memory() < memory / 3
        });
        merge(&tree, &sort.sort(), rows, left_out);
    }
    left_out[next as usize..].fill(true);
}
