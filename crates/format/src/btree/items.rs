//! A leaf's old and new tuples in one sequence, which may be too long for a page.

use super::leaf::{CAPACITY, LINE_POINTER_SIZE};
use super::tuple::{TID_SIZE, write_posting_header};
use super::{IndexTuple, MAX_TUPLE_SIZE};

/// The bytes in a leaf of one key, by `BTREE_SINGLEVAL_FILLFACTOR`.
pub(super) const SINGLE_KEY_FILL: usize = CAPACITY * 96 / 100;

/// Stock's limit for a posting list.
const LARGEST_LIST: usize = MAX_TUPLE_SIZE / 2 / 8 * 8;

/// Stock fills a leaf of one key with so many lists, of which the last is shorter. It merges nothing
/// after those, so with more lists its own insertions would split a leaf that has room for their TIDs.
const SINGLE_KEY_LISTS: usize = 6;

/// The limit for the last of those lists.
fn last_list_size(key_size: usize) -> usize {
    let to_fillfactor = LARGEST_LIST - (CAPACITY - SINGLE_KEY_FILL);
    let others = (SINGLE_KEY_LISTS - 1) * (LARGEST_LIST + LINE_POINTER_SIZE);
    // The high key must fit, and the plain tuple that stock adds when it puts a TID inside a list.
    let spare = 2 * key_size + 8 + 3 * LINE_POINTER_SIZE;
    let size = to_fillfactor.min((CAPACITY - others).saturating_sub(spare));
    // A list that is mostly its key is not worth that room, and starts the next leaf at full size.
    if size >= 2 * key_size { size } else { LARGEST_LIST }
}

/// For a short tuple, calling `memcpy` costs more than the copy.
#[inline(always)]
pub(super) fn copy_words(to: &mut [u8], from: &[u8]) {
    match from.len() {
        16 => to[..16].copy_from_slice(&from[..16]),
        24 => to[..24].copy_from_slice(&from[..24]),
        _ => to.copy_from_slice(from),
    }
}

/// How far the two inputs have been read.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    /// The offset of the next old tuple.
    pub old: u16,
    /// How many of that one's TIDs have been taken.
    pub tids: u16,
    /// How many new entries have been taken.
    pub new: u32,
}

#[derive(Clone, Copy)]
struct Item {
    start: u32,
    /// Once it is complete.
    after: Cursor,
}

#[derive(Default)]
pub(super) struct Items {
    bytes: Vec<u8>,
    items: Vec<Item>,
    pub deduplicates: bool,
    /// A key got a further tuple because its list was too long.
    pub has_parted_key: bool,
    has_cut_list: bool,
}

impl Items {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.items.clear();
        (self.has_parted_key, self.has_cut_list) = (false, false);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.items.len()
    }

    #[inline]
    fn start(&self, item: usize) -> usize {
        self.items.get(item).map_or(self.bytes.len(), |item| item.start as usize)
    }

    #[inline]
    pub fn tuple(&self, item: usize) -> IndexTuple<'_> {
        IndexTuple::first_of(&self.bytes[self.start(item)..])
    }

    pub fn after(&self, item: usize) -> Cursor {
        self.items[item].after
    }

    /// The space that the first `count` take on a page.
    #[inline]
    pub fn size_of_first(&self, count: usize) -> usize {
        self.start(count) + count * LINE_POINTER_SIZE
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len() + self.len() * LINE_POINTER_SIZE
    }

    /// How many of the first take no more than `size`.
    pub fn count_within(&self, size: usize) -> usize {
        crate::sort::partition_point(0..self.len(), self.len(), |item| {
            self.size_of_first(item + 1) <= size
        })
    }

    /// Adds a tuple that sorts after all the others.
    #[inline(always)]
    pub fn push(&mut self, tuple: IndexTuple<'_>, after: Cursor) {
        self.push_before(tuple, 0, after);
    }

    /// Adds a piece of an old list, which leaves room for `rest` more bytes of its TIDs.
    ///
    /// The TIDs that VACUUM frees come back to the lists that they left. So as in stock, each list
    /// keeps its bounds and may grow to the largest size.
    pub fn push_piece(&mut self, piece: IndexTuple<'_>, rest: usize, after: Cursor) {
        self.has_cut_list = true;
        self.push_before(piece, rest, after);
    }

    #[inline(always)]
    fn push_before(&mut self, tuple: IndexTuple<'_>, rest: usize, after: Cursor) {
        if self.deduplicates && self.add_to_last(tuple, rest, after) {
            return;
        }
        self.items.push(Item { start: self.bytes.len() as u32, after });
        match tuple.0.len() {
            16 => self.bytes.extend_from_slice(&tuple.0[..16]),
            24 => self.bytes.extend_from_slice(&tuple.0[..24]),
            _ => self.bytes.extend_from_slice(tuple.0),
        }
    }

    /// Becomes the entries of `all` in the fewest tuples, which cannot be divided between pages.
    pub fn pack(&mut self, all: &Self, after: Cursor, part: &mut Vec<u8>) {
        self.clear();
        self.deduplicates = false;
        let mut tids = Vec::new();
        for item in 0..all.len() {
            let tuple = all.tuple(item);
            tids.extend_from_slice(tuple.tids());
            if item + 1 == all.len() || !tuple.has_bytes_of(all.tuple(item + 1)) {
                let most = (LARGEST_LIST.saturating_sub(tuple.key_size()) / TID_SIZE).max(1);
                for list in tids.chunks(most * TID_SIZE) {
                    self.push(tuple.with_tids(list, part), after);
                }
                tids.clear();
            }
        }
    }

    #[inline(always)]
    fn add_to_last(&mut self, tuple: IndexTuple<'_>, rest: usize, after: Cursor) -> bool {
        let lists = self.items.len();
        let Some(item) = self.items.last_mut() else { return false };
        let start = item.start as usize;
        let last = IndexTuple(&self.bytes[start..]);
        if !last.has_bytes_of(tuple) {
            return false;
        }
        let (key_size, held, added) = (last.key_size(), last.tids().len(), tuple.tids());
        let size = (key_size + held + added.len()).next_multiple_of(8);
        let ends_page = lists == SINGLE_KEY_LISTS
            && !self.has_cut_list
            && start == (lists - 1) * LARGEST_LIST
            && last.has_bytes_of(IndexTuple::first_of(&self.bytes));
        if size + rest > if ends_page { last_list_size(key_size) } else { LARGEST_LIST } {
            self.has_parted_key = true;
            return false;
        }
        let list = start + key_size;
        if held == TID_SIZE {
            self.bytes.extend_from_within(start..start + TID_SIZE);
        }
        self.bytes.truncate(list + held);
        match added.len() {
            TID_SIZE => self.bytes.extend_from_slice(&added[..TID_SIZE]),
            _ => self.bytes.extend_from_slice(added),
        }
        self.bytes.extend_from_slice(&[0; 8]);
        self.bytes.truncate(start + size);
        write_posting_header(&mut self.bytes[start..], key_size, (held + added.len()) / TID_SIZE);
        item.after = after;
        true
    }
}
