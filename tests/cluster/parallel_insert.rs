//! INSERT ... SELECT with workers, which scan, check and encode its rows.

use std::thread::scope;

use harness::{Cluster, LastLoad, Session, Twin, Way};

use crate::fixtures::*;

const LOAD: &str = "INSERT INTO t TABLE source";
const ROWS: i64 = 60_000;
const CLASS: &str = "CREATE FUNCTION compare(a int, b int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT btint4cmp(a, b)';
    CREATE OPERATOR CLASS own FOR TYPE int USING btree AS OPERATOR 1 <, OPERATOR 3 =, FUNCTION 1 compare(int, int)";

/// So that the workers get every row, however slowly they start.
fn only_workers(count: u32) -> String {
    format!("{}; SET parallel_leader_participation = off", workers(count))
}

fn start(cluster: &Cluster, way: Way) -> Twin {
    let mut twin = Twin::new(cluster, way);
    twin.run(&format!(
        "{NOISE}; CREATE TABLE source USING heap WITH (parallel_workers = 4) AS
             SELECT n AS id, CASE WHEN n % 4999 = 0 THEN noise(n, 20000) WHEN n % 13 > 0 THEN repeat('v', n % 90) END AS v
             FROM generate_series(1, {ROWS}) AS n; ANALYZE source"
    ));
    twin.ours.run(&format!("{}; SET bulkheap.buffer_size = '1MB'", only_workers(2)));
    twin
}

fn plans_workers(session: &mut Session, sql: &str) -> bool {
    session.text(&format!("EXPLAIN (VERBOSE) {sql}")).contains("BulkheapWrite")
}

/// The sum of an EXPLAIN ANALYZE's figures with this label.
fn sum_of(explained: &str, label: &str) -> i64 {
    let lines = explained.lines().filter(|line| line.contains(label));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<i64>().unwrap()).sum()
}

/// Runs a load of which the workers must write at least a third.
#[track_caller]
fn written_by_workers(twin: &mut Twin, sql: &str) -> LastLoad {
    twin.stock.run(sql);
    let explained = twin.ours.text(&format!("EXPLAIN ANALYZE {sql}"));
    let load = twin.was_batched();
    assert_eq!(sum_of(&explained, "Rows Written by"), load.rows, "{explained}");
    assert!(3 * sum_of(&explained, "Rows Written by Worker") > load.rows, "{explained}");
    load
}

#[test]
fn workers_write_beside_indexes_keys_and_a_decoder() {
    let cluster = Cluster::start(&[LOGICAL, "logical_decoding_work_mem = 64kB"]);
    for (way, count) in [(Way::USING, 2), (Way::ALL, 4)] {
        let twin = &mut start(&cluster, way);
        twin.run(
            "CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent SELECT generate_series(1, 120000);
             CREATE TABLE t (id int PRIMARY KEY REFERENCES parent, v text CHECK (v <> 'x'));
             CREATE INDEX ON t (length(v)); CREATE INDEX ON t USING hash (id)",
        );
        twin.ours.run(CREATE_SLOT);
        twin.ours.run(&only_workers(count));
        twin.run("BEGIN ISOLATION LEVEL SERIALIZABLE; SAVEPOINT a; SAVEPOINT b");
        let load = written_by_workers(twin, LOAD);
        let figures = (load.workers, load.rows, load.batched_indexes, load.batched_foreign_keys);
        assert_eq!(figures, (count as i32, ROWS, 2, 1), "{load:?}");
        // With 30 bytes of waiting entries for each row.
        assert!(load.peak_memory <= (1 << 20) + 30 * ROWS, "{load:?}");
        twin.run("RELEASE a; SELECT pg_stat_get_xact_tuples_inserted('t'::regclass); COMMIT");
        twin.run("BEGIN; SAVEPOINT s; INSERT INTO t SELECT id + 60000, v FROM source; ROLLBACK TO s; COMMIT");
        twin.run("ANALYZE t; INSERT INTO t SELECT id + 60000, v FROM t");
        assert!(twin.was_batched().workers > 0);
        assert_decoded(&mut twin.ours);
        twin.same_rows("t");
        twin.run("SELECT count(*) FROM parent WHERE xmax <> 0");
        twin.ours.run("SELECT pg_drop_replication_slot('slot')");
    }
}

#[test]
fn workers_fill_in_columns_and_check_a_partitions_bounds() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE whole (gone int, id int NOT NULL, again int, v text, w text DEFAULT 'w',
             twice int GENERATED ALWAYS AS (id * 2) STORED, UNIQUE (id)) PARTITION BY RANGE (id);
         CREATE TABLE t PARTITION OF whole FOR VALUES FROM (0) TO (100000); ALTER TABLE whole DROP gone",
    );
    let load =
        written_by_workers(twin, "INSERT INTO t (id, again, v) SELECT id, id, v FROM source");
    assert_eq!(load.batched_indexes, 1);
    twin.fails("INSERT INTO t (id) SELECT id + 60000 FROM source", "23514");
    twin.same_rows("t");
}

