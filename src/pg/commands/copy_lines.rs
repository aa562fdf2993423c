//! The line that an error in a COPY names.
//!
//! The server's own context callback still words it. We only show it the line that we have split
//! ourselves, or that of an earlier row whose index entries or triggers are due.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::slice;

use pgrx::pg_sys;

use super::copy_state::CopyFromState;
use crate::memory;
use crate::pg::sys::raw;

/// The server shows 100 bytes of a line, and looks at the character after them.
const SHOWN: usize = 107;

/// The start of a line, with a zero after it.
type Excerpt = [u8; SHOWN + 1];

pub struct ErrorContext<'a> {
    copy: CopyFromState<'a>,
    /// Whether the server would store each row at once, and so still have its text.
    shows_text: bool,
    /// The text of the current line, unless the server has read that.
    current: Cell<Option<NonNull<[u8]>>>,
    /// The number of the earlier line that is being worked on.
    earlier: Cell<Option<u64>>,
    earlier_text: Cell<Option<Excerpt>>,
}

impl<'a> ErrorContext<'a> {
    /// Runs `work` with this in place of the server's context, which is the innermost.
    pub fn around<T>(copy: CopyFromState<'a>, work: impl FnOnce(&Rc<Self>) -> T) -> T {
        let context = Rc::new(Self {
            copy,
            shows_text: !copy.uses_batches(),
            current: Cell::new(None),
            earlier: Cell::new(None),
            earlier_text: Cell::new(None),
        });
        // SAFETY: our entry is on the server's stack only while this frame is on ours.
        unsafe {
            let theirs = pg_sys::error_context_stack;
            let mut ours = pg_sys::ErrorContextCallback {
                previous: (*theirs).previous,
                callback: Some(describe),
                arg: Rc::as_ptr(&context).cast_mut().cast(),
            };
            pg_sys::error_context_stack = &raw mut ours;
            scopeguard::defer!(pg_sys::error_context_stack = theirs);
            work(&context)
        }
    }

    /// Whether the server would collect these rows in batches.
    pub fn is_in_batches(&self) -> bool {
        !self.shows_text
    }

    /// # Safety
    /// `text` stays as it is until the next call.
    #[inline(always)]
    pub(super) unsafe fn set_current(&self, text: Option<&[u8]>) {
        self.current.set(text.map(NonNull::from));
    }

    /// The current line, as far as it has been read.
    #[inline]
    fn current_text(&self) -> Option<&[u8]> {
        let state = self.copy.data();
        // SAFETY: see `set_current`. The server's line has `len` bytes.
        unsafe {
            let read =
                || slice::from_raw_parts(state.line_buf.data.cast(), state.line_buf.len as _);
            self.current.get().map(|text| text.as_ref()).or_else(|| state.line_buf_valid.then(read))
        }
    }

    /// What the current line adds to the server's batch.
    #[inline]
    pub fn current_length(&self) -> usize {
        self.current_text().map_or(0, <[u8]>::len)
    }

    #[inline]
    fn number(&self) -> u64 {
        self.earlier.get().unwrap_or(self.copy.data().cur_lineno)
    }

    fn excerpt(&self) -> Option<Excerpt> {
        if self.earlier.get().is_some() {
            return self.earlier_text.get();
        }
        let (text, mut excerpt) = (self.current_text()?, [0; SHOWN + 1]);
        let length = text.len().min(SHOWN);
        excerpt[..length].copy_from_slice(&text[..length]);
        Some(excerpt)
    }

    /// Runs what the server would do for the current row only once it had let go of the text.
    pub fn as_in_batch(&self, work: impl FnOnce()) {
        self.earlier.set((!self.shows_text).then(|| self.number()));
        work();
        self.earlier.set(None);
    }
}

unsafe extern "C-unwind" fn describe(context: *mut c_void) {
    // SAFETY: `around` passed the context. The server's callback only reads its copy of the state.
    // This frame holds nothing to drop.
    unsafe {
        let context = &*context.cast::<ErrorContext<'_>>();
        let (mut state, mut excerpt) = (context.copy.0.read(), context.excerpt());
        (state.cur_lineno, state.line_buf_valid) = (context.number(), excerpt.is_some());
        if let Some(excerpt) = &mut excerpt {
            state.line_buf.data = excerpt.as_mut_ptr().cast();
        }
        raw::CopyFromErrorCallback((&raw mut state).cast());
    }
}

/// The lines of the rows that wait for some step, oldest first. Outside COPY it does nothing.
#[derive(Default)]
pub struct Lines<'a> {
    context: Option<Rc<ErrorContext<'a>>>,
    numbers: VecDeque<u64>,
    texts: VecDeque<Option<Excerpt>>,
}

impl<'a> Lines<'a> {
    pub fn new(context: Option<Rc<ErrorContext<'a>>>) -> Self {
        Self { context, ..Self::default() }
    }

    /// The bytes that it takes for each row, with room to grow.
    pub fn row_size(&self) -> usize {
        let size = |shows_text| size_of::<u64>() + usize::from(shows_text) * size_of::<Excerpt>();
        self.context.as_ref().map_or(0, |context| size(context.shows_text) * 9 / 8 + 1)
    }

    /// Adds the line that an error would name now.
    #[inline]
    pub fn push(&mut self) {
        if let Some(context) = &self.context {
            memory::push_back(&mut self.numbers, context.number());
            if context.shows_text {
                memory::push_back(&mut self.texts, context.excerpt());
            }
        }
    }

    /// Makes errors name the line at `position`, until [`Self::forget`].
    #[inline]
    pub fn blame(&self, position: usize) {
        if let Some(context) = &self.context {
            context.earlier.set(Some(self.numbers[position]));
            if context.shows_text {
                context.earlier_text.set(self.texts[position]);
            }
        }
    }

    /// Makes errors name the current line again.
    #[inline]
    pub fn blame_current(&self) {
        self.context.iter().for_each(|context| context.earlier.set(None));
    }

    /// Runs `work` with errors naming the current line as they would in one of the server's batches.
    pub fn as_in_batch(&self, work: impl FnOnce()) {
        match &self.context {
            Some(context) => context.as_in_batch(work),
            None => work(),
        }
    }

    /// Drops the oldest line, and makes errors name the current one again.
    #[inline]
    pub fn forget_first(&mut self) {
        if let Some(context) = &self.context {
            context.earlier.set(None);
            self.numbers.pop_front();
            self.texts.pop_front();
        }
    }

    /// Drops every line, and makes errors name the current one again.
    pub fn forget(&mut self) {
        self.blame_current();
        *self = Self::new(self.context.take());
    }
}
