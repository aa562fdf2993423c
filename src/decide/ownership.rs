//! Tables that another extension may own. It can keep their rows elsewhere and have queries find them, so their
//! own indexes prove nothing.

use super::{Allowed, Kind};
use crate::pg::catalog::class::PgClass;
use crate::pg::catalog::triggers;
use crate::pg::{Oid, ServerText};

/// Whether the table stands by itself or is a partition, and bears no extension's mark. This takes no lock.
/// A mark is reported as `marked`, and any reason names `object`.
pub(super) fn is_unowned(table: Oid, marked: Kind, object: &ServerText) -> Allowed {
    let at_fault = |is_so: bool| is_so.then(|| object.clone());
    // Citus marks what it has distributed. The table may still hold the rows from before.
    marked.if_any(at_fault(triggers::has_internal_truncate_trigger(table)))?;
    // TimescaleDB's chunks inherit from their hypertable, and a compressed one has its rows in a third table.
    let stands_alone =
        PgClass::of(table).is_some_and(|it| !it.has_inheritance_children() && !it.inherits());
    Kind::Inheritance.if_any(at_fault(!stands_alone))
}

/// The same for both tables of the foreign key `name`.
pub(super) fn of_key(parent: Oid, child: Oid, name: &ServerText) -> Allowed {
    is_unowned(parent, Kind::KeyParent, name)?;
    is_unowned(child, Kind::ChildElsewhere, name)
}
