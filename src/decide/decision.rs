//! The one decision for a statement.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::Rc;

use super::code::search::Search;
use super::code::{inert, volatile};
use super::other_writers::OtherWriters;
use super::{Kind, Reason, Role, Statement, TableDecision, deletes};
use crate::pg::catalog::partitions;
use crate::pg::{Oid, Operation, QueryDesc, ResultRelInfo};

/// When RETURNING is computed for a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Returning {
    Never,
    /// As soon as the row is taken, just when stock computes it.
    AtOnce,
    /// It needs to know where the row lies.
    OnceStored,
}

/// How a statement is batched.
///
/// It borrows nothing from the run that it was made for. It holds for any run of the same plan, with
/// the same limit on its rows, until a catalog or a setting changes. So a cached plan can keep it.
pub struct Decision {
    /// For the rows that an INSERT, a COPY or a MERGE inserts. `None` if it inserts none that way.
    pub inserts: Option<Result<Returning, Reason>>,
    /// Its rows wait to be deleted a page at a time.
    pub only_deletes: bool,
    pub(super) others: OtherWriters,
    may_change_settings: OnceCell<bool>,
    /// A partition is known only once a row has come for it. A table can be in the range table twice.
    tables: RefCell<HashMap<(Oid, u32, Role), Rc<TableDecision>>>,
}

/// A statement with its decision.
#[derive(Clone)]
pub struct Decided<'q> {
    pub statement: Statement<'q>,
    decision: Rc<Decision>,
}

impl Deref for Decided<'_> {
    type Target = Decision;

    fn deref(&self) -> &Decision {
        &self.decision
    }
}

impl<'q> Decided<'q> {
    /// An error says why all its rows go to the server. `has_volatile_default` is for a COPY, whose
    /// defaults and WHERE clause are in no plan. This takes no lock.
    pub fn of(statement: Statement<'q>, has_volatile_default: bool) -> Result<Self, Reason> {
        let (Statement { query, node, .. }, form) = (statement, statement.form());
        form.allowed()?;
        if let Some(query) = query {
            let takes_rows = matches!(form.operation, Operation::Insert | Operation::Upsert);
            Kind::UnknownPlan.unless(!takes_rows || node.input_matches_table())?;
            volatile::beyond_the_net(Search::query(query))?;
        }
        let mut decision = Decision {
            inserts: None,
            only_deletes: form.only_deletes(),
            others: query.map(|query| OtherWriters::of(query, node)).unwrap_or_default(),
            may_change_settings: if has_volatile_default { true.into() } else { OnceCell::new() },
            tables: RefCell::default(),
        };
        if let Some(query) = query.filter(|_| decision.only_deletes) {
            deletes::can_wait(query, node, &decision.others)?;
        }
        decision.inserts =
            form.may_insert.then(|| form.inserts().and_then(|()| decision.returning(statement)));
        match decision.inserts {
            Some(Err(reason)) if form.operation == Operation::Insert => Err(reason),
            _ => Ok(Self { statement, decision: Rc::new(decision) }),
        }
    }

    /// What becomes of a table's rows. It opens the table's indexes, which locks them, unless the
    /// table has no writer.
    pub fn table(&self, result: ResultRelInfo<'_>, role: Role) -> Rc<TableDecision> {
        let key = (result.table().oid(), result.place_in_query(), role);
        let known = self.tables.borrow().get(&key).cloned();
        known.unwrap_or_else(|| {
            let table = Rc::new(TableDecision::of(self, result, role));
            self.tables.borrow_mut().insert(key, table.clone());
            table
        })
    }

    /// Whether any of the rows that it inserts could wait, and when they are returned.
    pub fn waiting_inserts(&self) -> Option<Result<Returning, Reason>> {
        let node = self.statement.node;
        let root = || {
            if node.routes_rows() {
                None
            } else {
                self.table(node.root(), Role::Insert).writer.clone().err()
            }
        };
        Some(self.inserts.clone()?.and_then(|returning| root().map_or(Ok(returning), Err)))
    }

    pub(super) fn may_change_settings(&self) -> bool {
        self.decision.may_change_settings(self.statement)
    }

    /// Whether anything may take a lock between any two rows, as a volatile function can.
    pub fn locks_between_rows(&self) -> bool {
        self.others.is_interleaved
            || self.statement.query.is_some_and(QueryDesc::locks_rows)
            || self.may_change_settings()
    }
}

impl Decision {
    /// Whether anything that runs for a row could, in any of the statement's tables.
    fn may_change_settings(&self, Statement { query, node, .. }: Statement<'_>) -> bool {
        *self.may_change_settings.get_or_init(|| {
            let root = node.root().table();
            let leaves = partitions::leaves_of(root);
            let checks = Search::stored(leaves.iter().flat_map(|leaf| leaf.checks.clone()));
            let in_query = query.into_iter().flat_map(Search::query);
            self.others.has_triggers
                || node
                    .tables()
                    .any(|it| it.has_before_row_trigger() || it.has_before_update_trigger())
                || leaves.iter().any(|leaf| leaf.before_row_trigger.is_some())
                || volatile::may_have_effects(
                    in_query.chain(checks).chain(volatile::parts_of(root)),
                )
        })
    }

    fn returning(&self, statement: Statement<'_>) -> Result<Returning, Reason> {
        let returning =
            inert::returning(statement.node.root(), || self.may_change_settings(statement))?;
        // The rest of the query would get each returned row only after later ones were computed.
        let could_tell = |query| {
            let rest = Search::query(query).without(statement.node.plan_state());
            statement.is_limited || !self.others.is_empty() || volatile::tells_order(rest)
        };
        let is_late = returning == Returning::OnceStored && !statement.is_at_top();
        Kind::Returning
            .unless(!(is_late && statement.query.is_some_and(could_tell)))
            .map(|()| returning)
    }
}
