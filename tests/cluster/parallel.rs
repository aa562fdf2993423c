//! New tables with workers: in the order of a serial plan, or in any below a Gather of stock's.

use std::thread::scope;

use harness::{Cluster, Session, Twin, Way};

use crate::fixtures::*;

const NODE: &str = "BulkheapWrite";
const SOURCE: &str = "INSERT INTO mixed SELECT generate_series(10001, 100000), 'small'; ALTER TABLE mixed SET (parallel_workers = 4); ANALYZE mixed";

fn start(cluster: &Cluster, way: Way) -> Twin {
    let mut twin = Twin::new(cluster, way);
    twin.run(&format!("{MIXED}; {SOURCE}; {}", workers(2)));
    twin
}

fn plan(session: &mut Session, sql: &str) -> String {
    session.text(&format!("EXPLAIN {sql}"))
}

#[test]
fn one_to_four_workers_write_every_row_once() {
    let cluster = Cluster::start(&[LOGICAL]);
    for (way, plan) in [(Way::USING, GATHER), (Way::ALL, "")] {
        let twin = &mut start(&cluster, way);
        twin.run(plan);
        twin.ours.run(CREATE_SLOT);
        for count in 1..=4 {
            twin.run(&workers(count));
            let load = twin.load("BEGIN; SAVEPOINT s; CREATE TABLE t AS TABLE mixed");
            assert_eq!((load.workers, load.rows), (count as i32, 96_000));
            twin.run("RELEASE s; SELECT pg_stat_get_xact_tuples_inserted('t'::regclass); COMMIT");
            assert_decoded(&mut twin.ours);
            twin.run("ALTER TABLE t ADD PRIMARY KEY (id); SET enable_seqscan = off; SELECT count(id) FROM t; RESET enable_seqscan");
            if plan == GATHER {
                twin.same_rows("t")
            } else {
                twin.same_pages("t")
            }
            twin.run("DROP TABLE t; BEGIN; SAVEPOINT s; CREATE TABLE t AS TABLE mixed; ROLLBACK TO s; COMMIT");
        }
        twin.ours.run("SELECT pg_drop_replication_slot('slot')");
    }
}

#[test]
fn every_command_and_setting_stays_correct() {
    let cluster = Cluster::start(&["allow_in_place_tablespaces = on"]);
    cluster.connect().run("CREATE TABLESPACE elsewhere LOCATION ''");
    let twin = &mut start(&cluster, Way::USING);
    twin.run("PREPARE rows AS TABLE mixed");
    let table = |query: &str| format!("CREATE TABLE t AS {query}");
    let gathered = |query: &str| format!("SET LOCAL parallel_tuple_cost = 0; {}", table(query));
    for (sql, has_workers) in [
        ("SELECT * INTO t FROM mixed".to_owned(), true),
        ("CREATE UNLOGGED TABLE t TABLESPACE elsewhere AS TABLE mixed".to_owned(), true),
        (table("SELECT id, id AS again, 7 AS constant, md5(v) FROM mixed WHERE id > 500"), true),
        (table("SELECT id, v, a FROM mixed JOIN (VALUES (1), (2)) AS few (a) ON true"), false),
        (table("SELECT id, (SELECT min(id) FROM mixed) FROM mixed"), false),
        (gathered("SELECT id, id AS again, 7 AS constant, noise(id % 9, 5) FROM mixed"), true),
        (gathered("SELECT id, (SELECT min(id) FROM mixed) FROM mixed"), true),
        (gathered("SELECT generate_series(1, id % 3) FROM mixed"), true),
        (table("TABLE mixed UNION ALL TABLE mixed"), true),
        (format!("SET LOCAL parallel_leader_participation = off; {}", table("TABLE mixed")), true),
        (format!("SET LOCAL transaction_isolation = serializable; {}", table("TABLE mixed")), true),
        (format!("SET LOCAL parallel_tuple_cost = 0; {}", table("TABLE mixed")), true),
        (
            format!(
                "SET LOCAL parallel_tuple_cost = 1e-6; {}",
                table("SELECT id + 1 FROM mixed WHERE id % 2 = 0")
            ),
            true,
        ),
        (
            format!(
                "SET LOCAL parallel_tuple_cost = 0; {}",
                table("SELECT id, v FROM mixed AS a JOIN mixed AS b USING (id, v)")
            ),
            true,
        ),
        (format!("SET LOCAL max_parallel_workers = 0; {}", table("TABLE mixed")), false),
        (format!("SET LOCAL bulkheap.parallel = off; {}", table("TABLE mixed")), false),
        (format!("SET LOCAL temp_file_limit = 100; {}", table("TABLE mixed")), true),
        (format!("SET LOCAL search_path = pg_temp, public; {}", table("TABLE mixed")), true),
        ("CREATE TEMP TABLE t AS TABLE mixed".to_owned(), true),
        ("SET LOCAL parallel_tuple_cost = 0; CREATE TEMP TABLE t AS TABLE mixed".to_owned(), false),
        (table("EXECUTE rows"), false),
        (table("SELECT id FROM mixed WHERE id < 5000 LIMIT 6000"), false),
        (table("SELECT id % 1000 AS id, count(*) FROM mixed GROUP BY 1"), false),
        (table("SELECT id, txid_current() > 0 AS unsafe FROM mixed"), false),
    ] {
        assert_eq!(twin.load(&sql).workers > 0, has_workers, "{sql}");
        twin.same_rows("t");
        twin.run("DROP TABLE t");
    }
    assert_eq!(twin.load(&table("SELECT id FROM mixed ORDER BY id DESC")).workers, 0);
    twin.same_pages("t");
    for sql in ["CREATE MATERIALIZED VIEW m AS TABLE mixed", "REFRESH MATERIALIZED VIEW m"] {
        assert_eq!(twin.load(sql).workers, 2);
        twin.same_rows("m");
    }
}

