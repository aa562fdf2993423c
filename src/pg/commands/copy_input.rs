//! The input buffers of a COPY FROM. The server fills them, converts them and checks the encoding.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::slice;

use pgrx::PgSqlErrorCode::ERRCODE_CONNECTION_FAILURE;
use pgrx::pg_sys;

use super::copy_state::CopyFromState;
use crate::parse::{Eol, Input, Preview};
use crate::pg::sys::raw::CopySource::{COPY_CALLBACK, COPY_FILE, COPY_FRONTEND};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Error, version};

const RAW_BUF_SIZE: usize = raw::RAW_BUF_SIZE as usize;

impl CopyFromState<'_> {
    /// What is ready to be parsed.
    ///
    /// # Safety
    /// The result is not kept once the server reads any further.
    #[inline(always)]
    pub(super) unsafe fn unread<'i>(self) -> &'i [u8] {
        let state = self.data();
        let (buffer, start, end) = match state.opts.binary {
            true => (state.raw_buf, state.raw_buf_index, state.raw_buf_len),
            false => (state.input_buf, state.input_buf_index, state.input_buf_len),
        };
        // SAFETY: the server keeps those within the buffer.
        unsafe { slice::from_raw_parts(buffer.add(start as usize).cast(), (end - start) as usize) }
    }

    /// Goes past the first bytes of [`Self::unread`].
    #[inline(always)]
    pub(super) fn consume(self, size: usize) {
        self.change(|state| match state.opts.binary {
            true => state.raw_buf_index += size as c_int,
            false => state.input_buf_index += size as c_int,
        });
    }

    /// Where in the raw buffer [`Self::unread`] starts, unless the input is converted.
    #[inline(always)]
    fn raw_index(self) -> c_int {
        let state = self.data();
        if state.opts.binary { state.raw_buf_index } else { state.input_buf_index }
    }

    /// `None` for a pipe, which can be read only once, and for input in another encoding.
    pub(super) fn preview(self) -> Option<Preview> {
        let state = self.data();
        match state.copy_src {
            _ if state.need_transcoding && !state.opts.binary => None,
            COPY_FRONTEND => Some(Preview::Client),
            COPY_FILE => {
                // SAFETY: the file is open until the command ends.
                let open = unsafe { BorrowedFd::borrow_raw(libc::fileno(state.copy_file.cast())) };
                let file = File::from(open.try_clone_to_owned().ok()?);
                let size = file.metadata().ok().filter(|it| it.is_file())?.len();
                Some(Preview::File(file.into(), size))
            }
            _ => None,
        }
    }

    /// A row that ON_ERROR skipped leaves its column behind, until the next is converted.
    #[inline(always)]
    pub(super) fn move_to_line(self, number: u64) {
        self.change(|state| {
            state.cur_lineno = number;
            (state.cur_attname, state.cur_attval) = Default::default();
        });
    }

    /// `None` until the server has read a whole line, and so any header.
    #[inline(always)]
    pub(super) fn eol(self) -> Option<Eol> {
        match self.data().eol_type {
            raw::EolType::EOL_NL => Some(Eol::Nl),
            raw::EolType::EOL_CR => Some(Eol::Cr),
            raw::EolType::EOL_CRNL => Some(Eol::CrNl),
            _ => None,
        }
    }

    /// Makes the server's loop find no further row, whatever follows an end marker.
    pub(super) fn end_input(self) {
        self.change(|state| {
            (state.raw_buf_index, state.raw_buf_len) = (0, 0);
            (state.input_buf_index, state.input_buf_len) = (0, 0);
            (state.input_reached_eof, state.input_reached_error) = (true, false);
        });
    }

    /// How many fields each row has, if the format is binary.
    pub fn binary_fields(self) -> Option<usize> {
        self.data().opts.binary.then(|| self.listed_columns().len())
    }

    /// Shows `goes_on` the input piece by piece, and consumes none. Returns whether the input has ended
    /// within one buffer, with no piece refused. Call before reading any.
    pub fn ends_while(self, mut goes_on: impl FnMut(&[u8]) -> bool) -> bool {
        // A subscription's rows come when they come.
        if self.data().copy_src == COPY_CALLBACK {
            return false;
        }
        let (is_binary, mut size) = (self.data().opts.binary, 0);
        assert!(is_binary || self.data().raw_buf_len == 0, "the input is being read");
        let mut is_within = |bytes: &[u8]| {
            size += bytes.len();
            size < RAW_BUF_SIZE && goes_on(bytes)
        };
        if self.data().copy_src == COPY_FILE && !is_binary {
            self.read_first_buffer();
        }
        let state = self.data();
        // SAFETY: the buffer has so many bytes.
        let raw =
            unsafe { slice::from_raw_parts(state.raw_buf.cast(), state.raw_buf_len as usize) };
        if !is_within(raw) || self.data().copy_src != COPY_FRONTEND {
            return is_within(&[]);
        }
        let mut seen = 0;
        while is_within(&self.messages()[seen..]) {
            seen = self.messages().len();
            let bytes = self.data().bytes_processed + seen as u64;
            show_progress(pg_sys::PROGRESS_COPY_BYTES_PROCESSED, bytes);
            pgrx::check_for_interrupts!();
            if !self.receive_message() {
                return true;
            }
        }
        false
    }

    /// A failure stays with the file, for the server to report at its next read.
    fn read_first_buffer(self) {
        // SAFETY: the buffer is empty, and has a byte to spare after its size.
        let size = self.change(|state| unsafe {
            let size = libc::fread(state.raw_buf.cast(), 1, RAW_BUF_SIZE, state.copy_file.cast());
            *state.raw_buf.add(size) = 0;
            (state.raw_buf_len, state.bytes_processed) = (size as c_int, size as u64);
            size
        });
        show_progress(pg_sys::PROGRESS_COPY_BYTES_PROCESSED, size as u64);
    }

    /// What the client has sent, and the server has yet to move to its raw buffer.
    fn messages(&self) -> &[u8] {
        // SAFETY: a COPY from the client has that buffer.
        unsafe {
            let pg_sys::StringInfoData { data, len, cursor, .. } = *self.data().fe_msgbuf;
            slice::from_raw_parts(data.add(cursor as usize).cast(), (len - cursor) as usize)
        }
    }

    /// Joins the messages that have arrived. The server refills its buffer with one at a time, and
    /// some clients send one for each line, which would leave no whole line for us.
    pub(super) fn gather_messages(self) {
        if self.data().copy_src == COPY_FRONTEND && self.messages().is_empty() {
            while self.messages().len() < RAW_BUF_SIZE
                && version::has_client_data()
                && self.receive_message()
            {}
        }
    }

    /// Waits for the client's next message, and takes it unless it ends the data or is out of place.
    fn receive_message(self) -> bool {
        let (messages, is_at_end) = (self.data().fe_msgbuf, self.data().raw_reached_eof);
        // SAFETY: the steps of `CopyGetData` and `pq_getmessage`, but for appending. An error
        // resets the count of held interrupts.
        let receive = || unsafe {
            pg_sys::QueryCancelHoldoffCount += 1;
            raw::pq_startmsgread();
            // CopyData, or else Flush or Sync, which some libraries send and COPY ignores.
            let longest = match u8::try_from(raw::pq_peekbyte()) {
                Ok(b'd') => Some(0x3FFF_FFFE),
                Ok(b'H' | b'S') => Some(10_000),
                _ => None,
            };
            if let Some(longest) = longest {
                let mut head = [0u8; 5];
                (raw::pq_getbytes(head.as_mut_ptr().cast(), head.len()) == 0).then_some(())?;
                let [kind, length @ ..] = head;
                let length =
                    Some(i32::from_be_bytes(length)).filter(|it| (4..=longest).contains(it))? - 4;
                let pg_sys::StringInfoData { data, len, cursor, .. } = *messages;
                if cursor >= len - cursor {
                    data.copy_from(data.add(cursor as usize), (len - cursor) as usize);
                    ((*messages).cursor, (*messages).len) = (0, len - cursor);
                }
                raw::enlargeStringInfo(messages, length);
                let data = (*messages).data.cast::<u8>();
                (raw::pq_getbytes(data.add((*messages).len as usize).cast(), length as usize) == 0)
                    .then_some(())?;
                (*messages).len += if kind == b'd' { length } else { 0 };
                *data.add((*messages).len as usize) = 0;
            }
            raw::pq_endmsgread();
            pg_sys::QueryCancelHoldoffCount -= 1;
            Some(longest.is_some())
        };
        // SAFETY: the closure holds nothing to drop.
        !is_at_end
            && unsafe { guarded(receive) }.unwrap_or_else(|| {
                let message = "unexpected EOF on client connection with an open transaction";
                Error::new(ERRCODE_CONNECTION_FAILURE, message).raise()
            })
    }
}

