//! Buffers, files and locks.

pub mod append_queue;
pub mod buffer;
pub mod bulk_state;
pub mod direct_pages;

pub mod index_file;
pub mod lmgr;
pub mod new_pages;
mod old_pages;
mod scan;
pub mod temp_files;
pub mod wal;
