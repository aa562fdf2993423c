//! Where a leaf is split.

use std::cmp::min_by_key;
use std::ops::Range;

use super::{MIN_ENTRIES_TO_SPLIT, Run};
use crate::btree::SortedEntries;
use crate::btree::halving::Halving;
use crate::btree::items::{Cursor, Items, SINGLE_KEY_FILL};
use crate::btree::leaf::{CAPACITY, LINE_POINTER_SIZE};
use crate::sort::partition_point;

/// Chooses how many items stay on the left, and which go to the right with the old tuples that
/// follow them. `room` is what the right page has for those.
///
/// Sizes must end as stock's would. Rows that come in key order leave full pages behind them. In
/// any other order stock halves a page again and again, which leaves room for the next rows.
pub(super) fn divide<E: SortedEntries>(
    run: &mut Run<'_, E>,
    items: &mut Items,
    mut cursor: Cursor,
    room: usize,
    halving: &mut Halving,
) -> Option<(usize, Range<usize>)> {
    let page = run.page;
    let size_from = |old: u16| -> usize {
        let later = usize::from(old)..page.offsets().end;
        later.map(|offset| page.tuple(offset).0.len() + LINE_POINTER_SIZE).sum()
    };
    let (taken, old_size) = (cursor.new as usize, size_from(page.offsets().start as u16));
    let untaken_size = size_from(cursor.old);
    let new_size = items.size().saturating_sub(old_size - untaken_size).max(taken * 6);
    let mut total =
        items.size() + untaken_size + new_size * (run.end - run.first - taken) / taken.max(1);
    if total <= 2 * CAPACITY {
        run.merge_into(items, &mut cursor, 2 * CAPACITY);
        total = items.size() + size_from(cursor.old);
    }

    // A fillfactor below a half is for the rightmost leaf alone, since stock halves the others.
    let least_full = if page.high_key().is_some() { CAPACITY / 2 } else { 0 };
    let (first, full) = (run.first, run.batch.options.leaf_fill().max(least_full));
    let per_page = room * taken / new_size.max(1);
    // More rows will follow the last of an ascending series, so it should end its page.
    let size_through = |entries: usize| {
        let last = partition_point(0..items.len(), items.len(), |item| {
            (items.after(item).new as usize) < entries
        });
        items.size_of_first((last + 1).min(items.len()))
    };
    let position = |entry| run.batch.entries.position(entry);
    let next_series =
        (first + 1..first + taken).find(|&entry| position(entry) < position(entry - 1));
    let places = &run.placed.places;
    let is_scattered = places.first().map(|it| it.1.offset) != places.last().map(|it| it.1.offset);
    let wanted = match next_series {
        Some(next)
            if next + per_page / 2 <= run.end
                && run.is_ascending(next..run.end.min(next + per_page), 1) =>
        {
            size_through(next - first).min(full)
        }
        Some(_) if !run.is_ascending(first..run.end, (run.end - first) / MIN_ENTRIES_TO_SPLIT) => {
            if !halving.goes_on(run.end, total) {
                let share =
                    if page.high_key().is_none() { run.batch.options.fill_percent } else { 100 };
                *halving = Halving::new(run.end, total, share, room);
            }
            halving.next_page(total, room, per_page, position(first))
        }
        // Keys that ascend between old ones are no series, and more may come anywhere on the page.
        _ if is_scattered && total <= 2 * full && page.high_key().is_some() => total / 2,
        _ => size_through(run.end - first).max(total / 2).min(full),
    };

    // The left page's high key is made from the first tuple on the right.
    let fits = |count: usize| {
        items.size_of_first(count) + items.tuple(count).key_size() + 8 + LINE_POINTER_SIZE
            <= CAPACITY
    };
    let most =
        (1..=items.count_within(CAPACITY).min(items.len() - 1)).rev().find(|&count| fits(count))?;
    let miss = |count: &usize| items.size_of_first(*count).abs_diff(wanted);
    // Always rounding down to a whole posting list could leave too much for the next page.
    let within = items.count_within(wanted);
    let mut count = min_by_key(within.clamp(1, most), (within + 1).min(most), miss);
    // As stock does, keep equal keys together: a page that ends amid them is never filled up.
    let is_amid = |count: usize| items.tuple(count - 1).has_bytes_of(items.tuple(count));
    if is_amid(count) {
        // Stock halves all but the last leaf of a key, since their new TIDs may come anywhere.
        let is_halved = run.below_high_key == first && total <= 2 * room;
        let amid = if is_halved { total / 2 } else { SINGLE_KEY_FILL };
        let least = items.count_within(CAPACITY / 4).max(1);
        count = ((least..=most).filter(|&count| !is_amid(count)))
            .min_by_key(miss)
            .unwrap_or(items.count_within(amid).clamp(1, most));
    }
    let right_size = |end: usize| {
        items.size_of_first(end) - items.size_of_first(count) + size_from(items.after(end - 1).old)
    };
    // What goes to the right now is built again if more entries follow, but one entry must be stored.
    let is_last = run.first + cursor.new as usize == run.end;
    let first_new = partition_point(0..items.len(), items.len(), |item| items.after(item).new == 0);
    let end = [items.len(), (count.max(first_new) + 1).min(items.len())]
        .into_iter()
        .skip(usize::from(!is_last))
        .find(|&end| right_size(end) <= room)?;
    (fits(count) && items.after(end - 1).new > 0).then_some((count, count..end))
}
