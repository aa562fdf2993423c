//! Every large write is reported, with the reason that holds.

use harness::Cluster;

use crate::fixtures::*;

#[test]
fn writes_that_are_not_batched_are_reported_too() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{TABLE}; {OTHER_METHOD}; {}; CREATE VIEW v AS TABLE t; CREATE TABLE parted (LIKE t) PARTITION BY LIST (id);
         CREATE FOREIGN TABLE remote (id int, v text) SERVER self OPTIONS (table_name 't', batch_size '100');
         CREATE FOREIGN TABLE part PARTITION OF parted DEFAULT SERVER self OPTIONS (table_name 't');
         CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN coalesce(NEW, OLD); END';
         CREATE TRIGGER keep INSTEAD OF INSERT OR UPDATE OR DELETE ON v FOR EACH ROW EXECUTE FUNCTION keep(); {LOAD}",
        loopback(&cluster)
    ));
    let off = "SET LOCAL bulkheap.enabled = off";
    for (sql, expected, reason) in [
        (&format!("{off}; DELETE FROM t WHERE id > 4000")[..], "t|DELETE|1000", "is off"),
        ("DELETE FROM t WHERE id > 3950", "t|DELETE|50", "min_rows"),
        (
            &format!("{off}; WITH gone AS (DELETE FROM t WHERE id > 3000) SELECT"),
            "t|DELETE|950",
            "is off",
        ),
        (
            &format!(
                "BEGIN; {off}; WITH gone AS (DELETE FROM t RETURNING id) TABLE gone LIMIT 2980; ROLLBACK"
            ),
            "t|DELETE|3000",
            "is off",
        ),
        (
            &format!(
                "BEGIN; {off}; WITH gone AS (DELETE FROM t WHERE id <= 80 RETURNING id) TABLE gone LIMIT 40; ROLLBACK"
            ),
            "t|DELETE|80",
            "is off",
        ),
        ("INSERT INTO v TABLE t", "v|INSERT|3000", "a view or a foreign table: v"),
        ("UPDATE v SET id = 0", "v|UPDATE|3000", "a view or a foreign table: v"),
        ("INSERT INTO remote TABLE t", "remote|INSERT|3000", "foreign table: remote"),
        ("UPDATE remote SET v = ''", "remote|UPDATE|6000", "foreign table: remote"),
        ("DELETE FROM remote WHERE id > 100", "remote|DELETE|5800", "foreign table: remote"),
        ("INSERT INTO parted TABLE t", "parted|INSERT|200", "a partition is foreign"),
        (
            "COPY remote FROM PROGRAM 'seq -f %g,v 70' CSV",
            "remote|COPY|70",
            "foreign table: remote",
        ),
        (
            "COPY parted FROM PROGRAM 'seq -f %g,v 60' CSV",
            "parted|COPY|60",
            "a partition is foreign",
        ),
        ("CREATE TABLE o USING other AS TABLE t", "o|CREATE TABLE AS|530", "as heap: other"),
        ("INSERT INTO o TABLE t", "o|INSERT|530", "as heap: other"),
        ("COPY o FROM PROGRAM 'seq -f %g,v 70' CSV", "o|COPY|70", "as heap: other"),
        ("ALTER TABLE o ALTER id TYPE bigint", "o|ALTER TABLE|1130", "as heap: other"),
        (
            &format!("{off}; ALTER TABLE t ADD r float8 DEFAULT random()"),
            "t|ALTER TABLE|530",
            "is off",
        ),
        (
            &format!(
                "{off}; CREATE FUNCTION f() RETURNS void LANGUAGE sql AS $$ COPY o (id) FROM PROGRAM 'seq 90' $$; SELECT f()"
            ),
            "o|COPY|90",
            "as heap",
        ),
        (&format!("{off}; UPDATE t SET r = 0"), "t|UPDATE|530", "is off"),
        (&format!("{off}; COPY t (id) FROM PROGRAM 'seq 70'"), "t|COPY|70", "is off"),
        ("SET LOCAL bulkheap.min_rows = 1; INSERT INTO t VALUES (1)", "t|INSERT|1", "min_rows"),
    ] {
        let before = session.number("SELECT max(id) FROM bulkheap.history");
        session.run(sql);
        let shown = "SELECT table_name, command, rows FROM bulkheap";
        assert_eq!(session.text(&format!("{shown}.last_load")), expected, "{sql}");
        let load = session.last_load();
        assert!(load.writer == "single" && load.reason.contains(reason), "{sql}: {load:?}");
        let past = session
            .text(&format!("{shown}.history WHERE id > {before} AND pid = pg_backend_pid()"));
        assert_eq!(past, expected, "{sql}");
    }
    session.run("INSERT INTO t VALUES (-1), (-2); DELETE FROM t WHERE id = -1");
    assert_eq!(session.last_load().command, "INSERT");
}

