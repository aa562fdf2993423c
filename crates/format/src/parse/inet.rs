//! `inet`: a family, the bits of the mask, and an address.

use std::net::IpAddr;

use super::TupleBuilder;

/// `PGSQL_AF_INET`, and the next for IPv6.
const FAMILY: u8 = 2;

fn store(address: &[u8], bits: Option<u8>, tuple: &mut TupleBuilder<'_>) -> Option<usize> {
    let all = 8 * address.len() as u8;
    let bits = Some(bits.unwrap_or(all)).filter(|&bits| bits <= all)?;
    let (datum, data) = tuple.varlena(2 + address.len());
    data[..2].copy_from_slice(&[FAMILY + u8::from(address.len() > 4), bits]);
    data[2..][..address.len()].copy_from_slice(address);
    Some(datum)
}

#[inline(never)]
pub fn parse(text: &[u8], tuple: &mut TupleBuilder<'_>) -> Option<usize> {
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
        IpAddr::V4(address) => store(&address.octets(), bits, tuple),
        IpAddr::V6(address) => store(&address.octets(), bits, tuple),
    }
}

#[inline(never)]
pub fn receive(bytes: &[u8], tuple: &mut TupleBuilder<'_>) -> Option<usize> {
    let &[family, bits, _, size, ref address @ ..] = bytes else { return None };
    let fits =
        matches!((family.wrapping_sub(FAMILY), size, address.len()), (0, 4, 4) | (1, 16, 16));
    fits.then(|| store(address, Some(bits), tuple))?
}
