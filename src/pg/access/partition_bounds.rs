//! Finding the partition of a key, with no executor state and no lock on any partition.
//!
//! This stands in for `get_partition_for_tuple`. It keeps the search of the bounds for each
//! strategy, and the default partition. It needs no steps for nulls or key expressions, which a
//! unique index's key cannot bring. It leaves out the cache of the last partition, which only saves
//! time, and the recheck of a default partition's bounds: a wrong partition just lacks the key.

use pgrx::pg_sys::{self, Datum, Oid};

use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Relation, catalog};

const MAX_KEYS: usize = pg_sys::PARTITION_MAX_KEYS as usize;

impl Relation<'_> {
    /// Those directly below it.
    pub(crate) fn partition_count(self) -> usize {
        // SAFETY: a partitioned table has a description.
        let count = || unsafe { (*pg_sys::RelationGetPartitionDesc(self.as_ptr(), true)).nparts };
        if self.is_partitioned() { count() as usize } else { 0 }
    }
    /// Those directly below a partitioned table, in a query's order. `None` while any is being detached.
    pub(super) fn partitions(self, visit: impl FnMut(Oid)) -> Option<()> {
        assert!(self.is_partitioned());
        // SAFETY: it has a description, which is read before any invalidation can be.
        unsafe {
            let all = Some(&*pg_sys::RelationGetPartitionDesc(self.as_ptr(), false))
                .filter(|it| !it.detached_exist)?;
            (0..all.nparts as usize).map(|number| *all.oids.add(number)).for_each(visit);
        }
        Some(())
    }

    /// Whether `is_fit` accepts each part of a partitioned table's key, given its attribute number, its operator
    /// family and its collation. An expression's number is 0.
    pub(super) fn has_partition_key(self, is_fit: impl Fn(i16, Oid, Oid) -> bool) -> bool {
        assert!(self.is_partitioned());
        // SAFETY: its key has an entry in each array for each part, and lasts while the table is open.
        unsafe {
            let key = &*guarded(|| raw::RelationGetPartitionKey(self.as_ptr()))
                .cast::<raw::PartitionKeyData>();
            (0..key.partnatts as usize).all(|n| {
                is_fit(*key.partattrs.add(n), *key.partopfamily.add(n), *key.partcollation.add(n))
            })
        }
    }

    /// The column of its partition key, from 0, if that is one column, which is passed by value and
    /// compared by a built-in function.
    pub(crate) fn partition_key_by_value(self) -> Option<usize> {
        // SAFETY: a key has at least one part, and is null for other tables. An expression's number is 0.
        let (parts, number, function) = unsafe {
            let key = guarded(|| raw::RelationGetPartitionKey(self.as_ptr()))
                .cast::<raw::PartitionKeyData>()
                .as_ref()?;
            (key.partnatts, *key.partattrs as usize, (*key.partsupfunc).fn_oid)
        };
        let column =
            number.checked_sub(1).filter(|_| parts == 1 && catalog::is_built_in(function))?;
        self.columns().get(column)?.attbyval.then_some(column)
    }
    /// `value_of` gives the value of a column, by its attribute number. `None` if there is no such
    /// partition, or while any is being detached, which only a query's snapshot can judge.
    ///
    /// # Safety
    /// The table is partitioned, and each value is fit for its column's comparison or hash function.
    pub(super) unsafe fn partition_for(
        self,
        value_of: impl Fn(i16) -> Option<Datum>,
    ) -> Option<Oid> {
        // SAFETY: a key has an entry in each array for each of its parts. The descriptions are
        // used before any invalidation can be read.
        unsafe {
            let key = &*guarded(|| raw::RelationGetPartitionKey(self.as_ptr()))
                .cast::<raw::PartitionKeyData>();
            let mut values = [Datum::null(); MAX_KEYS];
            for (n, value) in values[..key.partnatts as usize].iter_mut().enumerate() {
                *value = value_of(*key.partattrs.add(n))?;
            }
            let description = &*pg_sys::RelationGetPartitionDesc(self.as_ptr(), false);
            let bounds = description.boundinfo.as_mut().filter(|_| !description.detached_exist)?;
            let (count, functions, collations) =
                (key.partnatts.into(), key.partsupfunc, key.partcollation);
            let (values, is_equal) = (values.as_mut_ptr(), &mut false);
            let bound = match key.strategy as u8 {
                b'h' => {
                    let nulls = &mut [false; MAX_KEYS];
                    let hash = pg_sys::compute_partition_hash_value(
                        count,
                        functions,
                        collations,
                        values,
                        nulls.as_mut_ptr(),
                    );
                    Some((hash % bounds.nindexes as u64) as i32)
                }
                b'l' => {
                    let bound = pg_sys::partition_list_bsearch(
                        functions, collations, bounds, *values, is_equal,
                    );
                    is_equal.then_some(bound)
                }
                _ => Some(
                    1 + pg_sys::partition_range_datum_bsearch(
                        functions, collations, bounds, count, values, is_equal,
                    ),
                ),
            };
            let number = bound.map(|bound| *bounds.indexes.offset(bound as isize));
            let number = number.filter(|&number| number >= 0).unwrap_or(bounds.default_index);
            Some(*description.oids.add(usize::try_from(number).ok()?))
        }
    }
}
