//! Foreign keys whose trigger must be queued for every row.
//!
//! A table's keys are batched all or none, since a row that breaks two must be reported for the
//! one whose trigger comes first.

use pgrx::pg_sys::{INT2OID, INT4OID, INT8OID};

use super::for_storage;
use super::reason::{Kind, Reason};
use crate::pg::access::referenced::{KeyColumn, KeyLookup};
use crate::pg::catalog::foreign_key::ForeignKey;
use crate::pg::catalog::{Function, constraints, types};
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::executor::triggers::{Events, RowTrigger};
use crate::pg::{Format, OpenRelation, Relation, ServerText, Slot};
use crate::settings;

pub struct BatchedKey {
    pub trigger: RowTrigger,
    pub lookup: KeyLookup,
    is_match_full: bool,
}

/// Empty if the table has no foreign key to check.
pub fn for_foreign_keys(result: ResultRelInfo<'_>) -> Result<Vec<BatchedKey>, Reason> {
    let triggers: Vec<_> = result.after_row_triggers(Events::INSERT).collect();
    if triggers.iter().all(|trigger| trigger.foreign_key.is_none()) {
        Ok(Vec::new())
    } else if let Some(reason) = for_any_key(result.table()) {
        Err(reason)
    } else if result.node.has_transition_table() {
        Err(Kind::KeyTriggers.because_of(result.node.root().transition_trigger()))
    } else {
        triggers.into_iter().map(|trigger| BatchedKey::of(result.table(), trigger)).collect()
    }
}

fn for_any_key(table: Relation<'_>) -> Option<Reason> {
    if !settings::BATCH_FOREIGN_KEYS.get() {
        Some(Kind::KeySetting.into())
    } else {
        (table.format() == Format::Other).then(|| for_storage(table))
    }
}

/// For a key that is to be checked as its trigger fires, whatever other triggers there are.
pub fn for_fired_key(table: Relation<'_>, trigger: &RowTrigger) -> Option<Reason> {
    let name = || trigger.foreign_key.map(constraints::name_of);
    for_any_key(table)
        .or_else(|| trigger.is_deferrable.then(|| Kind::KeyDeferrable.because_of(name())))
}

/// For a statement that has another partition with such a trigger, which could add a parent.
pub fn for_trigger_order(trigger: Option<ServerText>) -> Reason {
    Kind::KeyTriggers.because_of(trigger)
}

impl BatchedKey {
    pub fn of(table: Relation<'_>, trigger: RowTrigger) -> Result<Self, Reason> {
        let constraint = trigger.foreign_key.filter(|_| !trigger.has_when_clause);
        let Some(key) = constraint.and_then(ForeignKey::lock) else {
            return Err(Kind::KeyTriggers.because_of(trigger.name));
        };
        if trigger.is_deferrable {
            return Err(Kind::KeyDeferrable.because_of(key.name));
        }
        if OpenRelation::read_locked(key.parent, |parent| parent.is_read_elsewhere()) {
            return Err(Kind::KeyParent.because_of(key.name));
        }
        let is_fit = |lookup: &KeyLookup| {
            (lookup.columns.iter()).all(|column| {
                runs_no_sql(column) && (!lookup.is_partitioned || can_be_routed(column))
            })
        };
        match KeyLookup::of(&key, table).filter(is_fit) {
            Some(lookup) => Ok(Self { trigger, lookup, is_match_full: key.is_match_full }),
            None => Err(Kind::KeyLookup.because_of(key.name)),
        }
    }

    /// Puts a row's key into `bytes`. If it has a null, returns whether that satisfies the key.
    #[inline]
    pub fn read(&self, row: &mut Slot<'_>, bytes: &mut Vec<u8>) -> Option<bool> {
        let nulls = self.lookup.key_of(row, bytes);
        (nulls > 0).then_some(!self.is_match_full || nulls == self.lookup.columns.len())
    }
}

/// The trigger would run such code as the parent's owner.
fn runs_no_sql(column: &KeyColumn) -> bool {
    Function::of(column.function).is_some_and(|function| {
        function.symbol.is_some()
            && (!function.is_polymorphic || types::has_built_in_functions(column.child_type))
    })
}

/// Whether the parent's partition key can take the child's value. An integer that is too large for
/// it just finds no row.
fn can_be_routed(column: &KeyColumn) -> bool {
    let types = [column.child_type, column.parent_type];
    column.child_type == column.parent_type
        || types.iter().all(|it| [INT2OID, INT4OID, INT8OID].contains(it))
}
