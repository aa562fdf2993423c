//! Property tests that merge entries into a model of a tree's leaves.

use std::cmp::Ordering;

use proptest::prelude::*;

use super::*;
use crate::page::PAGE_SIZE;

type Row = Vec<Option<i128>>;
type Page = Box<[u8; PAGE_SIZE]>;

fn column() -> impl Strategy<Value = KeyColumn> {
    use KeyKind::*;
    let kinds =
        prop::sample::select(&[Signed(2), Signed(4), Signed(8), Unsigned(1), Unsigned(4), Uuid]);
    (kinds, any::<bool>(), any::<bool>()).prop_map(|(kind, is_descending, has_nulls_first)| {
        KeyColumn { kind, is_descending, has_nulls_first }
    })
}

/// Rows from a range of values, narrow or wide, in batches.
fn table() -> impl Strategy<Value = (Vec<KeyColumn>, Vec<Vec<Row>>)> {
    let columns = prop::collection::vec(column(), 1..3);
    let shape = (columns.prop_filter("too wide", |all| PackedKeys::new(all).is_some()), 0..64u32);
    shape.prop_flat_map(|(columns, shift)| {
        let value = |column: &KeyColumn| {
            let kind = column.kind;
            prop::option::weighted(
                0.95,
                any::<i64>().prop_map(move |any| match kind {
                    KeyKind::Signed(size) => i128::from(any >> shift.max(64 - 8 * u32::from(size))),
                    KeyKind::Unsigned(size) => {
                        i128::from(any as u64 >> shift.max(64 - 8 * u32::from(size)))
                    }
                    KeyKind::Uuid => i128::from(any as u64 >> shift) * 0x1_0000_0000_0001,
                }),
            )
        };
        let row: Vec<_> = columns.iter().map(value).collect();
        (Just(columns), prop::collection::vec(prop::collection::vec(row, 1..1500), 1..4))
    })
}

