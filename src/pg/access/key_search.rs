//! Looking for one key after another in a B-tree, with no scan.
//!
//! This stands in for `_bt_first` and `_bt_readpage` on an equality key. It keeps their descent,
//! their comparisons, and their skipping of entries that are marked dead. It starts on the last
//! key's leaf for as long as keys keep falling there, since input is often clustered. It needs no
//! preprocessing of keys, as each column has just one. It takes no predicate lock, marks no entry
//! dead, and does not step to the next leaf: the caller scans where any of those matters.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Buffer, Datum, Oid};

use crate::btree::{LeafPage, Opaque};
use crate::pg::access::nbtree;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Tid, version};

const BT_READ: c_int = raw::BT_READ as c_int;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    /// No entry has the key.
    Nothing,
    /// The caller has accepted the row of one.
    Accepted,
    /// It takes a scan to tell.
    Unsure,
}

/// For one index, which need not stay open.
pub struct KeySearch {
    key: *mut raw::BTScanInsertData,
    /// No page is recycled while the query that has seen it keeps its snapshot.
    last_leaf: u32,
    is_clustered: bool,
}

impl KeySearch {
    /// Each key column is compared by the function given for it, or else by the index's own.
    ///
    /// # Safety
    /// `index` is an open B-tree whose last key is the TID. The current memory context outlasts the
    /// search, as a snapshot does, and the index keeps its file for as long.
    pub unsafe fn new(
        index: pg_sys::Relation,
        comparisons: impl IntoIterator<Item = Option<Oid>>,
    ) -> Self {
        // SAFETY: with no tuple, the key is set up for every column and claims none.
        unsafe {
            let key = guarded(|| raw::_bt_mkscankey(index, null_mut()));
            ((*key).heapkeyspace, (*key).allequalimage) = nbtree::version_of(index);
            (*key).keysz = (*(*index).rd_index).indnkeyatts.into();
            let search = Self { key, last_leaf: pg_sys::InvalidBlockNumber, is_clustered: false };
            for (column, function) in (0..(*key).keysz as usize).zip(comparisons) {
                function.inspect(|&it| {
                    pg_sys::fmgr_info(it, &raw mut (*search.column(column)).sk_func)
                });
            }
            search
        }
    }

    fn column(&self, number: usize) -> *mut pg_sys::ScanKeyData {
        // The server allocates only as many as the index has.
        let columns = std::mem::offset_of!(raw::BTScanInsertData, scankeys);
        self.key.wrapping_byte_add(columns).cast::<pg_sys::ScanKeyData>().wrapping_add(number)
    }

    /// Offers the rows of up to `tries` entries with the key, until one is accepted. Their leaf is
    /// locked meanwhile, so VACUUM cannot free their places. It is released on return.
    ///
    /// # Safety
    /// The relations are the search's, and open. There is a value for each key column, and none is
    /// null.
    #[inline]
    pub unsafe fn find(
        &mut self,
        index: pg_sys::Relation,
        table: pg_sys::Relation,
        values: &[Datum],
        tries: usize,
        mut accepts: impl FnMut(Tid) -> bool,
    ) -> Found {
        // SAFETY: the key has an entry for each column, and the leaf is read under its lock.
        unsafe {
            for (column, &value) in values.iter().enumerate() {
                let key = &mut *self.column(column);
                (key.sk_argument, key.sk_flags) =
                    (value, key.sk_flags & !(pg_sys::SK_ISNULL as c_int));
            }
            let start = || self.lock_leaf(index, table).map(|it| (it, self.first_on(index, it)));
            let Some((leaf, first)) = guarded(start) else { return Found::Nothing };
            let (page, mut found) = (page_of(leaf), Found::Nothing);
            let compare = |offset| guarded(|| self.compare(index, page, offset));
            let mut entries = (first..page.offsets().end).filter(|&offset| !page.is_dead(offset));
            for _ in 0..tries {
                match entries.next() {
                    Some(offset) if compare(offset) == Equal => {
                        let mut rows = page.tuple(offset).heap_tids().take(tries);
                        if rows.any(|row| accepts(Tid { block: row.block(), offset: row.offset() }))
                        {
                            found = Found::Accepted;
                            break;
                        }
                        found = Found::Unsure;
                    }
                    None if page.high_key().is_some() && compare(1) != Less => {
                        found = Found::Unsure;
                        break;
                    }
                    _ => break,
                }
            }
            guarded(|| raw::_bt_relbuf(index, leaf));
            found
        }
    }

    /// # Safety
    /// Needs a guard. The page is a locked one of the index, and has this offset.
    #[inline]
    unsafe fn compare(
        &self,
        index: pg_sys::Relation,
        page: LeafPage<'_>,
        offset: usize,
    ) -> Ordering {
        let page = page.0.as_ptr().cast_mut().cast();
        // SAFETY: it only reads the page, and the key has its values.
        unsafe { raw::_bt_compare(index, self.key, page, offset as u16) }.cmp(&0)
    }

    /// Pins and locks the first leaf that could have the key. `None` for an index with no page.
    ///
    /// # Safety
    /// Needs a guard.
    #[inline]
    unsafe fn lock_leaf(
        &mut self,
        index: pg_sys::Relation,
        table: pg_sys::Relation,
    ) -> Option<Buffer> {
        // SAFETY: each page is read under its lock.
        unsafe {
            if self.is_clustered {
                let leaf = raw::_bt_getbuf(index, self.last_leaf, BT_READ);
                let page = page_of(leaf);
                let compare = |offset| self.compare(index, page, offset);
                let is_its = Opaque::of(page.0).is_live_leaf()
                    && page.offsets().next().is_some_and(|first| compare(first) == Greater)
                    && (page.high_key().is_none() || compare(1) != Greater);
                if is_its {
                    return Some(leaf);
                }
                raw::_bt_relbuf(index, leaf);
            }
            let mut leaf = 0;
            raw::_bt_freestack(version::search_btree(index, table, self.key, &mut leaf, BT_READ));
            let block = (leaf != 0).then(|| raw::BufferGetBlockNumber(leaf))?;
            self.is_clustered = std::mem::replace(&mut self.last_leaf, block) == block;
            Some(leaf)
        }
    }

    /// The offset of the first entry that is not below the key.
    ///
    /// # Safety
    /// Needs a guard. The leaf is locked.
    #[inline]
    unsafe fn first_on(&self, index: pg_sys::Relation, leaf: Buffer) -> usize {
        // SAFETY: each offset is one of the page's.
        unsafe {
            let page = page_of(leaf);
            let (mut low, mut high) = (page.offsets().start, page.offsets().end);
            while low < high {
                let middle = (low + high) / 2;
                if self.compare(index, page, middle) == Greater {
                    low = middle + 1
                } else {
                    high = middle
                }
            }
            low
        }
    }
}

/// # Safety
/// The buffer stays locked while the result is used.
#[inline]
unsafe fn page_of<'a>(leaf: Buffer) -> LeafPage<'a> {
    // SAFETY: a buffer is a page long.
    LeafPage(unsafe { &*pg_sys::BufferGetPage(leaf).cast() })
}
