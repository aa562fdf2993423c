//! Other projects' extensions, preloaded before and after us. `scripts/neighbours` installs them.

use harness::{Cluster, LastLoad, Session, succeed};

use crate::fixtures::*;

/// Runs a test in both orders, with plain heap tables and with tables USING bulkheap.
fn each_way_beside(library: &str, test: impl Fn(&Cluster, &mut Session, &str)) {
    for order in [format!("{library}, bulkheap"), format!("bulkheap, {library}")] {
        for (method, tables) in [("heap", "all"), ("bulkheap", "bulkheap")] {
            let libraries = format!("shared_preload_libraries = '{order}'");
            let cluster = Cluster::start(&[&libraries, &format!("bulkheap.tables = '{tables}'")]);
            let mut session = cluster.with_extension();
            session.run("CREATE EXTENSION amcheck");
            println!("{order}: {method}");
            test(&cluster, &mut session, method);
        }
    }
}

/// Fills `t` from `s` by each command, and runs `check` after each. They have the key `id`, and a column `v`.
fn load_by_each_command(cluster: &Cluster, session: &mut Session, check: impl Fn(&mut Session)) {
    let check = |session: &mut Session| {
        assert_eq!(session.digest("t"), session.digest("s"));
        assert_eq!(session.text("SELECT bulkheap.verify('t')"), "");
        check(session);
    };
    let file = cluster.directory().join("rows").display().to_string();
    session.run(&format!("COPY s TO '{file}'; COPY s TO '{file}.bin' BINARY"));
    for load in [
        "INSERT INTO t TABLE s",
        &format!("COPY t FROM '{file}'"),
        &format!("COPY t FROM '{file}.bin' BINARY"),
        "INSERT INTO t TABLE s ON CONFLICT DO NOTHING; UPDATE t SET id = id",
    ] {
        session.run(&format!("TRUNCATE t; COMMIT; {load}"));
        let load = session.last_load();
        assert_eq!((load.writer.as_str(), load.reason.as_str(), load.rows), ("pages", "", 5000));
        check(session);
    }
    for change in [delete_and_restore, build_indexes, subscribe_anew] {
        change(session);
        check(session);
    }
}

#[track_caller]
fn delete(session: &mut Session, sql: &str) -> LastLoad {
    session.run(sql);
    let load = session.last_load();
    assert!(load.writer == "pages" && load.flushes > 0, "not batched: {sql}\n{load:?}");
    load
}

fn delete_and_restore(session: &mut Session) {
    session.run(
        "CREATE TABLE c (id int REFERENCES t ON DELETE CASCADE) USING bulkheap; CREATE INDEX ON c (id);
         INSERT INTO c SELECT id FROM s; ANALYZE t, c",
    );
    let load = delete(session, "DELETE FROM t WHERE id % 2 = 0");
    assert_eq!((load.rows, load.cascaded_rows, &*load.foreign_key_reason), (2500, 2500, ""));
    assert_eq!(session.digest("c"), session.digest("(SELECT id FROM s WHERE id % 2 = 1)"));
    session.run("DROP TABLE c; INSERT INTO t SELECT * FROM s WHERE id % 2 = 0");
}

fn build_indexes(session: &mut Session) {
    for sql in ["CREATE INDEX ON t (id DESC)", "REINDEX INDEX t_pkey"] {
        session.run("SET bulkheap.min_rows = 10");
        let last = session.number("SELECT max(id) FROM bulkheap.history");
        session.run(sql);
        let built =
            format!("SELECT sum(built_indexes) > 0 FROM bulkheap.history WHERE id > {last}");
        assert_eq!(session.text(&format!("RESET bulkheap.min_rows; {built}")), "t", "{sql}");
    }
}

