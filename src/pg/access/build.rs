//! A B-tree that is being built, in place of `btbuild`.
//!
//! The scan is heap's own, and so are the verdicts on dead rows and broken HOT chains. `index_build` does
//! all that comes before and after: the owner's role, the init fork, `indcheckxmin` and the statistics.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::slice;

use branches::prefetch_read_data;
use pgrx::PgSqlErrorCode::ERRCODE_UNIQUE_VIOLATION;
use pgrx::pg_sys::{self, Datum};

use super::key_order::KeyOrder;
use super::nbtree::{Btree, raw_tuple};
use crate::btree::build::{Index, Row};
use crate::btree::{HeapTid, IndexTuple, LeafImage, Opaque, Options};
use crate::page::PAGE_SIZE;
use crate::pg::storage::direct_pages::PrivatePage;
use crate::pg::storage::index_file::IndexFile;
use crate::pg::sys::elog::raise_violation;
use crate::pg::sys::raw::{self, called_by_server, guarded};
use crate::pg::{IndexValues, OpenIndex, Relation, Tid};

pub struct IndexBuild<'a> {
    pub table: Relation<'a>,
    pub index: OpenIndex<'a>,
    /// What `_bt_truncate` compares with.
    scan_key: OnceCell<raw::BTScanInsert>,
}

/// What one or more scans have found.
#[derive(Clone, Copy, Default)]
pub struct Scanned {
    pub live_rows: f64,
    pub entries: u64,
    pub has_broken_chain: bool,
}

impl std::ops::AddAssign for Scanned {
    fn add_assign(&mut self, more: Self) {
        self.live_rows += more.live_rows;
        self.entries += more.entries;
        self.has_broken_chain |= more.has_broken_chain;
    }
}

/// Those of `pg_stat_progress_create_index`.
#[derive(Clone, Copy)]
pub enum Phase {
    Scanning,
    /// With the number of all entries, once that is known.
    Sorting(Option<u64>),
    /// With the number that have been loaded.
    Loading(u64),
}

impl Phase {
    pub fn show(self) {
        use pg_sys::*;
        // SAFETY: it changes this backend's own entry, and cannot fail.
        let set = |field: u32, value: u64| unsafe {
            raw::pgstat_progress_update_param(field as i32, value as i64)
        };
        let phase = match self {
            Self::Scanning => raw::PROGRESS_BTREE_PHASE_INDEXBUILD_TABLESCAN,
            Self::Sorting(None) => raw::PROGRESS_BTREE_PHASE_PERFORMSORT_1,
            Self::Sorting(Some(total)) => {
                set(PROGRESS_CREATEIDX_TUPLES_TOTAL, total);
                set(PROGRESS_SCAN_BLOCKS_TOTAL, 0);
                set(PROGRESS_SCAN_BLOCKS_DONE, 0);
                raw::PROGRESS_BTREE_PHASE_PERFORMSORT_1
            }
            Self::Loading(done) => {
                set(PROGRESS_CREATEIDX_TUPLES_DONE, done);
                raw::PROGRESS_BTREE_PHASE_LEAF_LOAD
            }
        };
        set(PROGRESS_CREATEIDX_SUBPHASE, phase.into());
    }
}

struct Scan<'a, F> {
    index: OpenIndex<'a>,
    heap: pg_sys::HeapScanDesc,
    entries: u64,
    take: F,
}

/// Much of a scan's time goes to waiting for memory. The next page often has the next buffer, so each row
/// asks for a part of that. A wrong guess does no harm.
#[inline(always)]
fn fetch_ahead(buffer: pg_sys::Buffer, offset: u16) {
    const LINE_SIZE: usize = 64;
    const PART_SIZE: usize = 8 * LINE_SIZE;
    let start = usize::from(offset - 1) * PART_SIZE;
    if buffer > 0 && start < PAGE_SIZE {
        // SAFETY: a variable that never changes.
        let part =
            unsafe { pg_sys::BufferBlocks }.wrapping_add(buffer as usize * PAGE_SIZE + start);
        (0..PART_SIZE)
            .step_by(LINE_SIZE)
            .for_each(|line| prefetch_read_data::<_, 1>(part.wrapping_add(line)));
    }
}

