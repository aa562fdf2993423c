//! Property tests that read pages and records back with a decoder of their own.

use proptest::prelude::*;

use super::*;

const FIELDS: HeapTupleFields = HeapTupleFields { transaction: 0x0102_0304, command: 7 };
const BLOCK: u32 = 0x0005_0009;

/// A value's payload, or `None` for a null.
type Cell = Option<Vec<u8>>;

struct TestRow {
    nulls: Vec<bool>,
    words: Vec<usize>,
    stored: Vec<Vec<u8>>,
}

impl TestRow {
    fn new(columns: &[Column], cells: &[Cell]) -> Self {
        let stored: Vec<Vec<u8>> = (columns.iter().zip(cells))
            .map(|(column, cell)| match (column.storage, cell.as_deref().unwrap_or_default()) {
                (Storage::Varlena { .. }, payload) => {
                    [&((payload.len() as u32 + 4) << 2).to_le_bytes(), payload].concat()
                }
                (_, payload) => payload.to_vec(),
            })
            .collect();
        // A datum's unused high bytes may hold anything.
        let word = |bytes: &Vec<u8>| bytes.iter().rev().fold(!0, |w, &b| w << 8 | usize::from(b));
        let words = stored.iter().map(word).collect();
        Self { nulls: cells.iter().map(Option::is_none).collect(), words, stored }
    }
}

impl Values for TestRow {
    fn nulls(&self) -> &[bool] {
        &self.nulls
    }
    fn words(&self) -> &[usize] {
        &self.words
    }
    fn fixed(&self, column: usize) -> &[u8] {
        &self.stored[column]
    }
    fn varlena(&self, column: usize) -> Option<&[u8]> {
        Some(&self.stored[column])
    }
}

fn column() -> impl Strategy<Value = Column> {
    let of = |storage, align| Column { storage, align };
    prop_oneof![
        prop::sample::select(&[1, 2, 4, 8]).prop_map(move |n| of(Storage::ByValue(n), n)),
        (1..70u16, prop::sample::select(&[1, 2, 4, 8]))
            .prop_map(move |(size, align)| of(Storage::Fixed(size), align)),
        (any::<bool>(), prop::sample::select(&[4, 8]))
            .prop_map(move |(packable, align)| of(Storage::Varlena { packable }, align)),
    ]
}

fn cell(column: &Column) -> impl Strategy<Value = Cell> + use<> {
    let sizes = match column.storage {
        Storage::ByValue(size) => usize::from(size)..=usize::from(size),
        Storage::Fixed(size) => usize::from(size)..=usize::from(size),
        Storage::Varlena { .. } => 0..=300,
    };
    let payload = (sizes, any::<u8>())
        .prop_map(|(size, first)| (0..size).map(|n| first.wrapping_add(n as u8)).collect());
    prop::option::weighted(0.9, payload)
}

fn table() -> impl Strategy<Value = (Vec<Column>, Vec<Vec<Cell>>)> {
    // Rows of few columns are often all by value, which is a path of its own.
    prop_oneof![prop::collection::vec(column(), 0..4), prop::collection::vec(column(), 0..20)]
        .prop_flat_map(|columns| {
            let row: Vec<_> = columns.iter().map(cell).collect();
            (Just(columns), prop::collection::vec(row, 1..320))
        })
}

fn u16_at(bytes: &[u8], at: usize) -> usize {
    u16::from_le_bytes([bytes[at], bytes[at + 1]]).into()
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap())
}

fn tuples_on(page: &[u8]) -> Vec<&[u8]> {
    (PAGE_HEADER_SIZE..u16_at(page, 12))
        .step_by(4)
        .map(|at| u32_at(page, at) as usize)
        .map(|pointer| &page[pointer & 0x7FFF..][..pointer >> 17])
        .collect()
}

/// Reads a tuple as `heap_deform_tuple` does, which relies on padding being zero.
fn deform(columns: &[Column], tuple: &[u8]) -> Vec<Cell> {
    let has_nulls = u16_at(tuple, 20) & 1 == 1;
    let mut at = usize::from(tuple[22]);
    let cells = (columns.iter().enumerate())
        .map(|(number, column)| {
            if has_nulls && tuple[23 + number / 8] >> (number % 8) & 1 == 0 {
                return None;
            }
            if !matches!(column.storage, Storage::Varlena { .. }) || tuple[at] == 0 {
                at = at.next_multiple_of(column.align.into());
            }
            let (header, size) = match column.storage {
                Storage::ByValue(size) => (0, size.into()),
                Storage::Fixed(size) => (0, size.into()),
                Storage::Varlena { .. } if tuple[at] & 1 == 1 => (1, usize::from(tuple[at] >> 1)),
                Storage::Varlena { .. } => (4, u32_at(tuple, at) as usize >> 2),
            };
            at += size;
            Some(tuple[at - size + header..at].to_vec())
        })
        .collect();
    assert_eq!(at, tuple.len());
    cells
}

