//! The parallel workers of a build, by the steps of `_bt_begin_parallel` and `_bt_parallel_build_main`.
//!
//! Each process scans a share of the table, and leaves sorted runs in a temporary file for the leader.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::OnceLock;

use pgrx::pg_sys::{self, LOCKMODE, Oid};

use super::build::{IndexBuild, Scanned};
use crate::btree::build::Row;
use crate::pg::storage::temp_files::TempFiles;
use crate::pg::sys::raw::called_by_server;
use crate::pg::{IndexValues, session};

/// A worker of another release finds nothing under it, and leaves the work to the others.
const KEY: u64 = xxhash_rust::const_xxh3::xxh3_64(env!("CARGO_PKG_VERSION").as_bytes()) >> 8;

/// What all processes must agree on.
#[derive(Clone, Copy)]
pub struct Task {
    pub blocks: u32,
    /// For them all.
    pub memory: usize,
    pub processes: usize,
}

/// What a worker has done.
#[derive(Clone, Default)]
pub struct Part {
    pub scanned: Scanned,
    /// Where its file lists its runs.
    pub runs: Range<u64>,
    pub peak_memory: usize,
}

#[derive(Default)]
struct Report(Part, pg_sys::BufferUsage, pg_sys::WalUsage);

struct Shared {
    table: Oid,
    index: Oid,
    is_unique: bool,
    query_id: i64,
    task: Task,
    files: pg_sys::SharedFileSet,
}

/// What follows [`KEY`] in the table of contents.
const SCAN: u64 = KEY + 1;
const REPORTS: u64 = KEY + 2;
const QUERY: u64 = KEY + 3;

/// One process's place in a parallel build.
pub struct Share<'a> {
    build: &'a IndexBuild<'a>,
    contents: *mut pg_sys::shm_toc,
    /// 0 for the leader.
    process: usize,
    pub task: Task,
}

impl Share<'_> {
    pub fn files(&self) -> TempFiles {
        // SAFETY: the memory and the set last until the process is done with its share.
        unsafe {
            let shared = pg_sys::shm_toc_lookup(self.contents, KEY, false).cast::<Shared>();
            TempFiles::of_set(&raw mut (*shared).files, self.process)
        }
    }

    /// Gives `take` the entries of the blocks that no other process has claimed.
    pub fn scan(&self, take: impl FnMut(&IndexValues<'_>, Row)) -> Scanned {
        // SAFETY: the leader has set the scan up for this table.
        unsafe {
            let shared = pg_sys::shm_toc_lookup(self.contents, SCAN, false).cast();
            let scan = pg_sys::table_beginscan_parallel(self.build.table.as_ptr(), shared);
            self.build.scan_with(scan, self.process == 0, take)
        }
    }
}

/// Workers that have been launched. After an error the abort ends them.
#[must_use]
pub struct Workers<'a> {
    context: *mut pg_sys::ParallelContext,
    pub share: Share<'a>,
}

/// The name under which this process has loaded the library, and so its workers will.
fn library() -> *const c_char {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is in the library, which is never unloaded.
    unsafe {
        assert!(libc::dladdr(library as _, found.as_mut_ptr()) != 0);
        found.assume_init().dli_fname
    }
}

impl<'a> Workers<'a> {
    /// Launches as many as the task has beside the leader, or fewer. `None` if none can start.
    pub fn launch(build: &'a IndexBuild<'a>, task: Task) -> Option<Self> {
        let (table, count) = (build.table.as_ptr(), task.processes - 1);
        // SAFETY: each chunk is estimated, and then filled before any worker starts.
        let workers = unsafe {
            let any = &raw mut pg_sys::SnapshotAnyData;
            let query = pg_sys::debug_query_string.as_ref().map_or(c"", |it| CStr::from_ptr(it));
            pg_sys::EnterParallelMode();
            let context = pg_sys::CreateParallelContext(
                library(),
                c"bulkheap_build_worker".as_ptr(),
                count as i32,
            );
            let chunks = [
                (KEY, size_of::<Shared>()),
                (SCAN, pg_sys::table_parallelscan_estimate(table, any)),
                (REPORTS, count * size_of::<Report>()),
                (QUERY, query.count_bytes() + 1),
            ];
            for (_, size) in chunks {
                (*context).estimator.space_for_chunks +=
                    size.next_multiple_of(pg_sys::ALIGNOF_BUFFER as usize);
                (*context).estimator.number_of_keys += 1;
            }
            pg_sys::InitializeParallelDSM(context);
            let contents = (*context).toc;
            if !(*context).seg.is_null() {
                let [shared, scan, reports, text] = chunks.map(|(key, size)| {
                    let chunk = pg_sys::shm_toc_allocate(contents, size);
                    pg_sys::shm_toc_insert(contents, key, chunk);
                    chunk
                });
                let shared = shared.cast::<Shared>();
                shared.write(Shared {
                    table: build.table.oid(),
                    index: build.index.oid(),
                    is_unique: build.index.is_unique(),
                    query_id: session::query_id(),
                    task,
                    files: Default::default(),
                });
                pg_sys::SharedFileSetInit(&raw mut (*shared).files, (*context).seg);
                pg_sys::table_parallelscan_initialize(table, scan.cast(), any);
                (0..count).for_each(|n| reports.cast::<Report>().add(n).write(Report::default()));
                text.copy_from_nonoverlapping(query.as_ptr().cast(), query.count_bytes() + 1);
                pg_sys::LaunchParallelWorkers(context);
            }
            Self { context, share: Share { build, contents, process: 0, task } }
        };
        if workers.count() == 0 {
            workers.end();
            return None;
        }
        Some(workers)
    }

