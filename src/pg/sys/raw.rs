//! What PostgreSQL exports and `pg_sys` lacks. Calls to these functions need [`guarded`].

use std::ffi::c_int;

/// Calls a server function through a pointer or a declaration of ours, turning its error into a
/// panic. The closure must hold nothing to drop, and must not panic.
pub use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
/// Runs the body of a function that the server calls, turning a panic into its error.
pub use pgrx::pg_sys::panic::pgrx_extern_c_guard as called_by_server;
use pgrx::pg_sys::*;

/// From `heapam_xlog.h`.
pub const XLOG_HEAP2_MULTI_INSERT: u8 = 0x50;
pub const XLOG_HEAP_INIT_PAGE: u8 = 0x80;

/// From `toast_helper.h`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ToastAttrInfo {
    pub old_value: *mut varlena,
    pub size: i32,
    pub flags: u8,
    pub compression: u8,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ToastTupleContext {
    pub table: Relation,
    pub values: *mut Datum,
    pub nulls: *mut bool,
    pub old_values: *mut Datum,
    pub old_nulls: *mut bool,
    pub flags: u8,
    pub columns: *mut ToastAttrInfo,
}

pub const TOAST_NEEDS_CHANGE: u8 = 0x08;
pub const TOASTCOL_IGNORE: u8 = 0x10;
pub const TOASTCOL_INCOMPRESSIBLE: u8 = 0x20;

/// From `hio.h`. Before 16 the server uses only the first two fields.
#[repr(C)]
pub struct BulkInsertStateData {
    pub strategy: BufferAccessStrategy,
    pub current_buffer: Buffer,
    pub next_free: BlockNumber,
    pub last_free: BlockNumber,
    pub already_extended_by: u32,
}

/// `DR_intorel`, private to `createas.c`.
#[repr(C)]
pub struct IntoReceiver {
    pub base: DestReceiver,
    pub into: *mut IntoClause,
    pub relation: Relation,
    pub address: ObjectAddress,
    pub command: CommandId,
    pub options: c_int,
    pub bulk_state: *mut BulkInsertStateData,
}

/// `DR_transientrel`, private to `matview.c`.
#[repr(C)]
pub struct TransientReceiver {
    pub base: DestReceiver,
    pub oid: Oid,
    pub relation: Relation,
    pub command: CommandId,
    pub options: c_int,
    pub bulk_state: *mut BulkInsertStateData,
}

/// From `nbtree.h`. Only the server makes one, with room for its keys.
#[repr(C)]
pub struct BTScanInsertData {
    /// From `heapkeyspace` to the flag for a backward or pivot search.
    pub flags: [bool; 5],
    pub scantid: ItemPointer,
    pub keysz: c_int,
    pub scankeys: [ScanKeyData; 0],
}

/// From `nbtree.h`.
#[repr(C)]
pub struct BTOptions {
    pub header: i32,
    pub fillfactor: c_int,
    pub deprecated: f64,
    pub deduplicate_items: bool,
}

/// The start of the struct in `partcache.h`.
#[repr(C)]
pub struct PartitionKeyData {
    pub strategy: super::version::PartitionStrategy,
    pub partnatts: i16,
    pub partattrs: *mut AttrNumber,
    pub partexprs: *mut List,
    pub partopfamily: *mut Oid,
    pub partopcintype: *mut Oid,
    pub partsupfunc: *mut FmgrInfo,
    pub partcollation: *mut Oid,
}

/// The start of the struct in `execParallel.h`.
#[repr(C)]
pub struct ParallelExecutorInfo {
    pub top: *mut PlanState,
    pub context: *mut ParallelContext,
}

pub type BTStack = *mut std::ffi::c_void;

/// From `nbtxlog.h`.
pub const XLOG_BTREE_INSERT_LEAF: u8 = 0x00;
pub const XLOG_BTREE_SPLIT_R: u8 = 0x40;