#[test]
fn other_tables_are_reported_only_when_all_are_covered() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "CREATE TABLE u USING bulkheap AS {ROWS}; DELETE FROM u; {TABLE}; {LOAD}; DELETE FROM t"
    ));
    assert_eq!(
        session.text("SELECT table_name, command, rows FROM bulkheap.last_load"),
        "u|DELETE|5000"
    );
}

#[test]
fn the_log_has_one_line_for_each_large_write_whatever_its_names() {
    let cluster = Cluster::start(&[
        "session_preload_libraries = bulkheap",
        ALL,
        "bulkheap.log_min_rows = 20",
    ]);
    let mut session = cluster.connect();
    let name = "\"x\"\" rows=1\nLOG:  bulkheap: forged\r\"";
    session.run(&format!(
        "CREATE TABLE {name} AS {ROWS}; CREATE INDEX \"i\nLOG:  forged\" ON {name} USING hash (id);
         UPDATE {name} SET id = -id; DELETE FROM {name} WHERE id >= -20; DELETE FROM {name} WHERE id >= -39"
    ));
    let log = cluster.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("forged")).collect();
    let table = r#"table="public.\"x\"\" rows=1\nLOG:  bulkheap: forged\r\"""#;
    let expected = [
        ("CREATE TABLE AS", 5000, r#"writer="pages""#),
        ("UPDATE", 5000, r#"index_reason="an index is not a B-tree"#),
        ("DELETE", 20, r#"writer="single" reason="no more rows"#),
    ];
    assert_eq!(lines.len(), expected.len(), "{log}");
    for (line, (command, rows, rest)) in lines.iter().zip(expected) {
        let start = format!("LOG:  bulkheap: command=\"{command}\" {table} rows={rows} duration=");
        assert!(line.contains(&start) && line.contains(rest), "{line}");
    }
    let failure =
        session.failure("CREATE ROLE alice; SET ROLE alice; SET bulkheap.log_min_rows = -1");
    assert_eq!(failure.code, "42501");
}

#[test]
fn a_reason_is_the_one_that_decided() {
    let cluster = Cluster::preloaded(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{ANNOUNCE}; CREATE FUNCTION one() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
         CREATE TABLE parent (id int) USING heap;
         CREATE TABLE t (id int PRIMARY KEY, k int DEFAULT one()) INHERITS (parent) USING bulkheap;
         INSERT INTO t SELECT generate_series(2, 9000, 2); SET client_min_messages = error"
    ));
    let copy = "COPY t (id) FROM PROGRAM 'seq 1 2 999'";
    let merge = |actions| {
        format!(
            "MERGE INTO t USING generate_series(1, 9000) AS n ON id = n WHEN MATCHED THEN {actions}"
        )
    };
    let insert = "WHEN NOT MATCHED THEN INSERT VALUES (n)";
    let trigger = "CREATE TRIGGER late AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION announce()";
    let has_merge = session.major_version() >= 15;
    for (sql, words) in [
        (copy.to_owned(), "from ours: one."),
        (format!("SET LOCAL bulkheap.copy = off; {copy}"), "bulkheap.copy is off"),
        ("UPDATE parent SET id = id".into(), "not covered by bulkheap.tables: parent."),
        ("DELETE FROM parent".into(), "not covered by bulkheap.tables: parent."),
        (merge(format!("DELETE {insert}")), "short runs"),
        (format!("{trigger}; {}", merge(format!("UPDATE SET k = 2 {insert}"))), "short runs"),
    ] {
        if has_merge || !sql.contains("MERGE") {
            session.run(&format!("BEGIN; SET LOCAL enable_hashjoin = off; {sql}; ROLLBACK"));
            let load = session.last_load();
            assert!(load.reason.contains(words), "{sql}\n{load:?}");
        }
    }
}

#[test]
fn a_cte_counts_the_rows_that_a_trigger_skips() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{TABLE}; CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER skip BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.id % 2 = 0) EXECUTE FUNCTION skip()"
    ));
    assert_eq!(session.load(&format!("WITH new AS ({LOAD}) SELECT")).rows, 5000);
}

