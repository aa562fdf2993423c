//! How long a worker sleeps when it has caught up with its publisher, in the middle of a run.
//!
//! A publisher sends each change by itself. Beside a worker that keeps up, TCP makes a packet of each, which can take
//! the publisher longer than all its other work. Beside one that does not read for a while, the changes pile up in few
//! packets. So long pauses are tried, and kept for as long as they bring more changes in the same time.

use std::time::{Duration, Instant};

/// It only saves waking the worker for each change.
pub(super) const SHORT: Duration = Duration::from_micros(200);
const LONG: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];
/// A long pause may delay the commit. So it is at most this part of the time that the transaction has taken.
const PARTS: u32 = 8;

/// For one transaction.
#[derive(Default)]
pub(super) struct Pauses {
    /// The current run's latest: when it began, how long it was, and the changes since.
    latest: Option<(Instant, Duration)>,
    changes: u64,
    /// The time from each to the next, summed.
    elapsed: Duration,
    /// The same for the short ones, and their changes.
    with_short: (Duration, u64),
    failures: u32,
    next_try: Duration,
}

impl Pauses {
    #[inline]
    pub fn count_change(&mut self) {
        self.changes += 1;
    }

    /// The time between runs says nothing.
    pub fn run_ended(&mut self) {
        self.latest = None;
    }

    pub fn next(&mut self, now: Instant, is_tcp: bool) -> Duration {
        let changes = std::mem::take(&mut self.changes);
        if let Some((start, length)) = self.latest {
            let (time, (usual_time, usual_changes)) = (now - start, self.with_short);
            self.elapsed += time;
            if length == SHORT {
                self.with_short = (usual_time + time, usual_changes + changes);
            } else if changes as f64
                > 1.1 * usual_changes as f64 * time.div_duration_f64(usual_time)
            {
                self.failures = 0;
            } else {
                self.failures = (self.failures + 1).min(16);
                self.next_try = self.elapsed + length * (1 << self.failures);
            }
        }
        let long = (self.elapsed / PARTS).min(LONG[1]);
        let length =
            if is_tcp && long >= LONG[0] && self.elapsed >= self.next_try { long } else { SHORT };
        self.latest.insert((now, length)).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a minute that is spent in long pauses, if a pause of some milliseconds brings so many changes.
    fn share_of_long(is_tcp: bool, changes: impl Fn(f64) -> f64) -> f64 {
        let (mut pauses, start, mut time, mut long) =
            (Pauses::default(), Instant::now(), Duration::ZERO, Duration::ZERO);
        while time.as_secs() < 60 {
            let length = pauses.next(start + time, is_tcp);
            assert!(length == SHORT || length <= time / PARTS);
            (time, long) = (time + length, long + length * u32::from(length != SHORT));
            pauses.changes = changes(length.as_secs_f64() * 1e3) as u64;
        }
        long.div_duration_f64(time)
    }

    #[test]
    fn long_pauses_are_kept_only_where_they_bring_more() {
        let piles_up = |time| time * if time > 30.0 { 500.0 } else { 200.0 };
        assert!(share_of_long(true, piles_up) > 0.95);
        assert_eq!(share_of_long(false, piles_up), 0.0);
        assert!(share_of_long(true, |time| time.min(5.0) * 200.0) < 0.03);
    }
}
