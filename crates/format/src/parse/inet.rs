//! `inet`: a family, the bits of the mask, and an address.

use std::net::IpAddr;

use super::TupleBuilder;

/// `PGSQL_AF_INET`, and the next for IPv6.
const FAMILY: u8 = 2;

/// The contents of a value, and their size.
pub struct Inet([u8; 18], usize);

impl Inet {
    fn new(address: &[u8], bits: Option<u8>) -> Option<Self> {
        let (all, mut bytes) = (8 * address.len() as u8, [0; 18]);
        let bits = Some(bits.unwrap_or(all)).filter(|&bits| bits <= all)?;
        bytes[..2].copy_from_slice(&[FAMILY + u8::from(address.len() > 4), bits]);
        bytes[2..][..address.len()].copy_from_slice(address);
        Some(Self(bytes, 2 + address.len()))
    }

    #[inline(never)]
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?;
        let (address, bits) = match text.split_once('/') {
            Some((address, "0")) => (address, Some(0)),
            Some((address, bits)) if !bits.starts_with(['0', '+']) => {
                (address, Some(bits.parse().ok()?))
            }
            Some(_) => return None,
            None => (text, None),
        };
        match address.parse().ok()? {
            IpAddr::V4(address) => Self::new(&address.octets(), bits),
            IpAddr::V6(address) => Self::new(&address.octets(), bits),
        }
    }

    #[inline(never)]
    pub fn receive(bytes: &[u8]) -> Option<Self> {
        let &[family, bits, _, size, ref address @ ..] = bytes else { return None };
        let fits =
            matches!((family.wrapping_sub(FAMILY), size, address.len()), (0, 4, 4) | (1, 16, 16));
        fits.then(|| Self::new(address, Some(bits)))?
    }

    #[inline(always)]
    pub fn add_to(self, tuple: &mut TupleBuilder<'_>) -> usize {
        let (datum, data) = tuple.varlena(self.1);
        data[..self.0.len()].copy_from_slice(&self.0);
        datum
    }
}
