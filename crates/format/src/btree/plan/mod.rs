//! What the next sorted entries do to the leaf on which the first of them belongs.
//!
//! A run of entries ends before any that stock must look at: one whose key a unique index has
//! already, or one that is too large.

mod divide;
mod merge;

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::ops::Range;

use self::divide::divide;
use super::halving::Halving;
use super::items::{Cursor, Items};
use super::leaf::{CAPACITY, LINE_POINTER_SIZE};
use super::{
    HeapTid, IndexTuple, LeafImage, LeafPage, MAX_TUPLE_SIZE, Opaque, Position, SortedEntries,
};
use crate::sort::{partition_point, partition_point_near, touch_each_ahead};

/// What an `XLOG_BTREE_INSERT_LEAF` record takes besides its tuple.
const RECORD_OVERHEAD: usize = 48;
/// For fewer entries than this a full leaf is left to stock, which knows more ways to avoid a split.
const MIN_ENTRIES_TO_SPLIT: usize = 8;
/// With more old tuples for each entry, the next place is not looked for near the last one.
const MOST_NEAR: usize = 16;

/// What an index's definition says, and what is known of the entries.
#[derive(Clone, Copy)]
pub struct Options {
    pub key_columns: usize,
    pub is_unique: bool,
    pub has_distinct_nulls: bool,
    pub deduplicates: bool,
    pub fill_percent: usize,
    /// Some entries are of new row versions with the old key. In a unique index all are, and so
    /// none is a duplicate.
    pub has_versions: bool,
}

impl Options {
    /// Whether no other live row may have this tuple's key.
    pub fn must_be_unique(&self, tuple: IndexTuple<'_>) -> bool {
        self.is_unique
            && !(self.has_distinct_nulls
                && tuple.has_nulls()
                && (0..self.key_columns).any(|column| tuple.is_null(column)))
    }

    /// The bytes in a leaf that is filled to the fillfactor.
    fn leaf_fill(&self) -> usize {
        CAPACITY * self.fill_percent / 100
    }
}

/// Sorted entries, with their rows.
pub struct Batch<'a, E> {
    pub entries: &'a E,
    pub options: Options,
    /// By position.
    pub tids: &'a [HeapTid],
    /// A run ends before an entry of this position or a later one.
    pub limit: Position,
}

impl<E: SortedEntries> Batch<'_, E> {
    #[inline(always)]
    fn tid(&self, entry: usize) -> HeapTid {
        self.tids[self.entries.position(entry) as usize]
    }

    /// Guesses whether an entry's leaf lies after a pivot.
    #[inline(always)]
    pub fn seems_after(&self, entry: usize, pivot: IndexTuple<'_>) -> bool {
        pivot.precedes(
            self.entries.guess(entry, pivot),
            (!self.options.is_unique).then(|| self.tid(entry)),
        )
    }

    /// Appends an entry's finished tuple.
    #[inline(always)]
    pub fn write(&self, entry: usize, out: &mut Vec<u8>) {
        let start = out.len();
        self.entries.write(entry, out);
        // Sorted entries meet their TIDs in no order, and would wait for memory one by one.
        touch_each_ahead(entry, self.entries.len(), |entry| self.tid(entry).offset() as u8);
        self.tid(entry).write(&mut out[start..]);
    }
}

/// What is known of a leaf, besides its contents.
#[derive(Clone, Copy)]
pub struct LeafFacts {
    /// Otherwise it is only a guess that the next entry belongs there.
    pub is_proven: bool,
    pub may_split: bool,
    /// Its next record will hold an image of it anyway.
    pub is_image_due: bool,
}

