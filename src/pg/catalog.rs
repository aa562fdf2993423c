//! Names and rows from the system catalogs.

use std::ffi::{CStr, c_char};

use pgrx::IntoDatum;
use pgrx::callconv::{BoxRet, FcInfo};
use pgrx::datum::Datum;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};
use pgrx::pgrx_sql_entity_graph::metadata::{
    ArgumentError, Returns, ReturnsError, SqlMapping, SqlTranslatable,
};

use super::Format;

/// Text in the database's encoding, which need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerText(pub Vec<u8>);

impl ServerText {
    /// # Safety
    /// `text` is null or a C string.
    pub(super) unsafe fn from_ptr(text: *const c_char) -> Self {
        // SAFETY: the caller's.
        Self(unsafe {
            if text.is_null() { Vec::new() } else { CStr::from_ptr(text).to_bytes().into() }
        })
    }

    /// Takes over a string that the server allocated for us.
    ///
    /// # Safety
    /// `text` is null or a C string from `palloc`.
    pub(super) unsafe fn from_allocated(text: *mut c_char) -> Self {
        // SAFETY: the caller's.
        unsafe {
            let copy = Self::from_ptr(text);
            if !text.is_null() {
                pg_sys::pfree(text.cast());
            }
            copy
        }
    }
}

impl From<&pg_sys::NameData> for ServerText {
    fn from(name: &pg_sys::NameData) -> Self {
        // SAFETY: a name ends with a zero.
        unsafe { Self::from_ptr(name.data.as_ptr()) }
    }
}

impl IntoDatum for ServerText {
    fn into_datum(self) -> Option<pg_sys::Datum> {
        self.0.into_datum()
    }

    fn type_oid() -> Oid {
        pg_sys::TEXTOID
    }
}

// SAFETY: `text` is stored as `bytea` is.
unsafe impl BoxRet for ServerText {
    unsafe fn box_into<'fcx>(self, fcinfo: &mut FcInfo<'fcx>) -> Datum<'fcx> {
        // SAFETY: as above.
        unsafe { self.0.box_into(fcinfo) }
    }
}

// SAFETY: as above.
unsafe impl SqlTranslatable for ServerText {
    fn argument_sql() -> Result<SqlMapping, ArgumentError> {
        String::argument_sql()
    }

    fn return_sql() -> Result<Returns, ReturnsError> {
        String::return_sql()
    }
}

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
}

/// Reads a catalog row by its OID, if there is one.
pub(super) fn read_row<T>(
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

/// The fixed part of a relation's `pg_class` row.
pub(super) fn class_of(relation: Oid) -> Option<pg_sys::FormData_pg_class> {
    // SAFETY: that is what the row begins with.
    read_row(SysCacheIdentifier::RELOID, relation, |row| unsafe {
        *pg_sys::heap_tuple_get_struct(row)
    })
}

pub(super) fn format_named(access_method: &ServerText) -> Format {
    match access_method.0.as_slice() {
        b"bulkheap" => Format::Bulkheap,
        b"heap" => Format::Heap,
        _ => Format::Other,
    }
}

/// A table's format, without opening it.
pub(super) fn format_of(class: &pg_sys::FormData_pg_class) -> Format {
    // SAFETY: returns a fresh string, or null.
    format_named(&unsafe { ServerText::from_allocated(pg_sys::get_am_name(class.relam)) })
}

/// Whether a function is machine code, which only a superuser can declare.
pub(super) fn is_compiled(function: &pg_sys::FormData_pg_proc) -> bool {
    const INTERNAL_LANGUAGE: u32 = 12;
    const C_LANGUAGE: u32 = 13;
    matches!(function.prolang.to_u32(), INTERNAL_LANGUAGE | C_LANGUAGE)
}
