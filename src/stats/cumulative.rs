//! Loads and rows since the server started, by role and by reason, in shared memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use strum::EnumCount;

use super::progress;
use crate::decide::{Kind, Reason};
use crate::pg::sys::shared_memory;
use crate::pg::{Oid, session};

/// The first line counts for every role that finds no line of its own.
const LINES: usize = 256;
/// A role's OID, then loads and rows: first at full speed, then for each kind of reason.
const LINE_WORDS: usize = 1 + 2 * (1 + Kind::COUNT);
pub(super) const WORDS: usize = LINES * LINE_WORDS;

fn lines() -> Option<&'static [[AtomicU64; LINE_WORDS]]> {
    Some(shared_memory::counters()?[progress::WORDS..][..WORDS].as_chunks().0)
}

pub(super) fn count(reason: Option<&Reason>, rows: u64) {
    let Some([shared, own @ ..]) = lines() else { return };
    let role = session::login_role().to_u32().into();
    let is_ours = |owner: &AtomicU64| match owner.load(Relaxed) {
        0 => {
            owner.compare_exchange(0, role, Relaxed, Relaxed).is_ok() || owner.load(Relaxed) == role
        }
        owner => owner == role,
    };
    let line = own.iter().find(|line| is_ours(&line[0])).unwrap_or(shared);
    let at = 1 + 2 * reason.map_or(0, |reason| 1 + reason.kind as usize);
    line[at].fetch_add(1, Relaxed);
    line[at + 1].fetch_add(rows, Relaxed);
}

pub struct Total {
    /// Invalid for the roles that share a line.
    pub role: Oid,
    pub reason: Option<&'static str>,
    pub loads: u64,
    pub rows: u64,
}

/// `None` without preloading.
pub fn totals() -> Option<Vec<Total>> {
    let totals = lines()?.iter().flat_map(|[role, counts @ ..]| {
        counts.as_chunks().0.iter().enumerate().map(|(n, [loads, rows])| Total {
            role: Oid::from(role.load(Relaxed) as u32),
            reason: n.checked_sub(1).and_then(Kind::from_repr).map(Kind::describe),
            loads: loads.load(Relaxed),
            rows: rows.load(Relaxed),
        })
    });
    Some(totals.filter(|total| total.loads > 0).collect())
}

/// `None` without preloading. Roles keep their lines, since they may be counting right now.
pub fn reset_totals() -> Option<()> {
    lines()?.iter().flat_map(|line| &line[1..]).for_each(|count| count.store(0, Relaxed));
    Some(())
}
