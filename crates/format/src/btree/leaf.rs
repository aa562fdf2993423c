//! Reading a leaf page, and building one.

use std::ops::Range;

use super::IndexTuple;
use crate::page::{PAGE_HEADER_SIZE, PAGE_SIZE};

pub(super) const LINE_POINTER_SIZE: usize = 4;
pub(super) const SPECIAL: usize = PAGE_SIZE - 16;
/// The bytes of a page for its tuples and their line pointers.
pub(super) const CAPACITY: usize = SPECIAL - PAGE_HEADER_SIZE;
/// `BTMaxItemSize`.
pub const MAX_TUPLE_SIZE: usize = 2704;

const LAYOUT_VERSION: u16 = 4;
const LINE_POINTER_NORMAL: u32 = 1;
const LINE_POINTER_DEAD: u32 = 3;

pub(super) const LEAF: u16 = 1 << 0;
pub(super) const ROOT: u16 = 1 << 1;
const DELETED: u16 = 1 << 2;
const HALF_DEAD: u16 = 1 << 4;
pub const SPLIT_END: u16 = 1 << 5;
const HAS_GARBAGE: u16 = 1 << 6;
const INCOMPLETE_SPLIT: u16 = 1 << 7;

/// `BTPageOpaqueData` of a leaf, whose level is 0. A sibling of 0 is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opaque {
    pub previous: u32,
    pub next: u32,
    pub flags: u16,
    pub vacuum_cycle: u16,
}

impl Opaque {
    pub const LONE_LEAF: Self = Self { previous: 0, next: 0, flags: LEAF, vacuum_cycle: 0 };

    #[inline]
    pub fn of(page: &[u8; PAGE_SIZE]) -> Self {
        Self {
            previous: u32_at(page, SPECIAL),
            next: u32_at(page, SPECIAL + 4),
            flags: u16_at(page, SPECIAL + 12),
            vacuum_cycle: u16_at(page, SPECIAL + 14),
        }
    }

    pub fn is_live_leaf(self) -> bool {
        self.flags & (LEAF | DELETED | HALF_DEAD) == LEAF
    }

    pub fn has_incomplete_split(self) -> bool {
        self.flags & INCOMPLETE_SPLIT != 0
    }

    /// Those of the halves of the page `left`, which is not the root, until `right` has a downlink.
    pub fn split(self, left: u32, right: u32, vacuum_cycle: u16) -> [Self; 2] {
        [
            Self { next: right, flags: LEAF | INCOMPLETE_SPLIT, vacuum_cycle, ..self },
            Self { previous: left, flags: LEAF, vacuum_cycle, ..self },
        ]
    }

    pub fn write(self, page: &mut [u8; PAGE_SIZE]) {
        page[SPECIAL..][..4].copy_from_slice(&self.previous.to_le_bytes());
        page[SPECIAL + 4..][..4].copy_from_slice(&self.next.to_le_bytes());
        page[SPECIAL + 12..][..2].copy_from_slice(&self.flags.to_le_bytes());
        page[SPECIAL + 14..][..2].copy_from_slice(&self.vacuum_cycle.to_le_bytes());
    }
}

#[inline]
fn u16_at(page: &[u8; PAGE_SIZE], at: usize) -> u16 {
    u16::from_le_bytes([page[at], page[at + 1]])
}

#[inline]
fn u32_at(page: &[u8; PAGE_SIZE], at: usize) -> u32 {
    u32::from_le_bytes(page[at..at + 4].try_into().expect("four bytes"))
}

/// A leaf that nobody is changing, or a page above one. Offsets count from 1.
#[derive(Clone, Copy)]
pub struct LeafPage<'a>(pub &'a [u8; PAGE_SIZE]);

impl<'a> LeafPage<'a> {
    #[inline]
    fn line_pointer(self, offset: usize) -> u32 {
        u32_at(self.0, PAGE_HEADER_SIZE + (offset - 1) * LINE_POINTER_SIZE)
    }

