//! What PostgreSQL exports and `pg_sys` lacks. Calls to these functions need [`guarded`].

use std::ffi::c_int;

/// Calls a server function through a pointer or a declaration of ours, turning its error into a
/// panic. The closure must hold nothing to drop, and must not panic.
pub use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
/// Runs the body of a function that the server calls, turning a panic into its error.
pub use pgrx::pg_sys::panic::pgrx_extern_c_guard as called_by_server;
use pgrx::pg_sys::*;

/// From `heapam_xlog.h`: `XLOG_HEAP2_MULTI_INSERT | XLOG_HEAP_INIT_PAGE`.
pub const MULTI_INSERT_ON_NEW_PAGE: u8 = 0x50 | 0x80;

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

unsafe extern "C-unwind" {
    // worker_internal.h
    pub static MyLogicalRepWorker: *const std::ffi::c_void;
    // copy.h, where `pg_sys` has only a guarded wrapper with another address
    pub fn CopyFromErrorCallback(state: *mut std::ffi::c_void);
    // predicate.h
    pub fn CheckForSerializableConflictIn(relation: Relation, tid: ItemPointer, block: BlockNumber);
    pub fn TransferPredicateLocksToHeapRelation(index: Relation);
    // execPartition.h
    pub fn ExecFindPartition(
        state: *mut ModifyTableState,
        root: *mut ResultRelInfo,
        routing: *mut PartitionTupleRouting,
        slot: *mut TupleTableSlot,
        estate: *mut EState,
    ) -> *mut ResultRelInfo;
    // nodeModifyTable.h
    pub fn ExecComputeStoredGenerated(
        table: *mut ResultRelInfo,
        estate: *mut EState,
        slot: *mut TupleTableSlot,
        command: CmdType::Type,
    );
    // partition.h
    pub fn get_partition_ancestors(partition: Oid) -> *mut List;
    // partcache.h
    pub fn RelationGetPartitionQual(partition: Relation) -> *mut List;
    // pg_inherits.h
    pub fn find_inheritance_children(parent: Oid, lock: LOCKMODE) -> *mut List;
    pub fn find_all_inheritors(parent: Oid, lock: LOCKMODE, parents: *mut *mut List) -> *mut List;
}
