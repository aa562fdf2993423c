//! A query that the executor has started.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, CommandDest, Oid};

use crate::pg::nodes::tree::PlanState;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{InsertOptions, ModifyTableState, Operation, ServerText, nodes, version};

/// A query, for the length of an executor hook. The one before its start may ask only what it
/// reads and writes.
#[derive(Clone, Copy)]
pub struct QueryDesc<'a>(pub(in crate::pg) *mut pg_sys::QueryDesc, PhantomData<&'a ()>);

impl<'a> QueryDesc<'a> {
    /// # Safety
    /// The query is started, and not ended within the chosen lifetime.
    #[inline]
    pub(in crate::pg) unsafe fn from_raw(description: *mut pg_sys::QueryDesc) -> Self {
        Self(description, PhantomData)
    }

    #[inline]
    pub(in crate::pg) fn data(&self) -> &pg_sys::QueryDesc {
        // SAFETY: the description outlasts the hook that it came with.
        unsafe { &*self.0 }
    }

    #[inline]
    fn estate(self) -> *mut pg_sys::EState {
        assert!(!self.data().estate.is_null(), "the query has not started");
        self.data().estate
    }

    #[inline]
    pub fn has_modifying_cte(self) -> bool {
        // SAFETY: a query has a plan.
        unsafe { (*self.data().plannedstmt).hasModifyingCTE }
    }

    /// `None` until it has started.
    pub fn plan(self) -> Option<PlanState<'a>> {
        // SAFETY: its nodes last until it ends.
        unsafe { PlanState::from_raw(self.data().planstate) }
    }

    pub fn subplans(self) -> impl Iterator<Item = PlanState<'a>> {
        // SAFETY: a started query has its plan states. A subplan that was never set up is null.
        unsafe {
            nodes::pointers((*self.estate()).es_subplanstates)
                .filter_map(|state| PlanState::from_raw(state))
        }
    }

    /// False until it has started.
    pub fn may_use_workers(self) -> bool {
        // SAFETY: a query has a plan.
        self.plan().is_some() && unsafe { (*self.data().plannedstmt).parallelModeNeeded }
    }

    /// Whether its rows fill a new table or a materialized view's new storage.
    #[inline]
    pub fn fills_table(self) -> bool {
        // SAFETY: the destination is valid, or null until the query runs.
        let destination = unsafe { self.data().dest.as_ref() }.map(|it| it.mydest);
        matches!(destination, Some(CommandDest::DestIntoRel | CommandDest::DestTransientRel))
    }

    #[inline]
    pub fn writes(self) -> bool {
        self.data().operation != pg_sys::CmdType::CMD_SELECT
            || self.fills_table()
            || self.has_modifying_cte()
    }

    /// Whether it may update or delete rows: false only for a plain SELECT or INSERT.
    #[inline]
    pub fn may_update(self) -> bool {
        use pg_sys::CmdType::{CMD_INSERT, CMD_SELECT};
        // SAFETY: a query has a plan, and the cast follows its tag.
        let is_plain_insert = || unsafe {
            let top = (*self.data().plannedstmt).planTree;
            nodes::cast::<_, pg_sys::ModifyTable>(top, pg_sys::NodeTag::T_ModifyTable).is_some_and(
                |it| (*it).onConflictAction != pg_sys::OnConflictAction::ONCONFLICT_UPDATE,
            )
        };
        self.has_modifying_cte()
            || match self.data().operation {
                CMD_SELECT => false,
                CMD_INSERT => !is_plain_insert(),
                _ => true,
            }
    }

    /// Whether it is a write that a foreign key's action has started. Only such a write leaves its triggers
    /// to an outer statement.
    #[inline]
    pub fn is_cascade(self) -> bool {
        // SAFETY: a started query has its state.
        let flags = unsafe { (*self.estate()).es_top_eflags } as u32;
        flags & pg_sys::EXEC_FLAG_SKIP_TRIGGERS != 0
            && self.data().operation != pg_sys::CmdType::CMD_SELECT
    }

    /// Whether the node at its top may have queued a foreign key's action, which it will fire itself.
    #[inline]
    pub fn may_cascade(self) -> bool {
        self.top_writer().is_some_and(|node| {
            node.operation() != Operation::Insert
                && !self.is_cascade()
                && node
                    .tables()
                    .any(|it| it.table().may_have_triggers() || it.table().is_partitioned())
        })
    }

    pub fn text(self) -> ServerText {
        // SAFETY: a query has its source.
        unsafe { ServerText::from_ptr(self.data().sourceText) }
    }

    /// Whether it has a clause such as FOR UPDATE.
    pub fn locks_rows(self) -> bool {
        use pg_sys::RowMarkType::ROW_MARK_KEYSHARE;
        // SAFETY: the list holds row marks. The kinds up to that one take a lock.
        unsafe {
            nodes::pointers::<pg_sys::PlanRowMark>((*self.data().plannedstmt).rowMarks)
                .any(|mark| (*mark).markType <= ROW_MARK_KEYSHARE)
        }
    }

    /// Whether its snapshot shows rows that this transaction inserts with these options.
    pub fn sees(self, rows: InsertOptions) -> bool {
        // SAFETY: a query's snapshot is registered, or null.
        unsafe { self.data().snapshot.as_ref() }.is_none_or(|snapshot| rows.is_seen_by(snapshot))
    }

    /// Every relation that its plan names.
    pub fn relations(self) -> impl Iterator<Item = Oid> {
        // SAFETY: a plan's range table holds entries, and outlives the hook.
        unsafe {
            nodes::pointers::<pg_sys::RangeTblEntry>((*self.data().plannedstmt).rtable)
                .filter(|&entry| (*entry).rtekind == pg_sys::RTEKind::RTE_RELATION)
                .map(|entry| (*entry).relid)
        }
    }

    /// The planner's estimate of its rows.
    pub fn estimated_rows(self) -> f64 {
        // SAFETY: a query has a plan.
        unsafe { (*(*self.data().plannedstmt).planTree).plan_rows }
    }

    /// The node at the top of its plan, if it is a statement that writes.
    #[inline]
    pub fn top_writer(self) -> Option<ModifyTableState<'a>> {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            let node = nodes::cast(self.data().planstate, pg_sys::NodeTag::T_ModifyTableState)?;
            Some(ModifyTableState::from_raw(node))
        }
    }

    /// Its data-modifying CTEs.
    #[inline]
    pub fn modifying_ctes(self) -> impl Iterator<Item = ModifyTableState<'a>> + Clone {
        let (estate, top) = (self.estate(), self.data().planstate);
        // SAFETY: the list holds ModifyTable nodes. A rule's statement is on it too, at the top.
        unsafe {
            nodes::pointers::<pg_sys::ModifyTableState>((*estate).es_auxmodifytables)
                .filter(move |&node| node != top.cast())
                .map(|node| ModifyTableState::from_raw(node))
        }
    }

    /// Those, and then the node at its top.
    pub fn writers(self) -> impl Iterator<Item = ModifyTableState<'a>> + Clone {
        self.modifying_ctes().chain(self.top_writer())
    }

    /// Adds to the count in its command tag, from its destination's shutdown.
    pub fn count_rows(self, rows: u64) {
        // SAFETY: a started query has its state.
        version::add_processed(unsafe { &mut *self.estate() }, rows);
    }

    /// The count in its command tag.
    pub fn counted_rows(self) -> u64 {
        // SAFETY: a started query has its state.
        unsafe { (*self.estate()).es_processed }
    }

    /// Tells it from the backend's other queries, while it lasts.
    pub fn id(self) -> usize {
        self.0 as usize
    }

    pub fn plan_id(self) -> PlanId {
        // SAFETY: a query has a plan.
        unsafe { PlanId::of(self.data().plannedstmt) }
    }

    /// Whether it runs for EXPLAIN ANALYZE, or for an extension that counts in the same way.
    pub fn is_instrumented(self) -> bool {
        self.data().instrument_options != 0
    }

    /// The tables that its range table has locked for writing.
    fn planned_targets(self) -> impl Iterator<Item = Oid> {
        // SAFETY: the range table holds entries.
        unsafe {
            nodes::pointers::<pg_sys::RangeTblEntry>((*self.data().plannedstmt).rtable)
                .map(|entry| &*entry)
                .filter(|entry| {
                    entry.rtekind == pg_sys::RTEKind::RTE_RELATION
                        && entry.rellockmode == pg_sys::RowExclusiveLock as i32
                })
                .map(|entry| entry.relid)
        }
    }

    /// What it does, if it is a write with another extension's node at the top of its plan.
    #[inline]
    pub fn custom_write(self) -> Option<CustomWrite> {
        // SAFETY: the cast follows the node's tag.
        unsafe {
            let tag = pg_sys::NodeTag::T_CustomScanState;
            let node = nodes::cast::<_, pg_sys::CustomScanState>(self.data().planstate, tag)?;
            let command =
                Some(self.data().operation).filter(|&it| it != pg_sys::CmdType::CMD_SELECT)?;
            let table = self.planned_targets().next()?;
            let node = ServerText::from_ptr((*(*node).methods).CustomName);
            Some(CustomWrite { operation: Operation::of(command), table, node })
        }
    }
}

