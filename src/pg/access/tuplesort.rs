//! Sorting the entries of any B-tree, by the server's own sort.

use std::cmp::Ordering;

use pgrx::pg_sys;

use crate::btree::{HeapTid, IndexTuple, MAX_TUPLE_SIZE, Position, SortedEntries};
use crate::memory;
use crate::pg::access::nbtree::{Btree, Comparison};
use crate::pg::sys::memory::OwnedContext;
use crate::pg::{IndexValues, Tid, version};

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
            version::begin_btree_sort(tree.table().as_ptr(), tree.index().relation)
        });
        Self { tree, state, memory }
    }

    pub fn push(&mut self, entry: &IndexValues<'_>, position: Position) {
        let (index, (values, nulls)) = (self.tree.index().relation, entry.as_ptrs());
        assert!(entry.index.relation == index);
        // SAFETY: the values are this index's, and the sort copies them.
        unsafe {
            pg_sys::tuplesort_putindextuplevalues(
                self.state,
                index,
                &mut tid_for(position),
                values,
                nulls,
            )
        }
    }

    pub fn push_all(&mut self, tuples: IndexTuples<'q>) {
        for tuple in (0..tuples.starts.len()).map(|number| tuples.get(number)) {
            pgrx::check_for_interrupts!();
            tuples.tree.with_values(tuple, |values| self.push(values, position_in(tuple)));
        }
    }

    pub fn memory(&self) -> usize {
        self.memory.total_size()
    }

    pub fn sort(self) -> SortedTuples<'q> {
        let mut tuples = IndexTuples::new(self.tree);
        // SAFETY: the sort returns index tuples.
        unsafe {
            pg_sys::tuplesort_performsort(self.state);
            while let Some(tuple) = pg_sys::tuplesort_getindextuple(self.state, true).as_ref() {
                pgrx::check_for_interrupts!();
                tuples.push_raw(tuple);
            }
        }
        SortedTuples { comparison: self.tree.comparison(), tuples }
    }
}

fn tid_for(position: Position) -> pg_sys::ItemPointerData {
    Tid { block: position, offset: 1 }.to_raw()
}

#[inline]
fn position_in(tuple: IndexTuple<'_>) -> Position {
    tuple.heap_tids().next().map_or(0, HeapTid::block)
}

/// Tuples of one index.
pub struct IndexTuples<'q> {
    tree: Btree<'q>,
    words: Vec<u64>,
    starts: Vec<u32>,
}

impl<'q> IndexTuples<'q> {
    pub fn new(tree: Btree<'q>) -> Self {
        Self { tree, words: Vec::new(), starts: Vec::new() }
    }

    /// How many there are, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.starts.len(), size_of_val(&self.words[..]))
    }

    /// # Safety
    /// The server has formed it, so it is aligned, and a whole number of words long.
    unsafe fn push_raw(&mut self, tuple: *const pg_sys::IndexTupleData) {
        // SAFETY: an index tuple has its size in its header.
        let words = unsafe {
            let size = usize::from((*tuple).t_info) & pg_sys::INDEX_SIZE_MASK as usize;
            std::slice::from_raw_parts(tuple.cast(), size / 8)
        };
        memory::push(&mut self.starts, self.words.len() as u32);
        memory::extend(&mut self.words, words);
    }

    /// Returns false for an entry that the B-tree would refuse.
    pub fn push(&mut self, entry: &IndexValues<'_>, position: Position) -> bool {
        let (index, (values, nulls)) = (self.tree.index(), entry.as_ptrs());
        assert!(entry.index.relation == index.relation);
        // SAFETY: the values are this index's.
        unsafe {
            let tuple = pg_sys::index_form_tuple(index.data().rd_att, values, nulls);
            (*tuple).t_tid = tid_for(position);
            self.push_raw(tuple);
            pg_sys::pfree(tuple.cast());
        }
        let fits = self.get(self.starts.len() - 1).0.len() <= MAX_TUPLE_SIZE;
        if !fits {
            self.forget(position);
        }
        fits
    }

    /// Drops the latest tuple, if it is of this position.
    pub fn forget(&mut self, position: Position) {
        if self
            .starts
            .len()
            .checked_sub(1)
            .is_some_and(|last| position_in(self.get(last)) == position)
        {
            self.words.truncate(self.starts.pop().map_or(0, |start| start as usize));
        }
    }

    #[inline]
    fn get(&self, number: usize) -> IndexTuple<'_> {
        // SAFETY: any words are bytes.
        IndexTuple::first_of(unsafe { self.words[self.starts[number] as usize..].align_to() }.1)
    }
}

pub struct SortedTuples<'q> {
    comparison: Comparison<'q>,
    tuples: IndexTuples<'q>,
}

impl SortedEntries for SortedTuples<'_> {
    fn len(&self) -> usize {
        self.tuples.starts.len()
    }

    #[inline]
    fn position(&self, entry: usize) -> Position {
        position_in(self.tuples.get(entry))
    }

    #[inline]
    fn write(&self, entry: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.tuples.get(entry).0);
    }

    fn compare(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        self.comparison.compare(self.tuples.get(entry), other)
    }

    fn has_key_of_previous(&self, entry: usize) -> bool {
        self.compare(entry, self.tuples.get(entry - 1)).is_eq()
    }
}