fn order(columns: &[KeyColumn], a: &Row, b: &Row) -> Ordering {
    let mut each = columns.iter().zip(a.iter().zip(b)).map(|(column, pair)| match pair {
        (Some(a), Some(b)) if column.is_descending => b.cmp(a),
        (Some(a), Some(b)) => a.cmp(b),
        (a, b) if column.has_nulls_first => a.is_some().cmp(&b.is_some()),
        (a, b) => b.is_some().cmp(&a.is_some()),
    });
    each.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

/// As `index_deform_tuple`.
fn deform(columns: &[KeyColumn], tuple: IndexTuple<'_>) -> Row {
    let mut at: usize = if tuple.0[7] & 0x80 == 0 { 8 } else { 16 };
    let mut take = |size: usize, align: usize| {
        at = at.next_multiple_of(align) + size;
        tuple.0[at - size..at].to_vec()
    };
    let little =
        |bytes: Vec<u8>| bytes.iter().rev().fold(0, |all, &byte| all << 8 | i128::from(byte));
    let value = |(number, column): (usize, &KeyColumn)| {
        (!tuple.is_null(number)).then(|| match column.kind {
            KeyKind::Unsigned(size) => little(take(size.into(), size.into())),
            KeyKind::Signed(size) => {
                little(take(size.into(), size.into())) << (128 - 8 * size) >> (128 - 8 * size)
            }
            KeyKind::Uuid => i128::from_be_bytes(take(16, 1).try_into().unwrap()),
        })
    };
    columns.iter().enumerate().map(value).collect()
}

/// A pivot of all columns, with the last TID on the left if the keys are equal.
fn pivot(columns: usize, [left, right]: [IndexTuple<'_>; 2]) -> Vec<u8> {
    let mut pivot = right.0[..right.key_size()].to_vec();
    let has_tid = left.has_bytes_of(right);
    if has_tid {
        pivot.extend([0; 8]);
        let at = pivot.len() - 6;
        left.heap_tids().next_back().unwrap().write(&mut pivot[at..]);
    }
    HeapTid::new(0, columns as u16 | u16::from(has_tid) << 12).write(&mut pivot);
    let info = u16::from(pivot[7] & 0x80) << 8 | 0x2000 | pivot.len() as u16;
    pivot[6..8].copy_from_slice(&info.to_le_bytes());
    pivot
}

fn page_of(image: &LeafImage, next: u32) -> Page {
    let mut page = Box::new([0; PAGE_SIZE]);
    image.write(&mut page, Opaque { previous: 0, next, flags: 1, vacuum_cycle: 0 });
    page
}

/// Returns the positions of the entries that were left to stock.
fn merge(leaves: &mut Vec<Page>, batch: &Batch<'_, impl SortedEntries>) -> Vec<Position> {
    let (mut planner, mut next, mut refused) = (Planner::default(), 0, Vec::new());
    while next < batch.entries.len() {
        let tid = batch.tids[batch.entries.position(next) as usize];
        let is_its = |leaf: &Page| {
            LeafPage(leaf).high_key().is_none_or(|key| {
                let order = batch.entries.compare(next, key);
                order.then(Some(tid).cmp(&key.heap_tids().next())).is_le()
            })
        };
        let at = leaves.iter().position(is_its).unwrap();
        let (page, sibling) = (LeafPage(&leaves[at]), Opaque::of(&leaves[at]).next);
        let (count, pages) = match planner.plan(
            batch,
            next,
            page,
            LeafFacts { is_proven: true, may_split: true, is_image_due: true },
        ) {
            Change::None(_) | Change::Full => {
                refused.push(batch.entries.position(next));
                (1, vec![leaves[at].clone()])
            }
            Change::Few(count) => {
                refused.extend((next..next + count).map(|entry| batch.entries.position(entry)));
                (count, vec![leaves[at].clone()])
            }
            Change::Insert(new) => {
                let mut all: Vec<_> =
                    (1..page.offsets().end).map(|offset| page.tuple(offset)).collect();
                new.iter().for_each(|&(offset, tuple)| all.insert(usize::from(offset) - 1, tuple));
                let mut image = LeafImage::new();
                image.fill(all.into_iter());
                (new.len(), vec![page_of(&image, sibling)])
            }
            Change::Replace { count, image, .. } => (count, vec![page_of(image, sibling)]),
            Change::Split(count, split) => {
                let right = page_of(split.right, sibling);
                let high_key = pivot(batch.options.key_columns, split.neighbours());
                (count, vec![page_of(split.left(IndexTuple(&high_key)), 1), right])
            }
        };
        assert!(count > 0);
        leaves.splice(at..=at, pages);
        next += count;
    }
    refused
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn leaves_hold_every_entry_in_order(
        (columns, batches) in table(),
        is_unique: bool,
        deduplicates: bool,
        // An odd stride visits every block, but not in order.
        stride in prop::sample::select(&[1, 1, 37]),
        // Later rows then lie between earlier ones, and so inside posting lists.
        fills_gaps: bool,
        has_versions: bool,
    ) {
        let deduplicates = deduplicates && (has_versions || !is_unique);
        let key_columns = columns.len();
        let options = Options { key_columns, is_unique, has_distinct_nulls: true, deduplicates, fill_percent: 90, has_versions };
        let (mut leaves, mut expected, mut rows_before) = (vec![page_of(&LeafImage::new(), 0)], Vec::new(), 0);
        for (rows, batch) in batches.iter().zip(0..) {
            let mut keys = PackedKeys::new(&columns).unwrap();
            for (row, position) in rows.iter().zip(0..) {
                keys.push(position, |column, part| row[column].map(|value| match part {
                    None => value as u64,
                    Some(half) => u64::from_le_bytes(value.to_be_bytes().as_chunks().0[half]),
                }));
            }
            keys.sort(crate::team::Team::ALONE);
            let numbers = rows_before..rows_before + rows.len() as u32;
            rows_before = if fills_gaps { 0 } else { numbers.end };
            let tids: Vec<_> = numbers.map(|n| HeapTid::new(n / 50 * stride % 128 * 1000, n as u16 % 50 * 4 + 1 + batch)).collect();
            let refused = with_packed!(&keys, entries => {
                merge(&mut leaves, &Batch { entries, options, tids: &tids, limit: Position::MAX })
            });
            let stored = (0..rows.len()).filter(|&n| !refused.contains(&(n as Position)));
            expected.extend(stored.map(|n| (rows[n].clone(), tids[n])));
        }
        expected.sort_by(|a, b| order(&columns, &a.0, &b.0).then(a.1.cmp(&b.1)));

        let mut read = Vec::new();
        for page in leaves.iter().map(|leaf| LeafPage(leaf)) {
            for tuple in page.offsets().map(|offset| page.tuple(offset)) {
                read.extend(tuple.heap_tids().map(|tid| (deform(&columns, tuple), tid)));
            }
        }
        prop_assert!(!read.is_empty());
        prop_assert!(!is_unique || has_versions || read.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].0.contains(&None)));
        prop_assert!(read == expected);
    }
}

#[test]
fn many_entries_inside_posting_lists_are_merged() {
    let column =
        KeyColumn { kind: KeyKind::Signed(4), is_descending: false, has_nulls_first: false };
    let options = Options {
        key_columns: 1,
        is_unique: false,
        has_distinct_nulls: true,
        deduplicates: true,
        fill_percent: 90,
        has_versions: false,
    };
    let mut leaves = vec![page_of(&LeafImage::new(), 0)];
    for offset in [1, 2] {
        let mut keys = PackedKeys::new(&[column]).unwrap();
        (0..20_000).for_each(|n| keys.push(n as Position, |_, _| Some(n % 7)));
        keys.sort(crate::team::Team::ALONE);
        let tids: Vec<_> = (0..20_000).map(|block| HeapTid::new(block, offset)).collect();
        let refused = with_packed!(&keys, entries => {
            merge(&mut leaves, &Batch { entries, options, tids: &tids, limit: Position::MAX })
        });
        assert!(refused.len() < 1000, "{} were left to stock", refused.len());
    }
}
