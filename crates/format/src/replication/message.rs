//! As much of a message as shows where a run of changes ends.

use super::{take, take_u32, take_u64};

/// A message from the publisher starts with its kind, two positions in WAL, and a time.
pub(super) type Header = [u8; 25];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Action {
    Insert = b'I',
    Update = b'U',
}

impl Action {
    pub(super) fn of(kind: u8) -> Option<Self> {
        [Self::Insert, Self::Update].into_iter().find(|&action| action as u8 == kind)
    }
}

/// What the changes of a run have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub action: Action,
    /// The publisher's OID of the table.
    pub relation: u32,
    /// In a streamed transaction, the subtransaction that they belong to.
    pub subtransaction: Option<u32>,
}

impl Run {
    /// Appends the start of a message of this kind about `relation`, which has no header.
    pub(super) fn write_start(self, kind: u8, relation: u32, out: &mut Vec<u8>) {
        out.push(kind);
        out.extend(self.subtransaction.into_iter().flat_map(u32::to_be_bytes));
        out.extend(relation.to_be_bytes());
    }

    /// Appends the message that one of its changes came in, without its header.
    pub fn write_message(self, change: &[u8], out: &mut Vec<u8>) {
        self.write_start(self.action as u8, self.relation, out);
        crate::memory::extend(out, change);
    }
}

/// One of the publisher's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transaction {
    pub id: u32,
    /// Where it has been committed or prepared. That is 0 while it is being streamed.
    pub finish_lsn: u64,
    pub is_streamed: bool,
    /// Some of its changes were not worth their room in a file as a parcel.
    pub has_outgrown_file: bool,
}

pub(super) enum Message<'a> {
    Change(&'a Header, Run, &'a [u8]),
    /// The worker starts to apply a transaction, or to receive a part of one.
    Begin(Transaction),
    Keepalive,
    Other,
}

impl<'a> Message<'a> {
    /// A change `is_streamed` between the start and the stop of a stream.
    #[inline]
    pub fn of(bytes: &'a [u8], is_streamed: bool) -> Self {
        match bytes.first() {
            Some(b'k') => Self::Keepalive,
            Some(b'w') => Self::of_wal(bytes, is_streamed).unwrap_or(Self::Other),
            _ => Self::Other,
        }
    }

    #[inline]
    fn of_wal(bytes: &'a [u8], is_streamed: bool) -> Option<Self> {
        let (header, mut rest) = bytes.split_first_chunk()?;
        let [kind] = take(&mut rest)?;
        if let Some(action) = Action::of(kind) {
            let subtransaction = if is_streamed { Some(take_u32(&mut rest)?) } else { None };
            let run = Run { action, subtransaction, relation: take_u32(&mut rest)? };
            return Some(Self::Change(header, run, rest));
        }
        let (id_at, lsn_at, is_streamed) = match kind {
            // BEGIN and BEGIN PREPARE
            b'B' => (16, Some(0), false),
            b'b' => (24, Some(0), false),
            // STREAM START, STREAM COMMIT and STREAM PREPARE
            b'S' => (0, None, true),
            b'c' => (0, Some(5), true),
            b'p' => (25, Some(1), true),
            _ => return None,
        };
        let finish_lsn = lsn_at.map_or(Some(0), |at| take_u64(&mut rest.get(at..)?))?;
        let id = take_u32(&mut rest.get(id_at..)?)?;
        Some(Self::Begin(Transaction { id, finish_lsn, is_streamed, has_outgrown_file: false }))
    }
}
