//! The steps of `ExecUpdate`, `ExecDelete` and `ExecMerge`, for a row that nobody else is changing.
//!
//! A step that meets anything else has stored nothing, and the server then takes the row anew.

use pgrx::pg_sys::{self, CmdType, WCOKind};

use crate::pg::access::heapam::OldRow;
use crate::pg::executor::expression;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::version::{self, Match, WhenClause};
use crate::pg::{ModifyTableState, Node, Oid, ResultRelInfo, Slot, Tid, nodes};

/// The row of a table that an input row of an UPDATE, a DELETE or a MERGE is about.
pub enum Found<'q> {
    /// It has no TID in a foreign table or a view.
    Row(ResultRelInfo<'q>, Option<Tid>),
    /// A MERGE's source row matches none.
    Nothing,
}

/// Reads the junk columns of input rows.
pub struct RowFinder<'q> {
    /// The server remembers a table of its own, which must stay as it is.
    last: (Oid, ResultRelInfo<'q>),
}

impl<'q> RowFinder<'q> {
    pub fn new(node: ModifyTableState<'q>) -> Self {
        Self { last: (Oid::INVALID, ResultRelInfo { info: node.state().resultRelInfo, node }) }
    }

    #[inline]
    pub fn find(&mut self, input: &mut Slot<'_>) -> Found<'q> {
        let node = self.last.1.node;
        let mut junk =
            |number: i32| input.first_columns(number as usize).datum(number as usize - 1);
        if let number @ 1.. = node.state().mt_resultOidAttno {
            let Some(oid) = junk(number).map(|oid| Oid::from(oid as u32)) else {
                return Found::Nothing;
            };
            if oid != self.last.0 {
                // SAFETY: a missing table is an error, as it would be in the server's own lookup.
                let info = unsafe { pg_sys::ExecLookupResultRelByOid(node.0, oid, false, false) };
                self.last = (oid, ResultRelInfo { info, node });
            }
        }
        let result = self.last.1;
        let has_tids = result.table().is_plain_table() || result.table().is_partitioned();
        match result.info().ri_RowIdAttNo {
            number @ 1.. if has_tids => junk(number.into()).map_or(Found::Nothing, |tid| {
                // SAFETY: that column is a `ctid`.
                Found::Row(result, Some(Tid::from_raw(unsafe { *(tid as pg_sys::ItemPointer) })))
            }),
            _ => Found::Row(result, None),
        }
    }
}

/// What a statement does with a row that it has found.
pub enum Action<'a> {
    Update(OldRow<'a>, Slot<'a>),
    Delete(OldRow<'a>),
    Nothing,
    /// The server's to decide.
    Other,
}

/// A MERGE's WHEN clauses of one kind, for one table.
pub struct WhenClauses<'q> {
    result: ResultRelInfo<'q>,
    clauses: Vec<WhenClause>,
    /// For the rows that do not meet the join condition, if the others are for matched rows.
    unmatched: Vec<WhenClause>,
}

impl<'q> ResultRelInfo<'q> {
    fn clauses(self, kind: Match) -> Vec<WhenClause> {
        // SAFETY: the query is running.
        unsafe { version::when_clauses(self.info(), kind) }
    }