    #[inline]
    pub fn tuple(self, offset: usize) -> IndexTuple<'a> {
        IndexTuple::first_of(&self.0[self.line_pointer(offset) as usize & 0x7FFF..])
    }

    /// How far it is above the leaves. `None` for a page that is being deleted, or has been.
    #[inline]
    pub fn level(self) -> Option<u32> {
        (Opaque::of(self.0).flags & (DELETED | HALF_DEAD) == 0).then(|| u32_at(self.0, SPECIAL + 8))
    }

    /// `None` on the rightmost leaf.
    #[inline]
    pub fn high_key(self) -> Option<IndexTuple<'a>> {
        (Opaque::of(self.0).next != 0).then(|| self.tuple(1))
    }

    /// The offsets of all but its high key.
    #[inline]
    pub fn offsets(self) -> Range<usize> {
        let count = (usize::from(u16_at(self.0, 12)) - PAGE_HEADER_SIZE) / LINE_POINTER_SIZE;
        1 + usize::from(self.high_key().is_some())..count + 1
    }

    /// The first of these offsets whose tuple is not `is_before`, which should be cheap. The page may be in
    /// no cache of the processor, so this has several tuples fetched at a time.
    #[inline(always)]
    pub fn search(
        self,
        mut range: Range<usize>,
        is_before: impl Fn(IndexTuple<'a>) -> bool,
    ) -> usize {
        const WAYS: usize = 8;
        while !range.is_empty() {
            let cut = |number: usize| range.start + range.len() * number / WAYS;
            let first_byte = |number| self.0[self.line_pointer(cut(number)) as usize % PAGE_SIZE];
            std::hint::black_box((1..WAYS).fold(0, |all, number| all ^ first_byte(number)));
            let (mut low, mut high, mut left) = (0, WAYS, range.clone());
            while high - low > 1 {
                let (middle, at) = ((low + high) / 2, cut((low + high) / 2));
                match at < left.start || (at < left.end && is_before(self.tuple(at))) {
                    true => (low, left.start) = (middle, left.start.max(at + 1)),
                    false => (high, left.end) = (middle, left.end.min(at)),
                }
            }
            range = left;
        }
        range.start
    }

    pub fn free_space(self) -> usize {
        usize::from(u16_at(self.0, 14) - u16_at(self.0, 12))
    }

    pub fn has_room_for(self, tuple: IndexTuple<'_>) -> bool {
        tuple.0.len() + LINE_POINTER_SIZE <= self.free_space()
    }

    /// Whether a scan has marked the tuple as safe to delete.
    #[inline]
    pub fn is_dead(self, offset: usize) -> bool {
        self.line_pointer(offset) >> 15 & 3 == LINE_POINTER_DEAD
    }

    pub fn has_dead_tuples(self) -> bool {
        self.offsets().any(|offset| self.is_dead(offset))
    }
}

#[inline(always)]
pub(super) fn write_line_pointer(out: &mut [u8], start: usize, length: usize) {
    let pointer = start as u32 | LINE_POINTER_NORMAL << 15 | (length as u32) << 17;
    out[..LINE_POINTER_SIZE].copy_from_slice(&pointer.to_le_bytes());
}

/// Writes all of a page's header but its LSN, and empties its free space.
pub(super) fn write_header(page: &mut [u8; PAGE_SIZE], free: Range<usize>) {
    let fields = [free.start, free.end, SPECIAL, PAGE_SIZE | usize::from(LAYOUT_VERSION)];
    page[8..PAGE_HEADER_SIZE].fill(0);
    for (bytes, field) in page[12..20].chunks_exact_mut(2).zip(fields) {
        bytes.copy_from_slice(&(field as u16).to_le_bytes());
    }
    page[free].fill(0);
}

/// A leaf's next contents, laid out as adding its tuples in order would lay them out.
#[repr(C, align(8))]
pub struct LeafImage {
    page: [u8; PAGE_SIZE],
    lower: usize,
    upper: usize,
}

impl LeafImage {
    pub fn new() -> Box<Self> {
        Box::new(Self { page: [0; PAGE_SIZE], lower: PAGE_HEADER_SIZE, upper: SPECIAL })
    }

    pub(super) fn fill<'t>(&mut self, tuples: impl Iterator<Item = IndexTuple<'t>>) {
        let (mut lower, mut upper) = (PAGE_HEADER_SIZE, SPECIAL);
        for IndexTuple(tuple) in tuples {
            upper -= tuple.len();
            super::items::copy_words(&mut self.page[upper..][..tuple.len()], tuple);
            write_line_pointer(&mut self.page[lower..], upper, tuple.len());
            lower += LINE_POINTER_SIZE;
        }
        assert!(lower <= upper, "the tuples were chosen for a larger page");
        (self.lower, self.upper) = (lower, upper);
    }

    /// Its tuples, last first: what a split's record holds of the right half.
    pub fn tuple_bytes(&self) -> &[u8] {
        &self.page[self.upper..SPECIAL]
    }

    /// Replaces all of `page` but its LSN. Cannot fail.
    pub fn write(&self, page: &mut [u8; PAGE_SIZE], opaque: Opaque) {
        write_header(page, self.lower..self.upper);
        page[PAGE_HEADER_SIZE..self.lower]
            .copy_from_slice(&self.page[PAGE_HEADER_SIZE..self.lower]);
        page[self.upper..].copy_from_slice(&self.page[self.upper..]);
        Opaque { flags: opaque.flags & !HAS_GARBAGE, ..opaque }.write(page);
    }
}

impl LeafPage<'_> {
    /// Each row that shares its key with another on this page, with its tuple's offset. `are_equal` is
    /// asked about tuples whose bytes differ.
    pub fn rows_with_equal_keys(
        self,
        are_equal: impl Fn(IndexTuple<'_>, IndexTuple<'_>) -> bool,
    ) -> Vec<(u16, super::HeapTid)> {
        let (offsets, mut rows) = (self.offsets(), Vec::new());
        for offset in offsets.clone() {
            let tuple = self.tuple(offset);
            let is_equal = |other| {
                offsets.contains(&other)
                    && (self.tuple(other).has_bytes_of(tuple)
                        || are_equal(self.tuple(other), tuple))
            };
            if tuple.heap_tids().nth(1).is_some() || is_equal(offset - 1) || is_equal(offset + 1) {
                rows.extend(tuple.heap_tids().map(|row| (offset as u16, row)));
            }
        }
        rows
    }
}
