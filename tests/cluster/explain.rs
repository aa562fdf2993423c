//! What EXPLAIN says of writes.

use harness::{Cluster, Session, Twin, Way};

use crate::fixtures::*;

/// Our lines, without the figures that only ANALYZE has.
fn verdict(session: &mut Session, options: &str, sql: &str) -> String {
    let plan = session.run(&format!("BEGIN; EXPLAIN ({options}) {sql}; ROLLBACK"));
    let ours = plan.into_iter().skip_while(|line| !line.starts_with("Bulkheap on"));
    let is_kept =
        |line: &String| ["Bulkheap", "Reason:", "Writer:"].iter().any(|word| line.contains(word));
    ours.filter(is_kept).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_forecast_is_what_then_happens() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{ANNOUNCE}; {ROWS_SO_FAR}; {OTHER_METHOD}; CREATE TABLE s AS {ROWS}; ALTER TABLE s ADD PRIMARY KEY (id); ANALYZE s"
    ));
    let (insert, update) = ("INSERT INTO t SELECT -id FROM s", "UPDATE t SET v = ''");
    let upsert = "INSERT INTO t SELECT id * 2 FROM s ON CONFLICT (id) DO NOTHING";
    let merge = "MERGE INTO t USING s ON t.id = s.id * 2 WHEN MATCHED THEN UPDATE SET v = '' WHEN NOT MATCHED THEN INSERT VALUES (-s.id)";
    let key = "ALTER TABLE t ADD PRIMARY KEY (id)";
    let foreign_key = "DROP TABLE IF EXISTS priced; CREATE TABLE priced (id numeric PRIMARY KEY); INSERT INTO priced VALUES (1), (2);
        ALTER TABLE t ADD k int DEFAULT 1 CONSTRAINT cast_ REFERENCES priced";
    for table in [TABLE, &hash_partitions(2)] {
        for (setup, sql, words) in [
            ("", insert, "t: batched\n  Writer: pages"),
            ("", "CREATE TABLE u AS TABLE s", "u: batched"),
            ("", "CREATE MATERIALIZED VIEW \"U\" USING bulkheap AS TABLE s", "\"U\": batched"),
            ("", "CREATE TABLE u USING other AS TABLE s", "not stored as heap: other"),
            ("", "CREATE MATERIALIZED VIEW u USING other AS TABLE s", "not stored as heap: other"),
            ("", "CREATE TABLE u AS SELECT pg_relation_size('s') FROM s", ": pg_relation_size."),
            (
                "",
                "INSERT INTO t SELECT id, pg_relation_size('s') FROM s",
                "not batched\n  Reason: a volatile",
            ),
            (
                "",
                "INSERT INTO t SELECT rows_so_far() FROM s LIMIT 200",
                "subtransaction: rows_so_far",
            ),
            (
                "",
                "INSERT INTO t TABLE s RETURNING ctid, (SELECT count(*) FROM s WHERE s.id = t.id)",
                "RETURNING",
            ),
            (
                "",
                "WITH new AS (INSERT INTO t TABLE s RETURNING id) SELECT count(*) FROM new",
                "t: batched",
            ),
            ("", "DELETE FROM t", "t: batched"),
            ("SET bulkheap.enabled = off", update, "bulkheap.enabled is off"),
            ("SET bulkheap.writer = multi", insert, "Writer: multi\n  Reason: bulkheap.writer"),
            ("CREATE INDEX ON t USING hash (id)", insert, "Index Reason: an index is not a B-tree"),
            (key, update, "t: batched"),
            (
                key,
                "UPDATE t SET id = -id WHERE tableoid = (SELECT min(tableoid) FROM t)",
                "Index Reason: a unique",
            ),
            (key, upsert, "Index Reason: an index is an arbiter"),
            (foreign_key, insert, "Foreign Key Reason: a foreign key needs a cast"),
            (foreign_key, "UPDATE t SET k = 2", "Foreign Key Reason: a foreign key needs a cast"),
            ("", merge, "t: batched"),
            (
                "CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (pg_column_size(NEW) < 0) EXECUTE FUNCTION announce()",
                insert,
                "not batched\n  Reason: a trigger's WHEN clause",
            ),
        ] {
            if sql == merge && session.major_version() < 15 {
                continue;
            }
            session.run(&format!(
                "RESET ALL; DROP TABLE IF EXISTS t; {table}; {LOAD}; ANALYZE t; {setup}"
            ));
            let [forecast, outcome] =
                ["COSTS OFF", "ANALYZE"].map(|it| verdict(&mut session, it, sql));
            // Any partition's index may be the one that is named.
            assert_eq!(
                forecast.replace("t_1", "t_0"),
                outcome.replace("t_1", "t_0"),
                "{table}; {setup}; {sql}"
            );
            assert!(forecast.contains(words), "{table}; {setup}; {sql}\n{forecast}");
        }
    }
}

