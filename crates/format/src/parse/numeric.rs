//! `numeric`, in its short form: a header, then digits in base 10,000.

use super::text::POWERS_OF_TEN;
use super::{Text, TupleBuilder};

const BASE: u64 = 10_000;
const DIGITS_IN_BASE: usize = 4;
/// The most decimal digits on either side of the point. That is four of ours.
const MAX_PLACES: usize = 16;

const SHORT: u16 = 0x8000;
const SHORT_NEGATIVE: u16 = 0x2000;
const SHORT_SCALE_SHIFT: u16 = 7;
const MAX_SHORT_SCALE: u16 = 63;
const SHORT_WEIGHT_BITS: u16 = 0x7F;
const SENT_NEGATIVE: u16 = 0x4000;

/// A column's `numeric(precision, scale)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    whole_digits: u16,
    scale: u8,
}

impl Limits {
    /// `None` for a scale that is negative, large, or above the precision.
    pub fn of(modifier: u32) -> Option<Self> {
        let (precision, scale) = ((modifier >> 16) as u16, modifier as u16);
        let whole_digits = precision.checked_sub(scale).filter(|_| scale <= MAX_SHORT_SCALE)?;
        Some(Self { whole_digits, scale: scale as u8 })
    }

    #[inline(always)]
    fn allows(self, whole: u64) -> bool {
        POWERS_OF_TEN.get(usize::from(self.whole_digits)).is_none_or(|&limit| whole < limit)
    }
}

#[inline(always)]
fn header(is_negative: bool, scale: u16, weight: i16) -> [u8; 2] {
    let sign = if is_negative { SHORT_NEGATIVE } else { 0 };
    (SHORT | sign | scale << SHORT_SCALE_SHIFT | weight as u16 & SHORT_WEIGHT_BITS).to_le_bytes()
}

#[inline(always)]
pub fn parse(
    text: Text<'_>,
    limits: Option<Limits>,
    tuple: &mut TupleBuilder<'_>,
) -> Option<usize> {
    let (is_negative, text) = text.split_sign();
    let (whole, rest) = text.split_digits();
    let fraction = if rest.length == 0 { rest } else { rest.after(b'.')? };
    if whole.length + fraction.length == 0 {
        return None;
    }
    let (mut places, mut whole, mut fraction) =
        (fraction.length, whole.decimal()?, fraction.decimal()?);
    let scale = limits.map_or(places, |limits| limits.scale.into());
    if places > scale {
        let unit = POWERS_OF_TEN[places - scale];
        (places, fraction) = (scale, (fraction + unit / 2) / unit);
        if fraction == POWERS_OF_TEN[places] {
            (whole, fraction) = (whole + 1, 0);
        }
    }
    if limits.is_some_and(|limits| !limits.allows(whole)) {
        return None;
    }
    let (digits, size, weight) = if places <= DIGITS_IN_BASE && whole < BASE * BASE {
        let fraction = fraction * POWERS_OF_TEN[DIGITS_IN_BASE - places];
        let (high, low) = (whole / BASE, whole % BASE);
        // Zeros at either end take no room. A bit scan would find them slowly on AMD processors.
        let first = usize::from(high == 0) + usize::from(whole == 0);
        let end = if fraction > 0 { 3 } else { 1 + usize::from(low > 0) };
        let digits = (high | low << 16 | fraction << 32) >> (16 * first);
        (digits.into(), 2 * end.saturating_sub(first), 1 - first as i16)
    } else {
        any_digits(whole, fraction, places)?
    };
    let (datum, data) = tuple.varlena(2 + size);
    let head = header(is_negative && size > 0, scale as u16, if size > 0 { weight } else { 0 });
    data[2..18].copy_from_slice(&digits.to_le_bytes());
    data[..2].copy_from_slice(&head);
    Some(datum)
}

