//! The line that `bulkheap.log_min_rows` asks for.

use super::LoadStats;
use super::account::Cost;
use crate::pg::ServerText;
use crate::pg::sys::elog;
use crate::settings;

/// Text is written as JSON strings, so that no name can end its field or the line.
pub(super) fn write(stats: &LoadStats, cost: Cost) {
    if settings::log_min_rows().is_none_or(|least| stats.all_rows() < least) {
        return;
    }
    let text = |text: &[u8]| ServerText(text.into()).to_json().0;
    let command: &str = stats.command.into();
    let figures = [
        ("command", text(command.as_bytes())),
        ("table", stats.table.qualified().to_json().0),
        ("rows", stats.totals.rows.to_string().into()),
        ("duration", format!("{:.3}ms", cost.microseconds as f64 / 1e3).into()),
        ("wal_bytes", cost.wal_bytes.to_string().into()),
        ("writer", text(stats.verdict.writer().name().to_bytes())),
    ];
    let reasons = [
        ("reason", &stats.verdict.reason),
        ("index_reason", &stats.verdict.index_reason),
        ("foreign_key_reason", &stats.verdict.foreign_key_reason),
    ];
    let reasons = (reasons.into_iter())
        .filter_map(|(name, reason)| Some((name, reason.as_ref()?.describe().to_json().0)));
    let cascaded = (stats.cascaded_rows > 0)
        .then(|| ("cascaded_rows", stats.cascaded_rows.to_string().into()));
    let mut line = b"bulkheap:".to_vec();
    for (name, value) in figures.into_iter().chain(cascaded).chain(reasons) {
        line.extend(format!(" {name}=").bytes().chain(value));
    }
    elog::log(&line);
}
