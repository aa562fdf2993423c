//! Which INSERTs and tables give the same results when their rows are stored later.

use std::cell::OnceCell;

use super::other_writers::OtherWriters;
use super::reason::{Kind, Reason};
use super::search::Search;
use super::{for_query, for_table, inert, volatile};
use crate::modify::WriterId;
use crate::pg::Format;
use crate::pg::catalog::partitions;
use crate::pg::executor::modify_table::{ModifyTableState, Operation};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::settings;

/// What rules out batching and costs nothing to see. With `is_limited`, the statement ends once it
/// has returned some rows.
pub fn for_insert(insert: ModifyTableState<'_>, is_limited: bool) -> Option<Reason> {
    let kind = if !settings::ENABLED.get() {
        Kind::Disabled
    } else if insert.has_returning() && (is_limited || insert.operation() == Operation::Merge) {
        Kind::Returning
    } else if insert.routes_rows() && insert.has_transition_table() {
        let trigger = insert.root().transition_trigger();
        return Some(Kind::RoutedTransitionTable.because_of(trigger));
    } else {
        return None;
    };
    Some(kind.into())
}

/// When RETURNING is computed for a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Returning {
    Never,
    /// As soon as the row is taken, just when stock computes it.
    AtOnce,
    /// It needs to know where the row lies.
    OnceStored,
}

/// What a statement that can be batched asks of each table that it writes to.
pub struct InsertRules<'q> {
    /// `None` for COPY.
    query: Option<QueryDesc<'q>>,
    others: OtherWriters,
    may_change_settings: OnceCell<bool>,
    pub returning: Returning,
}

impl<'q> InsertRules<'q> {
    /// For an INSERT or a MERGE. With `is_limited`, the query may end before its CTEs do.
    pub fn of(
        query: QueryDesc<'q>,
        insert: ModifyTableState<'_>,
        is_limited: bool,
    ) -> Result<Self, Reason> {
        Self::of_query(query, insert, is_limited)?.checked(insert)
    }

    /// The same, with no table [looked at](Self::writer_for) yet.
    pub(super) fn of_query(
        query: QueryDesc<'q>,
        insert: ModifyTableState<'_>,
        is_limited: bool,
    ) -> Result<Self, Reason> {
        let is_merge = insert.operation() == Operation::Merge;
        if !is_merge && !insert.input_matches_table() {
            return Err(Kind::UnknownPlan.into());
        }
        for_query(query).map_or(Ok(()), Err)?;
        let others = OtherWriters::of(query, insert);
        let mut rules = Self {
            query: Some(query),
            others,
            may_change_settings: OnceCell::new(),
            returning: Returning::Never,
        };
        rules.returning = inert::returning(insert.root(), || rules.may_change_settings(insert))?;
        // The rest of the query would get each returned row only after later ones were computed.
        let could_tell = || {
            let rest = Search::query(query).without(insert.plan_state());
            is_limited || !rules.others.is_empty() || volatile::tells_order(rest)
        };
        if rules.returning == Returning::OnceStored
            && query.top_writer() != Some(insert)
            && could_tell()
        {
            return Err(Kind::Returning.into());
        }
        Ok(rules)
    }

    /// `is_volatile`: a default or the WHERE clause is.
    pub fn of_copy(insert: ModifyTableState<'_>, is_volatile: bool) -> Result<Self, Reason> {
        for_insert(insert, false).map_or(Ok(()), Err)?;
        let rules = Self {
            query: None,
            others: OtherWriters::default(),
            may_change_settings: if is_volatile { true.into() } else { OnceCell::new() },
            returning: Returning::Never,
        };
        rules.checked(insert)
    }

    /// Whether anything that runs for a row could, in any of the statement's tables.
    pub(super) fn may_change_settings(&self, insert: ModifyTableState<'_>) -> bool {
        *self.may_change_settings.get_or_init(|| {
            let root = insert.root().table();
            let leaves =
                if root.is_partitioned() { partitions::leaves_of(root) } else { Vec::new() };
            let checks = Search::expressions(leaves.iter().flat_map(|leaf| &leaf.checks).copied());
            let in_query = self.query.into_iter().flat_map(Search::query);
            self.others.has_triggers
                || insert
                    .tables()
                    .any(|it| it.has_before_row_trigger() || it.has_before_update_trigger())
                || leaves.iter().any(|leaf| leaf.before_row_trigger.is_some())
                || volatile::may_have_effects(
                    in_query.chain(checks).chain(volatile::parts_of(root)),
                )
        })
    }

    pub fn returns_stored_rows(&self) -> bool {
        self.returning == Returning::OnceStored
    }

    /// Whether another part of the statement may write between any two rows.
    pub fn writes_between_rows(&self) -> bool {
        self.others.is_interleaved
    }

    /// Whether anything may take a lock between any two rows, as a volatile function can.
    pub fn locks_between_rows(&self, insert: ModifyTableState<'_>) -> bool {
        self.writes_between_rows()
            || self.query.is_some_and(QueryDesc::locks_rows)
            || self.may_change_settings(insert)
    }

    fn checked(self, insert: ModifyTableState<'_>) -> Result<Self, Reason> {
        if !insert.routes_rows() {
            self.writer_for(insert.root())?;
        }
        Ok(self)
    }

    /// Whether the server's own loop could take further rows faster than we store them singly.
    pub fn has_slower_path(&self) -> bool {
        self.query.is_some()
    }

    /// The table's writer, with a reason if the settings leave the table out. An error says why
    /// its rows must go to the server, with nothing buffered for any table.
    pub fn writer_for(
        &self,
        result: ResultRelInfo<'_>,
    ) -> Result<(WriterId, Option<Reason>), Reason> {
        let table = result.table();
        let uncovered = || Kind::UncoveredPartition.because_of(table.name());
        let writer = match WriterId::for_table(table) {
            Some(writer) => (writer, None),
            None if table.format() == Format::Other => return Err(uncovered()),
            None => (WriterId::SINGLE, Some(uncovered())),
        };
        result.open_indexes();
        (self.others.for_table(table))
            .or_else(|| self.others.for_triggers(result))
            .or_else(|| for_table(table, result.node.options()))
            .or_else(|| volatile::in_table(table))
            .or_else(|| volatile::in_indexes(result))
            .or_else(|| {
                inert::after_storing(self.query, result, || self.may_change_settings(result.node))
            })
            .map_or(Ok(writer), Err)
    }
}
