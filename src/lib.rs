//! Faster bulk writes for stock PostgreSQL, through whole heap pages.
//!
//! [`modify`] has the traits that a writer implements. `docs/architecture.md` has the design.

#![deny(unsafe_code, missing_docs, clippy::undocumented_unsafe_blocks)]
#![cfg_attr(feature = "no-entrypoint", allow(dead_code, unused_imports))]

// Each module imports only from those listed below it.
#[cfg(not(feature = "no-entrypoint"))]
mod sql_api;

mod hooks;

mod commands;

mod am;
mod parallel;

mod exec;

mod index;
mod keys;
mod on_commit;

mod stats;

mod fallback;

pub mod modify;

mod backend;
mod merge;
mod settings;

pub mod pg;

pub mod bloom;
mod btree;
pub mod page;
mod parse;

mod memory;

#[cfg(any(test, feature = "pg_test"))]
mod in_server_tests;

#[cfg(not(feature = "no-entrypoint"))]
pgrx::pg_module_magic!(name, version);

/// Reads no catalogs: the postmaster, autovacuum and walsenders load the library too.
#[cfg(not(feature = "no-entrypoint"))]
#[pgrx::pg_guard]
extern "C-unwind" fn _PG_init() {
    modify::define_setting();
    settings::define();
    pg::sys::shared_memory::reserve();
    stats::history::reserve();
    pg::executor::write_node::register(parallel::PARTS);
    pg::sys::hooks::install::<hooks::Bulkheap>();
    pg::commands::explain::install(commands::explain::print);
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
