//! Checking a table through amcheck, which by itself takes only plain heap.

use pgrx::PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE;

use super::held;
use crate::backend::{self, Hold};
use crate::exec::pending;
use crate::pg::access::amcheck::{Amcheck, Damage, ListedAsHeap};
use crate::pg::catalog::partitions;
use crate::pg::sys::elog;
use crate::pg::{Error, Format, Oid, OpenRelation, Relation};

/// For a table, a materialized view or a whole partition tree.
pub fn verify(table: Oid) -> Vec<Damage> {
    let amcheck = Amcheck::find();
    let damage = with_table(table, |named| {
        if named.is_partitioned() {
            let check = |leaf: Relation<'_>| leaf.is_stored_table().then(|| check(&amcheck, leaf));
            let leaves = partitions::leaves_of(named).into_iter();
            leaves.filter_map(|leaf| with_table(leaf.oid, check)?).flatten().collect()
        } else if named.is_stored_table() {
            check(&amcheck, named)
        } else {
            let message = [b"cannot verify \"", &named.name().0[..], b"\""].concat();
            Error::new(ERRCODE_WRONG_OBJECT_TYPE, &message)
                .detail("Only tables and materialized views can be verified.")
                .raise()
        }
    });
    damage.unwrap_or_else(|| elog::raise_missing_relation(table))
}

fn with_table<T>(table: Oid, work: impl FnOnce(Relation<'_>) -> T) -> Option<T> {
    let open = OpenRelation::for_reading(table)?;
    let result = work(open.get());
    open.close();
    Some(result)
}

/// Nothing is read through a damaged relation, since that could crash the backend.
fn check(amcheck: &Amcheck, table: Relation<'_>) -> Vec<Damage> {
    pending::before_scan(table.oid());
    held::before_access(table);
    let toast =
        table.toast_table().and_then(|toast| with_table(toast, |toast| check(amcheck, toast)));
    let mut damage = toast.unwrap_or_default();
    let check_heap = || amcheck.check_heap(table.oid(), damage.is_empty());
    let own = match table.format() {
        Format::Bulkheap => ListedAsHeap::around(table, |listed| {
            let _listed = Hold::new(listed);
            check_heap()
        }),
        _ => check_heap(),
    };
    damage.extend(own);
    if damage.is_empty() {
        amcheck.check_btrees(table);
    }
    damage
}

pub fn relation_changed() {
    backend::all::<ListedAsHeap>().iter().for_each(|table| table.renew());
}
