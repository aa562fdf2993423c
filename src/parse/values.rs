//! The datum that a type's input or receive function would make of a field.

use std::num::FpCategory;

use super::datetime::{self, Date, TimeZone};
use super::numeric::{self, Limits};
use super::{Arena, decimal, split_sign};

/// A type modifier counts a varlena's header in.
const MODIFIER_BIAS: i32 = 4;
/// A longer `char(n)` needs TOAST, beside which parsing costs nothing.
const MAX_PADDED_LENGTH: u32 = 2048;

/// What we know of the database's encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Utf8,
    SingleByte,
    /// Only that it extends ASCII.
    Other,
}

impl Encoding {
    /// `None` if the text is not known to be valid.
    #[inline(always)]
    fn count_characters(self, text: &[u8]) -> Option<usize> {
        match self {
            _ if text.is_ascii() => Some(text.len()),
            Self::Utf8 => Some(str::from_utf8(text).ok()?.chars().count()),
            Self::SingleByte => Some(text.len()),
            Self::Other => None,
        }
    }
}

/// A column's type, with its modifier.
#[derive(Clone, Copy, Debug)]
pub enum Parser {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric(Option<Limits>),
    Date,
    Timestamp {
        has_zone: bool,
        places: u8,
    },
    Uuid,
    Bytea,
    /// With the most characters that it may have.
    Text(u32),
    /// With the characters that it is padded to.
    Char(u32),
}

fn length_of(modifier: i32) -> Option<u32> {
    modifier.checked_sub(MODIFIER_BIAS)?.try_into().ok()
}

impl Parser {
    pub fn numeric(modifier: i32) -> Option<Self> {
        match length_of(modifier) {
            Some(limits) => Limits::of(limits).map(Some).map(Self::Numeric),
            None => Some(Self::Numeric(None)),
        }
    }

    pub fn timestamp(modifier: i32, has_zone: bool) -> Self {
        Self::Timestamp { has_zone, places: modifier.try_into().unwrap_or(6) }
    }

    pub fn varchar(modifier: i32) -> Self {
        Self::Text(length_of(modifier).unwrap_or(u32::MAX))
    }

    pub fn char(modifier: i32) -> Option<Self> {
        match length_of(modifier) {
            Some(length) => (length <= MAX_PADDED_LENGTH).then_some(Self::Char(length)),
            None => Some(Self::Text(u32::MAX)),
        }
    }

    /// What a value may take in an [`Arena`], beyond its overhead and the length of its field.
    pub fn padding(self) -> usize {
        if let Self::Char(length) = self { length as usize } else { 0 }
    }

    /// For the text and CSV formats, whose encoding the server has checked.
    #[inline(always)]
    pub fn parse(
        self,
        text: &[u8],
        encoding: Encoding,
        zone: &mut impl TimeZone,
        arena: &mut Arena,
    ) -> Option<usize> {
        Some(match self {
            Self::Bool => parse_bool(text)?.into(),
            Self::Int2 => i16::try_from(parse_integer(text)?).ok()? as usize,
            Self::Int4 => i32::try_from(parse_integer(text)?).ok()? as usize,
            Self::Int8 => parse_integer(text)? as usize,
            Self::Float4 => parse_float(text, f32::classify)?.to_bits() as i32 as usize,
            Self::Float8 => parse_float(text, f64::classify)?.to_bits() as usize,
            Self::Numeric(limits) => numeric::parse(text, limits, arena)?,
            Self::Date => Date::parse(text)?.days() as usize,
            Self::Timestamp { has_zone, places } => {
                datetime::round(datetime::parse_timestamp(text, has_zone, zone)?, places) as usize
            }
            // Only the two plain forms.
            Self::Uuid if !matches!(text.len(), 32 | 36) => return None,
            Self::Uuid => arena.fixed(uuid::Uuid::try_parse_ascii(text).ok()?.as_bytes()),
            Self::Bytea => parse_bytea(text, arena)?,
            Self::Text(most) => varchar(text, most, encoding, arena)?,
            Self::Char(length) => char(text, length, encoding, arena)?,
        })
    }

