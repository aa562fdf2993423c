//! Cheap guesses at the order of one column's values.

use std::cmp::Ordering;
use std::sync::Arc;

use super::Weights;

/// How a column's operator class orders the contents of its values, as far as we know.
#[derive(Clone)]
pub enum Guess {
    Signed,
    Unsigned,
    Uuid,
    /// Labels that are added later may lie anywhere.
    Enum,
    Float,
    Numeric,
    Interval,
    Inet,
    /// With `is_exact`, no padding or collation can give another order.
    Bytes {
        is_exact: bool,
    },
    Text {
        weights: Arc<Weights>,
        /// Spaces at its end do not count.
        is_padded: bool,
    },
    Unknown,
}

#[inline(always)]
fn unsigned(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// A value that is passed by value, as its datum.
#[inline(always)]
pub fn signed(bytes: &[u8]) -> i64 {
    let unused = 64u32.wrapping_sub(8 * bytes.len() as u32);
    unsigned(bytes).cast_signed().wrapping_shl(unused).wrapping_shr(unused)
}

/// The first 16 bytes, with zeros for any that it lacks.
fn big_endian(bytes: &[u8]) -> u128 {
    let mut word = [0; 16];
    word.iter_mut().zip(bytes).for_each(|(to, &from)| *to = from);
    u128::from_be_bytes(word)
}

fn float(bytes: &[u8]) -> u64 {
    let value = match bytes.len() {
        4 => f32::from_bits(unsigned(bytes) as u32).into(),
        _ => f64::from_bits(unsigned(bytes)),
    };
    // Both zeros are equal, and so are all NaNs.
    match (value + 0.0).to_bits() {
        _ if value.is_nan() => u64::MAX,
        bits if bits >> 63 == 1 => !bits,
        bits => bits | 1 << 63,
    }
}

/// By its sign, its weight and its first seven digits, which are of base 10,000.
fn numeric(bytes: &[u8]) -> Option<u128> {
    const ZERO: u128 = 1 << 127;
    let mut words = bytes.as_chunks().0.iter().map(|&word| u16::from_le_bytes(word));
    let (is_negative, weight) = match words.next()? {
        0xF000 => return Some(0),
        0xD000 => return Some(u128::MAX - 1),
        0xC000.. => return Some(u128::MAX),
        short @ 0x8000.. => (short & 0x2000 != 0, (short << 9).cast_signed() >> 9),
        long => (long & 0x4000 != 0, words.next()?.cast_signed()),
    };
    let digits: u128 =
        words.zip((0..7).rev()).map(|(digit, at)| u128::from(digit) << (14 * at)).sum();
    let size =
        if digits == 0 { 0 } else { u128::from(weight.cast_unsigned() ^ 0x8000) << 98 | digits };
    Some(if is_negative { ZERO - size } else { ZERO + size })
}

/// A month has 30 days.
fn interval(bytes: &[u8]) -> Option<u128> {
    let [time, days, months] = [bytes.get(..8)?, bytes.get(8..12)?, bytes.get(12..)?].map(signed);
    let span = i128::from(months * 30 + days) * 86_400_000_000 + i128::from(time);
    Some(span.cast_unsigned() ^ 1 << 127)
}

impl Guess {
    pub(super) fn is_string(&self) -> bool {
        matches!(self, Self::Bytes { .. } | Self::Text { .. })
    }

    /// The true order of two values, where that is certain. Contents that are empty may be compressed.
    #[inline(always)]
    pub(super) fn decide(&self, a: &[u8], b: &[u8]) -> Option<Ordering> {
        match self {
            Self::Signed | Self::Unsigned | Self::Uuid | Self::Float => Some(self.compare(a, b)),
            _ if a.is_empty() || b.is_empty() => None,
            Self::Bytes { is_exact: true } => Some(a.cmp(b)),
            // Only a label that is out of order gets an odd OID.
            Self::Enum if (a[0] | b[0]) & 1 == 0 => Some(self.compare(a, b)),
            Self::Numeric => Some(numeric(a)?.cmp(&numeric(b)?)).filter(|order| order.is_ne()),
            _ => None,
        }
    }

    /// For a value that is no string.
    #[inline(always)]
    fn word(&self, value: &[u8]) -> u128 {
        match self {
            Self::Signed => u128::from(signed(value).cast_unsigned() ^ 1 << 63) << 64,
            Self::Unsigned | Self::Enum => u128::from(unsigned(value)) << 64,
            Self::Float => u128::from(float(value)) << 64,
            Self::Uuid => value.try_into().map_or(0, u128::from_be_bytes),
            Self::Numeric => numeric(value).unwrap_or(0),
            Self::Interval => interval(value).unwrap_or(0),
            Self::Inet => match value {
                [family, _, address @ ..] => {
                    u128::from(family & 1) << 127 | big_endian(address) >> 1
                }
                _ => 0,
            },
            Self::Bytes { .. } | Self::Text { .. } | Self::Unknown => 0,
        }
    }

    #[inline(always)]
    pub(super) fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        match self {
            Self::Signed => signed(a).cmp(&signed(b)),
            Self::Bytes { .. } => a.cmp(b),
            Self::Text { weights, is_padded: false } => weights.compare(a, b),
            Self::Text { weights, .. } => weights.compare(a.trim_ascii_end(), b.trim_ascii_end()),
            _ => self.word(a).cmp(&self.word(b)),
        }
    }

    /// Appends bytes that sort as the value does. It may stop once `out` has `limit`.
    #[inline(always)]
    pub fn write(&self, value: &[u8], limit: usize, out: &mut Vec<u8>) {
        match self {
            Self::Unknown => {}
            Self::Bytes { .. } => {
                out.extend_from_slice(&value[..value.len().min(limit)]);
                out.push(0);
            }
            Self::Text { weights, is_padded } => {
                let text = if *is_padded { value.trim_ascii_end() } else { value };
                weights.write(text, limit, out);
            }
            Self::Signed | Self::Unsigned | Self::Enum if value.len() <= 4 => {
                let number = match self {
                    Self::Signed => signed(value) as u32 ^ 1 << 31,
                    _ => unsigned(value) as u32,
                };
                out.extend_from_slice(&number.to_be_bytes())
            }
            Self::Signed | Self::Unsigned | Self::Float => {
                out.extend_from_slice(&self.word(value).to_be_bytes()[..8])
            }
            _ => out.extend_from_slice(&self.word(value).to_be_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_ascending(guess: Guess, values: &[Vec<u8>]) {
        let key = |value| {
            let mut key = Vec::new();
            guess.write(value, usize::MAX, &mut key);
            key
        };
        for pair in values.windows(2) {
            assert!(guess.compare(&pair[0], &pair[1]).is_lt(), "{pair:?}");
            assert!(key(&pair[0]) < key(&pair[1]), "{pair:?}");
        }
    }

    #[test]
    fn numbers_are_guessed_right() {
        let floats = [f64::NEG_INFINITY, -2.5, -1e-300, -0.0, 1.0, f64::INFINITY, -f64::NAN];
        assert_ascending(Guess::Float, &floats.map(|it| it.to_le_bytes().to_vec()));
        assert_ascending(
            Guess::Signed,
            &[i16::MIN, -1, 0, 256].map(|it| it.to_le_bytes().to_vec()),
        );
        let numerics: [&[u16]; 10] = [
            &[0xF000],
            &[0x4000, 100, 1],
            &[0xA000, 2, 5000],
            &[0xA000, 2],
            &[0x8000],
            &[0x807F, 9999],
            &[0x8000, 1],
            &[0x8001, 1],
            &[0xD000],
            &[0xC000],
        ];
        let bytes = |words: &[u16]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        assert_ascending(Guess::Numeric, &numerics.map(bytes));
    }
}
