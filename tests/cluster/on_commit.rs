//! ON COMMIT DELETE ROWS.

use fastrand::Rng;
use harness::{Cluster, Twin, Way, from_env};

/// Tables `t0` to `t5`, a partitioned `p`, an inheritance pair, and ways of writing at a distance.
const SCHEMA: &str = "
    DO $$ BEGIN FOR n IN 0..5 LOOP
        EXECUTE format('CREATE TEMP TABLE t%s (id int, v text) ON COMMIT DELETE ROWS', n);
    END LOOP; END $$;
    CREATE TEMP TABLE p (id int, v text) PARTITION BY LIST (id) ON COMMIT DELETE ROWS;
    CREATE TEMP TABLE p1 PARTITION OF p FOR VALUES IN (1) ON COMMIT DELETE ROWS;
    CREATE TEMP TABLE p2 PARTITION OF p DEFAULT ON COMMIT DELETE ROWS;
    CREATE TEMP TABLE kept (id int PRIMARY KEY);
    CREATE TEMP TABLE child () INHERITS (kept) ON COMMIT DELETE ROWS;
    CREATE TABLE plain (name text); CREATE TABLE late (name text); CREATE TABLE ruled (id int);
    CREATE FUNCTION write(name text) RETURNS void LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE format('INSERT INTO %I VALUES (1)', name); END $$;
    CREATE FUNCTION rows_in(name text) RETURNS int LANGUAGE plpgsql
        AS $$ DECLARE n int; BEGIN EXECUTE format('SELECT count(*) FROM ONLY %I', name) INTO n; RETURN n; END $$;
    CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM write(NEW.name); RETURN NULL; END';
    CREATE TRIGGER relay AFTER INSERT ON plain FOR EACH ROW EXECUTE FUNCTION relay();
    CREATE CONSTRAINT TRIGGER relay AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION relay();
    CREATE RULE relay AS ON INSERT TO ruled DO ALSO INSERT INTO p VALUES (NEW.id);
    CREATE PROCEDURE twice(a text, b text) LANGUAGE plpgsql AS $$ DECLARE n int; BEGIN
        PERFORM write(a); COMMIT;
        EXECUTE format('SELECT count(*) FROM %I', a) INTO n; RAISE NOTICE '% rows', n;
        PERFORM write(b); ROLLBACK; PERFORM write(b);
    END $$";

/// The rows of each temporary table, and whether its files are empty.
const CONTENTS: &str = "
    SELECT relname, pg_relation_size(oid) = 0 AND coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0) = 0,
        rows_in(relname)
    FROM pg_class WHERE relnamespace = pg_my_temp_schema() AND relkind = 'r' ORDER BY 1";

