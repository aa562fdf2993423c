//! Looking for one key after another in a B-tree, with no scan.
//!
//! This stands in for `_bt_first` and `_bt_readpage` on an equality key. It keeps their skipping of entries
//! that are marked dead. It starts on the last key's leaf for as long as keys keep falling there, since
//! input is often clustered. Otherwise it guesses its way down, and the index's own comparisons prove the
//! place. It needs no preprocessing of keys, as each column has just one. It takes no predicate lock, and
//! marks no entry dead: the caller scans where either matters.

use std::cmp::Ordering::{self, Equal, Less};
use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Oid};

use crate::btree::{Guess, IndexTuple, KeyFormat, LeafPage, Opaque};
use crate::pg::access::descent::{BT_READ, Path, Place, Questions, page_of};
use crate::pg::access::key_order::{Comparator, KeyOrder, bytes_of};
use crate::pg::access::nbtree;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Tid, version};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    /// The caller has accepted the row of one.
    Accepted,
    /// The caller has refused the rows of so many, which are all that have it.
    Refused(u32),
    /// It takes a scan to tell.
    Unsure,
}

/// For one index, which need not stay open.
pub struct KeySearch {
    key: *mut raw::BTScanInsertData,
    /// `None` if no guess could be made at the order of its values.
    format: Option<KeyFormat>,
    pub path: Path,
}

impl KeySearch {
    /// It looks for as many of the first key columns as there are comparisons. Each is compared by the function
    /// given for it, or else by the index's own.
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
            (*key).keysz = 0;

