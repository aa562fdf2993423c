//! Reading the rows of a COPY: ordinary ones by our own parsers, and any other by the server's.

use std::rc::Rc;

use pgrx::pg_sys;

use super::copy_input::show_progress;
use super::copy_lines::ErrorContext;
use super::copy_row::RowMaker;
use super::copy_state::CopyFromState;
use crate::backoff::Backoff;
use crate::parse::{
    BinarySplitter, Encoder, Extent, LineSplitter, Preview, Run, RunMaker, Splitter, Threads,
};
use crate::pg::executor::expression;
use crate::pg::sys::memory;
use crate::pg::{ModifyTableState, Slot, version};

/// A bad row is read twice, by us and by the server. Once one row in four is bad, that costs more
/// than we gain on the others, and only the server reads.
const SKIP_WEIGHT: u32 = 3;
const MOSTLY_SKIPPED: u32 = 64;
/// The row that ends a run is parsed twice, which fewer rows do not make up for.
const LEAST_RUN: u64 = 8;

pub struct CopyReader<'a> {
    copy: CopyFromState<'a>,
    errors: Rc<ErrorContext<'a>>,
    insert: ModifyTableState<'a>,
    splitter: Option<Splitter>,
    maker: RowMaker<'a>,
    /// Until threads are started.
    preview: Option<Preview>,
    threads: Option<Threads<CopyFromState<'a>>>,
    runs: Option<(RunMaker, Backoff)>,
    /// A type has changed, and only the server reads from then on.
    is_stale: bool,
    excluded: u64,
    /// Rises with each row that ON_ERROR skips, and falls with each other.
    skipping: u32,
    /// Those that the server has not had to read for us.
    pub parsed_rows: u64,
}

impl<'a> CopyReader<'a> {
    pub fn new(
        copy: CopyFromState<'a>,
        insert: ModifyTableState<'a>,
        errors: Rc<ErrorContext<'a>>,
    ) -> Self {
        // SAFETY: the node's state lasts for `'a`.
        let maker = unsafe { RowMaker::new(copy, insert.estate()) };
        let splitter = match copy.dialect() {
            _ if copy.skips_fields() => None,
            Some(dialect) => LineSplitter::new(dialect, maker.field_count()).map(Splitter::Lines),
            None => Some(Splitter::Binary(BinarySplitter::new(maker.field_count()))),
        };
        let (preview, threads) = (splitter.as_ref().and_then(|_| copy.preview()), None);
        Self {
            copy,
            errors,
            insert,
            splitter,
            maker,
            preview,
            threads,
            runs: None,
            is_stale: false,
            excluded: 0,
            skipping: 0,
            parsed_rows: 0,
        }
    }

    /// Those that it has read, with any header.
    pub fn lines(&self) -> u64 {
        self.copy.data().cur_lineno
    }

    /// How many bytes the input is known to have, while threads could be started to parse it.
    #[inline(always)]
    pub fn size_for_threads(&self) -> Option<u64> {
        Some(match *self.preview.as_ref()? {
            Preview::File(_, size) => size,
            Preview::Client => self.copy.data().bytes_processed,
        })
    }