fn statement(random: &mut Rng) -> String {
    let [a, b] = [(); 2].map(|()| format!("t{}", random.u8(0..8)));
    let action =
        ["DELETE ROWS", "DELETE ROWS", "DELETE ROWS", "PRESERVE ROWS", "DROP"][random.usize(0..5)];
    match random.u8(0..48) {
        0..=3 => "BEGIN".into(),
        4..=9 => "COMMIT".into(),
        10 => "ROLLBACK".into(),
        11 | 12 => "SAVEPOINT s".into(),
        13 | 14 => "ROLLBACK TO s".into(),
        15 => "RELEASE s".into(),
        16..=18 => format!("INSERT INTO {a} VALUES (1)"),
        19 => format!("INSERT INTO {a} SELECT n, md5(n::text) FROM generate_series(2, 300) AS n"),
        20 => format!(
            "INSERT INTO {a} SELECT 0, string_agg(md5(n::text), '') FROM generate_series(1, 300) AS n"
        ),
        21 => format!("COPY {a} (id) FROM PROGRAM 'echo 7'"),
        22 => "COPY p (id) FROM PROGRAM 'seq 2'".into(),
        23 => format!(
            "MERGE INTO {a} USING (SELECT 3 AS n) AS s ON false WHEN NOT MATCHED THEN INSERT VALUES (n)"
        ),
        24 => format!(
            "WITH unread AS (INSERT INTO {a} VALUES (4)), routed AS (INSERT INTO p VALUES (1)) SELECT"
        ),
        25 => format!("INSERT INTO plain VALUES ('{a}')"),
        26 => format!("INSERT INTO late VALUES ('{a}')"),
        27 => "INSERT INTO ruled VALUES (1); UPDATE p SET id = 2".into(),
        28 => format!("CALL twice('{a}', '{b}')"),
        29 => format!(
            "DO $$ BEGIN PERFORM write('{a}'), 1 / 0; EXCEPTION WHEN others THEN PERFORM write('{b}'); END $$"
        ),
        30 => "INSERT INTO child VALUES (1); UPDATE kept SET id = id".into(),
        31 | 32 => format!("DROP TABLE IF EXISTS {a} CASCADE"),
        33..=35 => {
            format!("CREATE TEMP TABLE IF NOT EXISTS {a} (id int, v text) ON COMMIT {action}")
        }
        36 => format!("CREATE TEMP TABLE {a} ON COMMIT {action} AS SELECT 1 AS id, ''::text AS v"),
        37 => format!("ALTER TABLE {a} RENAME TO {b}"),
        38 => format!("ALTER TABLE {a} ALTER id TYPE int8"),
        39 | 40 => format!("CREATE UNIQUE INDEX ON {a} (id)"),
        41 => format!("ALTER TABLE {a} ADD FOREIGN KEY (id) REFERENCES {b} (id)"),
        42 => format!("ALTER TABLE {a} ADD FOREIGN KEY (id) REFERENCES {b} (id) NOT ENFORCED"),
        43 => format!("TRUNCATE {a}"),
        44 => {
            format!("SET bulkheap.on_commit_threshold = {}", [-1, 0, 2, 2, 9][random.usize(0..5)])
        }
        45 => format!("SET bulkheap.enabled = {}", random.u8(0..4) > 0),
        46 => format!("SET bulkheap.tables = '{}'", ["all", "all", "bulkheap"][random.usize(0..3)]),
        _ if random.u8(0..8) == 0 => "DISCARD TEMP".into(),
        _ => "COMMIT AND CHAIN".into(),
    }
}

#[test]
fn random_statements_leave_the_rows_that_stock_leaves() {
    let cluster = Cluster::start(&[]);
    for seed in 0..from_env("BULKHEAP_ON_COMMIT_SEEDS", 8) {
        let twin = &mut Twin::new(&cluster, [Way::ALL, Way::USING][seed as usize % 2]);
        let random = &mut Rng::with_seed(seed);
        twin.run(SCHEMA);
        for step in 0..500 {
            let sql = statement(random);
            // Messages name the temporary schema, which differs. So only the codes are compared.
            let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|side| {
                let outcome = side.outcome(&sql);
                // Not at every step: looking uses the temporary schema, which makes a commit truncate.
                let contents =
                    (step % 3 == 0).then(|| side.outcome(CONTENTS).result.map_err(|f| f.code));
                (outcome.result.map_err(|failure| failure.code), outcome.notices, contents)
            });
            assert_eq!(stock, ours, "seed {seed}, step {step}: {sql}");
        }
        assert!(twin.ours.number("ROLLBACK; SELECT skipped FROM bulkheap.on_commit") > 0);
    }
}

