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
mod keys;
mod on_commit;

mod stats;

mod decide;

pub mod modify;

mod backend;
mod index;
mod settings;

pub mod pg;

use bulkheap_format::{
    backoff, bloom, btree, memory, page, parse, postings, replication, sort, team,
};

#[cfg(feature = "pg_test")]
mod in_server_tests;

#[cfg(not(feature = "no-entrypoint"))]
#[global_allocator]
static ALLOCATOR: memory::WithSpare = memory::WithSpare;

#[cfg(not(feature = "no-entrypoint"))]
pgrx::pg_module_magic!(name, version);

/// Reads no catalogs: the postmaster, autovacuum and walsenders load the library too.
#[cfg(not(feature = "no-entrypoint"))]
#[pgrx::pg_guard]
extern "C-unwind" fn _PG_init() {
    memory::on_failure(pg::sys::elog::raise_out_of_memory);
    modify::register_own_writers();
    settings::define();
    pg::sys::shared_memory::reserve();
    stats::history::reserve();
    stats::status::library_loaded();
    pg::intercept::write_node::register(parallel::PARTS);
    pg::access::build_workers::register(index::build::help);
    pg::intercept::hooks::install::<hooks::Bulkheap>();
    pg::commands::explain::install(commands::explain::print);
    commands::apply::library_loaded();
}

/// What `cargo pgrx test` asks of an extension.
#[cfg(all(test, feature = "pg_test"))]
pub mod pg_test {
    /// Runs once, before the tests.
    pub fn setup(_options: Vec<&str>) {}

    /// Settings for the test server.
    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
