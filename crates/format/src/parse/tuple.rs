//! Laying values out as a heap tuple has them, while they are parsed.
//!
//! A datum is the address of its value here. If a row's values all come this way, in the order of
//! their columns, then a header in front makes them its tuple, with no second pass.

use super::Text;
use crate::page::{
    HAS_NULL, HAS_VARWIDTH, MAX_SHORT_VARLENA, TUPLE_FIELDS_SIZE, TUPLE_HEADER_SIZE,
};

const LONG_HEADER_SIZE: usize = 4;
/// So many bytes are copied whatever a value's length, which is quicker than a call of `memcpy`.
pub(super) const STRIDE: usize = 32;

/// Room for any value of [`TupleBuilder::in_window`], and for what may be overwritten after it.
const WINDOW: usize = 256;

/// The memory for one row at a time.
#[derive(Default)]
pub struct TupleSpace(Vec<u8>);

impl TupleSpace {
    /// What any value may take beyond the length of its field, but for a `char(n)`'s padding.
    pub const OVERHEAD: usize = 32;

    /// What nearly all documents and arrays take beyond the size of a row's input.
    pub fn spare_for(size: usize) -> usize {
        (5 * size).min(2 << 20) + 256
    }

    /// [Begins](Self::begin) a row of no columns, for code that must not fail.
    #[inline(always)]
    pub(super) fn try_begin(&mut self, size: usize, spare: usize) -> Option<TupleBuilder<'_>> {
        let missing = room_for(0, size + spare).next_power_of_two().saturating_sub(self.0.len());
        self.0.try_reserve(missing).ok()?;
        self.0.resize(self.0.len() + missing, 0);
        Some(self.begin(0, size, spare))
    }

    /// Starts a row of so many columns, whose values take at most `size` bytes. Documents and arrays may
    /// take `spare` more.
    #[inline(always)]
    pub fn begin(&mut self, columns: usize, size: usize, spare: usize) -> TupleBuilder<'_> {
        let size = size + spare;
        if self.0.len() < room_for(columns, size) {
            crate::memory::resize(&mut self.0, room_for(columns, size).next_power_of_two(), 0);
        }
        TupleBuilder::aligned(&mut self.0, columns, spare)
    }
}

#[inline(always)]
fn room_for(columns: usize, size: usize) -> usize {
    header_size(columns) + size + WINDOW + 8
}

/// With a bitmap for so many columns.
#[inline(always)]
fn header_size(columns: usize) -> usize {
    (TUPLE_HEADER_SIZE + columns.div_ceil(8) + 7) & !7
}

#[derive(Default)]
pub struct TupleBuilder<'a> {
    bytes: &'a mut [u8],
    used: usize,
    flags: u16,
    /// How far its values may yet outgrow their fields.
    spare: usize,
}

impl<'a> TupleBuilder<'a> {
    #[inline(always)]
    fn aligned(bytes: &'a mut [u8], columns: usize, spare: usize) -> Self {
        let misalignment = bytes.as_ptr().addr().wrapping_neg() % 8;
        Self { bytes: &mut bytes[misalignment..], used: header_size(columns), flags: 0, spare }
    }

    /// Begins a tuple at the start of `bytes`, if they are enough.
    #[inline(always)]
    pub(super) fn within(bytes: &'a mut [u8], columns: usize, size: usize) -> Option<Self> {
        bytes
            .len()
            .checked_sub(room_for(columns, size))
            .map(|spare| Self::aligned(bytes, columns, spare))
    }