/// Has a subscription fill `t` by its initial sync, an INSERT and an UPDATE. It sends `v` as text, so
/// the publisher needs no extension.
fn subscribe(session: &mut Session) {
    let publisher = Cluster::start(&[LOGICAL]);
    let mut source = publisher.connect();
    source.run("CREATE TABLE s (id int, v text); CREATE TABLE t (LIKE s, PRIMARY KEY (id))");
    source.copy_in("COPY s FROM STDIN", &session.copy_out("COPY s TO STDOUT")).unwrap();
    source.run("INSERT INTO t SELECT * FROM s WHERE id <= 2500; CREATE PUBLICATION p FOR TABLE t");
    session.run("TRUNCATE t");
    let connection = publisher.connection_string("postgres");
    session.run(&format!("CREATE SUBSCRIPTION s CONNECTION '{connection}' PUBLICATION p"));
    session.wait_for("(SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel)");
    source.run("INSERT INTO t SELECT * FROM s WHERE id > 2500; UPDATE t SET v = v");
    let end = source.text("SELECT pg_current_wal_insert_lsn()");
    source.wait_for(&format!("(SELECT bool_and(replay_lsn >= '{end}') FROM pg_stat_replication)"));
    session.run("DROP SUBSCRIPTION s");
}

fn subscribe_anew(session: &mut Session) {
    let last = session.number("SELECT max(id) FROM bulkheap.history");
    subscribe(session);
    let batched = session.run(&format!(
        "SELECT parsed_rows > 2000, reason FROM bulkheap.history WHERE id > {last} AND rows >= 2500 ORDER BY id"
    ));
    assert_eq!(batched, ["t|NULL"; 2]);
}

mod from_debian {
    use super::*;

    #[test]
    #[ignore = "run scripts/neighbours"]
    fn pgaudit_logs_what_it_does_without_us() {
        let audit = |session: &mut Session, method: &str| {
            session.run(&format!(
                "CREATE EXTENSION pgaudit; CREATE TABLE parent AS {ROWS}; ALTER TABLE parent ADD PRIMARY KEY (id);
                 SET default_table_access_method = {method}; {TABLE}; ALTER TABLE t ADD PRIMARY KEY (id);
                 SET pgaudit.log = 'all'; SET pgaudit.log_client = on; SET pgaudit.log_level = notice;
                 SET pgaudit.log_relation = on; SET pgaudit.log_rows = on"
            ));
            [
                LOAD,
                "COPY t (id) FROM PROGRAM 'seq 5001 9000'",
                "UPDATE t SET v = ''",
                "INSERT INTO t SELECT generate_series(8001, 12000) ON CONFLICT DO NOTHING",
                "CREATE TABLE u AS TABLE t",
                "ALTER TABLE t ALTER id TYPE bigint",
                "CREATE INDEX ON t (v)",
                "REINDEX INDEX t_pkey",
                "DELETE FROM t WHERE id > 100",
            ]
            .map(|sql| session.outcome(sql))
        };
        let stock =
            audit(&mut Cluster::start(&["shared_preload_libraries = pgaudit"]).connect(), "heap");
        assert!(stock.iter().all(|outcome| outcome.notices.concat().contains("AUDIT")));
        each_way_beside("pgaudit", |cluster, session, method| {
            assert_eq!(audit(session, method), stock);
            let batched = "SELECT count(*) FROM bulkheap.history WHERE table_name <> 'parent' AND writer = 'pages'";
            assert_eq!(cluster.connect().number(batched), 9);
            session.run(&format!(
                "DELETE FROM t; ALTER TABLE t ALTER id TYPE int; CREATE TABLE s AS {ROWS}"
            ));
            load_by_each_command(cluster, session, |_| {});
        });
    }

    #[test]
    #[ignore = "run scripts/neighbours"]
    fn pg_partman_makes_plain_children() {
        each_way_beside("pg_partman_bgw", |cluster, session, method| {
            session.run(&format!(
                "CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman; CREATE TABLE s AS {ROWS};
                 CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                 SELECT partman.create_parent('public.t', 'id', 'native', '1000', p_premake => 6)"
            ));
            if method == "bulkheap" {
                session.run("SELECT bulkheap.adopt('t')");
            }
            load_by_each_command(cluster, session, |_| {});
            session.run("SELECT partman.run_maintenance(); INSERT INTO t SELECT generate_series(5001, 9000)");
            let reason = session.last_load().reason;
            assert_eq!(
                reason.contains("not covered by bulkheap.tables: t_p7000"),
                method == "bulkheap",
                "{reason}"
            );
            session.run("INSERT INTO t SELECT generate_series(20000, 22999); SELECT partman.partition_data_id('public.t', 3)");
            assert_eq!(session.text("SELECT count(*), count(*) FILTER (WHERE tableoid = 't_default'::regclass) FROM t"), "12000|0");
        });
    }

