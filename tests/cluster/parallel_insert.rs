//! INSERT ... SELECT with workers, which read, and write where they may.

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

#[derive(Debug, PartialEq)]
enum Plan {
    Serial,
    WorkersRead,
    WorkersWrite,
}

fn plan(session: &mut Session, sql: &str) -> Plan {
    match session.text(&format!("EXPLAIN {sql}")) {
        text if text.contains("BulkheapWrite") => Plan::WorkersWrite,
        text if text.contains("Gather") => Plan::WorkersRead,
        _ => Plan::Serial,
    }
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
    let cluster = Cluster::start(&["logical_decoding_work_mem = 64kB"]);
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
        assert!(load.peak_memory <= 1 << 20, "{load:?}");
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
fn workers_route_rows_and_fill_in_columns() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE t (gone int, id int NOT NULL, again int, v text, w text DEFAULT 'w', twice int GENERATED ALWAYS AS (id * 2) STORED,
             UNIQUE (id)) PARTITION BY HASH (id);
         ALTER TABLE t DROP gone;
         CREATE TABLE t_0 (twice int GENERATED ALWAYS AS (id * 2) STORED, w text, v text, again int, id int NOT NULL);
         ALTER TABLE t ATTACH PARTITION t_0 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE t_1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1) PARTITION BY RANGE (id);
         CREATE UNLOGGED TABLE low PARTITION OF t_1 FOR VALUES FROM (0) TO (20000);
         CREATE TABLE high PARTITION OF t_1 DEFAULT",
    );
    let load =
        written_by_workers(twin, "INSERT INTO t (id, again, v) SELECT id, id, v FROM source");
    assert_eq!(load.batched_indexes, 3);
    ["t_0", "low", "high"].iter().for_each(|table| twin.same_rows(table));

    twin.run(&format!("DROP TABLE t; {}", hash_partitions(40)));
    written_by_workers(twin, LOAD);
    twin.same_rows("t");
    let size = "SELECT sum(pg_relation_size(relid))::int8 FROM pg_partition_tree('t')";
    let (stock, ours) = (twin.stock.number(size), twin.ours.number(size));
    assert!(ours <= stock + 40 * 3 * 8192, "{ours} for {stock}");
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
        let size = "SELECT pg_relation_size('t')";
        let (stock, ours) = (twin.stock.number(size), twin.ours.number(size));
        assert!(ours * 10 <= stock * 11, "{ours} for {stock}");
        let digest = twin.stock.digest("t");
        cluster.crash_and_recover();
        let mut session = cluster.connect_to(&twin.database);
        assert_eq!(session.digest("t"), digest);
        session.check_integrity("t");
    }
}

