//! Lists that the libraries of one process share, in whichever order they are loaded.

use std::cell::{Cell, UnsafeCell};
use std::ffi::CStr;
use std::mem::MaybeUninit;

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use pgrx::pg_sys;

use crate::pg::Error;

const CAPACITY: usize = 63;

/// It only grows, and its items never move. One of zeros follows the last.
#[repr(C)]
pub struct SharedList<T> {
    len: Cell<usize>,
    items: [UnsafeCell<MaybeUninit<T>>; CAPACITY + 1],
}

impl<T> SharedList<T> {
    /// # Safety
    /// Every library uses this name for a list of the same `T`, with C's layout.
    pub unsafe fn named(name: &CStr) -> &'static Self {
        // SAFETY: the variable starts as null. Zeros are an empty list, which is never freed.
        unsafe {
            let variable = pg_sys::find_rendezvous_variable(name.as_ptr());
            if (*variable).is_null() {
                *variable =
                    pg_sys::MemoryContextAllocZero(pg_sys::TopMemoryContext, size_of::<Self>());
            }
            &*(*variable).cast()
        }
    }

    pub fn push(&self, item: T) {
        if self.len.get() == CAPACITY {
            Error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "too many writers are registered").raise();
        }
        // SAFETY: no reference reaches past `len`.
        unsafe { (*self.items[self.len.get()].get()).write(item) };
        self.len.set(self.len.get() + 1);
    }

    pub fn iter(&self) -> std::slice::Iter<'_, T> {
        // SAFETY: so many have been written, and are never written again.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len.get()) }.iter()
    }

    pub fn as_ptr(&self) -> *const T {
        self.items.as_ptr().cast()
    }
}