    pub fn count(&self) -> usize {
        // SAFETY: the context lasts until `end`.
        unsafe { (*self.context).nworkers_launched as usize }
    }

    /// Waits for them, and raises any error of theirs. The first one's file has number 1.
    pub fn wait(&self) -> Vec<Part> {
        // SAFETY: each has a report, which it has stopped writing to.
        unsafe {
            pg_sys::WaitForParallelWorkersToFinish(self.context);
            let reports =
                pg_sys::shm_toc_lookup(self.share.contents, REPORTS, false).cast::<Report>();
            let read = |Report(part, buffers, wal): &mut Report| {
                pg_sys::InstrAccumParallelQuery(buffers, wal);
                part.clone()
            };
            std::slice::from_raw_parts_mut(reports, self.count()).iter_mut().map(read).collect()
        }
    }

    /// Removes their files, which must be closed.
    pub fn end(self) {
        // SAFETY: each step is taken once.
        unsafe {
            pg_sys::DestroyParallelContext(self.context);
            pg_sys::ExitParallelMode();
        }
    }
}

type Help = fn(&IndexBuild<'_>, &Share<'_>) -> Part;

static HELP: OnceLock<Help> = OnceLock::new();

/// Names what each worker does. It must close its files.
pub fn register(help: Help) {
    HELP.get_or_init(|| help);
}

#[cfg_attr(not(feature = "no-entrypoint"), unsafe(no_mangle))]
unsafe extern "C-unwind" fn bulkheap_build_worker(
    segment: *mut pg_sys::dsm_segment,
    contents: *mut pg_sys::shm_toc,
) {
    let (table_lock, index_lock) =
        (pg_sys::ShareLock as LOCKMODE, pg_sys::AccessExclusiveLock as LOCKMODE);
    // SAFETY: the leader has filled the chunks, and holds both locks for its group.
    let work = || unsafe {
        let shared = pg_sys::shm_toc_lookup(contents, KEY, true).cast::<Shared>();
        let Some(&Shared { table, index, is_unique, query_id, task, .. }) = shared.as_ref() else {
            return;
        };
        pg_sys::debug_query_string = pg_sys::shm_toc_lookup(contents, QUERY, false).cast();
        pg_sys::pgstat_report_activity(
            pg_sys::BackendState::STATE_RUNNING,
            pg_sys::debug_query_string,
        );
        pg_sys::pgstat_report_query_id(query_id as _, false);
        let (table, index) =
            (pg_sys::table_open(table, table_lock), pg_sys::index_open(index, index_lock));
        pg_sys::SharedFileSetAttach(&raw mut (*shared).files, segment);
        pg_sys::InstrStartParallelQuery();
        let (info, number) = (pg_sys::BuildIndexInfo(index), pg_sys::ParallelWorkerNumber as usize);
        // CLUSTER checks no constraint.
        (*info).ii_Unique = is_unique;
        let build = IndexBuild::from_raw(table, index, info);
        let share = Share { build: &build, contents, process: number + 1, task };
        let report =
            &mut *pg_sys::shm_toc_lookup(contents, REPORTS, false).cast::<Report>().add(number);
        report.0 = HELP.get().expect("set when the library is loaded")(&build, &share);
        pg_sys::InstrEndParallelQuery(&mut report.1, &mut report.2);
        pg_sys::index_close(index, index_lock);
        pg_sys::table_close(table, table_lock);
    };
    // SAFETY: the server has called us.
    unsafe { called_by_server(work) }
}
