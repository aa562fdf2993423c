//! B-trees that our code builds, against the server's of the very same table.

use std::thread::scope;
use std::time::Duration;

use harness::{Cluster, Outcome, Session};

use crate::fixtures::*;

/// Each page's hash, without its LSN, its checksum and its free space.
const PAGES: &str = "
    CREATE FUNCTION pages(index text) RETURNS SETOF text LANGUAGE sql AS $$
        SELECT block || ' ' || md5(substr(page, 11, lower - 10) || substr(page, upper + 1))
        FROM generate_series(0, pg_relation_size(index) / 8192 - 1) AS block, get_raw_page(index, block::int) AS page,
            page_header(page) ORDER BY block $$";

const ORDERS: &str = "CREATE TABLE t AS
    SELECT n AS id, hashint4(n) % 5000 AS k, md5(n::text) AS v FROM generate_series(1, 40000) AS n";
const SPILLING: &str = "SET LOCAL maintenance_work_mem = '1MB'";

/// Two sessions of one database. No table is covered in the first, so the server builds its indexes.
pub struct Builders {
    pub stock: Session,
    pub ours: Session,
}

impl Builders {
    pub fn new(cluster: &Cluster) -> Self {
        let (mut stock, mut ours) = (cluster.with_extension(), cluster.connect());
        stock.run(&format!(
            "CREATE EXTENSION pageinspect; CREATE EXTENSION IF NOT EXISTS amcheck; {PAGES}"
        ));
        ours.run(&format!("SET {ALL}"));
        Self { stock, ours }
    }

    /// Runs `sql` on each side and rolls it back. The index `i` must have the same pages, or else the same
    /// error. Returns that, and these columns of what our side has added to the history.
    #[track_caller]
    pub fn same(&mut self, sql: &str, columns: &str) -> (Outcome, Vec<String>) {
        // The server's rewrite may leave empty pages at the table's end, so only the index's are counted.
        let script = format!(
            "BEGIN; {sql}; SELECT pages('i'); SELECT relpages * (relkind = 'i')::int, reltuples FROM pg_class WHERE relname IN ('i', 't') ORDER BY relname, relnamespace;
             SELECT indcheckxmin, indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass"
        );
        let last = self.ours.number("SELECT coalesce(max(id), 0) FROM bulkheap.history");
        let [stock, ours] = [&mut self.stock, &mut self.ours].map(|session| {
            let mut outcome = session.outcome(&script);
            session.run("ROLLBACK");
            // Whether a worker or the leader meets an error is a matter of timing.
            if let Err(failure) = &mut outcome.result {
                failure.context.take_if(|context| context == "parallel worker");
            }
            outcome
        });
        assert!(
            stock == ours,
            "{sql}\nstock: {:.1500}\nours:  {:.1500}",
            format!("{stock:?}"),
            format!("{ours:?}")
        );
        (
            ours,
            self.ours.run(&format!(
                "SELECT {columns} FROM bulkheap.history WHERE id > {last} ORDER BY id"
            )),
        )
    }

    /// For one build that succeeds, and is ours.
    #[track_caller]
    pub fn builds(&mut self, sql: &str) {
        let (outcome, history) = self.same(sql, "built_indexes");
        assert!(
            outcome.result.is_ok() && history == ["1"],
            "{sql}: {history:?} {:?}",
            outcome.result.err()
        );
    }

    #[track_caller]
    fn fails(&mut self, sql: &str, code: &str) {
        let (outcome, history) = self.same(sql, "writer, outcome");
        assert_eq!(outcome.result.expect_err(sql).code, code);
        assert_eq!(history, ["pages|failed"], "{sql}");
    }
}

