//! `bulkheap.history`.

use harness::{Cluster, Session};

use crate::fixtures::*;

/// The loads since the last call.
fn outcomes(watcher: &mut Session) -> Vec<String> {
    let mut rows = watcher.run(
        "SELECT command, rows, outcome FROM bulkheap.history WHERE id > coalesce(current_setting('test.seen', true), '0')::int ORDER BY id;
         SELECT set_config('test.seen', coalesce(max(id), 0)::text, false) FROM bulkheap.history"
    );
    rows.pop();
    rows
}

#[test]
fn each_load_has_its_outcome() {
    let cluster = Cluster::preloaded(&[ALL]);
    let (watcher, mut loader) = (&mut cluster.with_extension(), cluster.connect());
    loader.run(&format!("{TABLE}; COMMIT; BEGIN; {LOAD}"));
    let latest = "SELECT outcome FROM bulkheap.history ORDER BY id DESC LIMIT 1";
    assert_eq!(watcher.text(latest), "in progress");
    loader.run(&format!(
        "SAVEPOINT a; {LOAD}; SAVEPOINT b; DELETE FROM t; RELEASE b; ROLLBACK TO a; {LOAD}; COMMIT"
    ));
    assert_eq!(
        outcomes(watcher),
        [
            "INSERT|5000|committed",
            "INSERT|5000|rolled back",
            "DELETE|10000|rolled back",
            "INSERT|5000|committed"
        ]
    );

    for (end, outcome) in [("ROLLBACK", "rolled back"), ("COMMIT", "committed")] {
        loader.run(&format!("BEGIN; {LOAD}; PREPARE TRANSACTION 'p'"));
        assert_eq!(watcher.text(latest), "prepared");
        watcher.run(&format!("{end} PREPARED 'p'"));
        assert_eq!(outcomes(watcher), [format!("INSERT|5000|{outcome}")]);
    }

    loader.run(
        "CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES parent DEFERRABLE);
         CREATE TABLE keyed AS SELECT generate_series(1, 100) AS id; ALTER TABLE keyed ADD UNIQUE (id)",
    );
    outcomes(watcher);
    let orphans = "INSERT INTO child SELECT generate_series(1, 100)";
    for (sql, expected) in [
        ("INSERT INTO t SELECT 1 / generate_series(5000, 0, -1)", "INSERT|5000|failed"),
        (
            "CREATE TABLE u AS SELECT 1 / generate_series(5000, 0, -1)",
            "CREATE TABLE AS|5000|failed",
        ),
        ("UPDATE t SET id = 1 / (id - id)", "UPDATE|0|failed"),
        ("COPY t FROM 'missing'", "COPY|0|failed"),
        ("COPY t (id) FROM PROGRAM 'seq 700; echo x'", "COPY|700|failed"),
        ("ALTER TABLE keyed ALTER id TYPE bigint USING 1", "ALTER TABLE|100|failed"),
        (
            "WITH gone AS (DELETE FROM t RETURNING 1 / (id - 900), random()) TABLE gone LIMIT 100",
            "DELETE|900|failed",
        ),
        (orphans, "INSERT|100|failed"),
        (&format!("SET CONSTRAINTS ALL DEFERRED; {orphans}"), "INSERT|100|rolled back"),
        ("INSERT INTO child VALUES (1), (2)", ""),
    ] {
        let last_load = loader.text("TABLE bulkheap.last_load");
        loader.failure(sql);
        // The error is sent before the transaction aborts.
        assert!(loader.text("TABLE bulkheap.last_load") == last_load || expected.ends_with("back"));
        assert_eq!(outcomes(watcher).concat(), expected, "{sql}");
    }

    loader.run(&format!(
        "DO $$ BEGIN {orphans}; EXCEPTION WHEN foreign_key_violation THEN {LOAD}; END $$"
    ));
    assert_eq!(outcomes(watcher), ["INSERT|100|failed", "INSERT|5000|committed"]);

    loader.failure(
        "INSERT INTO t SELECT n, CASE n WHEN 3000 THEN pg_terminate_backend(pg_backend_pid()) END
         FROM generate_series(1, 5000) AS n",
    );
    watcher.wait_for(&format!("({latest}) = 'failed'"));
}

