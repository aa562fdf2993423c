//! Frozen, all-visible loads.

use harness::{Cluster, Way};

use crate::fixtures::*;

#[test]
fn the_first_scan_and_vacuum_find_nothing_to_do() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!("CREATE EXTENSION pg_visibility; CREATE EXTENSION pageinspect; {MIXED}"));
    let contents = "SELECT md5(string_agg(get_raw_page('t', n::int), '')) FROM generate_series(0, pg_relation_size('t') / 8192 - 1) AS n";
    for (way, worker_count, kind) in [
        (Way::USING, 0, "TABLE"),
        (Way::USING, 2, "TABLE"),
        (Way::ALL, 0, "MATERIALIZED VIEW"),
        (Way::ALL, 2, "MATERIALIZED VIEW"),
    ] {
        session.run(&format!(
            "{}; {}; SET bulkheap.freeze_rows = on",
            way.settings(),
            workers(worker_count)
        ));
        let load = session.load(&format!("CREATE {kind} t AS TABLE mixed"));
        assert_eq!(load.workers > 0, worker_count > 0);
        session.run("CHECKPOINT");
        let before = session.text(contents);
        assert_eq!(session.digest("t"), session.digest("mixed"));
        session.run("VACUUM (FREEZE, DISABLE_PAGE_SKIPPING) t");
        assert_eq!(session.text(contents), before);
        assert_eq!(session.text("SELECT pg_check_frozen('t'), pg_check_visible('t')"), "");
        session.run(&format!("DROP {kind} t"));

        session.load(&format!("CREATE {kind} t AS TABLE mixed; CREATE INDEX ON t (id)"));
        let plan = session.text(
            "SET max_parallel_workers_per_gather = 0; SET enable_seqscan = off; SET enable_bitmapscan = off;
             EXPLAIN ANALYZE SELECT count(id) FROM t; RESET enable_seqscan",
        );
        assert!(plan.contains("Heap Fetches: 0"), "{plan}");
        session.run(&format!("DROP {kind} t"));
    }
}

#[test]
fn an_older_snapshot_sees_frozen_rows_and_an_insert_is_never_frozen() {
    let cluster = Cluster::start(&["bulkheap.freeze_rows = on"]);
    let (mut loader, mut reader) = (cluster.with_extension(), cluster.connect());
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    loader.load(&format!("CREATE TABLE t USING bulkheap AS {ROWS}; {LOAD}"));
    assert_eq!(reader.number("SELECT count(*) FROM t"), 5000);
    loader.run(&format!("BEGIN; CREATE TABLE u USING bulkheap AS {ROWS}; SAVEPOINT s; INSERT INTO u TABLE t; ROLLBACK TO s"));
    assert_eq!(loader.number("SELECT count(*) FROM u"), 5000);
}
