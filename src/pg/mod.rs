//! Safe wrappers over PostgreSQL. Every difference between server versions is in `version`.
//!
//! A PostgreSQL error leaves these wrappers as a Rust panic, so destructors run before the
//! transaction aborts. They free memory only: pins, locks and references are left to the abort.

#![allow(unsafe_code)]

pub(crate) mod access;
pub(crate) mod catalog;
pub(crate) mod commands;
pub(crate) mod executor;
pub(crate) mod intercept;
pub(crate) mod nodes;
pub(crate) mod replication;
pub(crate) mod storage;
pub(crate) mod sys;

pub use access::heapam::OldRow;
pub(crate) use access::index::{IndexValues, OpenIndex};
pub use access::options::InsertOptions;
pub(crate) use access::relation::Format;
pub use access::relation::Relation;
pub(crate) use access::table as open;
use access::tupdesc::TupleDesc;
pub(crate) use access::xact;
pub(crate) use catalog::Function;
pub(crate) use catalog::{ServerText, TableName};
pub(crate) use commands::copy_lines::{ErrorContext, Lines};
pub(crate) use commands::copy_state::CopyFromState;
pub(crate) use executor::indexing::{IndexedTable, Recheck};
pub(crate) use executor::modify_table::{ModifyTableState, Operation};
pub(crate) use executor::query_desc::QueryDesc;
pub(crate) use executor::result_rel_info::ResultRelInfo;
pub(crate) use executor::row_type::RowType;
pub(crate) use executor::slot::SlotPlace;
pub(crate) use executor::slot::{RowLayout, VarlenaColumns};
pub use executor::slot::{Slot, Tid};
pub(crate) use executor::slot_pool::SlotPool;
pub(crate) use executor::triggers::Events;
pub(crate) use intercept::copy_trap::UtilityCall;
pub(crate) use nodes::tree::{Node, StoredTree};
pub(crate) use nodes::utility::UtilityStmt;
pub use pgrx::pg_sys::Oid;
pub(crate) use storage::bulk_state::{BulkInsertState, Participant};
pub(crate) use sys::{session, version};

pub(crate) use storage::new_pages::NewPages;
pub(crate) use sys::elog::Error;
pub(crate) use sys::version::reserve_settings_prefix;

const _: () = assert!(pgrx::pg_sys::BLCKSZ as usize == crate::page::PAGE_SIZE);
