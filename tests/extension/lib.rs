//! An extension for the tests that must run inside a server. They declare its functions.

mod misuse;
mod redirect;
mod released;

use bulkheap::modify::{self, Pages, Target, Writer};
use bulkheap::pg::Slot;

pgrx::pg_module_magic!();

/// Stores no row at all.
struct Forgetful;

impl Writer for Forgetful {
    fn begin(_: &Target<'_>) -> Self {
        Self
    }

    fn insert(&mut self, _: &mut Target<'_>, _: &mut Slot<'_>) {}
}

#[pgrx::pg_guard]
extern "C-unwind" fn _PG_init() {
    modify::register::<Forgetful>(c"forgetful");
    modify::register::<Pages>(c"our_pages");
    redirect::install();
}
