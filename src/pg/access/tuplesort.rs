//! Sorting the entries of any B-tree, by the server's own sort.

use std::cmp::Ordering;

use pgrx::pg_sys::{self, Datum};

use crate::btree::{HeapTid, IndexTuple, MAX_TUPLE_SIZE, Position, SortedEntries};
use crate::memory;
use crate::pg::access::aminsert::NewEntry;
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
        // SAFETY: it passes a value for each column.
        result.with_index_values(self.tree.index, row, |values, nulls| unsafe {
            self.push_values(values, nulls, position)
        });
    }

    /// # Safety
    /// There is a value for each of the index's columns.
    unsafe fn push_values(&mut self, values: *mut Datum, nulls: *mut bool, position: Position) {
        let (index, tid) =
            (self.tree.index.relation, &mut Tid { block: position, offset: 1 }.to_raw());
        // SAFETY: the caller's. The sort copies them.
        unsafe { pg_sys::tuplesort_putindextuplevalues(self.state, index, tid, values, nulls) }
    }

    pub fn memory(&self) -> usize {
        self.memory.total_size()
    }

    pub fn sort(self) -> SortedTuples<'q> {
        let mut tuples = IndexTuples::default();
        // SAFETY: the sort returns index tuples.
        unsafe {
            pg_sys::tuplesort_performsort(self.state);
            while let Some(tuple) = pg_sys::tuplesort_getindextuple(self.state, true).as_ref() {
                pgrx::check_for_interrupts!();
                tuples.push(tuple);
            }
        }
        SortedTuples { comparison: self.tree.comparison(), tuples }
    }
}

/// Tuples of one index.
#[derive(Default)]
pub struct IndexTuples {
    words: Vec<u64>,
    starts: Vec<u32>,
}

impl IndexTuples {
    /// # Safety
    /// The server has formed it, so it is aligned, and a whole number of words long.
    unsafe fn push(&mut self, tuple: *const pg_sys::IndexTupleData) {
        // SAFETY: the caller's.
        let words = unsafe {
            let size = usize::from((*tuple).t_info) & pg_sys::INDEX_SIZE_MASK as usize;
            std::slice::from_raw_parts(tuple.cast(), size / 8)
        };
        memory::push(&mut self.starts, self.words.len() as u32);
        memory::extend(&mut self.words, words);
    }

    /// Adds an entry's tuple, and returns its size. `None` if the B-tree would refuse it.
    pub fn push_entry(&mut self, tree: &Btree<'_>, entry: &NewEntry<'_>) -> Option<usize> {
        let (values, nulls) = (entry.values.as_ptr().cast_mut(), entry.nulls.as_ptr().cast_mut());
        // SAFETY: the entry is of this index. The server only reads its values.
        unsafe {
            let tuple = pg_sys::index_form_tuple(tree.index.data().rd_att, values, nulls);
            self.push(tuple);
            pg_sys::pfree(tuple.cast());
        }
        let size = self.get(self.starts.len() - 1).0.len();
        if size > MAX_TUPLE_SIZE {
            self.pop();
            return None;
        }
        Some(size)
    }

    pub fn pop(&mut self) {
        self.words.truncate(self.starts.pop().map_or(0, |start| start as usize));
    }

    #[inline]
    fn get(&self, number: usize) -> IndexTuple<'_> {
        // SAFETY: any words are bytes.
        IndexTuple::first_of(unsafe { self.words[self.starts[number] as usize..].align_to() }.1)
    }

    /// Each one's position is its number here.
    pub fn sort<'q>(self, tree: Btree<'q>) -> SortedTuples<'q> {
        const MOST: usize = pg_sys::INDEX_MAX_KEYS as usize;
        let (mut values, mut nulls) = ([Datum::null(); MOST], [false; MOST]);
        let (values, nulls) = (values.as_mut_ptr(), nulls.as_mut_ptr());
        let mut sort = Tuplesort::new(tree);
        for number in 0..self.starts.len() {
            pgrx::check_for_interrupts!();
            // SAFETY: the tuple is of this index, and is only read.
            unsafe {
                let tuple = self.get(number).0.as_ptr().cast_mut().cast();
                pg_sys::index_deform_tuple(tuple, tree.index.data().rd_att, values, nulls);
                sort.push_values(values, nulls, number as Position);
            }
        }
        drop(self);
        sort.sort()
    }
}

pub struct SortedTuples<'q> {
    comparison: Comparison<'q>,
    tuples: IndexTuples,
}

impl SortedTuples<'_> {
    #[inline]
    fn tuple(&self, entry: usize) -> IndexTuple<'_> {
        self.tuples.get(entry)
    }
}

impl SortedEntries for SortedTuples<'_> {
    fn len(&self) -> usize {
        self.tuples.starts.len()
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