/// Tells a plan from the backend's others, while it lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PlanId(usize);

impl PlanId {
    /// It is the same for a copy that has the write node.
    ///
    /// # Safety
    /// `plan` is valid.
    pub(in crate::pg) unsafe fn of(plan: *mut pg_sys::PlannedStmt) -> Self {
        // SAFETY: the plan is valid, and only an address is kept.
        Self(unsafe { (*plan).rtable } as usize)
    }
}

pub struct CustomWrite {
    pub operation: Operation,
    pub table: Oid,
    /// The name of the extension's node.
    pub node: ServerText,
}

/// `ExecProcNode`, with no guard. Returns null after the last row.
///
/// # Safety
/// `node` is an initialized plan node, and the caller's frames hold nothing to drop.
#[inline]
pub(in crate::pg) unsafe fn next_row_unguarded(
    node: *mut pg_sys::PlanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: an initialized node has its function, which returns a slot or null.
    unsafe {
        if !(*node).chgParam.is_null() {
            raw::ExecReScan(node);
        }
        let slot = (*node).ExecProcNode.unwrap_unchecked()(node);
        let is_end = slot.is_null() || u32::from((*slot).tts_flags) & pg_sys::TTS_FLAG_EMPTY != 0;
        if is_end { std::ptr::null_mut() } else { slot }
    }
}

/// The next row of a plan node, valid until the one after is asked for.
///
/// # Safety
/// `node` is an initialized plan node.
#[inline]
pub(in crate::pg) unsafe fn next_row<'a>(
    node: *mut pg_sys::PlanState,
) -> Option<crate::pg::Slot<'a>> {
    // SAFETY: the node is initialized, and the closure holds nothing to drop.
    unsafe {
        let slot = guarded(|| next_row_unguarded(node));
        (!slot.is_null()).then(|| crate::pg::Slot::from_raw(slot))
    }
}
