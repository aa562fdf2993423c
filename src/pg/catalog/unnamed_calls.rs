//! The functions that users have given the server to call where no source names them.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Datum, Oid};

use super::foreign_key::PG_CONSTRAINT;
use super::{ServerText, scan_where};

/// Reads some columns of the rows whose column `key` names an object that is not built in. None of
/// them may be null.
fn rows_of_users<const N: usize, T>(
    (catalog, index): (u32, u32),
    key: &CStr,
    wanted: [&CStr; N],
    read: impl Fn([Datum; N]) -> T,
) -> Vec<T> {
    // SAFETY: a lookup by name.
    let number = |name: &CStr| unsafe { pg_sys::get_attnum(catalog.into(), name.as_ptr()) };
    let (numbers, mut rows) = (wanted.map(number), Vec::new());
    let test =
        (pg_sys::BTGreaterEqualStrategyNumber, pg_sys::F_OIDGE, pg_sys::FirstNormalObjectId.into());
    scan_where((catalog.into(), index), number(key) as u32, test, |row, columns| {
        // SAFETY: the row has these columns.
        let value =
            |number: i16| unsafe { pg_sys::heap_getattr(row, number.into(), columns, &mut false) };
        crate::memory::push(&mut rows, read(numbers.map(value)));
    });
    rows
}

fn oid(value: Datum) -> Oid {
    Oid::from(value.value() as u32)
}

/// Each one's name and function.
pub fn operators() -> Vec<(ServerText, Oid)> {
    const PG_OPERATOR: (u32, u32) = (2617, 2688);
    rows_of_users(PG_OPERATOR, c"oid", [c"oprname", c"oprcode"], |[name, function]| {
        // SAFETY: a name ends with a zero.
        (unsafe { ServerText::from_ptr(name.cast_mut_ptr()) }, oid(function))
    })
}

/// Each one's two types, and its function or 0.
pub fn casts() -> Vec<([Oid; 2], Oid)> {
    const PG_CAST: (u32, u32) = (2605, 2660);
    let columns = [c"castsource", c"casttarget", c"castfunc"];
    rows_of_users(PG_CAST, c"oid", columns, |[from, to, function]| {
        ([oid(from), oid(to)], oid(function))
    })
}

/// Those of operator classes.
pub fn support_functions() -> Vec<Oid> {
    const PG_AMPROC: (u32, u32) = (2603, 2757);
    rows_of_users(PG_AMPROC, c"oid", [c"amproc"], |[function]| oid(function))
}

/// Those that have a constraint.
pub fn checked_domains() -> Vec<Oid> {
    rows_of_users((PG_CONSTRAINT, 2666), c"contypid", [c"contypid"], |[domain]| oid(domain))
}
