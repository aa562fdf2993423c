//! Foreign keys whose trigger must be queued for every row.
//!
//! A table's keys are batched all or none, since a row that breaks two must be reported for the
//! one whose trigger comes first.

use pgrx::pg_sys::{INT2OID, INT4OID, INT8OID};

use super::reason::{Kind, Reason};
use crate::pg::Format;
use crate::pg::access::referenced::{KeyColumn, KeyLookup};
use crate::pg::catalog::foreign_key::ForeignKey;
use crate::pg::catalog::{Function, types};
use crate::pg::executor::result_rel_info::{ResultRelInfo, RowTrigger};
use crate::settings;

pub struct BatchedKey {
    pub trigger: RowTrigger,
    pub lookup: KeyLookup,
    pub is_match_full: bool,
}

/// Empty if the table has no foreign key to check.
pub fn for_foreign_keys(result: ResultRelInfo<'_>) -> Result<Vec<BatchedKey>, Reason> {
    let triggers: Vec<_> = result.after_insert_triggers().collect();
    if triggers.iter().all(|trigger| trigger.foreign_key.is_none()) {
        Ok(Vec::new())
    } else if !settings::BATCH_FOREIGN_KEYS.get() {
        Err(Kind::KeySetting.into())
    } else if result.table().format() == Format::Other {
        Err(Kind::OtherAccessMethod.into())
    } else if result.node.has_transition_table() {
        Err(Kind::KeyTriggers.into())
    } else {
        triggers.into_iter().map(|trigger| as_batched(result, trigger)).collect()
    }
}

/// For a statement that has another partition with such a trigger, which could add a parent.
pub fn for_trigger_order() -> Reason {
    Kind::KeyTriggers.into()
}

fn as_batched(result: ResultRelInfo<'_>, trigger: RowTrigger) -> Result<BatchedKey, Reason> {
    let constraint = trigger.foreign_key.filter(|_| !trigger.has_when_clause);
    let Some(key) = constraint.and_then(ForeignKey::lock) else {
        return Err(Kind::KeyTriggers.because_of(trigger.name));
    };
    if trigger.is_deferrable {
        return Err(Kind::KeyDeferrable.because_of(key.name));
    }
    let is_fit = |lookup: &KeyLookup| {
        (lookup.columns.iter())
            .all(|column| runs_no_sql(column) && (!lookup.is_partitioned || can_be_routed(column)))
    };
    match KeyLookup::of(&key, result.table()).filter(is_fit) {
        Some(lookup) => Ok(BatchedKey { trigger, lookup, is_match_full: key.is_match_full }),
        None => Err(Kind::KeyLookup.because_of(key.name)),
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