#[test]
fn the_plan_shows_how_far_workers_may_go() {
    use Plan::*;
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    let function = |name: &str, marks: &str| {
        format!(
            "CREATE FUNCTION {name}(n int) RETURNS int {marks} LANGUAGE plpgsql AS 'BEGIN RETURN n; END';"
        )
    };
    twin.run(&format!(
        "{}{}{}{} CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TABLE calls (n int);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO calls VALUES (1); RETURN NEW; END';
         CREATE FUNCTION quiet() RETURNS trigger PARALLEL SAFE LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         {TABLE}; GRANT ALL ON source TO alice; SET parallel_tuple_cost = 0",
        function("safe", "IMMUTABLE PARALLEL SAFE"),
        function("restricted", "IMMUTABLE PARALLEL RESTRICTED"),
        function("unsafe", "IMMUTABLE"),
        function("changing", "VOLATILE PARALLEL SAFE"),
    ));
    let trigger = |when: &str, function: &str| {
        format!("CREATE TRIGGER it {when} EXECUTE FUNCTION {function}()")
    };
    let query = |query: &str| format!("INSERT INTO t {query}");
    let load = || LOAD.to_owned();
    for (change, sql, expected) in [
        ("ALTER TABLE t ADD CHECK (safe(id) > 0)".to_owned(), load(), WorkersWrite),
        ("ALTER TABLE t ADD CHECK (restricted(id) > 0)".into(), load(), WorkersRead),
        ("ALTER TABLE t ADD CHECK (unsafe(id) > 0)".into(), load(), Serial),
        ("ALTER TABLE t ADD g int GENERATED ALWAYS AS (unsafe(id)) STORED".into(), load(), Serial),
        ("CREATE INDEX ON t (restricted(id))".into(), load(), WorkersWrite),
        ("CREATE INDEX ON t (id) WHERE unsafe(id) > 0".into(), load(), Serial),
        ("ALTER TABLE t ADD n serial".into(), load(), Serial),
        ("ALTER TABLE t ADD n int GENERATED ALWAYS AS IDENTITY".into(), load(), Serial),
        ("ALTER TABLE t ADD n serial".into(), query("SELECT *, id FROM source"), WorkersWrite),
        ("ALTER TABLE t ALTER id TYPE positive".into(), load(), WorkersRead),
        (trigger("BEFORE INSERT ON t", "note"), load(), WorkersWrite),
        (trigger("AFTER INSERT ON t REFERENCING NEW TABLE AS new", "note"), load(), WorkersWrite),
        (trigger("AFTER INSERT ON t FOR EACH ROW", "quiet"), load(), WorkersWrite),
        (trigger("AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = 7)", "note"), load(), Serial),
        (trigger("BEFORE INSERT ON t FOR EACH ROW", "quiet"), load(), Serial),
        ("DROP TABLE t; CREATE TEMP TABLE t (LIKE source)".into(), load(), WorkersRead),
        (
            "GRANT ALL ON t TO alice; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
             CREATE POLICY p ON t USING (id > 0); SET ROLE alice"
                .into(),
            load(),
            WorkersRead,
        ),
        (
            String::new(),
            query("SELECT id % 1000, max(left(v, 9)) FROM source GROUP BY 1"),
            WorkersRead,
        ),
        (String::new(), query("SELECT id FROM source ORDER BY id DESC"), WorkersRead),
        (
            String::new(),
            query("SELECT a.id, b.v FROM source AS a JOIN source AS b USING (id)"),
            WorkersWrite,
        ),
        (String::new(), query("SELECT id + (SELECT max(id) FROM source) FROM source"), Serial),
        (
            String::new(),
            query("SELECT id, left(gen_random_uuid()::text, 0) FROM source"),
            WorkersWrite,
        ),
        (String::new(), query("SELECT unnest(ARRAY[id]) FROM source"), WorkersWrite),
        (String::new(), query("SELECT id FROM source LIMIT 59000"), Serial),
        (String::new(), query("SELECT row_number() OVER (), v FROM source"), Serial),
        (String::new(), query("SELECT DISTINCT ON (id / 2) * FROM source"), Serial),
        (
            String::new(),
            query("SELECT id / 9, string_agg(left(v, 1), id::text) FROM source GROUP BY 1"),
            Serial,
        ),
        (String::new(), query("SELECT id / 9, sum(id / 7::float8) FROM source GROUP BY 1"), Serial),
        ("SELECT setseed(0.5)".into(), query("SELECT id, random() FROM source"), Serial),
        (format!("{CLASS}; CREATE INDEX ON t (id own)"), load(), Serial),
        (String::new(), query("SELECT changing(id) FROM source"), Serial),
        (String::new(), query("SELECT id FROM source FOR SHARE"), Serial),
        (String::new(), query("SELECT id FROM source RETURNING id"), Serial),
        ("SET LOCAL bulkheap.parallel = off".into(), load(), Serial),
        ("SET LOCAL max_parallel_workers_per_gather = 0".into(), load(), Serial),
    ] {
        twin.run(&format!("BEGIN; {change}"));
        assert_eq!(plan(&mut twin.ours, &sql), expected, "{change}; {sql}");
        twin.run(&format!("{sql}; RESET ROLE; TABLE calls"));
        assert_eq!(twin.was_batched().workers > 0, expected == WorkersWrite, "{change}; {sql}");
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
fn every_process_would_not_agree_on_a_volatile_input_of_a_join() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE t (id int, u uuid); CREATE TABLE small AS SELECT generate_series(0, 9) AS k; ANALYZE small;
         CREATE FUNCTION first_rows() RETURNS SETOF int STABLE PARALLEL SAFE LANGUAGE sql AS 'SELECT id FROM source LIMIT 9'",
    );
    // So that the server would plan no worker by itself.
    twin.ours.run("SET parallel_tuple_cost = 1000");
    let mut check = |query: &str, workers, values: &str| {
        for command in ["TRUNCATE t; INSERT INTO t", "DROP TABLE t; CREATE TABLE t (id, u) AS"] {
            twin.stock.run(&format!("{command} {query}"));
            twin.ours.run(&format!("{command} {query}"));
            assert_eq!(twin.ours.last_load().workers, workers, "{command} {query}");
            assert_eq!(twin.run(&format!("SELECT {values} FROM t")), ["t"], "{command} {query}");
        }
    };
    let (join, uuid) = ("ON k = id % 10", "gen_random_uuid()");
    for (query, values) in [
        (format!("JOIN (SELECT k, {uuid} AS u FROM small) AS it {join}"), 10),
        (format!(", (SELECT {uuid} AS u) AS it"), 1),
        (format!("LEFT JOIN {uuid} AS u ON true"), 1),
    ] {
        check(
            &format!("SELECT id, u FROM source {query}"),
            0,
            &format!("count(DISTINCT u) = {values}"),
        );
    }
    for query in [
        format!("JOIN small TABLESAMPLE bernoulli (50) {join}"),
        format!("JOIN small {join} WHERE (k || {uuid}::text) LIKE '%-%0-%'"),
        format!("WHERE id % 10 IN (SELECT k FROM small WHERE (k || {uuid}::text) LIKE '%-%0-%')"),
    ] {
        check(
            &format!("SELECT id, NULL::uuid FROM source {query}"),
            0,
            "count(*) = 6000 * count(DISTINCT id % 10)",
        );
    }
    check(
        &format!("SELECT id, {uuid} FROM source JOIN small {join}"),
        2,
        "count(DISTINCT u) = 60000",
    );
    let inlined = "INSERT INTO t SELECT id FROM source, first_rows() AS it WHERE id % 10 = it";
    assert_eq!(plan(&mut twin.ours, inlined), Plan::Serial);
}

