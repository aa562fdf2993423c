//! Cutting buffered rows into pages, and the page and WAL record that each cut becomes.

use super::{
    EMPTY_PAGE_SPACE, LINE_POINTER_SIZE, MAX_TUPLE_SIZE, MAX_TUPLES_PER_PAGE, PAGE_HEADER_SIZE,
    PAGE_SIZE, Row, max_align,
};

const PAGE_LAYOUT_VERSION: u16 = 4;
const PAGE_ALL_VISIBLE: u16 = 0x0004;
const LINE_POINTER_NORMAL: u32 = 1 << 15;

const RECORD_LAST_IN_MULTI: u8 = 1 << 1;
const RECORD_CONTAINS_NEW_TUPLE: u8 = 1 << 3;
const RECORD_ALL_FROZEN_SET: u8 = 1 << 5;

/// Who inserted a row.
#[derive(Clone, Copy, Debug)]
pub struct HeapTupleFields {
    /// Its `xmin`.
    pub transaction: u32,
    /// Its `cmin`.
    pub command: u32,
}

/// The part of each page that inserts leave free for later updates.
#[derive(Clone, Copy, Debug)]
pub struct FillFactor {
    reserve: usize,
}

impl FillFactor {
    /// Fills pages to `percent`, from 10 to 100.
    pub fn new(percent: usize) -> Self {
        Self { reserve: PAGE_SIZE * (100 - percent) / 100 }
    }

    /// The free space that heap asks of a page before it puts a tuple of `size` there. A tuple
    /// that would fit nowhere beside the reserve may go on a nearly empty page.
    #[inline]
    pub fn space_wanted(self, size: usize) -> usize {
        const NEARLY_EMPTY: usize = MAX_TUPLE_SIZE - MAX_TUPLES_PER_PAGE / 8 * LINE_POINTER_SIZE;
        let size = max_align(size);
        (size + self.reserve).min(NEARLY_EMPTY).max(size)
    }
}

/// Consecutive encoded rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows<'a>(&'a [u8]);

impl<'a> Rows<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    /// Their encoded length.
    pub fn size(self) -> usize {
        self.0.len()
    }

    /// The first row, if there is one.
    #[inline]
    pub fn first(self) -> Option<Row<'a>> {
        (!self.0.is_empty()).then(|| Row::first_of(self.0))
    }

    /// Splits off the first rows that heap would add to a page with `free` bytes, as
    /// `PageGetHeapFreeSpace` counts them. That may be none.
    pub fn split_fitting(self, mut free: usize, fill: FillFactor) -> (Run<'a>, Self) {
        let (mut count, mut end, mut next) = (0, 0, 0);
        while let Some(row) = Self(&self.0[next..]).first()
            && fill.space_wanted(row.tuple_size()) <= free
        {
            free = free.saturating_sub(max_align(row.tuple_size()) + LINE_POINTER_SIZE);
            end = next + row.encoded_size();
            next = end.next_multiple_of(2);
            count += 1;
        }
        (Run { bytes: &self.0[..end], count, free, is_continued: false }, Self(&self.0[next..]))
    }

    pub fn iter(self) -> impl Iterator<Item = Row<'a>> {
        let mut rest = self;
        std::iter::from_fn(move || {
            rest.first().inspect(|row| rest.0 = &rest.0[row.encoded_size().next_multiple_of(2)..])
        })
    }

    /// Splits off so many rows, for a page whose free space is of no interest.
    pub fn split_first(self, count: usize) -> (Run<'a>, Self) {
        let end = self
            .iter()
            .take(count)
            .fold(0, |end: usize, row| end.next_multiple_of(2) + row.encoded_size());
        let run = Run { bytes: &self.0[..end], count: count as u16, free: 0, is_continued: false };
        (run, Self(&self.0[end.next_multiple_of(2)..]))
    }

    /// Splits off the rows of one new page, at least one.
    pub fn split_page(self, fill: FillFactor) -> Option<(Run<'a>, Self)> {
        (!self.0.is_empty()).then(|| self.split_fitting(EMPTY_PAGE_SPACE, fill))
    }
}

/// What a page's WAL record says besides its rows.
#[derive(Clone, Copy, Debug)]
pub struct RecordFlags {
    /// Logical decoding reads the rows.
    pub decodable: bool,
    /// The rows are frozen, and the page is all-visible.
    pub frozen: bool,
}

/// The rows that go on one page.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    bytes: &'a [u8],
    count: u16,
    free: usize,
    is_continued: bool,
}

impl<'a> Run<'a> {
    /// Makes its record tell logical decoding to keep the TOAST chunks that it has, for later rows.
    pub fn continued(self) -> Self {
        Self { is_continued: true, ..self }
    }

    /// How many rows.
    pub fn count(self) -> u16 {
        self.count
    }

    /// The bytes that they leave free on their page.
    pub fn free_space(self) -> usize {
        self.free
    }

    /// The rows, in order.
    #[inline]
    pub fn rows(self) -> impl Iterator<Item = Row<'a>> {
        let mut next = 0;
        (0..self.count).map(move |_| {
            let row = Row::first_of(&self.bytes[next..]);
            next += row.encoded_size().next_multiple_of(2);
            row
        })
    }

    /// Puts the rows on a zeroed page. The page reads as new until it gets the returned header,
    /// a step that cannot fail.
    pub fn fill_page(
        self,
        page: &mut [u8; PAGE_SIZE],
        block: u32,
        fields: HeapTupleFields,
    ) -> PageHeader {
        let (mut lower, mut upper) = (PAGE_HEADER_SIZE, PAGE_SIZE);
        for (row, offset) in self.rows().zip(1..) {
            upper -= max_align(row.tuple_size());
            row.write_tuple(fields, block, offset, &mut page[upper..]);
            let pointer = upper as u32 | LINE_POINTER_NORMAL | (row.tuple_size() as u32) << 17;
            page[lower..lower + LINE_POINTER_SIZE].copy_from_slice(&pointer.to_le_bytes());
            lower += LINE_POINTER_SIZE;
        }
        assert!(lower <= upper, "the rows were cut for a larger space");
        PageHeader { lower: lower as u16, upper: upper as u16 }
    }

    /// The `xl_heap_multi_insert` of a record that initializes a page with these rows.
    pub fn record_header(self, flags: RecordFlags) -> [u8; 4] {
        let bits = if self.is_continued { 0 } else { RECORD_LAST_IN_MULTI }
            | if flags.decodable { RECORD_CONTAINS_NEW_TUPLE } else { 0 }
            | if flags.frozen { RECORD_ALL_FROZEN_SET } else { 0 };
        let [low, high] = self.count.to_le_bytes();
        [bits, 0, low, high]
    }

    /// The block data of that record.
    pub fn record_data(self) -> &'a [u8] {
        self.bytes
    }
}

/// The header of a page that [`Run::fill_page`] has filled.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PageHeader {
    lower: u16,
    upper: u16,
}

impl PageHeader {
    /// Completes the page, but for its LSN and checksum.
    pub fn write(self, page: &mut [u8; PAGE_SIZE], all_visible: bool) {
        let flags = if all_visible { PAGE_ALL_VISIBLE } else { 0 };
        page[10..12].copy_from_slice(&flags.to_le_bytes());
        page[12..14].copy_from_slice(&self.lower.to_le_bytes());
        page[14..16].copy_from_slice(&self.upper.to_le_bytes());
        page[16..18].copy_from_slice(&(PAGE_SIZE as u16).to_le_bytes());
        page[18..20].copy_from_slice(&(PAGE_SIZE as u16 | PAGE_LAYOUT_VERSION).to_le_bytes());
    }
}
