//! Leaving an INSERT's indexes without entries, and building them when it ends.
//!
//! This is safe only while no other transaction can use the table, and while an abort would leave
//! nothing but dead rows in it.

use crate::memory;
use crate::pg::access::index::Reindex;
use crate::pg::storage::wal;
use crate::pg::{IndexedTable, Oid, OpenIndex, Relation, Tid, xact};

/// Indexes that lack the entries of the latest rows.
#[must_use]
pub struct Deferred<'q> {
    table: IndexedTable<'q>,
    indexes: Vec<Oid>,
    /// By block, the last offset that already has its entries.
    indexed_rows: Vec<u16>,
}

impl<'q> Deferred<'q> {
    /// Stops adding entries to these indexes, if there are any. No row may be waiting for its own.
    pub fn begin(table: IndexedTable<'q>, indexes: Vec<Oid>) -> Option<Self> {
        indexes.first()?;
        table.indexes().filter(|it| indexes.contains(&it.oid())).for_each(|it| it.set_ready(false));
        let mut indexed_rows = memory::filled(0, table.table().block_count() as usize);
        table.table().scan(|row| indexed_rows[row.tid().block as usize] = row.tid().offset);
        Some(Self { table, indexes, indexed_rows })
    }
    /// Adds the missing entries, and lets later rows add theirs. Call with every row stored.
    pub fn resume(self) {
        self.insert_entries(&self.indexes, |Tid { block, offset }| {
            self.indexed_rows.get(block as usize).is_none_or(|&last| offset > last)
        });
    }

    /// Call once every row is stored. Returns how many indexes were built, not filled row by row.
    pub fn build(self) -> usize {
        let is_in_use =
            |index: OpenIndex<'_>| self.indexes.contains(&index.oid()) && index.has_other_users();
        if self.table.indexes().any(is_in_use) {
            self.resume();
            return 0;
        }
        let own = || self.table.indexes().filter(|index| self.indexes.contains(&index.oid()));
        own().for_each(OpenIndex::end_inserts);
        let failed: Vec<Oid> = self
            .indexes
            .iter()
            .copied()
            .filter(|&index| !rebuild(self.table.table(), index))
            .collect();
        // A failed build words its error differently, and shows keys that the user may not see.
        // This raises the error that an INSERT would, or succeeds where an INSERT would.
        own().for_each(|index| index.set_ready(true));
        if !failed.is_empty() {
            self.insert_entries(&failed, |_| true);
        }
        self.indexes.len() - failed.len()
    }

    fn insert_entries(&self, lacking: &[Oid], is_missing: impl Fn(Tid) -> bool) {
        let were_ready: Vec<bool> = self.table.indexes().map(OpenIndex::is_ready).collect();
        self.table.indexes().for_each(|index| index.set_ready(lacking.contains(&index.oid())));
        self.table.table().scan(|row| {
            if is_missing(row.tid()) {
                // An immediate index needs no recheck.
                self.table.insert_entries(row);
                self.table.reset_row_memory();
            }
        });
        for (index, was_ready) in self.table.indexes().zip(were_ready) {
            index.set_ready(was_ready || index.is_ready());
        }
    }
}

/// Builds an index in a new file. If that fails, leaves it valid and empty, and returns false.
///
/// Only the build runs in a subtransaction, so that takes no transaction id, 64 of which would
/// overflow every snapshot in the cluster. A worker would need one to lock the index.
fn rebuild(table: Relation<'_>, index: Oid) -> bool {
    let reindex = Reindex::begin(table, index);
    let is_built =
        wal::without_compression(|| xact::succeeds_in_subtransaction(|| reindex.build()));
    if !is_built {
        reindex.build_empty();
    }
    reindex.end();
    is_built
}
