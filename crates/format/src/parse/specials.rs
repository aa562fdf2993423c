//! Finding the bytes that mean something in a line, 64 at a time.

pub type Block = [u8; 64];

/// The bytes to find. None is zero.
pub type Needles = [u8; 5];

/// A bit for each byte of `block` that is a needle.
#[inline(always)]
pub fn find_portably(block: &Block, needles: Needles) -> u64 {
    const LOW: u64 = u64::from_ne_bytes([0x7F; 8]);
    /// Moves the lowest bit of each byte into the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    block.as_chunks().0.iter().rev().fold(0, |found, &word| {
        let differs = needles.iter().fold(u64::MAX, |differs, &needle| {
            let difference = u64::from_le_bytes(word) ^ u64::from_ne_bytes([needle; 8]);
            differs & (((difference & LOW) + LOW) | difference)
        });
        found << 8 | ((!differs & !LOW) >> 7).wrapping_mul(GATHER) >> 56
    })
}

/// Finds the needles in a block, 32 bytes at a time.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
#[allow(unsafe_code)]
pub fn find_with_avx2(block: &Block, needles: Needles) -> u64 {
    use std::arch::x86_64::*;
    let mut found = 0;
    for half in block.as_chunks::<32>().0.iter().rev() {
        // SAFETY: it reads the 32 bytes, at any alignment.
        let bytes = unsafe { _mm256_loadu_si256(half.as_ptr().cast()) };
        let mut equal = _mm256_setzero_si256();
        for needle in needles {
            equal =
                _mm256_or_si256(equal, _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(needle as i8)));
        }
        found = found << 32 | u64::from(_mm256_movemask_epi8(equal) as u32);
    }
    found
}

/// The positions of the needles in some input, in order.
pub struct Specials<'a, F> {
    input: &'a [u8],
    find: F,
    /// Where the block that `found` describes ends.
    end: usize,
    found: u64,
}

impl<'a, F: Fn(&Block) -> u64> Specials<'a, F> {
    #[inline(always)]
    pub fn new(input: &'a [u8], find: F) -> Self {
        Self { input, find, end: 0, found: 0 }
    }
}

#[cold]
fn padded(rest: &[u8]) -> Block {
    let mut block = [0; 64];
    block[..rest.len()].copy_from_slice(rest);
    block
}

impl<F: Fn(&Block) -> u64> Iterator for Specials<'_, F> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        while self.found == 0 {
            let (rest, last) = (self.input.get(self.end..)?, &mut None);
            self.found =
                (self.find)(rest.first_chunk().unwrap_or_else(|| last.insert(padded(rest))));
            self.end += 64;
        }
        let position = self.end - 64 + self.found.trailing_zeros() as usize;
        self.found &= self.found - 1;
        Some(position)
    }
}
