//! Faster bulk writes for stock PostgreSQL, through whole heap pages.
//!
//! [`modify`] has the traits that a writer implements. `docs/architecture.md` has the design.

#![deny(unsafe_code, missing_docs, clippy::undocumented_unsafe_blocks)]

// Each module imports only from those listed below it.
mod sql_api;

mod hooks;

mod commands;

mod am;
mod on_commit;

mod index;

pub mod modify;

mod pending;

mod fallback;

mod stats;

mod settings;

pub mod pg;

pub mod bloom;
pub mod page;

#[cfg(any(test, feature = "pg_test"))]
mod in_server_tests;

use pgrx::prelude::*;

pg_module_magic!(name, version);

/// Reads no catalogs: the postmaster, autovacuum and walsenders load the library too.
#[pg_guard]
extern "C-unwind" fn _PG_init() {
    settings::define();
    pg::sys::shared_memory::reserve();
    pg::executor::write_node::register(commands::parallel::begin_share);
    pg::sys::hooks::install::<hooks::Bulkheap>();
    commands::apply::library_loaded();
}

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

/// What `cargo pgrx test` asks of an extension.
#[cfg(test)]
pub mod pg_test {
    /// Runs once, before the tests.
    pub fn setup(_options: Vec<&str>) {}

    /// Settings for the test server.
    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
