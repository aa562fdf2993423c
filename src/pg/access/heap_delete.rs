//! Deleting several rows of one heap page under one lock.
//!
//! | What `heap_delete` does | Here |
//! |---|---|
//! | Wait for another locker or a writer, or join its multixact | Left to heap |
//! | Clear the page's bit in the visibility map | Left to heap, with the page's first row |
//! | Delete TOAST values, or check a second snapshot | Left to heap |
//! | Check for a serializable conflict, make a combined command id, mark the row and its page | Kept |
//! | Write a record for each row, with its replica identity | Kept |
//! | Log command ids, and invalidate caches | Needless, as no catalog comes here |

use std::ffi::c_int;

use pgrx::pg_sys::{self, Buffer, CommandId, HeapTupleData};

use crate::backoff::Backoff;
use crate::page::{PAGE_HEADER_SIZE, PAGE_SIZE, TUPLE_FIELDS_SIZE};

use crate::pg::storage::{buffer, wal};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Format, InsertOptions, OldRow, Relation, Tid, xact};

/// After so many rows in a row that heap had to take, it gets the rest of their page.
const MOST_MISSES: u32 = 3;

/// Whether to wait for a transaction that has locked a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    Yes,
    No,
}

/// What a record holds of a deleted row, for logical decoding.
enum Identity {
    None,
    Row,
    /// Whether each column is left out.
    Key(Vec<bool>),
}

/// Deletes rows of one table, for as long as that has the same replica identity.
pub(crate) struct PageDeleter {
    table: pg_sys::Oid,
    identity: Identity,
    wait: Wait,
    lone_rows: Backoff,
}

impl Relation<'_> {
    /// `table_tuple_delete`. Returns false, having deleted nothing, if the row has changed meanwhile, or
    /// would take a wait that is not allowed.
    #[inline]
    pub(crate) fn delete_one(self, old: OldRow<'_>, options: InsertOptions, wait: Wait) -> bool {
        assert!(old.table == self.oid(), "the old row is of another table");
        // SAFETY: see `OldRow::new`.
        unsafe { self.delete_at(old.tid(), options.command, old.snapshots, wait) }
    }

    unsafe fn delete_at(
        self,
        tid: Tid,
        command: CommandId,
        [snapshot, crosscheck]: [pg_sys::Snapshot; 2],
        wait: Wait,
    ) -> bool {
        let (table, tid, failure) =
            (self.as_ptr(), &mut tid.to_raw(), &mut pg_sys::TM_FailureData::default());
        // SAFETY: callers have found a row there.
        let result = unsafe {
            let delete = (*(*table).rd_tableam).tuple_delete.unwrap_unchecked();
            guarded(|| {
                delete(table, tid, command, snapshot, crosscheck, wait == Wait::Yes, failure, false)
            })
        };
        result == pg_sys::TM_Result::TM_Ok
    }
}

impl PageDeleter {
    pub fn new(table: Relation<'_>, wait: Wait) -> Self {
        assert!(table.format() != Format::Other && !table.is_catalog());
        let identity = match table.class().relreplident as u8 {
            _ if !table.is_decoded() => Identity::None,
            pg_sys::REPLICA_IDENTITY_NOTHING => Identity::None,
            pg_sys::REPLICA_IDENTITY_FULL => Identity::Row,
            // SAFETY: the table is open, and the set is new.
            _ => unsafe {
                let kind = pg_sys::IndexAttrBitmapKind::INDEX_ATTR_BITMAP_IDENTITY_KEY;
                let key = pg_sys::RelationGetIndexAttrBitmap(table.as_ptr(), kind);
                let is_left_out =
                    |column| !crate::pg::executor::update::has_any_column(key, &[column]);
                let left_out = Vec::from_iter((0..table.columns().len()).map(is_left_out));
                pg_sys::bms_free(key);
                if left_out.contains(&false) { Identity::Key(left_out) } else { Identity::None }
            },
        };
        Self { table: table.oid(), identity, wait, lone_rows: Backoff::default() }
    }

    /// Deletes rows that a running query has found on a page, in their order, until heap refuses one.
    /// Returns how many. It leaves no pin or lock on the page.
    pub fn delete(
        &mut self,
        table: Relation<'_>,
        block: u32,
        offsets: &[u16],
        options: InsertOptions,
    ) -> usize {
        assert!(self.table == table.oid(), "the rows are of another table");
        let (mut done, mut misses) = (0, 0);
        // SAFETY: the query's snapshot keeps the rows in their places. Heap ignores its first snapshot.
        unsafe {
            while done < offsets.len() {
                // Rows that come in no order mostly find their pages as VACUUM has left them.
                if misses < MOST_MISSES && (done + 1 < offsets.len() || self.lone_rows.allows_try())
                {
                    let count =
                        self.delete_ordinary(table, block, &offsets[done..], options.command);
                    (done, misses) = (done + count, if count > 0 { 0 } else { misses + 1 });
                    if count == 0 && done + 1 == offsets.len() {
                        self.lone_rows.note_miss();
                    }
                }
                let Some(&offset) = offsets.get(done) else { break };
                if !table.delete_at(
                    Tid { block, offset },
                    options.command,
                    [std::ptr::null_mut(); 2],
                    self.wait,
                ) {
                    break;
                }
                done += 1;
            }
        }
        done
    }

