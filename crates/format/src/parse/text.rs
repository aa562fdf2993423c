//! A field's bytes, read a word at a time.

pub const POWERS_OF_TEN: [u64; 20] = {
    let (mut powers, mut n) = ([1; 20], 1);
    while n < 20 {
        powers[n] = powers[n - 1] * 10;
        n += 1;
    }
    powers
};

const fn repeated(byte: u8) -> u64 {
    u64::from_ne_bytes([byte; 8])
}

/// Some bytes, with those that follow them in their buffer. A loop over a short field ends at a
/// point that the processor cannot predict, and reading past its end spares that.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a> {
    pub(super) rest: &'a [u8],
    pub(super) length: usize,
}

impl PartialEq for Text<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl<'a> From<&'a [u8]> for Text<'a> {
    fn from(rest: &'a [u8]) -> Self {
        Self { rest, length: rest.len() }
    }
}

/// The top bit of each byte that is 10 or more.
#[inline(always)]
pub fn non_digits(values: u64) -> u64 {
    (((values & repeated(0x7F)) + repeated(0x76)) | values) & repeated(0x80)
}

impl<'a> Text<'a> {
    /// The first `length` bytes of `rest`, if it has so many.
    #[inline(always)]
    pub fn first(length: usize, rest: &'a [u8]) -> Option<Self> {
        (length <= rest.len()).then_some(Self { rest, length })
    }

    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        &self.rest[..self.length]
    }

    #[inline(always)]
    pub(super) fn split_at(self, at: usize) -> (Self, Self) {
        (Self { length: at, ..self }, Self { rest: &self.rest[at..], length: self.length - at })
    }

    /// What follows `byte`, if it starts with that.
    #[inline(always)]
    pub(super) fn after(self, byte: u8) -> Option<Self> {
        (self.length > 0 && self.rest.first() == Some(&byte)).then(|| self.split_at(1).1)
    }

    /// Whether a number is negative, and the rest of it.
    #[inline(always)]
    pub(super) fn split_sign(self) -> (bool, Self) {
        match self.after(b'-') {
            Some(rest) => (true, rest),
            None => (false, self.after(b'+').unwrap_or(self)),
        }
    }

    /// Its first eight bytes, with each digit as its value.
    #[inline(always)]
    fn digit_values(self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.rest.first_chunk()?) ^ repeated(b'0'))
    }

    /// The digits that it starts with, and the rest.
    #[inline(always)]
    pub(super) fn split_digits(self) -> (Self, Self) {
        self.split_at(match self.digit_values().map(non_digits) {
            Some(others @ 1..) => (others.trailing_zeros() as usize / 8).min(self.length),
            _ => self.bytes().iter().take_while(|byte| byte.is_ascii_digit()).count(),
        })
    }

    /// The value of up to 19 decimal digits. No digits are 0.
    #[inline(always)]
    pub(super) fn decimal(self) -> Option<u64> {
        let Some(values) = self.digit_values().filter(|_| matches!(self.length, 1..=8)) else {
            return if self.length == 0 { Some(0) } else { long_decimal(self.bytes()) };
        };
        let digits = values << (64 - 8 * self.length);
        // Each step joins neighbours: digits into pairs, pairs into fours, and those into one.
        let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00FF_00FF_00FF_00FF;
        let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_FFFF_0000_FFFF;
        (non_digits(digits) == 0).then_some(fours.wrapping_mul(10_000 << 32 | 1) >> 32)
    }

    /// Whether it is quickly seen to be ASCII with no zero.
    #[inline(always)]
    pub(super) fn is_plain_ascii(self) -> bool {
        let mut left = self.length;
        for word in self.rest.as_chunks().0 {
            // Taking 1 from each byte sets the top bit of the first zero.
            let word = u64::from_le_bytes(*word);
            let others = (word | word.wrapping_sub(repeated(1))) & repeated(0x80);
            if others != 0 || left <= 8 {
                return others.trailing_zeros() as usize / 8 >= left;
            }
            left -= 8;
        }
        false
    }
}

#[inline(never)]
fn long_decimal(digits: &[u8]) -> Option<u64> {
    let add = |value: u64, byte: &u8| Some(value * 10 + u64::from(char::from(*byte).to_digit(10)?));
    (digits.len() < POWERS_OF_TEN.len()).then(|| digits.iter().try_fold(0, add))?
}
