//! Code that was written against 0.1.0, beginning with its documented example.

#![allow(deprecated)]

use bulkheap::modify::{Batch, Load, Target, Totals, Writer};
use bulkheap::pg::{InsertOptions, Relation, Slot};

pub struct Tens(Batch);

impl Writer for Tens {
    fn begin(target: &Target<'_>) -> Self {
        Tens(Batch::new(target))
    }

    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        self.0.push(row);
        if self.0.len() == 10 {
            self.flush(target);
        }
    }

    fn flush(&mut self, target: &mut Target<'_>) {
        target.write_batch(&mut self.0);
    }

    fn memory(&self) -> usize {
        self.0.memory()
    }
}

pub fn load_all(table: Relation<'_>, rows: &mut [Slot<'_>]) -> Totals {
    let mut load = Load::begin::<Tens>(table, InsertOptions::current_command());
    for row in rows {
        load.insert(table, row, None);
    }
    load.end(table, None)
}

const _: bulkheap::page::Stamp = bulkheap::page::Stamp { transaction: 3, command: 0 };
const _: () = assert!(bulkheap::page::TUPLE_STAMP_SIZE == 18);
const _: Totals = Totals { rows: 0, single_rows: 0, pages: 0, flushes: 0 };
