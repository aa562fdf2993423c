//! Merges into indexes that other transactions are using.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::scope;

use fastrand::Rng;
use harness::{Cluster, from_env};

use crate::fixtures::*;

/// The collation is a stand-in, for a server that has no ICU.
const SCHEMA: &str = "
    CREATE COLLATION \"en-x-icu\" (locale = 'en_US.UTF-8');
    CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent SELECT generate_series(0, 199);
    CREATE TABLE t (id int PRIMARY KEY, block int, parent int REFERENCES parent ON DELETE CASCADE, name text COLLATE \"en-x-icu\");
    CREATE INDEX by_parent ON t (parent); CREATE UNIQUE INDEX by_name ON t (name);
    CREATE INDEX by_keys ON t USING gin ((ARRAY[block, parent])) WITH (gin_pending_list_limit = 64)";

/// A block's keys are spread over all of each index.
fn load(block: u64, rows: u32) -> String {
    format!(
        "INSERT INTO t SELECT n * 7919 % 10007 * 1000 + {block}, {block}, (n + {block}) % 40 * 5 + {block} % 5,
             md5(n || '.' || {block}) FROM generate_series(1, {rows}) AS n"
    )
}

#[test]
fn a_second_loader_of_a_key_waits_for_the_first() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let (mut first, mut second, mut watcher) =
        (cluster.with_extension(), cluster.connect(), cluster.connect());
    first.run(&format!("{TABLE}; ALTER TABLE t ADD PRIMARY KEY (id)"));
    let pid = second.pid();
    for (end, from, code) in [("ROLLBACK", 0, None), ("COMMIT", 20_000, Some("23505"))] {
        let load =
            |from: u32| format!("INSERT INTO t SELECT generate_series({from}, {from} + 5000)");
        first.load(&format!("BEGIN; {}", load(from + 4000)));
        let outcome = scope(|threads| {
            let loading = threads.spawn(|| second.outcome(&load(from)));
            wait_until_blocked(&mut watcher, pid);
            // It holds no leaf's lock meanwhile.
            watcher.run("SET enable_seqscan = off; SELECT count(id) FROM t");
            first.run(end);
            loading.join().unwrap()
        });
        assert_eq!(outcome.result.err().map(|failure| failure.code).as_deref(), code);
    }
    assert_eq!(first.number("SELECT count(*) FROM t"), 2 * 5001);
    first.check_integrity("t");
}

#[test]
fn serializable_readers_of_an_index_conflict_with_a_merge() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'", "enable_seqscan = off"]);
    let (mut reader, mut loader) = (cluster.with_extension(), cluster.connect());
    loader.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE side (id int)");
    loader.run("INSERT INTO t SELECT generate_series(0, 9000000, 3000)");
    for (range, splits_first) in [(4_500_000, false), (7_500_000, true)] {
        let load = |from: u32| {
            format!(
                "INSERT INTO t SELECT -{from} UNION ALL SELECT generate_series({from} + 1, {from} + 2900)"
            )
        };
        let begin = "BEGIN ISOLATION LEVEL SERIALIZABLE";
        reader.run(&format!(
            "{begin}; SELECT id FROM t WHERE id = {range} + 3001; INSERT INTO side VALUES (1)"
        ));
        if splits_first {
            // The reader's lock must follow its key to a new page.
            cluster.connect().load(&load(range));
        }
        let outcome = loader.outcome(&format!("{begin}; TABLE side; {}", load(range + 3000)));
        let ends = [reader.outcome("COMMIT"), loader.outcome("COMMIT"), outcome];
        assert!(
            ends.iter()
                .any(|end| end.result.as_ref().is_err_and(|failure| failure.code == "40001"))
        );
    }
}

