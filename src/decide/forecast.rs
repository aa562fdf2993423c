//! The decision for a write that will not run, with what its functions would do to it.

use super::code::reads_no_table::reads_no_table;
use super::code::search::{Part, Search};
use super::code::volatile;
use super::{
    Allowed, Decided, Kind, Role, Statement, Verdict, actions, may_use_tables_in_subtransaction,
    new_table, pace, subtransaction_in,
};
use crate::modify::WriterId;
use crate::pg::catalog::partitions;
use crate::pg::{Format, Operation, QueryDesc, ResultRelInfo, ServerText};
use crate::settings;

#[derive(Default)]
pub struct Forecast {
    pub verdict: Verdict,
    /// A function that would end the batching by using the table.
    pub reader: Option<ServerText>,
    /// Its rows would be too few if they went to all its partitions.
    pub may_be_spread: bool,
}

impl Forecast {
    /// `None` if the settings leave the table out.
    pub fn of_new_table(query: QueryDesc<'_>, access_method: ServerText) -> Option<Self> {
        let (mut forecast, writer) = (Self::default(), WriterId::for_access_method(&access_method));
        (writer.is_some() || settings::covers(Format::Heap)).then_some(())?;
        let writer = new_table(
            query,
            writer.ok_or_else(|| Kind::OtherAccessMethod.because_of(access_method)),
        );
        forecast.verdict =
            writer.and_then(|it| forecast.look_at(Search::query(query)).map(|()| it)).into();
        Some(forecast)
    }

    /// `None` if the settings leave out its tables, or none of them could be looked at.
    pub fn of_statement(statement: Statement<'_>) -> Option<Self> {
        let (node, mut forecast) = (statement.node, Self::default());
        let leaves = partitions::leaves_of(node.root().table());
        let is_covered =
            settings::covers(Format::Heap) || leaves.iter().any(|it| settings::covers(it.format));
        (is_covered || !node.root().table().is_partitioned()).then_some(())?;
        let is_large =
            node.estimated_rows() > pace::rows_before_batching(1, node.estimated_rows()) as f64;
        let decided = match is_large {
            true => Decided::of(statement, false),
            false => Err(statement
                .obstacle()
                .unwrap_or_else(|| pace::few_rows(1, node.estimated_rows() as u64))),
        };
        match decided {
            Ok(decided) => forecast.add_tables(&decided),
            Err(reason) => forecast.verdict = reason.into(),
        }
        let tables = if node.routes_rows() {
            leaves.len()
        } else {
            node.tables().filter(|it| it.table().is_partition()).count()
        };
        forecast.may_be_spread = node.estimated_rows()
            <= pace::rows_before_batching(tables, node.estimated_rows()) as f64;
        let foreign =
            leaves.into_iter().find(|leaf| node.routes_rows() && leaf.format == Format::Other);
        foreign.into_iter().for_each(|leaf| {
            forecast.verdict.add(Kind::UncoveredPartition.because_of(leaf.name).into())
        });
        (forecast.verdict.writer.is_some() || forecast.verdict.reason.is_some()).then_some(forecast)
    }

    fn add_tables(&mut self, decided: &Decided<'_>) {
        let Statement { query, node, .. } = decided.statement;
        let calls = self.look_at(query.into_iter().flat_map(Search::query));
        match decided.inserts.clone().map(|inserts| inserts.and(calls)) {
            Some(Ok(())) => node.preview_targets(|it| self.add_table(decided, it, Role::Insert)),
            Some(Err(reason)) => self.verdict.add(reason.into()),
            None => {}
        }
        let role = if decided.only_deletes { Role::Delete } else { Role::Change };
        let mut add = |result: ResultRelInfo<'_>| self.add_table(decided, result, role);
        match node.operation() {
            Operation::Insert => {}
            Operation::Upsert => node.preview_targets(add),
            _ => node
                .tables()
                .filter(|it| !it.table().is_partitioned())
                .for_each(|it| it.preview(&mut add)),
        }
    }

    fn add_table(&mut self, decided: &Decided<'_>, result: ResultRelInfo<'_>, role: Role) {
        let table = decided.table(result, role);
        let mut verdict = table.verdict();
        let foreign_key_reason = actions::of_table(result).into_iter().find_map(|it| it.1.err());
        verdict.add(Verdict { foreign_key_reason, ..Verdict::default() });
        if verdict.writer.is_some() {
            let calls = Search::functions(result.before_row_functions())
                .chain(volatile::parts_of(result.table()));
            // Entries can be merged from a subtransaction.
            if let (Err(reason), Role::Insert) = (self.look_at(calls), role) {
                verdict = reason.into();
            }
            let new_key = table
                .indexes
                .iter()
                .find(|it| it.kept.as_ref().is_some_and(|it| result.names_any(it)));
            let new_key = Kind::IndexNewKey.if_any(new_key.map(|it| it.name.clone())).err();
            verdict.add(Verdict { index_reason: new_key, ..Verdict::default() });
        }
        self.verdict.add(verdict);
    }

    /// Whether rows could wait beside these functions. As a load runs, the function hook finds that out.
    fn look_at(&mut self, parts: impl Iterator<Item = Part>) -> Allowed {
        let mut catcher = None;
        for function in parts.filter_map(Part::into_function) {
            catcher =
                catcher.or(may_use_tables_in_subtransaction(function.oid).then_some(function.oid));
            if function.symbol.is_none()
                && !volatile::is_harmless(&function)
                && !reads_no_table(function.oid)
            {
                self.reader.get_or_insert(function.name);
            }
        }
        catcher.map_or(Ok(()), |function| Err(subtransaction_in(Some(function))))
    }
}