    #[test]
    #[ignore = "run scripts/neighbours"]
    fn pg_repack_follows_each_command() {
        each_way_beside("pg_repack", |cluster, session, method| {
            session.run(&format!(
                "CREATE EXTENSION pg_repack; CREATE TABLE s AS {ROWS}; {TABLE} USING {method}; ALTER TABLE t ADD PRIMARY KEY (id)"
            ));
            load_by_each_command(cluster, session, |session| {
                succeed(cluster.tool("pg_repack").args(["--table=t", "postgres"]));
                assert_eq!(session.digest("t"), session.digest("s"));
                session.check_integrity("t");
            });
        });
    }

    #[test]
    #[ignore = "run scripts/neighbours"]
    fn pg_repack_keeps_rows_that_are_loaded_meanwhile() {
        each_way_beside("pg_repack", |cluster, session, method| {
            session.run(&format!(
                "CREATE EXTENSION pg_repack; SET default_table_access_method = {method}; {KEYED};
                 CREATE TABLE twin (LIKE t) USING heap; INSERT INTO twin TABLE t"
            ));
            let file = session.text("SELECT pg_relation_filenode('t')");
            let mut repack = cluster.tool("pg_repack");
            repack.args(["--table=t", "--no-kill-backend", "postgres"]);
            std::thread::scope(|threads| {
                let repack = threads.spawn(|| succeed(&mut repack));
                for round in (1..).take_while(|_| !repack.is_finished()).take(200) {
                    let rows = format!(
                        "SELECT n, 0, 'v' FROM generate_series({round}0001, {round}0500) AS n"
                    );
                    session.load(&format!("INSERT INTO twin {rows}; INSERT INTO t {rows}"));
                    let gone =
                        format!("WHERE id BETWEEN {round}0001 AND {round}0200 OR id % 7 > 8");
                    delete(session, &format!("DELETE FROM twin {gone}; DELETE FROM t {gone}"));
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }
            });
            assert_ne!(session.text("SELECT pg_relation_filenode('t')"), file);
            assert_eq!(session.digest("t"), session.digest("twin"));
            assert_eq!(session.text("SELECT bulkheap.verify('t')"), "");
            assert_eq!(session.text("SELECT amname FROM pg_am AS a JOIN pg_class ON relam = a.oid WHERE relname = 't'"), method);
        });
    }
}

mod from_conda {
    use super::*;

    #[test]
    #[ignore = "run scripts/neighbours"]
    fn pgvector_finds_every_row() {
        each_way_beside("vector", |cluster, session, method| {
            session.run(&format!(
                "CREATE EXTENSION vector;
                 CREATE TABLE s AS SELECT n AS id, ARRAY[n % 70, n / 70, n % 7]::vector(3) AS v FROM generate_series(1, 5000) AS n;
                 CREATE TABLE t (LIKE s, PRIMARY KEY (id)) USING {method}; CREATE INDEX ON t (v);
                 CREATE INDEX near ON t USING hnsw (v vector_l2_ops) WITH (m = 8, ef_construction = 16);
                 CREATE INDEX ON t USING ivfflat (v vector_ip_ops) WITH (lists = 1);
                 SET enable_sort = off; SET hnsw.ef_search = 1000"
            ));
            load_by_each_command(cluster, session, |session| {
                assert!(session.last_load().index_reason.contains("not a B-tree"));
                assert_eq!(
                    session.number("SELECT id FROM t ORDER BY v <-> '[10, 43, 3]' LIMIT 1"),
                    3020
                );
                assert_eq!(
                    session.number(
                        "SELECT count(*) FROM (SELECT id FROM t ORDER BY v <#> '[1, 1, 1]') AS it"
                    ),
                    5000
                );
            });
        });
    }