    /// Starts up to `count`, within `memory` bytes. Call once, after the first row.
    #[cold]
    pub fn start_threads(
        &mut self,
        count: usize,
        memory: usize,
    ) -> Option<&Threads<CopyFromState<'a>>> {
        let encoder = self.runs.as_ref().and_then(|(maker, _)| maker.encoder().cloned());
        let (preview, parser) =
            (self.preview.take()?, self.maker.chunk_parser(self.splitter.clone()?, encoder));
        self.threads = Threads::start(self.copy, preview, parser, count, memory);
        self.threads.as_ref()
    }

    /// Has [`Self::next_run`] give rows from now on. Call after the first row, and before threads start.
    #[cold]
    pub fn allow_runs(&mut self, encoder: Encoder) {
        let is_plain = self.maker.makes_tuples() && self.copy.data().qualexpr.is_null();
        if let Some(splitter) = self.splitter.clone().filter(|_| is_plain) {
            let parser = self.maker.chunk_parser(splitter, Some(encoder));
            self.runs = Some((RunMaker::new(parser), Backoff::default()));
        }
    }

    /// The next rows, if they need nothing but storing.
    #[inline(always)]
    pub fn next_run(&mut self) -> Option<Run<'_>> {
        self.runs.as_mut()?.1.allows_try().then(|| self.read_run())?
    }

    #[inline(never)]
    fn read_run(&mut self) -> Option<Run<'_>> {
        pgrx::check_for_interrupts!();
        self.is_stale = self.is_stale || !self.maker.is_current();
        let (copy, (maker, backoff)) = (self.copy, self.runs.as_mut().filter(|_| !self.is_stale)?);
        // SAFETY: the server reads no further before we have let go of it.
        let input = unsafe { copy.unread() };
        let run =
            self.threads.as_mut().and_then(|threads| threads.run_at(input)).unwrap_or_else(|| {
                let run = maker.make(input, self.maker.zone());
                if run.count < LEAST_RUN {
                    backoff.note_miss();
                }
                run
            });
        (run.count > 0).then_some(())?;
        // SAFETY: no text is kept. An error while they are stored is of no one line.
        unsafe { self.errors.set_current(None) };
        copy.change(|state| state.line_buf_valid = false);
        copy.move_to_line(copy.data().cur_lineno + run.lines);
        copy.consume(run.size);
        self.parsed_rows += run.count;
        self.skipping = self.skipping.saturating_sub(run.count as u32);
        Some(run)
    }

    /// The next row that passes the WHERE clause, with its defaults.
    #[inline(always)]
    pub fn next(&mut self) -> Option<Slot<'_>> {
        // SAFETY: the steps of `CopyFrom`. Nothing of the last row is in use.
        unsafe {
            let row_memory = (*self.maker.context()).ecxt_per_tuple_memory;
            loop {
                pgrx::check_for_interrupts!();
                let slot = self.maker.start_row();
                memory::reset_if_used(row_memory);
                let is_wanted = memory::within(
                    row_memory,
                    #[inline(always)]
                    || {
                        let is_read = (self.skipping < MOSTLY_SKIPPED
                            && self.parse_row().is_some())
                            || self.have_row_read(slot)?;
                        self.skipping = match is_read {
                            true => self.skipping.saturating_sub(1),
                            false => (self.skipping + SKIP_WEIGHT).min(2 * MOSTLY_SKIPPED),
                        };
                        Some(
                            is_read
                                && (self.copy.data().qualexpr.is_null()
                                    || self.passes_filter(slot)),
                        )
                    },
                )?;
                if is_wanted {
                    return Some(self.maker.row());
                }
            }
        }
    }

    /// `None`, with nothing consumed, for a row that is not ordinary.
    #[inline(always)]
    fn parse_row(&mut self) -> Option<()> {
        let (copy, line) = (self.copy, self.copy.data().cur_lineno);
        self.is_stale = self.is_stale || !self.maker.is_current();
        (!self.is_stale).then_some(())?;
        // SAFETY: only `have_row_read` has the server read, and it first lets go of the text.
        let input = unsafe { copy.unread() };
        let enter = |extent: Extent| {
            let text = (!copy.data().opts.binary).then(|| &input[..extent.text_length]);
            // SAFETY: the server reads no further while the text is set.
            unsafe { self.errors.set_current(text) };
            copy.move_to_line(line + extent.lines);
            extent
        };
        let (extent, is_made) = match self.threads.as_mut().and_then(|it| it.row_at(input)) {
            Some(parsed) => (enter(parsed.extent), self.maker.fill_from(parsed)),
            None => {
                let (extent, fields) = self.splitter.as_mut()?.split(input, copy.eol())?;
                let size = enter(extent).size;
                match copy.data().opts.binary {
                    true => (extent, self.maker.fill::<true>(fields, size)),
                    false => (extent, self.maker.fill::<false>(fields, size)),
                }
            }
        };
        match is_made {
            Some(()) => copy.consume(extent.size),
            None => copy.move_to_line(line),
        }
        self.parsed_rows += u64::from(is_made.is_some());
        is_made
    }

    /// Has the server read a row. False if ON_ERROR skips it, and `None` after the last.
    ///
    /// # Safety
    /// `slot` is the maker's, and the row's memory is current.
    #[inline(never)]
    unsafe fn have_row_read(&mut self, slot: *mut pg_sys::TupleTableSlot) -> Option<bool> {
        let copy = self.copy;
        // This comes once for each buffer, and before any wait for more.
        show_progress(
            pg_sys::PROGRESS_COPY_TUPLES_PROCESSED,
            self.insert.counted_rows().unwrap_or(0),
        );
        // SAFETY: the slot has room for each column, and the old text is let go of first.
        unsafe {
            self.errors.set_current(None);
            copy.change(|state| state.line_buf_valid = false);
            copy.gather_messages();
            if !pg_sys::NextCopyFrom(
                copy.0.cast(),
                self.maker.context(),
                (*slot).tts_values,
                (*slot).tts_isnull,
            ) {
                copy.end_input();
                return None;
            }
            Some(!version::skips_row(copy.0))
        }
    }

    /// # Safety
    /// `slot` has a row of the table's type.
    #[inline(never)]
    unsafe fn passes_filter(&mut self, slot: *mut pg_sys::TupleTableSlot) -> bool {
        // SAFETY: `ExecQual`.
        let passes = unsafe {
            (*self.maker.context()).ecxt_scantuple = slot;
            expression::holds(self.copy.data().qualexpr, self.maker.context())
        };
        if !passes {
            self.excluded += 1;
            show_progress(pg_sys::PROGRESS_COPY_TUPLES_EXCLUDED, self.excluded);
        }
        passes
    }
}
