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

impl<'a> CopyFromState<'a> {
    /// Runs `work` on a node like the one that `CopyFrom` makes, which has no plan. AFTER triggers
    /// that it queues are fired by the server, with those of the statement.
    pub fn with_target<T>(
        self,
        work: impl for<'q> FnOnce(CopyFromState<'q>, ModifyTableState<'q>, InsertOptions) -> T,
    ) -> T {
        let options = self.options();
        // SAFETY: the steps of `CopyFrom`. After an error the abort releases everything.
        unsafe {
            let estate = pg_sys::CreateExecutorState();
            let result = memory::within((*estate).es_query_cxt, || {
                ((*estate).es_output_cid, (*estate).es_snapshot) =
                    (options.command, pg_sys::GetActiveSnapshot());
                version::init_range_table(estate, self.data());
                let root = nodes::allocate(pg_sys::ResultRelInfo {
                    type_: NodeTag::T_ResultRelInfo,
                    ..Default::default()
                });
                pg_sys::ExecInitResultRelation(estate, root, 1);
                let (table, mut routing) = (self.table().as_ptr(), null_mut());
                if self.table().is_partitioned() {
                    routing = guarded(|| raw::ExecSetupPartitionTupleRouting(estate, table));
                }
                let node = nodes::allocate(pg_sys::ModifyTableState {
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
                    mt_transition_capture: self.data().transition_capture,
                    mt_partition_tuple_routing: routing,
                    ..Default::default()
                });
                let result = work(self, ModifyTableState::from_raw(node), options);
                pg_sys::ExecResetTupleTable((*estate).es_tupleTable, false);
                if !routing.is_null() {
                    guarded(|| raw::ExecCleanupTupleRouting(node, routing));
                }
                pg_sys::ExecCloseResultRelations(estate);
                pg_sys::ExecCloseRangeTableRelations(estate);
                result
            });
            pg_sys::FreeExecutorState(estate);
            result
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
