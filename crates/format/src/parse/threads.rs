//! Threads that parse a COPY's input ahead of the reader.
//!
//! They get a second copy of the bytes, and never call the server. The server still reads and checks
//! all the input, so the threads change nothing but how soon a row is ready.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use super::{Chunk, ChunkParser, ParsedRow, Run};
use crate::memory::can_spare;
use crate::team::{STACK_SIZE, without_signals};

/// Those in flight, over all threads. They bridge the time that a thread waits for a core, and keep
/// it at work while the backend waits for a WAL segment's sync.
const CHUNKS: std::ops::RangeInclusive<usize> = 8..=32;
/// With so much memory for each, more chunks are of more use than larger ones.
const AMPLE_MEMORY: usize = 384 * 1024;
/// Beyond this a chunk falls out of the processor's cache, and below that it is not worth a signal.
const CHUNK_MEMORY: std::ops::RangeInclusive<usize> = 16 * 1024..=512 * 1024;
/// With no chunk in flight, so much is parsed by the reader before we look for more.
const PAUSE: u64 = 4096;

/// Where input can be seen before the server has read it.
pub enum Preview {
    /// With its size.
    File(Arc<File>, u64),
    Client,
}

/// The input, as far as the server has got.
pub trait Input {
    /// Where in the whole input the next row starts.
    fn position(&self) -> u64;

    /// Copies a client's input from `start`, which is not before that, if `size` bytes have arrived.
    fn preview_messages(&self, start: u64, size: usize, to: &mut Vec<u8>) -> Option<()>;
}

struct Thread {
    jobs: Sender<Chunk>,
    results: Receiver<Chunk>,
    handle: JoinHandle<()>,
}

pub struct Threads<I> {
    copy: I,
    preview: Preview,
    /// They take the chunks in turn.
    threads: Vec<Thread>,
    sent: usize,
    received: usize,
    idle: Vec<Chunk>,
    current: Chunk,
    /// The position at which to look for the next.
    current_end: u64,
    next_start: u64,
    /// How much input the next chunk gets. It follows what the last ones had room for.
    stride: usize,
    chunks: usize,
    chunk_memory: usize,
    memory: usize,
}

impl Thread {
    fn start(mut parser: ChunkParser, preview: &Preview) -> Option<Self> {
        let ((jobs, inbox), (outbox, results)) = (channel::<Chunk>(), channel());
        let file = if let Preview::File(file, _) = preview { Some(file.clone()) } else { None };
        let work = move || {
            for mut chunk in inbox {
                if let Some(file) = &file {
                    // A failure is for the server to report, when it comes to these bytes.
                    let size = file.read_at(&mut chunk.text, chunk.starts.start - 1).unwrap_or(0);
                    chunk.text.truncate(size);
                }
                chunk.parse(&mut parser);
                if outbox.send(chunk).is_err() {
                    break;
                }
            }
        };
        let builder =
            std::thread::Builder::new().name("bulkheap parser".into()).stack_size(STACK_SIZE);
        let handle = without_signals(|| builder.spawn(work)).ok()?;
        Some(Self { jobs, results, handle })
    }
}

impl<I: Input> Threads<I> {
    /// Starts up to `count`, which use at most `memory` bytes. `None` if none can start.
    pub fn start(
        copy: I,
        preview: Preview,
        parser: ChunkParser,
        count: usize,
        memory: usize,
    ) -> Option<Self> {
        let chunks = (memory / AMPLE_MEMORY).clamp(*CHUNKS.start(), *CHUNKS.end());
        // The current chunk takes one more share of the memory, and a client's messages the rest.
        let shares = chunks + 1 + if let Preview::Client = preview { chunks / 2 } else { 0 };
        let chunk_memory = (memory / shares).min(*CHUNK_MEMORY.end());
        let count =
            if CHUNK_MEMORY.contains(&chunk_memory) && can_spare(2 * memory + count * STACK_SIZE) {
                count
            } else {
                0
            };
        let threads: Vec<_> =
            (0..count).map_while(|_| Thread::start(parser.clone(), &preview)).collect();
        let chunk = || Chunk::new(chunk_memory, parser.unlisted.len());
        (!threads.is_empty()).then(|| Self {
            copy,
            preview,
            threads,
            sent: 0,
            received: 0,
            idle: std::iter::repeat_with(chunk).take(chunks).collect(),
            current: chunk(),
            current_end: 0,
            next_start: 0,
            stride: Chunk::most_text(chunk_memory) / 2,
            chunks,
            chunk_memory,
            memory: chunk_memory * shares,
        })
    }

    pub fn count(&self) -> usize {
        self.threads.len()
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    /// The row that `input` starts with, if a thread has parsed it. `input` is what the server has
    /// ready.
    #[inline(always)]
    pub fn row_at(&mut self, input: &[u8]) -> Option<ParsedRow<'_>> {
        let position = self.catch_up();
        self.current.row_at(position, input)
    }

    /// The encoded rows that it starts with, if a thread has parsed the first.
    pub fn run_at(&mut self, input: &[u8]) -> Option<Run<'_>> {
        let position = self.catch_up();
        self.current.run_at(position, input)
    }

    /// Returns the reader's position.
    #[inline(always)]
    fn catch_up(&mut self) -> u64 {
        let position = self.copy.position();
        if position >= self.current_end {
            self.advance(position);
        }
        position
    }

    #[inline(never)]
    fn advance(&mut self, position: u64) {
        self.next_start = self.next_start.max(position + 1);
        while position >= self.current_end {
            while self.send_next().is_some() {}
            if self.received == self.sent {
                self.current_end = position + PAUSE;
                return;
            }
            let results = &self.threads[self.received % self.threads.len()].results;
            let chunk = results.try_recv().or_else(|_| {
                // The threads are the slower side, so the reader keeps some later input for itself.
                self.next_start += self.stride as u64 / 2;
                results.recv()
            });
            let chunk = chunk.expect("a thread that parses COPY's input has failed");
            self.received += 1;
            self.current_end = chunk.starts.end;
            let size = (chunk.starts.end - chunk.starts.start) as usize;
            self.stride = match chunk.is_cut_short {
                true => self.stride.min(size * 3 / 4).max(PAUSE as usize / 4),
                false => self.stride + self.stride / 256 + 1,
            };
            self.idle.push(std::mem::replace(&mut self.current, chunk));
        }
    }

    /// `None` if every chunk is in flight, or the input has no more for now.
    fn send_next(&mut self) -> Option<()> {
        let most = Chunk::most_text(self.chunk_memory);
        // What is left is for the end of the last row.
        self.stride = self.stride.min(most * 7 / 8);
        let (start, wanted, chunk) = (self.next_start, self.stride * 8 / 7, self.idle.last_mut()?);
        match self.preview {
            Preview::File(_, size) => (start < size).then(|| chunk.text.resize(wanted, 0))?,
            Preview::Client if start - self.copy.position() > (self.chunks * most) as u64 => {
                return None;
            }
            Preview::Client => self.copy.preview_messages(start - 1, wanted, &mut chunk.text)?,
        }
        self.next_start += self.stride as u64;
        chunk.starts = start..self.next_start;
        // If the thread has failed, waiting for the result says so.
        _ = self.threads[self.sent % self.threads.len()].jobs.send(self.idle.pop()?);
        self.sent += 1;
        Some(())
    }
}

impl<I> Drop for Threads<I> {
    fn drop(&mut self) {
        for Thread { jobs, results, handle } in self.threads.drain(..) {
            drop((jobs, results));
            _ = handle.join();
        }
    }
}
