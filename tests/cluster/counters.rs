//! The server's own statistics, against stock's.

use harness::{Cluster, Session, Twin, Way};

use crate::fixtures::*;

/// A backend reports what it has counted when it exits, on every version.
fn run_and_exit(cluster: &Cluster, watcher: &mut Session, sql: &str) -> Vec<String> {
    let mut session = cluster.connect_to(&watcher.text("SELECT current_database()"));
    let pid = session.pid();
    let rows = session.run(sql);
    drop(session);
    watcher.wait_for(&format!("NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = {pid})"));
    rows
}

#[test]
fn tables_count_the_same_rows() {
    let cluster = Cluster::start(&[]);
    for way in [Way::USING, Way::ALL] {
        let mut twin = Twin::new(&cluster, way);
        twin.run(&format!(
            "{MIXED}; CREATE TABLE parent AS {ROWS}; ALTER TABLE parent ADD PRIMARY KEY (id); ANALYZE parent, mixed;
             {}; ALTER TABLE t ADD PRIMARY KEY (id), ADD k int DEFAULT 1 REFERENCES parent; CREATE INDEX ON t (k);
             CREATE TABLE plain (LIKE mixed)",
            hash_partitions(2)
        ));
        let counts = "SELECT coalesce('toast of ' || (SELECT relname FROM pg_class WHERE reltoastrelid = relid), relname) AS name,
                n_tup_ins, n_tup_upd, n_tup_del, n_live_tup, n_dead_tup, n_mod_since_analyze, n_ins_since_vacuum
            FROM pg_stat_all_tables WHERE relid >= 16384 AND relname <> ALL ('{mixed,parent}') AND schemaname <> 'bulkheap' ORDER BY 1";
        let parallel = workers(2);
        for sql in [
            "CREATE TABLE u AS TABLE mixed",
            &format!("{parallel}; CREATE TABLE w AS TABLE mixed"),
            "CREATE MATERIALIZED VIEW m AS TABLE parent; REFRESH MATERIALIZED VIEW m",
            "INSERT INTO t SELECT id, 'v' FROM mixed",
            &format!("{parallel}; INSERT INTO plain TABLE mixed"),
            "COPY t (id) FROM PROGRAM 'seq 7000 9000'",
            "BEGIN; COPY t (id) FROM PROGRAM 'seq 10000 12000'; ROLLBACK",
            "UPDATE t SET k = 2",
            "INSERT INTO t SELECT generate_series(5000, 8000) ON CONFLICT (id) DO UPDATE SET k = 3",
            "ALTER TABLE u ALTER id TYPE bigint",
        ] {
            run_and_exit(&cluster, &mut twin.stock, sql);
            let checked = format!(
                "LOAD 'bulkheap'; {}; COMMIT; {sql}; SELECT pages + batched_indexes > 0, workers > 0 FROM bulkheap.last_load",
                way.settings()
            );
            let has_workers = if sql.starts_with(&parallel) { 't' } else { 'f' };
            let report = run_and_exit(&cluster, &mut twin.ours, &checked);
            assert_eq!(report, [format!("t|{has_workers}")], "{way:?}: {sql}");
        }
        // On 14 a collector takes its time.
        let is_settled = "SELECT n_tup_upd > 10000 FROM (SELECT sum(n_tup_upd) AS n_tup_upd FROM pg_stat_user_tables) AS it";
        [&mut twin.stock, &mut twin.ours]
            .into_iter()
            .for_each(|session| session.wait_for(is_settled));
        twin.run(&counts.replace("ORDER BY", "AND relid NOT IN (SELECT reltoastrelid FROM pg_class WHERE relname = 'mixed') ORDER BY"));
    }
}

#[test]
fn pages_that_are_written_directly_are_counted() {
    let cluster = Cluster::start(&["track_io_timing = on"]);
    let mut session = cluster.with_extension();
    session.run("CREATE TABLE s AS SELECT n, repeat('x', 100) FROM generate_series(1, 50000) AS n; ANALYZE s");
    session.run("CREATE FUNCTION plan(sql text) RETURNS SETOF json LANGUAGE plpgsql AS 'BEGIN RETURN QUERY EXECUTE sql; END'");
    let pages = session.number("SELECT (max(ctid)::text::point)[0]::int FROM s");
    let is_close = |count: i64| (pages * 98 / 100..pages * 110 / 100).contains(&count);
    for count in [0, 2] {
        session.run(&workers(count));
        session.run("BEGIN; CREATE TABLE t (LIKE s) USING bulkheap");
        let blocks = session.text(
            "SELECT plan #>> '{0, Plan, Shared Written Blocks}' FROM plan('EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) INSERT INTO t TABLE s'); ROLLBACK",
        );
        assert!(is_close(blocks.parse().unwrap()), "{blocks} of {pages}");

        let version = session.major_version();
        if version >= 16 {
            let extended = if version >= 18 { "extend_bytes / 8192" } else { "extends" };
            let extended = format!(
                "SELECT sum({extended})::bigint FROM pg_stat_io WHERE context = 'bulkwrite'"
            );
            session.run("SELECT pg_stat_force_next_flush()");
            let before = session.number(&extended);
            run_and_exit(
                &cluster,
                &mut session,
                &format!("{}; CREATE TABLE u{count} USING bulkheap AS TABLE s", workers(count)),
            );
            harness::wait_until("its pages are counted", || {
                is_close(session.number(&extended) - before)
            });
            assert_eq!(
                session.text(
                    "SELECT sum(extend_time) > 0 FROM pg_stat_io WHERE context = 'bulkwrite'"
                ),
                "t"
            );
        }
    }
}
