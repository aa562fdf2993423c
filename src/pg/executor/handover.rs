//! The shared memory in which workers hand their ranges' rows to the leader.
//!
//! Each worker has a few chunks. It fills one with the rows of one range, and the leader empties the
//! chunks in the order of their ranges. An error in any process ends them all.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use pgrx::pg_sys::{self, TupleTableSlot};

use crate::page::Rows;
use crate::pg::Slot;
use crate::pg::executor::ranges::{Position, RangedPlan};
use crate::pg::sys::raw::guarded;

pub const CHUNKS_PER_WORKER: usize = 4;

/// Followed by the chunks.
#[derive(Default)]
struct Header {
    chunks: usize,
    chunk_size: usize,
    /// Where the next range starts.
    next: AtomicU64,
    range_blocks: AtomicU32,
    ended_workers: AtomicU32,
    changed: UnsafeCell<pg_sys::ConditionVariable>,
}

/// Followed by its pieces. It is its worker's until it is ready, and then the leader's.
#[derive(Default)]
#[repr(align(8))]
struct ChunkHeader {
    is_ready: AtomicBool,
    /// Some handle has it.
    is_taken: AtomicBool,
    contents: UnsafeCell<Contents>,
}

#[derive(Clone, Default)]
struct Contents {
    range: Range<Position>,
    /// `None` if the leader must read the range itself.
    size: Option<usize>,
}

/// Followed by so many bytes, up to a multiple of eight.
#[repr(C)]
struct PieceHeader {
    size: u32,
    /// How many encoded rows they are, or 0 for a minimal tuple.
    rows: u32,
}

/// Some rows of a range.
pub enum Piece<'a> {
    /// So many that have passed their checks.
    Encoded(Rows<'a>, u64),
    /// One as the query gave it.
    Row(Slot<'a>),
}

#[derive(Clone, Copy)]
pub struct Handover<'a> {
    header: *const Header,
    /// For the query's rows, as minimal tuples.
    slot: *mut TupleTableSlot,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> Handover<'a> {
    /// `chunk_size` is a multiple of eight.
    pub fn size_for(workers: usize, chunk_size: usize) -> usize {
        assert!(chunk_size.is_multiple_of(8));
        size_of::<Header>() + workers * CHUNKS_PER_WORKER * (size_of::<ChunkHeader>() + chunk_size)
    }

    /// # Safety
    /// `memory` is aligned, has the [size](Self::size_for) for these, and is not in use.
    pub(in crate::pg) unsafe fn initialize(
        memory: *mut u8,
        workers: usize,
        chunk_size: usize,
        next: Position,
    ) {
        let (header, chunks) = (memory.cast::<Header>(), workers * CHUNKS_PER_WORKER);
        // SAFETY: the memory has room for the header and every chunk, and nobody uses it yet.
        unsafe {
            let (next, range_blocks) = (next.into(), 1.into());
            header.write(Header { chunks, chunk_size, next, range_blocks, ..Header::default() });
            pg_sys::ConditionVariableInit((*header).changed.get());
            let handover = Self::from_raw(memory, std::ptr::null_mut());
            (0..chunks).for_each(|number| handover.place_of(number).write(ChunkHeader::default()));
        }
    }

    /// # Safety
    /// `memory` is initialized, and outlasts `'a` as `slot` does. Only the leader needs a slot.
    pub(in crate::pg) unsafe fn from_raw(memory: *mut u8, slot: *mut TupleTableSlot) -> Self {
        Self { header: memory.cast(), slot, lifetime: PhantomData }
    }

    fn header(self) -> &'a Header {
        // SAFETY: it is initialized, and only its atomic fields change.
        unsafe { &*self.header }
    }

    pub fn chunk_size(self) -> usize {
        self.header().chunk_size
    }

    fn place_of(self, number: usize) -> *mut ChunkHeader {
        assert!(number < self.header().chunks);
        let offset = number * (size_of::<ChunkHeader>() + self.chunk_size());
        self.header.wrapping_add(1).wrapping_byte_add(offset).cast_mut().cast()
    }

    fn is_ready(self, number: usize) -> bool {
        // SAFETY: the chunk is initialized, and the flag is atomic.
        unsafe { (*self.place_of(number)).is_ready.load(Acquire) }
    }

    fn set_ready(self, number: usize, is_ready: bool) {
        // SAFETY: the chunk is initialized, and its flags are atomic.
        let chunk = unsafe { &*self.place_of(number) };
        chunk.is_taken.store(false, Relaxed);
        chunk.is_ready.store(is_ready, Release);
        self.signal();
    }

    fn take(self, number: usize) -> usize {
        // SAFETY: the memory is initialized.
        assert!(!unsafe { &*self.place_of(number) }.is_taken.swap(true, Relaxed));
        number
    }

    fn signal(self) {
        // SAFETY: it is initialized.
        unsafe { pg_sys::ConditionVariableBroadcast(self.header().changed.get()) }
    }

    /// Asks again whenever a chunk changes hands, or a worker ends.
    pub fn wait_for<T>(self, mut find: impl FnMut() -> Option<T>) -> T {
        // SAFETY: it is initialized. The first call only joins the waiters, so no signal is lost.
        unsafe {
            loop {
                if let Some(found) = find() {
                    pg_sys::ConditionVariableCancelSleep();
                    return found;
                }
                pg_sys::ConditionVariableSleep(
                    self.header().changed.get(),
                    pg_sys::PG_WAIT_EXTENSION,
                );
            }
        }
    }

    /// Takes the next range that nobody has. `None` after the last.
    pub fn claim(self, plan: RangedPlan<'_>) -> Option<Range<Position>> {
        let Header { next, range_blocks, .. } = self.header();
        loop {
            let range = plan.range_from(next.load(Relaxed), range_blocks.load(Relaxed))?;
            if next.compare_exchange(range.start, range.end, Relaxed, Relaxed).is_ok() {
                return Some(range);
            }
        }
    }

    pub fn set_range_blocks(self, blocks: u32) {
        self.header().range_blocks.store(blocks.max(1), Relaxed);
    }

    /// For a worker that will claim no more.
    pub fn leave(self) {
        self.header().ended_workers.fetch_add(1, Release);
        self.signal();
    }

    pub fn ended_workers(self) -> usize {
        self.header().ended_workers.load(Acquire) as usize
    }

    pub fn ready_chunks(self) -> usize {
        (0..self.header().chunks).filter(|&number| self.is_ready(number)).count()
    }

    /// For the leader. The chunk of the range that starts there, if it is ready.
    pub fn chunk_at(self, start: Position) -> Option<ReadyChunk<'a>> {
        assert!(!self.slot.is_null());
        (0..self.header().chunks).filter(|&number| self.is_ready(number)).find_map(|number| {
            // SAFETY: its worker leaves a ready chunk alone.
            let contents = unsafe { &*(*self.place_of(number)).contents.get() };
            (contents.range.start == start).then(|| ReadyChunk {
                handover: self,
                number: self.take(number),
                contents: contents.clone(),
            })
        })
    }

    fn own_chunks(self) -> Range<usize> {
        let worker =
            crate::pg::intercept::write_node::worker_number().expect("only a worker has chunks");
        worker * CHUNKS_PER_WORKER..(worker + 1) * CHUNKS_PER_WORKER
    }

    /// For a worker that has no other open chunk.
    pub fn wait_for_empty_chunk(self) -> OpenChunk<'a> {
        let number = self.wait_for(|| self.own_chunks().find(|&number| !self.is_ready(number)));
        OpenChunk { handover: self, number: self.take(number), size: 0 }
    }

    /// For a worker. Waits until the leader has finished all its ranges.
    pub fn wait_for_leader(self) {
        self.wait_for(|| self.own_chunks().all(|number| !self.is_ready(number)).then_some(()));
    }
}

