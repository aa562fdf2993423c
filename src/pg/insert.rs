//! An INSERT's ModifyTable node, its result tables, and the steps of `ExecInsert`.

use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, NodeTag, WCOKind};

use super::query::Query;
use super::raw::{self, guarded};
use super::{InsertOptions, Relation, Slot, Tid, node, version};

/// The top node of a running INSERT.
#[derive(Clone, Copy)]
pub struct Insert<'q>(pub(super) *mut pg_sys::ModifyTableState, PhantomData<&'q ()>);

impl<'q> Insert<'q> {
    #[inline]
    pub fn of(query: Query<'q>) -> Option<Self> {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            let state: *mut pg_sys::ModifyTableState =
                node::cast(query.description().planstate, NodeTag::T_ModifyTableState)?;
            ((*state).operation == CmdType::CMD_INSERT).then_some(Self(state, PhantomData))
        }
    }

    #[inline]
    fn state(&self) -> &pg_sys::ModifyTableState {
        // SAFETY: the query is running.
        unsafe { &*self.0 }
    }

    #[inline]
    pub(super) fn estate(self) -> *mut pg_sys::EState {
        self.state().ps.state
    }

    #[inline]
    fn plan(&self) -> &pg_sys::ModifyTable {
        // SAFETY: that is this node's kind of plan.
        unsafe { &*self.state().ps.plan.cast() }
    }

    /// The table that the statement names.
    #[inline]
    pub fn root(self) -> ResultTable<'q> {
        ResultTable { info: self.state().resultRelInfo, insert: self }
    }

    /// Whether its input is one row of expressions.
    #[inline]
    pub fn is_single_row(self) -> bool {
        // SAFETY: a ModifyTable has an input.
        let input = unsafe { &*self.plan().plan.lefttree };
        input.type_ == NodeTag::T_Result && input.lefttree.is_null()
    }

    pub fn has_returning(self) -> bool {
        !self.plan().returningLists.is_null()
    }

    pub fn has_on_conflict(self) -> bool {
        self.plan().onConflictAction != pg_sys::OnConflictAction::ONCONFLICT_NONE
    }

    #[inline]
    pub fn routes_rows(self) -> bool {
        !self.state().mt_partition_tuple_routing.is_null()
    }

    pub fn has_transition_table(self) -> bool {
        !self.state().mt_transition_capture.is_null()
    }

    /// Whether the input's rows are the table's as they stand. If not, the server projects them
    /// or raises an error.
    pub fn input_matches_table(self) -> bool {
        // SAFETY: a target list holds target entries.
        unsafe {
            let input =
                node::pointers::<pg_sys::TargetEntry>((*self.plan().plan.lefttree).targetlist);
            let table = self.root().table();
            let columns = table.columns();
            input.len() == columns.len()
                && input.zip(columns.iter()).all(|(entry, column)| {
                    let value = (*entry).expr;
                    let is_null = node::cast::<_, pg_sys::Const>(value, NodeTag::T_Const)
                        .is_some_and(|constant| (*constant).constisnull);
                    let is_placeholder =
                        column.attisdropped || (column.attgenerated != 0 && is_null);
                    !(*entry).resjunk
                        && if is_placeholder {
                            is_null
                        } else {
                            pg_sys::exprType(value.cast()) == column.atttypid
                        }
                })
        }
    }

    pub fn options(self) -> InsertOptions {
        // SAFETY: the query is running.
        InsertOptions::new(unsafe { (*self.estate()).es_output_cid }, 0)
    }

    /// The partitions that rows have been routed to so far, in that order.
    #[inline]
    pub fn opened_partitions(self) -> impl ExactSizeIterator<Item = Relation<'q>> {
        // SAFETY: the list holds result tables, which stay open until the query ends.
        unsafe {
            node::pointers::<pg_sys::ResultRelInfo>(
                (*self.estate()).es_tuple_routing_result_relations,
            )
            .map(|partition| Relation::from_raw((*partition).ri_RelationDesc))
        }
    }

    /// The table that `row` belongs in.
    #[inline]
    pub fn route(self, row: &mut Slot<'_>) -> ResultTable<'q> {
        let (routing, root) = (self.state().mt_partition_tuple_routing, self.root());
        if routing.is_null() {
            return root;
        }
        let (estate, row) = (self.estate(), row.as_ptr());
        // SAFETY: the row is of the root's type.
        let info =
            unsafe { guarded(|| raw::ExecFindPartition(self.0, root.info, routing, row, estate)) };
        ResultTable { info, insert: self }
    }

    /// Counts a row in the command tag.
    #[inline]
    pub fn count_row(self) {
        // SAFETY: the query is running.
        unsafe { (*self.estate()).es_processed += u64::from(self.state().canSetTag) }
    }

    /// The count in the command tag, unless a rule has given the tag to another statement.
    pub fn counted_rows(self) -> Option<u64> {
        // SAFETY: the query is running.
        self.state().canSetTag.then(|| unsafe { (*self.estate()).es_processed })
    }

    /// Frees what constraints, index expressions and routing allocated for a row.
    #[inline]
    pub fn reset_row_memory(self) {
        // SAFETY: the server resets both between rows, so nothing in them outlives a row.
        unsafe {
            for context in
                [(*self.estate()).es_per_tuple_exprcontext, self.state().ps.ps_ExprContext]
            {
                if !context.is_null() {
                    let memory = (*context).ecxt_per_tuple_memory;
                    if !(*memory).isReset || !(*memory).firstchild.is_null() {
                        pg_sys::MemoryContextReset(memory);
                    }
                }
            }
        }
    }
}

