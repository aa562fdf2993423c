//! What a statement's form rules out, which costs little to see.

use super::{Allowed, Kind, Reason, enabled, why_no_writer};
use crate::modify::WriterId;
use crate::pg::executor::update::WhenNotMatched;
use crate::pg::{ModifyTableState, Operation, QueryDesc, ResultRelInfo};

/// A ModifyTable node, with the query that it is in.
#[derive(Clone, Copy)]
pub struct Statement<'q> {
    /// `None` for COPY.
    pub query: Option<QueryDesc<'q>>,
    pub node: ModifyTableState<'q>,
    /// The query's caller wants only some of its rows.
    pub is_limited: bool,
}

pub(super) struct Form {
    pub operation: Operation,
    /// Whether a writer could take its rows, and the settings let it.
    pub target: Allowed,
    pub has_returning: bool,
    /// It ends once it has returned some rows.
    pub ends_early: bool,
    pub transition_table: Allowed,
    pub may_insert: bool,
    pub may_update: bool,
}

impl Form {
    /// Whether anything of the statement can be batched.
    pub fn allowed(&self) -> Allowed {
        self.target.clone()?;
        match self.operation {
            Operation::Insert => self.inserts(),
            _ if self.only_deletes() => self.returns_later(),
            _ => Ok(()),
        }
    }

    /// True also for a MERGE that does nothing at all.
    pub fn only_deletes(&self) -> bool {
        !self.may_insert && !self.may_update
    }

    fn returns_later(&self) -> Allowed {
        let is_returned_at_once = self.ends_early || self.operation == Operation::Merge;
        Kind::Returning.unless(!(self.has_returning && is_returned_at_once))
    }

    /// Whether the rows that it inserts can be stored later.
    pub fn inserts(&self) -> Allowed {
        self.returns_later()?;
        self.transition_table.clone()
    }
}

impl Statement<'_> {
    /// False for a write that is only ever counted.
    #[inline]
    pub fn has_writer(self) -> bool {
        let table = self.node.root().table();
        table.is_partitioned() || WriterId::for_table(table).is_some()
    }

    pub(super) fn is_at_top(self) -> bool {
        self.query.is_none_or(|query| query.top_writer() == Some(self.node))
    }

    pub(super) fn form(self) -> Form {
        let (node, operation) = (self.node, self.node.operation());
        let is_merge = operation == Operation::Merge;
        let mut clauses = node.tables().map(ResultRelInfo::when_changing);
        // Its rows would be out of order.
        let transition_table = match node.routes_rows() && node.has_transition_table() {
            true => Err(Kind::RoutedTransitionTable.because_of(node.root().transition_trigger())),
            false => Ok(()),
        };
        Form {
            operation,
            target: if self.has_writer() {
                enabled()
            } else {
                Err(why_no_writer(node.root().table()))
            },
            has_returning: node.has_returning(),
            ends_early: self.is_limited && self.is_at_top(),
            transition_table,
            may_insert: operation == Operation::Insert
                || (is_merge && WhenNotMatched::of(node).may_insert()),
            may_update: !matches!(operation, Operation::Insert | Operation::Delete)
                && (!is_merge || clauses.any(|it| it.may_update())),
        }
    }

    /// All that is worth finding out about a statement that may have few rows.
    pub fn obstacle(self) -> Option<Reason> {
        self.form().allowed().err()
    }
}
