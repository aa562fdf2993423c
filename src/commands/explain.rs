//! What EXPLAIN says of a write: whether it will be batched, or with ANALYZE whether it was.

use std::cell::RefCell;

use super::modify;
use crate::decide::forecast::Forecast;
use crate::decide::{Kind, Statement, Verdict};
use crate::modify::WriterId;
use crate::pg::commands::explain::ExplainState;
use crate::pg::executor::query_desc::PlanId;
use crate::pg::intercept::dest;
use crate::pg::{Format, QueryDesc, ServerText, TableName, session};
use crate::stats::LoadStats;
use crate::{backend, settings};

struct Finding {
    plan: PlanId,
    table: ServerText,
    forecast: Forecast,
    /// `None` if it has not run.
    stats: Option<LoadStats>,
}

/// Those since the latest query started that may be explained.
#[derive(Default)]
struct Findings(RefCell<Vec<Finding>>);

fn add(query: QueryDesc<'_>, table: ServerText, forecast: Forecast, stats: Option<LoadStats>) {
    let finding = Finding { plan: query.plan_id(), table, forecast, stats };
    backend::of_transaction::<Findings>().0.borrow_mut().push(finding);
}

pub fn query_started(query: QueryDesc<'_>, will_run: bool) {
    backend::find::<Findings>().inspect(|findings| findings.0.borrow_mut().clear());
    if will_run || !settings::EXPLAIN.get() || session::is_standby() {
        return;
    }
    let is_large = |rows: f64| rows >= settings::min_rows() as f64;
    for node in query.writers() {
        if modify::is_ours(node)
            && is_large(node.estimated_rows())
            && let Some(forecast) = node.enter(|| {
                Forecast::of_statement(Statement { query: Some(query), node, is_limited: false })
            })
        {
            add(query, node.root().table().name(), forecast, None);
        }
    }
    if !is_large(query.estimated_rows()) {
        return;
    }
    if let Some((table, access_method)) = dest::planned_table(query) {
        Forecast::of_new_table(query, access_method)
            .into_iter()
            .for_each(|it| add(query, table.clone(), it, None));
    } else if let Some(write) = query.custom_write().filter(|_| settings::covers(Format::Heap)) {
        add(
            query,
            TableName::of(write.table).table,
            Forecast {
                verdict: Kind::OtherExtension.because_of(write.node).into(),
                ..Forecast::default()
            },
            None,
        );
    }
}

pub(super) fn load_ended(query: QueryDesc<'_>, stats: &LoadStats) {
    let is_large =
        stats.all_rows() >= settings::min_rows() || stats.verdict.writer() != WriterId::SINGLE;
    if query.is_instrumented() && settings::EXPLAIN.get() && is_large {
        let forecast = Forecast { verdict: stats.verdict.clone(), ..Forecast::default() };
        add(query, stats.table.table.clone(), forecast, Some(stats.clone()));
    }
}

pub fn print(plan: PlanId, output: &ExplainState) {
    let mut findings = backend::find::<Findings>().map(|it| it.0.take()).unwrap_or_default();
    findings.retain(|finding| finding.plan == plan);
    if !findings.is_empty() {
        output.list(c"Bulkheap", || findings.iter().for_each(|finding| finding.print(output)));
    }
}

impl Finding {
    fn print(&self, output: &ExplainState) {
        let Forecast { verdict, reader, may_be_spread } = &self.forecast;
        let writer = verdict.writer.filter(|&writer| writer != WriterId::SINGLE);
        if output.is_text() {
            let verdict = if writer.is_some() { "batched" } else { "not batched" };
            output.text(
                &[b"Bulkheap on ", &self.table.to_identifier().0[..]].concat(),
                verdict.as_bytes(),
            );
        }
        output.item(c"Write", || {
            if !output.is_text() {
                output.text(b"Relation Name", &self.table.0);
                output.boolean(c"Batched", writer.is_some());
            }
            writer.inspect(|writer| output.text(b"Writer", writer.name().to_bytes()));
            self.stats.iter().for_each(|stats| print_figures(stats, output));
            let Verdict { reason, index_reason, foreign_key_reason, .. } = verdict;
            for (label, reason) in [
                ("Reason", reason),
                ("Index Reason", index_reason),
                ("Foreign Key Reason", foreign_key_reason),
            ] {
                reason
                    .iter()
                    .for_each(|reason| output.text(label.as_bytes(), &reason.describe().0));
            }
            let read =
                reader.as_ref().map(|it| [&it.to_identifier().0[..], b" uses the table"].concat());
            let spread = may_be_spread
                .then(|| b"its partitions average no more than bulkheap.min_rows rows".into());
            let conditions: Vec<Vec<u8>> = read.into_iter().chain(spread).collect();
            if writer.is_some() && !conditions.is_empty() {
                output.text(b"Unless", &conditions.join(&b", or "[..]));
            }
        });
    }
}

fn print_figures(stats: &LoadStats, output: &ExplainState) {
    for (label, count) in [
        (c"Rows", stats.totals.rows),
        (c"Cascaded Rows", stats.cascaded_rows),
        (c"Pages", stats.totals.pages),
        (c"Workers", stats.workers as u64),
        (c"Batched Indexes", stats.batched_indexes as u64),
        (c"Deferred Indexes", stats.deferred_indexes as u64),
        (c"Built Indexes", stats.built_indexes as u64),
        (c"Batched Foreign Keys", stats.batched_foreign_keys as u64),
    ] {
        if count > 0 || !output.is_text() {
            output.number(label, count);
        }
    }
}
