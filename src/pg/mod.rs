//! Safe wrappers over PostgreSQL. Every difference between server versions is in `version`.
//!
//! A PostgreSQL error leaves these wrappers as a Rust panic, so destructors run before the
//! transaction aborts. They free memory only: pins, locks and references are left to the abort.

#![allow(unsafe_code)]

mod append_queue;
pub(crate) mod caller;
pub(crate) mod catalog;
pub(crate) mod convert;
pub(crate) mod deferred_indexes;
mod direct_pages;
mod heap;
pub(crate) mod hooks;
pub(crate) mod insert;
pub(crate) mod insert_input;
mod memory;
mod new_pages;
mod node;
mod options;
pub(crate) mod planner;
pub(crate) mod query;
mod raw;
pub(crate) mod receiver;
mod relation;
pub(crate) mod result_table;
pub(crate) mod session;
pub(crate) mod shared_memory;
mod slot;
mod slot_pool;
pub(crate) mod table_am;
pub(crate) mod temp_tables;
#[cfg(any(test, feature = "pg_test"))]
pub(crate) mod test_rows;
pub(crate) mod utility;
mod version;
pub(crate) mod walk;
pub(crate) mod write_node;

pub(crate) use catalog::{ServerText, TableName};
pub(crate) use heap::{Team, Workspace};
pub(crate) use new_pages::NewPages;
pub use options::InsertOptions;
pub use pgrx::pg_sys::Oid;
pub use relation::Relation;
pub(crate) use relation::{Format, OpenRelation};
pub(crate) use slot::{Contents, VarlenaColumns};
pub use slot::{Slot, Tid};
pub(crate) use slot_pool::SlotPool;
pub(crate) use version::reserve_settings_prefix;

const _: () = assert!(pgrx::pg_sys::BLCKSZ as usize == crate::page::PAGE_SIZE);
