//! INSERT ... ON CONFLICT.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::thread::scope;

use fastrand::Rng;
use harness::{Cluster, Twin, Way, each_way, from_env};

use crate::fixtures::*;

const DO_UPDATE: &str = "ON CONFLICT (id) DO UPDATE SET k = excluded.k, v = t.v || excluded.v";

/// Half of its keys are in [`KEYED`].
fn upsert(clause: &str) -> String {
    format!(
        "INSERT INTO t SELECT n, n % 90, 'new' FROM generate_series(2, 10000, 2) AS n ORDER BY hashint4(n) {clause}"
    )
}

#[test]
fn both_forms_give_stocks_rows_and_counts() {
    each_way(|twin| {
        twin.run(&format!("{KEYED}; {ANNOUNCE}; CREATE INDEX ON t (v); BEGIN"));
        for setup in [
            "",
            "ALTER TABLE t ADD twice int GENERATED ALWAYS AS (k * 2) STORED",
            "CREATE TRIGGER a AFTER INSERT OR UPDATE ON t FOR EACH ROW WHEN (NEW.id % 50 = 0) EXECUTE FUNCTION announce()",
            "CREATE TRIGGER b BEFORE INSERT OR UPDATE ON t FOR EACH ROW WHEN (NEW.id % 70 = 0) EXECUTE FUNCTION announce()",
        ] {
            twin.run(&format!("{setup}; SAVEPOINT s"));
            for clause in [
                "ON CONFLICT DO NOTHING",
                DO_UPDATE,
                &format!("{DO_UPDATE} WHERE t.k % 3 = 0"),
                &format!("{DO_UPDATE} RETURNING id, v, xmax = 0"),
            ] {
                let load = twin.changes(&upsert(clause), 2);
                assert!(
                    load.command == "INSERT" && load.index_reason.contains("ON CONFLICT: t_pkey."),
                    "{load:?}"
                );
                twin.same_rows("t");
                twin.run("ROLLBACK TO s");
            }
        }
    });
}

#[test]
fn explain_counts_what_stock_counts() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(KEYED);
    let mut statements =
        vec![upsert(&format!("{DO_UPDATE} WHERE t.k % 3 = 0")), upsert("ON CONFLICT DO NOTHING")];
    if twin.ours.major_version() >= 15 {
        statements.push(
            "MERGE INTO t USING generate_series(1, 12000) AS n ON id = n WHEN MATCHED AND k < 10 THEN DELETE
             WHEN MATCHED AND k < 50 THEN UPDATE SET v = '' WHEN NOT MATCHED THEN INSERT VALUES (n)".into(),
        );
    }
    for sql in statements {
        let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|side| {
            let plan = side.run(&format!("EXPLAIN ANALYZE {sql}"));
            plan.into_iter()
                .filter(|line| line.contains("Tuples") || line.contains("Conflict"))
                .collect::<Vec<_>>()
        });
        assert!(!stock.is_empty() && stock == ours, "{stock:?}\n{ours:?}");
        assert_eq!(twin.ours.last_load().writer, "pages");
    }
}

#[test]
fn a_key_that_comes_twice_meets_its_own_row() {
    each_way(|twin| {
        twin.run(KEYED);
        for key in [4000, 6000] {
            let twice =
                format!("INSERT INTO t SELECT generate_series(3000, 7000) UNION ALL SELECT {key}");
            twin.fails(&format!("{twice} {DO_UPDATE}"), "21000");
            twin.changes(
                &format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {twice} ON CONFLICT DO NOTHING"),
                1,
            );
            twin.same_rows("t");
            twin.run("ROLLBACK");
        }
    });
}