    /// Has `add` add a value of at most 128 bytes, to memory whose size the compiler knows.
    #[inline(always)]
    pub(super) fn in_window<T>(&mut self, add: impl FnOnce(&mut TupleBuilder<'_>) -> T) -> T {
        let start = self.used & !7;
        let mut window = TupleBuilder {
            bytes: &mut self.bytes[start..start + WINDOW],
            used: self.used & 7,
            flags: self.flags,
            spare: 0,
        };
        let result = add(&mut window);
        (self.used, self.flags) = (start + window.used, window.flags);
        result
    }

    /// Adds zeros up to a multiple of `N`.
    #[inline(always)]
    fn align<const N: usize>(&mut self) {
        self.bytes[self.used..][..N].fill(0);
        self.used = (self.used + N - 1) & !(N - 1);
    }

    /// The datum and the bytes of a value, followed by more that may be overwritten.
    #[inline(always)]
    fn allocate(&mut self, size: usize) -> (usize, &mut [u8]) {
        let place = &mut self.bytes[self.used..];
        self.used += size;
        (place.as_mut_ptr().expose_provenance(), place)
    }

    /// For a type that is passed by value, and aligned to its size.
    #[inline(always)]
    pub(super) fn by_value<const N: usize>(&mut self, datum: usize) -> usize {
        self.align::<N>();
        self.allocate(N).1[..N].copy_from_slice(&datum.to_le_bytes()[..N]);
        datum
    }

    #[inline(always)]
    pub(super) fn uuid(&mut self, value: &[u8; 16]) -> usize {
        let (datum, place) = self.allocate(16);
        place[..16].copy_from_slice(value);
        datum
    }

    #[inline(always)]
    pub(super) fn interval(&mut self, value: &[u8; 16]) -> usize {
        self.align::<8>();
        self.uuid(value)
    }

    /// A varlena of any size, made of a field of `field_size` bytes, if there is room.
    pub(super) fn grown(
        &mut self,
        contents: &[u8],
        field_size: usize,
        align: usize,
    ) -> Option<usize> {
        self.spare = self.spare.checked_sub(contents.len().saturating_sub(field_size))?;
        if align == 8 && contents.len() >= MAX_SHORT_VARLENA {
            self.align::<8>();
        }
        let (datum, data) = self.varlena(contents.len());
        data[..contents.len()].copy_from_slice(contents);
        Some(datum)
    }

    /// Appends the only value of a row of no columns, with a long header if it is a varlena.
    pub(super) fn copy_value(&self, out: &mut Vec<u8>) -> Option<()> {
        out.try_reserve(self.used).ok()?;
        match &self.bytes[header_size(0)..self.used] {
            [short, contents @ ..] if self.flags & HAS_VARWIDTH != 0 && short & 1 == 1 => {
                out.extend_from_slice(
                    &(((LONG_HEADER_SIZE + contents.len()) as u32) << 2).to_le_bytes(),
                );
                out.extend_from_slice(contents);
            }
            value => out.extend_from_slice(value),
        }
        Some(())
    }

    /// The datum, and where to put its `length` bytes. Twice [`STRIDE`] more may be overwritten.
    #[inline(always)]
    pub(super) fn varlena(&mut self, length: usize) -> (usize, &mut [u8]) {
        self.flags |= HAS_VARWIDTH;
        if length < MAX_SHORT_VARLENA {
            let (datum, place) = self.allocate(1 + length);
            place[0] = ((1 + length) << 1 | 1) as u8;
            return (datum, &mut place[1..]);
        }
        self.align::<4>();
        let (datum, place) = self.allocate(LONG_HEADER_SIZE + length);
        let (header, data) = place.split_at_mut(LONG_HEADER_SIZE);
        header.copy_from_slice(&(((LONG_HEADER_SIZE + length) as u32) << 2).to_le_bytes());
        (datum, data)
    }

    /// A varlena of this text, and then so many spaces.
    #[inline(always)]
    pub(super) fn text(&mut self, text: Text<'_>, spaces: usize) -> usize {
        let (datum, data) = self.varlena(text.length + spaces);
        match text.rest.first_chunk::<{ 2 * STRIDE }>() {
            Some(bytes) if text.length <= 2 * STRIDE => data[..2 * STRIDE].copy_from_slice(bytes),
            _ => data[..text.length].copy_from_slice(text.bytes()),
        }
        match spaces {
            0 => {}
            1..=STRIDE => data[text.length..][..STRIDE].fill(b' '),
            _ => data[text.length..][..spaces].fill(b' '),
        }
        datum
    }

    /// A copy with a zero after it, for an input function. It spoils the tuple.
    #[inline(always)]
    pub fn terminated(&mut self, text: &[u8]) -> *mut u8 {
        let (_, place) = self.allocate(text.len() + 1);
        place[..text.len()].copy_from_slice(text);
        place[text.len()] = 0;
        place.as_mut_ptr()
    }

    /// The tuple, whose transaction fields and TID mean nothing. `nulls` has a flag for each column.
    #[inline(always)]
    pub fn finish(self, nulls: &[bool], has_null: bool) -> &'a mut [u8] {
        let size = header_size(if has_null { nulls.len() } else { 0 });
        let tuple = &mut self.bytes[header_size(nulls.len()) - size..self.used];
        let flags = self.flags | if has_null { HAS_NULL } else { 0 };
        let ([count_low, count_high], [low, high]) =
            ((nulls.len() as u16).to_le_bytes(), flags.to_le_bytes());
        tuple[TUPLE_FIELDS_SIZE..][..6]
            .copy_from_slice(&[count_low, count_high, low, high, size as u8, 0]);
        if has_null {
            crate::page::write_null_bitmap(nulls, &mut tuple[TUPLE_HEADER_SIZE..size]);
        }
        tuple
    }
}
