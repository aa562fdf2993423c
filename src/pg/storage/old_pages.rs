//! Adding rows to a page that has some already, where heap would TOAST them again.
//!
//! Clearing a page's bit in the visibility map is left to heap, so such a page takes no rows.

use std::ffi::c_int;

use pgrx::pg_sys;

use crate::page::{FillFactor, MAX_TUPLES_PER_PAGE, PAGE_SIZE, RecordFlags, Rows, Run};
use crate::pg::storage::new_pages::NewPages;
use crate::pg::storage::wal;
use crate::pg::sys::raw;

/// Where a tuple has its own TID's offset.
const CTID_OFFSET: usize = 16;

impl NewPages<'_> {
    /// Adds as many of the first rows as heap would to this block, and returns them with their
    /// offsets, and the rest. With `is_end`, no row of the same batch follows `rows`. It locks the page,
    /// and leaves no pin or lock.
    pub fn add_to_page<'r>(
        &self,
        block: u32,
        rows: Rows<'r>,
        fill: FillFactor,
        is_end: bool,
    ) -> (Run<'r>, Vec<u16>, Rows<'r>) {
        let (main, mode) = (pg_sys::ForkNumber::MAIN_FORKNUM, pg_sys::ReadBufferMode::RBM_NORMAL);
        let (mut offsets, mut tuple) =
            (Vec::with_capacity(MAX_TUPLES_PER_PAGE), vec![0; PAGE_SIZE]);
        let mut record = Vec::with_capacity(4 + 2 * MAX_TUPLES_PER_PAGE);
        let mut split = rows.split_first(0);
        // SAFETY: the steps of `heap_multi_insert`, under the page's lock.
        unsafe {
            let buffer = pg_sys::ReadBufferExtended(
                self.table.as_ptr(),
                main,
                block,
                mode,
                self.bulk_state.strategy(),
            );
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_EXCLUSIVE as c_int);
            let page = pg_sys::BufferGetPage(buffer);
            let is_all_visible = u32::from((*page.cast::<pg_sys::PageHeaderData>()).pd_flags)
                & pg_sys::PD_ALL_VISIBLE
                != 0;
            let is_open = !pg_sys::PageIsNew(page) && (!is_all_visible || self.flags.frozen);
            let page = &mut *page.cast::<[u8; PAGE_SIZE]>();
            wal::in_critical_section(|| {
                for row in rows.iter().take_while(|_| is_open) {
                    let size = row.tuple_size();
                    if fill.space_wanted(size) > raw::PageGetHeapFreeSpace(page.as_mut_ptr().cast())
                    {
                        break;
                    }
                    row.write_tuple(self.fields, block, 0, &mut tuple);
                    let offset = raw::PageAddItemExtended(
                        page.as_mut_ptr().cast(),
                        tuple.as_ptr() as _,
                        size,
                        0,
                        pg_sys::PAI_IS_HEAP as c_int,
                    );
                    assert!(offset != 0, "a heap page has refused a tuple");
                    // The tuple is now the page's lowest.
                    let start =
                        usize::from((*page.as_ptr().cast::<pg_sys::PageHeaderData>()).pd_upper);
                    page[start + CTID_OFFSET..][..2].copy_from_slice(&offset.to_le_bytes());
                    offsets.push(offset);
                }
                if offsets.is_empty() {
                    return;
                }
                split = rows.split_first(offsets.len());
                raw::MarkBufferDirty(buffer);
                if self.needs_wal {
                    let run =
                        if is_end && split.1.size() == 0 { split.0 } else { split.0.continued() };
                    record.extend(run.record_header(RecordFlags { frozen: false, ..self.flags }));
                    record.extend(offsets.iter().flat_map(|offset| offset.to_le_bytes()));
                    let record = wal::Record::begin(&record);
                    record.add_buffer(0, buffer, self.usage(), run.record_data());
                    record.include_origin();
                    record.insert(
                        pg_sys::RmgrIds::RM_HEAP2_ID,
                        raw::XLOG_HEAP2_MULTI_INSERT,
                        [page],
                    );
                }
            });
            pg_sys::UnlockReleaseBuffer(buffer);
        }
        (split.0, offsets, split.1)
    }
}