/// Reads a record's rows as recovery does, each without its transaction fields and TID.
fn replay(header: [u8; 4], data: &[u8]) -> Vec<&[u8]> {
    let mut end = 0usize;
    let rows = (0..u16_at(&header, 2))
        .map(|_| {
            let start = end.next_multiple_of(2);
            end = start + 7 + u16_at(data, start);
            &data[start + 2..end]
        })
        .collect();
    assert_eq!(end, data.len(), "recovery rejects trailing bytes");
    rows
}

fn runs_of(mut rows: Rows<'_>, fill: FillFactor) -> Vec<Run<'_>> {
    std::iter::from_fn(|| {
        let run;
        (run, rows) = rows.split_page(fill)?;
        Some(run)
    })
    .collect()
}

fn page_of(run: Run<'_>) -> [u8; PAGE_SIZE] {
    let mut page = [0; PAGE_SIZE];
    run.fill_page(&mut page, BLOCK, FIELDS).write(&mut page, false);
    page
}

/// Buffers `rows`, and returns those that the buffer accepted.
fn buffer_of(columns: &[Column], rows: &[Vec<Cell>]) -> (RowBuffer, Vec<Vec<Cell>>) {
    let layout = Layout::new(columns.iter().copied());
    let mut buffer = RowBuffer::new(4096, false);
    let mut rows = rows.to_vec();
    rows.retain(|cells| buffer.push_values(&layout, &TestRow::new(columns, cells)));
    (buffer, rows)
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn pages_hold_every_row_in_order((columns, rows) in table(), percent in 10..=100usize) {
        let (buffer, accepted) = buffer_of(&columns, &rows);
        let mut read = Vec::new();
        for run in runs_of(buffer.rows(), FillFactor::new(percent)) {
            let page = page_of(run);
            for (tuple, offset) in tuples_on(&page).into_iter().zip(1..) {
                prop_assert_eq!([0, 4, 8].map(|at| u32_at(tuple, at)), [0x0102_0304, 0, 7]);
                prop_assert_eq!([12, 14, 16].map(|at| u16_at(tuple, at)), [5, 9, offset]);
                prop_assert!(offset <= MAX_TUPLES_PER_PAGE);
                read.push(deform(&columns, tuple));
            }
        }
        prop_assert_eq!(read, accepted);
    }

    #[test]
    fn a_record_replays_to_its_page((columns, rows) in table()) {
        let (buffer, _) = buffer_of(&columns, &rows);
        for run in runs_of(buffer.rows(), FillFactor::new(100)) {
            let page = page_of(run);
            let header = run.record_header(RecordFlags { decodable: true, frozen: false });
            let stored: Vec<_> = tuples_on(&page).iter().map(|t| &t[TUPLE_FIELDS_SIZE..]).collect();
            prop_assert_eq!(replay(header, run.record_data()), stored);
        }
    }

    #[test]
    fn a_page_ends_only_at_its_fill_factor((columns, rows) in table(), percent in 30..=100usize) {
        let (buffer, _) = buffer_of(&columns, &rows);
        let reserve = PAGE_SIZE * (100 - percent) / 100;
        for pair in runs_of(buffer.rows(), FillFactor::new(percent)).windows(2) {
            let page = page_of(pair[0]);
            let free = u16_at(&page, 14) - u16_at(&page, 12);
            let next = pair[1].rows().next().unwrap().tuple_size().next_multiple_of(8);
            prop_assert!((reserve..reserve + next + 4).contains(&free));
        }
    }

    #[test]
    fn a_copied_tuple_loses_only_its_history((columns, rows) in table()) {
        let (formed, _) = buffer_of(&columns, &rows);
        let layout = Layout::new(columns);
        let mut copied = RowBuffer::new(4096, false);
        let runs = runs_of(formed.rows(), FillFactor::new(100));
        for &run in &runs {
            for tuple in tuples_on(&page_of(run)) {
                let mut updated = tuple[TUPLE_FIELDS_SIZE..].to_vec();
                updated[1] |= 0xE0;
                updated[2] |= 0xF0;
                updated[3] = 0xF7;
                prop_assert!(copied.push_tuple(&layout, &updated));
            }
        }
        let copies = runs_of(copied.rows(), FillFactor::new(100));
        prop_assert!(runs.into_iter().map(page_of).eq(copies.into_iter().map(page_of)));
    }
}

#[test]
fn the_toast_threshold_is_the_limit_only_where_toast_could_help() {
    let accepts = |storage, size| {
        let row = vec![Some(vec![1; size])];
        !buffer_of(&[Column { storage, align: 4 }], &[row]).1.is_empty()
    };
    let text = Storage::Varlena { packable: true };
    assert!(accepts(text, TOAST_THRESHOLD - 28));
    assert!(!accepts(text, TOAST_THRESHOLD - 27));
    assert!(!accepts(text, 100_000));
    assert!(accepts(Storage::Fixed(8136), MAX_TUPLE_SIZE - 24));
    assert!(!accepts(Storage::Fixed(8137), MAX_TUPLE_SIZE - 23));
}
