//! The stored rows of one table that still lack their index entries.
//!
//! It is filled in one of two ways. Given whole rows, it takes keys of fixed width as each row comes,
//! and makes any other entry at the merge, from the stored row. So a row costs a few bytes until
//! then, and runs no user code. Or it is given entries that are already made, and that cannot fail.

use std::ops::Range;

use bitvec::vec::BitVec;

use super::{IndexBatch, Rows};
use crate::btree::{HeapTid, MAX_ROWS, Position};
use crate::memory::{self, Headroom};
use crate::pg::executor::indexing::KeyColumns;
use crate::pg::{IndexValues, IndexedTable, Lines, Oid, OpenIndex, Recheck, Slot, Tid};

/// For fewer rows than this, a merge costs more than stock's inserts.
const MIN_ROWS: usize = 8;
/// How often a sort's memory is looked at.
const ROWS_BETWEEN_LOOKS: Position = 16;

/// When an index gets a row's entry, from the earliest to the latest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timing {
    /// From the server, as the row is stored.
    AtOnce,
    Merged,
    /// From the server, in the order of the rows.
    AfterMerge,
    /// When the load has ended. Such an index is not ready, and in no spool.
    Built,
}

/// Which indexes a merge is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Due {
    /// Those that could refuse a row. The fewer merges the others have, the less they cost.
    Checks,
    All,
}

/// What follows a row's index entries.
type After<'a> = Option<&'a mut dyn FnMut(&mut Slot<'_>, Recheck)>;

struct Spooled<'q> {
    index: OpenIndex<'q>,
    timing: Timing,
    /// Only if it is merged.
    batch: Option<Box<dyn IndexBatch + 'q>>,
    /// Only if its entries are made before their rows are stored.
    keys: Option<KeyColumns<'q>>,
    is_ascending: bool,
    /// How many of the whole rows have their entries.
    done: Position,
}

pub struct Spool<'q> {
    table: IndexedTable<'q>,
    indexes: Vec<Spooled<'q>>,
    /// By position.
    tids: Vec<HeapTid>,
    /// For rows whose entries it is given.
    versions: Vec<bool>,
    /// The rows that it has been given whole, stored or not.
    taken: Position,
    has_entries_at_once: bool,
    /// The most bytes of entries that a merge has made from stored rows, and held at once.
    pub peak_size: usize,
}

