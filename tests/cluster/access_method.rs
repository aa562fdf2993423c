//! A table USING bulkheap does all that a heap table does.

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

const INDEXED: &str =
    "CREATE TABLE t AS SELECT n AS id, 'v' || n AS v, ARRAY[n % 50] AS a, point(n, n) AS p
    FROM generate_series(1, 5000) AS n";

#[test]
fn every_kind_of_index_is_built_and_used() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.load(INDEXED);
    twin.run("SET enable_seqscan = off");
    for (index, condition) in [
        ("btree (id)", "id < 700"),
        ("hash (v)", "v = 'v77'"),
        ("gin (a)", "a @> '{7}'"),
        ("gist (p)", "p <@ box '(0,0),(90,90)'"),
        ("spgist (p)", "p <@ box '(0,0),(90,90)'"),
        ("brin (id)", "id BETWEEN 100 AND 900"),
    ] {
        for how in ["", "CONCURRENTLY"] {
            twin.run(&format!("CREATE INDEX {how} i ON t USING {index}"));
            twin.load("INSERT INTO t SELECT * FROM t LIMIT 5000");
            twin.run(&format!("REINDEX INDEX {how} i"));
            let query = format!("SELECT count(*), sum(id) FROM t WHERE {condition}");
            assert!(twin.ours.text(&format!("EXPLAIN {query}")).contains("Index"));
            twin.run(&format!("{query}; DROP INDEX i"));
        }
    }
}

#[test]
fn changes_and_maintenance_match_heap() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(MIXED);
    twin.load("CREATE TABLE t AS TABLE mixed");
    for sql in [
        "ALTER TABLE t ADD PRIMARY KEY (id)",
        "UPDATE t SET v = v || '!' WHERE id % 3 = 0",
        "DELETE FROM t WHERE id % 7 = 0",
        "INSERT INTO t VALUES (1, 'again'), (7, 'new') ON CONFLICT (id) DO UPDATE SET v = excluded.v",
        "SELECT id FROM t WHERE id < 9 ORDER BY id FOR UPDATE",
        "SELECT count(*) FROM t TABLESAMPLE system (100); SELECT id FROM t WHERE ctid < '(0,9)'",
        "VACUUM t",
        "ANALYZE t; SELECT null_frac, n_distinct FROM pg_stats WHERE tablename = 't' ORDER BY attname",
        "CLUSTER t USING t_pkey",
        "VACUUM FULL t",
        &format!("{}; SELECT sum(id) FROM t", workers(2)),
        "SET maintenance_work_mem = '256MB'; CREATE INDEX ON t (id DESC)",
        "CREATE TEMP TABLE big (v text); INSERT INTO big VALUES (noise(1, 200000)); SELECT md5(v) FROM big",
        "TRUNCATE t",
    ] {
        twin.run(sql);
        twin.same_rows("t");
    }
    let methods = "SELECT amname FROM pg_class AS c JOIN pg_am AS a ON a.oid = relam
        WHERE c.oid = 't'::regclass OR c.oid = (SELECT reltoastrelid FROM pg_class WHERE relname = 't') ORDER BY relkind";
    assert_eq!(twin.ours.run(methods), ["bulkheap", "heap"]);
}

#[test]
fn an_index_build_survives_cache_rebuilds_and_errors() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    session.load(&format!("CREATE TABLE t USING bulkheap AS {ROWS}"));
    session.run(
        "CREATE FUNCTION disturb() RETURNS void LANGUAGE sql AS 'GRANT SELECT ON public.t TO PUBLIC';
         CREATE FUNCTION key(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
             AS 'BEGIN IF n % 1000 = 0 THEN PERFORM public.disturb(); END IF; RETURN n; END';
         CREATE INDEX ON t (key(id))",
    );
    assert_eq!(session.failure("CREATE INDEX ON t ((1 / (id - 4000)))").code, "22012");
    // Only a server with assertions has this setting.
    if session.text("SHOW debug_assertions") == "on" {
        session.run(
            "CREATE TABLE few USING bulkheap AS TABLE t LIMIT 3; SET debug_discard_caches = 1",
        );
        session.run("CREATE INDEX ON few (key(id)); RESET debug_discard_caches");
    }
    session.check_integrity("t");
    assert_eq!(session.load(&format!("DROP INDEX t_key_idx; {LOAD}")).command, "INSERT");
}
