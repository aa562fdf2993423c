//! The datum that a type's input or receive function would make of a field.

use std::num::FpCategory;
use std::sync::Arc;

use hashbrown::HashMap;

use super::datetime::{self, Date, TimeZone};
use super::inet::Inet;
use super::numeric::{self, Limits};
use super::{Element, Text, TupleBuilder, interval};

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
    fn count_characters(self, text: Text<'_>) -> Option<usize> {
        if text.is_plain_ascii() {
            Some(text.length)
        } else {
            self.count_any_characters(text.bytes())
        }
    }

    /// Whether the bytes of a binary field are known to be a valid text.
    #[inline(always)]
    pub(super) fn allows(self, field: Text<'_>) -> bool {
        field.is_plain_ascii()
            || (!field.bytes().contains(&0) && self.count_any_characters(field.bytes()).is_some())
    }

    #[inline(never)]
    fn count_any_characters(self, text: &[u8]) -> Option<usize> {
        match self {
            _ if text.is_ascii() => Some(text.len()),
            Self::Utf8 => Some(str::from_utf8(text).ok()?.chars().count()),
            Self::SingleByte => Some(text.len()),
            Self::Other => None,
        }
    }
}

/// A column's type, with its modifier.
#[derive(Clone, Debug, PartialEq)]
#[repr(u8)]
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
    Time {
        places: u8,
    },
    Interval,
    Inet,
    /// An enum's OIDs.
    Labels(Arc<HashMap<Box<[u8]>, u32>>),
    // Only [`Row::convert`](super::Row::convert) makes these.
    Json,
    Jsonb,
    Array(Arc<Element>),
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

    pub fn time(modifier: i32) -> Self {
        Self::Time { places: modifier.try_into().unwrap_or(6) }
    }

    pub fn labels(all: impl IntoIterator<Item = (Vec<u8>, u32)>) -> Self {
        Self::Labels(Arc::new(all.into_iter().map(|(label, oid)| (label.into(), oid)).collect()))
    }

    /// For elements of the type `oid`, which a comma separates. With `reads_null`, the word NULL is a null.
    pub fn array(parser: Self, oid: u32, align: u8, reads_null: bool) -> Option<Self> {
        let is_nested = matches!(parser, Self::Array(_));
        (!is_nested).then(|| {
            Self::Array(Arc::new(Element { parser, oid, align: align.into(), reads_null }))
        })
    }

    /// Whether a value can be several times as large as its field.
    pub fn grows(&self) -> bool {
        matches!(self, Self::Jsonb | Self::Array(_))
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

    /// What a value may take in a tuple, beyond the usual overhead and the length of its field.
    pub fn padding(&self) -> usize {
        if let Self::Char(length) = *self { length as usize } else { 0 }
    }

    /// For the text and CSV formats, whose encoding the server has checked. Adds the value to
    /// `tuple`, and returns its datum.
    #[inline(always)]
    pub fn parse(
        &self,
        text: Text<'_>,
        encoding: Encoding,
        zone: &mut impl TimeZone,
        tuple: &mut TupleBuilder<'_>,
    ) -> Option<usize> {
        Some(match *self {
            Self::Bool => tuple.by_value::<1>(parse_bool(text.bytes())?.into()),
            Self::Int2 => tuple.by_value::<2>(i16::try_from(parse_integer(text)?).ok()? as usize),
            Self::Int4 => tuple.by_value::<4>(i32::try_from(parse_integer(text)?).ok()? as usize),
            Self::Int8 => tuple.by_value::<8>(parse_integer(text)? as usize),
            Self::Float4 => tuple
                .by_value::<4>(parse_float(text.bytes(), f32::classify)?.to_bits() as i32 as usize),
            Self::Float8 => {
                tuple.by_value::<8>(parse_float(text.bytes(), f64::classify)?.to_bits() as usize)
            }
            Self::Numeric(limits) => numeric::parse(text, limits, tuple)?,
            Self::Date => tuple.by_value::<4>(Date::parse(text.bytes())?.days() as usize),
            Self::Timestamp { has_zone, places } => {
                let timestamp = datetime::parse_timestamp(text, has_zone, zone)?;
                tuple.by_value::<8>(datetime::round(timestamp, places) as usize)
            }
            // Only the two plain forms.
            Self::Uuid if !matches!(text.length, 32 | 36) => return None,
            Self::Uuid => tuple.uuid(uuid::Uuid::try_parse_ascii(text.bytes()).ok()?.as_bytes()),
            Self::Bytea => parse_bytea(text, tuple)?,
            Self::Text(most) => varchar(text, most, encoding, tuple)?,
            Self::Char(length) => char(text, length, encoding, tuple)?,
            Self::Time { places } => {
                tuple.by_value::<8>(
                    datetime::round(datetime::parse_time_of_day(text)?, places) as usize
                )
            }
            Self::Interval => tuple.interval(&interval::parse(text.bytes().into())?),
            Self::Inet => Inet::parse(text.bytes())?.add_to(tuple),
            Self::Labels(ref all) => tuple.by_value::<4>(label(all, text.bytes())?),
            Self::Json | Self::Jsonb | Self::Array(_) => return None,
        })
    }

    /// Reads a value in the binary format. `encoding` must hold for the client too.
    #[inline(always)]
    pub fn receive(
        &self,
        field: Text<'_>,
        encoding: Encoding,
        tuple: &mut TupleBuilder<'_>,
    ) -> Option<usize> {
        let bytes = field.bytes();

        Some(match *self {
            Self::Bool => {
                tuple.by_value::<1>((u8::from_be_bytes(bytes.try_into().ok()?) != 0).into())
            }
            Self::Int2 => tuple.by_value::<2>(i16::from_be_bytes(bytes.try_into().ok()?) as usize),
            Self::Int4 | Self::Float4 => {
                tuple.by_value::<4>(i32::from_be_bytes(bytes.try_into().ok()?) as usize)
            }
            Self::Int8 | Self::Float8 => {
                tuple.by_value::<8>(usize::from_be_bytes(bytes.try_into().ok()?))
            }
            Self::Numeric(limits) => numeric::receive(bytes, limits, tuple)?,
            Self::Date => tuple.by_value::<4>(datetime::receive_date(bytes)? as usize),
            Self::Timestamp { places, .. } => tuple
                .by_value::<8>(
                    datetime::round(datetime::receive_timestamp(bytes)?, places) as usize
                ),
            Self::Uuid => tuple.uuid(bytes.try_into().ok()?),
            Self::Bytea => tuple.text(field, 0),
            Self::Text(_) | Self::Char(_) | Self::Labels(_) if !encoding.allows(field) => {
                return None;
            }
            Self::Text(most) => varchar(field, most, encoding, tuple)?,
            Self::Char(length) => char(field, length, encoding, tuple)?,
            Self::Time { places } => tuple
                .by_value::<8>(
                    datetime::round(datetime::receive_time_of_day(bytes)?, places) as usize
                ),
            Self::Interval => tuple.interval(&interval::receive(bytes)?),
            Self::Inet => Inet::receive(bytes)?.add_to(tuple),
            Self::Labels(ref all) => tuple.by_value::<4>(label(all, bytes)?),
            Self::Json | Self::Jsonb | Self::Array(_) => return None,
        })
    }
}

