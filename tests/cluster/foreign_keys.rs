//! Foreign keys that are checked once for each distinct key.

use std::thread::scope;

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

const PARENT: &str = "CREATE TABLE parent (id int PRIMARY KEY, note text);
    INSERT INTO parent SELECT generate_series(1, 1000)";
const CHILD: &str = "CREATE TABLE t (id int, parent int REFERENCES parent)";
const CHILDREN: &str = "SELECT n, nullif(n % 600, 0) FROM generate_series(1, 5000) AS n";
const LOCKED: &str = "SELECT count(*), md5(string_agg(p::text, ',' ORDER BY p::text)) FROM parent AS p WHERE xmax <> 0";

/// Loads on both sides, and returns how often ours has searched the indexes of `parent`. Stock does
/// so for each row.
#[track_caller]
fn searches_in(twin: &mut Twin, parent: &str, load: &str) -> i64 {
    let count = format!(
        "SELECT sum(pg_stat_get_xact_numscans(indexrelid)) FROM pg_index
         WHERE indrelid IN (SELECT '{parent}'::regclass UNION SELECT relid FROM pg_partition_tree('{parent}'))"
    );
    twin.run("BEGIN");
    let before = twin.ours.number(&count);
    twin.run(&format!("{load}; SET CONSTRAINTS ALL IMMEDIATE"));
    let after = twin.ours.number(&count);
    twin.run("COMMIT");
    after - before
}

#[test]
fn the_same_parents_are_locked_whatever_the_keys_type() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run("CREATE DOMAIN positive AS int CHECK (VALUE > 0)");
    for (parent, child, value) in [
        ("int", "int", "n"),
        ("int8", "int2", "n"),
        ("int2", "int8", "n"),
        ("positive", "int", "n"),
        ("int", "positive", "n"),
        ("uuid", "uuid", "md5(n::text)::uuid"),
        ("text", "varchar(40)", "md5(n::text)"),
        ("text", "text", "repeat('x', 3000) || n"),
        ("numeric", "numeric(9, 2)", "n"),
        ("timestamp", "date", "date '2000-01-01' + n"),
        ("int[]", "int[]", "ARRAY[n]"),
    ] {
        twin.run(&format!(
            "CREATE TABLE parent (id {parent} PRIMARY KEY); CREATE TABLE t (id int, parent {child} REFERENCES parent);
             INSERT INTO parent SELECT {value} FROM generate_series(1, 700) AS n"
        ));
        let load = |last| {
            format!(
                "INSERT INTO t SELECT k, {value} FROM generate_series(1, 2000) AS k, LATERAL (SELECT CASE k WHEN 1500 THEN {last} ELSE k % 600 + 1 END) AS key (n)"
            )
        };
        assert!(searches_in(&mut twin, "parent", &load(650)) < 700, "{parent} and {child}");
        assert_eq!(twin.ours.last_load().batched_foreign_keys, 1);
        twin.run(LOCKED);
        twin.fails(&load(701), "23503");
        twin.same_rows("t");
        twin.run("DROP TABLE t, parent");
    }
}

#[test]
fn several_keys_of_several_columns_match_as_declared() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE parent (a int, b text, UNIQUE (b, a));
         INSERT INTO parent SELECT n, n % 7 FROM generate_series(1, 500) AS n;
         CREATE TABLE t (a int, b text, c int, d text, FOREIGN KEY (a, b) REFERENCES parent (a, b),
             FOREIGN KEY (d, c) REFERENCES parent (b, a) MATCH FULL)",
    );
    let load = |last: &str| {
        format!(
            "INSERT INTO t SELECT n, (n % 7)::text, n, (n % 7)::text FROM generate_series(1, 400) AS n UNION ALL VALUES ({last})"
        )
    };
    assert_eq!(twin.load(&load("999, NULL, NULL::int, NULL")).batched_foreign_keys, 2);
    for bad in ["1, '2', 1, '1'", "1, '1', 1, NULL", "999, '1', 998, '1'"] {
        twin.fails(&load(bad), "23503");
    }
    twin.run(LOCKED);
}