#[test]
fn only_written_tables_are_truncated() {
    let cluster = Cluster::start(&[]);
    for way in [Way::USING, Way::ALL] {
        let session = &mut Twin::new(&cluster, way).ours;
        session.run(
            "DO $$ BEGIN FOR n IN 1..200 LOOP
                 EXECUTE format('CREATE TEMP TABLE t%s (id int PRIMARY KEY) ON COMMIT DELETE ROWS', n);
             END LOOP; END $$",
        );
        let mut counts_after = |sql: &str| {
            let view = "SELECT tracked, truncated, skipped FROM bulkheap.on_commit";
            let read =
                |text: String| text.split('|').map(|n| n.parse().unwrap()).collect::<Vec<i64>>();
            let before = read(session.text(view));
            session.run(sql);
            let after = read(session.text(view));
            (after[0], after[1] - before[1], after[2] - before[2])
        };
        // Without preloading, the first table is created before the hooks are in place.
        let tracked = if way.by_access_method { 199 } else { 200 };
        assert_eq!(counts_after("INSERT INTO t7 VALUES (1)"), (tracked, 1, tracked - 1));
        assert_eq!(
            counts_after("INSERT INTO t7 VALUES (1); INSERT INTO t9 VALUES (1)"),
            (tracked, 2, tracked - 2)
        );
        assert_eq!(counts_after("TABLE t7"), (tracked, 0, tracked));
        assert_eq!(counts_after("SELECT"), (tracked, 0, 0));
        assert_eq!(counts_after("DROP TABLE t8"), (tracked - 1, 0, tracked - 1));
        assert_eq!(
            counts_after("SET bulkheap.on_commit_threshold = -1; TABLE t7"),
            (tracked - 1, tracked - 1, 0)
        );
        assert_eq!(counts_after("DISCARD ALL").0, 0);
    }
}

#[test]
fn tables_from_before_the_library_was_loaded_are_still_emptied() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    let create = |name| format!("CREATE TEMP TABLE {name} (id int) ON COMMIT DELETE ROWS");
    session.run(&create("early"));
    session.run(&format!("BEGIN; INSERT INTO early VALUES (1); LOAD 'bulkheap'; SET bulkheap.tables = 'all'; {}; {}; COMMIT", create("a"), create("b")));
    session.run("INSERT INTO early VALUES (1); INSERT INTO a VALUES (1)");
    assert_eq!(
        session.run("TABLE early; TABLE a; SELECT tracked, skipped > 0 FROM bulkheap.on_commit"),
        ["2|t"]
    );
}

#[test]
fn foreign_keys_give_stocks_results_and_errors() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(SCHEMA);
    twin.run("ALTER TABLE t0 ADD PRIMARY KEY (id)");
    twin.run("ALTER TABLE t1 ADD FOREIGN KEY (id) REFERENCES t0");
    if twin.ours.major_version() >= 18 {
        // Such a key has no triggers, and the server rejects it whether or not its table is listed.
        twin.fails("ALTER TABLE t2 ADD FOREIGN KEY (id) REFERENCES t0 NOT ENFORCED", "0A000");
    }
    twin.run("INSERT INTO t0 VALUES (1)");
    twin.run("INSERT INTO t3 VALUES (1); ALTER TABLE t3 ADD PRIMARY KEY (id)");
    twin.run(CONTENTS);
    let failure = twin.fails("CREATE TEMP TABLE lasting (id int REFERENCES t3)", "0A000");
    assert_eq!(failure.message, "unsupported ON COMMIT and foreign key combination");
    twin.run("INSERT INTO t3 VALUES (1)");
    twin.run(CONTENTS);
}

#[test]
fn a_partition_that_joins_during_a_copy_is_emptied() {
    let cluster = Cluster::start(&[]);
    for way in [Way::ALL, Way::USING] {
        let twin = &mut Twin::new(&cluster, way);
        twin.run(
            "CREATE TEMP TABLE first (id int) ON COMMIT DELETE ROWS;
             CREATE TEMP TABLE top (id int) PARTITION BY RANGE (id);
             CREATE TEMP TABLE middle PARTITION OF top DEFAULT PARTITION BY RANGE (id);
             CREATE TEMP TABLE leaf (id int) ON COMMIT DELETE ROWS;
             CREATE TEMP TABLE branch (id int) PARTITION BY RANGE (id);
             CREATE TEMP TABLE twig PARTITION OF branch DEFAULT ON COMMIT DELETE ROWS;
             CREATE FUNCTION attach() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 ALTER TABLE middle ATTACH PARTITION leaf FOR VALUES FROM (1) TO (2);
                 ALTER TABLE middle ATTACH PARTITION branch FOR VALUES FROM (2) TO (3);
                 ALTER TABLE top RENAME TO renamed; RETURN NULL;
             END $$;
             CREATE TRIGGER attach BEFORE INSERT ON top EXECUTE FUNCTION attach()",
        );
        twin.run("TABLE leaf");
        twin.run("COPY top FROM PROGRAM 'seq 2'");
        assert!(twin.run("TABLE leaf; TABLE twig").is_empty());
        assert!(twin.ours.number("SELECT skipped FROM bulkheap.on_commit") > 0);
    }
}