#[test]
fn every_command_that_builds_gets_stocks_pages() {
    let cluster = Cluster::preloaded(&[]);
    let sides = &mut Builders::new(&cluster);
    sides.stock.run(ORDERS);
    for (sql, command) in [
        ("CREATE INDEX i ON t (k)", "CREATE INDEX"),
        ("ALTER TABLE t ADD CONSTRAINT i PRIMARY KEY (id)", "CREATE INDEX"),
        ("ALTER TABLE t ADD CONSTRAINT i UNIQUE (v) DEFERRABLE", "CREATE INDEX"),
        ("ALTER TABLE t ADD CONSTRAINT i EXCLUDE (v WITH =)", "CREATE INDEX"),
    ] {
        let history = sides
            .same(sql, "command, table_name, rows, writer, built_indexes, pages > 9, outcome")
            .1;
        assert_eq!(history, [format!("{command}|t|40000|pages|1|t|rolled back")]);
    }
    sides.stock.run(
        "CREATE UNIQUE INDEX i ON t (v); CREATE SCHEMA other; CREATE MATERIALIZED VIEW other.view AS SELECT n % 99 AS k, md5(n::text) AS v FROM generate_series(1, 40000) AS n;
         CREATE INDEX i ON other.view (k)",
    );
    for (sql, row) in [
        ("REINDEX INDEX i", "REINDEX|1"),
        ("REINDEX TABLE t", "REINDEX|1"),
        ("CLUSTER t USING i", "REINDEX|1"),
        ("ALTER TABLE t ALTER k TYPE bigint", "ALTER TABLE|1"),
        ("ALTER TABLE t SET UNLOGGED", "ALTER TABLE|1"),
        (
            "SET LOCAL search_path = other, public; REFRESH MATERIALIZED VIEW view",
            "REFRESH MATERIALIZED VIEW|1",
        ),
    ] {
        assert_eq!(sides.same(sql, "command, built_indexes").1, [row], "{sql}");
    }
    let load = "TRUNCATE t; EXPLAIN (ANALYZE) INSERT INTO t SELECT n, n, md5(n::text) FROM generate_series(1, 200000) AS n";
    assert!(sides.ours.run(load).iter().any(|line| line.trim() == "Built Indexes: 1"));
    sides.ours.run("CREATE INDEX ON t (k)");
    assert_eq!(
        sides.ours.text("SELECT command, built_indexes FROM bulkheap.last_load"),
        "INSERT|1"
    );
    sides.ours.check_integrity("t");

    sides
        .stock
        .run("CREATE TEMP TABLE own USING bulkheap AS TABLE other.view; CREATE INDEX ON own (v)");
    assert_eq!(
        sides.stock.run("SELECT built_indexes FROM bulkheap.history WHERE table_name = 'own'"),
        ["0", "1"]
    );
    sides.stock.check_integrity("own");
}

#[test]
fn the_server_keeps_the_rest() {
    let cluster = Cluster::preloaded(&[]);
    let sides = &mut Builders::new(&cluster);
    sides.stock.run(&format!("{ORDERS}; CREATE TABLE small AS TABLE t LIMIT 1000"));
    for (sql, reasons) in [
        (
            "SET LOCAL bulkheap.build_indexes = off; CREATE INDEX i ON t (k)",
            &["bulkheap.build_indexes is off"][..],
        ),
        ("SET LOCAL bulkheap.enabled = off; CREATE INDEX i ON t (k)", &["bulkheap.enabled is off"]),
        (
            "CREATE INDEX i ON t (k, (ARRAY[id]))",
            &["an index has a key whose order bulkheap cannot guess: i"],
        ),
        (
            &format!("{}; CREATE INDEX i ON t (k)", distributed("t")),
            &["another extension keeps the table's rows: i"],
        ),
        (
            "CREATE TABLE whole (); ALTER TABLE t INHERIT whole; CREATE INDEX i ON t (k)",
            &["a table inherits or is inherited from, so another extension could keep its rows: i"],
        ),
        ("CREATE INDEX i ON small (k)", &[]),
        ("CREATE INDEX ON t USING hash (k); CREATE INDEX i ON small (k)", &[]),
    ] {
        assert_eq!(sides.same(sql, "reason").1, reasons);
    }
    let count = "SELECT count(*) FROM bulkheap.history";
    let before = sides.ours.number(count);
    for sql in [
        "CREATE INDEX CONCURRENTLY ON t (k)",
        "REINDEX TABLE CONCURRENTLY t",
        "REINDEX TABLE pg_proc",
    ] {
        sides.ours.run(sql);
    }
    assert_eq!(sides.ours.number(count), before);
    sides.ours.check_integrity("t");
}

