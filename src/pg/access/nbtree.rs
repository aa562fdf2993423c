//! Writing to a live B-tree, a leaf at a time.
//!
//! The server adds the downlink after a split. The locks and records are those of `_bt_insertonpg` and `_bt_split`.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr::null_mut;

use pgrx::pg_sys::IndexUniqueCheck::{self, UNIQUE_CHECK_NO, UNIQUE_CHECK_YES};
use pgrx::pg_sys::{self, Buffer};

use crate::btree::{
    self, Batch, HeapTid, IndexTuple, LeafFacts, LeafImage, LeafPage, Opaque, Options,
    SortedEntries, Split, TupleOrder,
};

use crate::page::PAGE_SIZE;
use crate::pg::access::descent::{BT_WRITE, Path, Place, Questions};
use crate::pg::access::index::MAX_COLUMNS;
use crate::pg::access::key_order::KeyOrder;
use crate::pg::access::late_claims;
use crate::pg::storage::wal;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{IndexValues, OpenIndex, Relation, Tid, version, xact};

/// A B-tree in which the heap TID is the last key column, as in all that 12 or later has built.
#[derive(Clone, Copy)]
pub struct Btree<'q> {
    index: OpenIndex<'q>,
    table: Relation<'q>,
    options: Options,
}

/// The server only reads a tuple that it is given.
pub(super) fn raw_tuple(tuple: IndexTuple<'_>) -> pg_sys::IndexTuple {
    assert!(
        tuple.0.as_ptr().cast::<u64>().is_aligned()
            && IndexTuple::first_of(tuple.0).0.len() == tuple.0.len()
    );
    tuple.0.as_ptr().cast_mut().cast()
}

/// `_bt_metaversion`: whether the TID is the last key, and whether equal keys have equal bytes.
///
/// # Safety
/// `index` is an open B-tree.
pub(super) unsafe fn version_of(index: pg_sys::Relation) -> (bool, bool) {
    let (mut has_tid_key, mut has_equal_images) = (false, false);
    // SAFETY: it fills in both flags.
    unsafe { guarded(|| raw::_bt_metaversion(index, &mut has_tid_key, &mut has_equal_images)) };
    (has_tid_key, has_equal_images)
}

impl<'q> Btree<'q> {
    /// It may lock the metapage, so no leaf may be locked.
    pub fn of(index: OpenIndex<'q>, table: Relation<'q>) -> Option<Self> {
        index.check_table(table);
        // SAFETY: it is an open B-tree.
        let (has_tid_key, has_equal_images) =
            index.is_btree().then(|| unsafe { version_of(index.relation) })?;
        has_tid_key.then(|| Self::new(index, table, has_equal_images))
    }

    /// For a B-tree of this table that need have no page yet.
    pub(super) fn new(index: OpenIndex<'q>, table: Relation<'q>, has_equal_images: bool) -> Self {
        assert!(index.is_btree());
        // SAFETY: those are a B-tree's options, or there are none.
        let set = unsafe { index.data().rd_options.cast::<raw::BTOptions>().as_ref() };
        let options = Options {
            key_columns: index.definition().indnkeyatts as usize,
            is_unique: index.is_unique(),
            has_distinct_nulls: version::has_distinct_nulls(index.definition()),
            deduplicates: has_equal_images && set.is_none_or(|set| set.deduplicate_items),
            fill_percent: set
                .map_or(raw::BTREE_DEFAULT_FILLFACTOR as usize, |set| set.fillfactor as usize),
            has_versions: false,
        };
        Self { index, table, options }
    }

