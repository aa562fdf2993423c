//! The steps of `ExecInsert` on one table or partition.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, WCOKind};

use crate::pg::executor::expression;
use crate::pg::nodes::{self, tree::Node};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{
    IndexedTable, ModifyTableState, OpenIndex, Relation, ServerText, Slot, SlotPlace, Tid, version,
};

/// A table or partition that a statement writes to.
#[derive(Clone, Copy)]
pub struct ResultRelInfo<'q> {
    pub(in crate::pg) info: *mut pg_sys::ResultRelInfo,
    pub node: ModifyTableState<'q>,
}

impl<'q> ResultRelInfo<'q> {
    #[inline]
    pub(in crate::pg) fn info(&self) -> &pg_sys::ResultRelInfo {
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

    pub fn set_label(self, label: Option<usize>) {
        let word = label.map_or(0, |label| label + 1);
        // SAFETY: a ModifyTable sets the field to null and never reads it.
        unsafe { (*self.info).ri_CopyMultiInsertBuffer = word as *mut _ }
    }

    /// Tells it from the backend's others, while its query lasts.
    #[inline]
    pub fn id(self) -> usize {
        self.info as usize
    }

    /// In the range table, for the table that a statement names.
    pub fn place_in_query(self) -> u32 {
        self.info().ri_RangeTableIndex
    }

    /// Whether it is a partition of the table that the statement names.
    #[inline]
    pub fn is_routed(self) -> bool {
        !self.info().ri_RootResultRelInfo.is_null()
    }

    pub fn is_foreign(self) -> bool {
        !self.info().ri_FdwRoutine.is_null()
    }

    /// The options of one kind: row security policies, or the check options of views.
    pub fn check_options(self, kind: WCOKind::Type) -> impl Iterator<Item = Node<'q>> {
        // SAFETY: the list holds check options, and lasts as long as the query.
        unsafe {
            nodes::pointers::<pg_sys::WithCheckOption>(self.info().ri_WithCheckOptions)
                .filter(move |&option| (*option).kind == kind)
                .filter_map(|option| Node::from_raw(option))
        }
    }

    /// The first view whose check option it must meet.
    pub fn checked_view(self) -> Option<ServerText> {
        let option = self.check_options(WCOKind::WCO_VIEW_CHECK).next()?.as_ptr();
        // SAFETY: it is a check option.
        Some(unsafe { ServerText::from_ptr((*option.cast::<pg_sys::WithCheckOption>()).relname) })
    }

