//! What an INSERT could run for a row of a table or of any of its partitions, besides its query.
//! No partition is locked.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::constraints::{Checked, checks_of};
use super::partitions::members_of;
use super::triggers::row_insert_triggers;
use super::{format_of, is_built_in, read_row, scan, tree_in};
use crate::pg::nodes::tree::Node;
use crate::pg::{Format, Relation};

/// Its expressions last as long as the current memory.
#[derive(Default)]
pub struct InsertParts<'a> {
    /// Of the tables that store rows. [`Format::Other`] for a foreign table too.
    pub formats: Vec<Format>,
    pub has_toast_table: bool,
    /// Partition keys, generated columns and CHECK constraints.
    pub before_storing: Vec<Node<'a>>,
    /// The functions of operator classes that are not built in.
    pub key_support: Vec<Oid>,
    pub index_support: Vec<Oid>,
    pub has_before_row_trigger: bool,
    /// Index expressions and predicates, and WHEN clauses.
    pub after_storing: Vec<Node<'a>>,
    /// Those of AFTER ROW triggers.
    pub trigger_functions: Vec<Oid>,
}

/// Visits the rows of a catalog whose column `key` is `table`, with the numbers of some columns.
fn rows_of<const N: usize>(
    (catalog, index): (u32, u32),
    (key, table): (&CStr, Oid),
    wanted: [&CStr; N],
    mut visit: impl FnMut(pg_sys::HeapTuple, pg_sys::TupleDesc, [u32; N]),
) {
    // SAFETY: a lookup by name.
    let number = |name: &CStr| unsafe { pg_sys::get_attnum(catalog.into(), name.as_ptr()) as u32 };
    let numbers = wanted.map(number);
    scan((catalog.into(), index), (number(key), table), |row, columns| {
        visit(row, columns, numbers)
    });
}

/// # Safety
/// `classes` is a vector of operator classes.
unsafe fn support_of(classes: pg_sys::Datum) -> Vec<Oid> {
    const PG_AMPROC: (u32, u32) = (2603, 2655);
    let mut functions = Vec::new();
    // SAFETY: the caller's. `amproc` is an OID.
    unsafe {
        let classes = &*classes.cast_mut_ptr::<pg_sys::oidvector>();
        for &class in
            classes.values.as_slice(classes.dim1 as usize).iter().filter(|&&it| !is_built_in(it))
        {
            let key = (c"amprocfamily", pg_sys::get_opclass_family(class));
            rows_of(PG_AMPROC, key, [c"amproc"], |row, columns, [function]| {
                let function = pg_sys::heap_getattr(row, function as i32, columns, &mut false);
                functions.push(Oid::from(function.value() as u32));
            });
        }
    }
    functions
}

impl InsertParts<'_> {
    pub fn of(root: Relation<'_>) -> Self {
        let mut parts = Self::default();
        for class in members_of(root) {
            let table = class.oid;
            if class.relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE {
                parts.read_key(table);
            } else {
                parts.formats.push(format_of(&class));
                parts.has_toast_table |= class.reltoastrelid != Oid::INVALID;
                parts.read_generated_columns(table);
                if class.relchecks > 0 {
                    parts.before_storing.extend(checks_of(Checked::Table, table));
                }
                if class.relhasindex {
                    parts.read_indexes(table);
                }
                if class.relhastriggers {
                    parts.read_triggers(table);
                }
            }
            if table == root.oid() {
                // Its bounds are checked by its ancestors' keys.
                super::ancestors_of(table).into_iter().for_each(|above| parts.read_key(above));
            }
        }
        parts
    }

    fn read_key(&mut self, table: Oid) {
        const PARTCLASS: i16 = 6;
        const PARTEXPRS: i16 = 8;
        let cache = SysCacheIdentifier::PARTRELID;
        // SAFETY: one column is a vector of OIDs and never null, and the other a tree or null.
        read_row(cache, table, |row| unsafe {
            let mut is_null = false;
            let classes = pg_sys::SysCacheGetAttr(cache as i32, row, PARTCLASS, &mut is_null);
            self.key_support.extend(support_of(classes));
            let text = pg_sys::SysCacheGetAttr(cache as i32, row, PARTEXPRS, &mut is_null);
            if !is_null {
                self.before_storing
                    .extend(Node::parse(pg_sys::text_to_cstring(text.cast_mut_ptr())));
            }
        });
    }

    fn read_generated_columns(&mut self, table: Oid) {
        const PG_ATTRDEF: (u32, u32) = (2604, 2656);
        // SAFETY: one column is the number of one of the table's, and the other a tree.
        let visit = |row, columns, [number, tree]: [u32; 2]| unsafe {
            let number = pg_sys::heap_getattr(row, number as i32, columns, &mut false).value();
            if pg_sys::get_attgenerated(table, number as i16) != 0 {
                self.before_storing.extend(tree_in(row, columns, tree));
            }
        };
        rows_of(PG_ATTRDEF, (c"adrelid", table), [c"adnum", c"adbin"], visit);
    }

    fn read_indexes(&mut self, table: Oid) {
        const PG_INDEX: (u32, u32) = (2610, 2678);
        // SAFETY: the first is a vector of operator classes, and each other a tree or null.
        let visit = |row, columns, [classes, trees @ ..]: [u32; 3]| unsafe {
            self.index_support.extend(support_of(pg_sys::heap_getattr(
                row,
                classes as i32,
                columns,
                &mut false,
            )));
            self.after_storing.extend(trees.iter().flat_map(|&it| tree_in(row, columns, it)));
        };
        rows_of(PG_INDEX, (c"indrelid", table), [c"indclass", c"indexprs", c"indpred"], visit);
    }

    fn read_triggers(&mut self, table: Oid) {
        for trigger in row_insert_triggers(table).into_iter().filter(|it| !it.is_disabled) {
            self.has_before_row_trigger |= trigger.is_before;
            self.trigger_functions.push(trigger.function);
            self.after_storing.extend(trigger.when_clause);
        }
    }
}