#[test]
fn a_reason_is_about_what_the_statement_does() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{KEYED}; CREATE TABLE parent (id numeric PRIMARY KEY); CREATE UNIQUE INDEX ON t (v);
         ALTER TABLE t ADD parent int REFERENCES parent DEFERRABLE INITIALLY DEFERRED"
    ));
    session.run("UPDATE t SET k = k + 1");
    let load = session.last_load();
    assert_eq!((load.batched_indexes, &load.foreign_key_reason[..]), (3, ""));

    let upsert = "INSERT INTO t SELECT n, n, n FROM generate_series(6000, 9000) AS n ON CONFLICT (id) DO UPDATE SET k = 0";
    let plan = session.text(&format!("EXPLAIN {upsert}"));
    session.run(upsert);
    let reason = session.last_load().index_reason;
    assert!(reason.contains("arbiter") && plan.contains(&reason), "{reason}\n{plan}");

    session.run("COPY t (id) FROM PROGRAM 'seq 5000' WHERE id < 0");
    assert!(session.last_load().reason.contains("skipped every row"));

    session.run(&format!(
        "DROP TABLE t; {}; INSERT INTO t SELECT generate_series(1, 200)",
        hash_partitions(8)
    ));
    assert!(session.last_load().reason.ends_with("min_rows: it counts for each partition"));
}

#[test]
fn a_concurrent_refresh_reports_the_rows_that_it_changes() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{TABLE}; {LOAD}; CREATE MATERIALIZED VIEW m AS TABLE t; CREATE UNIQUE INDEX ON m (id);
         UPDATE t SET v = '' WHERE id <= 100; DELETE FROM t WHERE id > 4990; REFRESH MATERIALIZED VIEW CONCURRENTLY m"
    ));
    for view in ["last_load", "history ORDER BY id DESC LIMIT 1"] {
        assert_eq!(
            session.text(&format!(
                "SELECT table_name, command, writer, rows, pages FROM bulkheap.{view}"
            )),
            "m|REFRESH MATERIALIZED VIEW|single|210|0"
        );
    }
}

#[test]
fn a_cascade_belongs_to_its_statement() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(
        "CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent SELECT generate_series(1, 100);
         CREATE TABLE gone AS SELECT id FROM parent, generate_series(1, 60); CREATE TABLE kept AS TABLE gone;
         ALTER TABLE gone ADD FOREIGN KEY (id) REFERENCES parent ON DELETE CASCADE;
         ALTER TABLE kept ADD FOREIGN KEY (id) REFERENCES parent ON DELETE SET NULL",
    );
    let before = session.number("SELECT max(id) FROM bulkheap.history");
    session.run("DELETE FROM parent");
    let past = format!(
        "SELECT table_name, rows, wal_bytes > 12000 * 50 FROM bulkheap.history WHERE id > {before}"
    );
    assert_eq!(session.text(&past), "parent|100|t");
    assert_eq!(session.text("SELECT (SELECT count(*) FROM gone), count(id) FROM kept"), "0|0");
}

#[test]
fn deferred_checks_count_towards_their_load_and_nothing_else_does() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    // WAL shows whose work it was, as the clock could not.
    session.run(&format!(
        "{TABLE}; CREATE TABLE plain (LIKE t); CREATE FUNCTION noisy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             PERFORM pg_logical_emit_message(true, '', repeat('x', 1000000)), pg_sleep(0.2); RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION noisy()"
    ));
    let other = "SELECT pg_logical_emit_message(true, '', repeat('x', 1000000)); CREATE INDEX ON plain (id); INSERT INTO plain TABLE t LIMIT 60";
    for end in [
        "",
        "; SET CONSTRAINTS ALL IMMEDIATE",
        "; DO $$ BEGIN PERFORM pg_logical_emit_message(true, '', repeat('x', 1000000)); END $$",
    ] {
        session.run(&format!("BEGIN; DECLARE c CURSOR FOR SELECT; SAVEPOINT s; {LOAD}; ROLLBACK TO s; {LOAD}; {other}{end}; COMMIT"));
        let past = "SELECT table_name, wal_bytes / 1000000, table_name = 't' AND duration >= '0.2 s' FROM bulkheap.history ORDER BY id DESC LIMIT 2";
        assert_eq!(session.run(past), ["plain|0|f", "t|1|t"], "{end}");
    }
}
