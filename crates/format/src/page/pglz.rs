//! The server's default compression, with the same output in less time.
//!
//! The server walks a chain of earlier places for every byte, and its hash is so weak that most lead
//! nowhere. Equal hashes and three equal bytes imply a fourth, so we first ask a filter whether these
//! four bytes have come before. Only then do we walk its chain, whose length decides where it stops.

use std::ffi::c_char;

const LEAST_INPUT: usize = 32;
/// A match lies closer than this.
const REACH: usize = 4095;
const WINDOW: usize = 4096;
const LONGEST_MATCH: usize = 273;
/// A match so long ends the search. Each further place lowers that by a tenth.
const GOOD_MATCH: usize = 128;
/// The server gives up on so many bytes of output with no match.
const FIRST_MATCH_BY: usize = 1024;
const MOST_CHAINS: usize = 8192;

/// Its arrays are cleared for each value, so a short value gets small ones.
struct History<'a, const CHAINS: usize, const PLACES: usize, const FILTER: usize> {
    input: &'a [u8],
    mask: usize,
    /// Places are stored plus [`WINDOW`], so that 0 is out of reach.
    latest: [u32; CHAINS],
    previous: [u32; PLACES],
    /// The window in which some four bytes were last seen, from 2.
    filter: [u8; FILTER],
}

#[inline(always)]
fn signed(byte: u8) -> usize {
    byte as c_char as usize
}

impl<const CHAINS: usize, const PLACES: usize, const FILTER: usize>
    History<'_, CHAINS, PLACES, FILTER>
{
    /// Records a place. Returns its chain, and whether a match could be on it.
    #[inline(always)]
    fn add(&mut self, place: usize) -> (u32, bool) {
        let (hash, may_match) = match self.input[place..].first_chunk() {
            Some(&[a, b, c, d]) => {
                let word = u32::from_le_bytes([a, b, c, d]).wrapping_mul(0x9E37_79B1);
                let window = (place / WINDOW + 2) as u8;
                let seen = std::mem::replace(
                    &mut self.filter[(word >> (32 - FILTER.ilog2())) as usize],
                    window,
                );
                (
                    signed(a) << 6 ^ signed(b) << 4 ^ signed(c) << 2 ^ signed(d),
                    window.wrapping_sub(seen) < 2,
                )
            }
            None => (signed(self.input[place]), true),
        };
        let chain = std::mem::replace(
            &mut self.latest[(hash & self.mask) % CHAINS],
            (place + WINDOW) as u32,
        );
        self.previous[place % PLACES] = chain;
        (chain, may_match)
    }

    /// The length and the distance of the match that the server would find on a chain.
    #[inline(always)]
    fn find(&self, place: usize, mut chain: u32) -> Option<(usize, usize)> {
        let wanted = &self.input[place..self.input.len().min(place + LONGEST_MATCH)];
        let (mut best, mut good) = ((2, 0), GOOD_MATCH);
        while let distance @ ..REACH = place + WINDOW - chain as usize {
            let length = common_length(wanted, &self.input[place - distance..]);
            if length > best.0 {
                best = (length, distance);
            }
            if best.0 >= good {
                break;
            }
            good -= good / 10;
            chain = self.previous[chain as usize % PLACES];
        }
        (best.1 > 0).then_some(best)
    }
}

/// `earlier` is no shorter than `wanted`.
#[inline(always)]
fn common_length(wanted: &[u8], earlier: &[u8]) -> usize {
    let mut length = 0;
    while let (Some(a), Some(b)) = (wanted[length..].first_chunk(), earlier[length..].first_chunk())
    {
        let difference = u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b);
        if difference != 0 {
            return length + difference.trailing_zeros() as usize / 8;
        }
        length += 8;
    }
    length + wanted[length..].iter().zip(&earlier[length..]).take_while(|(a, b)| a == b).count()
}

/// The room that [`compress`] needs for so many bytes.
pub fn room_for(size: usize) -> usize {
    size + 4
}

/// Returns the length of the output, unless that would save under a quarter. `input` is under 1 GB.
pub fn compress(input: &[u8], output: &mut [u8]) -> Option<usize> {
    match input.len() {
        ..LEAST_INPUT => None,
        LEAST_INPUT..128 => compress_with::<512, 128, 1024>(input, output),
        128..512 => compress_with::<2048, 512, 4096>(input, output),
        512..2048 => compress_with::<MOST_CHAINS, 2048, 16384>(input, output),
        _ => compress_with::<MOST_CHAINS, WINDOW, 65536>(input, output),
    }
}

#[inline(never)]
fn compress_with<const CHAINS: usize, const PLACES: usize, const FILTER: usize>(
    input: &[u8],
    output: &mut [u8],
) -> Option<usize> {
    let size = input.len();
    let limit = if size > i32::MAX as usize / 100 { size / 100 * 75 } else { size * 75 / 100 };
    let mut history = History::<CHAINS, PLACES, FILTER> {
        input,
        mask: (4 * (size + 1).next_power_of_two()).clamp(512, CHAINS) - 1,
        latest: [0; _],
        previous: [0; _],
        filter: [0; _],
    };
    // Eight items follow a byte that has a bit for each, set for a match.
    let (mut place, mut used, mut control, mut bit) = (0, 0, 0, 0u8);
    let mut give_up_at = limit.min(FIRST_MATCH_BY);
    while place < size {
        if used >= give_up_at {
            return None;
        }
        if bit == 0 {
            (output[used], control, bit) = (0, used, 1);
            used += 1;
        }
        let (chain, may_match) = history.add(place);
        if may_match && let Some((length, distance)) = history.find(place, chain) {
            let high = (distance >> 4 & 0xF0) as u8;
            let tag =
                [high | (length - 3).min(15) as u8, distance as u8, length.wrapping_sub(18) as u8];
            output[used..used + 3].copy_from_slice(&tag);
            output[control] |= bit;
            (place + 1..place + length).for_each(|place| _ = history.add(place));
            (place, used, give_up_at) =
                (place + length, used + 2 + usize::from(length >= 18), limit);
        } else {
            output[used] = input[place];
            (place, used) = (place + 1, used + 1);
        }
        bit <<= 1;
    }
    (used < limit).then_some(used)
}
