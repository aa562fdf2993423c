//! The differences in COPY FROM.

use std::ffi::{CStr, c_char};

use crate::pg::sys::raw::{self, CopyFromStateData};
use pgrx::pg_sys::*;

/// A range table, and from 16 its permissions.
pub type RangeTable = [*mut List; 2];

pub fn range_table_of_copy(copy: &CopyFromStateData) -> RangeTable {
    by_version! {
        "pg14" | "pg15" => { [copy.range_table, std::ptr::null_mut()] }
        _ => { [copy.range_table, copy.rteperminfos] }
    }
}

pub fn range_table_of_query(query: &EState) -> RangeTable {
    by_version! {
        "pg14" | "pg15" => { [query.es_range_table, std::ptr::null_mut()] }
        _ => { [query.es_range_table, query.es_rteperminfos] }
    }
}

/// With just a table that is locked for writing, and the columns that are assigned to.
pub unsafe fn range_table_for(table: Relation, updated: *mut Bitmapset) -> RangeTable {
    unsafe {
        let entry = crate::pg::nodes::allocate(RangeTblEntry {
            type_: NodeTag::T_RangeTblEntry,
            rtekind: RTEKind::RTE_RELATION,
            relid: (*table).rd_id,
            relkind: (*(*table).rd_rel).relkind,
            rellockmode: RowExclusiveLock as i32,
            ..Default::default()
        });
        let mut lists = [lappend(std::ptr::null_mut(), entry.cast()), std::ptr::null_mut()];
        let _permissions = &mut lists[1];
        by_version! {
            "pg14" | "pg15" => {
                (*entry).updatedCols = updated;
                // Early minor releases compute only the generated columns that are listed here.
                let columns = crate::pg::TupleDesc::from_raw((*table).rd_att);
                for column in columns.iter().filter(|it| it.attgenerated != 0 && !updated.is_null()) {
                    let member = i32::from(column.attnum) - FirstLowInvalidHeapAttributeNumber;
                    (*entry).extraUpdatedCols = bms_add_member((*entry).extraUpdatedCols, member);
                }
            }
            _ => { (*addRTEPermissionInfo(_permissions, entry)).updatedCols = updated }
        }
        lists
    }
}

/// For an executor state that opens only the table at `_place`.
pub unsafe fn init_range_table(
    estate: *mut EState,
    [tables, _permissions]: RangeTable,
    _place: Index,
) {
    by_version! {
        "pg14" | "pg15" => { unsafe { ExecInitRangeTable(estate, tables) } }
        "pg18" => { unsafe {
            ExecInitRangeTable(estate, tables, _permissions, bms_make_singleton(_place as i32))
        } }
        _ => { unsafe { ExecInitRangeTable(estate, tables, _permissions) } }
    }
}

/// The text of the DEFAULT option, which came with 16.
pub unsafe fn default_marker(_options: &CopyFormatOptions) -> Option<&CStr> {
    by_version! {
        "pg14" | "pg15" => { None }
        _ => { (!_options.default_print.is_null()).then(|| unsafe { CStr::from_ptr(_options.default_print) }) }
    }
}

/// The default of the column at `defmap[n]`.
pub unsafe fn nth_default(copy: &CopyFromStateData, n: usize) -> *mut ExprState {
    by_version! {
        "pg14" | "pg15" => { unsafe { *copy.defexprs.add(n) } }
        _ => { unsafe { *copy.defexprs.add(*copy.defmap.add(n) as usize) } }
    }
}

/// `None` for an error that ON_ERROR would skip, of which no trace is left.
#[inline]
pub unsafe fn call_input_function(
    _copy: *mut CopyFromStateData,
    function: *mut FmgrInfo,
    text: *mut c_char,
    parameter: Oid,
    modifier: i32,
) -> Option<Datum> {
    by_version! {
        "pg14" | "pg15" | "pg16" => { unsafe { Some(InputFunctionCall(function, text, parameter, modifier)) } }
        _ => { unsafe {
            let (errors, mut datum) = ((*_copy).escontext, Datum::null());
            if InputFunctionCallSafe(function, text, parameter, modifier, errors.cast(), &mut datum) {
                return Some(datum);
            }
            (*errors).error_occurred = false;
            None
        } }
    }
}

/// The same for a value that only needs its domain's constraints checked.
pub unsafe fn check_domain(
    copy: *mut CopyFromStateData,
    value: Datum,
    domain: Oid,
    kept: *mut *mut std::ffi::c_void,
) -> Option<()> {
    by_version! {
        "pg14" | "pg15" | "pg16" => { unsafe {
            domain_check(value, false, domain, kept, (*copy).copycontext);
            Some(())
        } }
        _ => { unsafe {
            let errors = (*copy).escontext;
            if domain_check_safe(value, false, domain, kept, (*copy).copycontext, errors.cast()) {
                return Some(());
            }
            (*errors).error_occurred = false;
            None
        } }
    }
}

/// What `CopyFrom` does about ON_ERROR and REJECT_LIMIT, once `NextCopyFrom` has read a row.
pub unsafe fn skips_row(_copy: *mut CopyFromStateData) -> bool {
    by_version! {
        "pg14" | "pg15" | "pg16" => { false }
        _ => { unsafe {
            let errors = (*_copy).escontext.as_mut();
            if !errors.is_some_and(|errors| std::mem::take(&mut errors.error_occurred)) {
                return false;
            }
            let skipped = (*_copy).num_errors as i64;
            pgstat_progress_update_param(PROGRESS_COPY_TUPLES_SKIPPED as i32, skipped);
            #[cfg(feature = "pg18")]
            if let limit @ 1.. = (*_copy).opts.reject_limit && skipped > limit {
                let code = pgrx::PgSqlErrorCode::ERRCODE_INVALID_TEXT_REPRESENTATION;
                let message = format!(
                    "skipped more than REJECT_LIMIT ({limit}) rows due to data type incompatibility"
                );
                crate::pg::Error::new(code, &message).raise();
            }
            true
        } }
    }
}

/// Whether the start of another message has been received.
pub fn has_client_data() -> bool {
    by_version! {
        "pg14" | "pg15" | "pg16" => { unsafe { raw::pq_buffer_has_data() } }
        _ => { unsafe { raw::pq_buffer_remaining_data() > 0 } }
    }
}
