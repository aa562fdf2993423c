//! The parts of bulkheap that need no server: PostgreSQL's formats as plain bytes, and allocations
//! that may fail.

#![deny(unsafe_code, clippy::undocumented_unsafe_blocks)]

pub mod backoff;
pub mod bloom;
pub mod btree;
pub mod memory;
pub mod page;
pub mod parse;
pub mod postings;
pub mod replication;
pub mod sort;
pub mod team;

/// The same cases on every run.
#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
