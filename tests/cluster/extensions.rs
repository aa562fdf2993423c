//! Other projects' extensions, preloaded before and after us. `scripts/neighbours` installs them.

use harness::{Cluster, Session, succeed};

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

/// Fills `t` from `s` by each command, and runs `check` after each. `t` has the key `id`.
fn load_by_each_command(cluster: &Cluster, session: &mut Session, check: impl Fn(&mut Session)) {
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
        assert_eq!(session.digest("t"), session.digest("s"));
        assert_eq!(session.text("SELECT bulkheap.verify('t')"), "");
        check(session);
    }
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
            ]
            .map(|sql| session.outcome(sql))
        };
        let stock =
            audit(&mut Cluster::start(&["shared_preload_libraries = pgaudit"]).connect(), "heap");
        assert!(stock.iter().all(|outcome| outcome.notices.concat().contains("AUDIT")));
        each_way_beside("pgaudit", |cluster, session, method| {
            assert_eq!(audit(session, method), stock);
            let batched = "SELECT count(*) FROM bulkheap.history WHERE table_name <> 'parent' AND writer = 'pages'";
            assert_eq!(cluster.connect().number(batched), 6);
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
                     ::geometry(Polygon, 4326) AS shape FROM generate_series(1, 5000) AS n;
                 CREATE TABLE t (LIKE s, PRIMARY KEY (id), CHECK (ST_IsValid(shape))) USING {method};
                 CREATE INDEX ON t USING gist (shape); CREATE INDEX ON t (ST_Centroid(shape)); SET enable_seqscan = off"
            ));
            load_by_each_command(cluster, session, |session| {
                let inside = "SELECT count(*) FROM t WHERE shape && ST_MakeEnvelope(9.5, 9.5, 29.5, 29.5, 4326)";
                assert_eq!(session.number(inside), 400);
            });
        });
    }
}