    /// Those of every kind.
    pub fn all_check_options(self) -> Option<Node<'q>> {
        // SAFETY: the list lasts as long as the query.
        unsafe { Node::from_raw(self.info().ri_WithCheckOptions) }
    }

    pub fn returning_list(self) -> Option<Node<'q>> {
        // SAFETY: the list lasts as long as the query.
        unsafe { Node::from_raw(self.info().ri_returningList) }
    }

    /// Each gets a RowExclusiveLock, and stays open until the query ends.
    pub fn open_indexes(self) {
        if self.table().may_have_indexes() && self.info().ri_IndexRelationDescs.is_null() {
            // SAFETY: they are not open yet. The query closes them when it ends.
            self.node.enter(|| unsafe {
                pg_sys::ExecOpenIndices(self.info, self.node.has_on_conflict())
            })
        }
    }

    #[inline]
    pub fn indexed(self) -> IndexedTable<'q> {
        // SAFETY: both last as long as the query.
        unsafe { IndexedTable::from_raw(self.info, self.node.estate()) }
    }

    /// The open indexes, in the order in which a row enters them.
    #[inline]
    pub fn indexes(self) -> impl DoubleEndedIterator<Item = OpenIndex<'q>> {
        self.indexed().indexes()
    }

    /// Whether anything is left to do for a row once it is stored.
    pub fn has_work_after_storing(self) -> bool {
        self.has_ready_index() || self.queues_triggers() || self.has_view_options()
    }

    #[inline]
    pub fn has_ready_index(self) -> bool {
        self.indexes().any(OpenIndex::is_ready)
    }

    /// For each new row. A transition table counts.
    pub fn queues_triggers(self) -> bool {
        self.has_after_row_trigger() || self.node.has_transition_table()
    }

    pub fn has_view_options(self) -> bool {
        self.check_options(WCOKind::WCO_VIEW_CHECK).next().is_some()
    }

    /// Row security policies count.
    #[inline]
    pub fn has_check_options(self) -> bool {
        !self.info().ri_WithCheckOptions.is_null()
    }

    /// A row of the root's type as a row of this table. Its values stay where they are.
    #[inline(always)]
    pub fn adapt<'r>(self, row: &'r mut Slot<'_>) -> Slot<'r> {
        // SAFETY: the row is of the root's type.
        unsafe { self.map(self.node.root_row(row)) }
    }

    /// # Safety
    /// The slot has a row of the root's type, and is ours for `'r`.
    #[inline(always)]
    unsafe fn map<'r>(self, mut slot: *mut pg_sys::TupleTableSlot) -> Slot<'r> {
        let estate = self.node.estate();
        // SAFETY: routing makes a slot exactly for the partitions that need a map. The slots
        // returned are the query's, and next used for the next row.
        unsafe {
            if !self.info().ri_PartitionTupleSlot.is_null() {
                let map = version::root_to_partition_map(self.info, estate);
                slot = pg_sys::execute_attr_map_slot(
                    (*map).attrMap,
                    slot,
                    self.info().ri_PartitionTupleSlot,
                );
                if !self.node.fires_own_triggers() {
                    Slot::from_raw(slot).lengthen_plain_headers();
                }
            }
            (*slot).tts_tableOid = self.table().oid();
            Slot::from_raw(slot)
        }
    }

    #[inline]
    fn constraints(&self) -> Option<&pg_sys::TupleConstr> {
        // SAFETY: an open table has a descriptor.
        unsafe { (*self.table().data().rd_att).constr.as_ref() }
    }

    pub fn has_stored_generated_columns(self) -> bool {
        self.constraints().is_some_and(|constraints| constraints.has_generated_stored)
    }

    /// A row of the root's type in just the form that `ExecInsert` gives it: materialized in the kind of slot that
    /// the server uses, past its BEFORE triggers, and with its generated columns computed. `None`
    /// if a trigger skips it.
    pub fn form<'r>(self, row: &'r mut Slot<'_>) -> Option<Slot<'r>> {
        let (estate, input) = (self.node.estate(), self.node.root_row(row));
        // SAFETY: the slot is the root's kind, and the server keeps no row in it. The
        // one returned is the query's, and next used for the next row.
        unsafe {
            let mut slot = pg_sys::ExecGetReturningSlot(estate, self.node.root().info);
            if (*slot).tts_ops == (*input).tts_ops {
                slot = input;
            } else {
                guarded(|| (*(*slot).tts_ops).copyslot.unwrap_unchecked()(slot, input));
            }
            let mut formed = self.map(slot);
            formed.materialize();
            if self.has_before_row_trigger() && !self.fire_before_row_triggers(&mut formed) {
                return None;
            }
            let slot = formed.as_ptr();
            (*slot).tts_tableOid = self.table().oid();
            if self.has_stored_generated_columns() {
                let insert = CmdType::CMD_INSERT;
                guarded(|| raw::ExecComputeStoredGenerated(self.info, estate, slot, insert));
            }
            Some(formed)
        }
    }

    #[inline]
    pub(in crate::pg) fn run_check_options(self, kind: WCOKind::Type, row: &mut Slot<'_>) {
        if self.has_check_options() {
            // SAFETY: the row is of this table's type.
            unsafe {
                pg_sys::ExecWithCheckOptions(
                    kind,
                    self.info,
                    self.table().own_row(row),
                    self.node.estate(),
                )
            }
        }
    }

    #[inline(always)]
    fn check_row_security(self, row: &mut Slot<'_>) {
        self.run_check_options(WCOKind::WCO_RLS_INSERT_CHECK, row);
    }

    /// NOT NULL and CHECK.
    #[inline(always)]
    pub fn check_constraints(self, row: &mut Slot<'_>) {
        if self.constraints().is_some() {
            // SAFETY: the row is of this table's type.
            unsafe {
                pg_sys::ExecConstraints(self.info, self.table().own_row(row), self.node.estate())
            }
        }
    }

    /// A routed row is known to be within its partition's bounds, unless a trigger has changed it.
    #[inline]
    pub fn must_check_bounds(self) -> bool {
        self.table().is_partition() && (!self.is_routed() || self.has_before_row_trigger())
    }

    #[inline(always)]
    pub fn check_partition_bounds(self, row: &mut Slot<'_>) {
        if self.must_check_bounds() {
            // SAFETY: the row is of this table's type.
            unsafe {
                pg_sys::ExecPartitionCheck(
                    self.info,
                    self.table().own_row(row),
                    self.node.estate(),
                    true,
                )
            };
        }
    }

    /// Whether [`Self::form`] and [`Self::check_new_row`] have nothing to do but for NOT NULL.
    pub fn only_checks_nulls(self) -> bool {
        !self.has_before_row_trigger()
            && !self.has_check_options()
            && !self.must_check_bounds()
            && self.constraints().is_none_or(|it| it.num_check == 0 && !it.has_generated_stored)
    }

    /// All that is checked before a new row is stored.
    #[inline(always)]
    pub fn check_new_row(self, row: &mut Slot<'_>) {
        self.check_row_security(row);
        self.check_constraints(row);
        self.check_partition_bounds(row);
    }

    #[inline]
    pub fn check_view_options(self, stored: &mut Slot<'_>) {
        self.run_check_options(WCOKind::WCO_VIEW_CHECK, stored);
    }

    /// Reads back a row that this statement has stored or deleted. Its page is pinned while `work` runs.
    pub fn with_stored_row<T>(self, tid: Tid, work: impl FnOnce(&mut Slot<'_>) -> T) -> T {
        // SAFETY: the slot is the table's kind, and the server keeps no row in it between rows.
        unsafe {
            let slot = pg_sys::ExecGetTriggerNewSlot(self.node.estate(), self.info);
            assert!(self.table().fetch_into(slot, tid), "a row that was just stored is missing");
            let result = work(&mut Slot::from_raw(slot));
            // Each partition's slot would otherwise keep a buffer pinned.
            expression::clear(slot);
            result
        }
    }

    /// What RETURNING gives for a new row, and the `input` that it was made from. It may point into both.
    #[inline]
    pub fn project_returning(self, row: &mut Slot<'_>, input: SlotPlace<'_>) -> SlotPlace<'q> {
        self.returned(row, input.0, false).place()
    }

    /// The same for a row that this statement has deleted. It points into neither.
    pub fn project_deleted(self, tid: Tid, input: SlotPlace<'_>) -> SlotPlace<'q> {
        self.with_stored_row(tid, |row| {
            let mut returned = self.returned(row, input.0, true);
            returned.materialize();
            returned.place()
        })
    }

    /// Whether its RETURNING list names OLD.
    pub fn returns_old_row(self) -> bool {
        // SAFETY: the projection is the query's, or null.
        unsafe { self.info().ri_projectReturning.as_ref() }.is_some_and(version::has_old_row)
    }

    /// `None` if its RETURNING list names a column of the input.
    pub fn late_returning(self) -> Option<LateReturning<'q>> {
        (!self.returning_list()?.all_nodes().any(Node::is_input_column))
            .then_some(LateReturning(self))
    }

    #[inline]
    fn returned(
        self,
        row: &mut Slot<'_>,
        input: *mut pg_sys::TupleTableSlot,
        is_deleted: bool,
    ) -> Slot<'q> {
        let (projection, row) = (self.info().ri_projectReturning, self.table().own_row(row));
        assert!(!projection.is_null());
        // SAFETY: the steps of `ExecProcessReturning`.
        unsafe {
            let context = (*projection).pi_exprContext;
            (*context).ecxt_scantuple = row;
            (*context).ecxt_outertuple = input;
            version::set_returned_row(self.info, self.node.estate(), row, is_deleted);
            expression::project(projection)
        }
    }
}

/// A RETURNING list that needs nothing but the stored row.
#[derive(Clone, Copy)]
pub struct LateReturning<'q>(ResultRelInfo<'q>);

impl<'q> LateReturning<'q> {
    pub fn project(self, tid: Tid) -> SlotPlace<'q> {
        self.0.with_stored_row(tid, |row| {
            let mut returned = self.0.returned(row, null_mut(), false);
            returned.materialize();
            returned.place()
        })
    }
}
