//! The backend itself: its hooks, its memory, and the versions that it comes in.

pub mod elog;
pub mod guc;
pub mod guc_alias;
pub mod hooks;
pub mod invalidations;
pub mod memory;
mod outer_hook;
pub mod plpgsql;
pub mod raw;
pub mod rendezvous;
pub mod session;
pub mod shared_memory;
pub mod stack;
pub mod version;
pub mod workers;
