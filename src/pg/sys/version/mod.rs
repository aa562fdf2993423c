//! Every difference between PostgreSQL 14 to 18 that this crate meets.
//!
//! Each function here has the safety conditions of the server functions that it calls.

#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use pgrx::pg_sys::*;

use super::raw::{self, BTScanInsertData, BTStack};

/// Keeps the block of the first arm that names this version, or else the last.
macro_rules! by_version {
    (_ => { $($body:tt)* }) => {{ $($body)* }};
    ($($version:literal)|+ => { $($body:tt)* } $($later:tt)+) => {{
        #[cfg(any($(feature = $version),+))]
        { $($body)* }
        #[cfg(not(any($(feature = $version),+)))]
        { by_version! { $($later)+ } }
    }};
}

mod copy;
mod explain;
mod modify;
mod pgstat;
pub mod replication;
pub use copy::{
    RangeTable, call_input_function, check_domain, default_marker, has_client_data,
    init_range_table, nth_default, range_table_for, range_table_of_copy, range_table_of_query,
    skips_row,
};
pub use explain::install_explain_hooks;
pub use modify::{
    Match, WhenClause, count_merged, evaluate_projection, has_old_row, insert_index_tuples,
    is_merge, join_condition, merge_expressions, queue_delete_triggers, queue_update_triggers,
    set_returned_row, trigger_table, update_row, when_clauses,
};
pub use pgstat::{count_extension, count_index_scan, counted_table};

/// Expands `$define!` with the arguments that the ExecutorRun hook has after its row count.
#[cfg(feature = "pg18")]
macro_rules! with_executor_run_arguments {
    ($define:ident) => {
        $define!();
    };
}
#[cfg(not(feature = "pg18"))]
macro_rules! with_executor_run_arguments {
    ($define:ident) => {
        $define!(execute_once: bool);
    };
}
pub(in crate::pg) use with_executor_run_arguments;

/// Expands `$define!` with the arguments that the ExecutorCheckPerms hook has after its range table.
#[cfg(any(feature = "pg14", feature = "pg15"))]
macro_rules! with_check_permissions_arguments {
    ($define:ident) => {
        $define!();
    };
}
#[cfg(not(any(feature = "pg14", feature = "pg15")))]
macro_rules! with_check_permissions_arguments {
    ($define:ident) => {
        $define!(permissions: *mut pg_sys::List);
    };
}
pub(in crate::pg) use with_check_permissions_arguments;

#[cfg(any(feature = "pg14", feature = "pg15"))]
pub type FileLocator = RelFileNode;
#[cfg(not(any(feature = "pg14", feature = "pg15")))]
pub type FileLocator = RelFileLocator;

pub type NewFileCallback = Option<
    unsafe extern "C-unwind" fn(
        Relation,
        *const FileLocator,
        c_char,
        *mut TransactionId,
        *mut MultiXactId,
    ),
>;

pub fn new_file_callback(routine: &mut TableAmRoutine) -> &mut NewFileCallback {
    by_version! {
        "pg14" | "pg15" => { &mut routine.relation_set_new_filenode }
        _ => { &mut routine.relation_set_new_filelocator }
    }
}

/// Makes a misspelt setting under `prefix` a warning or an error.
pub fn reserve_settings_prefix(prefix: &CStr) {
    by_version! {
        "pg14" => { unsafe { EmitWarningsOnPlaceholders(prefix.as_ptr()) } }
        _ => { unsafe { MarkGUCPrefixReserved(prefix.as_ptr()) } }
    }
}

/// The record of one of the server's own settings.
pub unsafe fn find_setting(name: &CStr) -> *mut config_generic {
    by_version! {
        "pg14" | "pg15" => { unsafe {
            let all = std::slice::from_raw_parts(get_guc_variables(), GetNumConfigOptions() as usize);
            *all.iter().find(|&&it| CStr::from_ptr((*it).name) == name).expect("it is built in")
        } }
        _ => { unsafe { find_option(name.as_ptr(), false, false, PGERROR as i32) } }
    }
}

/// `TupleDescAttr(descriptor, 0)`.
#[inline(always)]
pub unsafe fn first_attribute(descriptor: TupleDesc) -> *const FormData_pg_attribute {
    unsafe {
        by_version! {
            "pg14" | "pg15" | "pg16" | "pg17" => { (&raw const (*descriptor).attrs).cast() }
            _ => {
                let compact = (&raw const (*descriptor).compact_attrs).cast::<CompactAttribute>();
                compact.add((*descriptor).natts as usize).cast()
            }
        }
    }
}

/// The subtransactions that first and last gave a table new storage in this transaction, or 0.
pub fn new_storage(it: &RelationData) -> (SubTransactionId, SubTransactionId) {
    by_version! {
        "pg14" | "pg15" => { (it.rd_firstRelfilenodeSubid, it.rd_newRelfilenodeSubid) }
        _ => { (it.rd_firstRelfilelocatorSubid, it.rd_newRelfilelocatorSubid) }
    }
}

