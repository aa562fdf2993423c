//! Names and rows from the system catalogs.

pub mod class;
pub mod constraints;
pub mod foreign_key;
pub mod functions;
pub mod insert_parts;
pub mod partitions;
pub mod temp_tables;
mod text;
mod triggers;
pub mod types;

pub use functions::{Function, Parallel, Volatility};
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};
pub use text::ServerText;

use crate::pg::nodes::tree::Node;
use crate::pg::sys::raw;
use crate::pg::{Format, nodes};

/// A table's name as it was at some moment.
#[derive(Clone, Debug, Default)]
pub struct TableName {
    pub schema: ServerText,
    pub table: ServerText,
}

impl TableName {
    pub fn of(table: Oid) -> Self {
        let name_of = |class: &pg_sys::FormData_pg_class| Self {
            // SAFETY: returns a fresh string, or null.
            schema: unsafe {
                ServerText::from_allocated(pg_sys::get_namespace_name(class.relnamespace))
            },
            table: ServerText::from(&class.relname),
        };
        class_of(table).as_ref().map(name_of).unwrap_or_default()
    }

    /// As it would be written in SQL.
    pub fn qualified(&self) -> ServerText {
        ServerText([&self.schema, &self.table].map(|name| name.to_identifier().0).join(&b'.'))
    }
}

/// Reads a catalog row by its OID, if there is one.
pub(in crate::pg) fn read_row<T>(
    cache: SysCacheIdentifier::Type,
    key: Oid,
    read: impl FnOnce(pg_sys::HeapTuple) -> T,
) -> Option<T> {
    // SAFETY: callers name caches with one OID key. The row is released after it is read.
    unsafe {
        let tuple = pg_sys::SearchSysCache1(cache as i32, key.into());
        (!tuple.is_null()).then(|| {
            let value = read(tuple);
            pg_sys::ReleaseSysCache(tuple);
            value
        })
    }
}

/// Visits each row of a catalog whose `column` is `key`, through an index that starts with that.
pub(in crate::pg) fn scan(
    (catalog, index): (Oid, u32),
    (column, key): (u32, Oid),
    mut visit: impl FnMut(pg_sys::HeapTuple, pg_sys::TupleDesc),
) {
    let (lock, equal) =
        (pg_sys::AccessShareLock as pg_sys::LOCKMODE, pg_sys::BTEqualStrategyNumber as u16);
    let mut scan_key = pg_sys::ScanKeyData::default();
    // SAFETY: callers name a catalog, one of its indexes, and an OID column.
    unsafe {
        pg_sys::ScanKeyInit(
            &mut scan_key,
            column as i16,
            equal,
            pg_sys::F_OIDEQ.into(),
            key.into(),
        );
        let table = pg_sys::table_open(catalog, lock);
        let scan = pg_sys::systable_beginscan(
            table,
            index.into(),
            true,
            std::ptr::null_mut(),
            1,
            &mut scan_key,
        );
        while let Some(row) = pg_sys::systable_getnext(scan).as_mut() {
            visit(row, (*table).rd_att);
        }
        pg_sys::systable_endscan(scan);
        pg_sys::table_close(table, lock);
    }
}

/// # Safety
/// `row` has these columns, and `column` holds an expression tree or null.
unsafe fn tree_in<'a>(
    row: pg_sys::HeapTuple,
    columns: pg_sys::TupleDesc,
    column: u32,
) -> Option<Node<'a>> {
    let mut is_null = false;
    // SAFETY: the caller's.
    unsafe {
        let text = pg_sys::heap_getattr(row, column as i32, columns, &mut is_null);
        (!is_null).then(|| Node::parse(pg_sys::text_to_cstring(text.cast_mut_ptr())))?
    }
}

/// The expressions of an index's columns, and its predicate, as they were written.
pub(in crate::pg) fn index_expressions(index: Oid) -> [*mut pg_sys::List; 2] {
    let cache = SysCacheIdentifier::INDEXRELID;
    // SAFETY: each column is a tree, or null. The first is a list.
    let trees = read_row(cache, index, |row| unsafe {
        [pg_sys::Anum_pg_index_indexprs, pg_sys::Anum_pg_index_indpred].map(|column| {
            let mut is_null = false;
            let text = pg_sys::SysCacheGetAttr(cache as i32, row, column as i16, &mut is_null);
            (!is_null).then(|| pg_sys::stringToNode(pg_sys::text_to_cstring(text.cast_mut_ptr())))
        })
    });
    let [columns, predicate] = trees.unwrap_or_default().map(|tree| tree.unwrap_or_default());
    // SAFETY: it takes any expression, or null.
    [columns.cast(), unsafe { pg_sys::make_ands_implicit(predicate.cast()) }]
}

/// The fixed part of a relation's `pg_class` row.
pub(in crate::pg) fn class_of(relation: Oid) -> Option<pg_sys::FormData_pg_class> {
    // SAFETY: that is what the row begins with.
    read_row(SysCacheIdentifier::RELOID, relation, |row| unsafe {
        *pg_sys::heap_tuple_get_struct(row)
    })
}

pub fn format_named(access_method: &ServerText) -> Format {
    match access_method.0.as_slice() {
        b"bulkheap" => Format::Bulkheap,
        b"heap" => Format::Heap,
        _ => Format::Other,
    }
}

/// A table's format, without opening it.
pub(in crate::pg) fn format_of(class: &pg_sys::FormData_pg_class) -> Format {
    // SAFETY: returns a fresh string, or null.
    format_named(&unsafe { ServerText::from_allocated(pg_sys::get_am_name(class.relam)) })
}

/// Whether an object came with the server.
#[inline]
pub fn is_built_in(object: Oid) -> bool {
    object.to_u32() < pg_sys::FirstNormalObjectId
}

/// The partitioned tables above a relation, nearest first.
pub fn ancestors_of(relation: Oid) -> Vec<Oid> {
    if !is_partition(relation) {
        return Vec::new();
    }
    // SAFETY: it returns a list of OIDs.
    unsafe { nodes::oids(raw::guarded(|| raw::get_partition_ancestors(relation))) }
}

pub fn is_partition(relation: Oid) -> bool {
    class_of(relation).is_some_and(|class| class.relispartition)
}
