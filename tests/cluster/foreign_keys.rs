//! Foreign keys that are checked once for each distinct key.

use std::thread::scope;

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

const PARENT: &str = "CREATE TABLE parent (id int PRIMARY KEY, note text);
    INSERT INTO parent SELECT generate_series(1, 1000)";
const CHILD: &str = "CREATE TABLE t (id int, parent int REFERENCES parent)";
const CHILDREN: &str = "SELECT n, nullif(n % 600, 0) FROM generate_series(1, 5000) AS n";
const LOCKED: &str = "SELECT count(*), md5(string_agg(p::text, ',' ORDER BY p::text)) FROM parent AS p WHERE xmax <> 0";

/// Loads on both sides, and returns how many of our rows had a foreign key's trigger run.
#[track_caller]
fn triggers_in(twin: &mut Twin, load: &str) -> i64 {
    twin.stock.run(load);
    let plan = twin.ours.run(&format!("EXPLAIN ANALYZE {load}"));
    let calls = plan.iter().filter(|line| line.starts_with("Trigger for constraint"));
    calls.map(|line| line.rsplit('=').next().unwrap().parse::<i64>().unwrap()).max().unwrap_or(0)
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
        assert_eq!(triggers_in(&mut twin, &load(650)), 1, "{parent} and {child}");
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
    assert_eq!(triggers_in(&mut twin, &load("999, NULL, NULL::int, NULL")), 2);
    assert_eq!(twin.was_batched().batched_foreign_keys, 2);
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
    assert_eq!(
        triggers_in(&mut twin, "INSERT INTO t SELECT n % 900 FROM generate_series(1, 5000) AS n"),
        1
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
    assert_eq!(
        triggers_in(
            &mut twin,
            "INSERT INTO t SELECT n, (n + 1) / 2 FROM generate_series(1, 6000) AS n"
        ),
        1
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
    for (change, reason) in [
        ("ALTER TABLE t ALTER CONSTRAINT t_parent_fkey DEFERRABLE", "deferrable: t_parent_fkey"),
        (
            "CREATE TRIGGER adopt AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION adopt()",
            "queued: adopt",
        ),
        (
            "ALTER TABLE t ADD CONSTRAINT cast_ FOREIGN KEY (parent) REFERENCES priced",
            "collation: cast_",
        ),
        // As Citus marks a table that it has distributed.
        (
            "CREATE TABLE sharded (LIKE parent INCLUDING ALL); INSERT INTO sharded TABLE parent;
             CREATE TRIGGER mark AFTER TRUNCATE ON sharded EXECUTE FUNCTION adopt();
             UPDATE pg_trigger SET tgisinternal = true WHERE tgname = 'mark';
             ALTER TABLE t ADD CONSTRAINT afar FOREIGN KEY (parent) REFERENCES sharded",
            "parent: afar",
        ),
    ] {
        twin.run(&format!("{CHILD}; {change}"));
        assert_eq!(triggers_in(&mut twin, &format!("INSERT INTO t {CHILDREN}")), 5000);
        let load = twin.was_batched();
        let (cause, _remedy) = load.foreign_key_reason.split_once(". ").unwrap();
        assert!(load.batched_foreign_keys == 0 && cause.ends_with(reason), "{load:?}");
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
    assert!(load.foreign_key_reason.contains("AFTER ROW"), "{load:?}");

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