#[test]
fn errors_are_stocks() {
    let cluster = Cluster::preloaded(&[]);
    let sides = &mut Builders::new(&cluster);
    sides.stock.run(&format!(
        "{NOISE}; {ORDERS}; INSERT INTO t VALUES (7, NULL, md5('7')), (0, NULL, noise(1, 3000)), (-1, 1, noise(2, 9000));
         CREATE ROLE owner; GRANT ALL ON SCHEMA public TO owner; ALTER TABLE t OWNER TO owner"
    ));
    for setting in ["SELECT", SPILLING, "ALTER TABLE t SET (parallel_workers = 2)"] {
        for (sql, code) in [
            ("CREATE UNIQUE INDEX i ON t (id)", "23505"),
            ("CREATE UNIQUE INDEX i ON t (v DESC) INCLUDE (id) WHERE id > 0", "23505"),
            (
                "ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE UNIQUE INDEX i ON t (id)",
                "23505",
            ),
            ("CREATE INDEX i ON t (v) WHERE id >= 0", "54000"),
            ("CREATE INDEX i ON t (v)", "54000"),
            ("CREATE INDEX i ON t ((1 / (id - 39000)))", "22012"),
        ] {
            sides.fails(&format!("{setting}; {sql}"), code);
        }
        sides.builds(&format!(
            "{setting}; CREATE UNIQUE INDEX i ON t (k, nullif(id, 0), (nullif(id, 7)))"
        ));
    }
    sides.fails("CREATE UNIQUE INDEX i ON t (round(id, (k IS NULL)::int)) WHERE id = 7", "23505");
    if sides.stock.major_version() >= 15 {
        sides.fails("CREATE UNIQUE INDEX i ON t (k) NULLS NOT DISTINCT WHERE k IS NULL", "23505");
    }
}

#[test]
fn dead_rows_get_entries_and_are_no_duplicates() {
    let cluster = Cluster::preloaded(&[]);
    let sides = &mut Builders::new(&cluster);
    sides.stock.run(&format!("{ORDERS}; DELETE FROM t WHERE id % 3 = 0"));
    sides.stock.run("VACUUM t");
    let mut reader = cluster.connect();
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM t");
    (0..2).for_each(|_| _ = sides.stock.run("UPDATE t SET k = k + 1 WHERE id % 5 < 2"));
    for setting in ["SELECT", SPILLING, "ALTER TABLE t SET (parallel_workers = 2)"] {
        for index in ["UNIQUE INDEX i ON t (id)", "UNIQUE INDEX i ON t (v)", "INDEX i ON t (k)"] {
            sides.builds(&format!("{setting}; CREATE {index}"));
        }
    }
    sides.ours.run("CREATE INDEX i ON t (k)");
    assert_eq!(
        sides.ours.text("SELECT indcheckxmin FROM pg_index WHERE indexrelid = 'i'::regclass"),
        "t"
    );
}

#[test]
fn it_spills_no_more_than_stock_and_to_the_servers_files() {
    let cluster =
        Cluster::preloaded(&["log_temp_files = 0", "max_parallel_maintenance_workers = 0"]);
    let sides = &mut Builders::new(&cluster);
    sides.stock.run(
        "CREATE TABLE t AS SELECT hashint8(n)::int8 AS k, md5(n::text) AS v, NULL::uuid AS u FROM generate_series(1, 200000) AS n",
    );
    let space = cluster.directory().join("space");
    sides
        .stock
        .run(&format!("COPY (SELECT) TO PROGRAM 'cat > /dev/null; mkdir {}'", space.display()));
    sides.stock.run(&format!("CREATE TABLESPACE space LOCATION '{}'", space.display()));
    let spill = |session: &mut Session, column| {
        let start = cluster.log().len();
        session.run(&format!(
            "BEGIN; {SPILLING}; SET LOCAL temp_tablespaces = space;
             CREATE INDEX ON t ({column}); ROLLBACK"
        ));
        let log = cluster.log().split_off(start);
        let line =
            log.lines().find(|line| line.contains("temporary file: path \"pg_tblspc")).expect(&log);
        line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()
    };
    for column in ["k", "v", "u"] {
        assert!(spill(&mut sides.ours, column) <= spill(&mut sides.stock, column), "{column}");
        let history = sides
            .same(&format!("{SPILLING}; CREATE INDEX i ON t ({column})"), "peak_memory / 1000")
            .1;
        assert_eq!(history, ["1048"]);
    }
    sides.fails(
        &format!("{SPILLING}; SET LOCAL temp_file_limit = '1MB'; CREATE INDEX i ON t (v)"),
        "53400",
    );
    sides.builds("SET LOCAL temp_file_limit = 0; CREATE INDEX i ON t (v)");
    assert_eq!(sides.ours.number("SELECT count(*) FROM pg_ls_tmpdir()"), 0);
}

