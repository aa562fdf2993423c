//! `IndexTupleData`, with nbtree's pivot and posting list forms.

use std::cmp::Ordering;
use std::ops::Range;

const HEADER_SIZE: usize = 8;
/// The null bitmap always has room for 32 columns.
const HEADER_SIZE_WITH_NULLS: usize = 16;
pub(super) const TID_SIZE: usize = 6;

const SIZE_MASK: u16 = 0x1FFF;
const ALTERNATIVE_TID: u16 = 0x2000;
const HAS_VARWIDTH: u16 = 0x4000;
const HAS_NULLS: u16 = 0x8000;

// In the offset of an alternative TID.
const COUNT_MASK: u16 = 0x0FFF;
const PIVOT_HAS_TID: u16 = 0x1000;
const IS_POSTING: u16 = 0x2000;

/// A heap row's block and offset, ordered as nbtree orders them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct HeapTid([u16; 3]);

impl HeapTid {
    #[inline]
    pub fn new(block: u32, offset: u16) -> Self {
        Self([(block >> 16) as u16, block as u16, offset])
    }

    #[inline]
    pub fn block(self) -> u32 {
        u32::from(self.0[0]) << 16 | u32::from(self.0[1])
    }

    #[inline]
    pub fn offset(self) -> u16 {
        self.0[2]
    }

    #[inline]
    fn read(bytes: &[u8]) -> Self {
        let bytes = &bytes[..TID_SIZE];
        Self([0, 2, 4].map(|at| u16::from_le_bytes([bytes[at], bytes[at + 1]])))
    }

    /// Into the first bytes of `out`, where a plain tuple has its TID.
    #[inline]
    pub fn write(self, out: &mut [u8]) {
        for (bytes, half) in out[..TID_SIZE].chunks_exact_mut(2).zip(self.0) {
            bytes.copy_from_slice(&half.to_le_bytes());
        }
    }
}

/// Exactly the bytes of one tuple, which are a multiple of 8.
#[derive(Clone, Copy, Debug)]
pub struct IndexTuple<'a>(pub &'a [u8]);

impl<'a> IndexTuple<'a> {
    /// The tuple at the start of `bytes`.
    #[inline]
    pub fn first_of(bytes: &'a [u8]) -> Self {
        Self(&bytes[..Self(bytes).size()])
    }

    /// As its header says.
    #[inline]
    pub(super) fn size(self) -> usize {
        (self.info() & SIZE_MASK).into()
    }

    #[inline]
    fn info(self) -> u16 {
        u16::from_le_bytes([self.0[6], self.0[7]])
    }

    /// The flags and count of a pivot or a posting list.
    #[inline]
    fn alternative(self) -> Option<u16> {
        (self.info() & ALTERNATIVE_TID != 0).then(|| HeapTid::read(self.0).offset())
    }

    /// How many key columns a pivot has kept. `None` for any other tuple.
    #[inline]
    pub fn pivot_columns(self) -> Option<usize> {
        let bits = self.alternative().filter(|bits| bits & IS_POSTING == 0)?;
        Some((bits & COUNT_MASK).into())
    }

    /// The page that a pivot leads to.
    #[inline]
    pub fn downlink(self) -> u32 {
        HeapTid::read(self.0).block()
    }

    /// Whether a key belongs after this tuple or its first row, given how their key columns compare. With no
    /// `tid`, it belongs before all rows that have the key.
    #[inline(always)]
    pub fn precedes(self, order: Ordering, tid: Option<HeapTid>) -> bool {
        order.is_gt()
            || (order.is_eq() && self.heap_tids().next().is_none_or(|first| Some(first) < tid))
    }

    #[inline]
    pub fn has_nulls(self) -> bool {
        self.info() & HAS_NULLS != 0
    }

    #[inline]
    pub fn is_null(self, column: usize) -> bool {
        self.has_nulls() && self.0[HEADER_SIZE + column / 8] >> (column % 8) & 1 == 0
    }

    /// Where its first value starts.
    #[inline]
    pub(super) fn data_start(self) -> usize {
        header_size(self.has_nulls())
    }

    /// The length of its header and values, without any posting list.
    #[inline]
    pub(super) fn key_size(self) -> usize {
        match self.alternative() {
            Some(bits) if bits & IS_POSTING != 0 => HeapTid::read(self.0).block() as usize,
            _ => self.0.len(),
        }
    }

