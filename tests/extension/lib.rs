//! An extension for the tests that must run inside a server. They declare its functions.

mod misuse;
mod released;

pgrx::pg_module_magic!();