    /// The clauses that could change a row of the table.
    pub fn when_changing(self) -> WhenClauses<'q> {
        WhenClauses {
            result: self,
            clauses: self.clauses(Match::Matched),
            unmatched: self.clauses(Match::NoSource),
        }
    }

    /// For a row that the query has found.
    #[inline]
    pub fn old_row(self, tid: Tid) -> OldRow<'q> {
        // SAFETY: the query has its snapshots, and has found a row of this table there.
        unsafe {
            let estate = &*self.node.estate();
            OldRow::new(self.table(), tid, [estate.es_snapshot, estate.es_crosscheck_snapshot])
        }
    }

    /// `None` until the server has updated a row of this table, and so made the slot.
    #[inline]
    fn fetch_old(self, tid: Tid) -> Option<*mut pg_sys::TupleTableSlot> {
        let slot = self.info().ri_oldTupleSlot;
        // SAFETY: the slot is the table's kind.
        (self.info().ri_projectNewInfoValid
            && !slot.is_null()
            && unsafe { self.table().fetch_into(slot, tid) })
        .then_some(slot)
    }

    /// The new row owns its values, since it may outlive the memory that they were computed in.
    #[inline]
    pub(in crate::pg) fn replace(self, old: Tid, mut new: Slot<'q>) -> Action<'q> {
        new.materialize();
        // SAFETY: a projection for this table has made the row.
        unsafe { (*new.as_ptr()).tts_tableOid = self.table().oid() };
        Action::Update(self.old_row(old), new)
    }

    /// For an UPDATE. The new row lasts until the next one, and the old row's page stays pinned as long.
    #[inline]
    pub fn updated_row(self, tid: Tid, input: &mut Slot<'_>) -> Action<'q> {
        let Some(old) = self.fetch_old(tid).filter(|_| !self.info().ri_projectNew.is_null()) else {
            return Action::Other;
        };
        // SAFETY: the input is the node's, and the projection is set up.
        let new = unsafe {
            Slot::from_raw(pg_sys::ExecGetUpdateNewTuple(self.info, input.as_ptr(), old))
        };
        self.replace(tid, new)
    }

    /// Completes and checks a new version. Returns false if it belongs in another partition.
    #[inline]
    pub fn check_new_version(self, row: &mut Slot<'_>) -> bool {
        let (estate, slot) = (self.node.estate(), self.table().own_row(row));
        // SAFETY: the row is of this table's type.
        unsafe {
            if self.has_stored_generated_columns() {
                let update = CmdType::CMD_UPDATE;
                guarded(|| raw::ExecComputeStoredGenerated(self.info, estate, slot, update));
            }
            if self.table().is_partition()
                && !pg_sys::ExecPartitionCheck(self.info, slot, estate, false)
            {
                return false;
            }
        }
        self.run_check_options(WCOKind::WCO_RLS_UPDATE_CHECK, row);
        self.check_constraints(row);
        true
    }

    /// While the row at `tid` gets its index entries: whether it has just replaced one that has the
    /// same bytes in these columns. Any doubt gives false.
    #[inline]
    pub fn has_kept(self, tid: Tid, columns: &[usize]) -> bool {
        // SAFETY: both slots are of this table's type, and are looked into only if they are heap's
        // kind and full. Nobody else changes a header's link once we have set it.
        unsafe {
            let tuple_in = |slot: *mut pg_sys::TupleTableSlot| {
                let slot = slot.cast::<pg_sys::HeapTupleTableSlot>().as_ref();
                let heap = &raw const pg_sys::TTSOpsBufferHeapTuple;
                slot.filter(|slot| slot.base.tts_ops == heap)?.tuple.as_ref()
            };
            let Some(context) = (*self.node.estate()).es_per_tuple_exprcontext.as_ref() else {
                return false;
            };
            let upsert = self.info().ri_onConflict.as_ref();
            let old = upsert.map_or(self.info().ri_oldTupleSlot, |upsert| upsert.oc_Existing);
            let new = context.ecxt_scantuple;
            let is_successor = tuple_in(old).zip(tuple_in(new)).is_some_and(|(old, new)| {
                Tid::from_raw(new.t_self) == tid
                    && u32::from((*new.t_data).t_infomask) & pg_sys::HEAP_UPDATED != 0
                    && Tid::from_raw((&raw const (*old.t_data).t_ctid).read()) == tid
            });
            is_successor && Slot::from_raw(old).has_bytes_of(&mut Slot::from_raw(new), columns)
        }
    }
}

impl<'q> WhenClauses<'q> {
    fn has(&self, command: CmdType::Type) -> bool {
        self.clauses.iter().chain(&self.unmatched).any(|clause| clause.command == command)
    }

    pub fn may_update(&self) -> bool {
        self.has(CmdType::CMD_UPDATE)
    }

    /// With the statement's own join condition, if that chooses between its two kinds. The planner has put a test
    /// before it, for whether there is a source row.
    pub fn expressions(&self) -> impl Iterator<Item = Node<'q>> {
        // SAFETY: they last as long as the query.
        unsafe {
            let join = version::join_condition(self.result.info())
                .as_ref()
                .map_or(std::ptr::null_mut(), |it| it.expr.cast());
            let is_written = |&it: &*mut pg_sys::Node| {
                let test = nodes::cast::<_, pg_sys::NullTest>(it, pg_sys::NodeTag::T_NullTest);
                !test.is_some_and(|test| (*(*test).arg).type_ == pg_sys::NodeTag::T_Var)
            };
            let join = nodes::pointers(join).filter(is_written);
            let trees = self.clauses.iter().chain(&self.unmatched).flat_map(|clause| clause.trees);
            trees.chain(join).filter_map(|tree| Node::from_raw(tree))
        }
    }

    pub fn may_delete(&self) -> bool {
        self.has(CmdType::CMD_DELETE)
    }

    /// # Safety
    /// `old` is null for a source row with no match, and otherwise has its match.
    #[inline]
    unsafe fn choose(
        &self,
        old: *mut pg_sys::TupleTableSlot,
        input: &mut Slot<'_>,
    ) -> Option<&WhenClause> {
        let context = self.result.node.state().ps.ps_ExprContext;
        // SAFETY: a MERGE has this context, and its clauses refer to just these rows.
        unsafe {
            (*context).ecxt_scantuple = old;
            (*context).ecxt_innertuple = input.as_ptr();
            (*context).ecxt_outertuple = std::ptr::null_mut();
            let is_matched = old.is_null()
                || expression::holds(version::join_condition(self.result.info()), context);
            let clauses = if is_matched { &self.clauses } else { &self.unmatched };
            clauses.iter().find(|clause| expression::holds(clause.condition, context))
        }
    }

    /// For a row of the table. The new row lasts until the next one, and the old row's page stays pinned as long.
    #[inline]
    pub fn action(&self, tid: Tid, input: &mut Slot<'_>) -> Action<'q> {
        let Some(old) = self.result.fetch_old(tid) else { return Action::Other };
        // SAFETY: `choose` leaves the context as the projection needs it.
        unsafe {
            match self.choose(old, input).map(|clause| (clause.command, clause.projection)) {
                Some((CmdType::CMD_UPDATE, projection)) => {
                    self.result.replace(tid, expression::project(projection))
                }
                Some((CmdType::CMD_DELETE, _)) if !self.result.has_before_delete_trigger() => {
                    Action::Delete(self.result.old_row(tid))
                }
                None | Some((CmdType::CMD_NOTHING, _)) => Action::Nothing,
                Some(_) => Action::Other,
            }
        }
    }
}

/// The clauses that the server uses for every source row with no match.
pub struct WhenNotMatched<'q>(WhenClauses<'q>);

