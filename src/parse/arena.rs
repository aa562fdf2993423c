//! Where one row's values live.

/// The bytes of a varlena's header.
const HEADER_SIZE: usize = 4;

/// Its values never move, so a datum is their address.
#[derive(Default)]
pub struct Arena {
    bytes: Vec<u8>,
    used: usize,
}

impl Arena {
    /// What any value may take beyond the length of its field, but for a `char(n)`'s padding.
    pub const OVERHEAD: usize = 40;

    /// Forgets every value, and makes room for `size` bytes of new ones.
    #[inline]
    pub fn reset(&mut self, size: usize) {
        if self.bytes.len() < size {
            self.bytes.resize(size.next_power_of_two(), 0);
        }
        self.used = 0;
    }

    /// Aligned as a varlena must be.
    #[inline(always)]
    fn allocate(&mut self, size: usize) -> &mut [u8] {
        let start = self.used + (self.bytes.as_ptr().addr() + self.used).wrapping_neg() % 4;
        self.used = start + size;
        &mut self.bytes[start..start + size]
    }

    #[inline(always)]
    pub(super) fn fixed(&mut self, value: &[u8]) -> usize {
        let place = self.allocate(value.len());
        place.copy_from_slice(value);
        place.as_mut_ptr().expose_provenance()
    }

    /// The datum, and its `length` bytes to fill in.
    #[inline(always)]
    pub(super) fn varlena(&mut self, length: usize) -> (usize, &mut [u8]) {
        let place = self.allocate(HEADER_SIZE + length);
        let datum = place.as_mut_ptr().expose_provenance();
        let (header, data) = place.split_at_mut(HEADER_SIZE);
        header.copy_from_slice(&(((HEADER_SIZE + length) as u32) << 2).to_le_bytes());
        (datum, data)
    }

    /// A copy with a zero after it, for an input function.
    #[inline]
    pub fn terminated(&mut self, text: &[u8]) -> *mut u8 {
        let place = self.allocate(text.len() + 1);
        place[..text.len()].copy_from_slice(text);
        place[text.len()] = 0;
        place.as_mut_ptr()
    }
}