    #[inline]
    pub fn index(&self) -> OpenIndex<'q> {
        self.index
    }

    #[inline]
    pub fn options(&self) -> Options {
        self.options
    }

    /// Notes whether an entry is of a row's new version with the old key.
    #[inline]
    pub fn expect_versions(&mut self, is_unchanged: bool) {
        self.options.has_versions |= is_unchanged;
    }

    /// Runs `work` on the values in one of its tuples.
    pub(super) fn with_values<T>(
        &self,
        tuple: IndexTuple<'_>,
        work: impl FnOnce(&IndexValues<'_>) -> T,
    ) -> T {
        let (mut values, mut nulls) = ([pg_sys::Datum::null(); MAX_COLUMNS], [false; MAX_COLUMNS]);
        // SAFETY: the tuple is of this index, and no index has more columns.
        unsafe {
            pg_sys::index_deform_tuple(
                raw_tuple(tuple),
                self.index.data().rd_att,
                values.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
            work(&IndexValues::new(self.index, &values, &nulls))
        }
    }

    pub fn order(&self) -> KeyOrder<'q> {
        // SAFETY: it is an open B-tree.
        unsafe { KeyOrder::of(self.index.relation) }
    }

    /// Has the server insert a tuple. No leaf may be locked. A unique key is a
    /// [late claim](late_claims), which may wait for another transaction.
    pub fn insert(&self, tuple: IndexTuple<'_>, is_version: bool) {
        let insert = |check| self.do_insert(tuple, check, self.options.has_versions && is_version);
        if !self.options.is_unique {
            insert(UNIQUE_CHECK_NO);
        } else if late_claims::unless_deadlocked(|| insert(UNIQUE_CHECK_YES)).is_none() {
            self.with_values(tuple, |values| late_claims::lose(self.table, values));
        }
    }

    /// Has the server insert a new version with the old key, which is no duplicate. It makes room
    /// without looking for dead versions. No leaf may be locked.
    pub fn insert_among_live_versions(&self, tuple: IndexTuple<'_>) {
        self.do_insert(tuple, UNIQUE_CHECK_NO, false);
    }

    fn do_insert(&self, tuple: IndexTuple<'_>, check: IndexUniqueCheck::Type, is_unchanged: bool) {
        let (index, item, table) = (self.index.relation, raw_tuple(tuple), self.table.as_ptr());
        // SAFETY: the tuple is of this index, and its row is in the table.
        unsafe { guarded(|| raw::_bt_doinsert(index, item, check, is_unchanged, table)) };
    }

    /// Locks the leaf for a tuple. With its `entry`, that is a guess near the latest one, if any can be made.
    /// For a unique key that is the first one that could
    /// have the key, whose lock keeps out every other inserter of it. `path` is only ever for this index.
    #[inline]
    pub fn lock_leaf<'a>(
        &'a self,
        tuple: IndexTuple<'_>,
        entry: Option<(&Batch<'_, impl SortedEntries>, usize)>,
        path: &'a mut Path,
    ) -> LockedLeaf<'a> {
        let (index, table) = (self.index.relation, self.table.as_ptr());

        let guessed = entry.and_then(|(batch, entry)| {
            let is_whole =
                |page: LeafPage<'_>| (!Opaque::of(page.0).has_incomplete_split()).then_some(());
            let (keys, seems_below) =
                (entry..batch.entries.len(), |entry, pivot: IndexTuple<'_>| {
                    batch.seems_after(entry, pivot)
                });
            // SAFETY: both are open, and the path is of this index.
            unsafe { path.guess((index, table), (BT_WRITE, keys), seems_below, is_whole) }
        });
        let buffer = guessed.map(|it| it.0).unwrap_or_else(|| {
            let (buffer, stack) = self.search(tuple, !self.options.must_be_unique(tuple));
            // SAFETY: the server has just made it.
            unsafe { path.set(stack) };
            buffer
        });
        LockedLeaf { is_proven: guessed.is_none(), ..self.locked(buffer, Some(path)) }
    }

    /// For a unique index: locks the first leaf that could have a tuple's key, and finds its first tuple that is
    /// not below that, and whether any could have it. The key has no null, and `path` is only ever for this index.
    #[inline]
    pub fn lock_place(
        &self,
        tuple: IndexTuple<'_>,
        order: &KeyOrder<'_>,
        path: &mut Path,
    ) -> (LockedLeaf<'_>, usize, bool) {
        let format = Some(&order.format).filter(|it| it.is_guessable());
        let seems_below = format.map(|it| {
            move |other: IndexTuple<'_>| other.precedes(it.guess(it.values(tuple), other), None)
        });
        let compare = |page: LeafPage<'_>, at| {
            let order = order.compare(tuple, page.tuple(at));
            if page.tuple(at).precedes(order, None) { Ordering::Greater } else { order }
        };
        let relations = (self.index.relation, self.table.as_ptr());
        // SAFETY: both are open, and the path is of this index. The stack is not used.
        let found = unsafe {
            path.find_place(relations, BT_WRITE, Questions { seems_below, compare }, || {
                let (buffer, stack) = self.search(tuple, false);
                guarded(|| raw::_bt_freestack(stack));
                buffer
            })
        };
        let Place { leaf, first, may_have_key } = found.expect("a search for writing makes a root");
        (self.locked(leaf, None), first, may_have_key)
    }

    /// Has the server lock the leaf for a tuple's key, and perhaps for its TID.
    fn search(&self, tuple: IndexTuple<'_>, is_by_tid: bool) -> (Buffer, raw::BTStack) {
        let (index, table, tuple, mut buffer) =
            (self.index.relation, self.table.as_ptr(), raw_tuple(tuple), 0);
        // SAFETY: the tuple is of this index.
        let stack = unsafe {
            guarded(|| {
                let key = raw::_bt_mkscankey(index, tuple);
                if !is_by_tid {
                    (*key).scantid = null_mut();
                }
                let stack = version::search_btree(index, table, key, &mut buffer, BT_WRITE);
                raw::pfree(key.cast());
                stack
            })
        };
        (buffer, stack)
    }

    #[inline]
    fn locked<'a>(&'a self, buffer: Buffer, path: Option<&'a Path>) -> LockedLeaf<'a> {
        // SAFETY: the buffer is a locked leaf of this index.
        unsafe {
            let block = raw::BufferGetBlockNumber(buffer);
            if xact::is_serializable() {
                guarded(|| {
                    raw::CheckForSerializableConflictIn(self.index.relation, null_mut(), block)
                });
            }
            LockedLeaf {
                tree: self,
                buffer,
                block,
                is_proven: true,
                path: path.filter(|it| !it.is_empty()),
            }
        }
    }
}

