//! The keys whose parents this transaction is known to have locked.
//!
//! No other transaction can take such a parent away. This one can, by writing or by rolling back
//! the subtransaction that took the lock. So the answers last for one command id, and until an
//! abort. That also ends them with each round of triggers, whose first key goes to the server's own query.

use std::cell::RefCell;
use std::collections::HashSet;

use crate::memory::Headroom;
use crate::pg::Oid;
use crate::pg::catalog::foreign_key::ForeignKey;
use crate::settings;

/// What a set takes for an entry at worst, while it grows, besides a long key's bytes.
const ENTRY_SIZE: usize = 64;

#[derive(Default)]
pub struct Answers {
    /// Each is an index, and its comparisons. The partitions of one child share theirs.
    questions: RefCell<Vec<Vec<Oid>>>,
    known: RefCell<Known>,
}

#[derive(Default)]
struct Known {
    command: u32,
    /// Children of one parent often come together.
    latest: (Option<u32>, Vec<u8>),
    /// Keys of one word.
    short: HashSet<(u32, [u8; 8])>,
    long: HashSet<(u32, Vec<u8>)>,
    size: usize,
    headroom: Headroom,
}

impl Answers {
    pub fn forget(&self) {
        // A backend that is told to exit can get here from the middle of a lookup.
        if let Ok(mut known) = self.known.try_borrow_mut() {
            *known = Known::default();
        }
    }

    pub fn question_for(&self, key: &ForeignKey) -> u32 {
        let comparisons = key.columns.iter().flat_map(|column| column.comparison);
        let question: Vec<_> = comparisons.chain([key.index]).collect();
        let questions = &mut self.questions.borrow_mut();
        questions.iter().position(|known| *known == question).unwrap_or_else(|| {
            questions.push(question);
            questions.len() - 1
        }) as u32
    }

    /// `ask` returns whether it has locked the key's parent. It must run no trigger.
    #[inline]
    pub fn get_or_ask(
        &self,
        command: u32,
        question: u32,
        key: &[u8],
        ask: impl FnOnce() -> bool,
    ) -> bool {
        let known = &mut *self.known.borrow_mut();
        if known.command != command {
            *known = Known { command, ..Known::default() };
        } else if known.latest.0 == Some(question) && known.latest.1 == key {
            return true;
        }
        if !known.contains(question, key) {
            if !ask() {
                return false;
            }
            known.add(question, key);
        }
        known.latest.0 = Some(question);
        key.clone_into(&mut known.latest.1);
        true
    }
}

impl Known {
    fn contains(&self, question: u32, key: &[u8]) -> bool {
        match key.try_into() {
            Ok(word) => self.short.contains(&(question, word)),
            Err(_) => self.long.contains(&(question, key.into())),
        }
    }

    /// When there is no room, it starts again.
    fn add(&mut self, question: u32, key: &[u8]) {
        self.size += ENTRY_SIZE + key.len();
        let is_added = self.size < settings::index_memory()
            && self.headroom.allows(self.size)
            && match key.try_into() {
                Ok(word) => {
                    self.short.try_reserve(1).is_ok() && self.short.insert((question, word))
                }
                Err(_) => {
                    self.long.try_reserve(1).is_ok() && self.long.insert((question, key.into()))
                }
            };
        if !is_added {
            *self = Self { command: self.command, ..Self::default() };
        }
    }
}
