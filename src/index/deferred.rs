//! Leaving an INSERT's indexes without entries, and building them when it ends.
//!
//! This is safe only while no other transaction can use the table, and while an abort would leave
//! nothing but dead rows in it: see [`Deferrable::find`].

use crate::pg::access::index::{OpenIndex, Reindex};
use crate::pg::access::xact;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::{Format, Oid, Relation, Tid, catalog};
use crate::{memory, settings};

/// The indexes of an empty table that could be built afterwards.
pub struct Deferrable<'q> {
    result: ResultRelInfo<'q>,
    estimated_rows: f64,
}

/// A build of fewer rows takes only milliseconds.
const MIN_ROWS_TO_MERGE: f64 = 100_000.0;

impl<'q> Deferrable<'q> {
    /// Below this, a build's fixed cost and its second pass over the first rows eat the gain.
    pub const MIN_ROWS: u64 = 10_000;

    /// Call before the first row is stored.
    pub fn find(result: ResultRelInfo<'q>, estimated_rows: f64) -> Option<Self> {
        let table = result.table();
        (table.may_have_indexes()
            && settings::DEFER_INDEXES.get()
            && table.is_plain_table()
            && table.format() != Format::Other
            && table.has_new_storage()
            && table.is_locked_exclusively()
            && table.block_count() == 0)
            .then_some(Self { result, estimated_rows })
    }

    /// Stops index insertion where a build can replace it, and costs less. No row may be waiting
    /// for its entries.
    ///
    /// Merging the `ascending` indexes only appends pages, with no sort and no second pass over the
    /// table. Any other takes about as long either way, and a build leaves it smaller.
    pub fn defer(self, ascending: &[Oid]) -> Option<Deferred<'q>> {
        let Self { result, estimated_rows } = self;
        let mut indexes = Vec::new();
        // A row that breaks two rules must be reported for the first, as the server orders them.
        let mut is_checked_later = result.has_check_options() || !result.when_clauses().is_empty();
        for index in result.indexes().rev() {
            let can_fail = index.is_unique() || index.has_variable_length();
            if estimated_rows >= MIN_ROWS_TO_MERGE && ascending.contains(&index.oid()) {
                is_checked_later |= can_fail;
            } else if can_be_built_later(index, result.table()) && !(can_fail && is_checked_later) {
                index.set_ready(false);
                indexes.push(index.oid());
            } else {
                is_checked_later = true;
            }
        }
        if indexes.is_empty() {
            return None;
        }
        let mut indexed_rows = memory::filled(0, result.table().block_count() as usize);
        result.table().scan(|row| indexed_rows[row.tid().block as usize] = row.tid().offset);
        Some(Deferred { result, indexes, indexed_rows })
    }
}

/// A build runs as the table's owner with another `search_path`, so no expression may be in it. It
/// would also miss the compression that a value came with, if the table stores that plain.
fn can_be_built_later(index: OpenIndex<'_>, table: Relation<'_>) -> bool {
    !index.has_other_users()
        && !index.table_columns().into_iter().flatten().any(|column| table.stores_plain(column))
        && catalog::is_built_in(index.access_method())
        && index.is_valid()
        && index.is_ready()
        && !index.is_deferrable()
        && !index.is_exclusion()
        && index.expressions().next().is_none()
}

/// Indexes that lack the entries of the latest rows.
#[must_use]
pub struct Deferred<'q> {
    result: ResultRelInfo<'q>,
    indexes: Vec<Oid>,
    /// By block, the last offset that already has its entries.
    indexed_rows: Vec<u16>,
}

impl Deferred<'_> {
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
        if self.result.indexes().any(is_in_use) {
            self.resume();
            return 0;
        }
        self.result.close_indexes();
        let failed: Vec<Oid> = self
            .indexes
            .iter()
            .copied()
            .filter(|&index| !rebuild(self.result.table(), index))
            .collect();
        // A failed build words its error differently, and shows keys that the user may not see.
        // This raises the error that an INSERT would, or succeeds where an INSERT would.
        if !failed.is_empty() {
            self.result.open_indexes();
            self.insert_entries(&failed, |_| true);
        }
        self.indexes.len() - failed.len()
    }

    fn insert_entries(&self, lacking: &[Oid], is_missing: impl Fn(Tid) -> bool) {
        let were_ready: Vec<bool> = self.result.indexes().map(OpenIndex::is_ready).collect();
        self.result.indexes().for_each(|index| index.set_ready(lacking.contains(&index.oid())));
        self.result.table().scan(|row| {
            if is_missing(row.tid()) {
                // An immediate index needs no recheck.
                self.result.insert_index_entries(row);
                self.result.node.reset_row_memory();
            }
        });
        for (index, was_ready) in self.result.indexes().zip(were_ready) {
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
    let is_built = xact::succeeds_in_subtransaction(|| reindex.build());
    if !is_built {
        reindex.build_empty();
    }
    reindex.end();
    is_built
}