    /// The bytes of all its heap TIDs, in order. A pivot has one or none.
    #[inline]
    pub(super) fn tids(self) -> &'a [u8] {
        match self.alternative() {
            None => &self.0[..TID_SIZE],
            Some(bits) if bits & IS_POSTING != 0 => {
                &self.0[self.key_size()..][..usize::from(bits & COUNT_MASK) * TID_SIZE]
            }
            Some(bits) if bits & PIVOT_HAS_TID != 0 => &self.0[self.0.len() - TID_SIZE..],
            Some(_) => &[],
        }
    }

    pub fn heap_tids(self) -> impl DoubleEndedIterator<Item = HeapTid> + 'a {
        self.tids().chunks_exact(TID_SIZE).map(HeapTid::read)
    }

    /// The same key with only some of its TIDs, which are in order. `space` is overwritten.
    pub(super) fn part<'s>(self, tids: Range<usize>, space: &'s mut Vec<u8>) -> IndexTuple<'s> {
        self.with_tids(&self.tids()[tids.start * TID_SIZE..tids.end * TID_SIZE], space)
    }

    /// The same key with the TIDs that have these bytes.
    pub(super) fn with_tids<'s>(self, tids: &[u8], space: &'s mut Vec<u8>) -> IndexTuple<'s> {
        let (key_size, count) = (self.key_size(), tids.len() / TID_SIZE);
        space.clear();
        space.extend_from_slice(&self.0[..key_size]);
        if count == 1 {
            let info = self.info() & !(SIZE_MASK | ALTERNATIVE_TID) | key_size as u16;
            space[..TID_SIZE].copy_from_slice(tids);
            space[6..8].copy_from_slice(&info.to_le_bytes());
        } else {
            space.extend_from_slice(tids);
            space.resize(space.len().next_multiple_of(8), 0);
            write_posting_header(space, key_size, count);
        }
        IndexTuple(space)
    }

    /// The same without its first TIDs.
    #[inline(always)]
    pub(super) fn after(self, tids: u16, space: &'a mut Vec<u8>) -> Self {
        if tids == 0 { self } else { self.part(tids.into()..self.tids().len() / TID_SIZE, space) }
    }

    /// Whether two leaf tuples have the very same values, so that one posting list can hold both.
    #[inline]
    pub(super) fn has_bytes_of(self, other: Self) -> bool {
        let (ours, theirs) = (&self.0[..self.key_size()], &other.0[..other.key_size()]);
        // Keys in order differ in their last word most often, and a call to `memcmp` is dear.
        ours.len() == theirs.len()
            && self.has_nulls() == other.has_nulls()
            && (ours[HEADER_SIZE..].as_chunks::<8>().0.iter().rev()).eq(theirs[HEADER_SIZE..]
                .as_chunks::<8>()
                .0
                .iter()
                .rev())
    }
}

#[inline]
pub(super) fn header_size(has_nulls: bool) -> usize {
    if has_nulls { HEADER_SIZE_WITH_NULLS } else { HEADER_SIZE }
}

/// Completes a plain tuple. A set bit in `present` is a value.
#[inline]
pub(super) fn write_header(tuple: &mut [u8], present: Option<u32>, has_varwidth: bool) {
    let mut info = tuple.len() as u16 | if has_varwidth { HAS_VARWIDTH } else { 0 };
    if let Some(present) = present {
        info |= HAS_NULLS;
        tuple[HEADER_SIZE..][..4].copy_from_slice(&present.to_le_bytes());
    }
    tuple[6..8].copy_from_slice(&info.to_le_bytes());
}

/// Makes `tuple` a posting list of `count` TIDs, which follow its `key_size` bytes.
#[inline]
pub(super) fn write_posting_header(tuple: &mut [u8], key_size: usize, count: usize) {
    let info = IndexTuple(tuple).info() & !SIZE_MASK | ALTERNATIVE_TID | tuple.len() as u16;
    HeapTid::new(key_size as u32, IS_POSTING | count as u16).write(tuple);
    tuple[6..8].copy_from_slice(&info.to_le_bytes());
}

/// The pivot with no key, which is less than any.
pub(super) fn minus_infinity(downlink: u32) -> [u8; HEADER_SIZE] {
    let mut tuple = [0; HEADER_SIZE];
    HeapTid::new(downlink, 0).write(&mut tuple);
    tuple[6..].copy_from_slice(&(ALTERNATIVE_TID | HEADER_SIZE as u16).to_le_bytes());
    tuple
}

pub(super) fn set_downlink(pivot: &mut [u8], downlink: u32) {
    HeapTid::new(downlink, HeapTid::read(pivot).offset()).write(pivot);
}
