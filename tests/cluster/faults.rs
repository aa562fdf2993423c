//! Loads that are stopped from outside.

use std::thread::scope;

use harness::{Cluster, Installation, from_env};

use crate::fixtures::*;

const ENDLESS: &str = "SELECT generate_series(1, 2000000000) AS id, 'v' AS v";

/// Each way of loading, with input that would take minutes.
fn endless_loads() -> [String; 4] {
    [
        format!("CREATE TABLE made USING bulkheap AS {ENDLESS}"),
        format!("INSERT INTO t {ENDLESS}"),
        "COPY t (id) FROM PROGRAM 'seq 2000000000'".to_owned(),
        "ALTER TABLE t ALTER v TYPE text USING v || CASE id WHEN 4000 THEN pg_sleep(40)::text ELSE '' END".to_owned(),
    ]
}

#[track_caller]
fn assert_untouched_and_usable(cluster: &Cluster) {
    let mut session = cluster.connect();
    session.wait_for("NOT EXISTS (SELECT FROM pg_locks WHERE relation = 't'::regclass)");
    assert_eq!(session.text("SELECT count(*), to_regclass('made') FROM t"), "5000|NULL");
    session.check_integrity("t");
    session.load(&format!("TRUNCATE t; {LOAD}"));
}

#[test]
fn a_timeout_a_cancel_and_a_termination_stop_every_kind_of_load() {
    let cluster = Cluster::preloaded(&[]);
    let mut watcher = cluster.with_extension();
    watcher.load(&format!("{TABLE} USING bulkheap; {LOAD}"));
    for load in endless_loads() {
        let failure = cluster.connect().failure(&format!("SET statement_timeout = 100; {load}"));
        assert_eq!(failure.message, "canceling statement due to statement timeout");
        for stop in ["pg_cancel_backend", "pg_terminate_backend", "pg_terminate_backend"] {
            let mut session = cluster.connect();
            let failure = scope(|threads| {
                let loader =
                    threads.spawn(|| session.failure(&format!("BEGIN; SAVEPOINT s; {load}")));
                watcher.wait_for("SELECT bool_or(rows > 3000) FROM bulkheap.progress");
                watcher.run(&format!("SELECT {stop}(pid) FROM bulkheap.progress"));
                loader.join().unwrap()
            });
            assert!(["57014", "57P01", ""].contains(&failure.code.as_str()), "{failure:?}");
            watcher.wait_for("NOT EXISTS (TABLE bulkheap.progress)");
        }
        assert_untouched_and_usable(&cluster);
    }
}

#[test]
fn a_stopped_update_gives_its_indexes_back() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let mut watcher = cluster.with_extension();
    watcher.run(KEYED);
    let before = watcher.digest("t");
    let update = "UPDATE t SET v = CASE id WHEN 4000 THEN pg_sleep(40)::text END";
    for stop in ["pg_cancel_backend", "pg_terminate_backend"] {
        let mut session = cluster.connect();
        scope(|threads| {
            threads.spawn(|| session.failure(&format!("BEGIN; SAVEPOINT s; {update}")));
            watcher.wait_for("SELECT bool_or(rows > 3000) FROM bulkheap.progress");
            watcher.run(&format!("SELECT {stop}(pid) FROM bulkheap.progress"));
        });
        watcher.wait_for("NOT EXISTS (TABLE bulkheap.progress)");
        let outcome = session.outcome("ROLLBACK TO s; UPDATE t SET k = k WHERE id > 0; COMMIT");
        assert_eq!(outcome.result.is_ok(), stop == "pg_cancel_backend");
        assert_eq!(watcher.digest("t"), before);
        watcher.check_integrity("t");
    }
}

/// A limit on file size fails a write as a full disk does, partway through too, and needs no mount.
#[test]
fn a_file_that_cannot_grow_is_an_error_and_the_next_load_works() {
    let installation = Installation::current();
    let mut cluster = Cluster::create(installation, &[]);
    let mut limited = installation.program("/bin/bash");
    let postgres = format!("{}/postgres", installation.config("--bindir"));
    limited.args(["-c", r#"ulimit -f 20480; exec "$0" "$@""#, &postgres]);
    cluster.resume_with(limited);

    let mut session = cluster.with_extension();
    session.load(&format!("{TABLE} USING bulkheap; {LOAD}"));
    let reload = format!("TRUNCATE t; INSERT INTO t {ENDLESS}");
    let parallel = format!(
        "{}; CREATE TABLE made USING bulkheap AS SELECT id, generate_series(1, 1000) FROM t",
        workers(2)
    );
    for load in endless_loads()[..3].iter().chain([&reload, &parallel]) {
        let failure = session.failure(load);
        assert!(failure.message.starts_with("could not extend file"), "{failure:?}");
        assert_untouched_and_usable(&cluster);
    }
    cluster.crash_and_recover();
    assert_untouched_and_usable(&cluster);
}

/// Runs loads of every kind, two in five of them failing. Returns by how many kilobytes the
/// backend's private memory grew after the first thousand.
fn growth_over_loads(cluster: &Cluster, access_method: &str, loads: u64) -> u64 {
    let (mut session, mut watcher) = (cluster.connect(), cluster.connect());
    let pid = session.pid();
    let private_kilobytes = || -> u64 {
        let text = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok())
            .unwrap()
    };
    session.run(&format!(
        "SET default_table_access_method = {access_method}; {}; ALTER TABLE t ADD UNIQUE (id)",
        hash_partitions(2)
    ));
    let rows = "SELECT n, repeat('v', 200) FROM generate_series(1, 200) AS n";
    let mut run_loads = |count: u64| {
        for round in 0..count / 5 {
            session.run(&format!("BEGIN; INSERT INTO t {rows}; ROLLBACK"));
            session.failure(&format!("INSERT INTO t {rows} UNION ALL SELECT 199, ''"));
            session.failure(&format!("CREATE TABLE made AS {rows} WHERE 1 / (n - 190) < 9"));
            session.run(&format!(
                "BEGIN; CREATE TABLE made AS {rows}; ALTER TABLE made ALTER n TYPE int8; ROLLBACK"
            ));
            if round % 100 == 99 {
                assert!(access_method == "heap" || session.last_load().pages > 0);
                watcher.run("VACUUM");
            }
        }
    };
    run_loads(1000);
    let before = private_kilobytes();
    run_loads(loads);
    assert_eq!(watcher.number(&format!("SELECT count(*) FROM pg_locks WHERE pid = {pid}")), 0);
    watcher.wait_for("NOT EXISTS (SELECT FROM pg_buffercache WHERE pinning_backends > 0)");
    assert_eq!(watcher.number("SELECT count(*) FROM bulkheap.progress; DROP TABLE t"), 0);
    private_kilobytes().saturating_sub(before)
}

#[test]
fn many_loads_in_one_connection_leak_nothing() {
    let cluster = Cluster::preloaded(&["shared_buffers = 16MB", "synchronous_commit = off"]);
    cluster.with_extension().run("CREATE EXTENSION pg_buffercache");
    let loads = from_env("BULKHEAP_LOADS", 2000);
    // The server's own caches grow with each table that is created.
    let [stock, ours] =
        ["heap", "bulkheap"].map(|method| growth_over_loads(&cluster, method, loads));
    println!("{loads} loads grew a stock backend by {stock} kB, and ours by {ours} kB");
    assert!(ours < stock + 512);
}