pub fn file_of(relation: &RelationData) -> FileLocator {
    by_version! {
        "pg14" | "pg15" => { relation.rd_node }
        _ => { relation.rd_locator }
    }
}

/// That of one of this backend's temporary tables, by the columns of its `pg_class` row.
pub unsafe fn open_temporary_file(tablespace: Oid, file: Oid) -> SMgrRelation {
    unsafe {
        let tablespace = if tablespace == InvalidOid { MyDatabaseTableSpace } else { tablespace };
        let file = by_version! {
            "pg14" | "pg15" => { RelFileNode { spcNode: tablespace, dbNode: MyDatabaseId, relNode: file } }
            _ => { RelFileLocator { spcOid: tablespace, dbOid: MyDatabaseId, relNumber: file } }
        };
        by_version! {
            "pg14" | "pg15" | "pg16" => { smgropen(file, MyBackendId) }
            _ => { smgropen(file, MyProcNumber) }
        }
    }
}

/// Lengthens a file of `first` blocks by these pages, and has the next checkpoint sync them.
pub unsafe fn append_blocks(file: SMgrRelation, first: BlockNumber, pages: &[Page]) {
    let main = ForkNumber::MAIN_FORKNUM;
    let one_by_one = || {
        for (&page, block) in pages.iter().zip(first..) {
            unsafe { smgrextend(file, main, block, page.cast(), false) }
        }
    };
    by_version! {
        "pg14" | "pg15" | "pg16" => { one_by_one() }
        _ => {
            // No function extends by many pages. A write does, within a segment that exists.
            let (offset, count) = (first % RELSEG_SIZE, pages.len() as u32);
            if offset == 0 || offset + count > RELSEG_SIZE {
                return one_by_one();
            }
            let write = || unsafe { smgrwritev(file, main, first, pages.as_ptr() as _, count, false) };
            pgrx::PgTryBuilder::new(write)
                .catch_others(|error| {
                    // For the error that stock gives when the disk is full.
                    one_by_one();
                    error.rethrow()
                })
                .execute()
        }
    }
}

/// Writes a block that exists, and has the next checkpoint sync it.
pub unsafe fn write_block(file: SMgrRelation, block: BlockNumber, page: Page) {
    let main = ForkNumber::MAIN_FORKNUM;
    by_version! {
        "pg14" | "pg15" | "pg16" => { unsafe { smgrwrite(file, main, block, page.cast(), false) } }
        _ => { unsafe { smgrwritev(file, main, block, [page].as_ptr() as _, 1, false) } }
    }
}

pub unsafe fn create_shared_file(set: *mut SharedFileSet, name: &CStr) -> *mut BufFile {
    let create = || {
        by_version! {
            "pg14" => { unsafe { raw::BufFileCreateShared(set, name.as_ptr()) } }
            _ => { unsafe { raw::BufFileCreateFileSet(&raw mut (*set).fs, name.as_ptr()) } }
        }
    };
    unsafe { raw::guarded(create) }
}

/// For reading.
pub unsafe fn open_shared_file(set: *mut SharedFileSet, name: &CStr) -> *mut BufFile {
    let open = || {
        by_version! {
            "pg14" => { unsafe { raw::BufFileOpenShared(set, name.as_ptr(), libc::O_RDONLY) } }
            _ => { unsafe { raw::BufFileOpenFileSet(&raw mut (*set).fs, name.as_ptr(), libc::O_RDONLY, false) } }
        }
    };
    unsafe { raw::guarded(open) }
}

/// `RelationGetSmgr`.
pub unsafe fn storage_manager(relation: Relation) -> SMgrRelation {
    unsafe {
        if (*relation).rd_smgr.is_null() {
            let storage = smgropen(file_of(&*relation), (*relation).rd_backend);
            by_version! {
                "pg14" | "pg15" | "pg16" => { smgrsetowner(&raw mut (*relation).rd_smgr, storage) }
                _ => {
                    (*relation).rd_smgr = storage;
                    smgrpin(storage);
                }
            }
        }
        (*relation).rd_smgr
    }
}

