//! The same statements on stock PostgreSQL and with bulkheap.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::session::digest_query;
use crate::{Cluster, Failure, LastLoad, Outcome, Session};

/// One way of having bulkheap take part.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    /// Tables are USING bulkheap. If not, they are heap under `bulkheap.tables = 'all'`.
    pub by_access_method: bool,
    pub writer: &'static str,
    pub min_rows: Option<u32>,
}

impl Way {
    pub const USING: Self = Self { by_access_method: true, writer: "pages", min_rows: None };
    pub const ALL: Self = Self { by_access_method: false, writer: "pages", min_rows: Some(0) };
    pub const EVERY: [Self; 4] = [
        Self::USING,
        Self::ALL,
        Self { writer: "multi", min_rows: Some(0), ..Self::USING },
        Self { writer: "single", ..Self::ALL },
    ];

    /// The statements that make a session work this way.
    pub fn settings(self) -> String {
        let tables = match self.by_access_method {
            true => "SET default_table_access_method = bulkheap; SET bulkheap.tables = bulkheap",
            false => {
                "SET default_table_access_method = heap; LOAD 'bulkheap'; SET bulkheap.tables = 'all'"
            }
        };
        let min_rows = self.min_rows.map_or("DEFAULT".to_owned(), |rows| rows.to_string());
        format!(
            "{tables}; SET bulkheap.writer = {}; SET bulkheap.min_rows = {min_rows}",
            self.writer
        )
    }
}

/// Runs a test once for each of [`Way::EVERY`].
pub fn each_way(test: impl Fn(&mut Twin)) {
    let cluster = Cluster::start(&[]);
    Way::EVERY.into_iter().for_each(|way| test(&mut Twin::new(&cluster, way)));
}

/// Two new databases. The stock one has no extension, so its backend never loads the library.
pub struct Twin {
    pub stock: Session,
    pub ours: Session,
    pub way: Way,
    /// Of `ours`.
    pub database: String,
}

