//! Putting a leaf's old tuples and a run's entries into one sequence.

use super::Run;
use crate::btree::SortedEntries;
use crate::btree::items::{Cursor, Items};
use crate::btree::leaf::CAPACITY;
use crate::btree::tuple::TID_SIZE;

impl<E: SortedEntries> Run<'_, E> {
    /// Fills `items` with all old and new tuples, or else with more than `room`.
    ///
    /// A scan cannot mark a dead version that shares its tuple with a live one, and every later scan visits
    /// it again. So versions share tuples only where that saves a page.
    pub(super) fn merge_page(&mut self, items: &mut Items, room: usize, is_full: bool) -> Cursor {
        let (options, placed) = (self.batch.options, &self.placed);
        let may_stay_apart = options.has_versions && placed.places.iter().all(|it| it.1.tids == 0);
        let entry_size = placed.size() / placed.places.len();
        let size_apart = CAPACITY - self.page.free_space()
            + placed.size() * (self.end - self.first) / placed.places.len();
        let cursor = self.merge(items, options.deduplicates && (is_full || !may_stay_apart), room);
        if items.size() + entry_size > room
            && items.has_parted_key
            && let Some(cursor) = self.pack(items, room)
        {
            return cursor;
        }
        let is_split_in_two = items.size() > room && size_apart <= room + options.leaf_fill();
        if items.deduplicates && may_stay_apart && is_split_in_two {
            return self.merge(items, false, room);
        }
        cursor
    }

    /// Replaces `items` with all old and new entries in the fewest tuples, if those fit in `room`.
    ///
    /// This is only for a page with no room for another tuple, since a later TID inside a full list takes one.
    fn pack(&mut self, items: &mut Items, room: usize) -> Option<Cursor> {
        if (self.end - self.first) * TID_SIZE > room {
            return None;
        }
        // Packing can halve them at best.
        let most = 2 * CAPACITY;
        let (mut all, mut packed) = (Items::default(), Items::default());
        let cursor = self.merge(&mut all, true, most);
        packed.pack(&all, cursor, self.part);
        (all.size() <= most && packed.size() <= room).then(|| {
            *items = packed;
            cursor
        })
    }

    /// Fills `items` from the start of the page.
    fn merge(&mut self, items: &mut Items, deduplicates: bool, size: usize) -> Cursor {
        let mut cursor = Cursor { old: self.page.offsets().start as u16, tids: 0, new: 0 };
        items.clear();
        items.deduplicates = deduplicates;
        self.merge_into(items, &mut cursor, size);
        cursor
    }

    /// Adds old and new tuples to `items` until none is left, or they take more than `size`.
    pub(super) fn merge_into(&mut self, items: &mut Items, cursor: &mut Cursor, size: usize) {
        while items.size() <= size {
            let has_new = (cursor.new as usize) < self.placed.places.len() || self.place_next();
            let new = has_new.then(|| self.placed.get(cursor.new as usize));
            let before = new.map_or(self.later.end as u16, |(_, place)| place.offset);
            while cursor.old < before {
                let old = self.page.tuple(cursor.old.into()).after(cursor.tids, self.part);
                (cursor.old, cursor.tids) = (cursor.old + 1, 0);
                items.push(old, *cursor);
            }
            let Some((tuple, place)) = new else { return };
            if cursor.tids < place.tids {
                let (old, from) = (self.page.tuple(before.into()), cursor.tids.into());
                cursor.tids = place.tids;
                let piece = old.part(from..place.tids.into(), self.part);
                let rest = if from == 0 { old.tids().len() - piece.tids().len() } else { 0 };
                items.push_piece(piece, rest, *cursor);
            }
            cursor.new += 1;
            items.push(tuple, *cursor);
        }
    }
}
