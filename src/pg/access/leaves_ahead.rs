//! The leaves that the next sorted keys seem to belong on.
//!
//! Where each key of a batch has a leaf to itself, most of its time goes to waiting for that leaf: from the disk,
//! or else from memory. So the next few are asked for while this one is changed.

use std::collections::VecDeque;
use std::ops::Range;

use branches::prefetch_read_data;
use pgrx::pg_sys;

use crate::btree::{IndexTuple, LeafPage};
use crate::page::PAGE_SIZE;
use crate::pg::sys::raw::{self, guarded};
use crate::sort::partition_point;

/// Found in one visit to their parent.
const MOST_LEAVES: usize = 32;
/// So many are on their way at a time.
const DISTANCE: usize = 2;
const LINE_SIZE: usize = 64;

#[derive(Default)]
pub struct LeavesAhead {
    parent: u32,
    leaves: VecDeque<Leaf>,
    /// How many of them have been asked for.
    fetched: usize,
}

struct Leaf {
    first_key: usize,
    block: u32,
    /// Of its downlink.
    offset: u16,
}

impl LeavesAhead {
    /// The first of the keys belongs under this offset of the parent.
    #[inline]
    pub fn fill(
        &mut self,
        (block, parent): (u32, LeafPage<'_>),
        mut offset: usize,
        mut keys: Range<usize>,
        is_below: impl Fn(usize, IndexTuple<'_>) -> bool,
    ) {
        if block == self.parent && !self.leaves.is_empty() {
            return;
        }
        self.leaves.clear();
        (self.parent, self.fetched) = (block, 0);
        let end = parent.offsets().end;
        while self.leaves.len() < MOST_LEAVES && offset + 1 < end {
            let next = parent.tuple(offset + 1);
            keys.start = partition_point(keys.start + 1..keys.end, 1, |key| !is_below(key, next));
            if keys.is_empty() {
                return;
            }
            offset =
                partition_point(offset + 2..end, 1, |at| is_below(keys.start, parent.tuple(at)))
                    - 1;
            if offset + 1 == end && parent.high_key().is_some_and(|it| is_below(keys.start, it)) {
                return;
            }
            let block = parent.tuple(offset).downlink();
            self.leaves.push_back(Leaf { first_key: keys.start, block, offset: offset as u16 });
        }
    }

    /// A key's block and the place of its downlink, if it is the first for one of the leaves.
    ///
    /// # Safety
    /// As for [`Self::fetch`].
    #[inline]
    pub unsafe fn take(
        &mut self,
        key: usize,
        index: pg_sys::Relation,
    ) -> Option<(u32, (u32, u16))> {
        while self.leaves.front()?.first_key <= key {
            let leaf = self.leaves.pop_front()?;
            self.fetched = self.fetched.saturating_sub(1);
            if leaf.first_key == key {
                // SAFETY: the index is open.
                unsafe { self.fetch(index) };
                return Some((leaf.block, (self.parent, leaf.offset)));
            }
        }
        None
    }

    /// # Safety
    /// The index is open, and is that of the leaves.
    #[inline]
    pub unsafe fn fetch(&mut self, index: pg_sys::Relation) {
        for leaf in self.leaves.iter().take(DISTANCE).skip(self.fetched) {
            let main = pg_sys::ForkNumber::MAIN_FORKNUM;
            // SAFETY: the block is from a link in this index. The buffer is not pinned, and so is not read.
            unsafe {
                let buffer = guarded(|| raw::PrefetchBuffer(index, main, leaf.block)).recent_buffer;
                if buffer > 0 {
                    let page = pg_sys::BufferGetPage(buffer).cast::<u8>();
                    // Its line pointers, its high key and its lock.
                    (0..16).for_each(|line| prefetch_read_data::<_, 0>(page.add(line * LINE_SIZE)));
                    prefetch_read_data::<_, 0>(page.add(PAGE_SIZE - LINE_SIZE));
                    prefetch_read_data::<_, 0>(pg_sys::BufferDescriptors.add(buffer as usize - 1));
                }
            }
            self.fetched += 1;
        }
    }
}
