//! Putting one entry in a unique B-tree at once, where that needs no look at any row.

use crate::backoff::Backoff;
use crate::btree::{HeapTid, IndexTuple, MAX_TUPLE_SIZE, TupleOrder};
use crate::pg::access::descent::Path;
use crate::pg::access::key_order::KeyOrder;
use crate::pg::access::nbtree::Btree;
use crate::pg::{IndexValues, OpenIndex, Relation, Tid};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placed {
    Inserted,
    /// The server must insert it, and no other row of this transaction's has the key.
    Distinct,
    /// The server must check it.
    Unsure,
}

pub struct UniqueKeys<'q> {
    tree: Btree<'q>,
    order: KeyOrder<'q>,
    pub path: Path,
    bytes: Vec<u8>,
    /// Where the server must check a key, it descends again.
    tries: Backoff,
}

impl<'q> UniqueKeys<'q> {
    /// For an index that could be merged.
    pub fn of(index: OpenIndex<'q>, table: Relation<'q>) -> Option<Self> {
        let tree = Btree::of(index, table)?;
        Some(Self {
            tree,
            order: tree.order(),
            path: Path::default(),
            bytes: Vec::new(),
            tries: Backoff::default(),
        })
    }

    /// With `is_kept` the row is a new version with the old key, and so no duplicate. Otherwise the key
    /// must be in no entry at all.
    pub fn insert(&mut self, values: &IndexValues<'_>, tid: Tid, is_kept: bool) -> Placed {
        if !self.tries.allows_try() {
            return Placed::Unsure;
        }
        let tid = HeapTid::new(tid.block, tid.offset);
        self.bytes.clear();
        self.order.write_tuple(values, &mut self.bytes);
        tid.write(&mut self.bytes);
        let tuple = IndexTuple(&self.bytes);
        if !self.tree.options().must_be_unique(tuple) {
            return Placed::Distinct;
        } else if tuple.0.len() > MAX_TUPLE_SIZE {
            return Placed::Unsure;
        }

        let (leaf, first, may_have_key) = self.tree.lock_place(tuple, &self.order, &mut self.path);
        let (page, has_key) =
            (leaf.page(), |other| may_have_key && self.order.compare(tuple, other).is_eq());
        let is_older = |&at: &usize| {
            is_kept && page.tuple(at).heap_tids().all(|it| it < tid) && has_key(page.tuple(at))
        };
        let offset = first + (first..page.offsets().end).take_while(is_older).count();
        let placed = match page
            .offsets()
            .contains(&offset)
            .then(|| page.tuple(offset))
            .or(page.high_key())
        {
            Some(next)
                if (!is_kept
                    || offset == page.offsets().end
                    || next.heap_tids().any(|it| it <= tid))
                    && has_key(next) =>
            {
                Placed::Unsure
            }
            _ if page.has_room_for(tuple) => Placed::Inserted,
            _ if is_kept => Placed::Unsure,
            _ => Placed::Distinct,
        };
        match placed {
            Placed::Inserted => leaf.insert(&[(offset as u16, tuple)]),
            _ => {
                leaf.release();
                self.tries.note_miss();
            }
        }
        placed
    }
}
