//! Building a whole B-tree: its entries are sorted within a budget of memory, and packed into pages.
//!
//! The pages are those that `nbtsort.c` makes of the same entries, under the same block numbers.

mod duplicates;
mod pages;
mod runs;
mod sorter;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

pub use pages::Loader;
pub use runs::Files;
pub use sorter::Sorter;

use super::{HeapTid, IndexTuple, SortedEntries};
use crate::page::PAGE_SIZE;
use crate::team::Team;

/// The row of an entry, as a number that sorts as its TID does.
#[derive(Clone, Copy)]
pub struct Row(pub u64);

impl Row {
    /// No heap page has more rows.
    const OFFSET_BITS: usize = 9;

    /// A dead row gets an entry too, but is no duplicate.
    #[inline]
    pub fn new(tid: HeapTid, is_dead: bool) -> Self {
        assert!(tid.offset() < 1 << Self::OFFSET_BITS);
        let place = u64::from(tid.block()) << Self::OFFSET_BITS | u64::from(tid.offset());
        Self(place << 1 | u64::from(is_dead))
    }

    /// How many bits the rows of a table of so many blocks take.
    pub fn bits(blocks: u32) -> usize {
        (u32::BITS - blocks.leading_zeros()) as usize + Self::OFFSET_BITS + 1
    }

    #[inline]
    fn tid(self) -> HeapTid {
        let place = self.0 >> 1;
        HeapTid::new((place >> Self::OFFSET_BITS) as u32, place as u16 % (1 << Self::OFFSET_BITS))
    }

    #[inline]
    fn is_dead(self) -> bool {
        self.0 & 1 == 1
    }
}

/// Entries in memory. In a file each is a *record*, whose size is a multiple of 8.
pub trait Entries: SortedEntries {
    /// The bytes that they take, with those that a sort adds.
    fn memory(&self) -> usize;

    fn sort(&mut self, team: Team);

    /// Forgets them, and keeps their memory.
    fn clear(&mut self);

    /// The same between two runs. What it keeps counts as its memory.
    fn restart(&mut self) {
        self.clear();
    }

    fn free(&mut self);

    fn row(&self, entry: usize) -> Row;

    /// Whether its values are the very same as those of the entry before it, if that is plain to see.
    fn has_bytes_of_previous(&self, entry: usize) -> Option<bool>;

    /// Call for each entry in turn.
    fn write_record(&self, entry: usize, out: &mut Vec<u8>);

    /// That of the record which starts with these eight or more bytes.
    fn record_size(bytes: &[u8]) -> usize;

    /// By their keys, and then their rows.
    fn compare_records(&self, a: &[u8], b: &[u8]) -> Ordering;

    /// Adds one or more records that were written one after another.
    fn add_run(&mut self, records: &[u8]);
}

/// What a build asks of the server about its index.
pub trait Index {
    /// Appends the high key for a leaf that ends between these tuples.
    fn truncate(&self, last_left: IndexTuple<'_>, first_right: IndexTuple<'_>, out: &mut Vec<u8>);

    /// Whether their keys have the same bytes once they are decompressed.
    fn have_same_image(&self, a: IndexTuple<'_>, b: IndexTuple<'_>) -> bool;

    fn refuse_size(&self, tuple: IndexTuple<'_>) -> !;

    fn refuse_duplicate(&self, tuple: IndexTuple<'_>) -> !;
}

/// A finished page with its block, and how many entries have been loaded by then.
pub type WritePage<'a> = &'a mut dyn FnMut(&[u8; PAGE_SIZE], u32, u64);