#[test]
fn every_format_has_the_figures() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{KEYED}; CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM FROM t; RETURN NEW; END';
         CREATE TRIGGER a BEFORE INSERT ON t FOR EACH ROW WHEN (false) EXECUTE FUNCTION look();
         CREATE FUNCTION plan(sql text) RETURNS SETOF json LANGUAGE plpgsql AS 'BEGIN RETURN QUERY EXECUTE sql; END'"
    ));
    let load = "INSERT INTO t SELECT generate_series(5001, 9000)";
    let plan = session.text(&format!("EXPLAIN {load}"));
    assert!(
        plan.ends_with("Bulkheap on t: batched\n  Writer: pages\n  Unless: look uses the table"),
        "{plan}"
    );
    for (format, words) in [
        ("TEXT", "\n  Rows: 4000\n  Pages: "),
        ("YAML", "      Batched Indexes: 2\n"),
        ("XML", "<Batched>true</Batched>"),
    ] {
        let plan =
            session.text(&format!("BEGIN; EXPLAIN (ANALYZE, FORMAT {format}) {load}; ROLLBACK"));
        assert!(plan.contains(words), "{plan}");
    }
    let writes = session.run(&format!(
        r#"SELECT "Relation Name", "Batched", "Rows" FROM plan('EXPLAIN (ANALYZE, FORMAT JSON)
               WITH gone AS (DELETE FROM t WHERE id <= 100) {load}'),
               json_to_recordset(plan -> 0 -> 'Bulkheap') AS ("Relation Name" text, "Batched" bool, "Rows" int)"#
    ));
    assert_eq!(writes, ["t|f|100", "t|f|4000"]);
    let prepared = session.text(&format!("PREPARE p AS {load}; EXPLAIN EXECUTE p"));
    assert_eq!(prepared.contains("Bulkheap on t"), session.major_version() >= 18);
}

#[test]
fn other_plans_read_as_stocks() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way { min_rows: None, ..Way::ALL });
    twin.run(&format!(
        "{KEYED}; ANALYZE t; CREATE FUNCTION bulk() RETURNS int LANGUAGE sql AS 'UPDATE t SET v = v; SELECT 1';
         LOAD 'auto_explain'; SET auto_explain.log_min_duration = '1h'; SET auto_explain.log_analyze = on;
         SET auto_explain.log_nested_statements = on"
    ));
    let small = [
        "INSERT INTO t SELECT generate_series(-49, -1)",
        "UPDATE t SET k = 0 WHERE id < 0",
        "DELETE FROM t WHERE id < 0",
        "CREATE TABLE u AS SELECT * FROM t WHERE id < 30",
        "CREATE TABLE w AS TABLE t WITH NO DATA",
        "SELECT bulk()",
    ];
    let mut compare = |sql: &str| {
        twin.run(&format!("EXPLAIN (COSTS OFF, FORMAT JSON) {sql}"));
        twin.run(&format!(
            "EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF, SUMMARY OFF, BUFFERS OFF) {sql}"
        ));
    };
    small.into_iter().for_each(&mut compare);
    twin.run("SET bulkheap.explain = off; EXPLAIN (COSTS OFF) UPDATE t SET k = 0");
}

#[test]
fn a_forecast_waits_for_no_lock_keeps_none_and_runs_no_code() {
    let cluster = Cluster::preloaded(&[ALL, "lock_timeout = 10s"]);
    let (mut session, mut other) = (cluster.with_extension(), cluster.connect());
    other.run(&format!(
        "CREATE TABLE parent (id int PRIMARY KEY); {}; CREATE ROLE alice;
         CREATE FUNCTION secret(int) RETURNS int IMMUTABLE RETURN $1; REVOKE ALL ON FUNCTION secret FROM PUBLIC;
         ALTER TABLE t ADD UNIQUE (v, id), ADD PRIMARY KEY (id), ADD FOREIGN KEY (id) REFERENCES parent,
             ADD k int GENERATED ALWAYS AS (secret(id)) STORED; GRANT ALL ON t TO alice",
        hash_partitions(3)
    ));
    let locks = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND relation::regclass::text ~ '^(t_[0-2]|parent)'";
    for lock in ["", "LOCK t_1", "ALTER INDEX t_0_pkey SET TABLESPACE pg_default", "LOCK parent"] {
        other.run(&format!("BEGIN; {lock}"));
        assert!(session.text(&format!("BEGIN; EXPLAIN {LOAD}")).contains("t: batched"), "{lock}");
        assert_eq!(
            session.text(&format!("SELECT ({locks}), pg_current_xact_id_if_assigned(); COMMIT")),
            "0|NULL"
        );
        other.run("ROLLBACK");
    }
    other.run("CREATE TABLE plain (id int PRIMARY KEY); COMMIT; BEGIN; ALTER INDEX plain_pkey SET TABLESPACE pg_default");
    assert!(
        !session
            .text("EXPLAIN INSERT INTO plain SELECT generate_series(1, 999)")
            .contains("Bulkheap")
    );
    other.run(
        "COMMIT; CREATE INDEX ON plain ((id + secret(1))); ALTER TABLE plain ADD EXCLUDE (id WITH =);
         CREATE TABLE parted (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parted DEFAULT;
         CREATE INDEX ON part (id) WHERE id > secret(1); GRANT ALL ON plain, parted TO alice",
    );
    for (table, words) in [
        ("parted", "parted: batched"),
        ("plain", "exclusion or deferrable constraint: plain_id_excl"),
    ] {
        let plan = cluster.connect().text(&format!(
            "SET ROLE alice; EXPLAIN INSERT INTO {table} SELECT generate_series(1, 999)"
        ));
        assert!(plan.contains(words), "{plan}");
    }
    let plan = session.text(&format!("EXPLAIN {LOAD} ON CONFLICT (id) DO NOTHING"));
    assert!(plan.contains("arbiter of ON CONFLICT: t_0_pkey"), "{plan}");
    // Before 16 the server's own EXPLAIN prepares generated columns.
    if session.major_version() >= 16 {
        session.run("SET ROLE alice");
    }
    let plan = session.text("EXPLAIN UPDATE t SET id = -id");
    assert!(plan.contains("checked at once"), "{plan}");
}
