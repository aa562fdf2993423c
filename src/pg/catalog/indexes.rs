//! `pg_index`, for an index that is not open.

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use super::read_row;

pub struct KeyColumn {
    /// In the table, from 1. It is 0 for an expression.
    pub number: i16,
    pub class: Oid,
    pub collation: Oid,
}

pub fn key_columns(index: Oid) -> Option<Vec<KeyColumn>> {
    let cache = SysCacheIdentifier::INDEXRELID;
    // SAFETY: the row is a pg_index row. Each of these vectors has an entry for each key column.
    read_row(cache, index, |row| unsafe {
        let form = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_index>(row);
        let count = form.indnkeyatts as usize;
        let [classes, collations] =
            [pg_sys::Anum_pg_index_indclass, pg_sys::Anum_pg_index_indcollation].map(|column| {
                let vector = pg_sys::SysCacheGetAttr(cache as i32, row, column as i16, &mut false);
                (*vector.cast_mut_ptr::<pg_sys::oidvector>()).values.as_slice(count)
            });
        let numbers = form.indkey.values.as_slice(count);
        let describe =
            |n| KeyColumn { number: numbers[n], class: classes[n], collation: collations[n] };
        (0..count).map(describe).collect()
    })
}

/// The expressions of an index's columns, and its predicate, as they were written.
pub(in crate::pg) fn expressions(index: Oid) -> [*mut pg_sys::List; 2] {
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
