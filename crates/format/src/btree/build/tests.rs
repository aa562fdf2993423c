use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use proptest::prelude::*;

use super::*;
use crate::btree::{Guess, KeyField, KeyFormat, LeafPage, Opaque, Options, TupleOrder, Tuples};

/// The files of all processes, and the number of this one's.
struct Disk(Rc<RefCell<[Vec<u8>; 3]>>, usize);

impl Files for Disk {
    fn write(&mut self, start: u64, bytes: &[u8]) {
        let (file, start) = (&mut self.0.borrow_mut()[self.1], start as usize);
        assert!(start <= file.len());
        file.resize(file.len().max(start + bytes.len()), 0);
        file[start..][..bytes.len()].copy_from_slice(bytes);
    }

    fn read(&mut self, file: usize, start: u64, out: &mut [u8]) {
        let file = &self.0.borrow()[if file == 0 { self.1 } else { file }];
        out.copy_from_slice(&file[start as usize..][..out.len()]);
    }
}

/// One column of text, which truly sorts by its bytes.
struct Text(KeyFormat);

impl Text {
    fn new(is_guessed_right: bool) -> Self {
        let guess = if is_guessed_right { Guess::Bytes { is_exact: false } } else { Guess::Enum };
        let (is_by_value, is_descending, has_nulls_first) = Default::default();
        let field = KeyField {
            length: -1,
            align: 4,
            is_by_value,
            is_packable: true,
            is_descending,
            has_nulls_first,
            guess,
        };
        Self(KeyFormat(vec![field]))
    }

    fn key<'t>(&self, tuple: IndexTuple<'t>) -> &'t [u8] {
        &self.0.values(tuple).next().flatten().unwrap()[1..]
    }
}

impl TupleOrder for Text {
    fn format(&self) -> &KeyFormat {
        &self.0
    }

    fn compare(&self, ours: IndexTuple<'_>, other: IndexTuple<'_>) -> Ordering {
        self.key(ours).cmp(self.key(other))
    }

    fn with_abbreviations(
        &self,
        _: usize,
        work: impl FnOnce(&dyn Fn(IndexTuple<'_>) -> u64),
    ) -> bool {
        work(&|tuple| self.key(tuple)[0].into());
        true
    }
}

impl Index for Text {
    fn truncate(&self, _: IndexTuple<'_>, first_right: IndexTuple<'_>, out: &mut Vec<u8>) {
        out.extend(first_right.part(0..1, &mut Vec::new()).0);
    }

    fn have_same_image(&self, a: IndexTuple<'_>, b: IndexTuple<'_>) -> bool {
        self.key(a) == self.key(b)
    }

    fn refuse_size(&self, _: IndexTuple<'_>) -> ! {
        unreachable!("no key is long")
    }

    fn refuse_duplicate(&self, tuple: IndexTuple<'_>) -> ! {
        std::panic::resume_unwind(Box::new(self.key(tuple).to_vec()))
    }
}

/// A key, its row, and whether that is dead.
type Entry = (Vec<u8>, HeapTid, bool);

/// The entries that the leaves hold, from left to right.
fn build(
    entries: &[Entry],
    is_unique: bool,
    processes: usize,
    is_guessed_right: bool,
) -> Vec<(Vec<u8>, HeapTid)> {
    let (index, disk) = (Text::new(true), Rc::default());
    let options = Options {
        key_columns: 1,
        is_unique,
        has_distinct_nulls: true,
        deduplicates: !is_unique,
        fill_percent: 90,
        has_versions: false,
    };
    let mut sorters = Vec::from_iter((0..processes).map(|process| {
        let (tuples, files) =
            (Tuples::new(Text::new(is_guessed_right)), Disk(Rc::clone(&disk), process));
        Sorter::new(tuples, files, &index, options, 0, Team::ALONE)
    }));
    let mut size = 0;
    for (number, (key, tid, is_dead)) in entries.iter().enumerate() {
        let value = [&[(key.len() as u8 + 1) << 1 | 1], &key[..]].concat();
        let write =
            |text: &Text, out: &mut _| assert!(text.0.write_tuple(&[false], |_, _| &value, out));
        sorters[number / 100 % processes]
            .push(|tuples| size += tuples.push(Row::new(*tid, *is_dead).0, write));
    }
    let mut leader = sorters.remove(0);
    if processes > 1 {
        leader.end_part(processes);
    }
    for (mut worker, file) in sorters.into_iter().zip(1..) {
        worker.end_part(processes);
        leader.import(file, worker.export());
    }
    leader.prepare();
    let mut pages = BTreeMap::new();
    let mut write =
        |page: &[u8; PAGE_SIZE], block, _| assert!(pages.insert(block, *page).is_none());
    let mut loader = Loader::new(&index, options, &mut write);
    leader.drain(|slice| loader.add(slice));
    let (mut block, level) = loader.finish();
    assert!(disk.borrow().iter().map(Vec::len).sum::<usize>() <= size + size / 100 + 200);
    assert!(pages.keys().copied().eq(1..=pages.len() as u32));
    for _ in 0..level {
        let page = LeafPage(&pages[&block]);
        block = page.tuple(page.offsets().start).downlink();
    }
    let mut read = Vec::new();
    while let Some(page) = pages.get(&block).map(LeafPage) {
        for tuple in page.offsets().map(|offset| page.tuple(offset)) {
            read.extend(tuple.heap_tids().map(|tid| (index.key(tuple).to_vec(), tid)));
        }
        block = Opaque::of(page.0).next;
    }
    read
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded_cases() })]

    #[test]
    fn the_leaves_hold_every_entry_in_order_or_a_duplicate_is_found(
        count in prop::sample::select(&[0, 1, 3000, 12_000, 50_000u32]),
        keys in prop::sample::select(&[1, 500, u32::MAX]),
        multiplier in prop::sample::select(&[1, 0x9E37_79B9u32]),
        live_every in prop::sample::select(&[1, 7001, 30_000]),
        processes in 1..=3usize,
        is_unique: bool,
        is_guessed_right: bool,
    ) {
        let entry = |n: u32| {
            let (key, place) = (n.wrapping_mul(multiplier) % keys, (n + count / 3) % count);
            let text = format!("{key:010}{}", "x".repeat(key as usize % 90)).into_bytes();
            (text, HeapTid::new(place / 200, ((place % 200) ^ 1) as u16 + 1), !n.is_multiple_of(live_every))
        };
        let mut entries = Vec::from_iter((0..count).map(entry));
        let built = catch_unwind(AssertUnwindSafe(|| build(&entries, is_unique, processes, is_guessed_right)));
        entries.sort();
        let live = Vec::from_iter(entries.iter().filter(|it| !it.2).map(|it| &it.0));
        let mut duplicates = live.windows(2).filter(|pair| is_unique && pair[0] == pair[1]);
        match built {
            Ok(read) => {
                prop_assert!(duplicates.next().is_none());
                prop_assert!(read.iter().map(|it| (&it.0, it.1)).eq(entries.iter().map(|it| (&it.0, it.1))));
            }
            Err(key) => prop_assert!(duplicates.any(|pair| key.downcast_ref() == Some(pair[0]))),
        }
    }
}
