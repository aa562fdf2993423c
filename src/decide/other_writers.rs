//! What a statement writes besides the rows of one node: its CTEs, or the statement around one.

use super::{Allowed, Kind};
use crate::pg::intercept::dest;
use crate::pg::{
    Events, ModifyTableState, Oid, Operation, QueryDesc, Relation, ResultRelInfo, catalog,
};

#[derive(Default)]
pub(super) struct OtherWriters {
    tables: Vec<Oid>,
    /// Partitioned tables, any of whose partitions could get rows.
    roots: Vec<Oid>,
    pub has_triggers: bool,
    /// One part reads what another returns, so their writes take turns.
    pub is_interleaved: bool,
}

impl OtherWriters {
    pub fn of(query: QueryDesc<'_>, node: ModifyTableState<'_>) -> Self {
        let mut others = Self::default();
        for other in query.writers().filter(|&it| it != node) {
            let (root, adds_rows) = (other.root().table(), other.operation() != Operation::Delete);
            if adds_rows && root.is_partitioned() {
                others.roots.push(root.oid());
                // Those of the partitions are not known yet.
                others.has_triggers = true;
            }
            others.tables.extend(other.tables().map(|result| result.table().oid()));
            others.has_triggers |= other.tables().any(|result| result.has_trigger(other.events()));
        }
        others.is_interleaved = (!others.is_empty() || dest::is_filling_table(query))
            && query.modifying_ctes().any(|it| it.has_returning());
        others
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    /// Whether they write no row to a table, where a duplicate would depend on when each arrives.
    pub fn spare(&self, table: Relation<'_>) -> Allowed {
        let is_below = |root| catalog::ancestors_of(table.oid()).contains(root);
        let is_shared = self.tables.contains(&table.oid()) || self.roots.iter().any(is_below);
        Kind::ModifyingCte.if_any(is_shared.then(|| table.name()))
    }

    /// Whether they queue no triggers, between which those of waiting rows would have to be queued.
    pub fn spare_triggers(&self, result: ResultRelInfo<'_>) -> Allowed {
        let trigger = || result.after_row_triggers(Events::INSERT).next().map(|it| it.name);
        match self.has_triggers && result.has_after_row_trigger() {
            true => Err(Kind::ModifyingCte.because_of(trigger())),
            false => Ok(()),
        }
    }
}