#[test]
fn every_kind_of_arbiter_decides_as_in_stock() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    let mut arbiters = vec![
        ("CREATE UNIQUE INDEX ON t (id); CREATE UNIQUE INDEX ON t (v)", "", 1),
        ("CREATE UNIQUE INDEX ON t (lower(v)) WHERE id > 100", "(lower(v)) WHERE id > 100", 1),
        ("CREATE UNIQUE INDEX ON t (v DESC, id)", "(id, v)", 1),
        ("ALTER TABLE t ADD EXCLUDE (id WITH =)", "", 0),
        ("", "", 1),
    ];
    if twin.ours.major_version() >= 15 {
        arbiters.push(("CREATE UNIQUE INDEX ON t (id, v) NULLS NOT DISTINCT", "(id, v)", 1));
    }
    for (indexes, target, batched) in arbiters {
        twin.run(&format!(
            "CREATE TABLE t (id int, k int, v text); CREATE INDEX ON t (k); {indexes}"
        ));
        let rows = "SELECT nullif(n % 1500, 7), n, 'v' || nullif(n % 1000, 9) FROM generate_series(1, 6000) AS n";
        twin.changes(&format!("INSERT INTO t {rows} ON CONFLICT {target} DO NOTHING"), batched);
        twin.same_rows("t");
        twin.run("DROP TABLE t");
    }
    twin.run(&format!("{KEYED}; ALTER TABLE t ADD UNIQUE (v) DEFERRABLE"));
    twin.fails(&upsert("ON CONFLICT DO NOTHING"), "55000");
    // Another unique index is no arbiter, whether its key is kept or not.
    twin.run("ALTER TABLE t DROP CONSTRAINT t_v_key, ADD UNIQUE (v)");
    let rows = "SELECT n, 0, CASE n WHEN 5001 THEN 'v4000' END FROM generate_series(1, 5001) AS n";
    twin.fails(&format!("INSERT INTO t {rows} ON CONFLICT (id) DO UPDATE SET k = 0"), "23505");
    twin.same_rows("t");
}

#[test]
fn partitions_policies_and_foreign_keys_are_stocks() {
    each_way(|twin| {
        twin.run(
            "CREATE TABLE parent (k int PRIMARY KEY); INSERT INTO parent SELECT generate_series(0, 99);
             CREATE TABLE t (id int PRIMARY KEY, k int REFERENCES parent, v text) PARTITION BY HASH (id);
             CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE t1 (v text, k int, id int NOT NULL);
             ALTER TABLE t ATTACH PARTITION t1 FOR VALUES WITH (MODULUS 2, REMAINDER 1); CREATE INDEX ON t (k);
             INSERT INTO t SELECT n, n % 100, 'v' FROM generate_series(1, 5000) AS n;
             ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id <> 4000 OR k <> 0); GRANT ALL ON t TO alice",
        );
        twin.fails(&format!("SET LOCAL ROLE alice; {}", upsert(DO_UPDATE)), "42501");
        twin.fails(
            &upsert("ON CONFLICT (id) DO UPDATE SET k = CASE t.id WHEN 4000 THEN 100 ELSE 1 END"),
            "23503",
        );
        twin.fails(&upsert("ON CONFLICT (id) DO UPDATE SET id = -t.id"), "0A000");
        assert_eq!(twin.changes(&upsert(DO_UPDATE), 2).batched_foreign_keys, 2);
        twin.same_rows("t");
    });
}

/// Older minor releases allow each of these, and 17.12 refuses them.
#[test]
fn a_hidden_conflicting_row_is_checked_as_this_minor_release_does() {
    each_way(|twin| {
        twin.run(&format!(
            "{KEYED}; CREATE VIEW w AS SELECT * FROM t WHERE id <> 4000; GRANT ALL ON t TO alice;
             ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id <> 4000 OR v = 'new')"
        ));
        for sql in [
            format!("SET LOCAL ROLE alice; {} WHERE t.id <> 4000", upsert(DO_UPDATE)),
            upsert(DO_UPDATE).replace("INTO t", "INTO w AS t"),
        ] {
            let stock = twin.stock.outcome(&sql);
            assert_eq!(twin.ours.outcome(&sql), stock, "{sql}");
            assert!(stock.result.is_err() || twin.ours.last_load().batched_indexes > 0);
            twin.same_rows("t");
        }
    });
}

