//! ALTER TABLE, where it rewrites the table.

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

#[test]
fn every_rewrite_gets_the_pages_of_heap() {
    let cluster = Cluster::start(&[]);
    for way in Way::EVERY {
        let twin = &mut Twin::new(&cluster, way);
        let version = twin.ours.major_version();
        twin.run(&format!(
            "{MIXED}; CREATE TABLE t (id int PRIMARY KEY, gone int, v text, g int GENERATED ALWAYS AS (length(v)) STORED) WITH (fillfactor = 80);
             INSERT INTO t SELECT id, 0, v FROM mixed; CLUSTER t USING t_pkey;
             ALTER TABLE t DROP gone, ADD missing int DEFAULT 5;
             CREATE FUNCTION careful(n int) RETURNS int LANGUAGE plpgsql
                 AS 'BEGIN RETURN 100 / (n % 9); EXCEPTION WHEN division_by_zero THEN RETURN 0; END'"
        ));
        for (since, change) in [
            (14, "ALTER id TYPE int8"),
            (14, "ALTER missing TYPE text USING careful(id::int), ALTER missing DROP DEFAULT"),
            (14, "ADD r float8 DEFAULT random()"),
            (14, "ADD i int GENERATED ALWAYS AS IDENTITY"),
            (14, "SET UNLOGGED"),
            (14, "SET LOGGED"),
            (17, "ALTER g SET EXPRESSION AS (length(v) * 2)"),
        ] {
            if version >= since {
                let load = twin.load(&format!("SELECT setseed(0.5); ALTER TABLE t {change}"));
                assert_eq!(
                    (load.table.as_str(), load.command.as_str(), load.rows),
                    ("t", "ALTER TABLE", 6000)
                );
                twin.same_pages("t");
            }
        }
        twin.fails("ALTER TABLE t ALTER id TYPE int2 USING id * 6", "22003");
        twin.fails("ALTER TABLE t ALTER id TYPE int USING nullif(id, 5999)", "23502");
        twin.fails("ALTER TABLE t ALTER id TYPE int USING least(id, 5999)", "23505");
        twin.run("BEGIN; SAVEPOINT s; ALTER TABLE t ALTER id TYPE numeric; ROLLBACK TO s; ALTER TABLE t ALTER id TYPE int; COMMIT");
        twin.same_pages("t");
    }
}

#[test]
fn a_rewrite_into_bulkheap_is_batched() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    // 14 has no SET ACCESS METHOD.
    if session.major_version() >= 15 {
        for kind in ["TABLE", "MATERIALIZED VIEW"] {
            session.run(&format!("CREATE {kind} t AS {ROWS}; CREATE INDEX ON t (id)"));
            let before = session.digest("t");
            cluster.connect().load(&format!("ALTER {kind} t SET ACCESS METHOD bulkheap"));
            assert_eq!(session.digest("t"), before);
            session.check_integrity("t");
            session.run(&format!("DROP {kind} t"));
        }
    }
    session.run(&format!(
        "SET default_table_access_method = bulkheap; {}; {LOAD}",
        hash_partitions(3)
    ));
    session.load("ALTER TABLE t ADD s serial");
    assert_eq!(session.number("SELECT count(DISTINCT s) FROM t"), 5000);
}

#[test]
fn no_row_is_held_beside_a_function_that_may_use_tables_in_a_subtransaction() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way { min_rows: Some(0), ..Way::USING });
    twin.load(
        "SET bulkheap.buffer_size = '64kB'; CREATE TABLE side (n int);
         CREATE FUNCTION convert(n int) RETURNS int8 LANGUAGE plpgsql AS $$ BEGIN
             IF n % 100 = 0 THEN COPY side FROM PROGRAM 'seq 20000'; ANALYZE side; PERFORM 1 / (n - 200); END IF;
             RETURN n;
         EXCEPTION WHEN division_by_zero THEN RETURN 0; END $$;
         CREATE TABLE t AS SELECT n, repeat('x', 100) AS pad FROM generate_series(1, 450) AS n",
    );
    let load = twin.load("ALTER TABLE t ALTER n TYPE int8 USING convert(n)");
    assert!(load.reason.contains("subtransaction: convert"), "{load:?}");
    twin.same_pages("t");
    twin.same_rows("side");
}

#[test]
fn a_plain_heap_table_stays_one_whatever_its_rewrite_calls() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{}; {LOAD}; CREATE TABLE other AS {ROWS}; CREATE TABLE third AS {ROWS}; CREATE INDEX key ON other (id); CREATE MATERIALIZED VIEW m AS TABLE other;
         CREATE FUNCTION busy(n int, action text) RETURNS int8 LANGUAGE plpgsql AS $$ BEGIN
             IF n > 3000 AND n % 500 = 0 THEN EXECUTE action; END IF; RETURN n;
         END $$",
        hash_partitions(2)
    ));
    // Any command that could scan a table ends the batching.
    for (action, reason) in [
        ("CLUSTER other USING key", "used the table"),
        ("REFRESH MATERIALIZED VIEW m", "used the table"),
        ("ALTER TABLE third ALTER v TYPE text USING v || 1", "used the table"),
        ("ANALYZE other", ""),
    ] {
        let load =
            twin.load(&format!("ALTER TABLE t ALTER v TYPE text USING busy(id, '{action}')"));
        assert_eq!(load.command, "ALTER TABLE");
        let is_expected =
            load.reason.contains(reason) && load.reason.is_empty() == reason.is_empty();
        assert!(is_expected, "{action}: {load:?}");
        ["t_0", "t_1", "other", "third", "m"].iter().for_each(|table| twin.same_pages(table));
    }
    twin.run(
        "SELECT relam, count(*) FROM pg_class WHERE relname ~ '^(t_.|other|m)$' GROUP BY relam",
    );
    twin.falls_back("SET bulkheap.enabled = off; ALTER TABLE third ALTER id TYPE int8", "is off");
}