#[test]
fn a_partitioned_parent_is_searched_in_the_right_partition() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "CREATE TABLE parent (note text, id int8 PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF parent FOR VALUES FROM (MINVALUE) TO (100) PARTITION BY LIST (id);
         CREATE TABLE listed PARTITION OF low FOR VALUES IN (5, 7);
         CREATE TABLE unlisted PARTITION OF low DEFAULT;
         CREATE TABLE high (id int8 NOT NULL, note text) PARTITION BY HASH (id);
         CREATE TABLE even PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE odd PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         ALTER TABLE parent ATTACH PARTITION high FOR VALUES FROM (100) TO (2000);
         INSERT INTO parent (id) SELECT generate_series(0, 1000);
         {}; ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES parent",
        hash_partitions(2)
    ));
    assert!(
        searches_in(
            &mut twin,
            "parent",
            "INSERT INTO t SELECT n % 900 FROM generate_series(1, 5000) AS n"
        ) < 1000
    );
    assert_eq!(twin.was_batched().batched_foreign_keys, 2);
    twin.run(LOCKED);
    for missing in [-1, 1001, 2000] {
        twin.fails(
            &format!("INSERT INTO t SELECT generate_series(1, 900) UNION ALL SELECT {missing}"),
            "23503",
        );
    }
}

#[test]
fn a_row_may_refer_to_any_other_of_its_statement() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (id int PRIMARY KEY, parent int REFERENCES t)");
    assert!(
        searches_in(
            &mut twin,
            "t",
            "INSERT INTO t SELECT n, (n + 1) / 2 FROM generate_series(1, 6000) AS n"
        ) < 3100
    );
    twin.load("INSERT INTO t SELECT -n, n - 6001 FROM generate_series(1, 6000) AS n");
    twin.fails("INSERT INTO t SELECT n, n + 1 FROM generate_series(7000, 9000) AS n", "23503");
    twin.same_rows("t");
}

#[test]
fn privileges_and_replication_roles_are_the_triggers() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{PARENT}; {CHILD}; ALTER TABLE parent OWNER TO alice; REVOKE ALL ON parent FROM alice"
    ));
    twin.fails(
        &format!("INSERT INTO t SELECT generate_series(1, 99), NULL UNION ALL {CHILDREN}"),
        "42501",
    );
    twin.run("DROP TABLE t, parent");
    twin.load(&format!("{PARENT}; {CHILD}; SET session_replication_role = replica; INSERT INTO t {CHILDREN} UNION ALL SELECT 0, 0"));
    assert_eq!(twin.run(LOCKED), ["0|NULL"]);
}