impl Twin {
    /// `cluster` must not preload the library.
    pub fn new(cluster: &Cluster, way: Way) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Relaxed);
        let [stock, database] = ["stock", "ours"].map(|side| format!("{side}_{number}"));
        let mut admin = cluster.connect();
        admin.run(&format!("CREATE DATABASE {stock}"));
        admin.run(&format!("CREATE DATABASE {database}"));
        admin.run("DO $$ BEGIN CREATE ROLE alice; EXCEPTION WHEN duplicate_object THEN END $$");
        cluster.connect_to(&database).run("CREATE EXTENSION bulkheap");
        let mut twin = Self {
            stock: cluster.connect_to(&stock),
            ours: cluster.connect_to(&database),
            way,
            database,
        };
        twin.ours.run(&way.settings());
        // A test that wants workers asks for them.
        twin.run("SET max_parallel_workers_per_gather = 0; GRANT ALL ON SCHEMA public TO alice");
        twin
    }

    /// Runs statements on both sides, which must not differ in anything that a client sees.
    #[track_caller]
    pub fn same(&mut self, sql: &str) -> Outcome {
        let (stock, ours) = (self.stock.outcome(sql), self.ours.outcome(sql));
        assert!(
            stock == ours,
            "{:?}\n{sql}\nstock: {:.2000}\nours:  {:.2000}",
            self.way,
            format!("{stock:?}"),
            format!("{ours:?}")
        );
        ours
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) -> Vec<String> {
        match self.same(sql).result {
            Ok((rows, _)) => rows,
            Err(failure) => panic!("{sql}\n{failure:#?}"),
        }
    }

    /// Runs a COPY FROM STDIN on both sides, with the same result and notices.
    #[track_caller]
    pub fn copy(&mut self, sql: &str, data: &[u8]) -> Result<u64, Box<Failure>> {
        let [stock, ours] = [&mut self.stock, &mut self.ours]
            .map(|session| (session.copy_in(sql, data), session.take_notices()));
        assert!(
            stock == ours,
            "{:?}\n{sql}\n{:.1000}\nstock: {:.2000}\nours:  {:.2000}",
            self.way,
            data.escape_ascii().to_string(),
            format!("{stock:?}"),
            format!("{ours:?}")
        );
        ours.0
    }

    /// Both sides must fail alike, with this SQLSTATE.
    #[track_caller]
    pub fn fails(&mut self, sql: &str, code: &str) -> Box<Failure> {
        let failure = self.same(sql).result.expect_err(sql);
        assert_eq!(failure.code, code, "{failure:#?}");
        failure
    }

    /// Runs a load of more than a page, which must use this way's writer.
    #[track_caller]
    pub fn load(&mut self, sql: &str) -> LastLoad {
        self.run(sql);
        self.was_batched()
    }

    #[track_caller]
    pub fn was_batched(&mut self) -> LastLoad {
        let load = self.ours.last_load();
        let did_its_work = match self.way.writer {
            "pages" => load.pages > 0,
            "multi" => load.flushes > 0,
            // What a batched load meets on its way is named in place of the setting.
            _ => ["bulkheap.writer", "a function ", "rows came"]
                .iter()
                .any(|it| load.reason.starts_with(it)),
        };
        assert!(
            load.writer == self.way.writer && did_its_work,
            "{:?} did not batch: {load:?}",
            self.way
        );
        load
    }

    /// Runs an UPDATE, an upsert or a MERGE, which must batch the entries of so many indexes.
    #[track_caller]
    pub fn changes(&mut self, sql: &str, indexes: i32) -> LastLoad {
        self.run(sql);
        let load = self.ours.last_load();
        let is_plain = load.reason.is_empty() || load.reason.contains("bulkheap.writer");
        assert!(
            load.writer == self.way.writer && load.batched_indexes == indexes && is_plain,
            "{:?}: {sql}\n{load:?}",
            self.way
        );
        load
    }

    /// Runs a load that must take the stock path, for a reason with these words in it.
    #[track_caller]
    pub fn falls_back(&mut self, sql: &str, reason: &str) {
        self.run(sql);
        let load = self.ours.last_load();
        assert!(
            load.writer == "single" && load.reason.contains(reason),
            "{:?}: {load:?}",
            self.way
        );
    }

    /// The table has the same rows on both sides, and ours passes amcheck.
    #[track_caller]
    pub fn same_rows(&mut self, table: &str) {
        self.run(&digest_query(table));
        self.ours.check_integrity(table);
    }

    /// Each size that a query returns is at most a tenth above stock's.
    #[track_caller]
    pub fn about_as_small(&mut self, sizes: &str, case: &str) {
        let [stock, ours] = [&mut self.stock, &mut self.ours].map(|side| {
            side.run(sizes).iter().map(|size| size.parse().unwrap()).collect::<Vec<u64>>()
        });
        assert!(
            !stock.is_empty()
                && stock.len() == ours.len()
                && stock.iter().zip(&ours).all(|(stock, ours)| ours * 10 <= stock * 11),
            "{case}: {ours:?} against {stock:?}"
        );
    }

    /// The same rows, in the same places, with the same bytes. A pointer to a TOAST value has
    /// OIDs in it, so of such rows only the length is compared.
    #[track_caller]
    pub fn same_pages(&mut self, table: &str) {
        // Some values can be stored and not shown.
        self.same(&digest_query(table));
        self.ours.check_integrity(table);
        self.run(&format!(
            "CREATE EXTENSION IF NOT EXISTS pageinspect;
             SELECT block, md5(string_agg(row(lp, lp_off, lp_len, t_ctid, t_infomask2, t_infomask & 15, t_hoff,
                 t_bits, CASE WHEN t_infomask & 4 = 0 THEN t_data END)::text, '' ORDER BY lp))
             FROM generate_series(0, pg_relation_size('{table}') / 8192 - 1) AS block,
                 heap_page_items(get_raw_page('{table}', block::int))
             GROUP BY block ORDER BY block"
        ));
    }
}
