//! One row, encoded as `xl_multi_insert_tuple`: two bytes of length, then the heap tuple without
//! its transaction fields and TID.

use super::{
    HeapTupleFields, MAX_TUPLE_SIZE, TOAST_THRESHOLD, TUPLE_FIELDS_SIZE, TUPLE_HEADER_SIZE,
    max_align,
};

const LENGTH_SIZE: usize = 2;
/// How much shorter an encoded row is than its tuple. As a multiple of 8, it leaves every value
/// aligned the same way from the start of either.
const SHORTFALL: usize = TUPLE_FIELDS_SIZE - LENGTH_SIZE;
const ROW_HEADER_SIZE: usize = TUPLE_HEADER_SIZE - SHORTFALL;
/// Values and padding are stored a whole word at a time, which may run past the row's end.
pub(super) const OVERRUN: usize = 16;

pub const HAS_NULL: u16 = 0x0001;
pub const HAS_VARWIDTH: u16 = 0x0002;
const HAS_EXTERNAL: u16 = 0x0004;
const CONTENT_BITS: u16 = 0x000F;
const XMIN_FROZEN: u16 = 0x0300;
const XMAX_INVALID: u16 = 0x0800;
const COLUMN_COUNT_BITS: u16 = 0x07FF;
pub const MAX_SHORT_VARLENA: usize = 0x7F;

/// How a column's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// The low bytes of the datum itself.
    ByValue(u8),
    /// A fixed number of bytes behind a pointer.
    Fixed(u16),
    /// Bytes that begin with their own length.
    Varlena {
        /// Whether a small value may trade its four-byte header for a one-byte header.
        packable: bool,
    },
}

/// What forming a tuple needs to know of a column.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// How its values are stored.
    pub storage: Storage,
    /// 1, 2, 4 or 8.
    pub align: u8,
}

/// The values of one row, by column number.
pub trait Values {
    /// One flag for each column.
    fn nulls(&self) -> &[bool];
    /// One datum for each column. Only those of [`Storage::ByValue`] columns are read.
    fn words(&self) -> &[usize];
    /// The value of a [`Storage::Fixed`] column.
    fn fixed(&self, column: usize) -> &[u8];
    /// The value of a [`Storage::Varlena`] column with its header, or `None` if it is out of line.
    fn varlena(&self, column: usize) -> Option<&[u8]>;
}

/// The columns of a row type.
#[derive(Clone, Debug)]
pub struct Layout {
    columns: Box<[Column]>,
    /// No tuple of this type that heap would store untouched is larger.
    max_tuple_size: usize,
    /// If every column is stored by value, where each goes in a row with no nulls.
    places: Option<Box<[Place]>>,
}

#[derive(Clone, Debug)]
struct Place {
    start: usize,
    end: usize,
    /// Clears a datum's unused bytes, which then serve as the padding before the next.
    mask: usize,
}

fn places_of(columns: &[Column]) -> Option<Box<[Place]>> {
    let mut end = max_align(ROW_HEADER_SIZE);
    let place = |column: &Column| {
        let Storage::ByValue(size) = column.storage else { return None };
        let start = end.next_multiple_of(column.align.into());
        end = start + usize::from(size);
        (end + SHORTFALL <= MAX_TUPLE_SIZE).then_some(Place {
            start,
            end,
            mask: usize::MAX >> (64 - 8 * size),
        })
    };
    columns.iter().map(place).collect()
}

impl Layout {
    /// Describes rows with these columns.
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Self {
        let columns: Box<[Column]> = columns.into_iter().collect();
        let fixed_sizes = columns.iter().map(|column| match column.storage {
            Storage::ByValue(size) => Some(max_align(size.into())),
            Storage::Fixed(size) => Some(max_align(size.into())),
            Storage::Varlena { .. } => None,
        });
        let header = max_align(TUPLE_HEADER_SIZE + columns.len().div_ceil(8));
        // TOAST cannot shrink a row of fixed sizes.
        let max_tuple_size = fixed_sizes
            .sum::<Option<usize>>()
            .map_or(TOAST_THRESHOLD, |data| (header + data).min(MAX_TUPLE_SIZE));
        Self { places: places_of(&columns), columns, max_tuple_size }
    }

