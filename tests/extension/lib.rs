//! An extension for the tests that must run inside a server. They declare its functions.

mod heap_writes;
mod misuse;
mod redirect;

use bulkheap::modify::{self, Pages, Target, Writer};
use bulkheap::pg::{OldRow, Slot};
use pgrx::pg_sys;

pgrx::pg_module_magic!();

/// Stores no row at all.
struct Forgetful;

impl Writer for Forgetful {
    fn begin(_: &Target<'_>) -> Self {
        Self
    }

    fn insert(&mut self, _: &mut Target<'_>, _: &mut Slot<'_>) {}
}

/// Says how many rows it has stored at once, and leaves every third update to the server.
#[derive(Default)]
struct Counting {
    offered: u32,
    updated: u32,
    inserted: u32,
}

impl Writer for Counting {
    fn begin(_: &Target<'_>) -> Self {
        Self::default()
    }

    fn update(&mut self, target: &mut Target<'_>, old: OldRow<'_>, row: &mut Slot<'_>) {
        self.offered += 1;
        self.updated += u32::from(!self.offered.is_multiple_of(3) && target.update_row(old, row));
    }

    fn insert_speculative(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        self.inserted += u32::from(target.write_speculative_row(row));
    }

    fn end(self: Box<Self>, _: &mut Target<'_>) {
        pgrx::notice!("updated {}, inserted {}", self.updated, self.inserted);
    }
}

/// A table access method that has heap's callbacks, and is neither heap nor ours.
#[pgrx::pg_extern(sql = false)]
fn other_handler() -> pgrx::Internal {
    extern "C-unwind" fn toast_access_method(_: pg_sys::Relation) -> pg_sys::Oid {
        pg_sys::HEAP_TABLE_AM_OID
    }
    // SAFETY: it returns the address of a constant.
    let heap = unsafe { *pg_sys::GetHeapamTableAmRoutine() };
    let routine = pg_sys::TableAmRoutine { relation_toast_am: Some(toast_access_method), ..heap };
    Some(pg_sys::Datum::from(Box::into_raw(Box::new(routine)))).into()
}

#[pgrx::pg_guard]
extern "C-unwind" fn _PG_init() {
    modify::register::<Forgetful>(c"forgetful");
    modify::register::<Pages>(c"our_pages");
    modify::register::<Counting>(c"counting");
    redirect::install();
    heap_writes::install();
}

/// Makes the latest writer look as if it had been built for another version of bulkheap.
#[pgrx::pg_extern(sql = false)]
fn outdate_writer() {
    // SAFETY: the list is a count, and so many entries of five words. The fourth is the version.
    unsafe {
        let list =
            (*pg_sys::find_rendezvous_variable(c"bulkheap writers 2".as_ptr())).cast::<usize>();
        *list.add(*list * 5 - 1) ^= 1;
    }
}
