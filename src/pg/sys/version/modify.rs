//! The differences in what a ModifyTable node does for a row.

use std::ptr::null_mut;

use pgrx::pg_sys::*;

use crate::pg::access::heapam::NewEntries;

/// `table_tuple_update`, waiting for any lock. `None` unless it replaced the row. Needs a guard.
pub unsafe fn update_row(
    table: Relation,
    (old, new): (ItemPointer, *mut TupleTableSlot),
    command: CommandId,
    [snapshot, crosscheck]: [Snapshot; 2],
) -> Option<NewEntries> {
    let (failure, mode) = (&mut TM_FailureData::default(), &mut 0);
    let mut wanted = Default::default();
    let result = unsafe {
        let update = (*(*table).rd_tableam).tuple_update.unwrap_unchecked();
        update(table, old, new, command, snapshot, crosscheck, true, failure, mode, &mut wanted)
    };
    let entries = by_version! {
        "pg14" | "pg15" => { if wanted { NewEntries::All } else { NewEntries::None } }
        _ => {
            match wanted {
                TU_UpdateIndexes::TU_None => NewEntries::None,
                TU_UpdateIndexes::TU_Summarizing => NewEntries::Summarizing,
                _ => NewEntries::All,
            }
        }
    };
    (result == TM_Result::TM_Ok).then_some(entries)
}

/// `ExecInsertIndexTuples`. With a place for a `conflict`, the row is speculative.
pub unsafe fn insert_index_tuples(
    table: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    estate: *mut EState,
    update: Option<NewEntries>,
    conflict: *mut bool,
) -> *mut List {
    let (is_update, is_speculative) = (update.is_some(), !conflict.is_null());
    let arbiters =
        if is_speculative { unsafe { (*table).ri_onConflictArbiterIndexes } } else { null_mut() };
    by_version! {
        "pg14" | "pg15" => { unsafe {
            ExecInsertIndexTuples(table, slot, estate, is_update, is_speculative, conflict, arbiters)
        } }
        _ => { unsafe {
            let some = update == Some(NewEntries::Summarizing);
            ExecInsertIndexTuples(table, slot, estate, is_update, is_speculative, conflict, arbiters, some)
        } }
    }
}

/// `ExecARUpdateTriggers` for a row that stays in its table, with no transition table.
pub unsafe fn queue_update_triggers(
    table: *mut ResultRelInfo,
    (old, new): (ItemPointer, *mut TupleTableSlot),
    estate: *mut EState,
    recheck: *mut List,
) {
    by_version! {
        "pg14" => { unsafe { ExecARUpdateTriggers(estate, table, old, null_mut(), new, recheck, null_mut()) } }
        _ => { unsafe {
            let none = null_mut();
            ExecARUpdateTriggers(estate, table, none, none, old, null_mut(), new, recheck, null_mut(), false)
        } }
    }
}

/// `ExecARDeleteTriggers` for a row that has not moved to another partition.
pub unsafe fn queue_delete_triggers(
    table: *mut ResultRelInfo,
    old: ItemPointer,
    estate: *mut EState,
    transition: *mut TransitionCaptureState,
) {
    by_version! {
        "pg14" => { unsafe { ExecARDeleteTriggers(estate, table, old, null_mut(), transition) } }
        _ => { unsafe { ExecARDeleteTriggers(estate, table, old, null_mut(), transition, false) } }
    }
}

/// The table as the query will have it while it fires its AFTER triggers.
pub unsafe fn trigger_table(estate: *mut EState, table: Oid) -> *mut ResultRelInfo {
    by_version! {
        "pg14" => { unsafe { ExecGetTriggerResultRel(estate, table) } }
        _ => { unsafe { ExecGetTriggerResultRel(estate, table, null_mut()) } }
    }
}

/// The step of `ExecProject` that fills its slot. Needs a guard.
#[inline]
pub unsafe fn evaluate_projection(state: *mut ExprState, context: *mut ExprContext) {
    let evaluate = unsafe { (*state).evalfunc.unwrap_unchecked() };
    by_version! {
        "pg18" => { unsafe { evaluate(state, context, null_mut()) }; }
        _ => { unsafe { evaluate(state, context, &mut false) }; }
    }
}