unsafe extern "C-unwind" fn take_row<F: FnMut(&IndexValues<'_>, Row)>(
    _: pg_sys::Relation,
    tid: pg_sys::ItemPointer,
    values: *mut Datum,
    nulls: *mut bool,
    is_alive: bool,
    scan: *mut c_void,
) {
    // SAFETY: the server passes back our state, with a value for each of the index's columns.
    unsafe {
        let (scan, Tid { block, offset }) = (&mut *scan.cast::<Scan<'_, F>>(), Tid::from_raw(*tid));
        let count = scan.index.definition().indnatts as usize;
        let (values, nulls) =
            (slice::from_raw_parts(values, count), slice::from_raw_parts(nulls, count));
        let entry = IndexValues::new(scan.index, values, nulls);
        scan.entries += 1;
        fetch_ahead((*scan.heap).rs_cbuf, offset);
        called_by_server(|| (scan.take)(&entry, Row::new(HeapTid::new(block, offset), !is_alive)));
    }
}

impl<'a> IndexBuild<'a> {
    /// # Safety
    /// They are the arguments of a B-tree's `ambuild`, and last for `'a`.
    pub(in crate::pg) unsafe fn from_raw(
        table: pg_sys::Relation,
        index: pg_sys::Relation,
        info: *mut pg_sys::IndexInfo,
    ) -> Self {
        // SAFETY: both are open, and `info` describes the index.
        let (table, index) =
            unsafe { (Relation::from_raw(table), OpenIndex::from_raw(index, info)) };
        Self { table, index, scan_key: OnceCell::new() }
    }

    /// Whether equal keys have equal bytes.
    fn has_equal_images(&self) -> bool {
        // SAFETY: it is an open B-tree.
        unsafe { guarded(|| raw::_bt_allequalimage(self.index.relation, false)) }
    }

    fn tree(&self) -> Btree<'a> {
        Btree::new(self.index, self.table, self.has_equal_images())
    }

    pub fn options(&self) -> Options {
        let options = self.tree().options();
        Options { deduplicates: options.deduplicates && !options.is_unique, ..options }
    }

    pub fn order(&self) -> KeyOrder<'a> {
        // SAFETY: it is an open B-tree.
        unsafe { KeyOrder::of(self.index.relation) }
    }

    pub fn is_concurrent(&self) -> bool {
        self.index.info().ii_Concurrent
    }

    /// Otherwise it is new.
    pub fn is_rebuilt(&self) -> bool {
        // SAFETY: it only looks at the backend's list.
        unsafe { pg_sys::ReindexIsProcessingIndex(self.index.oid()) }
    }

    /// How many the server has planned for its own build.
    pub fn planned_workers(&self) -> usize {
        self.index.info().ii_ParallelWorkers as usize
    }

    /// Gives `take` each entry of the whole table.
    pub fn scan(&self, take: impl FnMut(&IndexValues<'_>, Row)) -> Scanned {
        use pg_sys::ScanOptions::*;
        let (table, flags) =
            (self.table.as_ptr(), SO_TYPE_SEQSCAN | SO_ALLOW_STRAT | SO_ALLOW_SYNC);
        // SAFETY: `table_beginscan_strat`, as heap would call it for a build that is not concurrent.
        unsafe {
            let begin = (*self.table.data().rd_tableam).scan_begin.unwrap_unchecked();
            let scan = guarded(|| {
                begin(table, &raw mut pg_sys::SnapshotAnyData, 0, null_mut(), null_mut(), flags)
            });
            self.scan_with(scan, true, take)
        }
    }

    /// # Safety
    /// `scan` is heap's, of the table and under `SnapshotAny`. This ends it.
    pub(super) unsafe fn scan_with<F: FnMut(&IndexValues<'_>, Row)>(
        &self,
        scan: pg_sys::TableScanDesc,
        shows_progress: bool,
        take: F,
    ) -> Scanned {
        assert!(!self.is_concurrent());
        let OpenIndex { relation, info, .. } = self.index;
        let mut state = Scan { index: self.index, heap: scan.cast(), entries: 0, take };
        // SAFETY: `table_index_build_scan`, with a callback for this state.
        let live_rows = unsafe {
            let run = (*self.table.data().rd_tableam).index_build_range_scan.unwrap_unchecked();
            let (table, all, state) =
                (self.table.as_ptr(), pg_sys::InvalidBlockNumber, (&raw mut state).cast());
            let take: pg_sys::IndexBuildCallback = Some(take_row::<F>);
            guarded(|| {
                run(table, relation, info, true, false, shows_progress, 0, all, take, state, scan)
            })
        };
        Scanned {
            live_rows,
            entries: state.entries,
            has_broken_chain: self.index.info().ii_BrokenHotChain,
        }
    }

    /// Has `load` write every page but the metapage, and return the root's block and level. Returns the
    /// number of pages.
    pub fn write(&self, load: impl FnOnce(&mut IndexFile<'_>) -> (u32, u32)) -> u32 {
        let (mut file, mut meta) = (IndexFile::new(self.index), PrivatePage([0; PAGE_SIZE]));
        let ((root, level), has_equal_images) = (load(&mut file), self.has_equal_images());
        // SAFETY: it only fills the page.
        unsafe { raw::_bt_initmetapage(meta.0.as_mut_ptr().cast(), root, level, has_equal_images) };
        file.write(&meta.0, 0);
        file.finish()
    }
}

impl Index for IndexBuild<'_> {
    fn truncate(&self, last_left: IndexTuple<'_>, first_right: IndexTuple<'_>, out: &mut Vec<u8>) {
        let (index, left, right) =
            (self.index.relation, raw_tuple(last_left), raw_tuple(first_right));
        // SAFETY: both tuples are of this index. With no tuple, making a key reads no page.
        unsafe {
            let key =
                *self.scan_key.get_or_init(|| guarded(|| raw::_bt_mkscankey(index, null_mut())));
            let pivot = guarded(|| raw::_bt_truncate(index, left, right, key));
            let size = usize::from((*pivot).t_info) & pg_sys::INDEX_SIZE_MASK as usize;
            out.extend_from_slice(slice::from_raw_parts(pivot.cast(), size));
            pg_sys::pfree(pivot.cast());
        }
    }

    fn have_same_image(&self, a: IndexTuple<'_>, b: IndexTuple<'_>) -> bool {
        let (index, a, b) = (self.index.relation, raw_tuple(a), raw_tuple(b));
        // SAFETY: both tuples are of this index.
        let first_different = unsafe { guarded(|| raw::_bt_keep_natts_fast(index, a, b)) };
        first_different > self.index.definition().indnkeyatts.into()
    }

    fn refuse_size(&self, tuple: IndexTuple<'_>) -> ! {
        let (mut leaf, tuple) = (PrivatePage([0; PAGE_SIZE]), raw_tuple(tuple));
        LeafImage::new().write(&mut leaf.0, Opaque::LONE_LEAF);
        let (index, table, page) =
            (self.index.relation, self.table.as_ptr(), leaf.0.as_mut_ptr().cast());
        // SAFETY: the tuple is of this index. Of the page it reads only whether that is a leaf.
        unsafe { guarded(|| raw::_bt_check_third_page(index, table, true, page, tuple)) };
        unreachable!("the tuple is too large")
    }

    fn refuse_duplicate(&self, tuple: IndexTuple<'_>) -> ! {
        let (index, name) = (self.index.relation, self.index.name());
        let key = self.tree().with_values(tuple, |values| {
            let (values, nulls) = values.as_ptrs();
            // SAFETY: they are of this index. It returns null if the user may not see them.
            unsafe { pg_sys::BuildIndexValueDescription(index, values, nulls) }
        });
        let detail =
            if key.is_null() { c"Duplicate keys exist." } else { c"Key %s is duplicated." };
        let message = c"could not create unique index \"%s\"";
        // SAFETY: the formats take the name, and the key if there is one.
        unsafe {
            raise_violation(
                ERRCODE_UNIQUE_VIOLATION,
                self.table,
                message,
                &name,
                Some((detail, key)),
            )
        }
    }
}
