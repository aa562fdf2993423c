//! Running out of memory as the server does: with error 53200, and never by aborting the process,
//! which would restart the cluster.
//!
//! An allocation whose size follows the input goes through this module, and may fail. Any other is
//! small, and `spare` serves it when the system will not. Whatever could be stored sooner asks its
//! [`Headroom`] first, so that a load gets slower before it fails.

#[allow(unsafe_code)]
mod spare;

use std::collections::VecDeque;
use std::sync::OnceLock;

use bitvec::vec::BitVec;
pub use spare::{WithSpare, give_back};

static RAISE: OnceLock<fn(usize) -> !> = OnceLock::new();

/// Sets the function that raises the error for a request of so many bytes. Without one, it is a panic.
pub fn on_failure(raise: fn(usize) -> !) {
    RAISE.get_or_init(|| raise);
}

/// Raises the error if the request has failed, or if any has had to use the spare memory.
pub fn fail_unless(has_succeeded: bool, size: usize) {
    if spare::was_used() || !has_succeeded {
        RAISE.get().map_or_else(|| panic!("out of memory"), |raise| raise(size))
    }
}

/// Makes room for just so many more items.
#[cold]
pub fn reserve<T>(items: &mut Vec<T>, more: usize) {
    fail_unless(items.try_reserve_exact(more).is_ok(), (items.len() + more) * size_of::<T>());
}

pub fn with_capacity<T>(capacity: usize) -> Vec<T> {
    let mut items = Vec::new();
    reserve(&mut items, capacity);
    items
}

pub fn resize<T: Clone>(items: &mut Vec<T>, length: usize, value: T) {
    if length > items.capacity() {
        reserve(items, length - items.len());
    }
    items.resize(length, value);
}

pub fn filled<T: Clone>(value: T, length: usize) -> Vec<T> {
    let mut items = Vec::new();
    resize(&mut items, length, value);
    items
}

pub fn bits(value: bool, length: usize) -> BitVec {
    let words = filled(if value { usize::MAX } else { 0 }, length.div_ceil(usize::BITS as usize));
    let mut bits = BitVec::from_vec(words);
    bits.truncate(length);
    bits
}

/// An eighth, since a doubling would take as much memory again as a merge may use.
fn growth(length: usize) -> usize {
    length / 8 + 32
}

#[inline(always)]
pub fn push<T>(items: &mut Vec<T>, item: T) {
    if items.len() == items.capacity() {
        reserve(items, growth(items.len()));
    }
    items.push(item);
}

/// For code that must not fail. It leaves room for a few small pushes after it.
#[inline]
pub fn try_push<T>(items: &mut Vec<T>, item: T) -> bool {
    items.try_reserve(8).map(|()| items.push(item)).is_ok()
}

/// For code that must not fail. It leaves room for so many items.
#[inline]
pub fn try_empty<T>(items: &mut Vec<T>, room: usize) -> Option<()> {
    items.clear();
    items.try_reserve(room).ok()
}

#[inline]
pub fn extend<T: Copy>(items: &mut Vec<T>, more: &[T]) {
    if items.len() + more.len() > items.capacity() {
        reserve(items, more.len() + growth(items.len()));
    }
    items.extend_from_slice(more);
}

#[inline(always)]
pub fn push_back<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == queue.capacity() {
        let more = growth(queue.len());
        fail_unless(queue.try_reserve_exact(more).is_ok(), (queue.len() + more) * size_of::<T>());
    }
    queue.push_back(item);
}

/// Whether the process could take so many more bytes, and still leave the server some.
pub fn can_spare(size: usize) -> bool {
    const LEFT_FOR_SERVER: usize = 4 << 20;
    spare::could_map(size + LEFT_FOR_SERVER)
}

/// How far something that grows is known to be able to.
#[derive(Default)]
pub struct Headroom(usize);

impl Headroom {
    /// No question is asked for less, which stock's own buffers would take too.
    const STEP: usize = 1 << 20;

    /// Whether it may go on growing from `size` bytes. Storing it can take twice that on top.
    #[inline]
    pub fn allows(&mut self, size: usize) -> bool {
        size < self.0 + Self::STEP || self.ask(size)
    }

    #[cold]
    fn ask(&mut self, size: usize) -> bool {
        let is_allowed = can_spare(2 * size + Self::STEP);
        self.0 = if is_allowed { size } else { 0 };
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_fails_is_an_error() {
        let failure = std::panic::catch_unwind(|| filled(0u8, 1 << 60)).unwrap_err();
        assert_eq!(failure.downcast_ref(), Some(&"out of memory"));
    }

    #[test]
    fn headroom_ends_where_the_system_refuses() {
        let mut headroom = Headroom::default();
        assert!(headroom.allows(8 << 20));
        assert!(!headroom.allows(1 << 60));
    }
}