#[test]
fn loaders_share_their_indexes_with_readers_and_maintenance() {
    let cluster = Cluster::preloaded(&[
        "bulkheap.tables = 'all'",
        "wal_consistency_checking = 'btree, gin'",
        "max_wal_size = 200MB",
        "deadlock_timeout = 100ms",
        "bulkheap.index_memory = 1MB",
    ]);
    let mut session = cluster.with_extension();
    session.run(&format!("CREATE EXTENSION amcheck; {SCHEMA}"));
    let standby = cluster.standby();
    let (is_done, merged) = (AtomicBool::new(false), AtomicU64::new(0));
    // Any index must show what the table does, under one snapshot.
    let agree = "DO $$ DECLARE by_table int8; BEGIN
        SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off; SELECT sum(id) INTO by_table FROM t;
        SET LOCAL enable_indexscan = on; SET LOCAL enable_seqscan = off;
        ASSERT by_table IS NOT DISTINCT FROM (SELECT sum(id) FROM (SELECT id FROM t ORDER BY id DESC) AS backward);
        ASSERT by_table IS NOT DISTINCT FROM (SELECT sum(id) FROM t WHERE parent >= 0);
        ASSERT by_table IS NOT DISTINCT FROM (SELECT sum(id) FROM t WHERE name > '');
        SET LOCAL enable_bitmapscan = on;
        ASSERT by_table IS NOT DISTINCT FROM (SELECT sum(id) FROM t WHERE ARRAY[block, parent] && ARRAY(SELECT generate_series(0, 15)));
    END $$";
    let read = |level| format!("BEGIN ISOLATION LEVEL {level}; {agree}; COMMIT");
    let chores = [
        (&cluster, read("REPEATABLE READ")),
        (&cluster, read("SERIALIZABLE")),
        (&standby, format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {agree}; COMMIT")),
        (&cluster, "VACUUM t".to_owned()),
        (&cluster, "REINDEX TABLE CONCURRENTLY t".to_owned()),
        (&cluster, "REINDEX TABLE CONCURRENTLY parent".to_owned()),
        (&cluster, "WITH gone AS (DELETE FROM parent WHERE id = (SELECT (random() * 199)::int) RETURNING id) INSERT INTO parent TABLE gone".to_owned()),
    ];
    catch_up(&mut session, &mut standby.connect());
    let is_expected = |code: &str| ["23505", "23503", "40001", "40P01"].contains(&code);
    scope(|threads| {
        for (server, chore) in &chores {
            threads.spawn(|| {
                while !is_done.load(Relaxed) {
                    if let Err(failure) = server.connect().outcome(chore).result {
                        assert!(is_expected(&failure.code), "{chore}: {failure:?}", chore = *chore);
                    }
                    std::thread::sleep(std::time::Duration::from_millis(150));
                }
            });
        }
        let loaders = [(1, "READ COMMITTED"), (2, "READ COMMITTED"), (3, "SERIALIZABLE")].map(
            |(seed, level)| {
                let (mut session, merged) = (cluster.connect(), &merged);
                threads.spawn(move || {
                    let mut random = Rng::with_seed(seed);
                    for _ in 0..from_env("BULKHEAP_LIVE_LOADS", 12) {
                        let (block, gone) = (random.u64(0..16), random.u64(0..16));
                        let end = if random.u8(0..5) == 0 { "ROLLBACK" } else { "COMMIT" };
                        let loading = format!(
                            "BEGIN ISOLATION LEVEL {level}; {}; {end}",
                            load(block, random.u32(100..4000))
                        );
                        for sql in [format!("DELETE FROM t WHERE block = {gone}"), loading] {
                            match session.outcome(&sql).result {
                                Ok(_) if sql.contains("INSERT") => {
                                    _ = merged.fetch_add(
                                        session.last_load().batched_indexes as u64,
                                        Relaxed,
                                    )
                                }
                                Ok(_) => {}
                                Err(failure) => {
                                    assert!(is_expected(&failure.code), "{sql}: {failure:?}")
                                }
                            }
                            session.run("ROLLBACK");
                        }
                    }
                })
            },
        );
        let ends = loaders.map(|loader| loader.join());
        is_done.store(true, Relaxed);
        assert!(ends.iter().all(Result::is_ok));
    });
    assert!(merged.into_inner() >= 15);
    session.check_integrity("t");
    assert_eq!(session.text("SELECT count(*) = count(DISTINCT id + 0) AND count(*) = count(DISTINCT name || '') FROM t"), "t");
    assert_eq!(session.number("SELECT count(*) FROM t WHERE parent NOT IN (TABLE parent)"), 0);
    let mut replica = standby.connect();
    catch_up(&mut session, &mut replica);
    replica.run("SELECT bt_index_check(indexrelid, true) FROM pg_index WHERE indrelid = 't'::regclass AND indisvalid AND indexrelid::regclass::text !~ 'by_keys'");
    assert_eq!(replica.digest("t"), session.digest("t"));
}
