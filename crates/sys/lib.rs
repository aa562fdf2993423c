//! What bulkheap needs of PostgreSQL and pgrx lacks, generated from the server's own headers.
//!
//! `names.txt` lists it. Every other type is pgrx's. The size of each struct, and the offset of each
//! field, are checked against the C compiler's while this crate compiles.
//!
//! Unlike pgrx's, these functions have no guard. An error in one jumps over the caller's frames.

#![allow(nonstandard_style, clippy::all, reason = "the code is generated")]

use pgrx_pg_sys::*;

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
