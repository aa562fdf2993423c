//! A ModifyTable node.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, CmdType, NodeTag};

use crate::pg::nodes::tree::PlanState;
use crate::pg::sys::memory;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Events, InsertOptions, Node, ResultRelInfo, Slot, SlotPlace, nodes, version};

/// The node that writes for a running statement, or for one of its CTEs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ModifyTableState<'q>(
    pub(in crate::pg) *mut pg_sys::ModifyTableState,
    PhantomData<&'q ()>,
);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    /// An INSERT with ON CONFLICT.
    Upsert,
    Update,
    Merge,
    Delete,
}

impl Operation {
    #[inline]
    pub(in crate::pg) fn of(command: CmdType::Type) -> Self {
        match command {
            CmdType::CMD_INSERT => Self::Insert,
            CmdType::CMD_UPDATE => Self::Update,
            command if version::is_merge(command) => Self::Merge,
            _ => Self::Delete,
        }
    }
}

impl<'q> ModifyTableState<'q> {
    /// # Safety
    /// The node is initialized, and its query is not ended within the chosen lifetime.
    pub(in crate::pg) unsafe fn from_raw(node: *mut pg_sys::ModifyTableState) -> Self {
        Self(node, PhantomData)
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
    pub(in crate::pg) fn plan(&self) -> &pg_sys::ModifyTable {
        // SAFETY: that is this node's kind of plan.
        unsafe { self.state().ps.plan.cast::<pg_sys::ModifyTable>().as_ref() }
            .expect("it is not a COPY's")
    }

    /// The table that the statement names.
    #[inline]
    pub fn root(self) -> ResultRelInfo<'q> {
        let state = self.state();
        let is_insert = state.operation == CmdType::CMD_INSERT;
        let info = if is_insert { state.resultRelInfo } else { state.rootResultRelInfo };
        ResultRelInfo { info, node: self }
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

    #[inline]
    pub fn operation(self) -> Operation {
        match Operation::of(self.state().operation) {
            Operation::Insert if self.has_on_conflict() => Operation::Upsert,
            other => other,
        }
    }

    /// Those that it could fire triggers for. An UPDATE moves a row by deleting and inserting it.
    pub fn events(self) -> Events {
        match self.operation() {
            Operation::Insert => Events::INSERT,
            Operation::Upsert => Events::INSERT.and(Events::UPDATE),
            Operation::Update if !self.root().table().is_partitioned() => Events::UPDATE,
            Operation::Update | Operation::Merge => Events::ALL,
            Operation::Delete => Events::DELETE,
        }
    }

    /// Tells it from the backend's other nodes, while its query lasts.
    pub fn id(self) -> usize {
        self.0 as usize
    }

    /// Whether it has come to the end of its input.
    #[inline]
    pub fn is_done(self) -> bool {
        self.state().mt_done
    }

    /// The planner's estimate of its input.
    pub fn estimated_rows(self) -> f64 {
        // SAFETY: a ModifyTable has an input.
        unsafe { (*self.plan().plan.lefttree).plan_rows }
    }

    /// Runs `work` in its query's memory.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the query is running.
        unsafe { memory::within((*self.estate()).es_query_cxt, work) }
    }

    /// Changes what EXPLAIN ANALYZE counts, if it is running.
    #[inline]
    pub(in crate::pg) fn instrument(self, count: impl FnMut(&mut pg_sys::Instrumentation)) {
        // SAFETY: the counts are the node's own.
        unsafe { self.state().ps.instrument.as_mut() }.into_iter().for_each(count);
    }