#[test]
fn a_worker_that_reads_the_new_table_loses_no_page() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::USING);
    twin.run(GATHER);
    twin.run(
        "CREATE FUNCTION peek(n int) RETURNS int STABLE PARALLEL SAFE LANGUAGE plpgsql
         AS 'BEGIN RETURN CASE n % 200 WHEN 0 THEN (SELECT count(*) FROM t) END; END'",
    );
    assert_eq!(twin.load("CREATE TABLE t AS SELECT id, peek(id) FROM mixed").workers, 2);
    twin.same_rows("t");
    twin.run("SET bulkheap.parallel = off; SET parallel_tuple_cost = 0; DROP TABLE t");
    assert_eq!(twin.load("CREATE TABLE t AS SELECT id, peek(id) FROM mixed").workers, 0);
    twin.same_rows("t");
}

#[test]
fn hidden_code_that_reads_the_last_block_loses_no_page() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "CREATE TYPE tag AS ENUM ('x');
         CREATE FUNCTION tag_json(tag) RETURNS json STABLE PARALLEL SAFE LANGUAGE plpgsql AS $$
             DECLARE last tid := format('(%s,1)', greatest(pg_relation_size('t') / 8192 - 1, 0));
             BEGIN PERFORM FROM t WHERE ctid = last; RETURN '1'; END $$;
         CREATE CAST (tag AS json) WITH FUNCTION tag_json(tag);
         CREATE TABLE source AS SELECT n, 'x'::tag AS tag FROM generate_series(1, 40000) AS n;
         ALTER TABLE source SET (parallel_workers = 2); ANALYZE source; {}",
        workers(2)
    ));
    let load =
        "CREATE TABLE t AS SELECT n, to_json(tag)::text, repeat('.', 900) AS pad FROM source";
    twin.stock.run(load);
    for (settings, workers) in
        [("on", 0), ("on; SET parallel_tuple_cost = 0", 2), ("on", 2), ("off", 0)]
    {
        let session = &mut twin.ours;
        assert_eq!(
            session.load(&format!("SET bulkheap.parallel = {settings}; {load}")).workers,
            workers
        );
        assert_eq!(session.digest("t"), twin.stock.digest("t"));
        session.run("DROP TABLE t");
    }
}

#[test]
fn large_rows_need_no_temporary_file() {
    let cluster =
        Cluster::start(&[LOGICAL, "temp_file_limit = 0", "max_parallel_maintenance_workers = 0"]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.ours.run(&format!("SET bulkheap.buffer_size = '1MB'; {CREATE_SLOT}"));
    for plan in ["", GATHER] {
        let load = twin.load(&format!(
            "{plan}; CREATE TABLE t AS SELECT id, repeat('x', CASE id % 200 WHEN 0 THEN 200000 ELSE id % 50 END) AS v FROM mixed",
        ));
        assert!(load.workers == 2 && load.reason.is_empty(), "{load:?}");
        twin.run("SET temp_file_limit = -1");
        assert_decoded(&mut twin.ours);
        twin.same_rows("t");
        twin.run("DROP TABLE t; RESET temp_file_limit");
    }
}

#[test]
fn default_settings_choose_it_for_a_large_table_and_for_nothing_else() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    session.run("CREATE TABLE big AS SELECT generate_series(1, 500000) AS id, 1.5::float8 AS v");
    session.run("CREATE TABLE few AS SELECT generate_series(0, 99) AS k; ANALYZE");
    let select = plan(&mut cluster.connect(), "TABLE big");
    for query in [
        "TABLE big",
        "SELECT * FROM big WHERE id % 2 = 0",
        "SELECT big.* FROM big JOIN few ON k = id % 100",
    ] {
        // As a connection's first statement.
        let load = cluster
            .connect()
            .load(&format!("CREATE TABLE t USING bulkheap AS {query}; DROP TABLE t"));
        assert!(load.workers > 0, "{query}");
    }
    session.run("LOAD 'bulkheap'");
    assert_eq!(plan(&mut session, "TABLE big"), select);
    assert_eq!(plan(&mut session, "CREATE TABLE t AS TABLE big"), select);

    let explained =
        plan(&mut session, "(ANALYZE, VERBOSE) CREATE TABLE t USING bulkheap AS TABLE big");
    assert!(explained.starts_with("Gather") && explained.contains(NODE), "{explained}");
    let sum_of = |label: &str| -> i64 {
        let lines = explained.lines().filter(|line| line.contains(label));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<i64>().unwrap()).sum()
    };
    assert!(explained.contains("Rows Written by Worker 0"), "{explained}");
    assert_eq!(
        (sum_of("Rows Written by"), sum_of("Pages Written by")),
        (500_000, session.last_load().pages)
    );
}

