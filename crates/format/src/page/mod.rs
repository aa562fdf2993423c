//! Heap tuples, heap pages and their WAL record, as plain bytes.
//!
//! Rows wait in a [`RowBuffer`] in the form that a multi-insert WAL record gives them. A page's
//! record is therefore a slice of that buffer, and the page is built from the same slice, as
//! recovery would build it: the two cannot disagree.

mod buffer;
mod packing;
pub mod pglz;
mod row;
#[cfg(test)]
mod tests;
mod toast;

pub use buffer::RowBuffer;
pub use packing::{FillFactor, HeapTupleFields, PageHeader, RecordFlags, Rows, Run};
pub use row::{Column, Layout, Row, Storage, Values};
pub use row::{HAS_NULL, HAS_VARWIDTH, MAX_SHORT_VARLENA, write_null_bitmap};
pub use toast::{Chunk, ExternalValue, compress_value};

/// [`compress_value`] would occupy as much memory for a larger value, by zeroing it.
pub const MOST_COMPRESSED: usize = 4 << 20;
/// Bytes in a page.
pub const PAGE_SIZE: usize = 8192;
/// Bytes of a page that come before its line pointers.
pub const PAGE_HEADER_SIZE: usize = 24;
/// Bytes of a tuple that come before its null bitmap.
pub const TUPLE_HEADER_SIZE: usize = 23;
/// Bytes at the start of a tuple that hold its transaction ids, command id and TID.
pub const TUPLE_FIELDS_SIZE: usize = 18;
/// The largest tuple that fits on a page.
pub const MAX_TUPLE_SIZE: usize = PAGE_SIZE - max_align(PAGE_HEADER_SIZE + LINE_POINTER_SIZE);
/// The size above which heap tries to compress a tuple or move its values out of line.
pub const TOAST_THRESHOLD: usize = 2032;
/// What [`Rows::split_fitting`] may use of a new page.
pub const EMPTY_PAGE_SPACE: usize = PAGE_SIZE - PAGE_HEADER_SIZE - LINE_POINTER_SIZE;

const LINE_POINTER_SIZE: usize = 4;
pub const MAX_TUPLES_PER_PAGE: usize =
    (PAGE_SIZE - PAGE_HEADER_SIZE) / (max_align(TUPLE_HEADER_SIZE) + LINE_POINTER_SIZE);

const _: () = assert!(
    cfg!(all(target_endian = "little", target_pointer_width = "64")),
    "line pointers, varlena headers and alignment are laid out for 64-bit little-endian servers"
);

const fn max_align(size: usize) -> usize {
    size.next_multiple_of(8)
}

/// Has the processor fetch a whole page, which is quicker than waiting for one line of it after another.
#[inline]
pub fn touch(page: &[u8; PAGE_SIZE]) {
    std::hint::black_box(page.as_chunks::<64>().0.iter().fold(0, |all, line| all ^ line[0]));
}
