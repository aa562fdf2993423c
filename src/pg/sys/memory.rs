//! Memory contexts.

use std::ffi::CStr;

use pgrx::pg_sys::{self, MemoryContext};

use crate::pg::nodes;
use crate::pg::sys::raw::called_by_server;

/// A memory context that lives exactly as long as this value, whatever transactions do.
pub struct OwnedContext(MemoryContext);

impl OwnedContext {
    pub fn new(name: &'static CStr) -> Self {
        const FIRST_BLOCK: usize = 1024;
        const LARGEST_BLOCK: usize = 8192;
        // SAFETY: the parent and the name last as long as the process.
        Self(unsafe {
            let (parent, name) = (pg_sys::TopMemoryContext, name.as_ptr());
            pg_sys::AllocSetContextCreateInternal(parent, name, 0, FIRST_BLOCK, LARGEST_BLOCK)
        })
    }

    /// Runs `work` with this as the current context.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the context is ours and outlives the call.
        unsafe { within(self.0, work) }
    }

    /// Bytes taken from the operating system.
    pub fn size(&self) -> usize {
        // SAFETY: the context is alive.
        unsafe { (*self.0).mem_allocated }
    }

    /// The size with the contexts below it.
    pub fn total_size(&self) -> usize {
        // SAFETY: the context is alive.
        unsafe { pg_sys::MemoryContextMemAllocated(self.0, true) }
    }
}

impl Drop for OwnedContext {
    fn drop(&mut self) {
        // SAFETY: nothing else deletes it, and `enter` has left it.
        unsafe { pg_sys::MemoryContextDelete(self.0) }
    }
}

/// `MemoryContextReset`, with no call for a context that holds nothing.
///
/// # Safety
/// Nothing in it is in use.
#[inline(always)]
pub unsafe fn reset_if_used(context: MemoryContext) {
    // SAFETY: the context is alive, and nothing in it is in use.
    unsafe {
        if !(*context).isReset || !(*context).firstchild.is_null() {
            pg_sys::MemoryContextReset(context);
        }
    }
}

/// Runs `work` with `context` as the current context.
///
/// # Safety
/// `context` and the present one both outlive the call.
#[inline(always)]
pub unsafe fn within<T>(context: MemoryContext, work: impl FnOnce() -> T) -> T {
    // SAFETY: the context outlives the call.
    let previous = unsafe { pg_sys::MemoryContextSwitchTo(context) };
    let _restore = scopeguard::guard(previous, |previous| {
        // SAFETY: the previous context outlives the call too.
        unsafe { pg_sys::CurrentMemoryContext = previous }
    });
    work()
}

/// Runs `then` just before the context is reset or deleted.
///
/// # Safety
/// The context is alive, and what `then` refers to lasts as long.
pub unsafe fn on_reset<F: FnOnce()>(context: MemoryContext, then: F) {
    unsafe extern "C-unwind" fn run<F: FnOnce()>(boxed: *mut std::ffi::c_void) {
        // SAFETY: a context calls each callback once.
        unsafe { called_by_server(|| Box::from_raw(boxed.cast::<F>())()) }
    }
    // SAFETY: the callback lives in the context that it is registered with.
    unsafe {
        let callback =
            within(context, || nodes::allocate(pg_sys::MemoryContextCallback::default()));
        (*callback).func = Some(run::<F>);
        (*callback).arg = Box::into_raw(Box::new(then)).cast();
        pg_sys::MemoryContextRegisterResetCallback(context, callback);
    }
}
