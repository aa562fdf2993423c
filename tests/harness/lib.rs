//! Throwaway PostgreSQL servers on loopback, and sessions that compare bulkheap with stock.
//!
//! The servers are those of the `pg_config` named by `PG_CONFIG`, with bulkheap installed.

mod cluster;
mod installation;
mod session;
mod twin;

use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use installation::{Installation, succeed};
pub use session::{Failure, LastLoad, Outcome, Session, digest_query, integrity_script};
pub use twin::{Twin, Way, each_way};

/// Polls until `is_done`, and fails after a minute.
#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A number from the environment, for tests that have a long version.
pub fn from_env(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}