/// Adds pages to a table under its extension lock, and returns how many: at least one, at most
/// `buffers.len()`. Their buffers are pinned and not locked.
pub unsafe fn extend(
    relation: Relation,
    strategy: BufferAccessStrategy,
    buffers: &mut [Buffer],
) -> usize {
    let main = ForkNumber::MAIN_FORKNUM;
    by_version! {
        "pg14" | "pg15" => { unsafe {
            let fair_share = if (*relation).rd_islocaltemp {
                num_temp_buffers / 8
            } else {
                NBuffers / MaxBackends
            };
            let count = buffers.len().min(fair_share.max(1) as usize);
            let (append, mode) = (InvalidBlockNumber, ReadBufferMode::RBM_NORMAL);
            LockRelationForExtension(relation, ExclusiveLock as LOCKMODE);
            for buffer in &mut buffers[..count] {
                *buffer = ReadBufferExtended(relation, main, append, mode, strategy);
            }
            UnlockRelationForExtension(relation, ExclusiveLock as LOCKMODE);
            count
        } }
        _ => { unsafe {
            let table = BufferManagerRelation { rel: relation, ..Default::default() };
            let (wanted, mut count) = (buffers.len() as u32, 0);
            ExtendBufferedRelBy(table, main, strategy, 0, wanted, buffers.as_mut_ptr(), &mut count);
            count as usize
        } }
    }
}

/// The map from the root's columns to those of a partition that a row was routed to, or null.
pub unsafe fn root_to_partition_map(
    partition: *mut ResultRelInfo,
    _estate: *mut EState,
) -> *mut TupleConversionMap {
    by_version! {
        "pg14" | "pg15" => { unsafe { (*partition).ri_RootToPartitionMap } }
        _ => { unsafe { ExecGetRootToChildMap(partition, _estate) } }
    }
}

/// Counts rows that a query produced, after its run has summed those it saw.
pub fn add_processed(estate: &mut EState, rows: u64) {
    estate.es_processed += rows;
    by_version! {
        "pg14" | "pg15" => {}
        _ => { estate.es_total_processed += rows; }
    }
}

/// Gives a relation an empty file. An abort gives it the old one back.
pub unsafe fn set_new_file(relation: Relation, persistence: c_char) {
    by_version! {
        "pg14" | "pg15" => { unsafe { RelationSetNewRelfilenode(relation, persistence) } }
        _ => { unsafe { RelationSetNewRelfilenumber(relation, persistence) } }
    }
}

/// `_bt_search`, which leaves the leaf pinned, and locked as `access` asks. Needs a guard.
pub unsafe fn search_btree(
    index: Relation,
    _table: Relation,
    key: *mut BTScanInsertData,
    leaf: *mut Buffer,
    access: i32,
) -> BTStack {
    by_version! {
        "pg14" | "pg15" => { unsafe { raw::_bt_search(index, key, leaf, access, null_mut()) } }
        "pg16" => { unsafe { raw::_bt_search(index, _table, key, leaf, access, null_mut()) } }
        _ => { unsafe { raw::_bt_search(index, _table, key, leaf, access) } }
    }
}

/// A new or recycled page of a B-tree, locked. Needs a guard.
pub unsafe fn allocate_btree_page(index: Relation, _table: Relation) -> Buffer {
    by_version! {
        "pg14" | "pg15" => { unsafe { raw::_bt_getbuf(index, InvalidBlockNumber, BUFFER_LOCK_EXCLUSIVE as i32) } }
        _ => { unsafe { raw::_bt_allocbuf(index, _table) } }
    }
}

/// `_bt_finish_split`, which releases `left`. Needs a guard.
pub unsafe fn finish_btree_split(
    index: Relation,
    _table: Relation,
    left: Buffer,
    stack: raw::BTStack,
) {
    by_version! {
        "pg14" | "pg15" => { unsafe { raw::_bt_finish_split(index, left, stack) } }
        _ => { unsafe { raw::_bt_finish_split(index, _table, left, stack) } }
    }
}

pub fn has_distinct_nulls(_index: &FormData_pg_index) -> bool {
    by_version! {
        "pg14" => { true }
        _ => { !_index.indnullsnotdistinct }
    }
}

/// `_bt_getroot`, for reading. It gives no buffer for an index with no page. Needs a guard.
pub unsafe fn btree_root(index: Relation, _table: Relation) -> Buffer {
    by_version! {
        "pg14" | "pg15" => { unsafe { raw::_bt_getroot(index, raw::BT_READ as i32) } }
        _ => { unsafe { raw::_bt_getroot(index, _table, raw::BT_READ as i32) } }
    }
}

pub unsafe fn begin_index_scan(
    table: Relation,
    index: Relation,
    snapshot: Snapshot,
    keys: i32,
) -> IndexScanDesc {
    by_version! {
        "pg18" => { unsafe { index_beginscan(table, index, snapshot, null_mut(), keys, 0) } }
        _ => { unsafe { index_beginscan(table, index, snapshot, keys, 0) } }
    }
}

/// `ExecCopySlotMinimalTuple`. Needs a guard.
pub unsafe fn copy_minimal_tuple(slot: *mut TupleTableSlot) -> MinimalTuple {
    let copy = unsafe { (*(*slot).tts_ops).copy_minimal_tuple.unwrap_unchecked() };
    by_version! {
        "pg18" => { unsafe { copy(slot, 0) } }
        _ => { unsafe { copy(slot) } }
    }
}