    #[test]
    #[ignore = "run scripts/neighbours"]
    fn postgis_finds_every_row() {
        each_way_beside("postgis-3", |cluster, session, method| {
            session.run(&format!(
                "CREATE EXTENSION postgis;
                 CREATE TABLE s AS SELECT n AS id, ST_Buffer(ST_Point(n % 70, n / 70, 4326), 0.2, CASE n % 100 WHEN 0 THEN 300 ELSE 2 END)
                     ::geometry(Polygon, 4326) AS v FROM generate_series(1, 5000) AS n;
                 CREATE TABLE t (LIKE s, PRIMARY KEY (id), CHECK (ST_IsValid(v))) USING {method};
                 CREATE INDEX ON t USING gist (v); CREATE INDEX ON t (ST_Centroid(v)); SET enable_seqscan = off"
            ));
            load_by_each_command(cluster, session, |session| {
                let inside =
                    "SELECT count(*) FROM t WHERE v && ST_MakeEnvelope(9.5, 9.5, 29.5, 29.5, 4326)";
                assert_eq!(session.number(inside), 400);
            });
        });
    }
}

#[test]
#[ignore = "run scripts/neighbours"]
fn timescaledb_gives_the_rows_that_it_does_without_us() {
    let run = |libraries: &str| {
        let cluster = Cluster::start(&[&format!("shared_preload_libraries = '{libraries}'"), ALL]);
        let session = &mut cluster.connect();
        // TimescaleDB 2.19 finds no parent in a hypertable once a foreign key's query has a generic plan.
        session.run("CREATE EXTENSION timescaledb; SET plan_cache_mode = force_custom_plan");
        session.run(&format!(
            "CREATE EXTENSION amcheck; CREATE TABLE s AS {ROWS}; CREATE TABLE p AS TABLE s; ALTER TABLE p ADD PRIMARY KEY (v);
             CREATE TABLE t (id int PRIMARY KEY, v text REFERENCES p (v) ON DELETE CASCADE);
             SELECT create_hypertable('t', by_range('id', 2600)); CREATE TABLE c (id int REFERENCES t ON DELETE CASCADE);
             CREATE INDEX ON c (id)"
        ));
        let mut seen = Vec::new();
        for sql in [
            "INSERT INTO t TABLE s",
            "INSERT INTO c SELECT id FROM s",
            "INSERT INTO c SELECT id + 1 FROM s",
            "CREATE INDEX ON t (v)",
            "REINDEX TABLE t",
            "ANALYZE; DELETE FROM p WHERE id % 3 = 0",
            "DELETE FROM t WHERE id % 3 = 1",
            "INSERT INTO p SELECT * FROM s WHERE id % 3 = 0",
            "INSERT INTO t TABLE s ON CONFLICT (id) DO UPDATE SET v = 'v1'",
            "UPDATE t SET v = 'v' || id",
            "COPY t (id) FROM PROGRAM 'seq 5001 9000'",
            "MERGE INTO t USING s ON t.id = s.id + 7000 WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (s.id + 7000, s.v)",
        ] {
            let outcome = session.outcome(sql).result.map_err(|failure| failure.code);
            assert_eq!(outcome.is_err(), sql.contains("id + 1"), "{sql}: {outcome:?}");
            seen.push(format!("{outcome:?} {:?}", ["p", "t", "c"].map(|it| session.digest(it))));
        }
        session.run("SELECT bt_index_check(indexrelid, true) FROM pg_index WHERE indrelid IN (SELECT show_chunks('t'))");
        session.run("DROP TABLE c");
        subscribe(session);
        seen.extend(["t", "(TABLE ONLY t)"].map(|it| session.digest(it)));
        if libraries.contains("bulkheap") {
            let history = "SELECT table_name, built_indexes, batched_foreign_keys, foreign_key_reason ~ 'its rows: c_id_fkey', reason
                FROM bulkheap.history WHERE command = 'INSERT' AND table_name = 'c' AND outcome = 'committed'";
            session.run("CREATE EXTENSION bulkheap");
            assert_eq!(session.text(history), "c|0|0|t|NULL");
            let chunks = "SELECT count(*) > 3, sum(built_indexes + batched_foreign_keys) FROM bulkheap.history
                WHERE table_name ~ 'chunk' OR command = 'DELETE'";
            assert_eq!(session.text(chunks), "t|0");
        }
        seen
    };
    let stock = run("timescaledb");
    assert_eq!(run("timescaledb, bulkheap"), stock);
    assert_eq!(run("bulkheap, timescaledb"), stock);
}