#[test]
fn another_table_with_the_oid_of_a_lost_one_is_left_alone() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    let (session, other) = (&mut twin.ours, &mut cluster.connect_to(&twin.database));
    for name in ["a", "b", "lost"] {
        session.run(&format!("CREATE TEMP TABLE {name} (id int) ON COMMIT DELETE ROWS"));
    }
    let oid = session.number("TABLE a; SELECT 'lost'::regclass::oid");
    // In place of waiting for the OID counter to wrap around.
    other.run(&format!(
        "DO $$ BEGIN EXECUTE format('DROP TABLE %s', {oid}::regclass); END $$;
         CREATE TABLE kept AS SELECT 1 AS id;
         WITH columns AS (UPDATE pg_attribute SET attrelid = {oid} WHERE attrelid = 'kept'::regclass)
         UPDATE pg_class SET oid = {oid} WHERE relname = 'kept'"
    ));
    session.run("SET bulkheap.on_commit_threshold = -1; TABLE a");
    assert_eq!(session.text("TABLE kept; SELECT tracked FROM bulkheap.on_commit"), "1\n2");
}

#[test]
fn rows_that_machine_code_writes_are_removed() {
    let cluster = Cluster::start(&[]);
    for way in [Way::ALL, Way::USING] {
        let twin = &mut Twin::new(&cluster, way);
        twin.run(SCHEMA);
        twin.run(
            "CREATE FUNCTION insert_into_heap(regclass) RETURNS void LANGUAGE c AS 'probe', 'insert_into_heap_wrapper';
             CREATE FUNCTION copy_from(regclass, text) RETURNS void LANGUAGE c AS 'probe', 'copy_from_program_wrapper'",
        );
        for write in [
            "SELECT insert_into_heap('t3')",
            "SELECT copy_from('t3', 'seq 500 | sed s/$/\\\\tv/')",
            "BEGIN; SAVEPOINT s; SELECT insert_into_heap('t3'); ROLLBACK TO s; SELECT insert_into_heap('t4'); COMMIT",
            "SET LOCAL track_counts = off; SELECT insert_into_heap('t3')",
            "BEGIN; SET LOCAL track_counts = off; SELECT insert_into_heap('t3'); RESET track_counts; COMMIT",
        ] {
            twin.run(write);
            assert_eq!(twin.run("SELECT rows_in('t3') + rows_in('t4')"), ["0"], "{write}");
            twin.run(CONTENTS);
        }
        assert!(twin.ours.number("SELECT skipped FROM bulkheap.on_commit") > 0);
    }
}

#[test]
fn rows_that_a_later_callback_writes_are_removed() {
    let cluster =
        Cluster::start(&["session_preload_libraries = probe", "max_prepared_transactions = 1"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(SCHEMA);
    twin.run("CREATE FUNCTION insert_at_commit(regclass) RETURNS void LANGUAGE c AS 'probe', 'insert_at_commit_wrapper'");
    for next in ["SELECT", "BEGIN; PREPARE TRANSACTION 'p'"] {
        twin.run("TABLE t0; SELECT insert_at_commit('t3')");
        for session in [&mut twin.stock, &mut twin.ours] {
            session.run(next);
            session.outcome("COMMIT PREPARED 'p'");
            session.take_notices();
        }
        assert_eq!(twin.run("SELECT count(*) FROM t3"), ["0"], "{next}");
    }
    assert!(twin.ours.number("SELECT skipped FROM bulkheap.on_commit") > 0);
}
