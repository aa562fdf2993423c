//! Taking runs of changes out of the publisher's messages, before the server sees them.
//!
//! A run's last parcel is delivered before any later message, so all changes keep their order.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::message::{Header, Message};
use super::pauses::{self, Pauses};
use super::{Parcel, Run, Transaction};
use crate::memory;

const PARCEL_SIZE: usize = 64 << 10;
/// A larger change gains nothing, and is not worth a copy.
const LARGEST_CHANGE: usize = 1 << 20;
/// Fewer changes would not pay for the start of a load.
const FIRST_PARCEL: usize = 16;
/// With so many bytes at hand, there is no need to wait for more.
const ENOUGH: usize = 16 << 10;
/// The kind of message that the server ignores.
const IGNORED: u8 = b'M';

#[derive(Clone, Copy, PartialEq)]
pub enum Received<'a> {
    Message(&'a [u8]),
    Nothing,
    End,
}

/// The connection to it.
pub trait Publisher {
    /// Looks for another message, and does not wait.
    fn advance(&mut self);
    /// What that has found.
    fn current(&self) -> Received<'_>;
    /// Call these only when it has found nothing.
    fn is_tcp(&self) -> bool;
    fn pause(&mut self, length: Duration);
}

pub trait Worker {
    /// How many of a run's changes go to the server first. `None` if all do.
    fn rows_before_batching(&self, transaction: Transaction) -> Option<u64>;
    /// Whether the server is writing the current stream to a file.
    fn is_spooling(&self) -> bool;
    /// For a run that is not streamed. Returns how many of the changes it has applied. Unless those are all, and
    /// more are to come, it has ended its load.
    fn apply(&mut self, parcel: &Parcel, transaction: Transaction) -> usize;
}

#[derive(Default)]
pub struct Gatherer {
    /// `None` until one has begun.
    transaction: Option<Transaction>,
    /// The latest that has had too large a parcel.
    outgrown: Option<u32>,
    run: Option<Run>,
    /// The run's changes that have gone to the server.
    passed: u64,
    /// How often the worker has left some of them to the server. Each time it is asked later.
    refusals: u32,
    /// A parcel has promised another.
    is_open: bool,
    /// That of the latest change that was taken.
    header: Header,
    /// The server has yet to get what the publisher has found last.
    is_ahead: bool,
    pauses: Pauses,
    outbox: VecDeque<Vec<u8>>,
    /// The message of ours that the server has.
    lent: Vec<u8>,
}

impl Gatherer {
    /// The one that the server is applying, or receiving.
    pub fn transaction(&self) -> Option<Transaction> {
        self.transaction
            .map(|it| Transaction { has_outgrown_file: self.outgrown == Some(it.id), ..it })
    }

    /// The server's next message, or `None` for what the publisher has found last.
    #[inline]
    pub fn next(
        &mut self,
        publisher: &mut impl Publisher,
        worker: &mut impl Worker,
    ) -> Option<&[u8]> {
        while self.outbox.is_empty() {
            if !std::mem::take(&mut self.is_ahead) {
                publisher.advance();
            }
            let Received::Message(bytes) = publisher.current() else { return None };
            let message = self.read(bytes);
            let goes_on = self.continues_run(&message).is_some();
            match message {
                Message::Keepalive => return None,
                _ if self.is_open || (goes_on && self.is_due(worker)) => {
                    self.gather(publisher, worker)
                }
                _ if goes_on => {
                    self.passed += 1;
                    return None;
                }
                Message::Change(_, run, _) => {
                    (self.run, self.passed, self.refusals) = (Some(run), 1, 0);
                    self.pauses.run_ended();
                    return None;
                }
                Message::Begin(transaction) => {
                    if self.transaction.is_none_or(|it| it.id != transaction.id) {
                        self.pauses = Pauses::default();
                    }
                    (self.run, self.transaction) = (None, Some(transaction));
                    return None;
                }
                Message::Other => {
                    self.run = None;
                    return None;
                }
            }
        }
        self.lent = self.outbox.pop_front()?;
        Some(&self.lent)
    }

