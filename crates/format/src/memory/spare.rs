//! The system's allocator, with a little memory set aside for when that has none.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

const BLOCK_SIZE: usize = 64;
/// Enough to finish a flush or a merge, and to raise the error. Its pages are untouched until then.
const BLOCKS: usize = 8192;

#[repr(align(64))]
struct Blocks(UnsafeCell<[[u8; BLOCK_SIZE]; BLOCKS]>);

// SAFETY: `IS_TAKEN` gives each block to one owner at a time.
unsafe impl Sync for Blocks {}

static SPARE: Blocks = Blocks(UnsafeCell::new([[0; BLOCK_SIZE]; BLOCKS]));
static IS_TAKEN: Mutex<[bool; BLOCKS]> = Mutex::new([false; BLOCKS]);
static WAS_USED: AtomicBool = AtomicBool::new(false);

/// Whether any spare memory has been taken since the last call.
pub fn was_used() -> bool {
    WAS_USED.load(Relaxed) && WAS_USED.swap(false, Relaxed)
}

#[cold]
fn take(layout: Layout) -> *mut u8 {
    let count = layout.size().div_ceil(BLOCK_SIZE);
    let is_taken = &mut IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
    let first = is_taken.windows(count).position(|blocks| !blocks.contains(&true));
    first.filter(|_| layout.align() <= BLOCK_SIZE).map_or(null_mut(), |first| {
        is_taken[first..][..count].fill(true);
        WAS_USED.store(true, Relaxed);
        SPARE.0.get().cast::<u8>().wrapping_add(first * BLOCK_SIZE)
    })
}

/// The number of its first block, if the memory is from `SPARE`.
#[inline]
fn place_of(memory: *mut u8) -> Option<usize> {
    Some(memory.addr().wrapping_sub(SPARE.0.get().addr()) / BLOCK_SIZE).filter(|&at| at < BLOCKS)
}

pub struct WithSpare;

// SAFETY: each request is the system's, or gets blocks that nobody else has, and that are large
// enough and aligned. The address tells which of the two takes it back.
unsafe impl GlobalAlloc for WithSpare {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is valid, as our caller promises.
        let memory = unsafe { System.alloc(layout) };
        if memory.is_null() { take(layout) } else { memory }
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        match place_of(memory) {
            // SAFETY: the system gave it out, with this layout.
            None => unsafe { System.dealloc(memory, layout) },
            Some(first) => {
                let is_taken = &mut IS_TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
                is_taken[first..][..layout.size().div_ceil(BLOCK_SIZE)].fill(false);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: our caller promises that the memory has this layout, and that the new size is
        // valid. A request that fails leaves the memory as it was.
        unsafe {
            if place_of(memory).is_none()
                && let grown = System.realloc(memory, layout, size)
                && !grown.is_null()
            {
                return grown;
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(memory, layout.size().min(size));
                self.dealloc(memory, layout);
            }
            moved
        }
    }
}

/// Whether the system would give the process so much more. `malloc` would keep what it was given.
pub fn could_map(size: usize) -> bool {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: the mapping is new, and is removed unused.
    unsafe {
        let memory = libc::mmap(null_mut(), size, access, kind, -1, 0);
        memory != libc::MAP_FAILED && libc::munmap(memory, size) == 0
    }
}

/// Has `malloc` return the pages that it holds free. It would keep up to 64 MB for the next request.
pub fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