#[test]
fn new_storage_and_free_space_are_used_as_in_a_serial_load() {
    for level in [&["wal_level = replica"][..], &["wal_level = minimal", "max_wal_senders = 0"]] {
        let mut cluster = Cluster::start(level);
        let twin = &mut start(&cluster, Way::ALL);
        let table = "CREATE TABLE t (id int PRIMARY KEY, v text)";
        twin.load(&format!("{table}; {LOAD}"));
        twin.same_rows("t");
        twin.run("BEGIN; TRUNCATE t");
        assert_eq!(written_by_workers(twin, LOAD).deferred_indexes, 1);
        twin.run("COMMIT");
        for round in 1..=3 {
            twin.run("DELETE FROM t WHERE hashint4(id) % 5 <> 0");
            twin.run("VACUUM t");
            twin.load(&format!("INSERT INTO t SELECT id + {round} * {ROWS}, v FROM source"));
        }
        twin.about_as_small("SELECT pg_relation_size('t')", "three rounds");
        let digest = twin.stock.digest("t");
        cluster.crash_and_recover();
        let mut session = cluster.connect_to(&twin.database);
        assert_eq!(session.digest("t"), digest);
        session.check_integrity("t");
    }
}

#[test]
fn only_what_is_listed_gets_workers() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(&format!(
        "CREATE FUNCTION safe(n int) RETURNS int IMMUTABLE PARALLEL SAFE LANGUAGE plpgsql
             AS 'BEGIN RETURN n; EXCEPTION WHEN others THEN RETURN NULL; END';
         CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TABLE calls (n int);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO calls VALUES (NEW.id); RETURN NEW; END';
         CREATE TABLE few AS SELECT generate_series(0, 9) AS k; CREATE TEMP TABLE own AS TABLE few; ANALYZE few, own;
         CREATE TYPE pair AS (a int, b int); {OTHER_METHOD}; CREATE TABLE odd USING other AS TABLE few; ANALYZE odd;
         {TABLE}; GRANT ALL ON source TO alice"
    ));
    let trigger = |when: &str| format!("CREATE TRIGGER it {when} EXECUTE FUNCTION note()");
    let query = |query: &str| format!("INSERT INTO t {query}");
    let (load, none) = (|| LOAD.to_owned(), String::new);
    let policy = "GRANT ALL ON t TO alice; ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id > 0); SET ROLE alice";
    let pairs = "ALTER TABLE source ADD p pair; ALTER TABLE t ADD p pair";
    let allowed = [
        ("ALTER TABLE t ADD CHECK (id > 0), ADD at date DEFAULT now()".to_owned(), load()),
        ("ALTER TABLE t ALTER id TYPE positive".into(), load()),
        ("ALTER TABLE t ADD n serial".into(), query("SELECT *, id FROM source")),
        ("DROP TABLE t; CREATE TEMP TABLE t (LIKE source)".into(), load()),
        (pairs.into(), load()),
        (trigger("BEFORE INSERT ON t"), load()),
        (trigger("AFTER INSERT ON t REFERENCING NEW TABLE AS new"), load()),
        (trigger("AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id % 999 = 7)"), load()),
        (none(), query("SELECT id, k FROM source JOIN few ON k = id % 20")),
        (none(), query("SELECT id, left(gen_random_uuid()::text, 0) FROM source")),
    ];
    let others = [
        ("ALTER TABLE t ADD CHECK (safe(id) > 0)".to_owned(), load()),
        ("ALTER TABLE t ADD g int GENERATED ALWAYS AS (safe(id)) STORED".into(), load()),
        ("CREATE INDEX ON t (safe(id))".into(), load()),
        (format!("{CLASS}; CREATE INDEX ON t (id own)"), load()),
        ("ALTER TABLE t ADD n serial".into(), load()),
        ("ALTER TABLE t ADD n int GENERATED ALWAYS AS IDENTITY".into(), load()),
        (format!("DROP TABLE t; {}", hash_partitions(2)), load()),
        (trigger("BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.id = 7)"), load()),
        (policy.into(), load()),
        (pairs.into(), query("SELECT id, v, greatest(p, p) FROM source")),
        (none(), query("SELECT safe(id) FROM source")),
        (none(), query("SELECT id, current_schema FROM source")),
        (none(), query("SELECT id, current_setting('TimeZone') FROM source")),
        ("SELECT setseed(0.5)".into(), query("SELECT id, random() FROM source")),
        (none(), query("SELECT id FROM source WHERE gen_random_uuid()::text <> ''")),
        (none(), query("SELECT id, k FROM source JOIN own ON k = id % 20")),
        (none(), query("SELECT id, k FROM source JOIN odd ON k = id % 20")),
        (none(), query("SELECT id % 1000, max(left(v, 9)) FROM source GROUP BY 1")),
        (none(), query("SELECT id FROM source ORDER BY id DESC")),
        (none(), query("SELECT id + (SELECT max(id) FROM source) FROM source")),
        (none(), query("SELECT id FROM source LIMIT 59000")),
        (none(), query("SELECT id FROM source FOR SHARE")),
        (none(), query("SELECT id FROM source RETURNING id")),
        ("SET LOCAL bulkheap.parallel = off".into(), load()),
        ("SET LOCAL max_parallel_workers = 0".into(), load()),
        ("SET LOCAL max_parallel_workers_per_gather = 0".into(), load()),
    ];
    for (number, (change, sql)) in allowed.iter().chain(&others).enumerate() {
        twin.run(&format!("BEGIN; {change}"));
        let is_planned = plans_workers(&mut twin.ours, sql);
        twin.run(&format!("{sql}; RESET ROLE; TABLE calls"));
        assert_eq!(
            is_planned && twin.was_batched().workers > 0,
            number < allowed.len(),
            "{change}; {sql}"
        );
        twin.run("SET LOCAL max_parallel_workers_per_gather = 0");
        twin.same_rows("t");
        twin.run("ROLLBACK; TRUNCATE t");
    }
}

