//! Checking each distinct foreign key of a batch once.
//!
//! A row whose parents we find and lock needs no trigger. Any other gets stock's, which looks again
//! when the statement ends, waits if it must, and words the error.

use std::collections::HashMap;

use crate::fallback::BatchedKey;
use crate::pg::Slot;
use crate::pg::access::referenced::Referenced;

/// What a map takes for an entry at worst, while it grows.
const ENTRY_SIZE: usize = 120;

/// Those of one table.
pub struct ForeignKeys {
    keys: Vec<BatchedKey>,
    /// For each key, whether a row has gone to its trigger, which checks the owner's privileges.
    has_triggered: Vec<bool>,
}

impl ForeignKeys {
    pub fn new(keys: Vec<BatchedKey>) -> Option<Self> {
        (!keys.is_empty()).then(|| Self { has_triggered: vec![false; keys.len()], keys })
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// For one batch, whose answers are kept within `memory` bytes.
    pub fn begin(&mut self, memory: usize) -> Checker<'_> {
        let memory = memory / self.keys.len();
        let keys =
            self.keys.iter().zip(&mut self.has_triggered).filter(|(key, _)| key.trigger.fires());
        let check = |(key, has_triggered)| Check {
            key,
            has_triggered,
            parent: None,
            answers: Answers::within(memory),
            bytes: Vec::new(),
            last: (Vec::new(), false),
        };
        Checker(keys.map(check).collect())
    }
}

#[must_use]
pub struct Checker<'a>(Vec<Check<'a>>);

impl Checker<'_> {
    /// Whether the row is known to satisfy every key.
    #[inline]
    pub fn passes(&mut self, row: &mut Slot<'_>) -> bool {
        self.0.iter_mut().all(|check| check.passes(row))
    }

    pub fn end(self) {
        self.0.into_iter().flat_map(|check| check.parent).for_each(Referenced::close);
    }
}

struct Check<'a> {
    key: &'a BatchedKey,
    has_triggered: &'a mut bool,
    parent: Option<Referenced<'a>>,
    answers: Answers,
    bytes: Vec<u8>,
    /// The latest key, and its answer. Children of one parent often come together.
    last: (Vec<u8>, bool),
}

impl Check<'_> {
    #[inline]
    fn passes(&mut self, row: &mut Slot<'_>) -> bool {
        if let Some(passes) = self.key.read(row, &mut self.bytes) {
            return passes;
        }
        if !std::mem::replace(self.has_triggered, true) {
            return false;
        }
        if self.bytes != self.last.0 {
            let parent = self.parent.get_or_insert_with(|| Referenced::open(&self.key.lookup));
            self.last.1 = self.answers.get_or_ask(&self.bytes, || parent.lock_parent_of(row));
            std::mem::swap(&mut self.last.0, &mut self.bytes);
        }
        self.last.1
    }
}

/// Whether each key has a locked parent. When it is full it starts again.
#[derive(Default)]
pub(super) struct Answers {
    /// Those of one word.
    short: HashMap<[u8; 8], bool>,
    long: HashMap<Box<[u8]>, bool>,
    used: usize,
    memory: usize,
}

impl Answers {
    pub fn within(memory: usize) -> Self {
        Self { memory, ..Self::default() }
    }

    pub fn clear(&mut self) {
        *self = Self::within(self.memory);
    }

    pub fn get_or_ask(&mut self, key: &[u8], ask: impl FnOnce() -> bool) -> bool {
        if self.used > self.memory {
            self.clear();
        }
        if let Ok(word) = key.try_into() {
            return *self.short.entry(word).or_insert_with(|| {
                self.used += ENTRY_SIZE / 3;
                ask()
            });
        }
        self.long.get(key).copied().unwrap_or_else(|| {
            self.used += ENTRY_SIZE + key.len();
            *self.long.entry(key.into()).or_insert(ask())
        })
    }
}
