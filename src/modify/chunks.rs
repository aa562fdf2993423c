//! The TOAST chunks of the rows that wait in a `pages` writer.

use super::Target;
use super::appending::{Appender, Placed};
use crate::index::{Spool, Timing};
use crate::page::{Chunk, Layout, RowBuffer};

use crate::pg::{Oid, Relation, Tid, open};

pub(super) struct Chunks {
    layout: Layout,
    buffer: RowBuffer,
    keys: Vec<[u32; 2]>,
}

impl Chunks {
    pub fn new(target: &Target<'_>) -> Self {
        let buffer = RowBuffer::new(target.batch_size(), target.options().is_frozen());
        Self { layout: Chunk::layout(), buffer, keys: Vec::new() }
    }

    pub fn memory(&self) -> usize {
        self.buffer.memory() + self.keys.capacity() * size_of::<[u32; 2]>()
    }

    /// Returns whether any have been stored, in which case all waiting rows must follow at once.
    pub fn push(&mut self, target: &Target<'_>, id: Oid, value: &[u8]) -> bool {
        let mut has_stored = false;
        for chunk in Chunk::all_of(id.to_u32(), value) {
            chunk.add_to(&mut self.buffer, &self.layout);
            self.keys.push(chunk.key);
            if self.buffer.is_full() {
                self.store(target);
                has_stored = true;
            }
        }
        has_stored
    }

    pub fn store(&mut self, target: &Target<'_>) {
        if self.buffer.rows().size() > 0 {
            target.load.binding.check_subtransaction();
            let toast = target.table.toast_table().expect("a row has been given pointers into it");
            open::for_writing(toast, |table| self.store_in(table, target));
        }
    }

    fn store_in(&mut self, table: Relation<'_>, target: &Target<'_>) {
        let mut rows = self.buffer.rows();
        let mut appender = Appender::new(table, target.options(), &target.load.resources);
        // Heap finds any free space. Only its record tells a decoder not to stream half a row.
        while rows.size() > 0 {
            pgrx::check_for_interrupts!();
            let (block, rest) = appender.insert_first(rows);
            rows = appender.add_to_page(block, rest, false);
            let wanted = rows.first().map_or(0, |next| next.tuple_size());
            if !(target.options().reuses_free_space() && table.has_recorded_room(wanted)) {
                break;
            }
        }
        appender.append_all(rows, false);
        let tids: Vec<_> = appender.placed.iter().flat_map(Placed::tids).collect();
        add_entries(table, &self.keys, &tids);

        self.keys.clear();
        self.buffer.keep_last(0);
    }
}

fn add_entries(table: Relation<'_>, keys: &[[u32; 2]], tids: &[Tid]) {
    assert_eq!(keys.len(), tids.len(), "a chunk was not stored");
    // REINDEX can add a second index.
    table.with_indexes(|indexes| {
        let mut spool = Spool::new(indexes, |_| Timing::Merged);
        let indexes: Vec<_> = spool.indexes().collect();
        for (&key, &tid) in keys.iter().zip(tids) {
            for (number, (index, _)) in indexes.iter().enumerate() {
                index.with_chunk_values(key, |values| {
                    if spool.push_entry(number, values, tid).is_none() {
                        values.insert_unique(table, tid);
                    }
                });
            }
        }
        spool.merge_entries();
    });
}
