//! The parts that need no server: `cargo bench -p bulkheap-format`.

use std::hint::black_box;

use bulkheap_format::bloom::{Filter, Probes};
use bulkheap_format::page::{
    Column, FillFactor, HeapTupleFields, Layout, PAGE_SIZE, RecordFlags, RowBuffer, Storage, Values,
};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const ROWS: usize = 10_000;
const INT: Column = Column { storage: Storage::ByValue(4), align: 4 };
const FLOAT: Column = Column { storage: Storage::ByValue(8), align: 8 };
const TEXT: Column = Column { storage: Storage::Varlena { packable: true }, align: 4 };

struct SampleRow {
    nulls: Vec<bool>,
    words: Vec<usize>,
}

impl Values for SampleRow {
    fn nulls(&self) -> &[bool] {
        &self.nulls
    }
    fn words(&self) -> &[usize] {
        &self.words
    }
    fn fixed(&self, _: usize) -> &[u8] {
        &[]
    }
    fn varlena(&self, _: usize) -> Option<&[u8]> {
        Some(b"\x90\0\0\0d41d8cd98f00b204e9800998ecf8427e")
    }
}

fn pages(criterion: &mut Criterion) {
    for (shape, columns) in
        [("narrow", vec![INT, FLOAT]), ("text", vec![INT, TEXT, FLOAT]), ("wide", vec![INT; 32])]
    {
        let row =
            SampleRow { nulls: vec![false; columns.len()], words: (0..columns.len()).collect() };
        let (layout, mut buffer) = (Layout::new(columns), RowBuffer::new(4 << 20, false));
        let encode = |buffer: &mut RowBuffer| {
            buffer.keep_last(0);
            (0..ROWS).for_each(|_| assert!(buffer.push_values(&layout, black_box(&row))));
        };
        let mut group = criterion.benchmark_group(shape);
        group.throughput(Throughput::Elements(ROWS as u64));
        group.bench_function("encode rows for WAL", |bencher| bencher.iter(|| encode(&mut buffer)));

        encode(&mut buffer);
        let page = &mut [0; PAGE_SIZE];
        group.bench_function("pack pages", |bencher| {
            bencher.iter(|| {
                let mut rows = buffer.rows();
                while let Some((run, rest)) = rows.split_page(FillFactor::new(100)) {
                    run.fill_page(page, 0, HeapTupleFields { transaction: 3, command: 0 })
                        .write(page, false);
                    let flags = RecordFlags { decodable: true, frozen: false };
                    black_box((&page, run.record_header(flags), run.record_data()));
                    rows = rest;
                }
            });
        });
    }
}

fn bloom(criterion: &mut Criterion) {
    let mut filter = Filter::new();
    criterion.bench_function("bloom/insert", |b| {
        b.iter(|| filter.insert(Probes::of(black_box(16_384))))
    });
    criterion.bench_function("bloom/test", |b| {
        b.iter(|| filter.may_contain(Probes::of(black_box(16_387))))
    });
    criterion
        .bench_function("bloom/list set bits", |b| b.iter(|| black_box(&filter).set_bits().last()));
}

criterion_group!(benches, pages, bloom);
criterion_main!(benches);
