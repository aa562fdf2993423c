//! The steps of `ExecInsert` on one table or partition.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, WCOKind};

use crate::pg::access::index::OpenIndex;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::nodes::{self, tree::Node};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::{memory, session, version};
use crate::pg::{Oid, Relation, ServerText, Slot, Tid};

/// A table or partition that an INSERT writes to.
#[derive(Clone, Copy)]
pub struct ResultRelInfo<'q> {
    pub(in crate::pg) info: *mut pg_sys::ResultRelInfo,
    pub node: ModifyTableState<'q>,
}

/// What `pg_trigger` says of when a trigger runs.
pub struct TriggerTiming {
    pub is_after: bool,
    pub has_when_clause: bool,
}

pub struct RowTrigger {
    pub name: ServerText,
    /// The constraint, if the trigger checks that a row's parent exists.
    pub foreign_key: Option<Oid>,
    pub is_deferrable: bool,
    pub has_when_clause: bool,
    enabled: u8,
}

impl RowTrigger {
    /// Under the present `session_replication_role`.
    pub fn fires(&self) -> bool {
        let silent = if session::acts_as_replica() {
            pg_sys::TRIGGER_FIRES_ON_ORIGIN
        } else {
            pg_sys::TRIGGER_FIRES_ON_REPLICA
        };
        self.enabled != silent
    }
}

/// The deferrable indexes in which a row may have a duplicate.
pub struct Recheck(*mut pg_sys::List);

impl Recheck {
    pub const NONE: Self = Self(null_mut());
}

impl<'q> ResultRelInfo<'q> {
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

    fn trigger_list(&self) -> &[pg_sys::Trigger] {
        // SAFETY: a trigger description has `numtriggers` entries.
        self.triggers().map_or(&[], |all| unsafe {
            std::slice::from_raw_parts(all.triggers, all.numtriggers as usize)
        })
    }

    /// Whether it is a partition of the table that the statement names.
    #[inline]
    pub fn is_routed(self) -> bool {
        !self.info().ri_RootResultRelInfo.is_null()
    }

    pub fn is_foreign(self) -> bool {
        !self.info().ri_FdwRoutine.is_null()
    }

    pub fn delete_triggers(&self) -> impl Iterator<Item = TriggerTiming> {
        let timing = |trigger: &pg_sys::Trigger| TriggerTiming {
            is_after: trigger.tgtype as u32 & pg_sys::TRIGGER_TYPE_TIMING_MASK
                == pg_sys::TRIGGER_TYPE_AFTER,
            has_when_clause: !trigger.tgqual.is_null(),
        };
        (self.trigger_list().iter())
            .filter(|trigger| trigger.tgtype as u32 & pg_sys::TRIGGER_TYPE_DELETE != 0)
            .map(timing)
    }

    /// Its AFTER ROW triggers for INSERT that are not disabled.
    pub fn after_insert_triggers(&self) -> impl Iterator<Item = RowTrigger> {
        let kind = pg_sys::TRIGGER_TYPE_INSERT | pg_sys::TRIGGER_TYPE_ROW;
        let is_one = move |trigger: &&pg_sys::Trigger| {
            trigger.tgtype as u32 & (kind | pg_sys::TRIGGER_TYPE_TIMING_MASK) == kind
                && trigger.tgenabled as u8 != pg_sys::TRIGGER_DISABLED
        };
        self.trigger_list().iter().filter(is_one).map(|trigger| RowTrigger {
            // SAFETY: a trigger has a name.
            name: unsafe { ServerText::from_ptr(trigger.tgname) },
            foreign_key: (trigger.tgfoid == pg_sys::F_RI_FKEY_CHECK_INS.into())
                .then_some(trigger.tgconstraint),
            is_deferrable: trigger.tgdeferrable,
            has_when_clause: !trigger.tgqual.is_null(),
            enabled: trigger.tgenabled as u8,
        })
    }

