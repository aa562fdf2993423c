//! A value that is compressed or stored out of line: its header, its pointer, and its chunks.

use super::{Column, Layout, RowBuffer, Storage, Values, pglz};

/// `TOAST_MAX_CHUNK_SIZE`.
const CHUNK_SIZE: usize = 1996;
const LONG_HEADER_SIZE: usize = 4;
/// The rest of a compressed value's second word names its method.
const SIZE_MASK: u32 = (1 << 30) - 1;
/// An external value's header, and `VARTAG_ONDISK`.
const POINTER_HEADER: [u8; 2] = [0x01, 18];

/// An inline varlena without its header.
fn data_of(value: &[u8]) -> &[u8] {
    &value[if value[0] & 1 == 1 { 1 } else { LONG_HEADER_SIZE }..]
}

/// What `toast_compress_datum` makes of an inline varlena with pglz, in memory from `allocate`.
pub fn compress_value<'m>(
    value: &[u8],
    allocate: impl FnOnce(usize) -> &'m mut [u8],
) -> Option<&'m [u8]> {
    let data = data_of(value);
    let bytes = allocate(2 * LONG_HEADER_SIZE + pglz::room_for(data.len()));
    let size = 2 * LONG_HEADER_SIZE + pglz::compress(data, &mut bytes[2 * LONG_HEADER_SIZE..])?;
    bytes[..4].copy_from_slice(&((size as u32) << 2 | 2).to_le_bytes());
    bytes[4..8].copy_from_slice(&(data.len() as u32).to_le_bytes());
    // Padding could cost two bytes more than the short header did.
    (size + 2 < data.len()).then_some(&bytes[..size])
}

pub struct ExternalValue<'a> {
    /// What its chunks hold. A compressed value stays so.
    pub data: &'a [u8],
    raw_size: u32,
    method: u32,
}

impl<'a> ExternalValue<'a> {
    /// From an inline varlena, with its header.
    pub fn of(value: &'a [u8]) -> Self {
        let data = data_of(value);
        let is_compressed = value[0] & 3 == 2;
        let word =
            data.first_chunk().filter(|_| is_compressed).map(|word| u32::from_le_bytes(*word));
        let size = word.map_or(data.len() as u32, |word| word & SIZE_MASK);
        Self {
            data,
            raw_size: size + LONG_HEADER_SIZE as u32,
            method: word.map_or(0, |word| word & !SIZE_MASK),
        }
    }

    /// `varatt_external`, with its header.
    pub fn pointer(&self, id: u32, toast_table: u32) -> [u8; 18] {
        let mut pointer = [0; 18];
        pointer[..2].copy_from_slice(&POINTER_HEADER);
        let words = [self.raw_size, self.data.len() as u32 | self.method, id, toast_table];
        for (bytes, word) in pointer[2..].chunks_exact_mut(4).zip(words) {
            bytes.copy_from_slice(&word.to_le_bytes());
        }
        pointer
    }
}

/// A row of a TOAST table.
pub struct Chunk<'a> {
    /// Its value's id, and its number in that value.
    pub key: [u32; 2],
    data: &'a [u8],
}

struct ChunkValues<'a>([usize; 3], &'a [u8]);

impl<'a> Chunk<'a> {
    pub fn layout() -> Layout {
        let kinds =
            [Storage::ByValue(4), Storage::ByValue(4), Storage::Varlena { packable: false }];
        Layout::new(kinds.map(|storage| Column { storage, align: 4 }))
    }

    pub fn all_of(id: u32, data: &'a [u8]) -> impl Iterator<Item = Self> {
        data.chunks(CHUNK_SIZE).zip(0..).map(move |(data, number)| Self { key: [id, number], data })
    }

    /// `layout` is [`Self::layout`].
    pub fn add_to(&self, buffer: &mut RowBuffer, layout: &Layout) {
        let (mut value, size) =
            ([0; LONG_HEADER_SIZE + CHUNK_SIZE], LONG_HEADER_SIZE + self.data.len());
        value[..LONG_HEADER_SIZE].copy_from_slice(&((size as u32) << 2).to_le_bytes());
        value[LONG_HEADER_SIZE..size].copy_from_slice(self.data);
        let values = ChunkValues([self.key[0] as usize, self.key[1] as usize, 0], &value[..size]);
        assert!(buffer.push_values(layout, &values), "a chunk never needs TOAST");
    }
}

impl Values for ChunkValues<'_> {
    fn nulls(&self) -> &[bool] {
        &[false; 3]
    }

    fn words(&self) -> &[usize] {
        &self.0
    }

    fn fixed(&self, _: usize) -> &[u8] {
        &[]
    }

    fn varlena(&self, _: usize) -> Option<&[u8]> {
        Some(self.1)
    }
}
