//! Memory contexts.

use std::ffi::CStr;

use pgrx::pg_sys::{self, MemoryContext};

use crate::pg::nodes;
use crate::pg::sys::raw::called_by_server;

/// A memory context that lives exactly as long as this value, whatever transactions do.
pub struct OwnedContext(MemoryContext);

impl OwnedContext {
    pub fn new(name: &'static CStr) -> Self {
        Self::with_blocks(name, 1024, 8192)
    }

    /// For work that [frees](Self::enter_briefly) all that it allocates, again and again.
    pub fn for_scratch(name: &'static CStr) -> Self {
        Self::with_blocks(name, 8192, 1 << 20)
    }

    fn with_blocks(name: &'static CStr, first: usize, largest: usize) -> Self {
        // SAFETY: the parent and the name last as long as the process.
        Self(unsafe {
            pg_sys::AllocSetContextCreateInternal(
                pg_sys::TopMemoryContext,
                name.as_ptr(),
                0,
                first,
                largest,
            )
        })
    }

    /// Runs `work` in it, and then empties it.
    ///
    /// # Safety
    /// Nothing in it is used afterwards.
    #[inline]
    pub unsafe fn enter_briefly<T>(&self, work: impl FnOnce() -> T) -> T {
        let result = self.enter(work);
        // SAFETY: the context is ours, and its memory is not in use.
        unsafe { reset_if_used(self.0) };
        result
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