unsafe extern "C-unwind" {
    // nbtree.h
    pub fn _bt_metaversion(index: Relation, heapkeyspace: *mut bool, allequalimage: *mut bool);
    pub fn _bt_mkscankey(index: Relation, tuple: IndexTuple) -> *mut BTScanInsertData;
    pub fn _bt_compare(index: Relation, key: *mut BTScanInsertData, page: Page, offset: u16)
    -> i32;
    pub fn _bt_freestack(stack: BTStack);
    pub fn _bt_relbuf(index: Relation, buffer: Buffer);
    pub fn _bt_getbuf(index: Relation, block: BlockNumber, access: c_int) -> Buffer;
    pub fn _bt_vacuum_cycleid(index: Relation) -> u16;
    pub fn _bt_truncate(
        index: Relation,
        last_left: IndexTuple,
        first_right: IndexTuple,
        key: *mut BTScanInsertData,
    ) -> IndexTuple;
    pub fn _bt_doinsert(
        index: Relation,
        tuple: IndexTuple,
        check: IndexUniqueCheck::Type,
        is_unchanged: bool,
        table: Relation,
    ) -> bool;
    pub fn _bt_bottomupdel_pass(
        index: Relation,
        leaf: Buffer,
        table: Relation,
        size: usize,
    ) -> bool;
    // Those below that `pg_sys` has too are for several calls under one guard.
    // bufmgr.h
    pub fn ReleaseAndReadBuffer(buffer: Buffer, table: Relation, block: BlockNumber) -> Buffer;
    pub fn LockBuffer(buffer: Buffer, mode: c_int);
    pub fn ReleaseBuffer(buffer: Buffer);
    // heapam.h
    pub fn heap_hot_search_buffer(
        tid: ItemPointer,
        table: Relation,
        buffer: Buffer,
        snapshot: Snapshot,
        found: HeapTuple,
        all_dead: *mut bool,
        is_first_call: bool,
    ) -> bool;
    pub fn heap_lock_tuple(
        table: Relation,
        tuple: HeapTuple,
        command: CommandId,
        mode: LockTupleMode::Type,
        wait: LockWaitPolicy::Type,
        follows_updates: bool,
        pinned: *mut Buffer,
        failure: *mut TM_FailureData,
    ) -> TM_Result::Type;
    // snapmgr.h
    pub fn GetTransactionSnapshot() -> Snapshot;
    pub fn PushActiveSnapshot(snapshot: Snapshot);
    pub fn GetActiveSnapshot() -> Snapshot;
    pub fn PopActiveSnapshot();
    // fmgrprotos.h and functions.h
    pub fn RI_FKey_check_ins(call: FunctionCallInfo) -> Datum;
    pub fn RI_FKey_check_upd(call: FunctionCallInfo) -> Datum;
    pub fn fmgr_sql(call: FunctionCallInfo) -> Datum;
    // timeout.h and proc.h. None of them can fail but the first.
    pub fn RegisterTimeout(id: c_int, handler: extern "C" fn()) -> c_int;
    pub fn enable_timeout_after(id: c_int, milliseconds: c_int);
    pub fn get_timeout_active(id: c_int) -> bool;
    pub fn CheckDeadLockAlert();
    // execParallel.h
    pub fn ExecInitParallelPlan(
        top: *mut PlanState,
        estate: *mut EState,
        parameters: *mut Bitmapset,
        workers: c_int,
        rows_needed: i64,
    ) -> *mut ParallelExecutorInfo;
    pub fn ExecParallelFinish(executor: *mut ParallelExecutorInfo);
    pub fn ExecParallelCleanup(executor: *mut ParallelExecutorInfo);
    // nodeHash.h. It cannot fail.
    pub fn ExecHashAccumInstrumentation(sizes: *mut HashInstrumentation, table: HashJoinTable);
    // keywords.h and kwlookup.h. It cannot fail.
    pub static ScanKeywords: std::ffi::c_void;
    pub fn ScanKeywordLookup(
        word: *const std::ffi::c_char,
        keywords: *const std::ffi::c_void,
    ) -> c_int;
    // toast_helper.h
    pub fn toast_tuple_init(context: *mut ToastTupleContext);
    pub fn toast_tuple_find_biggest_attribute(
        context: *mut ToastTupleContext,
        for_compression: bool,
        check_main: bool,
    ) -> c_int;
    pub fn toast_tuple_try_compression(context: *mut ToastTupleContext, column: c_int);
    // toast_compression.h
    pub static default_toast_compression: c_int;
    // toast_internals.h
    pub fn toast_get_valid_index(toast_table: Oid, lock: LOCKMODE) -> Oid;
    // worker_internal.h. A `Subscription` begins with its OID.
    pub static MySubscription: *const Oid;
    pub static MyLogicalRepWorker: *const std::ffi::c_void;
    // copy.h, where `pg_sys` has only a guarded wrapper with another address
    pub fn CopyFromErrorCallback(state: *mut std::ffi::c_void);
    pub fn DoCopy();
    // libpq.h
    pub fn pq_startmsgread();
    pub fn pq_endmsgread();
    pub fn pq_peekbyte() -> c_int;
    pub fn pq_getbytes(to: *mut u8, count: usize) -> c_int;
    // stringinfo.h
    pub fn enlargeStringInfo(string: StringInfo, more: c_int);
    // backend_progress.h. It cannot fail, and is called too often for a guard.
    pub fn pgstat_progress_update_param(column: c_int, value: i64);
    // predicate.h
    pub fn CheckForSerializableConflictIn(relation: Relation, tid: ItemPointer, block: BlockNumber);
    pub fn PredicateLockPageSplit(index: Relation, old: BlockNumber, new: BlockNumber);
    pub fn TransferPredicateLocksToHeapRelation(index: Relation);
    // execPartition.h
    pub fn ExecFindPartition(
        state: *mut ModifyTableState,
        root: *mut ResultRelInfo,
        routing: *mut PartitionTupleRouting,
        slot: *mut TupleTableSlot,
        estate: *mut EState,
    ) -> *mut ResultRelInfo;
    pub fn ExecSetupPartitionTupleRouting(
        estate: *mut EState,
        root: Relation,
    ) -> *mut PartitionTupleRouting;
    pub fn ExecCleanupTupleRouting(
        state: *mut ModifyTableState,
        routing: *mut PartitionTupleRouting,
    );
    // nodeModifyTable.h
    pub fn ExecComputeStoredGenerated(
        table: *mut ResultRelInfo,
        estate: *mut EState,
        slot: *mut TupleTableSlot,
        command: CmdType::Type,
    );
    // partition.h
    pub fn get_partition_ancestors(partition: Oid) -> *mut List;
    pub fn get_default_partition_oid(parent: Oid) -> Oid;
    pub fn index_get_partition(partition: Relation, parent_index: Oid) -> Oid;
    // partcache.h
    pub fn RelationGetPartitionKey(table: Relation) -> *const PartitionKeyData;
    pub fn RelationGetPartitionQual(partition: Relation) -> *mut List;
    // pg_inherits.h
    pub fn find_inheritance_children(parent: Oid, lock: LOCKMODE) -> *mut List;
    pub fn find_all_inheritors(parent: Oid, lock: LOCKMODE, parents: *mut *mut List) -> *mut List;
}