    /// For the binary format. `encoding` is the client's too, or text is not ours to read.
    #[inline(always)]
    pub fn receive(self, bytes: &[u8], encoding: Encoding, arena: &mut Arena) -> Option<usize> {
        let is_text = || {
            bytes.iter().fold(true, |is_plain, byte| is_plain & matches!(byte, 1..0x80))
                || (!bytes.contains(&0) && encoding.count_characters(bytes).is_some())
        };
        Some(match self {
            Self::Bool => (u8::from_be_bytes(bytes.try_into().ok()?) != 0).into(),
            Self::Int2 => i16::from_be_bytes(bytes.try_into().ok()?) as usize,
            Self::Int4 | Self::Float4 => i32::from_be_bytes(bytes.try_into().ok()?) as usize,
            Self::Int8 | Self::Float8 => usize::from_be_bytes(bytes.try_into().ok()?),
            Self::Numeric(limits) => numeric::receive(bytes, limits, arena)?,
            Self::Date => datetime::receive_date(bytes)? as usize,
            Self::Timestamp { places, .. } => {
                datetime::round(datetime::receive_timestamp(bytes)?, places) as usize
            }
            Self::Uuid => arena.fixed(<&[u8; 16]>::try_from(bytes).ok()?),
            Self::Bytea => copy(bytes, arena),
            Self::Text(_) | Self::Char(_) if !is_text() => return None,
            Self::Text(most) => varchar(bytes, most, encoding, arena)?,
            Self::Char(length) => char(bytes, length, encoding, arena)?,
        })
    }
}

#[inline(always)]
fn parse_bool(text: &[u8]) -> Option<bool> {
    let is = |word: &str| text.eq_ignore_ascii_case(word.as_bytes());
    match text {
        [b't' | b'T' | b'y' | b'Y' | b'1'] => Some(true),
        [b'f' | b'F' | b'n' | b'N' | b'0'] => Some(false),
        _ if is("true") || is("yes") || is("on") => Some(true),
        _ => (is("false") || is("no") || is("off")).then_some(false),
    }
}

#[inline(always)]
fn parse_integer(text: &[u8]) -> Option<i64> {
    let (is_negative, digits) = split_sign(text);
    let value = i64::try_from(decimal(digits).filter(|_| !digits.is_empty())?).ok()?;
    Some(if is_negative { -value } else { value })
}

/// Both this and the server's `strtod` round correctly. Only the server knows what to say of a
/// value that is out of range.
#[inline(always)]
fn parse_float<F: fast_float2::FastFloat>(
    text: &[u8],
    classify: impl Fn(F) -> FpCategory,
) -> Option<F> {
    fast_float2::parse(text).ok().filter(|&value| match classify(value) {
        FpCategory::Normal => true,
        FpCategory::Zero => !text.iter().any(|byte| matches!(byte, b'1'..=b'9')),
        _ => false,
    })
}

#[inline(always)]
fn copy(bytes: &[u8], arena: &mut Arena) -> usize {
    let (datum, data) = arena.varlena(bytes.len());
    data.copy_from_slice(bytes);
    datum
}

fn parse_bytea(text: &[u8], arena: &mut Arena) -> Option<usize> {
    let Some(hex) = text.strip_prefix(b"\\x") else {
        return (!text.contains(&b'\\')).then(|| copy(text, arena));
    };
    // The decoder would skip a prefix.
    if !const_hex::check_raw(hex) || hex.len() % 2 == 1 {
        return None;
    }
    let (datum, data) = arena.varlena(hex.len() / 2);
    const_hex::decode_to_slice(hex, data).ok().and(Some(datum))
}

#[inline(always)]
fn varchar(text: &[u8], most: u32, encoding: Encoding, arena: &mut Arena) -> Option<usize> {
    let fits = text.len() <= most as usize || encoding.count_characters(text)? <= most as usize;
    fits.then(|| copy(text, arena))
}

#[inline(always)]
fn char(text: &[u8], length: u32, encoding: Encoding, arena: &mut Arena) -> Option<usize> {
    let spaces = (length as usize).checked_sub(encoding.count_characters(text)?)?;
    let (datum, data) = arena.varlena(text.len() + spaces);
    let (start, rest) = data.split_at_mut(text.len());
    start.copy_from_slice(text);
    rest.fill(b' ');
    Some(datum)
}