impl<'q> Spool<'q> {
    /// For the indexes that are ready, in their order. The server fills any that no batch fits.
    pub fn new(table: IndexedTable<'q>, timing_of: impl Fn(Oid) -> Timing) -> Self {
        let spooled = |index: OpenIndex<'q>| {
            let timing = timing_of(index.oid());
            let batch = (timing == Timing::Merged)
                .then(|| super::begin(index, table.table()).ok())
                .flatten();
            let keys = batch
                .as_ref()
                .and_then(|it| it.fixed_size())
                .and_then(|_| KeyColumns::of(table, index));
            Spooled { index, timing, is_ascending: keys.is_some(), batch, keys, done: 0 }
        };
        let indexes: Vec<_> = table.indexes().filter(|it| it.is_ready()).map(spooled).collect();
        let has_entries_at_once = indexes.iter().any(|it| it.timing == Timing::AtOnce);
        Self {
            table,
            indexes,
            tids: Vec::new(),
            versions: Vec::new(),
            taken: 0,
            has_entries_at_once,
            peak_size: 0,
        }
    }

    /// Its indexes, each with whether it is batched. An index's place here is its number.
    pub fn indexes(&self) -> impl Iterator<Item = (OpenIndex<'q>, bool)> {
        self.indexes.iter().map(|it| (it.index, it.batch.is_some()))
    }

    /// Whether an index's keys are of fixed width, and have come in order so far.
    pub fn is_ascending(&self, index: Oid) -> bool {
        self.indexes.iter().any(|it| it.index.oid() == index && it.is_ascending)
    }

    /// Whether a merge reads the stored rows.
    pub fn reads_rows(&self) -> bool {
        self.indexes.iter().any(|it| it.timing != Timing::AtOnce && it.keys.is_none())
    }

    /// Whether a merge could find a duplicate.
    pub fn checks_rows(&self) -> bool {
        self.indexes.iter().any(|it| it.timing != Timing::AtOnce && it.refuses_rows())
    }

    /// The bytes that it takes for each whole row, with room to grow.
    pub fn row_size(&self) -> usize {
        let early = self.indexes.iter().filter(|it| it.keys.is_some());
        let size = size_of::<HeapTid>()
            + early.flat_map(|it| it.batch.as_ref()?.fixed_size()).sum::<usize>();
        size + (size + self.indexes.len()).div_ceil(8)
    }

    /// How many of its rows are stored.
    #[inline]
    pub fn len(&self) -> usize {
        self.tids.len()
    }

    /// Takes the keys of the next row. Its TID follows when it is [stored](Self::row_stored).
    #[inline]
    pub fn push_row(&mut self, row: &mut Slot<'_>) {
        for Spooled { batch, keys, .. } in &mut self.indexes {
            if let (Some(batch), Some(keys)) = (batch, keys) {
                batch.push_for_merge(&keys.read(row), self.taken);
            }
        }
        self.taken += 1;
    }

    #[inline]
    pub fn has_entries_at_once(&self) -> bool {
        self.has_entries_at_once
    }

    /// Has the server add the entries that do not wait. None of them needs a recheck.
    #[inline]
    pub fn insert_entries_at_once(&self, stored: &mut Slot<'_>) {
        self.indexes.iter().for_each(|it| it.index.set_ready(it.timing == Timing::AtOnce));
        self.table.insert_entries(stored);
        self.indexes.iter().for_each(|it| it.index.set_ready(true));
    }

    #[inline]
    pub fn row_stored(&mut self, tid: Tid) {
        memory::push(&mut self.tids, HeapTid::new(tid.block, tid.offset));
    }

    /// Adds the entries of its whole rows, which must be stored, with `memory` bytes to sort in. With
    /// `keeps_order`, an index that could refuse a row gets its entries in the order of their rows. It keeps the
    /// rows if any index is not `due`, and nothing else needs that index's entries.
    pub fn merge_rows(
        &mut self,
        due: Due,
        memory: usize,
        lines: &Lines<'q>,
        keeps_order: bool,
        after: After<'_>,
    ) {
        let (table, tids) = (self.table, std::mem::take(&mut self.tids));
        assert_eq!(self.taken as usize, tids.len(), "a row was not stored");
        let mut rows =
            Rows { tids: &tids, lines, versions: &[], first_bad: Position::MAX, left_out: None };
        let is_for_all = due == Due::All || keeps_order || after.is_some();
        let last_check =
            self.indexes.iter().rposition(|it| it.timing != Timing::AtOnce && it.refuses_rows());
        let merge_one = |(number, it): (usize, &mut Spooled<'q>)| {
            rows.left_out = Some(memory::bits(false, tids.len()));
            // A row that two indexes refuse is reported for the first.
            let is_check = Some(number) <= last_check && it.index.can_fail();
            // An earlier row may be bad too.
            if is_for_all || is_check || rows.first_bad != Position::MAX {
                let size = it.merge(table, memory, keeps_order, &mut rows);
                self.peak_size = self.peak_size.max(size);
            }
            rows.left_out.take().expect("it was just set")
        };
        let left_out: Vec<_> = self.indexes.iter_mut().enumerate().map(merge_one).collect();
        self.finish_rows(&rows, &left_out, after);
        if self.indexes.iter().all(|it| it.done == self.taken || it.timing == Timing::AtOnce) {
            self.indexes.iter_mut().for_each(|it| it.done = 0);
            self.taken = 0;
        } else {
            self.tids = tids;
        }
    }

    /// Has the server add the entries that were not merged, row by row and index by index.
    fn finish_rows(&self, rows: &Rows<'_, '_>, left_out: &[BitVec], mut after: After<'_>) {
        let Rows { tids, lines, .. } = *rows;
        let lacking: Vec<_> =
            self.indexes.iter().zip(left_out).filter(|(_, rows)| rows.any()).collect();
        if lacking.is_empty() && after.is_none() {
            return;
        }
        let lacks_entry = |position: usize| lacking.iter().any(|(_, rows)| rows[position]);
        let is_for_all = after.is_some();
        let rows = tids.iter().copied().zip(0..).filter(|&(_, at)| is_for_all || lacks_entry(at));
        self.indexes.iter().for_each(|it| it.index.set_ready(false));
        self.table.table().read_own_rows(rows, |row, position| {
            lines.blame(position);
            let mut recheck = Recheck::NONE;
            if lacks_entry(position) {
                lacking.iter().for_each(|(it, rows)| it.index.set_ready(rows[position]));
                recheck = self.table.insert_late_entries(row);
            }
            if let Some(after) = &mut after {
                after(row, recheck);
            }
            self.table.reset_row_memory();
            true
        });
        self.indexes.iter().for_each(|it| it.index.set_ready(true));
    }

    /// Takes one entry of a stored row, and returns the bytes that it adds. `None` if the entry must
    /// be inserted at once. The entries of one row come together.
    #[inline]
    pub fn push_entry(
        &mut self,
        index: usize,
        values: &IndexValues<'_>,
        tid: Tid,
    ) -> Option<usize> {
        let (batch, tid) =
            (self.indexes[index].batch.as_mut()?, HeapTid::new(tid.block, tid.offset));
        let is_new = self.tids.last() != Some(&tid);
        let (position, before) = (self.tids.len() - usize::from(!is_new), batch.memory());
        (position < MAX_ROWS && batch.push(values, position as Position)).then_some(())?;
        if is_new {
            memory::push(&mut self.tids, tid);
            memory::push(&mut self.versions, false);
        }
        self.versions[position] |= values.is_unchanged;
        Some((batch.memory() - before + usize::from(is_new) * size_of::<HeapTid>()) * 9 / 8)
    }

    /// Drops the entries of the latest row, if that is being killed. VACUUM could give its place to
    /// another row before the merge.
    pub fn forget(&mut self, killed: Tid) {
        if self.tids.pop_if(|last| *last == HeapTid::new(killed.block, killed.offset)).is_some() {
            self.versions.pop();
            let batches = self.indexes.iter_mut().flat_map(|it| &mut it.batch);
            batches.for_each(|batch| batch.forget(self.tids.len() as Position));
        }
    }

    /// Merges the entries that one index was [given](Self::push_entry). Returns whether there were any.
    #[inline]
    pub fn merge_entries_of(&mut self, index: usize) -> bool {
        let batch = self.indexes[index].batch.as_mut().filter(|batch| batch.memory() > 0);
        let (tids, versions, first_bad) = (&self.tids, &self.versions, Position::MAX);
        batch
            .map(|it| {
                it.merge(&mut Rows {
                    tids,
                    versions,
                    lines: &Lines::default(),
                    first_bad,
                    left_out: None,
                })
            })
            .is_some()
    }

    /// Merges those of every index.
    pub fn merge_entries(&mut self) {
        (0..self.indexes.len()).for_each(|index| _ = self.merge_entries_of(index));
        (self.tids, self.versions) = Default::default();
    }
}

