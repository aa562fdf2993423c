//! Names and rows from the system catalogs.

pub mod convert;
pub mod temp_tables;

use std::ffi::{CStr, c_char};

use pgrx::IntoDatum;
use pgrx::callconv::{BoxRet, FcInfo};
use pgrx::datum::Datum;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};
use pgrx::pgrx_sql_entity_graph::metadata::{
    ArgumentError, Returns, ReturnsError, SqlMapping, SqlTranslatable,
};

use crate::pg::sys::raw;
use crate::pg::{Format, nodes};

/// Text in the database's encoding, which need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerText(pub Vec<u8>);

impl ServerText {
    /// # Safety
    /// `text` is null or a C string.
    pub(in crate::pg) unsafe fn from_ptr(text: *const c_char) -> Self {
        // SAFETY: the caller's.
        Self(unsafe {
            if text.is_null() { Vec::new() } else { CStr::from_ptr(text).to_bytes().into() }
        })
    }

    /// Takes over a string that the server allocated for us.
    ///
    /// # Safety
    /// `text` is null or a C string from `palloc`.
    pub(in crate::pg) unsafe fn from_allocated(text: *mut c_char) -> Self {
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

/// The fixed part of a relation's `pg_class` row.
pub(in crate::pg) fn class_of(relation: Oid) -> Option<pg_sys::FormData_pg_class> {
    // SAFETY: that is what the row begins with.
    read_row(SysCacheIdentifier::RELOID, relation, |row| unsafe {
        *pg_sys::heap_tuple_get_struct(row)
    })
}

pub(in crate::pg) fn format_named(access_method: &ServerText) -> Format {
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

/// Whether a function is machine code, which only a superuser can declare.
pub(in crate::pg) fn is_compiled(function: &pg_sys::FormData_pg_proc) -> bool {
    const INTERNAL_LANGUAGE: u32 = 12;
    const C_LANGUAGE: u32 = 13;
    matches!(function.prolang.to_u32(), INTERNAL_LANGUAGE | C_LANGUAGE)
}

/// Whether an object came with the server.
#[inline]
pub fn is_built_in(object: Oid) -> bool {
    object.to_u32() < pg_sys::FirstNormalObjectId
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

/// What `pg_proc` says of a function.
pub struct Function {
    pub name: ServerText,
    pub is_built_in: bool,
    pub volatility: Volatility,
    /// Its symbol, if it is machine code.
    pub symbol: Option<ServerText>,
    /// It takes values of any type, and may call that type's functions and casts.
    pub is_polymorphic: bool,
    pub is_parallel_safe: bool,
    /// Those of its arguments, and of its result.
    pub types: Vec<Oid>,
}

impl Function {
    pub(in crate::pg) fn of(function: Oid) -> Option<Self> {
        let cache = SysCacheIdentifier::PROCOID;
        // SAFETY: the row is a pg_proc row, whose `prosrc` is text and never null.
        read_row(cache, function, |row| unsafe {
            let form = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row);
            let arguments = form.proargtypes.values.as_slice(form.pronargs as usize);
            let is_open = |&argument: &Oid| {
                ![pg_sys::CSTRINGOID, pg_sys::INTERNALOID].contains(&argument)
                    && pg_sys::get_typtype(argument) as u8 == pg_sys::TYPTYPE_PSEUDO
            };
            let source = pg_sys::Anum_pg_proc_prosrc as i16;
            Self {
                name: ServerText::from(&form.proname),
                is_built_in: is_built_in(function),
                volatility: match form.provolatile as u8 {
                    pg_sys::PROVOLATILE_IMMUTABLE => Volatility::Immutable,
                    pg_sys::PROVOLATILE_STABLE => Volatility::Stable,
                    _ => Volatility::Volatile,
                },
                symbol: is_compiled(form).then(|| {
                    let text = pg_sys::SysCacheGetAttr(cache as i32, row, source, &mut false);
                    ServerText::from_allocated(pg_sys::text_to_cstring(text.cast_mut_ptr()))
                }),
                is_polymorphic: arguments.iter().any(is_open),
                is_parallel_safe: form.proparallel as u8 == pg_sys::PROPARALLEL_SAFE,
                types: [arguments, &[form.prorettype]].concat(),
            }
        })
    }
}

/// The functions of an aggregate, which is marked immutable whatever they are.
pub(in crate::pg) fn aggregate_parts(function: Oid) -> Vec<Oid> {
    /// From `aggtransfn` to `aggmfinalfn`.
    const COLUMNS: std::ops::RangeInclusive<i16> = 4..=11;
    let cache = SysCacheIdentifier::AGGFNOID;
    let parts = read_row(cache, function, |row| {
        // SAFETY: these columns are OIDs and never null. An unused one is 0.
        let read =
            |column| unsafe { pg_sys::SysCacheGetAttr(cache as i32, row, column, &mut false) };
        COLUMNS.map(|column| Oid::from(read(column).value() as u32)).collect()
    });
    parts.unwrap_or_default()
}

/// # Safety
/// `text` is a `pg_node_tree`.
unsafe fn parse_tree(text: pg_sys::Datum) -> *mut pg_sys::Node {
    // SAFETY: the caller's.
    unsafe { pg_sys::stringToNode(pg_sys::text_to_cstring(text.cast_mut_ptr())).cast() }
}

/// A list of expressions, or null.
pub(in crate::pg) fn default_arguments(function: Oid) -> *mut pg_sys::Node {
    let (cache, column) = (SysCacheIdentifier::PROCOID, pg_sys::Anum_pg_proc_proargdefaults as i16);
    // SAFETY: the column is a tree, or null.
    let read = |row| unsafe {
        let mut is_null = false;
        let text = pg_sys::SysCacheGetAttr(cache as i32, row, column, &mut is_null);
        (!is_null).then(|| parse_tree(text))
    };
    read_row(cache, function, read).flatten().unwrap_or_default()
}

fn type_of(type_id: Oid) -> Option<pg_sys::FormData_pg_type> {
    // SAFETY: that is what the row begins with.
    read_row(SysCacheIdentifier::TYPEOID, type_id, |row| unsafe {
        *pg_sys::heap_tuple_get_struct(row)
    })
}

/// The types that a type is directly made of. A dropped field's is 0.
pub(in crate::pg) fn inner_types(type_id: Oid) -> Vec<Oid> {
    let Some(form) = type_of(type_id) else { return Vec::new() };
    // SAFETY: catalog lookups that accept any OID.
    unsafe {
        match form.typtype as u8 {
            pg_sys::TYPTYPE_DOMAIN => vec![form.typbasetype],
            pg_sys::TYPTYPE_COMPOSITE => {
                let fields = class_of(form.typrelid).map_or(0, |class| class.relnatts);
                (1..=fields).map(|field| pg_sys::get_atttype(form.typrelid, field)).collect()
            }
            pg_sys::TYPTYPE_RANGE => vec![pg_sys::get_range_subtype(type_id)],
            pg_sys::TYPTYPE_MULTIRANGE => vec![pg_sys::get_multirange_range(type_id)],
            _ => vec![form.typelem],
        }
    }
}

/// The functions that the server finds through a type: its I/O, its default operator classes, and
/// the cast that `to_json` uses. One that it lacks is 0.
pub(in crate::pg) fn functions_of_type(type_id: Oid) -> Vec<Oid> {
    let Some(form) = type_of(type_id) else { return Vec::new() };
    let wanted =
        pg_sys::TYPECACHE_CMP_PROC | pg_sys::TYPECACHE_HASH_PROC | pg_sys::TYPECACHE_RANGE_INFO;
    let (mut cast, explicit) = (Oid::INVALID, pg_sys::CoercionContext::COERCION_EXPLICIT);
    // SAFETY: lookups for a type that exists. A type cache entry is never freed.
    let cached = unsafe {
        pg_sys::find_coercion_pathway(pg_sys::JSONOID, type_id, explicit, &mut cast);
        &*pg_sys::lookup_type_cache(type_id, wanted as i32)
    };
    let of_range = cached.rng_cmp_proc_finfo.fn_oid;
    vec![form.typinput, form.typoutput, cached.cmp_proc, cached.hash_proc, of_range, cast]
}

/// Whether all of a type's functions are the server's: it is built in or an enum, or an array of
/// such a type, or a domain over one. Anonymous records can hold anything.
pub fn has_built_in_functions(mut type_id: Oid) -> bool {
    while !is_built_in(type_id) {
        let Some(form) = type_of(type_id) else { return false };
        type_id = match form.typtype as u8 {
            pg_sys::TYPTYPE_ENUM => return true,
            pg_sys::TYPTYPE_DOMAIN => form.typbasetype,
            _ if form.typelem != Oid::INVALID && is_built_in(form.typinput) => form.typelem,
            _ => return false,
        };
    }
    ![pg_sys::RECORDOID, pg_sys::RECORDARRAYOID].contains(&type_id)
}

/// A domain's own CHECK expressions. The type cache would simplify them, which can fail.
pub(in crate::pg) fn domain_checks(domain: Oid) -> Vec<*mut pg_sys::Node> {
    const CONSTRAINTS: u32 = 2606;
    const BY_TYPE: u32 = 2666;
    let (constraints, lock) = (CONSTRAINTS.into(), pg_sys::AccessShareLock as pg_sys::LOCKMODE);
    let mut checks = Vec::new();
    // SAFETY: a scan of pg_constraint by its index on `contypid`. `conbin` is a tree, or null.
    unsafe {
        let [of_type, tree] =
            [c"contypid", c"conbin"].map(|column| pg_sys::get_attnum(constraints, column.as_ptr()));
        let mut key = pg_sys::ScanKeyData::default();
        let equal = pg_sys::BTEqualStrategyNumber as u16;
        pg_sys::ScanKeyInit(&mut key, of_type, equal, pg_sys::F_OIDEQ.into(), domain.into());
        let table = pg_sys::table_open(constraints, lock);
        let current = std::ptr::null_mut();
        let scan = pg_sys::systable_beginscan(table, BY_TYPE.into(), true, current, 1, &mut key);
        while let Some(row) = pg_sys::systable_getnext(scan).as_mut() {
            let mut is_null = false;
            let text = pg_sys::heap_getattr(row, tree.into(), (*table).rd_att, &mut is_null);
            checks.extend((!is_null).then(|| parse_tree(text)));
        }
        pg_sys::systable_endscan(scan);
        pg_sys::table_close(table, lock);
    }
    checks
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