#[test]
fn each_call_and_subquery_runs_as_often_as_in_stock() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.load(
        "CREATE TABLE t (id int, a uuid DEFAULT gen_random_uuid(), b uuid DEFAULT gen_random_uuid());
         INSERT INTO t SELECT id FROM source",
    );
    twin.load(
        "CREATE TABLE made AS SELECT v, gen_random_uuid() AS a, gen_random_uuid() AS b FROM source",
    );
    twin.run("SELECT FROM t WHERE a = b UNION ALL SELECT FROM made WHERE a = b");
    for unused in
        ["(SELECT id FROM source) > 0", "EXISTS (SELECT FROM source WHERE 1 / (id - id) > 0)"]
    {
        twin.load(&format!(
            "INSERT INTO t (id, a) SELECT id, NULL FROM source WHERE id > 0 OR {unused}"
        ));
    }
}

#[test]
fn a_range_that_a_worker_cannot_hand_over_keeps_its_place() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (id int, v text); CREATE TABLE few AS SELECT generate_series(1, 400) AS k; ANALYZE few");
    for query in [
        // Neither fits a chunk: one row, and the rows that come of one block.
        "SELECT id, CASE WHEN id % 9000 = 0 THEN repeat('x', 1000000) END FROM source",
        "SELECT id, k FROM source LEFT JOIN few ON id BETWEEN 30000 AND 30200 AND k > id % 2 WHERE id % 2 = 0 OR id > 29000",
    ] {
        let load = twin.load(&format!(
            "TRUNCATE t; ALTER TABLE t SET (fillfactor = 100); INSERT INTO t {query}"
        ));
        assert_eq!(load.workers, 2);
        twin.same_rows("t");
        assert_eq!(twin.ours.text("SELECT bool_and(is_next) FROM (SELECT id >= lag(id) OVER (ORDER BY ctid) AS is_next FROM t WHERE length(v) < 9 IS NOT FALSE) AS all_rows"), "t");
    }
}

#[test]
fn a_kept_plan_is_judged_each_time_that_it_runs() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(&format!(
        "{TABLE}; SET plan_cache_mode = force_generic_plan; PREPARE load AS INSERT INTO t SELECT * FROM source WHERE id > $1"
    ));
    for (change, workers) in [("", 2), ("SET LOCAL bulkheap.parallel = off", 0), ("", 2)] {
        assert_eq!(twin.load(&format!("{change}; EXECUTE load (7)")).workers, workers, "{change}");
    }
    twin.run("SET LOCAL bulkheap.enabled = off; EXECUTE load (7)");
    twin.load("DO $$ DECLARE least_id int := 9; BEGIN INSERT INTO t SELECT * FROM source WHERE id > least_id; END $$");
    twin.same_rows("t");
}

#[test]
fn the_first_bad_row_gets_stocks_error_and_leaves_none() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent SELECT generate_series(1, 60000);
         CREATE TABLE t (id int PRIMARY KEY REFERENCES parent CHECK (id > 0), v text);
         GRANT ALL ON source TO alice; GRANT INSERT (id) ON t TO alice",
    );
    for role in ["postgres", "alice"] {
        for (bad, later) in [
            ("1", "id"),
            ("65000", "id"),
            ("NULL", "-2"),
            ("-1", "1 / (id - id)"),
            ("1 / (id - id)", "-2"),
        ] {
            let sql = format!(
                "SET LOCAL ROLE {role}; INSERT INTO t (id)
                 SELECT CASE WHEN id = 55000 THEN {bad} WHEN id > 55000 THEN {later} ELSE id END FROM source"
            );
            assert!(
                twin.same(&sql).result.is_err()
                    && plans_workers(&mut twin.ours, &sql[sql.find("INSERT").unwrap()..])
            );
        }
    }
    written_by_workers(twin, LOAD);
    twin.same_rows("t");
}