#[inline(never)]
fn label(all: &HashMap<Box<[u8]>, u32>, text: &[u8]) -> Option<usize> {
    all.get(text).map(|&oid| oid as usize)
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
fn parse_integer(text: Text<'_>) -> Option<i64> {
    let (is_negative, digits) = text.split_sign();
    let value = i64::try_from(digits.decimal().filter(|_| digits.length > 0)?).ok()?;
    Some(if is_negative { -value } else { value })
}

/// Both this and the server's `strtod` round correctly. Only the server knows what to say of a
/// value that is out of range.
#[inline(never)]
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
fn parse_bytea(text: Text<'_>, tuple: &mut TupleBuilder<'_>) -> Option<usize> {
    let Some(hex) = text.bytes().strip_prefix(b"\\x") else {
        return (!text.bytes().contains(&b'\\')).then(|| tuple.text(text, 0));
    };
    // Before anything is added. And the decoder would skip a prefix.
    if !const_hex::check_raw(hex) || hex.len() % 2 == 1 {
        return None;
    }
    let (datum, data) = tuple.varlena(hex.len() / 2);
    const_hex::decode_to_slice(hex, &mut data[..hex.len() / 2]).ok().and(Some(datum))
}

#[inline(always)]
fn varchar(
    text: Text<'_>,
    most: u32,
    encoding: Encoding,
    tuple: &mut TupleBuilder<'_>,
) -> Option<usize> {
    let fits = text.length <= most as usize || encoding.count_characters(text)? <= most as usize;
    if fits { Some(tuple.text(text, 0)) } else { None }
}

#[inline(always)]
fn char(
    text: Text<'_>,
    length: u32,
    encoding: Encoding,
    tuple: &mut TupleBuilder<'_>,
) -> Option<usize> {
    Some(tuple.text(text, (length as usize).checked_sub(encoding.count_characters(text)?)?))
}