impl<'q> WhenNotMatched<'q> {
    pub fn of(node: ModifyTableState<'q>) -> Self {
        let result = ResultRelInfo { info: node.state().resultRelInfo, node };
        Self(WhenClauses {
            result,
            clauses: result.clauses(Match::NoTarget),
            unmatched: Vec::new(),
        })
    }

    pub fn may_insert(&self) -> bool {
        self.0.has(CmdType::CMD_INSERT)
    }

    /// The row of the root's type that is to be inserted.
    #[inline]
    pub fn new_row(&self, input: &mut Slot<'_>) -> Option<Slot<'q>> {
        // SAFETY: these clauses refer to no old row, and `choose` sets the context up for the projection.
        unsafe {
            let clause = self.0.choose(std::ptr::null_mut(), input)?;
            (clause.command == CmdType::CMD_INSERT).then(|| {
                let mut row = expression::project(clause.projection);
                // Storing earlier rows resets the memory of its values.
                row.materialize();
                version::count_merged(&mut *self.0.result.node.0, CmdType::CMD_INSERT);
                row
            })
        }
    }
}

/// Whether a set of attribute numbers has any of these columns, from 0.
///
/// # Safety
/// `set` is valid, or null.
pub(in crate::pg) unsafe fn has_any_column(
    set: *const pg_sys::Bitmapset,
    columns: &[usize],
) -> bool {
    let bit = |&column| column as i32 + 1 - pg_sys::FirstLowInvalidHeapAttributeNumber;
    // SAFETY: the set is valid or null, and is only read.
    columns.iter().map(bit).any(|bit| unsafe { pg_sys::bms_is_member(bit, set) })
}