    /// The SET and WHERE clauses of DO UPDATE.
    pub fn on_conflict_expressions(self) -> impl Iterator<Item = Node<'q>> {
        let trees = [self.plan().onConflictSet.cast(), self.plan().onConflictWhere];
        // SAFETY: they last as long as the query.
        trees.into_iter().filter_map(|tree| unsafe { Node::from_raw(tree) })
    }

    /// Whether its input is a scan of one table through an index.
    pub fn reads_by_index(self) -> bool {
        // SAFETY: a ModifyTable has an input.
        let input = unsafe { (*self.plan().plan.lefttree).type_ };
        matches!(input, NodeTag::T_IndexScan | NodeTag::T_BitmapHeapScan)
    }

    /// Whether its input is one row of expressions.
    #[inline]
    pub fn is_single_row(self) -> bool {
        // SAFETY: a ModifyTable has an input.
        let input = unsafe { &*self.plan().plan.lefttree };
        input.type_ == NodeTag::T_Result && input.lefttree.is_null()
    }

    /// False for a COPY's, whose triggers the server fires in an executor state of its own.
    pub fn fires_own_triggers(self) -> bool {
        !self.state().ps.plan.is_null()
    }

    pub fn has_returning(self) -> bool {
        !self.state().ps.plan.is_null() && !self.plan().returningLists.is_null()
    }

    #[inline]
    pub fn has_on_conflict(self) -> bool {
        !self.state().ps.plan.is_null()
            && self.plan().onConflictAction != pg_sys::OnConflictAction::ONCONFLICT_NONE
    }

    #[inline]
    pub fn routes_rows(self) -> bool {
        !self.state().mt_partition_tuple_routing.is_null()
    }

    /// Whether its query has collected rows for a foreign table, which it sends before a trigger.
    #[inline]
    pub fn has_unsent_foreign_rows(self) -> bool {
        // SAFETY: the query is running.
        unsafe { !(*self.estate()).es_insert_pending_result_relations.is_null() }
    }

    pub fn plan_state(self) -> Option<PlanState<'q>> {
        // SAFETY: a ModifyTable is a plan node.
        unsafe { PlanState::from_raw(self.0.cast()) }
    }

    pub fn has_transition_table(self) -> bool {
        !self.state().mt_transition_capture.is_null()
            || !self.state().mt_oc_transition_capture.is_null()
            // SAFETY: the query has started.
            || (unsafe { (*self.estate()).es_top_eflags } as u32 & pg_sys::EXEC_FLAG_EXPLAIN_ONLY != 0
                && self.root().transition_trigger().is_some())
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

    #[inline]
    fn partitions_of_query(self) -> impl ExactSizeIterator<Item = ResultRelInfo<'q>> {
        // SAFETY: the list holds result tables, which stay open until the query ends.
        unsafe { nodes::pointers((*self.estate()).es_tuple_routing_result_relations) }
            .map(move |info| ResultRelInfo { info, node: self })
    }

    /// How many partitions its query has opened for routed rows.
    #[inline]
    pub fn opened_partitions(self) -> usize {
        self.partitions_of_query().len()
    }

    /// How many tables or partitions it has written to, as far as that has left a trace.
    pub fn written_tables(self) -> usize {
        self.opened_partitions()
            + self
                .tables()
                .filter(|it| it.info().ri_projectNewInfoValid && it.table().is_partition())
                .count()
    }

    /// Its own among those, after the first `seen`.
    pub fn partitions_since(self, seen: usize) -> Vec<ResultRelInfo<'q>> {
        let is_own = |partition: &ResultRelInfo<'_>| {
            partition.info().ri_RootResultRelInfo == self.root().info
        };
        self.partitions_of_query().skip(seen).filter(is_own).collect()
    }

    /// The slot of a row that is about to be read as the root's. Panics for a row of another type. The
    /// last descriptor that has passed is kept in a field that only a foreign table uses.
    #[inline(always)]
    pub(in crate::pg) fn root_row(self, row: &mut Slot<'_>) -> *mut pg_sys::TupleTableSlot {
        let (root, columns) = (self.root(), row.columns().as_ptr().cast());
        if root.info().ri_FdwState != columns {
            root.table().check_row(row);
            if !root.is_foreign() {
                // SAFETY: the query is running.
                unsafe { (*root.info).ri_FdwState = columns };
            }
        }
        row.as_ptr()
    }

    /// The table that `row` belongs in. A partition's first row opens it, and locks it for writing until
    /// the transaction ends.
    #[inline(always)]
    pub fn route(self, row: &mut Slot<'_>) -> ResultRelInfo<'q> {
        let (routing, root) = (self.state().mt_partition_tuple_routing, self.root());
        if routing.is_null() {
            return root;
        }
        let (estate, row) = (self.estate(), self.root_row(row));
        // SAFETY: the row is of the root's type.
        let info =
            unsafe { guarded(|| raw::ExecFindPartition(self.0, root.info, routing, row, estate)) };
        ResultRelInfo { info, node: self }
    }

    /// Names the slot of a row of its input, which lasts as long as the query.
    #[inline]
    pub fn input_place(self, input: &Slot<'_>) -> SlotPlace<'q> {
        // SAFETY: no access is given to it.
        unsafe { Slot::from_raw(input.as_ptr()) }.place()
    }

    /// Counts a row in the command tag.
    #[inline]
    pub fn count_row(self) {
        self.count_rows(1);
    }

    #[inline]
    pub fn count_rows(self, rows: u64) {
        // SAFETY: the query is running.
        unsafe { (*self.estate()).es_processed += rows * u64::from(self.state().canSetTag) }
    }

    /// Counts an updated or a deleted row in the command tag, and in a MERGE's own figures.
    #[inline]
    pub fn count_changed_row(self, is_deleted: bool) {
        self.count_row();
        if version::is_merge(self.state().operation) {
            let command = if is_deleted { CmdType::CMD_DELETE } else { CmdType::CMD_UPDATE };
            // SAFETY: the query is running.
            version::count_merged(unsafe { &mut *self.0 }, command);
        }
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