#[test]
fn a_function_that_catches_errors_gives_no_wrong_value() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    let head = "(n int) RETURNS int IMMUTABLE PARALLEL SAFE COST 1";
    twin.run(&format!(
        r#"{TABLE}; UPDATE source SET v = noise(id, 20000) WHERE id = 3; CREATE INDEX ON source (id);
         CLUSTER source USING source_id_idx; DROP INDEX source_id_idx;
         CREATE FUNCTION "Try it"{head} LANGUAGE plpgsql AS 'BEGIN RETURN n; EXCEPTION WHEN others THEN RETURN NULL; END';
         CREATE FUNCTION parsed{head} RETURN "Try it"(n);
         CREATE FUNCTION nested{head} LANGUAGE plpgsql AS 'BEGIN RETURN public.Parsed (n); END';
         CREATE OPERATOR ## (RIGHTARG = int, FUNCTION = "Try it");
         CREATE FUNCTION hidden{head} LANGUAGE plpgsql AS 'BEGIN RETURN ## n; END';
         CREATE FUNCTION changing(n int) RETURNS int PARALLEL SAFE COST 1 LANGUAGE plpgsql AS 'BEGIN RETURN n; END'"#
    ));
    twin.ours.run("RESET parallel_leader_participation; RESET bulkheap.min_rows");
    let commands = ["INSERT INTO t", "CREATE TABLE made AS"];
    for function in ["\"Try it\"", "parsed", "nested", "changing"] {
        for (command, table) in commands.iter().zip(["t", "made"]) {
            twin.run("BEGIN");
            assert_eq!(
                twin.load(&format!("{command} SELECT {function}(id), v FROM source")).workers,
                0
            );
            twin.same_rows(table);
            twin.run("ROLLBACK");
        }
    }
    assert_eq!(twin.load(&format!("BEGIN; CREATE INDEX ON t (nested(id)); {LOAD}")).workers, 0);
    twin.run("SET LOCAL max_parallel_workers_per_gather = 0");
    twin.same_rows("t");
    // With no worker to be had, the leader gets the large row.
    twin.ours.run("ROLLBACK; SET max_parallel_workers = 0");
    for command in commands {
        let sql = format!("{command} SELECT hidden(id), v FROM source WHERE id < 50000");
        assert_eq!(twin.ours.failure(&sql).code, "25000");
    }
}

