//! Checking a table through amcheck, which by itself takes only plain heap.

use pgrx::PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE;

use super::held;

use crate::btree::{HeapTid, IndexTuple, LeafPage, Opaque};
use crate::exec::pending;
use crate::memory;
use crate::pg::access::amcheck::{Amcheck, Damage};
use crate::pg::catalog::partitions;
use crate::pg::intercept::relcache;
use crate::pg::sys::elog;
use crate::pg::{Error, Oid, Relation, open};

/// For a table, a materialized view or a whole partition tree.
pub fn verify(table: Oid) -> Vec<Damage> {
    let amcheck = Amcheck::find();
    let damage = open::for_reading(table, |named| {
        if named.is_partitioned() {
            let check = |leaf: Relation<'_>| leaf.is_stored_table().then(|| check(&amcheck, leaf));
            let leaves = partitions::leaves_of(named).into_iter();
            leaves.filter_map(|leaf| open::for_reading(leaf.oid, check)?).flatten().collect()
        } else if named.is_stored_table() {
            check(&amcheck, named)
        } else {
            let message = [b"cannot verify \"", &named.name().0[..], b"\""].concat();
            Error::new(ERRCODE_WRONG_OBJECT_TYPE, &message)
                .detail("Only tables and materialized views can be verified.")
                .raise()
        }
    });
    damage.unwrap_or_else(|| elog::raise_missing_relation(table))
}

/// Nothing is read through a damaged relation, since that could crash the backend.
fn check(amcheck: &Amcheck, table: Relation<'_>) -> Vec<Damage> {
    pending::before_scan(table.oid());
    held::before_access(table);
    let toast = table
        .toast_table()
        .and_then(|toast| open::for_reading(toast, |toast| check(amcheck, toast)));
    let mut damage = toast.unwrap_or_default();
    let own =
        relcache::listed_as_heap(table, || amcheck.check_heap(table.oid(), damage.is_empty()));
    damage.extend(own);
    if damage.is_empty() {
        let indexes = table.valid_btrees();
        indexes.iter().for_each(|&index| amcheck.check_btree(index));
        if table.has_readable_file() {
            damage = lost_pages(table, &indexes);
        }
    }
    damage
}

/// The pages that a B-tree points into, and that are zeros or beyond the file's end. amcheck passes
/// both. A page is filled before it gets an entry, and our lock keeps VACUUM from cutting it off.
fn lost_pages(table: Relation<'_>, indexes: &[Oid]) -> Vec<Damage> {
    let (mut is_used, mut last) = (memory::bits(false, table.block_count() as usize), None);
    let mut read_entries = |_, page: &_| {
        let leaf = Opaque::of(page).is_live_leaf().then_some(LeafPage(page));
        let tuples = leaf.into_iter().flat_map(|leaf| leaf.offsets().map(move |at| leaf.tuple(at)));
        for block in tuples.flat_map(IndexTuple::heap_tids).map(HeapTid::block) {
            last = last.max(Some(block));
            is_used.get_mut(block as usize).into_iter().for_each(|mut bit| *bit = true);
        }
    };
    for &index in indexes {
        open::for_reading(index, |index| {
            index.read_pages(0..index.block_count(), &mut read_entries)
        });
    }
    let damage = |block: u32, fault: &str| Damage {
        table: table.oid(),
        block: Some(block.into()),
        offset: None,
        column: None,
        message: Some(format!("an index has entries for this page, which is {fault}")),
    };
    let mut lost = Vec::new();
    table.read_pages(is_used.iter_ones().map(|block| block as u32), |block, page| {
        lost.extend(page.iter().all(|&byte| byte == 0).then(|| damage(block, "all zeros")));
    });
    let beyond = last.filter(|&last| last >= table.block_count());
    lost.extend(beyond.map(|block| damage(block, "beyond the end of the file")));
    lost
}
