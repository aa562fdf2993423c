//! Buffers and files.

pub mod append_queue;
pub mod buffer;
pub mod bulk_state;
pub mod direct_pages;
pub mod new_pages;
pub mod wal;