#[test]
fn indexes_stay_deferred_when_the_leader_stops_batching() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE t (id int, v text) WITH (parallel_workers = 3); ALTER TABLE t ALTER v SET STORAGE external;
         CREATE TABLE mixed (LIKE t INCLUDING ALL); CREATE INDEX ON t (id);
         INSERT INTO mixed SELECT n, repeat('x', CASE WHEN n <= 12000 OR n % 5 = 0 THEN 1 ELSE 2100 END)
             FROM generate_series(1, 24000) AS n; ALTER TABLE mixed SET (parallel_workers = 3); ANALYZE mixed",
    );
    twin.ours.run(&format!("{}; SET bulkheap.buffer_size = 64", workers(3)));
    let load = twin.load("TRUNCATE t; INSERT INTO t TABLE mixed");
    assert!(load.reason.contains("too small") && load.deferred_indexes == 1, "{load:?}");
    twin.same_rows("t");
}

#[test]
fn a_kept_plan_runs_alone_once_workers_are_unsafe_or_not_to_be_had() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(&format!("{}; PREPARE load AS {LOAD}; CREATE SEQUENCE s", hash_partitions(2)));
    assert_eq!(twin.load("EXECUTE load").workers, 2);
    for change in [
        "SET LOCAL max_parallel_workers = 0",
        "SET LOCAL bulkheap.parallel = off",
        "ALTER TABLE t_1 ADD CHECK (nextval('s') > 0) NOT VALID",
    ] {
        assert_eq!(twin.load(&format!("{change}; EXECUTE load")).workers, 0, "{change}");
    }
    twin.run("SET LOCAL bulkheap.enabled = off; EXECUTE load; SELECT nextval('s')");
    twin.same_rows("t");
}

#[test]
fn a_query_that_reads_another_access_method_gets_no_workers() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(&format!(
        "{OTHER_METHOD}; {TABLE}; CREATE TABLE mixed (LIKE source) PARTITION BY LIST ((id > 0));
         ALTER TABLE mixed ATTACH PARTITION source FOR VALUES IN (true);
         CREATE TABLE old PARTITION OF mixed DEFAULT USING other; INSERT INTO old VALUES (-1), (0); ANALYZE old"
    ));
    for query in ["TABLE mixed", "SELECT id, old.v FROM source LEFT JOIN old USING (id)"] {
        for load in ["INSERT INTO t", "CREATE TABLE made AS"] {
            let sql = format!("{load} {query}");
            assert_eq!(plan(&mut twin.ours, &sql), Plan::Serial, "{sql}");
            assert_eq!(twin.load(&sql).workers, 0, "{sql}");
        }
        twin.same_rows("made");
        twin.run("DROP TABLE made");
    }
    // The planner has made this Gather by the time that it finds the other table.
    let late = "INSERT INTO t WITH most AS MATERIALIZED (SELECT max(id) FROM source) SELECT id FROM old, most";
    let explained = twin.ours.text(&format!("EXPLAIN ANALYZE {late}"));
    assert!(explained.contains("Workers Launched: 0"), "{explained}");
    twin.stock.run(late);
    assert_eq!(twin.load("INSERT INTO t SELECT * FROM mixed WHERE id > 0").workers, 2);
    twin.same_rows("t");
}

#[test]
fn a_bad_row_gets_stocks_error_and_leaves_none() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent SELECT generate_series(1, 60000);
         CREATE TABLE t (id int PRIMARY KEY REFERENCES parent CHECK (id > 0), v text) PARTITION BY RANGE (id);
         CREATE TABLE t_0 PARTITION OF t FOR VALUES FROM (-9) TO (70000);
         GRANT ALL ON source TO alice; GRANT INSERT (id) ON t TO alice",
    );
    for role in ["postgres", "alice"] {
        for bad in ["1", "-1", "65000", "99999", "1 / (id - id)"] {
            let sql = format!(
                "SET LOCAL ROLE {role}; INSERT INTO t (id) SELECT CASE id WHEN 55000 THEN {bad} ELSE id END FROM source"
            );
            let (stock, mut ours) = (twin.stock.failure(&sql), twin.ours.failure(&sql));
            ours.context.take_if(|context| context == "parallel worker");
            assert_eq!(stock, ours);
        }
    }
    written_by_workers(twin, LOAD);
    twin.same_rows("t");
}

