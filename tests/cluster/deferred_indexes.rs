//! Building an empty table's indexes once, after a large load.

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

const LARGE: &str = "INSERT INTO t SELECT n, md5(n::text) FROM generate_series(1, 30000) AS n";

fn keyed(cluster: &Cluster) -> Twin {
    let mut twin = Twin::new(cluster, Way::USING);
    twin.run(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE INDEX t_v ON t (v); {LOAD}"
    ));
    twin
}

#[test]
fn only_a_large_load_into_new_empty_storage_defers() {
    let cluster = Cluster::start(&[]);
    for (before, load, deferred) in [
        ("TRUNCATE t", LARGE, 2),
        (
            "TRUNCATE t; CREATE INDEX ON t USING hash (v); CREATE INDEX ON t USING brin (id)",
            LARGE,
            4,
        ),
        ("TRUNCATE t", LOAD, 0),
        ("DELETE FROM t", LARGE, 0),
        ("TRUNCATE t; INSERT INTO t VALUES (0)", LARGE, 0),
        ("TRUNCATE t; SET bulkheap.defer_indexes = off", LARGE, 0),
        // The key and the length of the text are checked before these, so they cannot wait.
        ("TRUNCATE t; CREATE INDEX ON t (id); CREATE INDEX ON t (lower(v))", LARGE, 1),
        ("TRUNCATE t; CREATE INDEX ON t (v) WHERE id > 9; CREATE INDEX ON t (v)", LARGE, 1),
        ("TRUNCATE t; ALTER TABLE t ADD UNIQUE (v) DEFERRABLE", LARGE, 0),
        (
            "TRUNCATE t; SET enable_seqscan = off; DECLARE c CURSOR FOR SELECT * FROM t WHERE v = 'x'",
            LARGE,
            0,
        ),
        ("TRUNCATE t; ALTER TABLE t ADD up int DEFAULT 29999 REFERENCES t", LARGE, 2),
    ] {
        let twin = &mut keyed(&cluster);
        assert_eq!(
            twin.load(&format!("BEGIN; {before}; {load}; COMMIT")).deferred_indexes,
            deferred,
            "{before}"
        );
        twin.same_rows("t");
        twin.fails("INSERT INTO t VALUES (4000)", "23505");
    }
}

#[test]
fn a_bad_row_gives_stocks_error() {
    let cluster = Cluster::start(&[]);
    let twin = &mut keyed(&cluster);
    twin.run(MIXED);
    for (row, code) in [("7, ''", "23505"), ("20000, ''", "23505"), ("0, noise(1, 5000)", "54000")]
    {
        twin.fails(&format!("TRUNCATE t; {LARGE} UNION ALL SELECT {row}"), code);
    }
    // A user who may not read the key is not shown it.
    twin.run("GRANT INSERT, TRUNCATE ON t TO alice; SET ROLE alice");
    assert_eq!(
        twin.fails(&format!("TRUNCATE t; {LARGE} UNION ALL SELECT 20000, ''"), "23505").detail,
        None
    );
    assert_eq!(twin.load(&format!("TRUNCATE t; {LARGE}; RESET ROLE")).deferred_indexes, 2);
    twin.same_rows("t");
}

#[test]
fn a_build_that_cannot_run_is_replaced_by_inserts() {
    let cluster = Cluster::start(&["maintenance_work_mem = 1MB", "temp_file_limit = 0"]);
    let twin = &mut keyed(&cluster);
    let load = "TRUNCATE t; INSERT INTO t SELECT n, md5(n::text) FROM (SELECT generate_series(1, 150000) AS n) AS s";
    assert_eq!(twin.load(load).deferred_indexes, 0);
    twin.same_rows("t");
}