/// A change that stores so many entries.
pub enum Change<'a> {
    /// The first entry is stock's to insert, or may belong on another leaf. It has the key of this tuple, if any.
    None(Option<usize>),
    /// The first entry is stock's to insert, and does not fit.
    Full,
    /// So many are stock's to insert. Some fall inside posting lists, and are not worth an image.
    Few(usize),
    /// These tuples, each at its offset once those before it are in.
    Insert(Vec<(u16, IndexTuple<'a>)>),
    /// With `is_full`, they fit only because equal keys now share tuples.
    Replace {
        count: usize,
        image: &'a LeafImage,
        is_full: bool,
    },
    Split(usize, Split<'a>),
}

/// Two pages, of which the left one lacks its high key.
pub struct Split<'a> {
    items: &'a Items,
    count: usize,
    left: &'a mut LeafImage,
    pub right: &'a LeafImage,
}

impl<'a> Split<'a> {
    /// The last tuple on the left, and the first on the right.
    pub fn neighbours(&self) -> [IndexTuple<'a>; 2] {
        [self.items.tuple(self.count - 1), self.items.tuple(self.count)]
    }

    /// `high_key` is at most a word longer than the key of the first tuple on the right.
    pub fn left(self, high_key: IndexTuple<'_>) -> &'a LeafImage {
        let tuples = (0..self.count).map(|item| self.items.tuple(item));
        self.left.fill(std::iter::once(high_key).chain(tuples));
        self.left
    }
}

/// Where an entry goes: before this old tuple, or after so many of its TIDs.
#[derive(Clone, Copy)]
struct Place {
    offset: u16,
    tids: u16,
}

/// The entries of a run that have found their places.
#[derive(Default)]
struct Placed {
    tuples: Vec<u8>,
    /// With where each one's tuple starts.
    places: Vec<(u32, Place)>,
}

impl Placed {
    #[inline]
    fn get(&self, number: usize) -> (IndexTuple<'_>, Place) {
        let (start, place) = self.places[number];
        (IndexTuple::first_of(&self.tuples[start as usize..]), place)
    }

    fn size(&self) -> usize {
        self.tuples.len() + self.places.len() * LINE_POINTER_SIZE
    }
}

struct Run<'a, E> {
    batch: &'a Batch<'a, E>,
    page: LeafPage<'a>,
    placed: &'a mut Placed,
    /// For a part of a posting list.
    part: &'a mut Vec<u8>,
    first: usize,
    /// The entries before this are below the high key.
    below_high_key: usize,
    /// No later entry belongs here. It comes down when the run ends early.
    end: usize,
    /// The old tuples after the last place.
    later: Range<usize>,
    /// The old tuples for each entry.
    spacing: usize,
    /// The old tuple that has the next entry's key, if that ended the run.
    equal: Option<usize>,
    /// The entries before the first of these are known to precede the old tuple at the second.
    together: (usize, usize),
    /// Whether the first entry is known not to belong on an earlier leaf, and the last not on a later one.
    is_start_proven: bool,
    is_end_proven: bool,
}

impl<E: SortedEntries> Run<'_, E> {
    #[inline(always)]
    fn compare(&self, entry: usize, tuple: IndexTuple<'_>, offset: usize) -> Ordering {
        let old = self.page.tuple(offset);
        self.batch.entries.compare(entry, old).then_with(|| {
            let (tid, mut tids) = (self.batch.tid(entry), old.heap_tids());
            let first = tids.next().expect("a leaf tuple has a TID");
            match tids.next_back().unwrap_or(first) {
                _ if self.batch.options.must_be_unique(tuple)
                    && !self.batch.options.has_versions =>
                {
                    Equal
                }
                last if tid > last => Greater,
                _ if tid < first => Less,
                _ => Equal,
            }
        })
    }

    /// Finds the place of an entry whose tuple is written, unless the run must end before it.
    #[inline(always)]
    fn find_place(&mut self, entry: usize, start: usize) -> Option<Place> {
        let (batch, tuple) = (self.batch, IndexTuple(&self.placed.tuples[start..]));
        let is_out_of_turn = entry > self.first
            && (self.batch.options.is_unique || batch.tid(entry) < batch.tid(entry - 1))
            && batch.entries.has_key_of_previous(entry)
            && (self.batch.options.must_be_unique(tuple)
                || batch.tid(entry) < batch.tid(entry - 1));
        if is_out_of_turn || tuple.0.len() > MAX_TUPLE_SIZE {
            return None;
        }
        if entry >= self.below_high_key {
            // A unique key that equals the high key may be on the next leaf too.
            let last_here = self.page.high_key()?.heap_tids().next()?;
            if self.batch.options.must_be_unique(tuple) || batch.tid(entry) > last_here {
                return None;
            }
        }
        if entry < self.together.0 && self.later.start == self.together.1 {
            return Some(Place { offset: self.together.1 as u16, tids: 0 });
        }
        let guess = (batch.entries.has_guesses() || self.spacing > MOST_NEAR).then(|| {
            let tid =
                (!batch.options.is_unique || batch.options.has_versions).then(|| batch.tid(entry));
            let seems_before =
                |old: IndexTuple<'_>| old.precedes(batch.entries.guess(entry, old), tid);
            match self.spacing {
                ..=MOST_NEAR => partition_point(self.later.clone(), self.spacing, |at| {
                    seems_before(self.page.tuple(at))
                }),
                _ => self.page.search(self.later.clone(), seems_before),
            }
        });
        // One comparison proves that a tuple follows the last of several entries, and so all of them.
        if let Some(offset) =
            guess.filter(|&offset| offset < self.later.end && self.spacing <= MOST_NEAR)
        {
            let old = self.page.tuple(offset);
            let end = partition_point(entry + 1..self.below_high_key, 1, |next| {
                batch.entries.guess(next, old) == Less
            });
            if batch.entries.compare(end - 1, old) == Less
                && (offset == self.later.start || self.compare(entry, tuple, offset - 1) == Greater)
            {
                self.together = (end, offset);
                return Some(Place { offset: offset as u16, tids: 0 });
            }
        }
        let mut equal = None;
        let is_before = |offset| {
            let order = self.compare(entry, tuple, offset);
            if order == Equal {
                equal = Some(offset);
            }
            order == Greater
        };
        let before = match guess {
            Some(guess) => partition_point_near(self.later.clone(), guess, is_before),
            None => partition_point(self.later.clone(), self.spacing, is_before),
        };
        let mut tids = 0;
        if equal.is_some() {
            let (tid, old) = (batch.tid(entry), self.page.tuple(before));
            tids = old.heap_tids().take_while(|&other| other < tid).count();
            let is_new = old.heap_tids().nth(tids) != Some(tid);
            if !is_new
                || (self.batch.options.must_be_unique(tuple) && !self.batch.options.has_versions)
            {
                self.equal = equal;
                return None;
            }
        }
        Some(Place { offset: before as u16, tids: tids as u16 })
    }

    /// Whether a place on this leaf is the entry's place in the tree.
    #[inline(always)]
    fn is_inside(&self, entry: usize, place: Place) -> bool {
        let is_below = |high_key| self.batch.entries.compare(entry, high_key) == Less;
        (self.is_start_proven || usize::from(place.offset) > self.page.offsets().start)
            && (self.is_end_proven
                || usize::from(place.offset) < self.later.end
                || self.page.high_key().is_some_and(is_below))
    }

    /// Returns false once the run has ended.
    #[inline(always)]
    fn place_next(&mut self) -> bool {
        let (entry, start) = (self.first + self.placed.places.len(), self.placed.tuples.len());
        if entry < self.end && self.batch.entries.position(entry) < self.batch.limit {
            self.batch.write(entry, &mut self.placed.tuples);
            if let Some(place) =
                self.find_place(entry, start).filter(|&place| self.is_inside(entry, place))
            {
                self.placed.places.push((start as u32, place));
                self.later.start = place.offset.into();
                return true;
            }
            self.placed.tuples.truncate(start);
        }
        self.end = entry;
        false
    }

    /// Whether rows came in the order of their keys, going by one in each `step` of `entries`.
    fn is_ascending(&self, entries: Range<usize>, step: usize) -> bool {
        entries.step_by(step.max(1)).map(|entry| self.batch.entries.position(entry)).is_sorted()
    }
}