    pub fn has_before_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_before_row)
    }

    /// Foreign keys and deferrable constraints count.
    pub fn has_after_row_trigger(self) -> bool {
        self.triggers().is_some_and(|triggers| triggers.trig_insert_after_row)
    }

    /// The WHEN clauses of the row triggers that the query fires for an inserted row.
    pub fn when_clauses(self) -> Vec<Node<'q>> {
        let kind = pg_sys::TRIGGER_TYPE_INSERT | pg_sys::TRIGGER_TYPE_ROW;
        let triggers = (self.trigger_list().iter())
            .filter(|trigger| trigger.tgtype as u32 & kind == kind && !trigger.tgqual.is_null());
        // SAFETY: a clause is the text of an expression.
        triggers.filter_map(|trigger| unsafe { Node::parse(trigger.tgqual) }).collect()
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

    /// The bounds of a partition that the statement names.
    pub fn partition_bounds(self) -> Option<Node<'q>> {
        let table = self.table().as_ptr();
        // SAFETY: it returns a copy.
        let read = || unsafe { Node::from_raw(guarded(|| raw::RelationGetPartitionQual(table))) };
        self.must_check_bounds().then(read)?
    }

    pub fn open_indexes(self) {
        if self.table().may_have_indexes() && self.info().ri_IndexRelationDescs.is_null() {
            // SAFETY: they are not open yet. The query closes them when it ends.
            unsafe { pg_sys::ExecOpenIndices(self.info, false) }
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
        self.indexes().any(OpenIndex::is_ready) || self.has_work_after_indexes()
    }

    pub fn has_work_after_indexes(self) -> bool {
        self.has_after_row_trigger() || self.node.has_transition_table() || self.has_view_options()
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
    /// the server uses, with its generated columns computed.
    pub fn form<'r>(self, row: &'r mut Slot<'_>) -> Slot<'r> {
        let (estate, input) = (self.node.estate(), row.as_ptr());
        // SAFETY: the slot is the root's kind, and without RETURNING nothing else uses it. The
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
            let slot = formed.as_ptr();
            if self.has_stored_generated_columns() {
                let insert = CmdType::CMD_INSERT;
                guarded(|| raw::ExecComputeStoredGenerated(self.info, estate, slot, insert));
            }
            formed
        }
    }

    #[inline]
    fn run_check_options(self, kind: WCOKind::Type, row: &mut Slot<'_>) {
        if self.has_check_options() {
            // SAFETY: the row is of this table's type, as in each step below.
            unsafe {
                pg_sys::ExecWithCheckOptions(kind, self.info, row.as_ptr(), self.node.estate())
            }
        }
    }

    #[inline(always)]
    pub fn check_row_security(self, row: &mut Slot<'_>) {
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

    /// A routed row is known to be within its partition's bounds.
    #[inline]
    fn must_check_bounds(self) -> bool {
        self.table().is_partition() && !self.is_routed()
    }

    #[inline(always)]
    pub fn check_partition_bounds(self, row: &mut Slot<'_>) {
        if self.must_check_bounds() {
            // SAFETY: see `run_check_options`.
            unsafe {
                pg_sys::ExecPartitionCheck(self.info, row.as_ptr(), self.node.estate(), true)
            };
        }
    }

    #[inline]
    pub fn insert_index_entries(self, stored: &mut Slot<'_>) -> Recheck {
        if self.info().ri_NumIndices == 0 {
            return Recheck(null_mut());
        }
        // SAFETY: see `run_check_options`.
        Recheck(unsafe {
            version::insert_index_tuples(self.info, stored.as_ptr(), self.node.estate())
        })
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
                let predicate = (*info).ii_PredicateState;
                let holds = || {
                    guarded(|| {
                        (*predicate).evalfunc.unwrap_unchecked()(predicate, context, &mut false)
                    })
                };
                if !predicate.is_null()
                    && memory::within((*context).ecxt_per_tuple_memory, holds).value() as u8 == 0
                {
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

    /// Also adds the row to the transition table.
    #[inline]
    pub fn queue_after_row_triggers(self, stored: &mut Slot<'_>, recheck: Recheck) {
        let (estate, transition) = (self.node.estate(), self.node.state().mt_transition_capture);
        if self.triggers().is_some() || !transition.is_null() {
            // SAFETY: see `run_check_options`. The list is ours to free.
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
        self.run_check_options(WCOKind::WCO_VIEW_CHECK, stored);
    }

    /// Reads back a row that this statement stored.
    pub fn with_stored_row(self, tid: Tid, work: impl FnOnce(&mut Slot<'_>)) {
        // SAFETY: the slot is the table's kind, and otherwise unused until triggers fire.
        unsafe {
            let slot = pg_sys::ExecGetTriggerOldSlot(self.node.estate(), self.info);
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
