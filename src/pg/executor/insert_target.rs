//! Executor state for rows whose own is out of reach: a COPY's, an INSERT's in its workers, a cascade's and a subscription's.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, NodeTag};

use crate::pg::sys::memory;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{CopyFromState, InsertOptions, ModifyTableState, Relation, nodes, version};

/// A node like the one that `CopyFrom` makes, which has no plan. The AFTER triggers that it queues
/// are fired by the server, with those of the statement. After an error the abort releases it.
#[must_use]
pub struct InsertTarget(*mut pg_sys::ModifyTableState);

impl InsertTarget {
    /// # Safety
    /// The current memory context lasts until the command ends, and so does the result.
    pub(in crate::pg) unsafe fn of_copy(copy: CopyFromState<'_>) -> Self {
        // SAFETY: the COPY's range table and transition table last as long as the command.
        unsafe {
            let target = Self::open(version::range_table_of_copy(copy.data()), 1, copy.options());
            (*target.0).mt_transition_capture = copy.data().transition_capture;
            target
        }
    }

    /// For the table at `place` in a range table, which stays open until `close`. Outside a worker the
    /// table must be locked already.
    ///
    /// # Safety
    /// The current memory context and the range table last as long as the result.
    pub(in crate::pg) unsafe fn open(
        tables: version::RangeTable,
        place: u32,
        options: InsertOptions,
    ) -> Self {
        // SAFETY: the steps of `CopyFrom`.
        unsafe {
            let estate = pg_sys::CreateExecutorState();
            (*estate).es_output_cid = options.command;
            (*estate).es_snapshot = pg_sys::GetActiveSnapshot();
            memory::within((*estate).es_query_cxt, || {
                version::init_range_table(estate, tables, place);
                let root = nodes::allocate(pg_sys::ResultRelInfo {
                    type_: NodeTag::T_ResultRelInfo,
                    ..Default::default()
                });
                pg_sys::ExecInitResultRelation(estate, root, place);
                let (table, mut routing) = ((*root).ri_RelationDesc, null_mut());
                if Relation::from_raw(table).is_partitioned() {
                    routing = guarded(|| raw::ExecSetupPartitionTupleRouting(estate, table));
                }
                Self(nodes::allocate(pg_sys::ModifyTableState {
                    ps: pg_sys::PlanState {
                        type_: NodeTag::T_ModifyTableState,
                        state: estate,
                        ..Default::default()
                    },
                    operation: CmdType::CMD_INSERT,
                    canSetTag: true,
                    mt_nrels: 1,
                    resultRelInfo: root,
                    rootResultRelInfo: root,
                    mt_partition_tuple_routing: routing,
                    ..Default::default()
                }))
            })
        }
    }

    /// For a table that is locked for writing, in memory of its own that outlasts the subtransaction's statements.
    /// `updated` has the columns, from 0, that an UPDATE assigns to.
    ///
    /// # Safety
    /// It is not used once the current subtransaction has ended.
    pub(in crate::pg) unsafe fn open_kept(
        name: &'static CStr,
        table: Relation<'_>,
        updated: impl Iterator<Item = usize>,
    ) -> Self {
        // SAFETY: the range table is in the same memory.
        unsafe {
            let parent = pg_sys::CurTransactionContext;
            memory::within(
                pg_sys::AllocSetContextCreateInternal(parent, name.as_ptr(), 0, 1024, 8192),
                || {
                    let updated = updated.fold(null_mut(), |set, column| {
                        pg_sys::bms_add_member(
                            set,
                            column as i32 + 1 - pg_sys::FirstLowInvalidHeapAttributeNumber,
                        )
                    });
                    Self::open(
                        version::range_table_for(table.as_ptr(), updated),
                        1,
                        InsertOptions::current_command(),
                    )
                },
            )
        }
    }

    /// # Safety
    /// It is from [`Self::open_kept`].
    pub(in crate::pg) unsafe fn close_kept(self) {
        // SAFETY: its memory has nothing else.
        unsafe {
            let context = (*(*(*self.0).ps.state).es_query_cxt).parent;
            self.close();
            pg_sys::MemoryContextDelete(context);
        }
    }

    /// # Safety
    /// It is not closed within the chosen lifetime.
    pub(in crate::pg) unsafe fn node<'q>(&self) -> ModifyTableState<'q> {
        // SAFETY: the node is initialized, and stays open for `'q`.
        unsafe { ModifyTableState::from_raw(self.0) }
    }

    /// Runs `work` in the node's memory.
    pub fn enter<'q, T>(&'q self, work: impl FnOnce(ModifyTableState<'q>) -> T) -> T {
        // SAFETY: it is open.
        unsafe {
            memory::within((*(*self.0).ps.state).es_query_cxt, || {
                work(ModifyTableState::from_raw(self.0))
            })
        }
    }

    /// While a partition is open, no trigger can drop or truncate it.
    pub(in crate::pg) fn close(self) {
        // SAFETY: the steps of `CopyFrom`.
        unsafe {
            let (estate, routing) = ((*self.0).ps.state, (*self.0).mt_partition_tuple_routing);
            pg_sys::ExecResetTupleTable((*estate).es_tupleTable, false);
            if !routing.is_null() {
                guarded(|| raw::ExecCleanupTupleRouting(self.0, routing));
            }
            pg_sys::ExecCloseResultRelations(estate);
            pg_sys::ExecCloseRangeTableRelations(estate);
            pg_sys::FreeExecutorState(estate);
        }
    }
}
