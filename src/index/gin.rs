//! Batching a GIN index: each distinct key gets all its new rows at once.

use std::cmp::Ordering;

use super::{IndexBatch, NewBatch, Rows, Unfit, with_team_for};
use crate::btree::{KeyField, Position};
use crate::memory;
use crate::pg::access::gin::{Gin, column_of};
use crate::pg::catalog::functions;
use crate::pg::{IndexValues, OpenIndex, Relation};
use crate::postings::Postings;
use crate::sort::{Guesses, Items};

/// Adding rows to a key rewrites its list, which takes as much WAL as about so many pending entries.
const ENTRIES_FOR_EACH_KEY: usize = 64;
/// What a pending entry takes besides its key, with its padding.
const PENDING_OVERHEAD: usize = 16;

struct Batch<'q> {
    gin: Gin<'q>,
    postings: Postings,
    /// What its entries would take in the pending list.
    pending_size: usize,
    /// The first row with a key that is too long.
    refused: Option<Position>,
}

pub fn begin<'q>(index: OpenIndex<'q>, _: Relation<'q>) -> NewBatch<'q> {
    let gin = Gin::of(index);
    gin.functions().all(functions::is_machine_code).then_some(()).ok_or(Unfit::Function)?;
    Ok(Box::new(Batch { gin, postings: Postings::default(), pending_size: 0, refused: None }))
}

impl IndexBatch for Batch<'_> {
    fn fixed_size(&self) -> Option<usize> {
        None
    }

    fn push(&mut self, values: &IndexValues<'_>, position: Position) -> bool {
        self.postings.begin_row(position);
        let fits = self.gin.extract(values, |(tag, value)| {
            self.pending_size += PENDING_OVERHEAD + value.len();
            self.postings.add(tag, value)
        });
        if !fits {
            self.forget(position);
        }
        fits
    }

    fn push_for_merge(&mut self, values: &IndexValues<'_>, position: Position) {
        if self.refused.is_none() && !self.push(values, position) {
            self.refused = Some(position);
        }
    }

    fn forget(&mut self, position: Position) {
        self.postings.forget(position);
    }

    fn memory(&self) -> usize {
        self.postings.memory()
    }

    fn merge(&mut self, rows: &mut Rows<'_, '_>) -> bool {
        let mut first_left_out = self.refused.take();
        rows.first_bad = rows.first_bad.min(first_left_out.unwrap_or(Position::MAX));
        while let Some(position) = self.postings.forget(rows.first_bad) {
            first_left_out = Some(position);
        }

        first_left_out.inspect(|&first| rows.leave_out_from(first));
        // The server adds a whole pending list in the same way as we add a batch, so a smaller one is
        // better off in that list, unless its keys are few.
        let is_small = self.gin.pending_limit().is_some_and(|limit| self.pending_size < limit)
            && self.postings.entry_count()
                < self.postings.key_count() as usize * ENTRIES_FOR_EACH_KEY;
        if is_small {
            self.append(rows)
        } else {
            self.insert(rows)
        }
        (self.postings, self.pending_size) = Default::default();
        false
    }
}

impl Batch<'_> {
    fn compare(&self, a: u32, b: u32) -> Ordering {
        self.gin.compare(self.postings.key(a), self.postings.key(b))
    }

    fn append(&self, rows: &Rows<'_, '_>) {
        let mut sorted = Vec::new();
        for (position, keys) in self.postings.rows() {
            pgrx::check_for_interrupts!();
            rows.lines.blame(position as usize);
            sorted.clear();
            memory::extend(&mut sorted, keys);
            self.gin.sorting(|| {
                let mut has_equal = false;
                sorted.sort_by(|&a, &b| {
                    let order = self.compare(a, b);
                    has_equal |= order.is_eq();
                    order
                });
                sorted.dedup_by(|a, b| has_equal && self.compare(*a, *b).is_eq());
            });
            self.gin.append(
                sorted.iter().map(|&key| self.postings.key(key)),
                rows.tids[position as usize],
            );
        }
    }

    fn insert(&self, rows: &Rows<'_, '_>) {
        let (lists, mut keys, mut tids) = (self.postings.invert(), Items::default(), Vec::new());
        let used = (0..self.postings.key_count()).filter(|&key| !lists.rows_of(key).is_empty());
        used.for_each(|key| keys.push(key));
        let guesses = Keys(&self.postings, self.gin.fields());
        with_team_for(keys.count(), |team| {
            keys.guess(&guesses, team);
            self.gin.sorting(|| keys.mend(&guesses, |a, b| self.compare(a, b), team))
        });
        // Keys may be equal whose bytes differ.
        let is_as_previous = |place: usize| {
            (1..keys.count()).contains(&place)
                && !keys.is_above_previous(place)
                && self.compare(keys.get(place - 1), keys.get(place)).is_eq()
        };
        // The server halves a full page, so new keys in order would leave each page half empty. A second
        // pass fills those up.
        let passes = [0..3, 3..5]
            .map(|share| (0..keys.count()).filter(move |place| share.contains(&(place % 5))));
        for first in passes.into_iter().flatten().filter(|&place| !is_as_previous(place)) {
            pgrx::check_for_interrupts!();
            tids.clear();
            for place in (first..).take_while(|&place| place == first || is_as_previous(place)) {
                let positions = lists.rows_of(keys.get(place));
                memory::reserve(&mut tids, positions.len());
                tids.extend(positions.iter().map(|&position| rows.tids[position as usize]));
            }
            tids.sort_unstable();
            tids.dedup();
            rows.lines.blame(lists.rows_of(keys.get(first))[0] as usize);
            self.gin.insert(self.postings.key(keys.get(first)), &tids);
        }
    }
}

/// The distinct keys, with the field of each column.
struct Keys<'a>(&'a Postings, Vec<KeyField>);

impl Guesses for Keys<'_> {
    fn guess(&self, item: u32, limit: usize, out: &mut Vec<u8>) {
        let (tag, value) = self.0.key(item);
        let field = &self.1[column_of(tag)];
        out.extend(tag.to_be_bytes());
        field.guess.write(field.contents(value), limit, out);
    }

    fn are_same(&self, _: u32, _: u32) -> bool {
        false
    }

    fn rank(&self, item: u32) -> u64 {
        item.into()
    }

    fn touch(&self, item: u32) -> u8 {
        self.0.key(item).1.first().copied().unwrap_or(0)
    }
}
