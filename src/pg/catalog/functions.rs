//! `pg_proc` and `pg_aggregate`.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::{ServerText, is_built_in, read_row};
use crate::pg::sys::raw;
use crate::pg::{StoredTree, Tid};

/// Whether a function is machine code, which only a superuser can declare.
fn is_compiled(function: &pg_sys::FormData_pg_proc) -> bool {
    matches!(function.prolang.to_u32(), raw::INTERNALlanguageId | raw::ClanguageId)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Volatility {
    Immutable,
    Stable,
    Volatile,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parallel {
    Safe,
    Restricted,
    Unsafe,
}

/// What `pg_proc` says of a function.
pub struct Function {
    pub oid: Oid,
    pub name: ServerText,
    pub is_built_in: bool,
    pub volatility: Volatility,
    /// Its symbol, if it is machine code.
    pub symbol: Option<ServerText>,
    /// It takes values of any type, and may call that type's functions and casts.
    pub is_polymorphic: bool,
    pub parallel: Parallel,
    /// Those of its arguments, and of its result.
    pub types: Vec<Oid>,
}

impl Function {
    pub fn of(function: Oid) -> Option<Self> {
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
                oid: function,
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
                parallel: match form.proparallel as u8 {
                    pg_sys::PROPARALLEL_SAFE => Parallel::Safe,
                    pg_sys::PROPARALLEL_RESTRICTED => Parallel::Restricted,
                    _ => Parallel::Unsafe,
                },
                types: [arguments, &[form.prorettype]].concat(),
            }
        })
    }
}

/// The functions of an aggregate, which is marked immutable whatever they are.
pub fn aggregate_parts(function: Oid) -> Vec<Oid> {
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

/// A list of expressions.
pub fn default_arguments(function: Oid) -> Option<StoredTree> {
    // SAFETY: the column holds a tree.
    read_column(function, pg_sys::Anum_pg_proc_proargdefaults, |it| unsafe {
        StoredTree::of_column(it)
    })
}

pub fn argument_count(function: Oid) -> usize {
    // SAFETY: a missing function is an error.
    unsafe { pg_sys::get_func_nargs(function) as usize }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    Compiled,
    Sql,
    PlPgSql,
    Other,
}

pub fn language_of(function: Oid) -> Language {
    // SAFETY: the row is a pg_proc row. The name is a fresh string, or null.
    let read = |row| unsafe {
        let form = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row);
        let name = || ServerText::from_allocated(pg_sys::get_language_name(form.prolang, true));
        match form.prolang.to_u32() {
            _ if is_compiled(form) => Language::Compiled,
            raw::SQLlanguageId => Language::Sql,
            _ if name().0 == b"plpgsql" => Language::PlPgSql,
            _ => Language::Other,
        }
    };
    read_row(SysCacheIdentifier::PROCOID, function, read).unwrap_or(Language::Other)
}

pub fn is_machine_code(function: Oid) -> bool {
    function.to_u32() < pg_sys::FirstGenbkiObjectId || language_of(function) == Language::Compiled
}

/// One version of a function in a procedural language. A procedure is none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Procedural(pg_sys::TransactionId, Tid);

impl Procedural {
    pub fn of(function: Oid) -> Option<Self> {
        // SAFETY: the row is a pg_proc row.
        read_row(SysCacheIdentifier::PROCOID, function, |row| unsafe {
            let form = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row);
            let is_one = !is_compiled(form)
                && form.prolang.to_u32() != raw::SQLlanguageId
                && form.prokind as u8 != pg_sys::PROKIND_PROCEDURE;
            is_one.then(|| {
                Self((*(*row).t_data).t_choice.t_heap.t_xmin, Tid::from_raw((*row).t_self))
            })
        })?
    }
}

fn read_column<T>(function: Oid, column: u32, read: impl FnOnce(pg_sys::Datum) -> T) -> Option<T> {
    let (cache, mut is_null) = (SysCacheIdentifier::PROCOID, false);
    read_row(cache, function, |row| {
        // SAFETY: the row is from this cache.
        let value =
            unsafe { pg_sys::SysCacheGetAttr(cache as i32, row, column as i16, &mut is_null) };
        (!is_null).then(|| read(value))
    })?
}

/// Empty for one that has a [parsed body](parsed_body).
pub fn source_of(function: Oid) -> Option<ServerText> {
    // SAFETY: the column is text, and the string is fresh.
    read_column(function, pg_sys::Anum_pg_proc_prosrc, |it| unsafe {
        ServerText::from_allocated(pg_sys::text_to_cstring(it.cast_mut_ptr()))
    })
}

/// That of a SQL function that is written with RETURN or BEGIN ATOMIC.
pub fn parsed_body(function: Oid) -> Option<StoredTree> {
    // SAFETY: the column holds a tree.
    read_column(function, pg_sys::Anum_pg_proc_prosqlbody, |it| unsafe {
        StoredTree::of_column(it)
    })
}

/// All that have this name, in any schema.
pub fn named(name: &[u8]) -> Vec<Oid> {
    super::objects_named(SysCacheIdentifier::PROCNAMEARGSNSP, name)
}

/// Those of its result, and of its arguments of every mode.
pub fn all_types(function: Oid) -> Vec<Oid> {
    let (mut types, mut names, mut modes) = (null_mut(), null_mut(), null_mut());
    // SAFETY: the row is a pg_proc row. It returns a fresh array of so many types.
    let read = |row| unsafe {
        let count = pg_sys::get_func_arg_info(row, &mut types, &mut names, &mut modes);
        let result = (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_proc>(row)).prorettype;
        (0..count as usize).map(|n| *types.add(n)).chain([result]).collect()
    };
    read_row(SysCacheIdentifier::PROCOID, function, read).unwrap_or_default()
}
