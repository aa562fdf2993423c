//! Executor state for the rows that we take from a COPY. The server's own is out of reach.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, NodeTag};

use crate::pg::commands::copy_lines::ErrorContext;
use crate::pg::commands::copy_state::CopyFromState;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::{memory, version};
use crate::pg::{InsertOptions, Slot, nodes};

/// A node like the one that `CopyFrom` makes, which has no plan. The AFTER triggers that it queues
/// are fired by the server, with those of the statement. After an error the abort releases it.
#[must_use]
pub struct CopyTarget(*mut pg_sys::ModifyTableState);

impl CopyTarget {
    /// # Safety
    /// The current memory context lasts until the command ends, and so does the result.
    pub(in crate::pg) unsafe fn open(copy: CopyFromState<'_>) -> Self {
        // SAFETY: the steps of `CopyFrom`.
        unsafe {
            let estate = pg_sys::CreateExecutorState();
            (*estate).es_output_cid = copy.options().command;
            (*estate).es_snapshot = pg_sys::GetActiveSnapshot();
            memory::within((*estate).es_query_cxt, || {
                version::init_range_table(estate, copy.data());
                let root = nodes::allocate(pg_sys::ResultRelInfo {
                    type_: NodeTag::T_ResultRelInfo,
                    ..Default::default()
                });
                pg_sys::ExecInitResultRelation(estate, root, 1);
                let (table, mut routing) = (copy.table().as_ptr(), null_mut());
                if copy.table().is_partitioned() {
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
                    mt_transition_capture: copy.data().transition_capture,
                    mt_partition_tuple_routing: routing,
                    ..Default::default()
                }))
            })
        }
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

impl ResultRelInfo<'_> {
    /// All that `CopyFrom` does for a row of the root's type that it inserts by itself.
    pub fn copy_one_row(
        self,
        row: &mut Slot<'_>,
        options: InsertOptions,
        errors: &ErrorContext<'_>,
    ) {
        let (estate, info, table) = (self.node.estate(), self.info, self.table().as_ptr());
        self.open_indexes();
        // SAFETY: the slot is of the table's own kind, and COPY has no other use for it.
        unsafe {
            let (given, mut slot) =
                (self.adapt(row).as_ptr(), pg_sys::ExecGetReturningSlot(estate, info));
            guarded(|| (*(*slot).tts_ops).copyslot.unwrap_unchecked()(slot, given));
            (*slot).tts_tableOid = self.table().oid();
            if self.has_before_row_trigger() && !pg_sys::ExecBRInsertTriggers(estate, info, slot) {
                return;
            }
            if self.has_stored_generated_columns() {
                guarded(|| {
                    raw::ExecComputeStoredGenerated(info, estate, slot, CmdType::CMD_INSERT)
                });
            }
            if !self.is_foreign() {
                self.check_constraints(&mut Slot::from_raw(slot));
            }
            if self.table().is_partition() && (!self.is_routed() || self.has_before_row_trigger()) {
                pg_sys::ExecPartitionCheck(info, slot, estate, true);
            }
            let mut store = || {
                slot = guarded(|| match (*info).ri_FdwRoutine.as_ref() {
                    Some(foreign) => {
                        foreign.ExecForeignInsert.unwrap_unchecked()(estate, info, slot, null_mut())
                    }
                    None => {
                        let insert = (*(*table).rd_tableam).tuple_insert.unwrap_unchecked();
                        insert(table, slot, options.command, options.flags, null_mut());
                        slot
                    }
                });
                if !slot.is_null() {
                    (*slot).tts_tableOid = self.table().oid();
                    let stored = &mut Slot::from_raw(slot);
                    let recheck = self.insert_index_entries(stored);
                    self.queue_after_row_triggers(stored, recheck);
                    self.node.count_row();
                }
            };
            if self.has_before_row_trigger() || self.is_foreign() {
                store()
            } else {
                errors.as_in_batch(store)
            }
        }
    }
}
