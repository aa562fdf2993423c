//! The TOAST chunks of the rows that wait in a `pages` writer.

use super::Target;
use super::appending::{Appender, Placed};
use crate::btree::{HeapTid, PackedKeys, with_packed};
use crate::merge::{merge_all, packed_keys};
use crate::page::{Chunk, Layout, RowBuffer};
use crate::pg::access::nbtree::Btree;
use crate::pg::{ImageTrials, Oid, OpenRelation, Relation, Tid};

pub(super) struct Chunks {
    layout: Layout,
    buffer: RowBuffer,
    keys: Vec<[u32; 2]>,
    images: ImageTrials,
}

impl Chunks {
    pub fn new(target: &Target<'_>) -> Self {
        let buffer = RowBuffer::new(target.batch_size(), target.options().is_frozen());
        Self { layout: Chunk::layout(), buffer, keys: Vec::new(), images: ImageTrials::default() }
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
        let mut rows = self.buffer.rows();
        if rows.size() == 0 {
            return;
        }
        target.load.binding.check_subtransaction();
        let toast = OpenRelation::for_writing(
            target.table.toast_table().expect("a row has been given pointers into it"),
        );
        let table = toast.get();
        let mut appender =
            Appender::new(table, target.options(), &target.load.resources, &self.images);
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
        toast.close();
        self.keys.clear();
        self.buffer.keep_last(0);
    }
}

fn add_entries(table: Relation<'_>, keys: &[[u32; 2]], tids: &[Tid]) {
    assert_eq!(keys.len(), tids.len(), "a chunk was not stored");
    table.for_each_toast_index(|index| {
        let Some((tree, mut packed)) =
            Btree::of(index, table).and_then(|tree| Some((tree, packed_keys(&tree)?)))
        else {
            return keys
                .iter()
                .zip(tids)
                .for_each(|(&key, &tid)| index.insert_chunk_entry(table, key, tid));
        };
        keys.iter().for_each(|key| packed.push(|column, _| Some(key[column].into())));
        packed.sort(|| {});
        let tids: Vec<_> = tids.iter().map(|tid| HeapTid::new(tid.block, tid.offset)).collect();
        with_packed!(&packed, entries => merge_all(&tree, entries, &tids));
    });
}
