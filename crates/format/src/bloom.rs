//! A Bloom filter of 1 kB with two probes, over 32-bit keys.

use bitvec::{BitArr, array::BitArray};
use xxhash_rust::xxh3::xxh3_64;

/// Bits in a filter.
pub const BITS: usize = 8192;

/// The two bits that stand for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probes([u16; 2]);

impl Probes {
    /// Hashes `key`.
    pub fn of(key: u32) -> Self {
        let hash = xxh3_64(&key.to_le_bytes());
        Self([hash, hash >> 32].map(|half| (half % BITS as u64) as u16))
    }

    /// The first of the two. Keys indexed by it can be found from [`Filter::set_bits`], without
    /// testing them all.
    pub fn first(self) -> u16 {
        self.0[0]
    }
}

/// A set of keys that may claim some it was never given, and never denies one it was.
#[derive(Clone, Debug, Default)]
pub struct Filter(BitArr!(for BITS, in u64));

impl Filter {
    /// An empty filter.
    pub const fn new() -> Self {
        Self(BitArray::ZERO)
    }

    /// Adds a key.
    pub fn insert(&mut self, key: Probes) {
        for bit in key.0 {
            self.0.set(bit.into(), true);
        }
    }

    /// False only for a key that was never added.
    pub fn may_contain(&self, key: Probes) -> bool {
        key.0.iter().all(|&bit| self.0[usize::from(bit)])
    }

    /// The bits that are set, in order.
    pub fn set_bits(&self) -> impl Iterator<Item = u16> {
        self.0.iter_ones().map(|bit| bit as u16)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filter_of(keys: impl IntoIterator<Item = u32>) -> Filter {
        let mut filter = Filter::new();
        keys.into_iter().for_each(|key| filter.insert(Probes::of(key)));
        filter
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn has_no_false_negatives(keys in prop::collection::vec(any::<u32>(), 0..2000)) {
            let filter = filter_of(keys.iter().copied());
            let set_bits: Vec<u16> = filter.set_bits().collect();
            for key in keys.into_iter().map(Probes::of) {
                prop_assert!(filter.may_contain(key));
                prop_assert!(set_bits.binary_search(&key.first()).is_ok());
            }
        }
    }

    #[test]
    fn false_positives_follow_the_formula() {
        const TRIALS: u32 = 1_000_000;
        for count in [100, 1_000, 10_000] {
            // Tables get nearly consecutive OIDs.
            let filter = filter_of((0..count).map(|n| 16_384 + 3 * n));
            let strangers = (0..TRIALS).map(|n| Probes::of(1_000_000 + n));
            let claimed = strangers.filter(|&key| filter.may_contain(key)).count();
            let measured = claimed as f64 / f64::from(TRIALS);
            let expected = (1.0 - (-2.0 * f64::from(count) / BITS as f64).exp()).powi(2);
            assert!((measured / expected - 1.0).abs() < 0.15, "{count}: {measured} vs {expected}");
        }
    }
}
