//! An extension with a table access method, and a writer that gives it ten rows at a time.

mod access_method;

use bulkheap::modify::{self, Batch, Target, Writer};
use bulkheap::pg::Slot;

pgrx::pg_module_magic!();

#[pgrx::pg_guard]
extern "C-unwind" fn _PG_init() {
    modify::register_for::<Tens>(c"tens", c"tens");
    // It needs only `table_multi_insert`, so heap tables can have it too.
    modify::register::<Tens>(c"tens");
}

struct Tens(Option<Batch>);

impl Writer for Tens {
    fn begin(_: &Target<'_>) -> Self {
        Self(None)
    }

    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        let batch = self.0.get_or_insert_with(|| Batch::new(target));
        batch.push(row);
        if batch.len() == 10 {
            target.write_batch(batch);
        }
    }

    fn flush(&mut self, target: &mut Target<'_>) {
        if let Some(mut batch) = self.0.take() {
            target.write_batch(&mut batch);
        }
    }

    fn memory(&self) -> usize {
        self.0.as_ref().map_or(0, Batch::memory)
    }
}