#[test]
fn keys_that_could_tell_go_to_their_triggers() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{PARENT}; CREATE TABLE priced (id numeric PRIMARY KEY); INSERT INTO priced SELECT id FROM parent;
         CREATE FUNCTION adopt() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO parent VALUES (coalesce(new.parent, 1)) ON CONFLICT DO NOTHING; RETURN NULL; END'"
    ));
    let far = "DROP TABLE IF EXISTS chunk, far; CREATE TABLE far (LIKE parent INCLUDING ALL); INSERT INTO far TABLE parent;
        ALTER TABLE t ADD CONSTRAINT afar FOREIGN KEY (parent) REFERENCES far";
    for (change, reason) in [
        (
            "ALTER TABLE t ADD CONSTRAINT cast_ FOREIGN KEY (parent) REFERENCES priced",
            "collation: cast_",
        ),
        (&format!("{far}; {}", distributed("far")), "parent: afar"),
        (&format!("{far}; CREATE TABLE chunk () INHERITS (far)"), "its rows: afar"),
        (&format!("{far}; CREATE TABLE whole (); ALTER TABLE far INHERIT whole"), "its rows: afar"),
    ] {
        twin.run(&format!("{CHILD}; {change}"));
        let load = twin.load(&format!("INSERT INTO t {CHILDREN}"));
        let cause = load.foreign_key_reason.split(". ").next().unwrap();
        assert!(load.batched_foreign_keys == 1 && cause.ends_with(reason), "{load:?}");
        twin.run("DROP TABLE t");
    }

    // One partition's trigger adds the parent that the other's rows lack.
    twin.run(&format!(
        "{CHILD} PARTITION BY LIST ((id < 0)); CREATE TABLE plain PARTITION OF t FOR VALUES IN (false);
         CREATE TABLE adopting PARTITION OF t FOR VALUES IN (true);
         CREATE TRIGGER \"A\" AFTER INSERT ON adopting FOR EACH ROW EXECUTE FUNCTION adopt()"
    ));
    twin.fails(
        &format!("INSERT INTO t {CHILDREN} UNION ALL VALUES (1, 2000), (-1, 2000)"),
        "23503",
    );
    let load =
        twin.load(&format!("INSERT INTO t {CHILDREN} UNION ALL VALUES (-1, 2000), (1, 2000)"));
    assert_eq!(load.batched_foreign_keys, 2, "{load:?}");

    twin.ours.run("SET bulkheap.batch_foreign_keys = off");
    assert!(twin.load(&format!("INSERT INTO t {CHILDREN}")).foreign_key_reason.ends_with("is off"));
}

#[test]
fn a_load_and_a_change_to_its_parents_wait_for_each_other() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let (mut other, mut loader, mut watcher) =
        (cluster.with_extension(), cluster.connect(), cluster.connect());
    other.run(&format!("{PARENT}; {CHILD}"));
    let (load, pid) = (format!("INSERT INTO t {CHILDREN}"), loader.pid());

    assert_eq!(loader.load(&format!("BEGIN; {load}")).batched_foreign_keys, 1);
    assert_eq!(
        other.number("SELECT count(*) FROM (SELECT FROM parent FOR UPDATE SKIP LOCKED) AS free"),
        401
    );
    other.run("UPDATE parent SET note = 'a key share lock allows this'");
    loader.run("ROLLBACK");

    for (level, change, end, code) in [
        ("READ COMMITTED", "DELETE FROM parent WHERE id = 500", "ROLLBACK", None),
        ("READ COMMITTED", "DELETE FROM parent WHERE id = 500", "COMMIT", Some("23503")),
        ("READ COMMITTED", "UPDATE parent SET id = 0 WHERE id = 500", "COMMIT", Some("23503")),
        ("READ COMMITTED", "SELECT FROM parent FOR UPDATE", "COMMIT", None),
        ("REPEATABLE READ", "DELETE FROM parent WHERE id = 500", "COMMIT", Some("40001")),
    ] {
        other.run("INSERT INTO parent VALUES (500) ON CONFLICT DO NOTHING");
        other.run(&format!("BEGIN; {change}"));
        let outcome = scope(|threads| {
            let loading =
                threads.spawn(|| loader.outcome(&format!("BEGIN ISOLATION LEVEL {level}; {load}")));
            wait_until_blocked(&mut watcher, pid);
            other.run(end);
            loading.join().unwrap()
        });
        assert_eq!(
            outcome.result.err().map(|failure| failure.code).as_deref(),
            code,
            "{level}: {change}"
        );
        loader.run("ROLLBACK");
    }

    // A parent that is newer than the snapshot does not count.
    loader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
    other.run("INSERT INTO parent VALUES (500)");
    assert_eq!(loader.failure(&load).code, "23503");
}

