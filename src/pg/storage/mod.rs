//! Buffers and files.

pub mod append_queue;
pub mod direct_pages;
pub mod new_pages;
