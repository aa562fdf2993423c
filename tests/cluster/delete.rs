//! DELETE, and a MERGE that only deletes.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

/// All that a deletion leaves in the rows' headers, but for transaction ids and hints.
const MARKS: &str = "CREATE EXTENSION IF NOT EXISTS pageinspect;
    SELECT md5(string_agg(row(block, lp, t_ctid, t_infomask2, t_infomask & x'10f0'::int, t_xmax = '0')::text, ''))
    FROM generate_series(0, pg_relation_size('t') / 8192 - 1) AS block, heap_page_items(get_raw_page('t', block::int))";

#[track_caller]
fn deletes(twin: &mut Twin, sql: &str) {
    twin.run(sql);
    let load = twin.ours.last_load();
    let is_together = twin.way.writer != "pages" || (load.flushes > 0 && load.reason.is_empty());
    assert!(load.writer == twin.way.writer && is_together, "{:?}: {sql}\n{load:?}", twin.way);
}

#[test]
fn every_form_deletes_stocks_rows() {
    each_way(|twin| {
        twin.run(&format!(
            "{KEYED}; CREATE TABLE archive (LIKE t); CREATE TABLE s AS SELECT n / 2 AS id, repeat('s', n % 90) AS note FROM generate_series(1, 6000) AS n;
             CREATE VIEW small AS SELECT * FROM t WHERE k < 50; ANALYZE"
        ));
        let mut forms = vec![
            "DELETE FROM t",
            "DELETE FROM t WHERE id % 3 > 0 RETURNING *, ctid, tableoid::regclass",
            "DELETE FROM t USING s WHERE t.id = s.id RETURNING s.note, t.v, (SELECT count(*) FROM archive)",
            "DELETE FROM t USING (SELECT id, note FROM s ORDER BY id DESC OFFSET 5) AS s WHERE t.id = s.id RETURNING s",
            "DELETE FROM t WHERE k IN (SELECT id FROM s WHERE id < 60) AND NOT EXISTS (SELECT FROM t AS u WHERE u.id = t.id + 4000)",
            "DELETE FROM small WHERE random() < 2",
            "WITH gone AS (DELETE FROM t WHERE k > 9 RETURNING id) SELECT sum(id) FROM gone",
            "WITH gone AS (DELETE FROM t WHERE k > 9 RETURNING id) SELECT * FROM gone LIMIT 333",
            "WITH gone AS (DELETE FROM t WHERE k > 9) SELECT",
        ];
        if twin.stock.major_version() >= 15 {
            forms.push("MERGE INTO t USING (SELECT DISTINCT id FROM s) AS s ON t.id = s.id WHEN MATCHED AND k < 9 THEN DO NOTHING WHEN MATCHED THEN DELETE");
            twin.fails("MERGE INTO t USING s ON t.id = s.id AND (s.id > 999 OR length(note) % 2 = 0) WHEN MATCHED THEN DELETE", "21000");
        }
        if twin.stock.major_version() >= 17 {
            forms.push("MERGE INTO t USING s ON t.id = s.id WHEN NOT MATCHED BY SOURCE AND k > 3 THEN DELETE");
        }
        if twin.stock.major_version() >= 18 {
            forms.push("DELETE FROM t RETURNING old.id, new.id, old, new IS NULL, new.ctid");
        }
        for sql in forms {
            twin.run("BEGIN");
            deletes(twin, sql);
            twin.run(MARKS);
            twin.same_rows("t");
            twin.run("ROLLBACK");
        }
        twin.run(
            "WITH gone AS (DELETE FROM t WHERE k > 9 RETURNING *) INSERT INTO archive TABLE gone",
        );
        twin.same_pages("archive");
        twin.same_rows("t");
    });
}

