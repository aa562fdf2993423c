//! Finding a key's leaf in a B-tree by guesses, which call no function of the index.
//!
//! This goes down as `_bt_search` does, with one page locked at a time. It never moves right, finishes no
//! split, and may end on any leaf. So the caller must prove by the leaf's own tuples that it is the right
//! one, and otherwise have the server search.
//!
//! A page that a link has led to is not recycled while our transaction keeps its id or its snapshot.

use std::cell::Cell;
use std::cmp::Ordering;
use std::ffi::c_int;
use std::ops::Range;
use std::rc::Rc;

use pgrx::pg_sys::{self, Buffer};

use crate::backoff::Backoff;
use crate::btree::{IndexTuple, LeafPage, Opaque};
use crate::pg::access::leaves_ahead::LeavesAhead;
use crate::pg::storage::buffer;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::version;
use crate::sort::{partition_point, partition_point_near};

pub(super) const BT_READ: c_int = raw::BT_READ as c_int;
pub(super) const BT_WRITE: c_int = raw::BT_WRITE as c_int;

/// Keys that follow each other so closely are found with fewer comparisons from the last than from a guess.
const MOST_STEP: usize = 3;

/// The way to the latest leaf, in one index.
#[derive(Default)]
pub struct Path {
    /// From the root down, each page and the offset of its downlink.
    steps: Vec<(u32, u16)>,
    ahead: LeavesAhead,
    pub guesses: Backoff,
    /// The leaf and the offset of the latest [place](Self::find_place), and whether the one before had that leaf.
    place: Rc<Cell<(u32, usize)>>,
    is_clustered: bool,
    /// And whether it was only a few tuples before.
    is_stepping: bool,
    /// Another search has just set the place, most likely for the same key.
    is_following: bool,
}

/// Where a key belongs.
pub(super) struct Place {
    /// Pinned and locked.
    pub leaf: Buffer,
    /// The offset of the first tuple that is not below the key.
    pub first: usize,
    /// False if that tuple is known to be above it.
    pub may_have_key: bool,
}

/// How a search for a key's place compares it with the tuples of a page.
pub(super) struct Questions<G, B> {
    /// A cheap guess at whether a tuple is below the key, if one can be made.
    pub seems_below: Option<G>,
    /// How the key compares with the tuple at an offset, as `_bt_compare` has it for a key with no TID.
    pub compare: B,
}

/// # Safety
/// The buffer stays locked while the result is used.
#[inline]
pub(super) unsafe fn page_of<'a>(buffer: Buffer) -> LeafPage<'a> {
    // SAFETY: a buffer is a page long.
    LeafPage(unsafe { &*pg_sys::BufferGetPage(buffer).cast() })
}

impl Path {
    /// Has each search start where the other path's has ended. Both are of one index.
    pub fn follow(&mut self, other: &Self) {
        (self.place, self.is_following) = (other.place.clone(), true);
    }