#[test]
fn indexes_are_whole_after_a_rollback_and_a_crash() {
    let mut cluster = Cluster::start(&[]);
    let twin = &mut keyed(&cluster);
    twin.run(&format!("BEGIN; SAVEPOINT s; TRUNCATE t; {LARGE}; ROLLBACK TO s; COMMIT"));
    twin.same_rows("t");
    twin.run(&format!("BEGIN; TRUNCATE t; SAVEPOINT s; {LARGE}; ROLLBACK TO s; {LOAD}; COMMIT"));
    twin.same_rows("t");
    twin.run("BEGIN; TRUNCATE t; SAVEPOINT s");
    twin.fails(&format!("{LARGE} WHERE 1 / (n - 25000) < 9"), "22012");
    twin.run(&format!("ROLLBACK TO s; {LARGE}; COMMIT"));
    twin.same_rows("t");
    assert_eq!(twin.load(&format!("TRUNCATE t; {LARGE}")).deferred_indexes, 2);
    let committed = twin.stock.digest("t");
    twin.run(&format!("BEGIN; TRUNCATE t; {LARGE} WHERE n > 9"));

    cluster.crash_and_recover();
    let mut session = cluster.connect_to(&twin.database);
    assert_eq!(session.digest("t"), committed);
    session.check_integrity("t");
}

#[test]
fn a_build_takes_no_transaction_id() {
    let cluster = Cluster::start(&[]);
    let twin = &mut keyed(&cluster);
    let first = twin.ours.number("BEGIN; SELECT txid_current()");
    for _ in 0..3 {
        assert_eq!(twin.ours.load(&format!("TRUNCATE t; {LARGE}")).deferred_indexes, 2);
    }
    twin.ours.run("COMMIT");
    assert_eq!(twin.ours.number("SELECT txid_current()"), first + 1);
}

#[test]
fn a_row_with_two_faults_is_reported_for_the_first() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!("{ANNOUNCE}; {NOISE}"));
    let rows = "FROM generate_series(1, 12000) AS n";
    twin.fails(
        &format!(
            "CREATE TABLE t (id int PRIMARY KEY, v int);
             CREATE TRIGGER w AFTER INSERT ON t FOR EACH ROW WHEN (1 / NEW.v > 5) EXECUTE FUNCTION announce();
             INSERT INTO t SELECT CASE n WHEN 11000 THEN 1 ELSE n END, (n <> 11000)::int {rows}"
        ),
        "23505",
    );
    twin.fails(
        &format!(
            "{TABLE}; CREATE INDEX ON t (v); CREATE VIEW w AS SELECT * FROM t WHERE id <> 11000 WITH CHECK OPTION;
             INSERT INTO w SELECT n, CASE n WHEN 11000 THEN noise(n, 9000) END {rows}"
        ),
        "54000",
    );
}

#[test]
fn a_large_load_merges_the_keys_that_ascend_and_builds_the_rest() {
    let cluster = Cluster::start(&[]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (id int PRIMARY KEY, random int, v text); CREATE INDEX ON t (random); CREATE INDEX ON t (v)");
    let load =
        "TRUNCATE t; INSERT INTO t SELECT n, hashint4(n), n FROM generate_series(1, 100000) AS n";
    let report = twin.load(load);
    assert_eq!((report.batched_indexes, report.deferred_indexes), (1, 2));
    twin.same_rows("t");
    twin.fails(&format!("{load} UNION ALL SELECT 7, 7, 7"), "23505");
}

#[test]
fn a_row_that_the_source_has_updated_keeps_its_key() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(
        "CREATE TABLE t (id int PRIMARY KEY, v int); CREATE FUNCTION f(last int) RETURNS SETOF t LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO t VALUES (0, 0); UPDATE t SET v = 1; RETURN QUERY SELECT generate_series(20000, last, -1), 0; END $$",
    );
    twin.fails("TRUNCATE t; INSERT INTO t SELECT * FROM f(0)", "23505");
    twin.falls_back("TRUNCATE t; INSERT INTO t SELECT * FROM f(1)", "used the table");
    twin.same_rows("t");
}