impl<'q> Spooled<'q> {
    fn refuses_rows(&self) -> bool {
        self.index.is_unique() || self.index.is_exclusion()
    }

    /// Merges the entries of the rows that are not done, or leaves them out. Returns the most bytes that it
    /// has made from stored rows.
    fn merge(
        &mut self,
        table: IndexedTable<'q>,
        memory: usize,
        keeps_order: bool,
        rows: &mut Rows<'_, '_>,
    ) -> usize {
        let count = rows.tids.len() as Position;
        let new = std::mem::replace(&mut self.done, count)..count;
        if self.index.is_unique() {
            self.index.before_unique_check();
        }
        let is_worth_it = new.len() >= MIN_ROWS && !(keeps_order && self.index.can_fail());
        match &mut self.batch {
            Some(batch) if is_worth_it && self.keys.is_some() => {
                self.is_ascending &= batch.merge(rows)
            }
            Some(batch) if is_worth_it => {
                return merge_stored_rows(table, self.index, &mut **batch, memory, new, rows);
            }
            _ if self.timing == Timing::AtOnce => {}
            batch => {
                batch
                    .iter_mut()
                    .for_each(|batch| new.clone().rev().for_each(|row| batch.forget(row)));
                rows.leave_out_from(new.start);
            }
        }
        0
    }
}

/// Makes entries from the stored rows, and merges as many at a time as fit in `memory`. Returns the
/// most that they took.
fn merge_stored_rows(
    table: IndexedTable<'_>,
    index: OpenIndex<'_>,
    batch: &mut dyn IndexBatch,
    memory: usize,
    Range { start: mut next, end: count }: Range<Position>,
    rows: &mut Rows<'_, '_>,
) -> usize {
    let (mut peak, mut is_first) = (0, true);
    while next < count.min(rows.first_bad) {
        let mut headroom = Headroom::default();
        let unread = (next..count.min(rows.first_bad))
            .map(|position| (rows.tids[position as usize], position));
        table.table().read_own_rows(unread, |row, position| {
            rows.lines.blame(position as usize);
            table.with_values(index, row, |values| {
                batch.push_for_merge(values, position);
                if std::mem::take(&mut is_first) {
                    index.quicken_expressions();
                }
            });
            table.reset_row_memory();
            next = position + 1;
            // The rest is for the gaps that growing arrays leave.
            let has_room = |size| size < memory / 4 * 3 && headroom.allows(size);
            next % ROWS_BETWEEN_LOOKS != 0 || Some(batch.memory()).is_some_and(has_room)
        });
        peak = peak.max(batch.memory());
        batch.merge(rows);
    }
    rows.leave_out_from(next);
    peak
}
