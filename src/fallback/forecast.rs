//! What would become of a planned write, by the same rules that decide as it runs.

use super::reads_no_table::reads_no_table;
use super::reason::{Kind, Reason};
use super::search::{Part, Search};
use super::{
    ChangeRules, InsertRules, for_checks_of, for_entries, for_indexes, for_insert, for_new_key,
    for_other_extension, for_query, for_settings, for_subtransaction, for_target, for_writer,
    may_use_tables_in_subtransaction, volatile,
};
use crate::modify::WriterId;
use crate::pg::catalog::{Function, partitions};
use crate::pg::executor::modify_table::{ModifyTableState, Operation};
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::executor::update::WhenClauses;
use crate::pg::{Format, ServerText};
use crate::settings;

/// As the columns of `bulkheap.last_load`.
#[derive(Default)]
pub struct Forecast {
    /// `None` if no row would be batched.
    pub writer: Option<WriterId>,
    pub reason: Option<Reason>,
    pub index_reason: Option<Reason>,
    pub foreign_key_reason: Option<Reason>,
    /// A function that would end the batching by using the table.
    pub reader: Option<ServerText>,
}

/// The first reason stands.
fn note(place: &mut Option<Reason>, reason: Option<Reason>) {
    *place = place.take().or(reason);
}

impl Forecast {
    fn unbatched(reason: Reason) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }

    pub fn of_other_extension(plan_node: ServerText) -> Self {
        Self::unbatched(for_other_extension(Some(plan_node)))
    }

    /// `None` if the settings leave the table out.
    pub fn of_new_table(query: QueryDesc<'_>, access_method: ServerText) -> Option<Self> {
        let Some(writer) = WriterId::for_access_method(&access_method) else {
            let reason = Kind::OtherAccessMethod.because_of(access_method);
            return settings::covers(Format::Heap).then(|| Self::unbatched(reason));
        };
        let mut forecast = Self::default();
        forecast.use_writer(writer);
        let obstacle = (for_settings().or_else(|| for_query(query)))
            .or_else(|| forecast.look_at_calls(calls_in(Search::query(query))));
        Some(obstacle.map_or(forecast, Self::unbatched))
    }

    /// The same for a query that has started, and will not run. Also if no table could be looked at.
    pub fn of_node(query: QueryDesc<'_>, node: ModifyTableState<'_>) -> Option<Self> {
        let (root, mut forecast) = (node.root().table(), Self::default());
        let leaves = if root.is_partitioned() { partitions::leaves_of(root) } else { Vec::new() };
        let is_covered = |leaf: &partitions::Partition<'_>| settings::covers(leaf.format);
        if root.is_partitioned()
            && !settings::covers(Format::Heap)
            && !leaves.iter().any(is_covered)
        {
            return None;
        }
        let result = match (for_target(node), node.operation()) {
            (Some(reason), _) => Err(reason),
            _ if node.estimated_rows() <= settings::min_rows() as f64 => Err(Kind::FewRows.into()),
            (None, Operation::Insert) => forecast.add_inserts(query, node),
            (None, _) => forecast.add_changes(query, node),
        };
        if node.routes_rows() {
            let foreign = leaves.into_iter().find(|leaf| leaf.format == Format::Other);
            note(
                &mut forecast.reason,
                foreign.map(|leaf| Kind::UncoveredPartition.because_of(leaf.name)),
            );
        }
        Some(result.map_or_else(Self::unbatched, |()| forecast))
            .filter(|forecast| forecast.writer.is_some() || forecast.reason.is_some())
    }

    fn use_writer(&mut self, writer: WriterId) {
        self.writer = Some(writer);
        note(&mut self.reason, for_writer(writer));
    }

    /// Returns why no row could wait beside these functions.
    fn look_at_calls(&mut self, calls: impl Iterator<Item = Function>) -> Option<Reason> {
        calls.fold(None, |reason, function| {
            let catches = may_use_tables_in_subtransaction(function.oid);
            if function.symbol.is_none()
                && !volatile::is_harmless(&function)
                && !reads_no_table(function.oid)
            {
                self.reader.get_or_insert(function.name);
            }
            reason.or_else(|| catches.then(|| for_subtransaction(Some(function.oid))))
        })
    }

    fn add_inserts(
        &mut self,
        query: QueryDesc<'_>,
        node: ModifyTableState<'_>,
    ) -> Result<(), Reason> {
        let rules = for_insert(node, false)
            .map_or_else(|| InsertRules::of_query(query, node, false), Err)?;
        self.look_at_calls(calls_in(Search::query(query))).map_or(Ok(()), Err)?;
        node.preview_targets(|result| {
            let writer = rules.writer_for(result).and_then(|(writer, reason)| {
                reason.or_else(|| self.look_at_calls(calls_of(result))).map_or(Ok(writer), Err)
            });
            let Ok(writer) = writer.map_err(|reason| note(&mut self.reason, Some(reason))) else {
                return;
            };
            self.use_writer(writer);
            note(&mut self.index_reason, for_indexes(result, None).1);
            note(&mut self.foreign_key_reason, for_keys(result));
        });
        Ok(())
    }

    fn add_changes(
        &mut self,
        query: QueryDesc<'_>,
        node: ModifyTableState<'_>,
    ) -> Result<(), Reason> {
        let rules = ChangeRules::of(query, node)?;
        if WhenClauses::not_matched(node).may_insert() {
            let reason = self.add_inserts(query, node).err();
            note(&mut self.reason, reason);
        }
        // Entries can be merged from a subtransaction.
        self.look_at_calls(calls_in(Search::query(query)));
        let mut add_table = |result: ResultRelInfo<'_>| match rules.writer_for(result) {
            Ok(writer) => {
                self.use_writer(writer);
                self.look_at_calls(calls_of(result));
                note(&mut self.index_reason, for_waiting_entries(result));
                note(&mut self.foreign_key_reason, for_keys(result));
            }
            Err(reason) => note(&mut self.reason, Some(reason)),
        };
        match node.operation() {
            Operation::Upsert => node.preview_targets(add_table),
            _ => node
                .tables()
                .filter(|it| !it.table().is_partitioned())
                .for_each(|it| it.preview(&mut add_table)),
        }
        Ok(())
    }
}

fn calls_in(parts: impl Iterator<Item = Part>) -> impl Iterator<Item = Function> {
    parts.filter_map(Part::into_function)
}

/// What a table calls for each row before it is stored.
fn calls_of(result: ResultRelInfo<'_>) -> impl Iterator<Item = Function> {
    calls_in(
        Search::functions(result.before_row_functions()).chain(volatile::parts_of(result.table())),
    )
}

fn for_waiting_entries(result: ResultRelInfo<'_>) -> Option<Reason> {
    let is_new_key = |kept: Vec<usize>| result.names_any(&kept);
    for_entries(result).map_or_else(Some, |indexes| {
        indexes.into_iter().find_map(|(index, waits)| match waits {
            Ok(waits) => waits.kept.is_some_and(is_new_key).then(|| for_new_key(index)),
            Err(reason) => Some(reason),
        })
    })
}

fn for_keys(result: ResultRelInfo<'_>) -> Option<Reason> {
    result.key_checks().iter().find_map(|trigger| for_checks_of(result, trigger)?.err())
}
