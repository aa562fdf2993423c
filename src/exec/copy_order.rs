//! The order in which stock's COPY stores a partitioned table's rows, and queues their triggers.
//!
//! It collects a batch over all partitions, and then stores one partition's rows after another's.
//! Triggers and logical decoding can tell, so we follow its batches on paper.

use std::collections::VecDeque;

/// From `copyfrom.c`.
const MAX_BUFFERED_TUPLES: usize = 1000;
const MAX_BUFFERED_BYTES: usize = 65535;
const MAX_PARTITION_BUFFERS: usize = 32;

/// Partitions go by the numbers of their leaves.
#[derive(Default)]
pub struct CopyOrder {
    /// Those that have a buffer, oldest first.
    buffers: VecDeque<u32>,
    /// By partition: if it has a buffer, how many of its rows have triggers.
    waiting: Vec<Option<usize>>,
    latest: Option<u32>,
    rows: usize,
    bytes: usize,
}

impl CopyOrder {
    #[inline]
    pub fn add_row(&mut self, leaf: usize, has_triggers: bool) {
        if self.waiting.len() <= leaf {
            self.waiting.resize(leaf + 1, None);
        }
        *self.waiting[leaf].get_or_insert_with(|| {
            self.buffers.push_back(leaf as u32);
            0
        }) += usize::from(has_triggers);
        self.latest = Some(leaf as u32);
    }

    /// Counts the latest row's line. Returns whether that fills the batch.
    #[inline]
    pub fn add_line(&mut self, length: usize) -> bool {
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + length);
        self.rows >= MAX_BUFFERED_TUPLES || self.bytes >= MAX_BUFFERED_BYTES
    }

    /// Returns the batch's partitions in order, each with how many of its rows have triggers. Unless
    /// it is full, the current row is not among them.
    pub fn end_batch(&mut self, is_full: bool) -> Vec<(u32, usize)> {
        let take = |&leaf: &u32| (leaf, self.waiting[leaf as usize].replace(0).unwrap_or(0));
        let order = self.buffers.iter().map(take).collect();
        while self.buffers.len() > MAX_PARTITION_BUFFERS
            && let Some(oldest) = self.buffers.pop_front()
        {
            if is_full && Some(oldest) == self.latest {
                self.buffers.push_back(oldest);
            } else {
                self.waiting[oldest as usize] = None;
            }
        }
        (self.rows, self.bytes) = (0, 0);
        order
    }
}