#[test]
fn a_cancel_or_a_lost_worker_leaves_no_row() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (id int PRIMARY KEY, v text)");
    let (pid, watcher) = (twin.ours.pid(), &mut cluster.connect_to(&twin.database));
    let a_worker = format!("SELECT min(pid) FROM pg_stat_activity WHERE leader_pid = {pid}");
    // The leader waits at this key, and the workers for the leader.
    let mut other = cluster.connect_to(&twin.database);
    other.run("BEGIN; INSERT INTO t VALUES (9000)");
    for (stop, code) in [
        (format!("pg_cancel_backend({pid})"), "57014"),
        (format!("pg_terminate_backend(({a_worker}))"), "57P01"),
    ] {
        let failure = scope(|threads| {
            let load = threads.spawn(|| twin.ours.failure(LOAD));
            wait_until_blocked(watcher, pid);
            watcher.run(&format!("SELECT {stop}"));
            load.join().unwrap()
        });
        assert_eq!(failure.code, code);
        watcher.wait_for("NOT EXISTS (SELECT FROM pg_stat_activity WHERE leader_pid IS NOT NULL)");
    }
    other.run("ROLLBACK");
    written_by_workers(twin, LOAD);
    twin.same_rows("t");
}

#[test]
fn workers_that_prune_other_partitions_take_no_part() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "SET TimeZone = 'UTC'; CREATE TABLE days (day date) PARTITION BY LIST (day); CREATE TABLE t (day date);
         CREATE TABLE first PARTITION OF days FOR VALUES IN ('2020-01-01');
         CREATE TABLE second PARTITION OF days FOR VALUES IN ('2020-01-02');
         CREATE TABLE third PARTITION OF days FOR VALUES IN ('2020-01-03');
         INSERT INTO days SELECT date '2020-01-01' + id % 3 FROM source; ANALYZE days;
         CREATE FUNCTION go_west() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN SET LOCAL TimeZone = 'America/New_York'; RETURN NULL; END $$;
         CREATE TRIGGER go_west BEFORE INSERT ON t EXECUTE FUNCTION go_west()",
    );
    assert_eq!(
        twin.load(
            "INSERT INTO t SELECT * FROM days WHERE day >= timestamptz '2020-01-02 01:00Z'::date"
        )
        .workers,
        2
    );
    twin.same_pages("t");
}

#[test]
fn workers_need_no_lock_and_no_privilege_that_the_leader_does_not() {
    let cluster = Cluster::start(&["lock_timeout = 20s"]);
    let twin = &mut start(&cluster, Way::ALL);
    let [mut other, mut watcher] = [(); 2].map(|()| cluster.connect_to(&twin.database));
    twin.ours.run(
        "CREATE TABLE whole (LIKE source) PARTITION BY RANGE (id); CREATE TABLE t PARTITION OF whole FOR VALUES FROM (0) TO (100000);
         CREATE UNIQUE INDEX ON t (id); GRANT ALL ON source, t TO alice; SET ROLE alice",
    );
    // That caches the partition's bounds.
    twin.ours.run("INSERT INTO t VALUES (0)");
    other.run("BEGIN; CREATE TABLE later PARTITION OF whole FOR VALUES FROM (100000) TO (200000)");
    assert_eq!(twin.ours.load(&format!("BEGIN; {LOAD}; ROLLBACK")).workers, 0);
    other.run("ROLLBACK; BEGIN; INSERT INTO t VALUES (1); REVOKE ALL ON source FROM alice; DELETE FROM t WHERE id = 1");
    let pid = twin.ours.pid();
    scope(|threads| {
        threads.spawn(|| assert_eq!(twin.ours.load(LOAD).workers, 2));
        wait_until_blocked(&mut watcher, pid);
        other.run("COMMIT");
    });
}

#[test]
fn a_joins_matches_keep_their_order_beside_synchronized_scans() {
    let cluster = Cluster::start(&["shared_buffers = 4MB"]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE spread USING heap WITH (fillfactor = 10) AS SELECT n, n % 1000 AS k, repeat('x', 400) FROM generate_series(1, 3000) AS n;
         CREATE TABLE t (id int, n int); ANALYZE; SET cpu_tuple_cost = 1",
    );
    assert_eq!(
        twin.load("INSERT INTO t SELECT id, n FROM source JOIN spread ON k = id % 5000").workers,
        2
    );
    twin.same_pages("t");
}
