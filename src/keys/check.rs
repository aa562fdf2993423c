//! What stands before one foreign key's trigger.

use std::rc::Rc;

use super::answers::Answers;
use crate::pg::access::referenced::Referenced;
use crate::pg::catalog::foreign_key::ForeignKey;
use crate::pg::intercept::key_triggers::Screen;
use crate::pg::sys::invalidations;
use crate::pg::{Oid, Relation, Slot, xact};
use crate::{backend, decide};

pub struct Check {
    constraint: Oid,
    /// As of when `stage` was begun.
    catalogs: invalidations::Watch,
    stage: Stage,
    bytes: Vec<u8>,
}

enum Stage {
    /// One row would not pay for reading the catalogs.
    First,
    Second,
    /// The next key with no null goes to the trigger, which locks the parent table and checks its
    /// owner's privileges.
    Known(Rc<ForeignKey>),
    Batched(Box<Lookup>),
    Unfit,
}

struct Lookup {
    key: Rc<ForeignKey>,
    parent: Referenced,
    answers: Rc<Answers>,
    /// Stands for the key's index and comparisons among the answers.
    question: u32,
}

/// Puts a row's key into `bytes`. If it has a null, returns whether that satisfies the key.
#[inline]
fn read(key: &ForeignKey, row: &mut Slot<'_>, bytes: &mut Vec<u8>) -> Option<bool> {
    bytes.clear();
    let Some(nulls) = key.read(row, bytes) else { return Some(false) };
    (nulls > 0).then_some(!key.is_match_full || nulls == key.columns.len())
}

impl Screen for Check {
    fn new(constraint: Oid) -> Self {
        Self { constraint, catalogs: Default::default(), stage: Stage::First, bytes: Vec::new() }
    }

    #[inline]
    fn excuses(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        // As the trigger's query would, which also makes another trigger's DDL known.
        let command = xact::fresh_command();
        let lookup = match &mut self.stage {
            Stage::Batched(lookup) if self.catalogs.is_current() => lookup,
            Stage::Unfit => return false,
            _ => return self.begin(table, row),
        };
        let Lookup { key, parent, answers, question } = &mut **lookup;
        read(key, row, &mut self.bytes).unwrap_or_else(|| {
            answers.get_or_ask(command, *question, &self.bytes, || parent.lock_parent_of(row))
        })
    }
}

impl Check {
    #[cold]
    fn begin(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool {
        let is_current = !self.catalogs.catch_up();
        let key = match std::mem::replace(&mut self.stage, Stage::Unfit) {
            Stage::First => {
                self.stage = Stage::Second;
                return false;
            }
            Stage::Known(key) if is_current => key,
            _ => match decide::keys::lookup_for(table, self.constraint) {
                Ok(key) => key,
                Err(_) => return false,
            },
        };
        let verdict = read(&key, row, &mut self.bytes);
        self.stage = match verdict {
            Some(_) => Stage::Known(key),
            None => {
                let answers = backend::of_transaction::<Answers>();
                let question = answers.question_for(&key);
                Stage::Batched(Box::new(Lookup {
                    parent: Referenced::new(key.clone()),
                    key,
                    answers,
                    question,
                }))
            }
        };
        verdict == Some(true)
    }
}