#[test]
fn an_old_snapshot_finds_no_parent_that_the_trigger_would_not() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let (mut other, mut loader, mut watcher) =
        (cluster.with_extension(), cluster.connect(), cluster.connect());
    let (begin, pid) = ("BEGIN ISOLATION LEVEL REPEATABLE READ", other.pid());
    other.run(&format!(
        "CREATE TABLE parent (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF parent FOR VALUES FROM (0) TO (300);
         CREATE TABLE high PARTITION OF parent FOR VALUES FROM (300) TO (900);
         INSERT INTO parent SELECT generate_series(0, 899); {CHILD}"
    ));
    loader.run(&format!("{begin}; SELECT count(*) FROM parent"));
    scope(|threads| {
        threads.spawn(|| other.run("ALTER TABLE parent DETACH PARTITION high CONCURRENTLY"));
        wait_until_blocked(&mut watcher, pid);
        let outcome = loader.outcome(&format!("INSERT INTO t {CHILDREN}"));
        loader.run("ROLLBACK");
        assert_eq!(outcome.result.unwrap_err().code, "23503");
    });

    // The new index leads from the new key to a version that has the old one.
    other.run(
        "DROP TABLE t, parent; CREATE TABLE parent (id int); INSERT INTO parent VALUES (1), (2)",
    );
    loader.run(&format!("{begin}; SELECT"));
    other.run(&format!(
        "UPDATE parent SET id = 3 WHERE id = 2; ALTER TABLE parent ADD PRIMARY KEY (id); {CHILD}"
    ));
    let failure =
        loader.failure("INSERT INTO t SELECT n, 1 + n / 200 * 2 FROM generate_series(1, 300) AS n");
    assert_eq!(failure.code, "23503");
}

#[test]
fn every_command_batches_a_key_beside_triggers_and_at_commit() {
    let cluster = Cluster::start(&[]);
    let copy = format!("COPY ({CHILDREN}) TO PROGRAM 'cat > rows'; COPY t FROM 'rows'");
    for way in [Way::USING, Way::ALL] {
        let twin = &mut Twin::new(&cluster, way);
        twin.run(&format!("{PARENT}; {ANNOUNCE}"));
        for change in [
            "ALTER TABLE t ALTER CONSTRAINT t_parent_fkey DEFERRABLE",
            "ALTER TABLE t ALTER CONSTRAINT t_parent_fkey DEFERRABLE INITIALLY DEFERRED",
            "CREATE TRIGGER a AFTER INSERT ON t REFERENCING NEW TABLE AS new EXECUTE FUNCTION announce()",
            "CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = 70) EXECUTE FUNCTION announce()",
        ] {
            twin.run(&format!("{CHILD}; {change}"));
            for load in [
                &format!("INSERT INTO t {CHILDREN}"),
                &copy,
                &format!(
                    "WITH new AS (INSERT INTO t {CHILDREN} RETURNING id) SELECT count(*) FROM new"
                ),
                "UPDATE t SET parent = parent + 1",
            ] {
                let searches = searches_in(twin, "parent", load);
                assert!(searches < 1300, "{searches} for {change}; {load}");
                assert_eq!(twin.ours.last_load().batched_foreign_keys, 1);
                twin.run(LOCKED);
            }
            twin.run("DROP TABLE t");
        }
    }
}

