//! The sizes of the pages that stock would make of one leaf, for keys in random order.
//!
//! Stock halves a page whenever it is full, so all pages fill and split at about the same time, and
//! an index grows in waves. Ours must be in step with those, or at some sizes it would be a third
//! larger. So we too halve, and as unevenly as stock, which has seen only a page of the keys.

use super::Position;

#[derive(Default)]
pub(super) struct Halving {
    /// The end of the entries that overfilled the leaf.
    end: usize,
    /// The bytes that are no part of this halving.
    reserved: usize,
    halvings: u32,
    /// The parts that are left, each of about a page.
    parts: usize,
    /// The second half of a part that was more than a page.
    half: Option<usize>,
}

impl Halving {
    /// For `percent` of `total` bytes: the rightmost leaf is first split at the fill factor.
    pub fn new(end: usize, total: usize, percent: usize, room: usize) -> Self {
        let size = total * percent / 100;
        let halvings = (size as f64 / room as f64).log2().round().max(0.0) as u32;
        Self { end, reserved: total - size, halvings, parts: 1 << halvings, half: None }
    }

    /// Whether `total` bytes, up to the entry `end`, are the rest of this halving.
    pub fn goes_on(&self, end: usize, total: usize) -> bool {
        self.end == end && (self.half.is_some() || (self.parts > 0 && total > self.reserved))
    }

    /// The size of the next page, of `total` bytes that are left.
    pub fn next_page(
        &mut self,
        total: usize,
        room: usize,
        tuples_per_page: usize,
        seed: Position,
    ) -> usize {
        if let Some(half) = self.half.take() {
            return half;
        }
        // The median of a page's keys misses that of them all by about this share, at each halving.
        let miss = (tuples_per_page.max(1) as f64).sqrt().recip();
        let vary = |size: usize, misses: f64, seed: u32| {
            let even = f64::from(seed.wrapping_mul(0x9E37_79B9)) / f64::from(u32::MAX) * 2.0 - 1.0;
            (size as f64 * (1.0 + (even * miss * (3.0 * misses).sqrt()).clamp(-0.4, 0.4))) as usize
        };
        let mut part = (total - self.reserved) / self.parts;
        self.parts -= 1;
        if self.parts > 0 {
            part = vary(
                part,
                f64::from(self.halvings) - 1.0 + 0.5f64.powi(self.halvings as i32),
                seed,
            );
        }
        if part <= room {
            return part;
        }
        let first = vary(part / 2, 1.0 - room as f64 / part as f64, !seed);
        self.half = Some(part - first);
        first
    }
}