/// From 17.12 it takes one on each.
#[test]
fn conflicting_rows_get_this_minor_releases_predicate_locks() {
    let cluster = Cluster::start(&["max_pred_locks_per_transaction = 10000"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(KEYED);
    twin.run("BEGIN ISOLATION LEVEL SERIALIZABLE");
    twin.changes(&upsert("ON CONFLICT DO NOTHING"), 1);
    let locks = "SELECT string_agg(concat_ws(' ', locktype, page, tuple), ',' ORDER BY page, tuple) FROM pg_locks
        WHERE mode = 'SIReadLock' AND relation = 't'::regclass AND pid = pg_backend_pid()";
    assert_eq!(twin.ours.run(locks), twin.stock.run(locks));
}

/// The index on `pause` stops a row between its probe and its arbiter's entry.
#[test]
fn a_killed_row_leaves_no_entry_for_the_next_row_in_its_place() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'", "enable_seqscan = off"]);
    let (mut upserter, mut other, mut watcher) =
        (cluster.with_extension(), cluster.connect(), cluster.connect());
    upserter.run(
        "CREATE FUNCTION pause(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             IF current_setting('application_name') = 'upserter' AND id IN (500, 501) THEN PERFORM pg_advisory_xact_lock(id); END IF;
             RETURN id;
         END $$; SET application_name = upserter",
    );
    let pid = upserter.pid();
    // The server takes the rows of a statement with RETURNING.
    for end in ["", "RETURNING id"] {
        upserter.run(
            "CREATE TABLE t (id int, k int, v text); CREATE INDEX ON t (k); CREATE INDEX ON t (v); CREATE INDEX ON t (pause(id));
             CREATE UNIQUE INDEX ON t (id); CREATE INDEX ON t ((k + 1))",
        );
        other.run("SELECT pg_advisory_lock(500), pg_advisory_lock(501)");
        scope(|threads| {
            threads.spawn(|| {
                upserter.run(&format!("INSERT INTO t SELECT n, n, n FROM generate_series(1, 900) AS n ON CONFLICT DO NOTHING {end}"))
            });
            let waits_for = |id| {
                format!(
                    "EXISTS (SELECT FROM pg_locks WHERE pid = {pid} AND NOT granted AND objid = {id})"
                )
            };
            watcher.wait_for(&waits_for(500));
            other.run("INSERT INTO t VALUES (500, 0, ''); SELECT pg_advisory_unlock(500)");
            watcher.wait_for(&waits_for(501));
            other.run("VACUUM (INDEX_CLEANUP ON) t");
            other.run("SELECT pg_advisory_unlock(501)");
        });
        assert_eq!(upserter.last_load().batched_indexes, 4);
        other.run("INSERT INTO t SELECT -n FROM generate_series(1, 40) AS n");
        for key in ["k = 500", "v = '500'", "k + 1 = 501"] {
            assert_eq!(other.text(&format!("SELECT id FROM t WHERE {key}")), "");
        }
        other.check_integrity("t");
        other.run("DROP TABLE t");
    }
}

/// Each statement takes its keys in order, so stock has no deadlock.
#[test]
fn many_upserters_of_the_same_keys_all_succeed() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'", "bulkheap.index_memory = 1MB"]);
    let mut session = cluster.with_extension();
    session.run(
        "CREATE TABLE parent (k int PRIMARY KEY); INSERT INTO parent SELECT generate_series(0, 99);
         CREATE TABLE t (id int PRIMARY KEY, k int REFERENCES parent, hits int, name text);
         CREATE INDEX ON t (k); CREATE INDEX ON t (name)",
    );
    let (hits, batched) = (AtomicI64::new(0), AtomicI64::new(0));
    scope(|threads| {
        let upserters = (0..12).map(|seed| {
            let (mut session, hits, batched) = (cluster.connect(), &hits, &batched);
            threads.spawn(move || {
                let mut random = Rng::with_seed(seed);
                let level = ["READ COMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"][seed as usize % 4];
                for round in 0..from_env("BULKHEAP_LIVE_LOADS", 8) {
                    let action = ["NOTHING", "UPDATE SET hits = t.hits + 1, k = excluded.k"][random.usize(..2)];
                    let end = ["", "RETURNING 1"][random.usize(..2)];
                    let first = round * 1000 + random.u64(..500);
                    let outcome = session.outcome(&format!(
                        "BEGIN ISOLATION LEVEL {level}; INSERT INTO t SELECT n, (n + {seed}) % 100, 1, md5(n::text)
                             FROM generate_series({first}, {first} + 1500) AS n ON CONFLICT (id) DO {action} {end}; COMMIT"
                    ));
                    match outcome.result {
                        Ok((_, counts)) => {
                            hits.fetch_add(counts[1] as i64, Relaxed);
                            batched.fetch_add(session.last_load().batched_indexes.into(), Relaxed);
                        }
                        Err(failure) => {
                            assert!(failure.code == "40001" && level != "READ COMMITTED", "{failure:?}");
                            session.run("ROLLBACK");
                        }
                    }
                }
            })
        });
        let upserters: Vec<_> = upserters.collect();
        while !upserters.iter().all(|upserter| upserter.is_finished()) {
            session.run("VACUUM t");
            session.run("SELECT pg_sleep(0.05)");
        }
    });
    assert!(batched.into_inner() > 20);
    assert_eq!(session.number("SELECT sum(hits) FROM t"), hits.into_inner());
    assert_eq!(session.text("SELECT count(*) = count(DISTINCT id + 0) FROM t"), "t");
    session.check_integrity("t");
}