impl Input for CopyFromState<'_> {
    #[inline(always)]
    fn position(&self) -> u64 {
        self.data().bytes_processed - (self.data().raw_buf_len - self.raw_index()) as u64
    }

    /// It waits only for the rest of a message that has begun, since the client may be waiting for an error.
    fn preview_messages(&self, start: u64, size: usize, to: &mut Vec<u8>) -> Option<()> {
        let (state, skipped) = (self.data(), (start - self.position()) as usize);
        // SAFETY: the buffer has so many bytes.
        let raw = unsafe { slice::from_raw_parts(state.raw_buf.cast(), state.raw_buf_len as _) };
        let raw: &[u8] = &raw[self.raw_index() as usize..];
        while raw.len() + self.messages().len() < skipped + size {
            ((version::has_client_data() || is_socket_readable()) && self.receive_message())
                .then_some(())?;
        }
        to.clear();
        to.extend_from_slice(&raw[skipped.min(raw.len())..(skipped + size).min(raw.len())]);
        to.extend_from_slice(
            &self.messages()[skipped.saturating_sub(raw.len())..][..size - to.len()],
        );
        Some(())
    }
}

fn is_socket_readable() -> bool {
    // SAFETY: a backend with a client has a `Port`, which starts with its socket.
    unsafe {
        let mut socket =
            libc::pollfd { fd: *pg_sys::MyProcPort.cast(), events: libc::POLLIN, revents: 0 };
        libc::poll(&mut socket, 1, 0) > 0
    }
}

/// Sets a column of `pg_stat_progress_copy`.
#[inline]
pub(super) fn show_progress(column: u32, value: u64) {
    // SAFETY: it only stores the value, and cannot fail.
    unsafe { raw::pgstat_progress_update_param(column as c_int, value as i64) }
}
