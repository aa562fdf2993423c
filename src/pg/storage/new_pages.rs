//! Adding finished pages to a table, each with its WAL record.
//!
//! | What `heap_multi_insert` does | Here |
//! |---|---|
//! | Stamps each tuple, and shrinks a large one | The page and the writer do |
//! | Checks for a serializable conflict, before and after | The caller does after. The first only saves work |
//! | Clears a page's bit in the visibility map | Needless for a new page |
//! | Sets that bit for frozen rows | Kept |
//! | Logs the rows, with the origin, and whole for a decoder | Kept |
//! | Logs command ids, and invalidates caches, for a catalog | Needless: no catalog comes here |
//! | Counts the rows in the statistics | The caller does |

use pgrx::pg_sys;

use crate::page::{HeapTupleFields, PAGE_SIZE, RecordFlags, Run};
use crate::pg::storage::append_queue::Turn;
use crate::pg::storage::buffer::{PinnedBuffer, VisibilityMapPin};
use crate::pg::storage::direct_pages::DirectWrite;
use crate::pg::sys::raw;
use crate::pg::{BulkInsertState, Format, InsertOptions, Relation, session, version};

/// Appends pages to one table.
pub(crate) struct NewPages<'a> {
    pub(super) table: Relation<'a>,
    pub(super) bulk_state: &'a BulkInsertState,
    pub(super) fields: HeapTupleFields,
    pub needs_wal: bool,
    bypasses_buffers: bool,
    pub(super) flags: RecordFlags,
}

impl<'a> NewPages<'a> {
    /// The most pages that one call to [`Self::append`] adds.
    pub const MAX_AT_ONCE: usize = 64;

    pub fn new(
        table: Relation<'a>,
        options: InsertOptions,
        bulk_state: &'a BulkInsertState,

        bypasses_buffers: bool,
    ) -> Self {
        assert!(table.format() != Format::Other && !table.is_catalog());
        let needs_wal = table.needs_wal();
        let decodable = needs_wal && session::wal_level() >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL;
        let flags = RecordFlags { decodable, frozen: options.is_frozen() };
        Self {
            table,
            bulk_state,
            fields: options.tuple_fields(),
            needs_wal,
            bypasses_buffers,
            flags,
        }
    }

    /// Gives each of the first runs a new page, and returns their block numbers. It may write
    /// fewer than it is given, even none. No pin or lock outlasts the call.
    pub fn append(&self, runs: &[Run<'_>]) -> Vec<u32> {
        pgrx::check_for_interrupts!();
        let turn = self.bulk_state.queue().map(|queue| queue.take_turn());
        let blocks = if self.bypasses_buffers {
            self.append_past_buffers(turn.as_ref(), runs)
        } else {
            turn.iter().for_each(Turn::let_next_start);
            self.append_in_buffers(runs)
        };
        turn.into_iter().for_each(Turn::end);
        blocks
    }

    fn append_past_buffers(&self, turn: Option<&Turn<'_>>, runs: &[Run<'_>]) -> Vec<u32> {
        assert!(!self.flags.frozen, "setting a page's visibility map bit takes its buffer");
        let (mut file, main) =
            (version::file_of(self.table.data()), pg_sys::ForkNumber::MAIN_FORKNUM);
        let write = DirectWrite::begin(self.table, self.bulk_state, turn, runs.len());
        let blocks = write.commit(|n, page, block| {
            runs[n].fill_page(page, block, self.fields).write(page, false);
            let page: *mut [u8; PAGE_SIZE] = page;
            // SAFETY: the page has just been filled.
            unsafe {
                self.log(runs[n], page, |usage| {
                    pg_sys::XLogRegisterBlock(0, &mut file, main, block, page.cast(), usage)
                });
            }
        });
        blocks.collect()
    }

    fn append_in_buffers(&self, runs: &[Run<'_>]) -> Vec<u32> {
        let count = runs.len().min(Self::MAX_AT_ONCE);
        let mut blocks = Vec::with_capacity(count);
        let mut map = self.flags.frozen.then(VisibilityMapPin::default);
        for buffer in PinnedBuffer::extend(self.table, self.bulk_state.strategy(), count) {
            map.iter_mut().for_each(|map| map.move_to(&buffer));
            let (run, block) = (runs[blocks.len()], buffer.block());
            let Some(mut page) = buffer.lock_if_new() else { continue };
            let header = run.fill_page(page.bytes(), block, self.fields);
            page.commit(map.as_ref(), |page, buffer| {
                header.write(page, self.flags.frozen);
                // SAFETY: the page has just been filled, and is in this buffer.
                unsafe { self.log(run, page, |usage| pg_sys::XLogRegisterBuffer(0, buffer, usage)) }
            });
            blocks.push(block);
        }
        map.into_iter().for_each(VisibilityMapPin::release);
        blocks
    }

    /// How a record names its page.
    pub(super) fn usage(&self) -> u32 {
        pg_sys::REGBUF_STANDARD | if self.flags.decodable { pg_sys::REGBUF_KEEP_DATA } else { 0 }
    }

    /// Writes a page's record, if the table needs one. An image could be compressed, but that takes longer
    /// than all that stock does for the page. `register` names the page as block 0.
    ///
    /// # Safety
    /// `page` is ours, and holds exactly the rows of `run`.
    unsafe fn log(&self, run: Run<'_>, page: *mut [u8; PAGE_SIZE], register: impl FnOnce(u8)) {
        if !self.needs_wal {
            return;
        }
        let (record, data) = (run.record_header(self.flags), run.record_data());
        // SAFETY: the record's parts live until it is inserted.
        unsafe {
            pg_sys::XLogBeginInsert();
            pg_sys::XLogRegisterData(record.as_ptr() as _, record.len() as _);
            register((self.usage() | pg_sys::REGBUF_WILL_INIT) as u8);
            pg_sys::XLogRegisterBufData(0, data.as_ptr() as _, data.len() as _);
            pg_sys::XLogSetRecordFlags(pg_sys::XLOG_INCLUDE_ORIGIN as u8);
            let end = pg_sys::XLogInsert(
                pg_sys::RmgrIds::RM_HEAP2_ID as u8,
                (raw::XLOG_HEAP2_MULTI_INSERT | raw::XLOG_HEAP_INIT_PAGE) as u8,
            );
            (*page.cast::<pg_sys::PageHeaderData>()).pd_lsn =
                pg_sys::PageXLogRecPtr { xlogid: (end >> 32) as u32, xrecoff: end as u32 };
        }
    }
}
