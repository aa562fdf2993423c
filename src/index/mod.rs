//! Adding the index entries of many rows at once.
//!
//! A [`Spool`] keeps the waiting entries of one table, in an [`IndexBatch`] for each index. It needs
//! only the table's open indexes, and no plan. An empty table's indexes can instead be [`Deferred`],
//! and [built](build) once.

mod btree;
pub mod build;
mod deferred;
mod gin;
mod spool;

use bitvec::vec::BitVec;
pub use btree::{Placed, UniqueKeys};
pub use deferred::Deferred;
use pgrx::pg_sys::{BTREE_AM_OID, GIN_AM_OID};
pub use spool::{Due, Spool, Timing};

use crate::btree::{HeapTid, Position};
use crate::pg::sys::workers;
use crate::pg::{IndexValues, Lines, Oid, OpenIndex, Relation};
use crate::settings;
use crate::team::Team;

/// The waiting entries of one index. Each comes with the position of its row, and positions grow.
pub trait IndexBatch {
    /// The bytes of every entry, if those are so few that a row's is best made before it is stored.
    fn fixed_size(&self) -> Option<usize>;

    /// Takes an entry. Returns false for one that the index could refuse for its size.
    fn push(&mut self, values: &IndexValues<'_>, position: Position) -> bool;

    /// Takes an entry for a merge that can leave rows out, and so needs no check of its size.
    fn push_for_merge(&mut self, values: &IndexValues<'_>, position: Position);

    /// Drops the latest entry, if it is of this position and no merge has been prepared for it.
    fn forget(&mut self, position: Position);

    /// The bytes that its entries take until they are merged. It is 0 if there are none.
    fn memory(&self) -> usize;

    /// Puts its entries in the index, and leaves no page locked. Returns whether they came in order.
    fn merge(&mut self, rows: &mut Rows<'_, '_>) -> bool;
}

/// The rows of one merge, by position.
pub struct Rows<'a, 'q> {
    pub tids: &'a [HeapTid],
    pub lines: &'a Lines<'q>,
    /// Whether each is a row's new version with the old key of any index. It is empty if none is.
    pub versions: &'a [bool],
    /// The earliest row that is known to fail. It and all later ones are left out, to be inserted in
    /// input order, so that the error is the one that stock would raise.
    pub first_bad: Position,
    /// Where a merge notes the rows that it leaves out. With `None` it must insert every entry.
    pub left_out: Option<BitVec>,
}

impl Rows<'_, '_> {
    fn leave_out_from(&mut self, first: Position) {
        self.left_out.iter_mut().for_each(|left_out| left_out[first as usize..].fill(true));
    }
}

/// Runs a load's sort of so many entries, with threads if those could gain.
fn with_team_for<T>(entries: usize, sort: impl FnOnce(Team) -> T) -> T {
    const LEAST_SHARED: usize = 1 << 15;
    let is_shared = entries >= LEAST_SHARED && settings::PARALLEL.get();
    workers::with_team(if is_shared { workers::most_for_statement() } else { 0 }, sort)
}

/// Why an index's entries cannot be batched.
pub enum Unfit {
    Method,
    /// It compares keys with a function that is not in C.
    Function,
}

pub type NewBatch<'q> = Result<Box<dyn IndexBatch + 'q>, Unfit>;
type Begin = for<'q> fn(OpenIndex<'q>, Relation<'q>) -> NewBatch<'q>;

/// A further access method needs a line here, and nothing else.
const METHODS: &[(Oid, Begin)] = &[(BTREE_AM_OID, btree::begin), (GIN_AM_OID, gin::begin)];

/// An empty batch for an index of `table` that takes entries.
pub fn begin<'q>(index: OpenIndex<'q>, table: Relation<'q>) -> NewBatch<'q> {
    let method = METHODS.iter().find(|(method, _)| *method == index.access_method());
    method.ok_or(Unfit::Method)?.1(index, table)
}
