//! The rows that wait to be written.

use super::row::OVERRUN;
use super::{Layout, MAX_TUPLE_SIZE, Rows, TUPLE_FIELDS_SIZE, Values};
use crate::memory;

/// Small, because a statement may have a buffer for each of thousands of partitions.
const LEAST_GROWTH: usize = 512;

/// Encoded rows, in arrival order.
#[derive(Debug)]
pub struct RowBuffer {
    /// Initialized to its full length, so that a row is formed in place.
    bytes: Vec<u8>,
    used: usize,
    /// The size up to which growth doubles.
    expected_size: usize,
    frozen: bool,
}

impl RowBuffer {
    /// An empty buffer, which allocates as it fills. The caller will empty it at about
    /// `expected_size` bytes. With `frozen`, its rows are visible to every transaction.
    pub fn new(expected_size: usize, frozen: bool) -> Self {
        Self { bytes: Vec::new(), used: 0, expected_size, frozen }
    }

    /// Adds a row from its values. Returns false, adding nothing, if heap must store this row.
    #[inline(always)]
    pub fn push_values(&mut self, layout: &Layout, values: &impl Values) -> bool {
        let frozen = self.frozen;
        self.push(layout.workspace(), |out| layout.form(values, frozen, out))
    }

    /// Adds a formed tuple, given without its first [`TUPLE_FIELDS_SIZE`](super::TUPLE_FIELDS_SIZE)
    /// bytes. Returns false, adding nothing, if it cannot be stored as it is.
    #[inline(always)]
    pub fn push_tuple(&mut self, layout: &Layout, rest: &[u8]) -> bool {
        let frozen = self.frozen;
        self.push(
            layout.workspace(),
            #[inline(always)]
            |out| layout.copy(rest, frozen, out),
        )
    }

    /// Adds a tuple that TOAST has shrunk. Returns false if heap must store it.
    pub fn push_toasted(&mut self, layout: &Layout, rest: &[u8]) -> bool {
        let frozen = self.frozen;
        TUPLE_FIELDS_SIZE + rest.len() <= MAX_TUPLE_SIZE
            && self.push(rest.len() + OVERRUN, |out| layout.copy_toasted(rest, frozen, out))
    }

    /// Adds the rows of a buffer that is frozen just if this one is.
    pub fn push_rows(&mut self, rows: Rows<'_>) {
        self.push(rows.size(), |out| {
            out[..rows.size()].copy_from_slice(rows.bytes());
            Some(rows.size())
        });
    }

    #[inline(always)]
    fn push(&mut self, workspace: usize, encode: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        if self.used + workspace > self.bytes.len() {
            self.grow(workspace);
        }
        encode(&mut self.bytes[self.used..]).map(|size| self.used += size).is_some()
    }

    #[cold]
    fn grow(&mut self, workspace: usize) {
        let size =
            (2 * self.used).min(self.expected_size).max(self.used) + workspace + LEAST_GROWTH;
        memory::resize(&mut self.bytes, size, 0);
    }

    /// The rows.
    pub fn rows(&self) -> Rows<'_> {
        Rows::new(&self.bytes[..self.used])
    }

    /// Forgets all but the last `size` bytes, which are the [`Rows::size`] of some last rows.
    pub fn keep_last(&mut self, size: usize) {
        self.bytes.copy_within(self.used - size..self.used, 0);
        self.used = size;
    }

    /// Forgets every row and frees the memory.
    pub fn release(&mut self) {
        *self = Self::new(self.expected_size, self.frozen);
    }

    /// Bytes allocated.
    #[inline]
    pub fn memory(&self) -> usize {
        self.bytes.capacity()
    }

    /// Whether the rows have reached the expected size.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.used >= self.expected_size
    }
}