/// Tells a RETURNING list that its row has no old version, or with `_is_deleted` no new one.
pub unsafe fn set_returned_row(
    _table: *mut ResultRelInfo,
    _estate: *mut EState,
    _row: *mut TupleTableSlot,
    _is_deleted: bool,
) {
    by_version! {
        "pg18" => { unsafe {
            let projection = (*_table).ri_projectReturning;
            let (context, flags) = (&mut *(*projection).pi_exprContext, &mut (*projection).pi_state.flags);
            let (old, new) = (&mut context.ecxt_oldtuple, &mut context.ecxt_newtuple);
            let (present, missing, is_named, is_null) = match _is_deleted {
                true => (old, new, EEO_FLAG_HAS_NEW, EEO_FLAG_NEW_IS_NULL),
                false => (new, old, EEO_FLAG_HAS_OLD, EEO_FLAG_OLD_IS_NULL),
            };
            *flags = *flags & !((EEO_FLAG_NEW_IS_NULL | EEO_FLAG_OLD_IS_NULL) as u8) | is_null as u8;
            *missing = if *flags & is_named as u8 != 0 { ExecGetAllNullSlot(_estate, _table) } else { null_mut() };
            *present = _row;
        } }
        _ => {}
    }
}

pub fn has_old_row(_returning: &ProjectionInfo) -> bool {
    by_version! {
        "pg18" => { _returning.pi_state.flags & EEO_FLAG_HAS_OLD as u8 != 0 }
        _ => { false }
    }
}

/// One WHEN clause of a MERGE.
#[derive(Clone, Copy)]
pub struct WhenClause {
    pub command: CmdType::Type,
    pub condition: *mut ExprState,
    pub projection: *mut ProjectionInfo,
    pub trees: [*mut Node; 2],
}

/// Whether a source row has a target row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Match {
    Matched,
    NoTarget,
    NoSource,
}

pub fn is_merge(_command: CmdType::Type) -> bool {
    by_version! {
        "pg14" => { false }
        _ => { _command == CmdType::CMD_MERGE }
    }
}

pub unsafe fn when_clauses(_table: &ResultRelInfo, _kind: Match) -> Vec<WhenClause> {
    by_version! {
        "pg14" => { Vec::new() }
        _ => { unsafe {
            let lists = by_version! {
                "pg15" | "pg16" => { [_table.ri_matchedMergeAction, null_mut(), _table.ri_notMatchedMergeAction] }
                _ => { _table.ri_MergeActions }
            };
            let list = match _kind {
                Match::Matched => lists[0],
                Match::NoSource => lists[1],
                Match::NoTarget => lists[2],
            };
            let describe = |state: *mut MergeActionState| {
                let action = &*(*state).mas_action;
                WhenClause {
                    command: action.commandType,
                    condition: (*state).mas_whenqual,
                    projection: (*state).mas_proj,
                    trees: [action.qual, action.targetList.cast()],
                }
            };
            crate::pg::nodes::pointers(list).map(describe).collect()
        } }
    }
}

/// What tells a matched row from one with no source. Null if there are only the first.
pub fn join_condition(_table: &ResultRelInfo) -> *mut ExprState {
    by_version! {
        "pg14" | "pg15" | "pg16" => { null_mut() }
        _ => { _table.ri_MergeJoinCondition }
    }
}

/// Counts a row for a MERGE's EXPLAIN.
#[inline]
pub fn count_merged(_node: &mut ModifyTableState, _command: CmdType::Type) {
    by_version! {
        "pg14" => {}
        _ => {
            match _command {
                CmdType::CMD_INSERT => _node.mt_merge_inserted += 1.0,
                CmdType::CMD_DELETE => _node.mt_merge_deleted += 1.0,
                _ => _node.mt_merge_updated += 1.0,
            }
        }
    }
}

/// The WHEN clauses and join conditions in a plan.
pub fn merge_expressions(_plan: &ModifyTable) -> Vec<*mut List> {
    by_version! {
        "pg14" => { Vec::new() }
        "pg15" | "pg16" => { vec![_plan.mergeActionLists] }
        _ => { vec![_plan.mergeActionLists, _plan.mergeJoinConditions] }
    }
}