/// A table or partition that an INSERT writes to.
#[derive(Clone, Copy)]
pub struct ResultTable<'q> {
    pub(super) info: *mut pg_sys::ResultRelInfo,
    pub(super) insert: Insert<'q>,
}

/// The deferrable indexes in which a row may have a duplicate.
pub struct Recheck(*mut pg_sys::List);

impl<'q> ResultTable<'q> {
    #[inline]
    fn info(&self) -> &pg_sys::ResultRelInfo {
        // SAFETY: the query is running.
        unsafe { &*self.info }
    }

    #[inline]
    pub fn table(self) -> Relation<'q> {
        // SAFETY: it stays open until the query ends.
        unsafe { Relation::from_raw(self.info().ri_RelationDesc) }
    }

    /// A number that the caller keeps with the table, in a field that only COPY uses.
    #[inline]
    pub fn label(self) -> Option<usize> {
        (self.info().ri_CopyMultiInsertBuffer as usize).checked_sub(1)
    }

    pub fn set_label(self, label: usize) {
        // SAFETY: an INSERT sets the field to null and never reads it.
        unsafe { (*self.info).ri_CopyMultiInsertBuffer = (label + 1) as *mut _ }
    }

    fn triggers(&self) -> Option<&pg_sys::TriggerDesc> {
        // SAFETY: the query has its own copy.
        unsafe { self.info().ri_TrigDesc.as_ref() }
    }

    pub fn has_before_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_before_row)
    }

    /// Foreign keys and deferrable constraints count.
    pub fn has_after_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_after_row)
    }

    pub fn open_indexes(self) {
        if self.table().may_have_indexes() && self.info().ri_IndexRelationDescs.is_null() {
            // SAFETY: they are not open yet. The query closes them when it ends.
            unsafe { pg_sys::ExecOpenIndices(self.info, false) }
        }
    }

    /// The open indexes, each with the executor's description of it.
    pub(super) fn indexes(
        self,
    ) -> impl DoubleEndedIterator<Item = (pg_sys::Relation, *mut pg_sys::IndexInfo)> {
        let (indexes, infos) =
            (self.info().ri_IndexRelationDescs, self.info().ri_IndexRelationInfo);
        // SAFETY: both arrays have `ri_NumIndices` entries.
        (0..self.info().ri_NumIndices as usize)
            .map(move |n| unsafe { (*indexes.add(n), *infos.add(n)) })
    }

    /// Whether anything is left to do for a row once it is stored.
    pub fn has_work_after_storing(self) -> bool {
        // SAFETY: see `indexes`.
        self.indexes().any(|(_, info)| unsafe { (*info).ii_ReadyForInserts })
            || self.has_after_row_trigger()
            || self.insert.has_transition_table()
            || self.has_check_options()
    }

    /// Row security policies count.
    #[inline]
    pub(super) fn has_check_options(self) -> bool {
        !self.info().ri_WithCheckOptions.is_null()
    }

    /// A row of the root's type as a row of this table, with its generated columns computed.
    #[inline]
    pub fn adapt<'r>(self, row: &'r mut Slot<'_>) -> Slot<'r> {
        let estate = self.insert.estate();
        // SAFETY: routing makes a slot exactly for the partitions that need a map. The slots
        // returned are the query's, and next used for the next row.
        unsafe {
            let mut slot = row.as_ptr();
            if !self.info().ri_PartitionTupleSlot.is_null() {
                let map = version::root_to_partition_map(self.info, estate);
                slot = pg_sys::execute_attr_map_slot(
                    (*map).attrMap,
                    slot,
                    self.info().ri_PartitionTupleSlot,
                );
            }
            (*slot).tts_tableOid = self.table().oid();
            if self.constraints().is_some_and(|constraints| constraints.has_generated_stored) {
                slot = self.with_generated_columns(Slot::from_raw(slot));
            }
            Slot::from_raw(slot)
        }
    }

    #[inline]
    fn constraints(&self) -> Option<&pg_sys::TupleConstr> {
        // SAFETY: an open table has a descriptor.
        unsafe { (*self.table().data().rd_att).constr.as_ref() }
    }

    /// The input's slot is its node's to keep, so the columns are computed in one of the table's.
    fn with_generated_columns(self, mut row: Slot<'_>) -> *mut pg_sys::TupleTableSlot {
        let (count, estate) = (row.deform(), self.insert.estate());
        // SAFETY: the slots have the same columns. Without RETURNING nothing else uses this one.
        unsafe {
            let (row, slot) = (row.as_ptr(), pg_sys::ExecGetReturningSlot(estate, self.info));
            guarded(|| (*(*slot).tts_ops).clear.unwrap_unchecked()(slot));
            (*slot).tts_values.copy_from_nonoverlapping((*row).tts_values, count);
            (*slot).tts_isnull.copy_from_nonoverlapping((*row).tts_isnull, count);
            pg_sys::ExecStoreVirtualTuple(slot);
            (*slot).tts_tableOid = self.table().oid();
            guarded(|| {
                raw::ExecComputeStoredGenerated(self.info, estate, slot, CmdType::CMD_INSERT)
            });
            slot
        }
    }

    #[inline]
    fn check_options(self, kind: WCOKind::Type, row: &mut Slot<'_>) {
        if self.has_check_options() {
            // SAFETY: the row is of this table's type, as in each step below.
            unsafe {
                pg_sys::ExecWithCheckOptions(kind, self.info, row.as_ptr(), self.insert.estate())
            }
        }
    }

    #[inline]
    pub fn check_row_security(self, row: &mut Slot<'_>) {
        self.check_options(WCOKind::WCO_RLS_INSERT_CHECK, row);
    }

    /// NOT NULL and CHECK.
    #[inline]
    pub fn check_constraints(self, row: &mut Slot<'_>) {
        if self.constraints().is_some() {
            // SAFETY: see `check_options`.
            unsafe { pg_sys::ExecConstraints(self.info, row.as_ptr(), self.insert.estate()) }
        }
    }

    /// A routed row is known to be within its partition's bounds.
    #[inline]
    pub fn check_partition_bounds(self, row: &mut Slot<'_>) {
        if self.table().class().relispartition && self.info().ri_RootResultRelInfo.is_null() {
            // SAFETY: see `check_options`.
            unsafe {
                pg_sys::ExecPartitionCheck(self.info, row.as_ptr(), self.insert.estate(), true)
            };
        }
    }

    #[inline]
    pub fn insert_index_entries(self, stored: &mut Slot<'_>) -> Recheck {
        if self.info().ri_NumIndices == 0 {
            return Recheck(null_mut());
        }
        // SAFETY: see `check_options`.
        Recheck(unsafe {
            version::insert_index_tuples(self.info, stored.as_ptr(), self.insert.estate())
        })
    }

    /// Also adds the row to the transition table.
    #[inline]
    pub fn queue_after_row_triggers(self, stored: &mut Slot<'_>, recheck: Recheck) {
        let (estate, transition) =
            (self.insert.estate(), self.insert.state().mt_transition_capture);
        if self.triggers().is_some() || !transition.is_null() {
            // SAFETY: see `check_options`. The list is ours to free.
            unsafe {
                pg_sys::ExecARInsertTriggers(
                    estate,
                    self.info,
                    stored.as_ptr(),
                    recheck.0,
                    transition,
                );
                pg_sys::list_free(recheck.0);
            }
        }
    }

    #[inline]
    pub fn check_view_options(self, stored: &mut Slot<'_>) {
        self.check_options(WCOKind::WCO_VIEW_CHECK, stored);
    }

    /// Reads back a row that this statement stored.
    pub fn with_stored_row(self, tid: Tid, work: impl FnOnce(&mut Slot<'_>)) {
        // SAFETY: the slot is the table's kind, and otherwise unused until triggers fire.
        unsafe {
            let slot = pg_sys::ExecGetTriggerOldSlot(self.insert.estate(), self.info);
            let (table, tid) = (self.table().as_ptr(), &mut tid.to_raw());
            let fetch = (*(*table).rd_tableam).tuple_fetch_row_version.unwrap_unchecked();
            let is_found = guarded(|| fetch(table, tid, &raw mut pg_sys::SnapshotAnyData, slot));
            assert!(is_found, "a row that was just stored is missing");
            work(&mut Slot::from_raw(slot));
            // Each partition's slot would otherwise keep a buffer pinned.
            guarded(|| (*(*slot).tts_ops).clear.unwrap_unchecked()(slot));
        }
    }
}
