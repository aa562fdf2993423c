//! A ModifyTable node.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, CmdType, NodeTag};

use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::sys::memory;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{InsertOptions, Relation, Slot, nodes};

/// The node that writes for a running statement, or for one of its CTEs.
#[derive(Clone, Copy)]
pub struct ModifyTableState<'q>(
    pub(in crate::pg) *mut pg_sys::ModifyTableState,
    PhantomData<&'q ()>,
);

impl<'q> ModifyTableState<'q> {
    /// # Safety
    /// The node is initialized, and its query is not ended within the chosen lifetime.
    pub(in crate::pg) unsafe fn from_raw(node: *mut pg_sys::ModifyTableState) -> Self {
        Self(node, PhantomData)
    }

    /// The top node of an INSERT.
    #[inline]
    pub fn of_insert(query: QueryDesc<'q>) -> Option<Self> {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            let state: *mut pg_sys::ModifyTableState =
                nodes::cast(query.data().planstate, NodeTag::T_ModifyTableState)?;
            ((*state).operation == CmdType::CMD_INSERT).then_some(Self(state, PhantomData))
        }
    }

    #[inline]
    pub(in crate::pg) fn state(&self) -> &pg_sys::ModifyTableState {
        // SAFETY: the query is running.
        unsafe { &*self.0 }
    }

    #[inline]
    pub(in crate::pg) fn estate(self) -> *mut pg_sys::EState {
        self.state().ps.state
    }

    #[inline]
    fn plan(&self) -> &pg_sys::ModifyTable {
        // SAFETY: that is this node's kind of plan.
        unsafe { self.state().ps.plan.cast::<pg_sys::ModifyTable>().as_ref() }
            .expect("it is not a COPY's")
    }

    /// The table that the statement names.
    #[inline]
    pub fn root(self) -> ResultRelInfo<'q> {
        ResultRelInfo { info: self.state().resultRelInfo, node: self }
    }

    /// The tables that it was planned for, and their root.
    pub fn tables(self) -> impl Iterator<Item = ResultRelInfo<'q>> {
        let pg_sys::ModifyTableState { resultRelInfo, mt_nrels, rootResultRelInfo, .. } =
            *self.state();
        (0..mt_nrels as usize)
            .map(move |n| resultRelInfo.wrapping_add(n))
            .chain((!rootResultRelInfo.is_null()).then_some(rootResultRelInfo))
            .map(move |info| ResultRelInfo { info, node: self })
    }

    pub fn is_delete(self) -> bool {
        self.state().operation == CmdType::CMD_DELETE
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
                nodes::pointers::<pg_sys::TargetEntry>((*self.plan().plan.lefttree).targetlist);
            let table = self.root().table();
            let columns = table.columns();
            input.len() == columns.len()
                && input.zip(columns.iter()).all(|(entry, column)| {
                    let value = (*entry).expr;
                    let is_null = nodes::cast::<_, pg_sys::Const>(value, NodeTag::T_Const)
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
            nodes::pointers::<pg_sys::ResultRelInfo>(
                (*self.estate()).es_tuple_routing_result_relations,
            )
            .map(|partition| Relation::from_raw((*partition).ri_RelationDesc))
        }
    }

    /// The table that `row` belongs in.
    #[inline(always)]
    pub fn route(self, row: &mut Slot<'_>) -> ResultRelInfo<'q> {
        let (routing, root) = (self.state().mt_partition_tuple_routing, self.root());
        if routing.is_null() {
            return root;
        }
        let (estate, row) = (self.estate(), row.as_ptr());
        // SAFETY: the row is of the root's type.
        let info =
            unsafe { guarded(|| raw::ExecFindPartition(self.0, root.info, routing, row, estate)) };
        ResultRelInfo { info, node: self }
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
    #[inline(always)]
    pub fn reset_row_memory(self) {
        // SAFETY: the server resets both between rows, so nothing in them outlives a row.
        unsafe {
            for context in
                [(*self.estate()).es_per_tuple_exprcontext, self.state().ps.ps_ExprContext]
            {
                if !context.is_null() {
                    memory::reset_if_used((*context).ecxt_per_tuple_memory);
                }
            }
        }
    }
}
