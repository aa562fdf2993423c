//! The messages of logical replication as plain bytes, and the runs of changes among them.

mod change;
mod gather;
mod message;
mod parcel;
mod pauses;
#[cfg(test)]
mod tests;

pub use change::{Change, Column, Tuple};
pub use gather::{Gatherer, Publisher, Received, Worker, join_copy_data};
pub use message::{Action, Run, Transaction};
pub use parcel::{MAILBOX, MAILBOX_TABLE, Parcel};

/// Takes `N` bytes off the front.
#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

#[inline(always)]
fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_be_bytes)
}

fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_be_bytes)
}
