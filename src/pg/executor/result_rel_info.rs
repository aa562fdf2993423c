//! The steps of `ExecInsert` on one table or partition.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, WCOKind};

use crate::pg::access::heapam::NewEntries;
use crate::pg::access::index::OpenIndex;
use crate::pg::executor::expression;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::slot::SlotPlace;
use crate::pg::nodes::{self, tree::Node};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::version;
use crate::pg::{Relation, ServerText, Slot, Tid};

/// A table or partition that a statement writes to.
#[derive(Clone, Copy)]
pub struct ResultRelInfo<'q> {
    pub(in crate::pg) info: *mut pg_sys::ResultRelInfo,
    pub node: ModifyTableState<'q>,
}

/// The deferrable indexes in which a row may have a duplicate.
pub struct Recheck(pub(super) *mut pg_sys::List);

impl Recheck {
    pub const NONE: Self = Self(null_mut());

    pub fn append(&mut self, more: Self) {
        if !more.0.is_null() {
            // SAFETY: both are lists of OIDs, and ours. The second is copied.
            unsafe {
                self.0 = pg_sys::list_concat(self.0, more.0);
                pg_sys::list_free(more.0);
            }
        }
    }
}

impl<'q> ResultRelInfo<'q> {
    #[inline]
    pub(super) fn info(&self) -> &pg_sys::ResultRelInfo {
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
        // SAFETY: as above.
        unsafe { Node::from_raw(self.info().ri_WithCheckOptions) }
    }

