//! The `multi` writer.

use super::{Batch, Target, Writer};
use crate::pg::Slot;

/// As many rows as COPY buffers.
const MAX_ROWS: usize = 1000;

/// The writer that copies rows into slots and stores them with `table_multi_insert`. The table's
/// access method must accept heap tuple slots.
pub struct Multi(Option<Batch>);

impl Writer for Multi {
    fn begin(_: &Target<'_>) -> Self {
        Self(None)
    }

    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        let batch = self.0.get_or_insert_with(|| Batch::new(target));
        batch.push(row);
        if batch.memory() >= target.batch_size() {
            self.flush(target);
        } else if batch.len() == MAX_ROWS {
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