#[test]
fn rows_in_every_state_get_heaps_marks_and_records() {
    let cluster = Cluster::start(&[LOGICAL, "wal_consistency_checking = all"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(MIXED);
    twin.run("SELECT FROM pg_create_logical_replication_slot(current_database(), 'test_decoding')");
    let standby = cluster.standby();
    for identity in ["DEFAULT", "FULL", "NOTHING", "USING INDEX other"] {
        twin.run(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t (gone int, id int PRIMARY KEY, v text, k text NOT NULL) WITH (fillfactor = 80);
             CREATE UNIQUE INDEX other ON t (k, id); ALTER TABLE t DROP gone, REPLICA IDENTITY {identity};
             SET LOCAL bulkheap.enabled = off; INSERT INTO t SELECT *, id FROM mixed WHERE id < 1500; ALTER TABLE t ADD late int DEFAULT 7"
        ));
        twin.run("VACUUM t");
        twin.run("SELECT FROM t WHERE id BETWEEN 300 AND 400 FOR KEY SHARE");
        twin.run("BEGIN; UPDATE t SET late = 1 WHERE id BETWEEN 500 AND 530; ROLLBACK");
        twin.run(
            "BEGIN; SET bulkheap.enabled = off; INSERT INTO t SELECT n, '', '' FROM generate_series(2000, 2300) AS n;
             UPDATE t SET late = 2 WHERE id BETWEEN 700 AND 720; SET bulkheap.enabled = on;
             SELECT FROM t WHERE id BETWEEN 900 AND 990 FOR SHARE; SAVEPOINT s; SELECT FROM t WHERE id BETWEEN 950 AND 1010 FOR UPDATE;
             SELECT FROM t WHERE id BETWEEN 1400 AND 2100 FOR KEY SHARE;
             DECLARE earlier CURSOR FOR SELECT count(*) FROM t",
        );
        deletes(twin, "DELETE FROM t WHERE id % 7 > 0");
        twin.run(MARKS);
        twin.run("FETCH earlier; SELECT n_tup_del FROM pg_stat_xact_user_tables WHERE relname = 't'; COMMIT");
        twin.run("SELECT md5(string_agg(data, ',')) FROM pg_logical_slot_get_changes(current_database(), NULL, NULL, 'include-xids', 'off', 'skip-empty-xacts', 'on')");
        twin.same_rows("t");
        twin.run("SET enable_seqscan = off; SELECT count(id) FROM t; RESET enable_seqscan");
    }
    let copy = &mut standby.connect_to(&twin.database);
    catch_up(&mut twin.ours, copy);
    assert_eq!(copy.digest("t"), twin.ours.digest("t"));
}

#[test]
fn partitions_policies_and_triggers_are_as_in_stock() {
    each_way(|twin| {
        twin.run(&format!(
            "{}; {LOAD}; {ANNOUNCE}; ANALYZE t; GRANT ALL ON t TO alice; ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id % 5 > 0);
             CREATE TRIGGER a AFTER DELETE ON t FOR EACH ROW WHEN (OLD.id % 9 = 0) EXECUTE FUNCTION announce();
             CREATE FUNCTION sum_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE '%', (SELECT md5(string_agg(v, '')) FROM gone); RETURN NULL; END $$;
             CREATE TRIGGER b AFTER DELETE ON t REFERENCING OLD TABLE AS gone EXECUTE FUNCTION sum_up()",
            hash_partitions(3)
        ));
        twin.run("SET ROLE alice");
        deletes(twin, "DELETE FROM t WHERE id > 2500");
        twin.run("RESET ROLE; CREATE TRIGGER c BEFORE DELETE ON t_1 FOR EACH ROW EXECUTE FUNCTION announce()");
        twin.run(&format!("{IN_ORDER} DELETE FROM t USING generate_series(1, 2000) AS n WHERE id = n RETURNING n, v"));
        let load = twin.ours.last_load();
        assert!(
            load.writer == twin.way.writer
                && load.reason.contains("BEFORE ROW trigger for DELETE: t_1"),
            "{load:?}"
        );
        twin.same_rows("t");
    });
}

#[test]
fn what_could_tell_that_rows_wait_keeps_them_from_it() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!("{KEYED}; {ROWS_SO_FAR}; CREATE TABLE keyed (id int PRIMARY KEY); CREATE SEQUENCE s; ANALYZE"));
    for (sql, reason) in [
        (
            "DELETE FROM t WHERE id < 900 AND rows_so_far() > 4700",
            "could notice that rows wait to be deleted: rows_so_far",
        ),
        ("DELETE FROM t WHERE id < 900 AND pg_try_advisory_xact_lock(id % 5)", "could notice"),
        (
            "DELETE FROM t WHERE id < 900 AND NOT EXISTS (SELECT FROM t AS u WHERE u.id = t.id - 1 AND u.xmax <> '0' OFFSET 0)",
            "could notice",
        ),
        (
            "DELETE FROM t WHERE id IN (SELECT id FROM t LIMIT 900 FOR UPDATE SKIP LOCKED)",
            "locks or writes between",
        ),
        ("DELETE FROM t WHERE nextval('s') > 0 RETURNING nextval('s')", "RETURNING"),
        (
            "WITH gone AS (DELETE FROM t RETURNING id), new AS (INSERT INTO keyed TABLE gone) SELECT * FROM gone LIMIT 99",
            "",
        ),
        ("DELETE FROM t WHERE id % 2 = 0 AND id % 4 = 0 AND k % 2 = 0", "planner expected"),
    ] {
        twin.run(&format!("BEGIN; {sql}"));
        let load = twin.ours.last_load();
        assert!(
            reason.is_empty() || (load.writer == "single" && load.reason.contains(reason)),
            "{sql}\n{load:?}"
        );
        twin.same_rows("t");
        twin.same_rows("keyed");
        twin.run("ROLLBACK");
    }
}