#[test]
fn the_servers_settings_bound_its_workers_and_threads() {
    let cluster =
        Cluster::preloaded(&["min_parallel_table_scan_size = 8", "maintenance_work_mem = 256MB"]);
    let sides = &mut Builders::new(&cluster);
    sides.stock.run(&format!("{ORDERS}; CREATE FUNCTION unsafe(text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1; END'"));
    for (setting, helpers) in [
        ("SET LOCAL max_parallel_maintenance_workers = 3", "3"),
        ("SET LOCAL max_parallel_maintenance_workers = 0", "0"),
        ("SET LOCAL max_parallel_workers = 1", "1"),
        ("SET LOCAL max_parallel_workers = 0", "0"),
        ("SET LOCAL min_parallel_table_scan_size = '1GB'", "0"),
        ("ALTER TABLE t SET (parallel_workers = 1)", "1"),
    ] {
        // No worker may run the function, so threads sort.
        for key in ["v", "unsafe(v)"] {
            assert_eq!(
                sides.same(&format!("{setting}; CREATE INDEX i ON t ({key})"), "workers").1,
                [helpers],
                "{setting}"
            );
        }
    }
    assert_eq!(sides.ours.number("SELECT count(*) FROM pg_locks WHERE locktype = 'userlock'"), 0);
}

#[test]
fn it_shows_its_progress_and_stops_at_any_moment() {
    let cluster = Cluster::preloaded(&[ALL, "min_parallel_table_scan_size = 8"]);
    let mut watcher = cluster.with_extension();
    watcher.run("CREATE TABLE t AS SELECT md5(n::text) AS v FROM generate_series(1, 200000) AS n");
    for (phase, stop, setting) in [
        ("scanning table' AND blocks_done > '0", "cancel", "SELECT"),
        (
            "sorting live tuples' AND tuples_total = '200000",
            "terminate",
            "SET maintenance_work_mem = '30MB'",
        ),
        ("sorting live tuples", "cancel", "SET maintenance_work_mem = '30MB'"),
        ("loading tuples in tree' AND tuples_done > '0", "terminate", SPILLING),
        ("loading tuples in tree", "cancel", "SELECT"),
    ] {
        let mut session = cluster.connect();
        let pid = session.pid();
        scope(|threads| {
            let builder = threads.spawn(|| {
                loop {
                    let outcome = session
                        .outcome(&format!("BEGIN; {setting}; CREATE INDEX ON t (v); ROLLBACK"));
                    if let Err(failure) = outcome.result {
                        return failure.code;
                    }
                }
            });
            let signal = format!(
                "SELECT pg_{stop}_backend(pid) FROM pg_stat_progress_create_index WHERE pid = {pid} AND phase = 'building index: {phase}'"
            );
            for attempt in 0.. {
                assert!(attempt < 100_000, "{phase} was never seen");
                watcher.run(&signal);
                std::thread::sleep(Duration::from_micros(500));
                if builder.is_finished() {
                    break;
                }
            }
            assert!(["57014", "57P01", ""].contains(&builder.join().unwrap().as_str()));
        });
    }
    watcher.wait_for("NOT EXISTS (TABLE pg_stat_progress_create_index)");
    watcher.wait_for("NOT EXISTS (SELECT FROM pg_ls_tmpdir())");
}

#[test]
fn its_pages_survive_a_crash_and_reach_a_standby() {
    let script = format!(
        "{ORDERS}; CREATE UNLOGGED TABLE unlogged AS TABLE t; CHECKPOINT; CREATE INDEX ON unlogged (v);
         CREATE INDEX ON t (v); CREATE UNIQUE INDEX ON t (id); CREATE INDEX ON t (k); INSERT INTO t VALUES (0, 0, '')"
    );
    for settings in
        [&["wal_level = minimal", "max_wal_senders = 0"][..], &["wal_consistency_checking = all"]]
    {
        let mut cluster = Cluster::start(settings);
        let standby = (settings.len() == 1).then(|| cluster.standby());
        let mut session = cluster.with_extension();
        session
            .run(&format!("LOAD 'bulkheap'; SET {ALL}; SET bulkheap.log_min_rows = 0; {script}"));
        assert_eq!(cluster.log().matches("bulkheap: command=\"CREATE INDEX\"").count(), 4);
        session.check_integrity("t");
        if let Some(standby) = standby {
            let mut replica = standby.connect();
            catch_up(&mut session, &mut replica);
            let check = "SELECT bt_index_check(indexrelid, true) FROM pg_index WHERE indrelid = 't'::regclass";
            assert_eq!(replica.run(check).len(), 3);
        }
        cluster.crash_and_recover();
        let mut session = cluster.connect();
        session.run("INSERT INTO unlogged TABLE t LIMIT 9");
        ["t", "unlogged"].iter().for_each(|table| session.check_integrity(table));
    }
}