    /// Locks the first leaf that could have a key, and finds its first tuple that is not below that. It starts on
    /// the latest leaf for as long as keys keep falling there. `search` has the server lock the leaf, and gives
    /// no buffer for an index with no page.
    ///
    /// # Safety
    /// As for [`Self::guess`].
    #[inline]
    pub(super) unsafe fn find_place(
        &mut self,
        (index, table): (pg_sys::Relation, pg_sys::Relation),
        access: c_int,
        Questions { seems_below, compare }: Questions<
            impl Fn(IndexTuple<'_>) -> bool,
            impl Fn(LeafPage<'_>, usize) -> Ordering,
        >,
        search: impl FnOnce() -> Buffer,
    ) -> Option<Place> {
        let has_key = Cell::new(false);
        let is_below = |page: LeafPage<'_>, at| {
            let order = compare(page, at);
            // A search's last question that ends so is about the tuple that it finds.
            has_key.update(|earlier| if order.is_gt() { earlier } else { order.is_eq() });
            order.is_gt()
        };
        let first_on = |page: LeafPage<'_>, known: Option<usize>| {
            let (all, is_below) = (page.offsets(), |at| is_below(page, at));
            match known.or_else(|| seems_below.as_ref().map(|it| page.search(all.clone(), it))) {
                Some(guess) => {
                    partition_point_near(all.clone(), guess.clamp(all.start, all.end), is_below)
                }
                None => partition_point(all.clone(), all.end, is_below),
            }
        };
        let prove = |page: LeafPage<'_>, known| {
            let (all, first, opaque) = (page.offsets(), first_on(page, known), Opaque::of(page.0));
            let is_its = (first > all.start || opaque.previous == 0)
                && (first < all.end || page.high_key().is_none() || !is_below(page, 1))
                && !opaque.has_incomplete_split();
            is_its.then_some(first)
        };
        // SAFETY: each page is read under its lock, and the latest leaf is of this index.
        unsafe {
            let (block, offset) = self.place.get();
            let again = (block != 0 && (self.is_clustered || self.is_following)).then(|| {
                let leaf = guarded(|| {
                    let leaf = buffer::read_again(index, block);
                    raw::_bt_lockbuf(index, leaf, access);
                    leaf
                });
                let near = if self.is_following {
                    Some(offset)
                } else {
                    self.is_stepping.then_some(offset + 1)
                };
                let (page, offset) = (page_of(leaf), near);
                // Keys that ascend belong at the end.
                let known = offset.or(page.high_key().is_none().then_some(page.offsets().end));
                let first = (page.level() == Some(0)).then(|| prove(page, known)).flatten();
                if first.is_none() {
                    guarded(|| raw::_bt_relbuf(index, leaf));
                }
                Some((leaf, first?))
            });
            let (leaf, first) = (again.flatten())
                .or_else(|| {
                    let seems_below = seems_below.as_ref()?;
                    self.guess(
                        (index, table),
                        (access, 0..1),
                        |_, pivot| seems_below(pivot),
                        |it| prove(it, None),
                    )
                })
                .or_else(|| {
                    Some(search())
                        .filter(|&leaf| leaf != 0)
                        .map(|leaf| (leaf, first_on(page_of(leaf), None)))
                })?;
            self.is_clustered = raw::BufferGetBlockNumber(leaf) == block;
            self.is_stepping = self.is_clustered && first.wrapping_sub(offset) <= MOST_STEP;
            self.place.set((raw::BufferGetBlockNumber(leaf), first));
            Some(Place {
                leaf,
                first,
                may_have_key: has_key.get() || first == page_of(leaf).offsets().end,
            })
        }
    }

    /// Whether the leaf is the root.
    pub(super) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Takes over the result of `_bt_search`, and frees that.
    ///
    /// # Safety
    /// The stack is valid or null, and is not used again.
    pub(super) unsafe fn set(&mut self, stack: raw::BTStack) {
        // SAFETY: each entry links to that of its parent, or to none.
        unsafe {
            let entries = std::iter::successors(stack.as_ref(), |it| it.bts_parent.as_ref());
            self.steps.clear();
            self.steps.extend(entries.map(|it| (it.bts_blkno, it.bts_offset)));
            guarded(|| raw::_bt_freestack(stack));
        }
        self.steps.reverse();
    }

    /// Lends it to the server as a stack. It must not be empty.
    pub(super) fn as_stack(&self, work: impl FnOnce(raw::BTStack)) {
        let mut entries = Vec::with_capacity(self.steps.len());
        let mut bts_parent = std::ptr::null_mut();
        for &(bts_blkno, bts_offset) in &self.steps {
            entries.push(raw::BTStackData { bts_blkno, bts_offset, bts_parent });
            bts_parent = entries.as_mut_ptr().wrapping_add(entries.len() - 1);
        }
        work(bts_parent);
    }

    /// Locks a live leaf as `access` asks, and returns it if `prove` accepts it. `is_below` guesses whether a
    /// pivot is below one of these keys, which ascend. The leaf is for the first. If there are more, it starts at
    /// the latest leaf's parent where that seems right, and looks ahead for their leaves.
    ///
    /// # Safety
    /// The relations are a B-tree and its table, both open, and the path is of that index.
    #[inline]
    pub(super) unsafe fn guess<T>(
        &mut self,
        (index, table): (pg_sys::Relation, pg_sys::Relation),
        (access, keys): (c_int, Range<usize>),
        is_below: impl Fn(usize, IndexTuple<'_>) -> bool,
        prove: impl FnOnce(LeafPage<'_>) -> Option<T>,
    ) -> Option<(Buffer, T)> {
        self.guesses.allows_try().then_some(())?;
        // SAFETY: each page is read under its lock, and each block is from a link in this index.
        unsafe {
            let foreseen = self.ahead.take(keys.start, index).zip(self.steps.last_mut());
            let leaf = match foreseen {
                Some(((block, downlink), last_step)) => {
                    *last_step = downlink;
                    Some(guarded(|| raw::_bt_getbuf(index, block, access)))
                }
                None => self.descend((index, table), (access, keys), is_below),
            };
            if let Some(leaf) = leaf {
                if page_of(leaf).level() == Some(0)
                    && let Some(proof) = prove(page_of(leaf))
                {
                    return Some((leaf, proof));
                }
                guarded(|| raw::_bt_relbuf(index, leaf));
            }
        }
        self.steps.clear();
        self.guesses.note_miss();
        None
    }

    /// Locks the page that a parent of leaves links to.
    #[inline]
    unsafe fn descend(
        &mut self,
        (index, table): (pg_sys::Relation, pg_sys::Relation),
        (access, keys): (c_int, Range<usize>),
        is_below: impl Fn(usize, IndexTuple<'_>) -> bool,
    ) -> Option<Buffer> {
        let is_below_first = |pivot: IndexTuple<'_>| is_below(keys.start, pivot);
        // SAFETY: each page is read under its lock, and each block is from a link in this index.
        unsafe {
            let release = |buffer| guarded(|| raw::_bt_relbuf(index, buffer));
            let parent = self.steps.pop().filter(|_| keys.start > 0).and_then(|(block, _)| {
                let buffer = guarded(|| raw::_bt_getbuf(index, block, BT_READ));
                let covers = page_of(buffer).level() == Some(1)
                    && !page_of(buffer).high_key().is_some_and(is_below_first);
                if !covers {
                    release(buffer);
                }
                covers.then_some(buffer)
            });
            let mut buffer = parent.unwrap_or_else(|| {
                self.steps.clear();
                guarded(|| version::btree_root(index, table))
            });
            while buffer != 0
                && let Some(level @ 1..) = page_of(buffer).level()
            {
                let (page, offsets) = (page_of(buffer), page_of(buffer).offsets());
                // The first downlink has no key.
                let offset = page.search(offsets.start + 1..offsets.end, is_below_first) - 1;
                let child = page.tuple(offset).downlink();
                self.steps.push((raw::BufferGetBlockNumber(buffer), offset as u16));
                if level == 1 {
                    self.ahead.fill(
                        (raw::BufferGetBlockNumber(buffer), page),
                        offset,
                        keys,
                        is_below,
                    );
                    release(buffer);
                    self.ahead.fetch(index);
                    return Some(guarded(|| raw::_bt_getbuf(index, child, access)));
                }
                buffer = guarded(|| raw::_bt_relandgetbuf(index, buffer, child, BT_READ));
            }
            if buffer != 0 {
                release(buffer);
            }
        }
        None
    }
}