    pub fn returning_list(self) -> Option<Node<'q>> {
        // SAFETY: the list lasts as long as the query.
        unsafe { Node::from_raw(self.info().ri_returningList) }
    }

    pub fn open_indexes(self) {
        if self.table().may_have_indexes() && self.info().ri_IndexRelationDescs.is_null() {
            // SAFETY: they are not open yet. The query closes them when it ends.
            unsafe { pg_sys::ExecOpenIndices(self.info, self.node.has_on_conflict()) }
        }
    }

    /// The open indexes, in the order in which a row enters them.
    pub fn indexes(self) -> impl DoubleEndedIterator<Item = OpenIndex<'q>> {
        let (indexes, infos) =
            (self.info().ri_IndexRelationDescs, self.info().ri_IndexRelationInfo);
        // SAFETY: both arrays have `ri_NumIndices` entries.
        (0..self.info().ri_NumIndices as usize)
            .map(move |n| unsafe { OpenIndex::from_raw(*indexes.add(n), *infos.add(n)) })
    }

    /// That drops what is cached of their files. No [`OpenIndex`] of them may be kept.
    pub fn close_indexes(self) {
        // SAFETY: the query closes none again.
        unsafe {
            pg_sys::ExecCloseIndices(self.info);
            (*self.info).ri_NumIndices = 0;
            (*self.info).ri_IndexRelationDescs = null_mut();
        }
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
        let estate = self.node.estate();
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

    /// The same in just the form that `ExecInsert` gives it: materialized in the kind of slot that
    /// the server uses, past its BEFORE triggers, and with its generated columns computed. `None`
    /// if a trigger skips it.
    pub fn form<'r>(self, row: &'r mut Slot<'_>) -> Option<Slot<'r>> {
        let (estate, input) = (self.node.estate(), row.as_ptr());
        // SAFETY: the slot is the root's kind, and the server keeps no row in it. The
        // one returned is the query's, and next used for the next row.
        unsafe {
            let mut slot = pg_sys::ExecGetReturningSlot(estate, self.node.root().info);
            if (*slot).tts_ops == (*input).tts_ops {
                slot = input;
            } else {
                guarded(|| (*(*slot).tts_ops).copyslot.unwrap_unchecked()(slot, input));
            }
            let mut formed = Slot::from_raw(self.adapt(&mut Slot::from_raw(slot)).as_ptr());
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
    pub(super) fn run_check_options(self, kind: WCOKind::Type, row: &mut Slot<'_>) {
        if self.has_check_options() {
            // SAFETY: the row is of this table's type, as in each step below.
            unsafe {
                pg_sys::ExecWithCheckOptions(kind, self.info, row.as_ptr(), self.node.estate())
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
            // SAFETY: see `run_check_options`.
            unsafe { pg_sys::ExecConstraints(self.info, row.as_ptr(), self.node.estate()) }
        }
    }

    /// A routed row is known to be within its partition's bounds, unless a trigger has changed it.
    #[inline]
    pub fn must_check_bounds(self) -> bool {
        self.table().is_partition() && (!self.is_routed() || self.has_before_row_trigger())
    }

    #[inline(always)]
    pub(super) fn check_partition_bounds(self, row: &mut Slot<'_>) {
        if self.must_check_bounds() {
            // SAFETY: see `run_check_options`.
            unsafe {
                pg_sys::ExecPartitionCheck(self.info, row.as_ptr(), self.node.estate(), true)
            };
        }
    }

    /// All that is checked before a new row is stored.
    #[inline(always)]
    pub fn check_new_row(self, row: &mut Slot<'_>) {
        self.check_row_security(row);
        self.check_constraints(row);
        self.check_partition_bounds(row);
    }

    #[inline]
    fn add_entries(
        self,
        stored: &mut Slot<'_>,
        update: Option<NewEntries>,
        conflict: *mut bool,
    ) -> Recheck {
        if self.info().ri_NumIndices == 0 || update == Some(NewEntries::None) {
            return Recheck::NONE;
        }
        let (row, estate) = (stored.as_ptr(), self.node.estate());
        // SAFETY: see `run_check_options`.
        Recheck(unsafe { version::insert_index_tuples(self.info, row, estate, update, conflict) })
    }

    #[inline]
    pub fn insert_index_entries(self, stored: &mut Slot<'_>) -> Recheck {
        self.add_entries(stored, None, null_mut())
    }

    /// The same for a row that has replaced another.
    #[inline]
    pub fn update_index_entries(self, stored: &mut Slot<'_>, entries: NewEntries) -> Recheck {
        self.add_entries(stored, Some(entries), null_mut())
    }

    /// The same for a speculative row. `None` if an arbiter may have its key.
    #[inline]
    pub fn claim_index_entries(self, stored: &mut Slot<'_>) -> Option<Recheck> {
        let mut has_conflict = false;
        let recheck = self.add_entries(stored, None, &raw mut has_conflict);
        (!has_conflict).then_some(recheck)
    }

    /// Runs `work` on a row's values for one index, unless its predicate leaves the row out.
    pub(in crate::pg) fn with_index_values(
        self,
        index: OpenIndex<'_>,
        row: &mut Slot<'_>,
        work: impl FnOnce(*mut pg_sys::Datum, *mut bool),
    ) {
        const MOST: usize = pg_sys::INDEX_MAX_KEYS as usize;
        let (estate, info) = (self.node.estate(), index.info);
        let (mut values, mut nulls) = ([pg_sys::Datum::null(); MOST], [false; MOST]);
        // SAFETY: the steps of `ExecInsertIndexTuples`, for a row of this table's type.
        unsafe {
            let mut context = (*estate).es_per_tuple_exprcontext;
            if context.is_null() {
                context = pg_sys::MakePerTupleExprContext(estate);
            }
            (*context).ecxt_scantuple = row.as_ptr();
            if !(*info).ii_Predicate.is_null() {
                if (*info).ii_PredicateState.is_null() {
                    (*info).ii_PredicateState =
                        pg_sys::ExecPrepareQual((*info).ii_Predicate, estate);
                }
                if !expression::holds((*info).ii_PredicateState, context) {
                    return;
                }
            }
            pg_sys::FormIndexDatum(
                info,
                row.as_ptr(),
                estate,
                values.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
        }
        work(values.as_mut_ptr(), nulls.as_mut_ptr());
    }

    #[inline]
    pub fn check_view_options(self, stored: &mut Slot<'_>) {
        self.run_check_options(WCOKind::WCO_VIEW_CHECK, stored);
    }

    /// Returns whether there is a row at `tid`, visible or not.
    ///
    /// # Safety
    /// `slot` is the table's kind, and its row is not in use.
    #[inline]
    pub(super) unsafe fn fetch_into(self, slot: *mut pg_sys::TupleTableSlot, tid: Tid) -> bool {
        let (table, tid) = (self.table().as_ptr(), &mut tid.to_raw());
        // SAFETY: the caller's.
        unsafe {
            let fetch = (*(*table).rd_tableam).tuple_fetch_row_version.unwrap_unchecked();
            guarded(|| fetch(table, tid, &raw mut pg_sys::SnapshotAnyData, slot))
        }
    }

    /// Reads back a row that this statement stored.
    pub fn with_stored_row<T>(self, tid: Tid, work: impl FnOnce(&mut Slot<'_>) -> T) -> T {
        // SAFETY: the slot is the table's kind, and the server keeps no row in it between rows.
        unsafe {
            let slot = pg_sys::ExecGetTriggerNewSlot(self.node.estate(), self.info);
            assert!(self.fetch_into(slot, tid), "a row that was just stored is missing");
            let result = work(&mut Slot::from_raw(slot));
            // Each partition's slot would otherwise keep a buffer pinned.
            expression::clear(slot);
            result
        }
    }

    /// What RETURNING gives for a new row. It may point into that row, and into the `input` that
    /// the row was made from. A list that names columns of the input needs it.
    #[inline]
    pub fn project_returning(self, row: &mut Slot<'_>, input: Option<SlotPlace>) -> Slot<'q> {
        let projection = self.info().ri_projectReturning;
        assert!(!projection.is_null());
        // SAFETY: the steps of `ExecProcessReturning`.
        unsafe {
            let context = (*projection).pi_exprContext;
            (*context).ecxt_scantuple = row.as_ptr();
            (*context).ecxt_outertuple = input.map_or(null_mut(), |input| input.0);
            version::set_inserted_row(self.info, self.node.estate(), row.as_ptr());
            expression::project(projection)
        }
    }
}
