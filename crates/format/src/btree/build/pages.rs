//! Packing sorted entries into pages, from the leaves up, by the rules of `_bt_load` and `_bt_buildadd`.

use super::{Entries, Index, WritePage};
use crate::btree::items::copy_words;
use crate::btree::leaf::{
    LEAF, LINE_POINTER_SIZE, ROOT, SPECIAL, write_header, write_line_pointer,
};
use crate::btree::tuple::{TID_SIZE, minus_infinity, set_downlink, write_posting_header};
use crate::btree::{IndexTuple, LeafPage, MAX_TUPLE_SIZE, Opaque, Options};
use crate::page::{PAGE_HEADER_SIZE, PAGE_SIZE};

/// `BTREE_NONLEAF_FILLFACTOR`.
const INNER_FILL_PERCENT: usize = 70;
/// A tenth of a page, with its line pointer.
const MAX_POSTING_SIZE: usize = PAGE_SIZE / 10 / 8 * 8 - LINE_POINTER_SIZE;
/// The first line pointer is kept for the high key.
const FIRST_POINTER: usize = PAGE_HEADER_SIZE + LINE_POINTER_SIZE;

#[repr(C, align(8))]
struct Page([u8; PAGE_SIZE]);

/// The page that is being filled on one level.
struct Level {
    page: Box<Page>,
    lower: usize,
    upper: usize,
    block: u32,
    previous: u32,
    /// The pivot that will lead to it.
    low_key: Vec<u8>,
    /// The bytes of its last tuple's posting list, which a high key would not have.
    last_list_size: usize,
    /// What the fill factor leaves free.
    spare: usize,
}

impl Level {
    #[inline(always)]
    fn put(&mut self, tuple: &[u8], pointer: usize) {
        self.upper -= tuple.len();
        copy_words(&mut self.page.0[self.upper..][..tuple.len()], tuple);
        write_line_pointer(&mut self.page.0[pointer..], self.upper, tuple.len());
    }

    #[inline(always)]
    fn append(&mut self, tuple: &[u8], is_leaf: bool) {
        match !is_leaf && self.lower == FIRST_POINTER {
            true => self.put(&minus_infinity(IndexTuple(tuple).downlink()), self.lower),
            false => self.put(tuple, self.lower),
        }
        self.lower += LINE_POINTER_SIZE;
    }

    fn count(&self) -> usize {
        (self.lower - FIRST_POINTER) / LINE_POINTER_SIZE
    }
}

/// The tree so far.
struct Tree<'a, I> {
    index: &'a I,
    write: WritePage<'a>,
    fill_percent: usize,
    levels: Vec<Level>,
    blocks: u32,
    entries: u64,
}

impl<I: Index> Tree<'_, I> {
    fn new_block(&mut self) -> u32 {
        self.blocks += 1;
        self.blocks - 1
    }

    #[cold]
    fn add_level(&mut self) {
        let fill = if self.levels.is_empty() { self.fill_percent } else { INNER_FILL_PERCENT };
        let block = self.new_block();
        self.levels.push(Level {
            page: Box::new(Page([0; PAGE_SIZE])),
            lower: FIRST_POINTER,
            upper: SPECIAL,
            block,
            previous: 0,
            low_key: minus_infinity(0).into(),
            last_list_size: 0,
            spare: PAGE_SIZE * (100 - fill) / 100,
        });
    }

    #[inline(always)]
    fn add(&mut self, height: usize, tuple: &[u8], list_size: usize) {
        if height == self.levels.len() {
            self.add_level();
        }
        let (level, is_leaf) = (&mut self.levels[height], height == 0);
        if is_leaf && tuple.len() > MAX_TUPLE_SIZE {
            self.index.refuse_size(IndexTuple(tuple));
        }
        let free = (level.upper - level.lower).saturating_sub(LINE_POINTER_SIZE);
        let last_list_size = std::mem::replace(&mut level.last_list_size, list_size);
        // A leaf's high key may need a TID on top of its tuple.
        if free < tuple.len() + if is_leaf { 8 } else { 0 }
            || (free + last_list_size < level.spare && level.count() > 1)
        {
            self.turn_page(height);
        }
        self.levels[height].append(tuple, is_leaf);
    }

    /// The last tuple moves to the next page, and the high key is made from it.
    #[inline(never)]
    fn turn_page(&mut self, height: usize) {
        let next = self.new_block();
        let level = &mut self.levels[height];
        let (page, last) = (LeafPage(&level.page.0), level.count() + 1);
        let (moved, mut high_key) = (page.tuple(last).0.to_vec(), Vec::new());
        match height {
            0 => self.index.truncate(page.tuple(last - 1), page.tuple(last), &mut high_key),
            _ => high_key.clone_from(&moved),
        }
        level.lower -= LINE_POINTER_SIZE;
        level.upper += moved.len();
        level.put(&high_key, PAGE_HEADER_SIZE);
        self.link(height, high_key);
        self.write_page(height, next, 0);
        let level = &mut self.levels[height];
        (level.previous, level.block) = (level.block, next);
        (level.lower, level.upper) = (FIRST_POINTER, SPECIAL);
        level.append(&moved, height == 0);
    }

    /// Gives a level's page its downlink.
    #[inline(never)]
    fn link(&mut self, height: usize, next_low_key: Vec<u8>) {
        let level = &mut self.levels[height];
        let mut pivot = std::mem::replace(&mut level.low_key, next_low_key);
        set_downlink(&mut pivot, level.block);
        self.add(height + 1, &pivot, 0);
    }

    fn write_page(&mut self, height: usize, next: u32, flags: u16) {
        let Level { page, lower, upper, block, previous, .. } = &mut self.levels[height];
        let flags = flags | if height == 0 { LEAF } else { 0 };
        assert!(lower <= upper);
        write_header(&mut page.0, *lower..*upper);
        Opaque { previous: *previous, next, flags, vacuum_cycle: 0 }.write(&mut page.0);
        page.0[SPECIAL + 8..][..4].copy_from_slice(&(height as u32).to_le_bytes());
        (self.write)(&page.0, *block, self.entries);
    }
}