#[test]
fn a_deferred_key_is_checked_against_the_parents_as_they_are_then() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{PARENT}; {CHILD}; ALTER TABLE t ALTER CONSTRAINT t_parent_fkey DEFERRABLE INITIALLY DEFERRED;
         CREATE FUNCTION remove() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN DELETE FROM parent WHERE id = NEW.parent; RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER remove AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW
             WHEN (NEW.id < 0) EXECUTE FUNCTION remove();
         CREATE PROCEDURE twice() LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO t {CHILDREN}; COMMIT; INSERT INTO t {CHILDREN} UNION ALL VALUES (1, 2000); COMMIT;
         END $$"
    ));
    let load = format!("BEGIN; INSERT INTO t {CHILDREN} UNION ALL VALUES (1, 2000)");
    let add = "INSERT INTO parent VALUES (2000)";
    for (steps, code) in [
        ("COMMIT".to_owned(), Some("23503")),
        (format!("{add}; COMMIT"), None),
        ("DELETE FROM t WHERE parent = 2000; COMMIT".into(), None),
        ("UPDATE t SET parent = 1 WHERE parent = 2000; COMMIT".into(), None),
        ("GRANT ALL ON t, parent TO alice; ANALYZE t; COMMIT".into(), Some("23503")),
        ("PREPARE TRANSACTION 'never'".into(), Some("23503")),
        (
            format!("SAVEPOINT s; {add}; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO s; COMMIT"),
            Some("23503"),
        ),
        (
            format!(
                "{add}; SET CONSTRAINTS ALL IMMEDIATE; DELETE FROM parent WHERE id = 7; COMMIT"
            ),
            Some("23503"),
        ),
        // A trigger removes a parent between two rows that name it.
        (
            format!("{add}; INSERT INTO t VALUES (-1, 7); INSERT INTO t {CHILDREN}; COMMIT"),
            Some("23503"),
        ),
    ] {
        assert_eq!(twin.load(&load).batched_foreign_keys, 1);
        assert_eq!(twin.same(&steps).result.err().map(|it| it.code).as_deref(), code, "{steps}");
        twin.run("ROLLBACK");
        twin.same_rows("t");
        twin.run("TRUNCATE t; DELETE FROM parent WHERE id = 2000");
    }
    twin.fails("CALL twice()", "23503");
    twin.same_rows("t");
}

#[test]
fn lookups_of_range_keys_keep_no_memory() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE parent (id int4range PRIMARY KEY); CREATE TABLE t (parent int4range REFERENCES parent);
         INSERT INTO parent SELECT int4range(n, n + 1) FROM generate_series(1, 60000) AS n;
         CREATE FUNCTION measure() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             PERFORM set_config('test.memory', sum(total_bytes)::text, false) FROM pg_backend_memory_contexts; RETURN NULL;
         END $$;
         CREATE TRIGGER measure AFTER INSERT ON t EXECUTE FUNCTION measure()",
    );
    assert_eq!(twin.load("INSERT INTO t TABLE parent").batched_foreign_keys, 1);
    let [stock, ours] =
        [&mut twin.stock, &mut twin.ours].map(|session| session.number("SHOW test.memory"));
    assert!(ours < stock + (2 << 20), "{ours} for {stock}");
}

#[test]
fn a_parent_that_is_rolled_back_excuses_no_later_row() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{PARENT}; {CHILD}; CREATE FUNCTION dry_run() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO parent VALUES (2000); INSERT INTO t SELECT -n, 2000 FROM generate_series(1, 500) AS n;
             RAISE no_data_found;
         EXCEPTION WHEN no_data_found THEN RETURN NULL; END $$;
         CREATE TRIGGER z AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = 499) EXECUTE FUNCTION dry_run()"
    ));
    let load = |last| {
        format!(
            "INSERT INTO t SELECT n, CASE n WHEN 500 THEN {last} ELSE 1 END FROM generate_series(1, 500) AS n"
        )
    };
    assert_eq!(twin.load(&load(2)).batched_foreign_keys, 1);
    twin.fails(&load(2000), "23503");
}

#[test]
fn a_row_that_keeps_its_key_is_not_checked_after_a_batched_update() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{PARENT}; CREATE TABLE t (id int, parent int, k int) PARTITION BY LIST (k);
         CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
         INSERT INTO t SELECT n, CASE n WHEN 0 THEN -1 ELSE 1 END, n % 2 FROM generate_series(0, 2000) AS n;
         ALTER TABLE t0 ADD FOREIGN KEY (parent) REFERENCES parent INITIALLY DEFERRED NOT VALID;
         CREATE FUNCTION zero() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT min(id) - 1 FROM parent); END'"
    ));
    twin.run("BEGIN; UPDATE t SET parent = 2 WHERE id > 0");
    assert_eq!(twin.ours.last_load().batched_foreign_keys, 1);
    // Pruning runs a query while this one starts.
    twin.run("UPDATE t SET id = id WHERE k = zero() AND id = 0; COMMIT");
}