    #[inline]
    fn read<'a>(&self, bytes: &'a [u8]) -> Message<'a> {
        Message::of(bytes, self.transaction.is_some_and(|it| it.is_streamed))
    }

    #[inline]
    fn continues_run<'a>(&self, message: &Message<'a>) -> Option<(&'a Header, &'a [u8])> {
        let Message::Change(header, run, change) = *message else { return None };
        (Some(run) == self.run && change.len() <= LARGEST_CHANGE).then_some((header, change))
    }

    #[inline]
    fn is_due(&self, worker: &impl Worker) -> bool {
        let first = self.transaction.and_then(|it| worker.rows_before_batching(it));
        first.is_some_and(|rows| self.passed >> (2 * self.refusals).min(32) >= rows.max(1))
    }

    /// Takes the run's changes from the current message on, and delivers them.
    fn gather(&mut self, publisher: &mut impl Publisher, worker: &mut impl Worker) {
        let (run, transaction) = self.run.zip(self.transaction).expect("a run has begun");
        let mut parcel =
            Parcel { run, transaction: transaction.id, is_last: false, changes: Vec::new() };
        let (mut count, mut count_at_pause) = (0, 0);
        loop {
            match publisher.current() {
                Received::Nothing if count == count_at_pause || parcel.changes.len() >= ENOUGH => {
                    break;
                }
                Received::Nothing => {
                    count_at_pause = count;
                    publisher.pause(self.pauses.next(Instant::now(), publisher.is_tcp()));
                }
                Received::End => break self.is_ahead = true,
                Received::Message(bytes) => {
                    let message = self.read(bytes);
                    let Some((header, change)) = self.continues_run(&message) else {
                        parcel.is_last = !matches!(message, Message::Keepalive);
                        break self.is_ahead = true;
                    };
                    parcel.push(change);
                    self.pauses.count_change();
                    (self.header, count) = (*header, count + 1);
                    if parcel.changes.len() >= PARCEL_SIZE && count >= FIRST_PARCEL {
                        break;
                    }
                }
            }
            publisher.advance();
        }
        self.deliver(&parcel, count, transaction, worker);
    }

    fn deliver(
        &mut self,
        parcel: &Parcel,
        count: usize,
        transaction: Transaction,
        worker: &mut impl Worker,
    ) {
        let taken = if !self.is_open && count < FIRST_PARCEL {
            0
        } else if transaction.is_streamed {
            self.carry(parcel, count, worker.is_spooling())
        } else {
            let taken = worker.apply(parcel, transaction);
            self.refusals += u32::from(taken < count);
            // The server's loop notes how far it has come, and looks for signals.
            self.outbox.push_back([&self.header[..], &[IGNORED]].concat());
            taken
        };
        self.is_open = taken == count && !parcel.is_last;
        self.passed += (count - taken) as u64;
        for change in parcel.changes().skip(taken) {
            let mut message = self.header.to_vec();
            parcel.run.write_message(change, &mut message);
            self.outbox.push_back(message);
        }
    }

    /// Returns how many of its changes are on their way: all, or none if the server's file would be larger for that.
    fn carry(&mut self, parcel: &Parcel, count: usize, is_spooling: bool) -> usize {
        // There each message has a length, a kind and a table. A parcel has only the length.
        const SAVED_BY_CHANGE: usize = 5;
        let carriers = parcel.carriers(&self.header, is_spooling);
        if !is_spooling
            || count < FIRST_PARCEL
            || carriers[0].len() <= parcel.changes.len() + count * SAVED_BY_CHANGE
        {
            self.outbox.extend(carriers);
            return count;
        }
        if self.is_open {
            self.outbox.extend(
                Parcel { is_last: true, changes: Vec::new(), ..*parcel }
                    .carriers(&self.header, false),
            );
        }
        (self.refusals, self.outgrown) = (self.refusals + 1, Some(parcel.transaction));
        0
    }
}

/// Joins the rows that a COPY has sent, from the current one on, since the server reads one message at a time.
/// Returns whether the publisher's current finding is left over.
pub fn join_copy_data(publisher: &mut impl Publisher, joined: &mut Vec<u8>) -> bool {
    joined.clear();
    let mut size_at_pause = 0;
    loop {
        match publisher.current() {
            Received::Message(row) if joined.len() + row.len() <= PARCEL_SIZE => {
                memory::extend(joined, row)
            }
            Received::Nothing if joined.len() == size_at_pause || joined.len() >= ENOUGH => {
                return false;
            }
            Received::Nothing => {
                size_at_pause = joined.len();
                publisher.pause(pauses::SHORT);
            }
            Received::Message(_) | Received::End => return true,
        }
        publisher.advance();
    }
}
