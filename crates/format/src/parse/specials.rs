//! Finding the bytes that mean something in a line, 64 at a time.

use wide::u8x16;

pub type Block = [u8; 64];

/// The bytes to find. None is zero.
pub type Needles = [u8; 5];

/// The size of the vectors that every x86-64 and every 64-bit ARM processor has.
pub const STEP: usize = 16;

#[inline(always)]
fn find_in_step<const N: usize>(bytes: &[u8; STEP], needles: [u8; N]) -> u32 {
    let equal = needles.map(|needle| u8x16::new(*bytes).simd_eq(u8x16::splat(needle)));
    equal.into_iter().fold(u8x16::ZERO, |any, one| any | one).to_bitmask()
}

/// A bit for each byte of `block` that is a needle.
#[inline(always)]
pub fn find(block: &Block, needles: Needles) -> u64 {
    block
        .as_chunks()
        .0
        .iter()
        .rev()
        .fold(0, |found, step| found << STEP | u64::from(find_in_step(step, needles)))
}

/// How many bytes come before the first needle.
#[inline(always)]
pub fn count_plain(bytes: &[u8; STEP], needles: [u8; 3]) -> usize {
    (find_in_step(bytes, needles) | 1 << STEP).trailing_zeros() as usize
}

/// The positions of the needles in some input, in order.
pub struct Specials<'a> {
    input: &'a [u8],
    needles: Needles,
    /// Where the block that `found` describes ends.
    end: usize,
    found: u64,
}

impl<'a> Specials<'a> {
    #[inline(always)]
    pub fn new(input: &'a [u8], needles: Needles) -> Self {
        Self { input, needles, end: 0, found: 0 }
    }

    /// `Iterator::find` is not inlined, and would keep our fields out of registers for the whole line.
    #[inline(always)]
    pub fn next_other_than(&mut self, needle: u8) -> Option<usize> {
        loop {
            let position = self.next()?;
            if self.input[position] != needle {
                return Some(position);
            }
        }
    }

    #[inline(always)]
    pub fn go_on_from(&mut self, position: usize) {
        (self.end, self.found) = (position, 0);
    }
}

#[cold]
fn padded(rest: &[u8]) -> Block {
    let mut block = [0; 64];
    block[..rest.len()].copy_from_slice(rest);
    block
}

impl Iterator for Specials<'_> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        while self.found == 0 {
            let (rest, last) = (self.input.get(self.end..)?, &mut None);
            self.found =
                find(rest.first_chunk().unwrap_or_else(|| last.insert(padded(rest))), self.needles);
            self.end += 64;
        }
        let position = self.end - 64 + self.found.trailing_zeros() as usize;
        self.found &= self.found - 1;
        Some(position)
    }
}
