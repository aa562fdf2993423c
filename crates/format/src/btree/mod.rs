//! B-tree tuples and leaf pages, as plain bytes.
//!
//! `plan` decides what sorted entries do to one leaf, and builds the pages that result. [`build`] makes a whole tree.

pub mod build;
mod guess;
mod halving;
mod items;
mod keys;
mod leaf;
mod packed;
mod plan;
#[cfg(test)]
mod tests;
mod tuple;
mod tuples;
mod weights;

use std::cmp::Ordering;

pub use crate::with_packed;
pub use guess::{Guess, signed};
pub use keys::{KeyField, KeyFormat};
pub use leaf::{LeafImage, LeafPage, MAX_TUPLE_SIZE, Opaque, SPLIT_END};
pub use packed::{KeyColumn, KeyKind, Packed, PackedKeys};
pub use plan::{Batch, Change, LeafFacts, Options, Planner, Split};
pub use tuple::{HeapTid, IndexTuple};
pub use tuples::{TupleOrder, Tuples};
pub use weights::Weights;

/// A row's number among those of one merge, in input order.
pub type Position = u32;

/// The most rows in one merge.
pub const MAX_ROWS: usize = 1 << packed::POSITION_BITS;

/// The entries of one index, by their keys and then by position.
#[allow(clippy::len_without_is_empty, reason = "nothing asks")]
pub trait SortedEntries {
    /// Whether a [guess](Self::guess) is much cheaper than a comparison.
    fn has_guesses(&self) -> bool {
        false
    }
    fn len(&self) -> usize;

    fn position(&self, entry: usize) -> Position;

    /// Appends its index tuple, whose TID is not set yet.
    fn write(&self, entry: usize, out: &mut Vec<u8>);

    /// By key columns alone. A pivot is less than any entry that has the columns it keeps.
    fn compare(&self, entry: usize, other: IndexTuple<'_>) -> Ordering;

    /// What [`Self::compare`] probably gives.
    #[inline(always)]
    fn guess(&self, entry: usize, other: IndexTuple<'_>) -> Ordering {
        self.compare(entry, other)
    }

    fn has_key_of_previous(&self, entry: usize) -> bool;
}