    /// Deletes the first rows that need nothing but their marks, and returns how many.
    ///
    /// # Safety
    /// The table has those rows.
    unsafe fn delete_ordinary(
        &self,
        table: Relation<'_>,
        block: u32,
        offsets: &[u16],
        command: CommandId,
    ) -> usize {
        let (relation, needs_wal, is_serializable) =
            (table.as_ptr(), table.needs_wal(), xact::is_serializable());
        // SAFETY: the steps of `heap_delete`, under the page's lock. Each record is written right after its change,
        // as it may hold an image of the page.
        unsafe {
            let (transaction, buffer) = guarded(|| {
                raw::MultiXactIdSetOldestMember();
                let (transaction, buffer) =
                    (raw::GetCurrentTransactionId(), buffer::read_again(relation, block));
                raw::LockBuffer(buffer, pg_sys::BUFFER_LOCK_EXCLUSIVE as c_int);
                (transaction, buffer)
            });
            let page = pg_sys::BufferGetPage(buffer).cast::<pg_sys::PageHeaderData>();
            let is_open = u32::from((*page).pd_flags) & pg_sys::PD_ALL_VISIBLE == 0;
            let mut count = 0;
            for &offset in offsets.iter().take_while(|_| is_open) {
                let mut row = row_at(page, Tid { block, offset }, self.table);
                let Some((command, is_combined)) =
                    Self::command_for(&mut row, buffer, transaction, command)
                else {
                    break;
                };
                if is_serializable {
                    guarded(|| {
                        raw::CheckForSerializableConflictIn(relation, &raw mut row.t_self, block)
                    });
                }
                let key = self.key_of(table, &mut row);
                wal::in_critical_section(|| {
                    if count == 0 {
                        raw::MarkBufferDirty(buffer);
                        let oldest = &mut (*page).pd_prune_xid;
                        if *oldest == pg_sys::InvalidTransactionId || precedes(transaction, *oldest)
                        {
                            *oldest = transaction;
                        }
                    }
                    mark(&row, transaction, command, is_combined);
                    if needs_wal {
                        self.log(buffer, transaction, key.as_ref().unwrap_or(&row), offset);
                    }
                });
                if !key.is_null() {
                    guarded(|| raw::pfree(key.cast()));
                }
                count += 1;
            }
            guarded(|| {
                raw::UnlockReleaseBuffer(buffer);
                (0..count).for_each(|_| raw::pgstat_count_heap_delete(relation));
            });
            count
        }
    }

    /// The command id that a row gets and whether it is a combined one, if the row is ordinary.
    #[inline(always)]
    unsafe fn command_for(
        row: &mut HeapTupleData,
        buffer: Buffer,
        transaction: pg_sys::TransactionId,
        mut command: CommandId,
    ) -> Option<(CommandId, bool)> {
        use pg_sys::{
            HEAP_HASEXTERNAL, HEAP_MOVED, HEAP_XMAX_INVALID, HEAP_XMAX_IS_MULTI,
            HEAP_XMAX_LOCK_ONLY, HEAP_XMIN_COMMITTED,
        };
        const SETTLED: u32 = HEAP_XMIN_COMMITTED | HEAP_XMAX_INVALID;
        let (header, mut is_combined) = (row.t_data, false);
        // SAFETY: the row's page is locked. The server sets the hints that it can.
        unsafe {
            let flags = || u32::from((*header).t_infomask);
            (flags() & (HEAP_HASEXTERNAL | HEAP_MOVED) == 0).then_some(())?;
            if flags() & SETTLED != SETTLED {
                let state = guarded(|| raw::HeapTupleSatisfiesUpdate(row, command, buffer));
                let is_own_lock = flags() & (HEAP_XMAX_IS_MULTI | HEAP_XMAX_LOCK_ONLY)
                    == HEAP_XMAX_LOCK_ONLY
                    && (*header).t_choice.t_heap.t_xmax == transaction;
                match state {
                    pg_sys::TM_Result::TM_Ok => flags() & HEAP_XMAX_INVALID != 0,
                    pg_sys::TM_Result::TM_BeingModified => is_own_lock,
                    _ => false,
                }
                .then_some(())?;
                pg_sys::HeapTupleHeaderAdjustCmax(header, &mut command, &mut is_combined);
            }
        }
        Some((command, is_combined))
    }

