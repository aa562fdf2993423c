//! The part of a decision that is about one table or partition.

use super::code::inert::{self, is_repeatable};
use super::code::search::Search;
use super::code::volatile;
use super::indexes::{self, IndexFacts};
use super::order::RowSteps;
use super::{Allowed, Decided, Kind, Reason, Verdict, deletes, keys, storable, why_no_writer};
use crate::modify::WriterId;
use crate::pg::{Format, Oid, OpenIndex, Operation, ResultRelInfo};

/// Which of a statement's rows a table gets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    /// New rows, which may wait.
    Insert,
    /// Those of an UPDATE or an upsert, and those that a MERGE changes. Only their entries wait.
    Change,
    /// Those of a statement that only deletes. They wait for the rest of their page.
    Delete,
    /// Those of a subscription that are stored at once. Only their entries wait.
    Apply,
}

pub struct TableDecision {
    /// An error says why the server takes these rows, with nothing buffered for any table.
    pub writer: Result<WriterId, Reason>,
    /// Why they are stored singly and in their turn, with no index batched.
    pub uncovered: Option<Reason>,
    pub(super) indexes: Vec<IndexFacts>,
    /// Each check of a foreign key, with its constraint if it is batched.
    pub keys: Vec<Result<Oid, Reason>>,
    /// Whether anything may stand before those checks.
    pub screens_keys: bool,
    pub steps: RowSteps,
    /// Whether we may start on a changed row, and still leave it to the server when it turns out not
    /// to be ordinary. All that we have evaluated until then is evaluated again.
    pub can_be_retaken: bool,
    role: Role,
}

impl TableDecision {
    pub(super) fn of(decided: &Decided<'_>, result: ResultRelInfo<'_>, role: Role) -> Self {
        let table = result.table();
        let own = WriterId::for_table(table)
            .ok_or_else(|| Kind::UncoveredPartition.because_of(table.name()));
        let is_other = table.format() == Format::Other;
        let writer = match (role, own.clone()) {
            (Role::Insert, Err(_)) if !is_other => Ok(WriterId::SINGLE),
            (Role::Change | Role::Delete | Role::Apply, Ok(_)) if is_other => {
                Err(match result.node.operation() {
                    Operation::Upsert => Kind::OnConflict.into(),
                    _ => why_no_writer(table),
                })
            }
            (_, own) => own,
        };
        let writer = writer.and_then(|writer| can_wait(decided, result, role).map(|()| writer));
        let is_batched = writer.is_ok() && own.is_ok();
        Self {
            indexes: if is_batched && role != Role::Delete {
                IndexFacts::of_all(result, role)
            } else {
                Vec::new()
            },
            keys: if own.is_ok() { keys::of_table(result) } else { Vec::new() },
            screens_keys: own.is_ok() && keys::can_be_screened(table).is_ok(),
            steps: RowSteps::of(result, decided.others.is_interleaved),
            can_be_retaken: is_batched && role == Role::Change && can_be_retaken(result),
            uncovered: own.err(),
            writer,
            role,
        }
    }

    pub fn verdict(&self) -> Verdict {
        match (self.writer.clone(), self.uncovered.clone()) {
            (Err(reason), _) | (_, Some(reason)) => reason.into(),
            (Ok(writer), None) => Verdict {
                index_reason: match self.role {
                    Role::Insert => indexes::timings(&Vec::from_iter(&self.indexes), None).1,
                    _ => self.indexes.iter().find_map(|it| it.obstacle.clone().err()),
                },
                foreign_key_reason: self.key_reason(),
                ..writer.into()
            },
        }
    }

    pub fn key_reason(&self) -> Option<Reason> {
        self.keys.iter().find_map(|key| key.clone().err())
    }
}

/// Whether nothing could tell that a table's rows, or their index entries, are stored later.
fn can_wait(decided: &Decided<'_>, result: ResultRelInfo<'_>, role: Role) -> Allowed {
    let table = result.table();
    decided.others.spare(table)?;
    if role == Role::Insert {
        decided.others.spare_triggers(result)?;
    }
    storable(table, result.node.options())?;
    if role == Role::Delete {
        deletes::of_table(result)?;
        return Kind::MergeClauses
            .unless(result.node.operation() == Operation::Delete || can_be_retaken(result));
    }
    volatile::beyond_the_net(volatile::parts_of(table))?;
    result.open_indexes();
    if role == Role::Insert {
        volatile::in_indexes(result)?;
        inert::after_storing(decided.statement.query, result, || decided.may_change_settings())?;
    }
    Ok(())
}

fn can_be_retaken(result: ResultRelInfo<'_>) -> bool {
    let (node, table) = (result.node, result.table());
    let is_upsert = node.operation() == Operation::Upsert;
    let needs_server = (node.has_returning() && (node.operation() == Operation::Merge || result.returns_old_row()))
        || node.has_transition_table()
        || result.has_before_update_trigger()
        || (is_upsert && result.has_before_row_trigger())
        // Minor releases differ in how they check a conflicting row.
        || (node.operation() != Operation::Update && result.has_check_options());
    let clauses = result.when_changing();
    let parts = || {
        let stored = [table.check_constraints(), table.generation_expressions()].concat();
        let planned = (result.all_check_options().into_iter())
            .chain(result.arbiters().flat_map(OpenIndex::expressions))
            .chain(node.on_conflict_expressions())
            .chain(clauses.expressions());
        Search::stored(stored.into_iter().chain(table.partition_bounds()))
            .chain(Search::expressions(planned))
    };
    !needs_server && parts().all(|part| is_repeatable(&part))
}