#[test]
fn an_error_a_cancel_or_a_lost_worker_leaves_nothing_behind() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::USING);
    let (session, watcher) = (&mut twin.ours, &mut cluster.connect_to(&twin.database));
    let files = "SELECT count(*) FROM pg_database AS d, pg_ls_dir('base/' || d.oid) AS f
                 WHERE datname = current_database() AND f ~ '^[0-9]+$' AND f::int8 > 16383";
    let (pid, files_before) = (session.pid(), watcher.number(files));
    let sleeper =
        "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND leader_pid IS NOT NULL";
    for count in 1..=4 {
        // With no help from the leader, the planner sees no gain in a single worker.
        session.run(&format!("{}; {GATHER}; SET max_parallel_workers = {count}", workers(4)));
        assert_eq!(
            session.failure("CREATE TABLE t AS SELECT 1 / (id - 90000) FROM mixed").code,
            "22012"
        );
        for (stop, code) in [
            (format!("pg_cancel_backend({pid})"), "57014"),
            (format!("pg_terminate_backend(({sleeper}))"), "57P01"),
        ] {
            // An error reaches the client before its workers are gone.
            watcher
                .wait_for("NOT EXISTS (SELECT FROM pg_stat_activity WHERE leader_pid IS NOT NULL)");
            let failure = scope(|threads| {
                let load = threads.spawn(|| {
                    session.failure(
                        "SET LOCAL parallel_leader_participation = off;
                         CREATE TABLE t AS SELECT id, CASE id WHEN 90000 THEN pg_sleep(40)::text END FROM mixed",
                    )
                });
                watcher.wait_for(&format!("EXISTS ({sleeper})"));
                watcher.run(&format!("SELECT {stop}"));
                load.join().unwrap()
            });
            assert_eq!(failure.code, code);
        }
    }
    // A SQL function's memory, with our node in it, outlives the abort.
    session.run(
        "CREATE FUNCTION fail() RETURNS int LANGUAGE sql AS 'CREATE TABLE t AS SELECT 1 / (id - id) FROM mixed; SELECT 1';
         DO $$ DECLARE n int; BEGIN n := fail(); EXCEPTION WHEN division_by_zero THEN END $$",
    );
    session.run("CHECKPOINT");
    assert_eq!(watcher.number(files), files_before);
    assert_eq!(session.load("CREATE TABLE t AS TABLE mixed").workers, 4);
}

#[test]
fn any_number_of_workers_survives_an_immediate_stop() {
    for level in [&["wal_level = replica"][..], &["wal_level = minimal", "max_wal_senders = 0"]] {
        let mut cluster = Cluster::start(level);
        let twin = &mut start(&cluster, Way::USING);
        for (count, plan) in [(1, ""), (2, ""), (3, GATHER), (4, GATHER)] {
            twin.ours
                .load(&format!("{}; {plan}; CREATE TABLE t{count} AS TABLE mixed", workers(count)));
        }
        cluster.crash_and_recover();
        let mut session = cluster.connect_to(&twin.database);
        for table in ["t1", "t2", "t3", "t4"] {
            assert_eq!(session.digest(table), session.digest("mixed"));
            session.check_integrity(table);
        }
    }
}

#[test]
fn hidden_code_that_is_not_parallel_safe_gets_no_workers() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "CREATE TYPE tag AS ENUM ('x'); CREATE TEMP TABLE label AS SELECT '1'::json AS text;
         CREATE FUNCTION tag_json(tag) RETURNS json STABLE LANGUAGE sql AS 'TABLE label';
         CREATE CAST (tag AS json) WITH FUNCTION tag_json(tag);
         CREATE SEQUENCE s; CREATE DOMAIN counted AS int CHECK (nextval('s') > 0);
         CREATE TYPE pair AS (n counted);
         CREATE TABLE source AS SELECT n, 'x'::tag AS tag FROM generate_series(1, 5000) AS n;
         ANALYZE source; {}",
        workers(2)
    ));
    for (value, workers) in [
        ("n", 2),
        ("to_json(tag)::text", 0),
        ("to_json(source)::text", 0),
        ("jsonb_populate_record(NULL::pair, jsonb_build_object('n', n))", 0),
    ] {
        assert_eq!(
            twin.load(&format!("CREATE TABLE t AS SELECT {value} AS v FROM source")).workers,
            workers
        );
        twin.same_rows("t");
        twin.run("DROP TABLE t");
    }
}
