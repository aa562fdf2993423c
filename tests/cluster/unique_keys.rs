//! Writers that send the same unique keys in the same order, at the same time.

use std::sync::Barrier;
use std::thread::scope;

use harness::Cluster;

use crate::fixtures::*;

#[test]
fn they_never_deadlock_and_the_upsert_never_fails() {
    let cluster = Cluster::preloaded(&[ALL, "deadlock_timeout = 100ms"]);
    let (mut loader, mut upserter) = (cluster.with_extension(), cluster.connect());
    loader.run("CREATE TABLE t (key text PRIMARY KEY)");
    let values: Vec<_> = (0..1000).map(|n| format!("(md5('{n}'))")).collect();
    let insert = format!("INSERT INTO t VALUES {}", values.join(","));
    let (start, mut batched) = (Barrier::new(2), 0);
    for round in 0..60 {
        let outcome = scope(|threads| {
            threads.spawn(|| {
                start.wait();
                // So that it arrives at every stage of the load.
                std::thread::sleep(std::time::Duration::from_micros(round * 200));
                upserter.run(&format!("{insert} ON CONFLICT DO NOTHING"))
            });
            start.wait();
            loader.outcome(&insert)
        });
        match outcome.result {
            Ok(_) => batched += loader.last_load().batched_indexes,
            Err(failure) => assert_eq!(failure.code, "23505"),
        }
        assert_eq!(loader.number("SELECT count(*) FROM t"), 1000);
        loader.run("TRUNCATE t");
    }
    assert!(batched + loader.load(&insert).batched_indexes > 0);
}

#[test]
fn a_load_claims_its_keys_at_once_only_while_another_writes() {
    let cluster = Cluster::preloaded(&[ALL]);
    let (mut loader, mut other) = (cluster.with_extension(), cluster.connect());
    loader.run("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE INDEX ON t (v)");
    other.run("BEGIN; INSERT INTO t VALUES (0)");
    let load = loader.load(LOAD);
    assert!(
        load.batched_indexes == 1 && load.index_reason.contains("another transaction"),
        "{load:?}"
    );
    other.run("COMMIT; BEGIN; TABLE t");
    assert_eq!(loader.load(&format!("DELETE FROM t; {LOAD}")).batched_indexes, 2);
    other.run("COMMIT");
    loader.check_integrity("t");
}

#[test]
fn keys_keep_their_order_from_one_partition_to_the_next() {
    let cluster = Cluster::preloaded(&[ALL, "deadlock_timeout = 100ms"]);
    let (mut loader, mut other, mut watcher) =
        (cluster.with_extension(), cluster.connect(), cluster.connect());
    watcher.run(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (500); CREATE TABLE high PARTITION OF t DEFAULT",
    );
    other.run("BEGIN; INSERT INTO t VALUES (0)");
    let pid = loader.pid();
    scope(|threads| {
        threads.spawn(|| {
            loader.load("INSERT INTO t SELECT n FROM generate_series(1, 5000) AS n WHERE n <> 4900 OR pg_sleep(1) IS NOT NULL")
        });
        wait_until_blocked(&mut watcher, pid);
        other.run("INSERT INTO t VALUES (400), (600) ON CONFLICT DO NOTHING; COMMIT");
    });
    assert_eq!(watcher.number("SELECT count(*) FROM t"), 5001);
}