/// Plans the changes to one index, in order.
#[derive(Default)]
pub struct Planner {
    placed: Placed,
    part: Vec<u8>,
    items: Items,
    /// Made when they are first needed.
    images: Option<[Box<LeafImage>; 2]>,
    halving: Halving,
}

impl Planner {
    /// `page` is the first leaf on which the entry `first` could be.
    pub fn plan<E: SortedEntries>(
        &mut self,
        batch: &Batch<'_, E>,
        first: usize,
        page: LeafPage<'_>,
        LeafFacts { is_proven, may_split, is_image_due }: LeafFacts,
    ) -> Change<'_> {
        let Self { placed, part, items, images, halving } = self;
        placed.tuples.clear();
        placed.places.clear();
        let (entries, count) = (batch.entries, batch.entries.len());
        // Ending a run too early does no harm, and a tuple that follows an entry proves that it is not too late.
        let guessed_end = page.high_key().filter(|_| entries.has_guesses()).and_then(|high_key| {
            let end = partition_point(first..count, 1, |n| entries.guess(n, high_key) == Less);
            let is_clear = end == count || entries.guess(end, high_key) == Greater;
            (is_clear && (1..=MOST_NEAR).contains(&(end - first))).then_some(end)
        });
        let (below_high_key, end) = page.high_key().map_or((count, count), |high_key| {
            if let Some(end) = guessed_end {
                return (end, end);
            }
            let mut has_equal = false;
            let below = partition_point(first..count, 1, |n| {
                let order = entries.compare(n, high_key);
                has_equal |= order == Equal;
                order == Less
            });
            (
                below,
                partition_point(below..count, 1, |n| {
                    has_equal && entries.compare(n, high_key) == Equal
                }),
            )
        });
        let later = page.offsets();
        let spacing = later.len() / (end - first + 1);
        if spacing <= MOST_NEAR {
            crate::page::touch(page.0);
        }
        let mut run = Run {
            batch,
            page,
            placed,
            part,
            first,
            below_high_key,
            end,
            later,
            spacing,
            equal: None,
            together: (0, 0),
            is_start_proven: is_proven || Opaque::of(page.0).previous == 0,
            is_end_proven: guessed_end.is_none(),
        };