    /// A new tuple, or null.
    #[inline(always)]
    unsafe fn key_of(&self, table: Relation<'_>, row: &mut HeapTupleData) -> pg_sys::HeapTuple {
        let Identity::Key(left_out) = &self.identity else { return std::ptr::null_mut() };
        let (columns, mut nulls) = (table.data().rd_att, left_out.clone());
        let mut values = vec![pg_sys::Datum::null(); nulls.len()];
        // SAFETY: the row is of the table, which has so many columns.
        unsafe {
            assert!((*columns).natts as usize == nulls.len());
            pg_sys::heap_deform_tuple(row, columns, values.as_mut_ptr(), nulls.as_mut_ptr());
            nulls
                .iter_mut()
                .zip(left_out)
                .for_each(|(is_null, is_left_out)| *is_null |= is_left_out);
            pg_sys::heap_form_tuple(columns, values.as_mut_ptr(), nulls.as_mut_ptr())
        }
    }

    /// An `xl_heap_delete`, and then an `xl_heap_header` and the data of `old`.
    #[inline(always)]
    unsafe fn log(
        &self,
        buffer: Buffer,
        transaction: pg_sys::TransactionId,
        old: &HeapTupleData,
        offset: u16,
    ) {
        let flags = match self.identity {
            Identity::None => 0,
            Identity::Row => raw::XLH_DELETE_CONTAINS_OLD_TUPLE,
            Identity::Key(_) => raw::XLH_DELETE_CONTAINS_OLD_KEY,
        };
        let fields = [
            u64::from(transaction.into_inner()),
            offset.into(),
            raw::XLHL_KEYS_UPDATED.into(),
            flags.into(),
        ];
        let data = (fields[0] | fields[1] << 32 | fields[2] << 48 | fields[3] << 56).to_le_bytes();
        // SAFETY: the page is locked and dirty, in a critical section. An `xl_heap_header` is what follows a
        // tuple's transaction fields and TID.
        unsafe {
            let record = wal::Record::begin(&data);
            record.add_buffer(0, buffer, pg_sys::REGBUF_STANDARD, &[]);
            if flags != 0 {
                let tuple = std::slice::from_raw_parts(old.t_data.cast::<u8>(), old.t_len as usize);
                record.add_data(&tuple[TUPLE_FIELDS_SIZE..]);
            }
            record.include_origin();
            let page = &mut *pg_sys::BufferGetPage(buffer).cast::<[u8; PAGE_SIZE]>();
            record.insert(pg_sys::RmgrIds::RM_HEAP_ID, raw::XLOG_HEAP_DELETE, [page]);
        }
    }
}

fn precedes(a: pg_sys::TransactionId, b: pg_sys::TransactionId) -> bool {
    a.into_inner().wrapping_sub(b.into_inner()).cast_signed() < 0
}

/// # Safety
/// The heap page is locked, or pinned since it was.
#[inline(always)]
pub(super) unsafe fn row_at(
    page: *mut pg_sys::PageHeaderData,
    tid: Tid,
    table: pg_sys::Oid,
) -> HeapTupleData {
    // SAFETY: the page has so many line pointers.
    unsafe {
        let lines =
            (usize::from((*page).pd_lower) - PAGE_HEADER_SIZE) / size_of::<pg_sys::ItemIdData>();
        assert!((1..=lines).contains(&tid.offset.into()));
        let line = *(&raw const (*page).pd_linp)
            .cast::<pg_sys::ItemIdData>()
            .add(usize::from(tid.offset) - 1);
        assert!(line.lp_flags() == pg_sys::LP_NORMAL, "a row of this transaction's is missing");
        let t_data = page.byte_add(line.lp_off() as usize).cast();
        HeapTupleData { t_len: line.lp_len(), t_self: tid.to_raw(), t_tableOid: table, t_data }
    }
}

/// # Safety
/// The row's page is locked exclusively, and no other transaction or subtransaction has the row.
#[inline(always)]
unsafe fn mark(
    row: &HeapTupleData,
    transaction: pg_sys::TransactionId,
    command: CommandId,
    is_combined: bool,
) {
    // SAFETY: the lock makes the header ours.
    let header = unsafe { &mut *row.t_data };
    header.t_infomask &= !((pg_sys::HEAP_XMAX_BITS | pg_sys::HEAP_COMBOCID) as u16);
    header.t_infomask |= u16::from(is_combined) * pg_sys::HEAP_COMBOCID as u16;
    header.t_infomask2 &= !(pg_sys::HEAP_HOT_UPDATED as u16);
    header.t_infomask2 |= pg_sys::HEAP_KEYS_UPDATED as u16;
    header.t_choice.t_heap.t_xmax = transaction;
    header.t_choice.t_heap.t_field3.t_cid = command;
    header.t_ctid = row.t_self;
}