            let format = Some(KeyOrder::of(index).format).filter(KeyFormat::is_guessable);
            let mut search = Self { key, format, path: Path::default() };
            for (column, function) in
                (0..(*(*index).rd_index).indnkeyatts as usize).zip(comparisons)
            {
                (*key).keysz += 1;
                let own = &raw mut (*search.column(column)).sk_func;
                if let Some(function) = function.filter(|&it| it != (*own).fn_oid) {
                    pg_sys::fmgr_info(function, own);
                    // The values are of another type. An integer's datum is the same at any width.
                    search.format.take_if(|it| !matches!(it.0[column].guess, Guess::Signed));
                }
            }
            search
        }
    }

    fn column(&self, number: usize) -> *mut pg_sys::ScanKeyData {
        // The server allocates only as many as the index has.
        let columns = std::mem::offset_of!(raw::BTScanInsertData, scankeys);
        self.key.wrapping_byte_add(columns).cast::<pg_sys::ScanKeyData>().wrapping_add(number)
    }

    /// Offers up to `tries` rows with the key, until one is accepted. Their leaf is
    /// locked meanwhile, so VACUUM cannot free their places. It is released on return.
    ///
    /// # Safety
    /// The relations are the search's, and open. There is a value for each comparison, and none is
    /// null.
    #[inline]
    pub unsafe fn find(
        &mut self,
        index: pg_sys::Relation,
        table: pg_sys::Relation,
        values: &[Datum],
        tries: u32,
        mut accepts: impl FnMut(Tid) -> bool,
    ) -> Found {
        // SAFETY: the key has an entry for each column, and the leaf is read under its lock.
        unsafe {
            let Some(Place { leaf, first, may_have_key }) = self.lock_leaf(index, table, values)
            else {
                return Found::Refused(0);
            };
            let page = page_of(leaf);
            let compare = |offset| compare(self.key, index, page, offset);
            let mut entries = (first..page.offsets().end).filter(|&offset| !page.is_dead(offset));
            let mut refused = 0;
            let found = 'search: loop {
                match entries.next().filter(|_| may_have_key) {
                    Some(offset) if compare(offset) == Equal => {
                        for row in page.tuple(offset).heap_tids() {
                            if refused == tries {
                                break 'search Found::Unsure;
                            } else if accepts(Tid { block: row.block(), offset: row.offset() }) {
                                break 'search Found::Accepted;
                            }
                            refused += 1;
                        }
                    }
                    None if may_have_key && page.high_key().is_some() && compare(1) != Less => {
                        break Found::Unsure;
                    }
                    _ => break Found::Refused(refused),
                }
            };
            guarded(|| raw::_bt_relbuf(index, leaf));
            found
        }
    }

    /// Visits the rows that have the key, in the index's order, until `visit` returns false. Their leaf is locked
    /// meanwhile. Returns how many it has visited.
    ///
    /// # Safety
    /// As for [`Self::find`].
    #[inline]
    pub unsafe fn find_all(
        &mut self,
        index: pg_sys::Relation,
        table: pg_sys::Relation,
        values: &[Datum],
        mut visit: impl FnMut(Tid) -> bool,
    ) -> usize {
        // SAFETY: each leaf is read under its lock. Entries only ever move right, and a deleted page keeps its link.
        unsafe {
            let Some(Place { mut leaf, first, may_have_key }) =
                self.lock_leaf(index, table, values)
            else {
                return 0;
            };
            let (mut first, mut count) = (Some(first), 0);
            loop {
                let page = page_of(leaf);
                let order = |offset| compare(self.key, index, page, offset);
                let is_complete = !may_have_key
                    || (page.level().is_some() && {
                        let start = first.take().unwrap_or(page.offsets().start);
                        let has_ended =
                            (start..page.offsets().end).any(|offset| match order(offset) {
                                Equal if !page.is_dead(offset) => {
                                    !page.tuple(offset).heap_tids().all(|row| {
                                        count += 1;
                                        visit(Tid { block: row.block(), offset: row.offset() })
                                    })
                                }
                                order => order == Less,
                            });
                        has_ended || page.high_key().is_none() || order(1) == Less
                    });
                let next = Opaque::of(page.0).next;
                guarded(|| raw::_bt_relbuf(index, leaf));
                if is_complete || next == 0 {
                    return count;
                }
                pgrx::check_for_interrupts!();
                leaf = guarded(|| raw::_bt_getbuf(index, next, BT_READ));
            }
        }
    }

    /// Pins and locks the first leaf that could have the key, and finds its first entry that is not below
    /// that. `None` for an index with no page.
    ///
    /// # Safety
    /// As for [`Self::find`].
    #[inline]
    unsafe fn lock_leaf(
        &mut self,
        index: pg_sys::Relation,
        table: pg_sys::Relation,
        values: &[Datum],
    ) -> Option<Place> {
        let key = self.key;
        // SAFETY: each page is read under its lock, and each value is of its field's kind.
        unsafe {
            assert!(values.len() == (*key).keysz as usize);
            for (column, &value) in values.iter().enumerate() {
                let key = &mut *self.column(column);
                (key.sk_argument, key.sk_flags) =
                    (value, key.sk_flags & !(pg_sys::SK_ISNULL as c_int));
                if let Some(field) = self.format.as_ref().map(|it| &it.0[column]) {
                    Comparator(&raw mut key.sk_func, key.sk_collation)
                        .learn(field, bytes_of(field, &value));
                }
            }
            let seems_below = self.format.as_ref().map(|format| {
                move |other: IndexTuple<'_>| {
                    let ours = format
                        .0
                        .iter()
                        .zip(values)
                        .map(|(field, value)| Some(bytes_of(field, value)));
                    other.precedes(format.guess(ours, other), None)
                }
            });
            let compare = |page: LeafPage<'_>, offset| compare(key, index, page, offset);
            self.path.find_place(
                (index, table),
                BT_READ,
                Questions { seems_below, compare },
                || {
                    let mut leaf = 0;
                    guarded(|| {
                        raw::_bt_freestack(version::search_btree(
                            index, table, key, &mut leaf, BT_READ,
                        ))
                    });
                    leaf
                },
            )
        }
    }
}

/// # Safety
/// The key has its values. The page is a locked one of the index, and has this offset.
#[inline]
unsafe fn compare(
    key: *mut raw::BTScanInsertData,
    index: pg_sys::Relation,
    page: LeafPage<'_>,
    offset: usize,
) -> Ordering {
    let page = page.0.as_ptr().cast_mut().cast();
    // SAFETY: it only reads the page.
    unsafe { guarded(|| raw::_bt_compare(index, key, page, offset as u16)) }.cmp(&0)
}
