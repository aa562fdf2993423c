//! Sorting the entries of any B-tree, by the server's own sort.

use std::cmp::Ordering;

use pgrx::pg_sys;

use crate::btree::{HeapTid, IndexTuple, Position, SortedEntries};
use crate::pg::access::nbtree::{Btree, Comparison};
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::version;
use crate::pg::{Slot, Tid};

/// Entries in memory. The sort's ties go by TID, so each entry has its position there.
pub struct Tuplesort<'q> {
    tree: Btree<'q>,
    state: *mut pg_sys::Tuplesortstate,
    /// Holds all of the sort, which has no files.
    memory: OwnedContext,
}

impl<'q> Tuplesort<'q> {
    pub fn new(tree: Btree<'q>) -> Self {
        let memory = OwnedContext::new(c"bulkheap sort");
        // SAFETY: both are open.
        let state = memory.enter(|| unsafe {
            version::begin_btree_sort(tree.table.as_ptr(), tree.index.relation)
        });
        Self { tree, state, memory }
    }

    /// Adds a row's entry, unless the index's predicate leaves the row out.
    pub fn push(&mut self, result: ResultRelInfo<'_>, row: &mut Slot<'_>, position: Position) {
        let index = self.tree.index;
        result.with_index_values(index, row, |values, nulls| {
            let mut tid = Tid { block: position, offset: 1 }.to_raw();
            // SAFETY: there is a value for each column. The sort copies them.
            unsafe {
                pg_sys::tuplesort_putindextuplevalues(
                    self.state,
                    index.relation,
                    &mut tid,
                    values,
                    nulls,
                )
            }
        });
    }

    pub fn memory(&self) -> usize {
        self.memory.total_size()
    }

    pub fn sort(self) -> SortedTuples<'q> {
        let (mut words, mut starts) = (Vec::<u64>::new(), Vec::new());
        // SAFETY: each tuple is aligned, and a whole number of words long.
        unsafe {
            pg_sys::tuplesort_performsort(self.state);
            while let Some(tuple) =
                std::ptr::NonNull::new(pg_sys::tuplesort_getindextuple(self.state, true))
            {
                pgrx::check_for_interrupts!();
                let size = usize::from(tuple.as_ref().t_info) & pg_sys::INDEX_SIZE_MASK as usize;
                starts.push(words.len() as u32);
                words
                    .extend_from_slice(std::slice::from_raw_parts(tuple.as_ptr().cast(), size / 8));
            }
        }
        SortedTuples { comparison: self.tree.comparison(), words, starts }
    }
}

pub struct SortedTuples<'q> {
    comparison: Comparison<'q>,
    words: Vec<u64>,
    starts: Vec<u32>,
}

impl SortedTuples<'_> {
    #[inline]
    fn tuple(&self, entry: usize) -> IndexTuple<'_> {
        // SAFETY: any words are bytes.
        IndexTuple::first_of(unsafe { self.words[self.starts[entry] as usize..].align_to() }.1)
    }
}

impl SortedEntries for SortedTuples<'_> {
    fn len(&self) -> usize {
        self.starts.len()
    }

    #[inline]
    fn position(&self, entry: usize) -> Position {
        self.tuple(entry).heap_tids().next().map_or(0, HeapTid::block)
    }

    #[inline]
    fn write(&self, entry: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.tuple(entry).0);
    }

    fn compare(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        self.comparison.compare(self.tuple(entry), other)
    }

    fn has_key_of_previous(&self, entry: usize) -> bool {
        self.compare(entry, self.tuple(entry - 1)).is_eq()
    }
}