/// The digits with the most significant lowest, the bytes that they take, and the first's weight.
/// Zeros at either end take no room.
#[inline(never)]
fn any_digits(mut whole: u64, mut fraction: u64, places: usize) -> Option<(u128, usize, i16)> {
    if places > MAX_PLACES || whole >= POWERS_OF_TEN[MAX_PLACES] {
        return None;
    }
    let (mut digits, mut weight) = (0u128, -1);
    fraction *= POWERS_OF_TEN[places.wrapping_neg() % DIGITS_IN_BASE];
    for _ in 0..places.div_ceil(DIGITS_IN_BASE) {
        if fraction > 0 || whole > 0 {
            (digits, fraction) = (digits << 16 | u128::from(fraction % BASE), fraction / BASE);
        } else {
            weight -= 1;
        }
    }
    while whole > 0 {
        (digits, whole, weight) =
            (digits << 16 | u128::from(whole % BASE), whole / BASE, weight + 1);
    }
    Some((digits, 16 - digits.leading_zeros() as usize / 16 * 2, weight))
}

/// Takes only what `numeric_send` would make of a value of this column.
#[inline(always)]
pub fn receive(
    bytes: &[u8],
    limits: Option<Limits>,
    tuple: &mut TupleBuilder<'_>,
) -> Option<usize> {
    let ([count, weight, sign, scale, digits @ ..], []) = bytes.as_chunks() else { return None };
    let [count, weight, sign, scale] =
        [count, weight, sign, scale].map(|it| u16::from_be_bytes(*it));
    let (weight, digit) = (weight as i16, |digit: &[u8; 2]| u64::from(u16::from_be_bytes(*digit)));
    if usize::from(count) != digits.len()
        || sign & !SENT_NEGATIVE != 0
        || scale > MAX_SHORT_SCALE
        || limits.is_some_and(|limits| u16::from(limits.scale) != scale)
        || digits.iter().any(|it| digit(it) >= BASE)
    {
        return None;
    }
    let is_canonical = match (digits.first().map(digit), digits.last().map(digit)) {
        (Some(first), Some(last)) => {
            // Those of the first digit that may be used, and those of the last that may not.
            let room = |limits: Limits| i32::from(limits.whole_digits) - 4 * i32::from(weight);
            let excess = 4 * (i32::from(count) - 1 - i32::from(weight)) - i32::from(scale);
            let power = |places: i32| POWERS_OF_TEN[places.clamp(0, 4) as usize];
            (-64..64).contains(&weight)
                && (first > 0 && last > 0 && last % power(excess) == 0)
                && limits.is_none_or(|limits| first < power(room(limits)))
        }
        _ => sign == 0 && weight == 0,
    };
    if !is_canonical {
        return None;
    }
    let (datum, data) = tuple.varlena(2 + 2 * digits.len());
    let (head, rest) = data.as_chunks_mut().0.split_first_mut()?;
    *head = header(sign != 0, scale, weight);
    rest.iter_mut().zip(digits).for_each(|(place, &[high, low])| *place = [low, high]);
    Some(datum)
}

/// Appends the contents of a valid JSON number's `numeric`, which may have any number of digits.
pub fn write_json_number(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (is_negative, text) = text.strip_prefix(b"-").map_or((false, text), |rest| (true, rest));
    let (number, exponent) = match text.iter().position(|byte| byte | 0x20 == b'e') {
        Some(at) => (&text[..at], str::from_utf8(&text[at + 1..]).ok()?.parse::<i8>().ok()?.into()),
        None => (text, 0),
    };
    let whole = number.iter().position(|&byte| byte == b'.').unwrap_or(number.len());
    let places = number.len().saturating_sub(whole + 1) as isize;
    let scale =
        u16::try_from((places - exponent).max(0)).ok().filter(|&it| it <= MAX_SHORT_SCALE)?;
    let (start, mut weights) = (out.len(), None);
    out.extend_from_slice(&[0; 2]);
    let digits = number.iter().filter(|&&byte| byte != b'.');
    // Zeros at either end take no room.
    for (&digit, power) in
        digits.zip((isize::MIN..whole as isize + exponent).rev()).filter(|it| *it.0 != b'0')
    {
        let at = start + 2 + 2 * (*weights.get_or_insert(power >> 2) - (power >> 2)) as usize;
        out.resize(at + 2, 0);
        let added = u16::from(digit - b'0') * POWERS_OF_TEN[power as usize & 3] as u16;
        let sum = u16::from_le_bytes([out[at], out[at + 1]]) + added;
        out[at..].copy_from_slice(&sum.to_le_bytes());
    }
    let weight = Some(weights.unwrap_or(0)).filter(|it| (-64..64).contains(it))?;
    out[start..][..2].copy_from_slice(&header(
        is_negative && weights.is_some(),
        scale,
        weight as i16,
    ));
    Some(())
}