    /// The columns, in order.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The bytes that [`Self::form`] and [`Self::copy`] need to work in.
    pub(super) fn workspace(&self) -> usize {
        self.max_tuple_size + OVERRUN
    }

    /// Encodes the tuple that `heap_form_tuple` would make, and returns the encoded length.
    /// Returns `None` for a row that needs TOAST or is too large for a page.
    #[inline(always)]
    pub(super) fn form(&self, values: &impl Values, frozen: bool, out: &mut [u8]) -> Option<usize> {
        let has_null = values.nulls().iter().fold(false, |any, null| any | null);
        let Some(places) = self.places.as_deref().filter(|_| !has_null) else {
            return self.form_any(values, has_null, frozen, out);
        };
        let mut end = max_align(ROW_HEADER_SIZE);
        out[6..end].copy_from_slice(&[max_align(TUPLE_HEADER_SIZE) as u8, 0]);
        for (place, word) in places.iter().zip(values.words()) {
            out[place.start..][..8].copy_from_slice(&(word & place.mask).to_le_bytes());
            end = place.end;
        }
        Some(self.seal(out, end, 0, frozen))
    }

    fn form_any(
        &self,
        values: &impl Values,
        has_null: bool,
        frozen: bool,
        out: &mut [u8],
    ) -> Option<usize> {
        let count = self.columns.len();
        let (nulls, words) = (&values.nulls()[..count], &values.words()[..count]);
        let limit = self.max_tuple_size - SHORTFALL;
        let out = &mut out[..limit + OVERRUN];

        let mut contents = 0;
        let mut end = max_align(ROW_HEADER_SIZE);
        out[ROW_HEADER_SIZE] = 0;
        if has_null {
            contents = HAS_NULL;
            end = max_align(ROW_HEADER_SIZE + count.div_ceil(8));
            write_null_bitmap(nulls, &mut out[ROW_HEADER_SIZE..end]);
        }
        let data_start = end + SHORTFALL;

        for (number, column) in self.columns.iter().enumerate() {
            if nulls[number] {
                continue;
            }
            out[end..end + 8].fill(0);
            let mask = usize::from(column.align) - 1;
            let aligned = (end + mask) & !mask;
            end = match column.storage {
                Storage::ByValue(size) => {
                    out[aligned..aligned + 8].copy_from_slice(&words[number].to_le_bytes());
                    aligned + usize::from(size)
                }
                Storage::Fixed(_) => put(out, aligned, values.fixed(number))?,
                Storage::Varlena { packable } => {
                    contents |= HAS_VARWIDTH;
                    put_varlena(out, end, aligned, values.varlena(number)?, packable)?
                }
            };
            if end > limit {
                return None;
            }
        }

        out[6] = data_start as u8;
        Some(self.seal(out, end, contents, frozen))
    }

    /// Encodes a tuple that is already formed, given its bytes after the transaction fields and TID. Returns `None`
    /// where [`Self::form`] does, and for a tuple with another number of columns.
    #[inline(always)]
    pub(crate) fn copy(&self, rest: &[u8], frozen: bool, out: &mut [u8]) -> Option<usize> {
        let needs_toast = read_u16(rest, 2) & HAS_EXTERNAL != 0
            || TUPLE_FIELDS_SIZE + rest.len() > self.max_tuple_size;
        if needs_toast { None } else { self.copy_whole(rest, frozen, out) }
    }

    /// Copies a tuple that heap would store as it is now, pointers to TOAST values included.
    pub(super) fn copy_toasted(&self, rest: &[u8], frozen: bool, out: &mut [u8]) -> Option<usize> {
        self.copy_whole(rest, frozen, out)
    }

    /// `None` for a tuple that is older than one of the columns, which the header would claim.
    #[inline(always)]
    fn copy_whole(&self, rest: &[u8], frozen: bool, out: &mut [u8]) -> Option<usize> {
        if usize::from(read_u16(rest, 0) & COLUMN_COUNT_BITS) != self.columns.len() {
            return None;
        }
        let end = put(out, LENGTH_SIZE, rest)?;
        Some(self.seal(out, end, read_u16(rest, 2) & CONTENT_BITS, frozen))
    }

