//! The server's statistics.

use pgrx::pg_sys::*;

/// Counts a scan of an index that has read so many entries.
#[inline]
pub unsafe fn count_index_scan(index: Relation, entries: i64) {
    let Some(status) = (unsafe { (*index).pgstat_info.as_mut() }) else { return };
    let (scans, read) = by_version! {
        "pg14" | "pg15" => { (&mut status.t_counts.t_numscans, &mut status.t_counts.t_tuples_returned) }
        _ => { (&mut status.counts.numscans, &mut status.counts.tuples_returned) }
    };
    (*scans, *read) = (*scans + 1, *read + entries);
}

pub fn counted_table(status: &mut PgStat_TableStatus) -> &mut Oid {
    by_version! {
        "pg14" | "pg15" => { &mut status.t_id }
        _ => { &mut status.id }
    }
}

/// Runs `extend`, and counts its new pages as a bulk write through shared buffers would.
pub unsafe fn count_extension(pages: u32, extend: impl FnOnce()) {
    by_version! {
        "pg14" | "pg15" => { extend() }
        _ => { unsafe {
            let start = by_version! {
                "pg16" => { pgstat_prepare_io_time() }
                _ => { pgstat_prepare_io_time(track_io_timing) }
            };
            extend();
            let (object, context, operation) =
                (IOObject::IOOBJECT_RELATION, IOContext::IOCONTEXT_BULKWRITE, IOOp::IOOP_EXTEND);
            by_version! {
                "pg16" | "pg17" => { pgstat_count_io_op_time(object, context, operation, start, pages) }
                _ => {
                    let bytes = u64::from(pages * BLCKSZ);
                    pgstat_count_io_op_time(object, context, operation, start, 1, bytes)
                }
            }
        } }
    }
    unsafe {
        pgBufferUsage.shared_blks_dirtied += i64::from(pages);
        pgBufferUsage.shared_blks_written += i64::from(pages);
    }
}