/// A leaf with no incomplete split, locked exclusively. It ends with a call that consumes it.
#[must_use]
pub struct LockedLeaf<'a> {
    tree: &'a Btree<'a>,
    buffer: Buffer,
    block: u32,
    is_proven: bool,
    /// `None` for the root, or where the way here is not known.
    path: Option<&'a Path>,
}

/// # Safety
/// The buffer is pinned, and locked exclusively for as long as the result is used.
unsafe fn page_of<'a>(buffer: Buffer) -> &'a mut [u8; PAGE_SIZE] {
    // SAFETY: a pinned buffer is a page long, and its lock keeps others out.
    unsafe { &mut *pg_sys::BufferGetPage(buffer).cast() }
}

impl LockedLeaf<'_> {
    pub fn page(&self) -> LeafPage<'_> {
        // SAFETY: it is locked.
        LeafPage(unsafe { &*pg_sys::BufferGetPage(self.buffer).cast() })
    }

    /// Whether a row that an entry of this leaf points at is live, with no transaction left to wait for.
    pub fn is_surely_live(&self, row: HeapTid) -> bool {
        let dirty = pg_sys::SnapshotType::SNAPSHOT_DIRTY;
        let mut snapshot = pg_sys::SnapshotData { snapshot_type: dirty, ..Default::default() };
        let mut tid = Tid { block: row.block(), offset: row.offset() }.to_raw();
        // SAFETY: the entry's leaf is locked, so VACUUM has left the row's page.
        let is_found = unsafe {
            pg_sys::table_index_fetch_tuple_check(
                self.tree.table.as_ptr(),
                &mut tid,
                &mut snapshot,
                null_mut(),
            )
        };
        is_found && [snapshot.xmin, snapshot.xmax] == [pg_sys::InvalidTransactionId; 2]
    }

    /// Splitting a root is left to the server.
    pub fn facts(&self) -> LeafFacts {
        LeafFacts {
            is_proven: self.is_proven,
            may_split: self.path.is_some(),
            is_image_due: self.is_image_due(),
        }
    }

    fn needs_wal(&self) -> bool {
        // SAFETY: an index is a relation, and it is open.
        unsafe { Relation::from_raw(self.tree.index.relation) }.needs_wal()
    }

    /// Whether its next record will hold an image of it, the first since a checkpoint began.
    fn is_image_due(&self) -> bool {
        !self.needs_wal() || wal::is_image_due(self.page().0)
    }

    /// Has the server delete entries of old row versions that nobody can see, as it does before it
    /// splits a leaf for an UPDATE. No tuple may be marked dead. It locks heap pages meanwhile, and stops
    /// at `wanted` bytes. Returns the bytes freed.
    pub fn delete_old_versions(&mut self, wanted: usize) -> usize {
        // The server never meets an empty leaf here, and cannot cope with one.
        if self.page().offsets().is_empty() {
            return 0;
        }
        let (index, table) = (self.tree.index.relation, self.tree.table.as_ptr());
        let (buffer, before) = (self.buffer, self.page().free_space());
        // SAFETY: it is locked, and nothing points into its page.
        unsafe { guarded(|| raw::_bt_bottomupdel_pass(index, buffer, table, wanted)) };
        self.page().free_space() - before
    }

    /// For a unique index: has the server delete every dead row version that shares its key with another.
    /// Stock marks those as it checks each new entry's key, which a merge does not do. It locks heap pages
    /// meanwhile. Returns the bytes freed.
    pub fn delete_dead_versions(&mut self) -> usize {
        const SAMPLES: usize = 16;
        // Two versions may differ in their INCLUDE columns.
        let keys = (self.tree.index.columns().len() > self.tree.options.key_columns)
            .then(|| self.tree.order());
        let rows = self
            .page()
            .rows_with_equal_keys(|a, b| keys.as_ref().is_some_and(|it| it.compare(a, b).is_eq()));
        let before = self.page().free_space();
        // Heap insists on finding one. An odd step meets old and new versions alike.
        if !rows
            .iter()
            .step_by((rows.len() / SAMPLES) | 1)
            .any(|&(_, row)| self.is_surely_dead(row))
        {
            return 0;
        }
        let entry = |(&(offset, row), id): (&(u16, HeapTid), _)| {
            let tid = Tid { block: row.block(), offset: row.offset() }.to_raw();
            (
                pg_sys::TM_IndexDelete { tid, id },
                pg_sys::TM_IndexStatus { idxoffnum: offset, ..Default::default() },
            )
        };
        let (mut tids, mut states): (Vec<_>, Vec<_>) = rows.iter().zip(0..).map(entry).unzip();
        let (index, table, buffer) =
            (self.tree.index.relation, self.tree.table.as_ptr(), self.buffer);
        let work = &mut pg_sys::TM_IndexDeleteOp {
            ndeltids: tids.len() as c_int,
            deltids: tids.as_mut_ptr(),
            status: states.as_mut_ptr(),
            ..version::index_delete_op(index, self.block)
        };
        // SAFETY: it is locked, nothing points into its page, and the rows are in the page's order.
        unsafe { guarded(|| raw::_bt_delitems_delete_check(index, buffer, table, work)) };
        self.page().free_space() - before
    }

    /// Whether no transaction can see a row that an entry of this leaf points at, or any later version
    /// that has no entry.
    fn is_surely_dead(&self, row: HeapTid) -> bool {
        let (mut tid, mut is_dead) =
            (Tid { block: row.block(), offset: row.offset() }.to_raw(), false);
        let (table, snapshot) = (self.tree.table.as_ptr(), &raw mut pg_sys::SnapshotSelfData);
        // SAFETY: the entry's leaf is locked, so VACUUM has left the row's page.
        let is_found = unsafe {
            pg_sys::table_index_fetch_tuple_check(table, &mut tid, snapshot, &mut is_dead)
        };
        !is_found && is_dead
    }

    /// Adds each tuple at its offset, with a record for each. They must fit. It releases the leaf.
    pub fn insert(self, tuples: &[(u16, IndexTuple<'_>)]) {
        let size: usize = tuples.iter().map(|(_, tuple)| tuple.0.len() + 4).sum();
        assert!(size <= self.page().free_space());
        let needs_wal = self.needs_wal();
        // SAFETY: it is locked. Each record is written right after its change, as it may hold an
        // image of the page.
        unsafe {
            let page = page_of(self.buffer);
            wal::in_critical_section(|| {
                raw::MarkBufferDirty(self.buffer);
                for (offset, IndexTuple(tuple)) in tuples {
                    let added = raw::PageAddItemExtended(
                        page.as_mut_ptr().cast(),
                        tuple.as_ptr() as _,
                        tuple.len(),
                        *offset,
                        0,
                    );
                    assert!(added == *offset, "a B-tree leaf has refused a tuple");
                    if needs_wal {
                        let offset = offset.to_le_bytes();
                        let record = wal::Record::begin(&offset);
                        record.add_buffer(0, self.buffer, pg_sys::REGBUF_STANDARD, tuple);
                        record.insert(
                            pg_sys::RmgrIds::RM_BTREE_ID,
                            raw::XLOG_BTREE_INSERT_LEAF,
                            [&mut *page],
                        );
                    }
                }
            });
        }
        self.release();
    }

    /// `image` has its high key, and all its tuples. It releases the leaf.
    pub fn replace(self, image: &LeafImage) {
        let (needs_wal, is_due) = (self.needs_wal(), self.is_image_due());
        // SAFETY: it is locked.
        unsafe {
            let page = page_of(self.buffer);
            wal::in_critical_section(|| {
                image.write(page, Opaque::of(page));
                raw::MarkBufferDirty(self.buffer);
                if needs_wal {
                    wal::with_own_image(is_due, || {
                        _ = pg_sys::log_newpage_buffer(self.buffer, true)
                    });
                }
            });
        }
        self.release();
    }

    /// Locks the right sibling, a new page and the parent, and releases them all with the leaf.
    /// Returns false, having changed nothing, if its right sibling does not link back to it.
    pub fn split(self, split: Split<'_>) -> bool {
        let path = self.path.expect("it may be split");
        let (index, table) = (self.tree.index.relation, self.tree.table.as_ptr());
        let (opaque, needs_wal, right) = (Opaque::of(self.page().0), self.needs_wal(), split.right);
        let [last_left, first_right] = split.neighbours().map(raw_tuple);
        // SAFETY: locks are taken from left to right, and nothing leads to the new page yet.
        unsafe {
            let high_key = guarded(|| {
                // With no tuple it has only the index's functions, and locks no page.
                let key = raw::_bt_mkscankey(index, null_mut());
                let high_key = raw::_bt_truncate(index, last_left, first_right, key);
                raw::pfree(key.cast());
                high_key
            });
            let size = usize::from((*high_key).t_info) & pg_sys::INDEX_SIZE_MASK as usize;
            let left = split.left(IndexTuple(std::slice::from_raw_parts(high_key.cast(), size)));
            pg_sys::pfree(high_key.cast());

            let sibling = (opaque.next != 0)
                .then(|| guarded(|| raw::_bt_getbuf(index, opaque.next, BT_WRITE)));
            let of_sibling = sibling.map(|sibling| Opaque::of(page_of(sibling)));
            if let Some(sibling) =
                sibling.filter(|_| of_sibling.is_some_and(|of| of.previous != self.block))
            {
                guarded(|| raw::_bt_relbuf(index, sibling));
                self.release();
                return false;
            }
            let new = guarded(|| version::allocate_btree_page(index, table));
            let new_block = raw::BufferGetBlockNumber(new);
            // Lets a VACUUM that has passed the new page come back for it.
            let cycle = guarded(|| raw::_bt_vacuum_cycleid(index));
            let [of_left, mut of_right] = opaque.split(self.block, new_block, cycle);
            if of_sibling.is_some_and(|sibling| sibling.vacuum_cycle != cycle) {
                of_right.flags |= btree::SPLIT_END;
            }

            let is_due =
                self.is_image_due() || sibling.is_some_and(|it| wal::is_image_due(page_of(it)));
            wal::in_critical_section(|| {
                left.write(page_of(self.buffer), of_left);
                right.write(page_of(new), of_right);
                if let Some((sibling, opaque)) = sibling.zip(of_sibling) {
                    Opaque { previous: new_block, ..opaque }.write(page_of(sibling));
                }
                let buffers = || [self.buffer, new].into_iter().chain(sibling);
                buffers().for_each(|buffer| raw::MarkBufferDirty(buffer));
                if needs_wal {
                    // Given an image of the left half, recovery reads only the `level` of an
                    // `xl_btree_split`, which is 0 for a leaf.
                    const SIZE: usize =
                        offset_of!(raw::xl_btree_split, postingoff) + size_of::<u16>();
                    let record = wal::Record::begin(&[0; SIZE]);
                    record.add_buffer(
                        0,
                        self.buffer,
                        pg_sys::REGBUF_STANDARD | pg_sys::REGBUF_FORCE_IMAGE,
                        &[],
                    );
                    record.add_buffer(1, new, pg_sys::REGBUF_WILL_INIT, right.tuple_bytes());
                    sibling.inspect(|&sibling| {
                        record.add_buffer(2, sibling, pg_sys::REGBUF_STANDARD, &[])
                    });
                    let pages = buffers().map(|buffer| page_of(buffer));
                    wal::with_own_image(is_due, || {
                        record.insert(pg_sys::RmgrIds::RM_BTREE_ID, raw::XLOG_BTREE_SPLIT_R, pages)
                    });
                }
            });

            // As a descent for an insert does. The server takes a cached block for a fault here.
            (*version::storage_manager(index)).smgr_targblock = pg_sys::InvalidBlockNumber;
            path.as_stack(|stack| {
                guarded(|| {
                    if let Some(sibling) = sibling {
                        raw::_bt_relbuf(index, sibling);
                    }
                    raw::PredicateLockPageSplit(index, self.block, new_block);
                    raw::_bt_relbuf(index, new);
                    version::finish_btree_split(index, table, self.buffer, stack);
                })
            });
        }
        true
    }

    /// Unlocks and unpins the leaf.
    pub fn release(self) {
        // SAFETY: it is pinned and locked.
        unsafe { guarded(|| raw::_bt_relbuf(self.tree.index.relation, self.buffer)) }
    }
}
