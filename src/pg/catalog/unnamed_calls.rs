//! The functions that users have given the server to call where no source names them.

use pgrx::pg_sys::{self, Datum, Oid};

use super::{ServerText, scan_where};
use crate::pg::sys::raw::*;

/// Reads some columns of the rows whose column `key` names an object that is not built in. None of
/// them may be null.
fn rows_of_users<const N: usize, T>(
    (catalog, index): (u32, u32),
    key: u32,
    wanted: [u32; N],
    read: impl Fn([Datum; N]) -> T,
) -> Vec<T> {
    let mut rows = Vec::new();
    let test =
        (pg_sys::BTGreaterEqualStrategyNumber, pg_sys::F_OIDGE, pg_sys::FirstNormalObjectId.into());
    scan_where((catalog.into(), index), key, test, |row, columns| {
        // SAFETY: the row has these columns.
        let value =
            |number| unsafe { pg_sys::heap_getattr(row, number as i32, columns, &mut false) };
        crate::memory::push(&mut rows, read(wanted.map(value)));
    });
    rows
}

fn oid(value: Datum) -> Oid {
    Oid::from(value.value() as u32)
}

/// Each one's name and function.
pub fn operators() -> Vec<(ServerText, Oid)> {
    let catalog = (OperatorRelationId, OperatorOidIndexId);
    rows_of_users(
        catalog,
        Anum_pg_operator_oid,
        [Anum_pg_operator_oprname, Anum_pg_operator_oprcode],
        |[name, function]| {
            // SAFETY: a name ends with a zero.
            (unsafe { ServerText::from_ptr(name.cast_mut_ptr()) }, oid(function))
        },
    )
}

/// Each one's two types, and its function or 0.
pub fn casts() -> Vec<([Oid; 2], Oid)> {
    let columns = [Anum_pg_cast_castsource, Anum_pg_cast_casttarget, Anum_pg_cast_castfunc];
    let catalog = (CastRelationId, CastOidIndexId);
    rows_of_users(catalog, Anum_pg_cast_oid, columns, |[from, to, function]| {
        ([oid(from), oid(to)], oid(function))
    })
}

/// Those of operator classes.
pub fn support_functions() -> Vec<Oid> {
    let catalog = (AccessMethodProcedureRelationId, AccessMethodProcedureOidIndexId);
    rows_of_users(catalog, Anum_pg_amproc_oid, [Anum_pg_amproc_amproc], |[function]| oid(function))
}

/// Those that have a constraint.
pub fn checked_domains() -> Vec<Oid> {
    let catalog = (ConstraintRelationId, ConstraintTypidIndexId);
    rows_of_users(
        catalog,
        Anum_pg_constraint_contypid,
        [Anum_pg_constraint_contypid],
        |[domain]| oid(domain),
    )
}