#[test]
fn entries_may_overfill_a_leaf_that_vacuum_has_emptied() {
    each_way(|twin| {
        twin.run(&format!("{KEYED}; CREATE INDEX ON t ((id + 0)); DELETE FROM t WHERE id > 2500"));
        twin.run("VACUUM t");
        twin.changes(&upsert(DO_UPDATE), 2);
        twin.same_rows("t");
    });
}

#[test]
fn a_row_that_its_locker_deletes_is_a_serialization_failure() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let (mut upserter, mut locker) = (cluster.with_extension(), cluster.connect());
    upserter.run(KEYED);
    locker.run("BEGIN; SELECT FROM t WHERE id = 100 FOR UPDATE");
    let pid = upserter.pid();
    let failure = scope(|threads| {
        let upsert = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {}", upsert(DO_UPDATE));
        let running = threads.spawn(move || upserter.failure(&upsert));
        wait_until_blocked(&mut cluster.connect(), pid);
        locker.run("DELETE FROM t WHERE id = 100; COMMIT");
        running.join().unwrap()
    });
    assert_eq!(failure.message, "could not serialize access due to concurrent delete");
}

#[test]
fn the_owner_needs_privileges_on_the_parent_though_the_first_keys_are_null() {
    each_way(|twin| {
        twin.run(
            "SET ROLE alice; CREATE TABLE parent (k int PRIMARY KEY); INSERT INTO parent VALUES (1);
             CREATE TABLE t (id int PRIMARY KEY, k int REFERENCES parent); REVOKE ALL ON parent FROM alice",
        );
        let rows = "SELECT n, CASE WHEN n > 5 THEN 1 END FROM generate_series(1, 200) AS n";
        twin.fails(&format!("INSERT INTO t {rows} ON CONFLICT DO NOTHING"), "42501");
    });
}

#[test]
fn clustered_keys_are_found_among_dead_versions_and_emptied_leaves() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    for key in ["id", "id DESC", "v, id"] {
        twin.run(&format!("CREATE TABLE t (id int, k int, v text); CREATE UNIQUE INDEX key ON t ({key}); CREATE INDEX ON t (k)"));
        let target = key.trim_end_matches(" DESC");
        for (round, step) in [3, 2, 1, 1, 1].into_iter().enumerate() {
            twin.changes(
                &format!(
                "INSERT INTO t SELECT n, {round}, n / 700 FROM generate_series(1, 9000, {step}) AS n
                 ON CONFLICT ({target}) DO UPDATE SET k = t.k + 1"
            ),
                1,
            );
            twin.same_rows("t");
            twin.run(&format!("DELETE FROM t WHERE id / 1500 = {round} OR id % 7 = {round}"));
            if round % 2 == 1 {
                twin.run("VACUUM t");
            }
        }
        twin.run("DROP TABLE t");
    }
}

#[test]
fn an_arbiters_statistics_are_stocks() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("BEGIN; {KEYED}"));
    twin.changes(&upsert("ON CONFLICT DO NOTHING"), 1);
    let counts = twin.run(
        "SELECT pg_stat_get_xact_numscans(key) || ' ' || pg_stat_get_xact_tuples_returned(key) || ' ' || pg_stat_get_xact_tuples_fetched(key)
         FROM CAST('t_pkey' AS regclass) AS key",
    );
    assert_eq!(counts, ["5000 2500 2500"]);
}