/// One that its worker is filling.
pub struct OpenChunk<'a> {
    handover: Handover<'a>,
    number: usize,
    size: usize,
}

impl OpenChunk<'_> {
    pub fn size(&self) -> usize {
        self.size
    }

    fn push(&mut self, bytes: &[u8], rows: u32) -> bool {
        let end = self.size + size_of::<PieceHeader>() + bytes.len().next_multiple_of(8);
        let fits = end <= self.handover.chunk_size();
        if fits {
            // SAFETY: the chunk is ours, and has the room.
            unsafe {
                let piece = self.handover.place_of(self.number).add(1).byte_add(self.size);
                let piece = piece.cast::<PieceHeader>();
                piece.write(PieceHeader { size: bytes.len() as u32, rows });
                piece.add(1).cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
            self.size = end;
        }
        fits
    }

    /// Returns false if there is no room, as the next does.
    pub fn push_encoded(&mut self, rows: Rows<'_>, count: u32) -> bool {
        count == 0 || self.push(rows.bytes(), count)
    }

    /// Takes a row of the query's.
    pub fn push_row(&mut self, row: &mut Slot<'_>) -> bool {
        let slot = row.as_ptr();
        // SAFETY: the slot holds a row, and the copy is ours to free.
        unsafe {
            let copy = crate::pg::sys::version::copy_minimal_tuple;
            let tuple = guarded(|| copy(slot));
            let fits =
                self.push(std::slice::from_raw_parts(tuple.cast(), (*tuple).t_len as usize), 0);
            pg_sys::pfree(tuple.cast());
            fits
        }
    }

    /// Unless it `is_whole`, the leader reads the range itself.
    pub fn hand_over(self, range: Range<Position>, is_whole: bool) {
        let contents = Contents { range, size: is_whole.then_some(self.size) };
        // SAFETY: the chunk is ours.
        unsafe { *(*self.handover.place_of(self.number)).contents.get() = contents };
        self.handover.set_ready(self.number, true);
    }
}

/// One that the leader has.
#[must_use]
pub struct ReadyChunk<'a> {
    handover: Handover<'a>,
    number: usize,
    contents: Contents,
}

impl ReadyChunk<'_> {
    pub fn range(&self) -> Range<Position> {
        self.contents.range.clone()
    }

    /// Visits its rows in their order. Returns false if the worker has left them to the leader.
    pub fn read(&self, mut visit: impl FnMut(Piece<'_>)) -> bool {
        let (Some(size), slot) = (self.contents.size, self.handover.slot) else { return false };
        // SAFETY: `OpenChunk::push` has written the pieces. The slot lets go of each tuple.
        unsafe {
            let mut piece = self.handover.place_of(self.number).add(1).cast::<PieceHeader>();
            let end = piece.byte_add(size);
            while piece < end {
                let (PieceHeader { size, rows }, bytes) = (piece.read(), piece.add(1));
                if rows > 0 {
                    let bytes = std::slice::from_raw_parts(bytes.cast(), size as usize);
                    visit(Piece::Encoded(Rows::new(bytes), rows.into()));
                } else {
                    visit(Piece::Row(Slot::from_raw(pg_sys::ExecStoreMinimalTuple(
                        bytes.cast(),
                        slot,
                        false,
                    ))));
                    super::expression::clear(slot);
                }
                piece = bytes.byte_add((size as usize).next_multiple_of(8));
            }
        }
        true
    }

    /// Gives it back to its worker.
    pub fn release(self) {
        self.handover.set_ready(self.number, false);
    }
}
