//! COPY's formats and the common types' spellings, as plain bytes. Nothing here needs a server.
//!
//! Nothing here reports an error either. A line or a value is accepted only if its meaning is
//! certain, and for any other the answer is `None`: the server then reads it.

mod arena;
mod binary;
mod datetime;
mod lines;
mod numeric;
mod specials;
#[cfg(test)]
mod tests;
mod values;

pub use arena::Arena;
pub use binary::BinarySplitter;
pub use datetime::{Date, TimeZone};
pub use lines::{Csv, Dialect, Eol, LineSplitter};
pub use values::{Encoding, Parser};

/// A row at the start of some input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Without the end of its line. 0 for a binary row, which is never shown.
    pub text_length: usize,
    /// Where the next row starts.
    pub size: usize,
    /// How far it moves COPY's line number.
    pub lines: u64,
}

/// What a field says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field<'a> {
    Null,
    /// The marker of COPY's DEFAULT option.
    Default,
    /// With no quotes or escapes left.
    Value(&'a [u8]),
}

/// The value of up to 19 decimal digits. No digits are 0.
#[inline(always)]
fn decimal(digits: &[u8]) -> Option<u64> {
    if digits.len() > 19 {
        return None;
    }
    digits.iter().try_fold(0, |value, byte| {
        let digit = byte.wrapping_sub(b'0');
        (digit < 10).then(|| value * 10 + u64::from(digit))
    })
}

/// Whether a number is negative, and the rest of it.
#[inline(always)]
fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, text),
    }
}

const POWERS_OF_TEN: [u64; 20] = {
    let (mut powers, mut n) = ([1; 20], 1);
    while n < 20 {
        powers[n] = powers[n - 1] * 10;
        n += 1;
    }
    powers
};
