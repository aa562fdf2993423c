//! The backend itself: its errors, its memory, and the versions that it comes in.

pub mod elog;
pub mod guc;

pub mod invalidations;
pub mod memory;
pub mod private;
pub mod raw;
pub mod rendezvous;
pub mod reserve;
pub mod session;
pub mod shared_memory;
pub mod stack;
pub mod version;
pub mod workers;
