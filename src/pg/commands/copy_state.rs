//! What the server keeps of a running COPY FROM.

use std::marker::PhantomData;
use std::slice;

use pgrx::pg_sys;

use crate::parse::{Csv, Dialect};
use crate::pg::sys::raw::CopyFromStateData;
use crate::pg::{InsertOptions, Node, Relation, version};

/// A COPY that the server has checked and set up, and whose loop has lent itself to us.
#[derive(Clone, Copy)]
pub struct CopyFromState<'a>(pub(in crate::pg) *mut CopyFromStateData, PhantomData<&'a ()>);

impl<'a> CopyFromState<'a> {
    /// # Safety
    /// `state` is that of a `CopyFrom` further up the stack, which outlasts `'a`.
    pub(in crate::pg) unsafe fn from_raw(state: *mut CopyFromStateData) -> Self {
        Self(state, PhantomData)
    }

    /// Do not keep the result across a server call.
    #[inline(always)]
    pub(in crate::pg) fn data(&self) -> &CopyFromStateData {
        // SAFETY: the COPY is running further up the stack.
        unsafe { &*self.0 }
    }

    /// `work` must not call the server.
    #[inline(always)]
    pub(in crate::pg) fn change<T>(self, work: impl FnOnce(&mut CopyFromStateData) -> T) -> T {
        // SAFETY: the COPY is running, and `work` does not call the server.
        work(unsafe { &mut *self.0 })
    }

    /// The table that the command names.
    pub fn table(self) -> Relation<'a> {
        // SAFETY: it stays open until the command ends.
        unsafe { Relation::from_raw(self.data().rel) }
    }

    /// Those that `CopyFrom` has chosen.
    pub fn options(self) -> InsertOptions {
        let table = self.table();
        let is_new = table.is_stored_table() && table.has_new_storage();
        let flags = if is_new { pg_sys::TABLE_INSERT_SKIP_FSM as i32 } else { 0 };
        let options = InsertOptions { flags, ..InsertOptions::current_command() };
        if self.data().opts.freeze { options.frozen() } else { options }
    }

    /// `None` for the binary format.
    pub(in crate::pg) fn dialect(self) -> Option<Dialect> {
        let options = &self.data().opts;
        // SAFETY: the server has filled in the defaults of each format.
        (!options.binary).then(|| unsafe {
            let null =
                slice::from_raw_parts(options.null_print.cast(), options.null_print_len as _);
            let csv = || Csv { quote: *options.quote as u8, escape: *options.escape as u8 };
            Dialect {
                delimiter: *options.delim as u8,
                csv: options.csv_mode.then(csv),
                null: null.to_vec(),
                default: version::default_marker(options).map(|marker| marker.to_bytes().to_vec()),
            }
        })
    }

    /// The columns of the input, from 0.
    pub(in crate::pg) fn listed_columns(self) -> Vec<usize> {
        // SAFETY: it is a list of column numbers.
        let numbers = unsafe { crate::pg::nodes::integers(self.data().attnumlist) };
        numbers.into_iter().map(|number| number as usize - 1).collect()
    }

    /// The other columns that have a default, with that default.
    pub(in crate::pg) fn defaults(self) -> Vec<(usize, *mut pg_sys::ExprState)> {
        let state = self.data();
        // SAFETY: the map has `num_defaults` entries.
        let default =
            |n| unsafe { (*state.defmap.add(n) as usize, version::nth_default(state, n)) };
        (0..state.num_defaults as usize).map(default).collect()
    }

    /// What the DEFAULT marker stands for in a listed column.
    pub(in crate::pg) fn marked_default(self, column: usize) -> Option<*mut pg_sys::ExprState> {
        // SAFETY: a server that has the option keeps a default, or null, for each column.
        unsafe {
            version::default_marker(&self.data().opts)?;
            Some(*self.data().defexprs.add(column)).filter(|default| !default.is_null())
        }
    }

    /// Its WHERE clause, and each default that it could use.
    pub fn expressions(self) -> Vec<Node<'a>> {
        let marked =
            self.listed_columns().into_iter().flat_map(|column| self.marked_default(column));
        let defaults = self.defaults().into_iter().map(|(_, default)| default).chain(marked);
        // SAFETY: they last as long as the command.
        unsafe {
            let trees =
                defaults.map(|default| (*default).expr.cast()).chain([self.data().whereClause]);
            trees.filter_map(|tree| Node::from_raw(tree)).collect()
        }
    }

    /// Whether the server would collect rows in batches, for some table at least.
    pub fn uses_batches(self) -> bool {
        self.table().before_row_insert_trigger().is_none()
            && !self.data().volatile_defexprs
            // SAFETY: it takes any expression, or none.
            && !unsafe { pg_sys::contain_volatile_functions(self.data().whereClause) }
    }

    /// Whether some fields are skipped, by an option that is meant for foreign tables.
    pub fn skips_fields(self) -> bool {
        !self.data().convert_select_flags.is_null()
    }
}
