//! Tests that run inside a server under `cargo pgrx test`.

#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    use crate::index::{Spool, Timing};
    use crate::modify::{Batch, Load, Multi, Pages, Single, Target, Writer, WrittenRow};
    use crate::pg::executor::test_rows;
    use crate::pg::{InsertOptions, Slot, open};

    /// The example of the `modify` module.
    struct Tens(Batch);

    impl Writer for Tens {
        fn begin(target: &Target<'_>) -> Self {
            Self(Batch::new(target))
        }

        fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
            self.0.push(row);
            if self.0.len() == 10 {
                self.flush(target);
            }
        }

        fn flush(&mut self, target: &mut Target<'_>) {
            target.write_batch(&mut self.0);
        }
    }

    /// Loads 1 to 1,005, checks what the callback was told, and returns the flushes.
    fn load_with<W: Writer + 'static>() -> u64 {
        Spi::run("CREATE TABLE loaded (id int)").unwrap();
        let table = Spi::get_one("SELECT 'loaded'::regclass::oid").unwrap().unwrap();
        let mut told = Vec::new();
        let mut on_flush = |row: &mut WrittenRow<'_>| {
            assert_eq!(row.tid(), row.slot().tid());
            told.push(format!("({},{})", row.tid().block, row.tid().offset));
        };
        let totals = open::for_writing(table, |table| {
            let mut load = Load::begin::<W>(table, InsertOptions::current_command());
            test_rows::integers(table, 1..=1005, |row| {
                load.insert(table, row, Some(&mut on_flush))
            });
            load.end(table, Some(&mut on_flush))
        });
        let stored = Spi::get_one("SELECT array_agg(ctid::text ORDER BY id) FROM loaded");
        assert_eq!((totals.rows, stored), (1005, Ok(Some(told))));
        totals.flushes
    }

    #[pg_test]
    fn a_private_struct_of_another_layout_is_not_read() {
        assert_eq!(crate::pg::sys::private::check_layouts(), [true, false]);
    }

    /// As an apply worker or an index build would.
    #[pg_test]
    fn a_spool_needs_no_plan() {
        Spi::run("CREATE TABLE loaded (id int PRIMARY KEY); CREATE INDEX ON loaded ((id::text)); CREATE INDEX ON loaded USING hash (id)").unwrap();
        let table = Spi::get_one("SELECT 'loaded'::regclass::oid").unwrap().unwrap();
        let batched = open::for_writing(table, |table| {
            table.with_indexes(|indexes| {
                let mut spool = Spool::new(indexes, |_| Timing::Merged);
                test_rows::integers(table, 1..=1005, |row| {
                    spool.push_row(row);
                    table.insert_one(row, InsertOptions::current_command(), None);
                    spool.row_stored(row.tid());
                });
                spool.merge_rows(crate::index::Due::All, 1 << 20, &Default::default(), false, None);
                Vec::from_iter(spool.indexes().map(|(_, is_batched)| is_batched))
            })
        });
        assert_eq!(batched, [true, true, false]);
        Spi::run("SET enable_seqscan = off").unwrap();
        for found in ["id > 0", "id::text > ''", "id IN (SELECT generate_series(1, 1005))"] {
            assert_eq!(
                Spi::get_one(&format!("SELECT count(*) FROM loaded WHERE {found}")),
                Ok(Some(1005i64))
            );
        }
    }

    #[pg_test]
    fn single_never_buffers() {
        assert_eq!(load_with::<Single>(), 0);
    }

    #[pg_test]
    fn multi_flushes_each_thousand_rows() {
        assert_eq!(load_with::<Multi>(), 2);
    }

    #[pg_test]
    fn pages_flushes_once() {
        assert_eq!(load_with::<Pages>(), 1);
    }

    #[pg_test]
    fn another_writer_sets_its_own_pace() {
        assert_eq!(load_with::<Tens>(), 101);
    }
}
