//! How far a table's rows may wait, among a statement's other writes.
//!
//! Logical decoding shows their order, and so does a key that other writers wait for.

use super::{Kind, Reason};
use crate::pg::{Events, OpenIndex, Relation, ResultRelInfo};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Nothing could tell which rows are stored first.
    Any,
    /// Until their run ends.
    Runs,
    /// Not at all: the statement may write or lock between any two, with no sign to us.
    EachRow,
}

/// What follows the storing of a table's new rows.
#[derive(Clone, Copy, Default)]
pub struct RowSteps {
    pub is_decoded: bool,
    /// Another part of the statement may write between any two rows.
    pub is_interleaved: bool,
    /// Whether any index [claims keys](OpenIndex::claims_keys).
    pub has_keys: bool,
    /// AFTER ROW triggers, or a transition table.
    pub has_triggers: bool,
    /// Whether those are queued after the row's index entries. A deferrable index says what its
    /// trigger must check, and a WHEN clause must not fail before an index would.
    pub triggers_follow_entries: bool,
}

/// When a table's unique keys are claimed. That changes as other writers come and go.
#[derive(Default)]
pub struct Claims {
    /// Why that is as each row is stored, if it is. Otherwise they are late.
    pub at_once: Option<Reason>,
    /// A MERGE has changed a row while rows of this table were waiting.
    pub is_overtaken: bool,
}

impl RowSteps {
    pub(super) fn of(result: ResultRelInfo<'_>, is_interleaved: bool) -> Self {
        Self {
            is_decoded: result.table().is_decoded(),
            is_interleaved,
            has_keys: result.indexes().any(OpenIndex::claims_keys),
            has_triggers: result.queues_triggers(),
            triggers_follow_entries: !result.when_clauses(Events::INSERT).is_empty()
                || result.indexes().any(OpenIndex::is_deferrable),
        }
    }

    /// Asks the lock manager who else is writing to the table, and takes no lock.
    pub fn claims(self, table: Relation<'_>, is_overtaken: bool) -> Claims {
        let at_once = match self.has_keys {
            true if is_overtaken => Some(Kind::MergeOrder.into()),
            true if table.has_other_writers() => Some(Kind::IndexOtherWriter.into()),
            _ => None,
        };
        Claims { at_once, is_overtaken }
    }

    pub fn order(self, claims: &Claims, locks_between_rows: impl FnOnce() -> bool) -> Order {
        let is_at_once = claims.at_once.is_some();
        if (self.is_decoded && self.is_interleaved) || (is_at_once && locks_between_rows()) {
            Order::EachRow
        } else if self.is_decoded || is_at_once || (claims.is_overtaken && self.has_triggers) {
            Order::Runs
        } else {
            Order::Any
        }
    }

    /// Whether its rows must have had all their steps before a MERGE changes another row.
    pub fn hold_up_changes(self, claims: &Claims, order: Order, has_spool: bool) -> bool {
        let has_late_triggers = order == Order::Any || (self.triggers_follow_entries && has_spool);
        (self.has_keys && claims.at_once.is_none()) || (self.has_triggers && has_late_triggers)
    }
}