/// Where a query has the list that says whose privileges it needs.
pub fn permissions_of(estate: &mut EState) -> *mut *mut List {
    by_version! {
        "pg14" | "pg15" => { &raw mut estate.es_range_table }
        _ => { &raw mut estate.es_rteperminfos }
    }
}

/// A copy of such a list that every check passes.
pub unsafe fn as_superuser(permissions: *mut List) -> *mut List {
    let copy: *mut List = unsafe { copyObjectImpl(permissions.cast()) }.cast();
    let entries = by_version! {
        "pg14" | "pg15" => { unsafe { crate::pg::nodes::pointers::<RangeTblEntry>(copy) } }
        _ => { unsafe { crate::pg::nodes::pointers::<RTEPermissionInfo>(copy) } }
    };
    entries.for_each(|entry| unsafe { (*entry).checkAsUser = raw::BOOTSTRAP_SUPERUSERID.into() });
    copy
}

/// For the statistics of workers, which came with 18.
pub fn count_workers(_estate: &mut EState, _launched: &ParallelContext) {
    by_version! {
        "pg18" => {
            _estate.es_parallel_workers_to_launch += _launched.nworkers_to_launch;
            _estate.es_parallel_workers_launched += _launched.nworkers_launched;
        }
        _ => {}
    }
}

#[inline]
pub fn local_transaction_id() -> LocalTransactionId {
    by_version! {
        "pg14" | "pg15" | "pg16" => { unsafe { (*MyProc).lxid } }
        _ => { unsafe { (*MyProc).vxid.lxid } }
    }
}

/// Whether a lock's holder is a parallel worker of this backend's.
pub fn is_own_worker(holder: VirtualTransactionId) -> bool {
    let process = by_version! {
        "pg14" | "pg15" | "pg16" => { unsafe { raw::BackendIdGetProc(holder.backendId) } }
        _ => { unsafe { raw::ProcNumberGetProc(holder.procNumber) } }
    };
    unsafe { process.as_ref().is_some_and(|it| it.lockGroupLeader == MyProc) }
}

/// Whether the current role has the privileges of the table's owner.
pub fn owns_table(table: Oid) -> bool {
    by_version! {
        "pg14" | "pg15" => { unsafe { pg_class_ownercheck(table, GetUserId()) } }
        _ => { unsafe { object_ownercheck(RelationRelationId, table, GetUserId()) } }
    }
}

pub fn may_use_schema(schema: Oid) -> bool {
    AclResult::ACLCHECK_OK
        == by_version! {
            "pg14" | "pg15" => { unsafe { pg_namespace_aclcheck(schema, GetUserId(), ACL_USAGE as _) } }
            _ => { unsafe { object_aclcheck(NamespaceRelationId, schema, GetUserId(), ACL_USAGE as _) } }
        }
}

/// From 17, a partitioned table names the access method of its future partitions.
pub const PARTITIONED_TABLES_HAVE_ACCESS_METHOD: bool =
    cfg!(any(feature = "pg17", feature = "pg18"));

/// What heap makes for a bulk insert, with a ring of ours.
pub fn bulk_insert_state(strategy: BufferAccessStrategy) -> raw::BulkInsertStateData {
    let current_buf = InvalidBuffer as Buffer;
    by_version! {
        "pg14" | "pg15" => { raw::BulkInsertStateData { strategy, current_buf } }
        _ => {
            let (next_free, last_free) = (InvalidBlockNumber, InvalidBlockNumber);
            raw::BulkInsertStateData { strategy, current_buf, next_free, last_free, already_extended_by: 0 }
        }
    }
}

/// Before 17 an insert keeps nothing of an index's file.
pub unsafe fn end_index_inserts(_index: Relation, _info: *mut IndexInfo) {
    by_version! {
        "pg14" | "pg15" | "pg16" => {}
        _ => {
            unsafe {
                index_insert_cleanup(_index, _info);
                // Early releases of 17 leave BRIN's ended state here, and crash on its next use.
                (*_info).ii_AmCache = null_mut();
            }
        }
    }
}

/// For a deletion that is not bottom-up. From 15 it names the leaf, for reports of corruption.
pub fn index_delete_op(_index: Relation, _block: BlockNumber) -> TM_IndexDeleteOp {
    by_version! {
        "pg14" => { TM_IndexDeleteOp::default() }
        _ => { TM_IndexDeleteOp { irel: _index, iblknum: _block, ..Default::default() } }
    }
}

/// The column of `pg_constraint` for ON DELETE SET NULL with a list, which came with 15.
pub fn columns_set_on_delete() -> Option<u32> {
    by_version! {
        "pg14" => { None }
        _ => { Some(raw::Anum_pg_constraint_confdelsetcols) }
    }
}
