//! Tests against real servers. `scripts/test` runs them on each PostgreSQL version.

mod access_method;
mod apply;
mod checks;
mod concurrency;
mod convert;
mod copy;
mod crashes;
mod create_as;
mod deferred_indexes;
mod durability;
mod faults;
mod fixtures;
mod freeze;
mod generated;
mod hidden_code;
mod insert;
mod manual;
mod neighbours;
mod on_commit;
mod parallel;
mod partitions;
mod plugged_writer;
mod regression_suite;
mod rewrite;
mod views;
mod writer_api;