        let mut fitting = 0;
        while run.place_next() && run.placed.size() <= page.free_space() {
            fitting += 1;
        }
        let is_full = fitting < run.placed.places.len();
        // An image must not take more WAL than stock's records for the same entries.
        let record_size =
            RECORD_OVERHEAD + run.placed.tuples.len() / run.placed.places.len().max(1);
        let pays = |entries: usize, image: usize| is_image_due || entries * record_size >= image;
        let wants_image = if is_full {
            run.end - first >= MIN_ENTRIES_TO_SPLIT && pays(run.end - first, CAPACITY / 2)
        } else {
            fitting > 1 && pays(fitting, CAPACITY - page.free_space() + run.placed.size())
        };
        // Stock deletes dead tuples before it splits, and an image would lose their marks.
        if wants_image && !page.has_dead_tuples() {
            let high_key = page.high_key();
            let room = CAPACITY - high_key.map_or(0, |key| key.0.len() + LINE_POINTER_SIZE);
            let cursor = run.merge_page(items, room, is_full);
            let [left, right] = images.get_or_insert_with(|| [LeafImage::new(), LeafImage::new()]);
            if items.size() <= room {
                if !is_full || pays(cursor.new as usize, items.size()) {
                    left.fill(
                        high_key.into_iter().chain((0..items.len()).map(|item| items.tuple(item))),
                    );
                    return Change::Replace { count: cursor.new as usize, image: left, is_full };
                }
            } else if may_split
                && let Some((count, on_right)) = divide(&mut run, items, cursor, room, halving)
                // Stock's own split logs the right page too.
                && pays(run.end - first, items.size_of_first(count))
            {
                let Cursor { old, tids, new } = items.after(on_right.end - 1);
                let mut old = (old.into()..page.offsets().end).map(|offset| page.tuple(offset));
                let old = old.next().map(|cut| cut.after(tids, part)).into_iter().chain(old);
                right.fill(
                    high_key.into_iter().chain(on_right.map(|item| items.tuple(item))).chain(old),
                );
                return Change::Split(new as usize, Split { items, count, left, right });
            }
        }
        if fitting == 0 {
            return if is_full { Change::Full } else { Change::None(run.equal) };
        }
        let placed = &self.placed;
        if placed.places[..fitting].iter().any(|(_, place)| place.tids > 0) {
            return Change::Few(fitting);
        }
        let at_offset = |number| {
            let (tuple, place) = placed.get(number);
            (place.offset + number as u16, tuple)
        };
        Change::Insert((0..fitting).map(at_offset).collect())
    }
}
