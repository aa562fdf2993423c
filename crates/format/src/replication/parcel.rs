//! Some changes of a run, and the two messages that carry them through the server.
//!
//! The server takes a streamed transaction's messages to a parallel worker, or through a file. It shows them to no
//! extension there, but keeps what a RELATION message says where one can read it. So a parcel travels as the name of
//! the only column of a table that no publisher has. An INSERT for that table follows. The server then looks the
//! table up, which calls a hook. If nothing takes the parcel there, the INSERT fails for that column, so no change
//! can be lost unnoticed.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::message::Header;
use super::{Action, Run, take, take_u32};
use crate::memory;

/// The publisher's OID of that table. No table can have it, and the server takes 0 for an entry that it has cleared.
pub const MAILBOX: u32 = 1;
/// What the server opens for it, in `pg_catalog`. No subscription has that table, so its changes are ignored.
pub const MAILBOX_TABLE: &std::ffi::CStr = c"pg_subscription_rel";

#[derive(Debug, PartialEq)]
pub struct Parcel {
    pub run: Run,
    /// The id of the publisher's whole transaction.
    pub transaction: u32,
    /// Unless it is, another parcel of the run comes before any other change.
    pub is_last: bool,
    /// Each change follows its length.
    pub(super) changes: Vec<u8>,
}

impl Parcel {
    #[inline]
    pub(super) fn push(&mut self, change: &[u8]) {
        memory::extend(&mut self.changes, &(change.len() as u32).to_be_bytes());
        memory::extend(&mut self.changes, change);
    }

    /// Of each message, what follows its table.
    #[inline]
    pub fn changes(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.changes[..];
        std::iter::from_fn(move || {
            let length = take_u32(&mut rest)?;
            rest.split_off(..length as usize)
        })
    }

    /// For a run that is streamed. A name must be valid text, which is a third larger. For most values, compressing
    /// them makes up for that.
    pub(super) fn carriers(&self, header: &Header, compresses: bool) -> [Vec<u8>; 2] {
        let Run { action, relation, subtransaction } = self.run;
        let mut bytes = vec![action as u8, self.is_last.into(), compresses.into()];
        let numbers = [relation, subtransaction.expect("it is streamed"), self.transaction];
        bytes.extend(numbers.into_iter().flat_map(u32::to_be_bytes));
        match compresses {
            true => bytes.extend(lz4_flex::compress_prepend_size(&self.changes)),
            false => bytes.extend(&self.changes),
        }

        let [mut relation, mut insert] = [header.to_vec(), header.to_vec()];
        self.run.write_start(b'R', MAILBOX, &mut relation);
        // An empty schema is `pg_catalog`. The table has no replica identity, and its column no flags.
        relation.extend([b"\0", MAILBOX_TABLE.to_bytes_with_nul(), b"n\0\x01\0"].concat());
        relation.extend(BASE64_STANDARD.encode(bytes).into_bytes());
        // The end of the name, a type and a modifier.
        relation.extend([0; 9]);
        self.run.write_start(b'I', MAILBOX, &mut insert);
        insert.extend(b"N\0\0");
        [relation, insert]
    }

    /// From the name that it has travelled as.
    pub fn of_name(name: &[u8]) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(name).ok()?;
        let rest = &mut &bytes[..];
        let [action, is_last, is_compressed] = take(rest)?;
        let (action, relation) = (Action::of(action)?, take_u32(rest)?);
        Some(Self {
            run: Run { action, relation, subtransaction: Some(take_u32(rest)?) },
            transaction: take_u32(rest)?,
            is_last: is_last != 0,
            changes: if is_compressed == 0 {
                rest.to_vec()
            } else {
                lz4_flex::decompress_size_prepended(rest).ok()?
            },
        })
    }
}