    /// Writes the header of a row that ends at `end`, and pads the row to an even length.
    #[inline(always)]
    fn seal(&self, out: &mut [u8], end: usize, contents: u16, frozen: bool) -> usize {
        let infomask = contents | XMAX_INVALID | if frozen { XMIN_FROZEN } else { 0 };
        out[0..2].copy_from_slice(&((end - ROW_HEADER_SIZE) as u16).to_le_bytes());
        out[2..4].copy_from_slice(&(self.columns.len() as u16).to_le_bytes());
        out[4..6].copy_from_slice(&infomask.to_le_bytes());
        out[end] = 0;
        end.next_multiple_of(2)
    }
}

pub fn write_null_bitmap(nulls: &[bool], bitmap: &mut [u8]) {
    bitmap.fill(0);
    for (byte, eight) in bitmap.iter_mut().zip(nulls.chunks(8)) {
        *byte = eight.iter().rev().fold(0, |bits, null| bits << 1 | u8::from(!null));
    }
}

/// For a short value or a narrow row, calling `memcpy` costs more than two moves that overlap.
#[inline(always)]
fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    match from.len() {
        2..4 => both_ends::<2>(to, from),
        4..8 => both_ends::<4>(to, from),
        8..16 => both_ends::<8>(to, from),
        16..=32 => both_ends::<16>(to, from),
        _ => to.copy_from_slice(from),
    }
}

#[inline(always)]
fn put(out: &mut [u8], at: usize, bytes: &[u8]) -> Option<usize> {
    let end = at + bytes.len();
    copy(out.get_mut(at..end)?, bytes);
    Some(end)
}

/// A value with a one-byte header goes at `end`, with no padding; any other at `aligned`.
#[inline(always)]
fn put_varlena(
    out: &mut [u8],
    end: usize,
    aligned: usize,
    value: &[u8],
    packable: bool,
) -> Option<usize> {
    let is_short = value[0] & 1 == 1;
    let is_uncompressed = value[0] & 3 == 0;
    if is_short {
        put(out, end, value)
    } else if packable && is_uncompressed && value.len() - 3 <= MAX_SHORT_VARLENA {
        out[end] = ((value.len() - 3) << 1 | 1) as u8;
        put(out, end + 1, &value[4..])
    } else {
        put(out, aligned, value)
    }
}

#[inline]
fn read_u16(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// One encoded row.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a>(&'a [u8]);

impl<'a> Row<'a> {
    /// The row at the start of `bytes`.
    #[inline]
    pub(super) fn first_of(bytes: &'a [u8]) -> Self {
        Self(&bytes[..ROW_HEADER_SIZE + usize::from(read_u16(bytes, 0))])
    }

    /// Its encoded length, without the padding that follows it.
    #[inline]
    pub(super) fn encoded_size(self) -> usize {
        self.0.len()
    }

    /// The length of its heap tuple.
    #[inline]
    pub fn tuple_size(self) -> usize {
        self.0.len() + SHORTFALL
    }

    /// Writes its heap tuple to the start of `out`, as the one at `offset` on `block`.
    #[inline]
    pub fn write_tuple(self, fields: HeapTupleFields, block: u32, offset: u16, out: &mut [u8]) {
        let (head, rest) = out[..self.tuple_size()].split_at_mut(TUPLE_FIELDS_SIZE);
        head[0..8].copy_from_slice(&u64::from(fields.transaction).to_le_bytes());
        head[8..12].copy_from_slice(&fields.command.to_le_bytes());
        // A block number is stored as two halves, the high one first.
        head[12..16].copy_from_slice(&block.rotate_left(16).to_le_bytes());
        head[16..18].copy_from_slice(&offset.to_le_bytes());
        copy(rest, &self.0[LENGTH_SIZE..]);
    }
}

impl Storage {
    /// What `pg_attribute` has for such a column.
    pub fn length(self) -> i16 {
        match self {
            Self::ByValue(size) => size.into(),
            Self::Fixed(size) => size as i16,
            Self::Varlena { .. } => -1,
        }
    }
}