pub struct Loader<'a, I> {
    tree: Tree<'a, I>,
    deduplicates: bool,
    /// The latest tuple, which is on no page yet. Further rows of its key may still follow it.
    held: Vec<u8>,
    key_size: usize,
    next: Vec<u8>,
}

impl<'a, I: Index> Loader<'a, I> {
    /// Block 0 is left for the metapage.
    pub fn new(index: &'a I, options: Options, write: WritePage<'a>) -> Self {
        let Options { fill_percent, deduplicates, .. } = options;
        let tree = Tree { index, write, fill_percent, levels: Vec::new(), blocks: 1, entries: 0 };
        Self { tree, deduplicates, held: Vec::new(), key_size: 0, next: Vec::new() }
    }

    /// They follow all that it has had.
    pub fn add(&mut self, entries: &impl Entries) {
        for entry in 0..entries.len() {
            self.tree.entries += 1;
            let has_room = self.deduplicates && self.has_room_for_row();
            let is_same = has_room
                && (if entry > 0 { entries.has_bytes_of_previous(entry) } else { None })
                    .unwrap_or_else(|| self.has_held_key(entries, entry));
            let tid = entries.row(entry).tid();
            if is_same {
                if self.held.len() == self.key_size {
                    self.held.extend_from_within(..TID_SIZE);
                }
                let end = self.held.len();
                self.held.extend_from_slice(&[0; TID_SIZE]);
                tid.write(&mut self.held[end..]);
            } else {
                self.store_held();
                entries.write(entry, &mut self.held);
                tid.write(&mut self.held);
                self.key_size = self.held.len();
            }
        }
    }

    #[inline(always)]
    fn has_room_for_row(&self) -> bool {
        let size = self.held.len().max(self.key_size + TID_SIZE) + TID_SIZE;
        !self.held.is_empty() && size.next_multiple_of(8) <= MAX_POSTING_SIZE
    }

    #[inline(never)]
    fn has_held_key(&mut self, entries: &impl Entries, entry: usize) -> bool {
        self.next.clear();
        entries.write(entry, &mut self.next);
        self.tree.index.have_same_image(IndexTuple::first_of(&self.held), IndexTuple(&self.next))
    }

    #[inline(always)]
    fn store_held(&mut self) {
        if self.held.len() > self.key_size {
            let rows = (self.held.len() - self.key_size) / TID_SIZE;
            self.held.resize(self.held.len().next_multiple_of(8), 0);
            write_posting_header(&mut self.held, self.key_size, rows);
        }
        if !self.held.is_empty() {
            self.tree.add(0, &self.held, self.held.len() - self.key_size);
            self.held.clear();
        }
    }

    /// Writes the last page of each level. Returns the root's block and level, which are 0 with no entry.
    pub fn finish(mut self) -> (u32, u32) {
        self.store_held();
        let (tree, mut height) = (&mut self.tree, 0);
        // A downlink may still add a level.
        while height < tree.levels.len() {
            let is_root = height + 1 == tree.levels.len();
            if !is_root {
                tree.link(height, Vec::new());
            }
            // The rightmost page has no high key.
            let level = &mut tree.levels[height];
            level.page.0.copy_within(FIRST_POINTER..level.lower, PAGE_HEADER_SIZE);
            level.lower -= LINE_POINTER_SIZE;
            tree.write_page(height, 0, if is_root { ROOT } else { 0 });
            height += 1;
        }
        tree.levels.last().map_or((0, 0), |root| (root.block, height as u32 - 1))
    }
}
