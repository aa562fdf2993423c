//! Looking for one key after another in a B-tree, with no scan.
//!
//! A scan prepares its keys and descends anew for each. Input is often clustered, so this starts
//! on the last key's leaf for as long as keys keep falling there.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Buffer, Datum};

use crate::btree::{LeafPage, Opaque};
use crate::pg::Tid;
use crate::pg::access::nbtree::Btree;
use crate::pg::storage::wal;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::version;

const BT_READ: c_int = pg_sys::BUFFER_LOCK_SHARE as c_int;

pub enum Found<T> {
    Nothing,
    /// What the caller has made of the first entry with the key.
    Entry(T),
    /// It takes a scan to tell.
    Unsure,
}

pub struct KeySearch<'q> {
    tree: Btree<'q>,
    key: *mut raw::BTScanInsertData,
    /// No page is recycled while the query that has seen it keeps its snapshot.
    last_leaf: u32,
    is_clustered: bool,
}

impl<'q> KeySearch<'q> {
    /// # Safety
    /// The current memory context outlasts it, as a snapshot does.
    pub unsafe fn new(tree: Btree<'q>) -> Self {
        let index = tree.index.relation;
        // SAFETY: with no tuple, the key is set up for every column and claims none.
        let key = unsafe {
            guarded(|| {
                let key = raw::_bt_mkscankey(index, null_mut());
                raw::_bt_metaversion(index, &raw mut (*key).flags[0], &raw mut (*key).flags[1]);
                (*key).keysz = tree.options.key_columns as c_int;
                key
            })
        };
        Self { tree, key, last_leaf: pg_sys::InvalidBlockNumber, is_clustered: false }
    }

    /// `look` gets a row's place, while VACUUM cannot free that.
    ///
    /// # Safety
    /// There is a value for each key column, and none is null.
    #[inline]
    pub unsafe fn find<T>(&mut self, values: &[Datum], look: impl FnOnce(Tid) -> T) -> Found<T> {
        let index = self.tree.index.relation;
        // SAFETY: the caller's. The key has an entry for each column.
        unsafe {
            for (column, &value) in values.iter().enumerate() {
                let key =
                    &mut *(&raw mut (*self.key).scankeys).cast::<pg_sys::ScanKeyData>().add(column);
                (key.sk_argument, key.sk_flags) =
                    (value, key.sk_flags & !(pg_sys::SK_ISNULL as c_int));
            }
            let (leaf, found) = guarded(|| {
                let leaf = self.lock_leaf();
                (leaf, leaf.map_or(Found::Nothing, |leaf| self.find_on(leaf)))
            });
            let found = match found {
                Found::Entry(tid) => Found::Entry(look(tid)),
                Found::Nothing => Found::Nothing,
                Found::Unsure => Found::Unsure,
            };
            leaf.inspect(|&leaf| guarded(|| raw::_bt_relbuf(index, leaf)));
            found
        }
    }

    /// # Safety
    /// Needs a guard. The page is locked, and has this offset.
    #[inline]
    unsafe fn compare(&self, page: LeafPage<'_>, offset: usize) -> Ordering {
        let page = page.0.as_ptr().cast_mut().cast();
        // SAFETY: the caller's.
        unsafe { raw::_bt_compare(self.tree.index.relation, self.key, page, offset as u16) }.cmp(&0)
    }

    /// The first leaf that could have the key. `None` for an index with no page.
    ///
    /// # Safety
    /// Needs a guard.
    #[inline]
    unsafe fn lock_leaf(&mut self) -> Option<Buffer> {
        let index = self.tree.index.relation;
        // SAFETY: each page is read under its lock.
        unsafe {
            if self.is_clustered {
                let leaf = raw::_bt_getbuf(index, self.last_leaf, BT_READ);
                let page = page_of(leaf);
                let is_its = Opaque::of(page.0).is_live_leaf()
                    && page
                        .offsets()
                        .next()
                        .is_some_and(|first| self.compare(page, first) == Greater)
                    && (page.high_key().is_none() || self.compare(page, 1) != Greater);
                if is_its {
                    return Some(leaf);
                }
                raw::_bt_relbuf(index, leaf);
            }
            let (table, mut leaf) = (self.tree.table.as_ptr(), 0);
            raw::_bt_freestack(version::search_btree(index, table, self.key, &mut leaf, BT_READ));
            let block = (leaf != 0).then(|| wal::BufferGetBlockNumber(leaf))?;
            self.is_clustered = std::mem::replace(&mut self.last_leaf, block) == block;
            Some(leaf)
        }
    }

    /// # Safety
    /// Needs a guard. The leaf is the key's, and locked.
    #[inline]
    unsafe fn find_on(&self, leaf: Buffer) -> Found<Tid> {
        // SAFETY: the caller's.
        unsafe {
            let page = page_of(leaf);
            let (mut low, mut high) = (page.offsets().start, page.offsets().end);
            while low < high {
                let middle = (low + high) / 2;
                if self.compare(page, middle) == Greater { low = middle + 1 } else { high = middle }
            }
            match (low..page.offsets().end).find(|&offset| !page.is_dead(offset)) {
                Some(offset) if self.compare(page, offset) == Equal => {
                    let row = page.tuple(offset).heap_tids().next();
                    row.map_or(Found::Unsure, |row| {
                        Found::Entry(Tid { block: row.block(), offset: row.offset() })
                    })
                }
                None if page.high_key().is_some() && self.compare(page, 1) != Less => Found::Unsure,
                _ => Found::Nothing,
            }
        }
    }
}

/// # Safety
/// The buffer stays locked while the result is used.
#[inline]
unsafe fn page_of<'a>(leaf: Buffer) -> LeafPage<'a> {
    // SAFETY: the caller's.
    LeafPage(unsafe { &*pg_sys::BufferGetPage(leaf).cast() })
}