#[test]
fn a_hidden_volatile_reader_is_refused() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run(&format!(
        "{TABLE}; CREATE FUNCTION fresh(wanted text) RETURNS int LANGUAGE plpgsql
             AS $$ DECLARE n int; BEGIN EXECUTE 'SELECT count(*) FROM ' || wanted INTO n; RETURN n; END $$;
         CREATE FUNCTION hide(n int, wanted text) RETURNS int STABLE PARALLEL SAFE LANGUAGE plpgsql
             AS 'BEGIN IF n % 20000 = 0 THEN RETURN fresh(wanted) + (SELECT count(*) FROM t); END IF; RETURN n; END'"
    ));
    written_by_workers(twin, "INSERT INTO t SELECT hide(id, 'source') FROM source");
    // The leader's call has a parallel plan of its own.
    twin.run(
        "SET LOCAL parallel_leader_participation = on;
         CREATE FUNCTION nested(n int) RETURNS int STABLE PARALLEL SAFE LANGUAGE plpgsql
             AS 'BEGIN RETURN CASE WHEN n % 20000 = 1 THEN (SELECT count(*) FROM source WHERE hide(1, v) > n) END; END';
         INSERT INTO t SELECT nested(id) FROM source",
    );
    for rest in ["", "ORDER BY 1"] {
        let sql = format!("INSERT INTO t SELECT hide(id, 't') FROM source {rest}");
        assert_eq!(twin.ours.failure(&sql).code, "55006");
    }
    twin.same_rows("t");
}

#[test]
fn a_cancel_or_a_lost_worker_leaves_no_row() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (id int PRIMARY KEY, v text)");
    let (pid, watcher) = (twin.ours.pid(), &mut cluster.connect_to(&twin.database));
    let sleeper =
        "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND leader_pid IS NOT NULL";
    for (stop, code) in [
        (format!("pg_cancel_backend({pid})"), "57014"),
        (format!("pg_terminate_backend(({sleeper}))"), "57P01"),
    ] {
        let sql =
            "INSERT INTO t SELECT id, CASE id WHEN 55000 THEN pg_sleep(40)::text END FROM source";
        let failure = scope(|threads| {
            let load = threads.spawn(|| twin.ours.failure(sql));
            watcher.wait_for(&format!("EXISTS ({sleeper})"));
            watcher.run(&format!("SELECT {stop}"));
            load.join().unwrap()
        });
        assert_eq!(failure.code, code);
        watcher.wait_for("NOT EXISTS (SELECT FROM pg_stat_activity WHERE leader_pid IS NOT NULL)");
    }
    written_by_workers(twin, LOAD);
    twin.same_rows("t");
}

#[test]
fn parallel_mode_ends_though_no_row_has_reached_a_table_of_ours() {
    let cluster = Cluster::start(&[]);
    let mut twin = start(&cluster, Way::USING);
    twin.run("CREATE TABLE t (LIKE source) PARTITION BY RANGE (id)");
    for (partition, condition) in [
        ("", "id + 0 < 0"),
        ("CREATE TABLE ours PARTITION OF t FOR VALUES FROM (90000) TO (MAXVALUE)", "id + 0 < 0"),
        ("CREATE TABLE plain PARTITION OF t DEFAULT USING heap", "true"),
    ] {
        twin.run(partition);
        let load = format!("INSERT INTO t SELECT * FROM source WHERE {condition}");
        let plan = twin.ours.text(&format!("EXPLAIN {load}"));
        assert!(plan.contains("Gather") || condition == "true", "{plan}");
        twin.run(&format!("{load}; RESET work_mem; SELECT count(*) FROM t"));
    }
}
