//! Tests of the public writer API, which run inside a server under `cargo pgrx test`.

#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    use crate::modify::{Batch, Load, Multi, Pages, Single, Target, Writer, WrittenRow};
    use crate::pg::executor::test_rows;
    use crate::pg::{InsertOptions, OpenRelation, Slot};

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
        let table = OpenRelation::for_writing(
            Spi::get_one("SELECT 'loaded'::regclass::oid").unwrap().unwrap(),
        );
        let mut told = Vec::new();
        let mut on_flush = |row: &mut WrittenRow<'_>| {
            assert_eq!(row.tid(), row.slot().tid());
            told.push(format!("({},{})", row.tid().block, row.tid().offset));
        };
        let mut load = Load::begin::<W>(table.get(), InsertOptions::current_command());
        test_rows::integers(table.get(), 1..=1005, |row| {
            load.insert(table.get(), row, Some(&mut on_flush))
        });
        let totals = load.end(table.get(), Some(&mut on_flush));

        table.close();
        let stored = Spi::get_one("SELECT array_agg(ctid::text ORDER BY id) FROM loaded");
        assert_eq!((totals.rows, stored), (1005, Ok(Some(told))));
        totals.flushes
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
