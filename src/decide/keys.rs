//! Foreign keys whose trigger must check every row.

use std::rc::Rc;

use pgrx::pg_sys::{INT2OID, INT4OID, INT8OID};

use super::{Allowed, Kind, Reason, ownership, why_no_writer};
use crate::pg::catalog::foreign_key::{ForeignKey, KeyColumn};
use crate::pg::catalog::{constraints, types};
use crate::pg::executor::triggers::RowTrigger;
use crate::pg::{Events, Format, Function, Oid, Relation, ResultRelInfo};
use crate::{backend, settings};

/// Whether anything may stand before a table's key checks.
pub fn can_be_screened(table: Relation<'_>) -> Allowed {
    Kind::KeySetting.unless(settings::BATCH_FOREIGN_KEYS.get())?;
    let is_heap = table.format() != Format::Other || table.is_partitioned();
    if is_heap { Ok(()) } else { Err(why_no_writer(table)) }
}

/// The key, if its parent's index can answer for it. This takes no lock.
pub fn lookup_for(table: Relation<'_>, constraint: Oid) -> Result<Rc<ForeignKey>, Reason> {
    described(table, constraint).1
}

/// The key if it can be read, and the same if it is fit.
fn described(
    table: Relation<'_>,
    constraint: Oid,
) -> (Option<Rc<ForeignKey>>, Result<Rc<ForeignKey>, Reason>) {
    backend::cached((table.oid(), constraint), || {
        let key = ForeignKey::of(constraint, table).map(Rc::new);
        (key.clone(), fit_key(constraint, key))
    })
}

fn fit_key(constraint: Oid, key: Option<Rc<ForeignKey>>) -> Result<Rc<ForeignKey>, Reason> {
    let key = key.ok_or_else(|| Kind::KeyLookup.because_of(constraints::name_of(constraint)))?;
    let is_fit = |column| runs_no_sql(column) && (!key.is_partitioned || can_be_routed(column));
    ownership::of_key(key.parent, key.child, &key.name)?;
    if key.columns.iter().all(is_fit) {
        Ok(key)
    } else {
        Err(Kind::KeyLookup.because_of(key.name.clone()))
    }
}

/// Each key check that a statement may queue, with its constraint if it is batched.
pub(super) fn of_table(result: ResultRelInfo<'_>) -> Vec<Result<Oid, Reason>> {
    let table = result.table();
    let decide = |trigger: &RowTrigger| {
        let constraint = trigger.foreign_key?;
        let (key, fit) = described(table, constraint);
        // An UPDATE that leaves the key alone queues none.
        if trigger.events == Events::UPDATE {
            let columns = Vec::from_iter(key.as_ref()?.columns.iter().map(|it| it.child));
            (result.has_before_update_trigger() || result.names_any(&columns)).then_some(())?;
        }
        Some(can_be_screened(table).and(fit).map(|_| constraint))
    };
    result.key_checks(result.node.events()).iter().filter_map(decide).collect()
}

/// The trigger would run such code as the parent's owner.
fn runs_no_sql(column: &KeyColumn) -> bool {
    column.comparison.and_then(Function::of).is_some_and(|function| {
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
