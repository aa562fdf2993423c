//! The lifecycle of a bulk write: `begin`, any number of `insert` and `flush`, then `end`.
//!
//! A [`Writer`] decides when and how rows reach a table. A [`Load`] drives one writer for one
//! table. Whatever must follow a row's storage, such as its index entries and AFTER ROW
//! triggers, hangs on the [`FlushCallback`]. UPDATE, DELETE, MERGE and ON CONFLICT use the same two
//! traits, through [`Writer::update`], [`Writer::delete`] and [`Writer::insert_speculative`].
//!
//! Rows may be written only in the subtransaction that made them, because their WAL record takes
//! the current transaction id. Using a load in any other is an error. Dropping it discards the
//! buffered rows, which is right after an error.
//!
//! [`register`] and [`register_for`] offer a writer to bulkheap's own commands.
//!
//! # Another writer
//!
//! This one hands rows to the table's access method ten at a time.
//!
//! ```no_run
//! use bulkheap::modify::{Batch, Load, Target, Totals, Writer};
//! use bulkheap::pg::{InsertOptions, Relation, Slot};
//!
//! struct Tens(Batch);
//!
//! impl Writer for Tens {
//!     fn begin(target: &Target<'_>) -> Self {
//!         Tens(Batch::new(target))
//!     }
//!
//!     fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
//!         self.0.push(row);
//!         if self.0.len() == 10 {
//!             self.flush(target);
//!         }
//!     }
//!
//!     fn flush(&mut self, target: &mut Target<'_>) {
//!         target.write_batch(&mut self.0);
//!     }
//!
//!     fn memory(&self) -> usize {
//!         self.0.memory()
//!     }
//! }
//!
//! fn load_all(table: Relation<'_>, rows: &mut [Slot<'_>]) -> Totals {
//!     let mut load = Load::begin::<Tens>(table, InsertOptions::current_command());
//!     for row in rows {
//!         load.insert(table, row, None);
//!     }
//!     load.end(table, None)
//! }
//! ```
//!
//! Ending consumes the load, so a later insert does not compile:
//!
//! ```compile_fail,E0382
//! # use bulkheap::{modify::Load, pg::{Relation, Slot}};
//! fn too_late(mut load: Load, table: Relation<'_>, row: &mut Slot<'_>) {
//!     load.end(table, None);
//!     load.insert(table, row, None);
//! }
//! ```

mod appending;
mod binding;

mod chosen;
mod chunks;
mod deletions;
mod load;
mod multi;
mod pages;
mod plugin;
mod registry;
mod target;

pub(crate) use chosen::ChosenLoad;
pub use deletions::Deletions;
pub use load::Load;
pub(crate) use load::Resources;
pub use multi::Multi;
pub use pages::Pages;
pub use plugin::{register, register_for};
pub(crate) use registry::{WriterId, register_own_writers};
pub(crate) use target::Change;
pub use target::{Batch, Target, WrittenRow};

pub use crate::pg::access::totals::Totals;
use crate::pg::{OldRow, Slot};

/// A way of getting rows into a table. The provided methods insert each row at once, which
/// suits any access method.
pub trait Writer {
    /// Starts writing to `target`. Every later call has a target for the same table.
    fn begin(target: &Target<'_>) -> Self
    where
        Self: Sized;

    /// Takes a row, and stores it now or later. Rows are stored in the order taken.
    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        target.write_row(row);
    }

    /// Replaces a row before it returns, since other transactions must meet the row's lock. If it
    /// does not, the server updates the row itself. Such a load gets no `insert`.
    fn update(&mut self, target: &mut Target<'_>, old: OldRow<'_>, row: &mut Slot<'_>) {
        target.update_row(old, row);
    }

    /// Takes a row, and deletes it now or later, in the order taken. A row that has changed meanwhile is not
    /// deleted, and nor is any later one until the next flush has ended. The command then has the server look at
    /// that row, and offers the rest again. Such a load gets no `insert`.
    fn delete(&mut self, target: &mut Target<'_>, old: OldRow<'_>) {
        target.delete_row(old);
    }

    /// Stores a row of ON CONFLICT, whose keys were free a moment ago, before it returns.
    fn insert_speculative(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        target.write_speculative_row(row);
    }

    /// Stores or deletes every row taken so far, and frees the memory that held them.
    fn flush(&mut self, _target: &mut Target<'_>) {}

    /// Bytes of memory held, so that a caller with many writers can flush the largest.
    fn memory(&self) -> usize {
        0
    }

    /// Stores what is left.
    fn end(mut self: Box<Self>, target: &mut Target<'_>) {
        self.flush(target);
    }
}

/// Gets each row, in order, once it is on its page and in WAL. No buffer is locked meanwhile.
pub trait FlushCallback {
    /// Does what must follow the storing of `row`.
    fn row_written(&mut self, row: &mut WrittenRow<'_>);

    /// Gets a speculative row first, to add its index entries. Returns false if another row has one
    /// of its keys. The row is then killed, and not passed to `row_written`.
    fn claim_keys(&mut self, _row: &mut WrittenRow<'_>) -> bool {
        true
    }
}

impl<F: FnMut(&mut WrittenRow<'_>)> FlushCallback for F {
    fn row_written(&mut self, row: &mut WrittenRow<'_>) {
        self(row);
    }
}

/// The writer that buffers nothing: one `table_tuple_insert` for each row.
pub struct Single;

impl Writer for Single {
    fn begin(_: &Target<'_>) -> Self {
        Self
    }
}
