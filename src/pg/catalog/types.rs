//! `pg_type`.

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::{class_of, is_built_in, read_row};

pub(in crate::pg) fn type_of(type_id: Oid) -> Option<pg_sys::FormData_pg_type> {
    // SAFETY: that is what the row begins with.
    read_row(SysCacheIdentifier::TYPEOID, type_id, |row| unsafe {
        *pg_sys::heap_tuple_get_struct(row)
    })
}

/// In bytes, for a `typalign` or an `attalign`.
pub(in crate::pg) fn alignment(code: std::ffi::c_char) -> u8 {
    match code as u8 {
        pg_sys::TYPALIGN_CHAR => 1,
        pg_sys::TYPALIGN_SHORT => 2,
        pg_sys::TYPALIGN_INT => 4,
        _ => 8,
    }
}

/// The types that a type is directly made of. A dropped field's is 0.
pub fn inner_types(type_id: Oid) -> Vec<Oid> {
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

/// The functions by which an index compares a type's values. One that it lacks is 0, as in the next.
pub fn comparisons_of(type_id: Oid) -> [Oid; 4] {
    let wanted =
        pg_sys::TYPECACHE_CMP_PROC | pg_sys::TYPECACHE_HASH_PROC | pg_sys::TYPECACHE_RANGE_INFO;
    // SAFETY: a missing type is an error. A type cache entry is never freed.
    let cached = unsafe { &*pg_sys::lookup_type_cache(type_id, wanted as i32) };
    [
        cached.cmp_proc,
        cached.hash_proc,
        cached.rng_cmp_proc_finfo.fn_oid,
        cached.rng_subdiff_finfo.fn_oid,
    ]
}

/// All that the server finds through a type: those, its input and output, and the cast that `to_json`
/// uses.
pub fn functions_of(type_id: Oid) -> Vec<Oid> {
    // A shell type has none.
    let Some(form) = type_of(type_id).filter(|form| form.typisdefined) else { return Vec::new() };
    let (mut cast, explicit) = (Oid::INVALID, pg_sys::CoercionContext::COERCION_EXPLICIT);
    // SAFETY: a lookup for a type that exists.
    unsafe { pg_sys::find_coercion_pathway(pg_sys::JSONOID, type_id, explicit, &mut cast) };
    [&[form.typinput, form.typoutput, cast][..], &comparisons_of(type_id)].concat()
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

pub fn is_pseudo(type_id: Oid) -> bool {
    type_of(type_id).is_some_and(|form| form.typtype as u8 == pg_sys::TYPTYPE_PSEUDO)
}

/// All that have this name, in any schema.
pub fn named(name: &[u8]) -> Vec<Oid> {
    super::objects_named(SysCacheIdentifier::TYPENAMENSP, name)
}
