//! Loads beside other sessions.

use std::thread::scope;

use harness::{Cluster, Session};

use crate::fixtures::*;

fn keyed_table() -> (Cluster, Session, Session) {
    let cluster = Cluster::start(&[]);
    cluster.with_extension().run("CREATE TABLE t (id int PRIMARY KEY, v text) USING bulkheap");
    let (first, second) = (cluster.connect(), cluster.connect());
    (cluster, first, second)
}

#[test]
fn two_loaders_and_single_inserts_share_a_table() {
    let (cluster, mut first, mut second) = keyed_table();
    let mut third = cluster.connect();
    scope(|threads| {
        for (session, sign) in [(&mut first, 1), (&mut second, -1)] {
            threads.spawn(move || {
                // Heap extends far ahead for waiting inserters, so some loads find room enough.
let mut pages = 0;
for batch in 0..30 { session.run(&format!("INSERT INTO t SELECT {sign} * ({batch} * 5000 + n) FROM generate_series(1, 5000) AS n")); pages += session.last_load().pages; } assert!(pages > 0); });
        }
        (1..=2000).for_each(|n| {
            drop(third.run(&format!("INSERT INTO t VALUES (1000000 + {n}, repeat('x', 1000))")))
        });
    });
    assert_eq!(first.text("SELECT count(*), sum(id) FILTER (WHERE v IS NULL) FROM t"), "302000|0");
    first.check_integrity("t");
}

#[test]
fn the_second_loader_of_a_key_waits_for_the_first() {
    for (ending, second_succeeds) in [("COMMIT", false), ("ROLLBACK", true)] {
        let (cluster, mut first, mut second) = keyed_table();
        let pid = second.pid();
        first.load(&format!("BEGIN; {LOAD}"));
        let outcome = scope(|threads| {
            // Its first rows are new, so that it meets the duplicates in a batch.
            let waiting = threads
                .spawn(|| second.outcome("INSERT INTO t SELECT generate_series(6000, 1, -1)"));
            wait_until_blocked(&mut cluster.connect(), pid);
            first.run(ending);
            waiting.join().unwrap()
        });
        assert_eq!(
            outcome.result.err().map(|failure| failure.code),
            (!second_succeeds).then(|| "23505".into())
        );
        assert_eq!(
            first.number("SELECT count(*) FROM t"),
            if second_succeeds { 6000 } else { 5000 }
        );
        first.check_integrity("t");
    }
}

#[test]
fn vacuum_and_a_concurrent_index_build_miss_no_row() {
    let (cluster, mut loader, mut builder) = keyed_table();
    let (mut gate, pids) = (cluster.connect(), [loader.pid(), builder.pid()]);
    loader.load(LOAD);
    loader.run("DELETE FROM t WHERE id % 2 = 0");
    // The load stops at this key, with pages written and more rows buffered.
    gate.run("BEGIN; INSERT INTO t VALUES (60000)");
    scope(|threads| {
        let mut watcher = cluster.connect();
        threads.spawn(|| {
            loader.load("INSERT INTO t SELECT n, n FROM generate_series(5001, 100000) AS n")
        });
        wait_until_blocked(&mut watcher, pids[0]);
        watcher.run("VACUUM t");
        threads.spawn(|| builder.run("CREATE INDEX CONCURRENTLY ON t (v)"));
        wait_until_blocked(&mut watcher, pids[1]);
        gate.run("ROLLBACK");
    });
    loader.run("VACUUM t");
    assert_eq!(loader.number("SELECT count(*) FROM t"), 97_500);
    loader.check_integrity("t");
}

#[test]
fn write_skew_through_whole_pages_is_a_serialization_failure() {
    let cluster = Cluster::start(&["bulkheap.min_rows = 0"]);
    let (mut first, mut second) = (cluster.with_extension(), cluster.connect());
    first.run("CREATE TABLE a (id int) USING bulkheap; CREATE TABLE b (id int) USING bulkheap");
    first.run("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE a");
    second.run("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE b");
    first.load("INSERT INTO b SELECT generate_series(1, 1000)");
    second.load("INSERT INTO a SELECT generate_series(1, 1000)");
    first.run("COMMIT");
    assert_eq!(second.failure("COMMIT").code, "40001");
}