#[test]
fn a_row_that_another_transaction_has_is_waited_for_and_looked_at_again() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    let change = "UPDATE t SET k = k + id % 2 * 1000, v = 'new' WHERE id IN (300, 301, 302, 303, 4999, 5000); DELETE FROM t WHERE id IN (310, 800);
        SELECT FROM t WHERE id = 320 FOR KEY SHARE";
    let locked =
        "SELECT count(*), min(id) FROM (SELECT id FROM t FOR KEY SHARE SKIP LOCKED) AS free";
    for (level, end) in [
        ("READ COMMITTED", "COMMIT"),
        ("READ COMMITTED", "ROLLBACK"),
        ("REPEATABLE READ", "COMMIT"),
        ("SERIALIZABLE", "ROLLBACK"),
    ] {
        for sql in [
            "DELETE FROM t WHERE k < 100",
            "DELETE FROM t USING (SELECT n, md5(n::text) FROM generate_series(0, 99) AS n) AS s WHERE k = n RETURNING id, v, md5",
            "WITH gone AS (DELETE FROM t WHERE k < 100 RETURNING id, v) SELECT * FROM gone LIMIT 299",
        ] {
            twin.run(&format!("DROP TABLE IF EXISTS t; {KEYED}; ANALYZE t; SET default_transaction_isolation = '{level}'"));
            let [stock, ours] = [&mut twin.stock, &mut twin.ours]
                .map(|it| beside(&cluster, it, [change, sql, locked, end]));
            assert_eq!(stock, ours, "{level} {sql}");
            assert!(stock.contains("40001") || twin.ours.last_load().flushes > 0);
            twin.same_rows("t");
        }
    }
}

#[test]
fn a_serializable_reader_of_a_deleted_row_is_in_conflict() {
    let cluster = Cluster::preloaded(&[ALL, "default_transaction_isolation = serializable"]);
    let (mut deleter, mut reader) = (cluster.with_extension(), cluster.connect());
    deleter.run(&format!("{KEYED}; CREATE TABLE u (id int); ANALYZE"));
    reader.run("BEGIN; SELECT v FROM t WHERE id = 1000");
    deleter.run("BEGIN; TABLE u; DELETE FROM t");
    assert!(deleter.last_load().flushes > 0);
    deleter.run("COMMIT");
    assert_eq!(reader.failure("INSERT INTO u VALUES (1); COMMIT").code, "40001");
}