#[test]
fn it_has_the_columns_of_last_load_and_what_each_load_cost() {
    let libraries = "shared_preload_libraries = 'pg_stat_statements, bulkheap'";
    let cluster = Cluster::start(&[libraries, ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "CREATE EXTENSION pg_stat_statements; {KEYED}; CREATE INDEX ON t USING hash (v); ANALYZE t"
    ));
    let columns = session.text(
        "SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'bulkheap.last_load'::regclass",
    );
    session.run(&workers(2));
    for sql in [
        "CREATE TABLE u AS SELECT * FROM t WHERE id <> 1 OR pg_sleep(0.2) IS NULL",
        "UPDATE t SET k = -k WHERE id <> 1 OR pg_sleep(0.2) IS NULL",
        "COPY u (id) FROM PROGRAM 'sleep 0.2; seq 50000'",
    ] {
        let before = session.text("SELECT clock_timestamp() FROM pg_stat_statements_reset()");
        session.run(sql);
        let latest = "(SELECT * FROM bulkheap.history ORDER BY id DESC LIMIT 1) AS h";
        assert_eq!(
            session.text(&format!("SELECT {columns} FROM {latest}")),
            session.text("TABLE bulkheap.last_load")
        );
        let cost = format!(
            "SELECT pid = pg_backend_pid(), datname, usename, started > '{before}', duration >= '0.2 s',
                 started + duration < now(), h.wal_bytes BETWEEN s.wal_bytes * 0.99 AND s.wal_bytes
             FROM {latest} JOIN pg_stat_statements AS s ON queryid = query_id"
        );
        assert_eq!(session.text(&cost), "t|postgres|postgres|t|t|t|t", "{sql}");
    }
}

#[test]
fn it_keeps_the_latest_loads_for_those_who_may_see_them() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "CREATE ROLE alice; CREATE ROLE bob; CREATE ROLE boss IN ROLE alice; CREATE ROLE monitor IN ROLE pg_read_all_stats;
         {TABLE}; GRANT ALL ON t TO alice; SET SESSION AUTHORIZATION alice;
         DO $$ BEGIN FOR n IN 1..1500 LOOP INSERT INTO t SELECT generate_series(1, 50); END LOOP; END $$;
         RESET SESSION AUTHORIZATION"
    ));
    let summary =
        "SELECT min(id), max(id), count(*) FROM bulkheap.history WHERE outcome = 'committed'";
    for role in ["alice", "boss", "monitor"] {
        assert_eq!(session.text(&format!("SET LOCAL ROLE {role}; {summary}")), "477|1500|1024");
    }
    let shown = "SELECT DISTINCT key FROM bulkheap.history AS h, jsonb_each(jsonb_strip_nulls(to_jsonb(h))) ORDER BY 1";
    assert_eq!(
        session.run(&format!("SET LOCAL ROLE bob; {shown}")),
        ["datname", "id", "pid", "usename"]
    );
}

#[test]
fn a_name_in_another_databases_encoding_is_escaped() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'");
    let mut latin = cluster.connect_to("latin");
    latin.run(&format!("CREATE EXTENSION bulkheap; CREATE TABLE café AS {ROWS}"));
    let shown = "SELECT datname, table_name FROM bulkheap.history";
    assert_eq!([latin.text(shown), session.text(shown)], ["latin|café", r"latin|caf\xe9"]);
}

#[test]
fn a_failed_load_names_its_writer() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!("{TABLE}; {LOAD}"));
    for sql in [
        "CREATE TABLE u AS SELECT 1 / (id - 4000) FROM t",
        "ALTER TABLE t ALTER id TYPE int USING 1 / (id - 4000)",
        "UPDATE t SET id = 1 / (id - 4000)",
        "INSERT INTO t SELECT 1 / (id - 4000) FROM t",
    ] {
        session.failure(sql);
        let latest = "SELECT outcome, writer, rows FROM bulkheap.history ORDER BY id DESC LIMIT 1";
        assert_eq!(session.text(latest), "failed|pages|3999", "{sql}");
    }
}
