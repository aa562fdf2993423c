//! UPDATE, and what it shares with upserts and MERGE.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

const UPDATE: &str = "UPDATE t SET v = v || '.'";

#[test]
fn entries_wait_in_every_kind_of_b_tree() {
    each_way(|twin| {
        twin.run(&format!(
            "{KEYED}; CREATE INDEX ON t (lower(v) DESC) INCLUDE (id); CREATE INDEX ON t ((k % 7)) WHERE id % 2 = 0;
             CREATE UNIQUE INDEX ON t (k, (id + 1)) WHERE id > 10; CREATE INDEX hashed ON t USING hash (k);
             CREATE INDEX ON t USING brin (v)"
        ));
        for sql in [UPDATE, "UPDATE t SET (id, k, v) = (id, k, 'w' || id) RETURNING id, v"] {
            let load = twin.changes(sql, 5);
            assert_eq!((load.command.as_str(), load.rows), ("UPDATE", 5000));
            assert!(load.index_reason.contains(": hashed."), "{load:?}");
            twin.same_rows("t");
        }
    });
}

#[test]
fn a_changed_unique_key_is_checked_when_stock_checks_it() {
    each_way(|twin| {
        twin.run(KEYED);
        for set in [
            "id + 1",
            "CASE id WHEN 4000 THEN 3999 ELSE id END",
            "CASE id WHEN 4000 THEN 4001 WHEN 4001 THEN 0 ELSE id END",
        ] {
            twin.fails(&format!("UPDATE t SET id = {set}"), "23505");
        }
        let load = twin.changes(&format!("{IN_ORDER} UPDATE t SET id = id - 1 {BY_ID}"), 1);
        assert!(load.index_reason.contains(": t_pkey"), "{load:?}");
        // A trigger changes a key that the statement does not name.
        twin.run(
            "CREATE FUNCTION clash() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN IF NEW.id = 3000 THEN NEW.id := 2999; END IF; RETURN NEW; END';
             CREATE TRIGGER clash BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION clash()",
        );
        twin.fails(&format!("{IN_ORDER} {UPDATE} {BY_ID}"), "23505");
        // A row enters a partial index with a key that it had before.
        twin.run("DROP TRIGGER clash ON t; CREATE UNIQUE INDEX ON t (k) WHERE v = 'in'");
        twin.fails(&format!("{IN_ORDER} UPDATE t SET v = 'in' {BY_ID}"), "23505");
        twin.same_rows("t");
    });
}

#[test]
fn hot_updates_stay_hot_and_sizes_stay_stocks() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE t (id int8 PRIMARY KEY, k int, name text, n int) WITH (fillfactor = 90);
         CREATE INDEX ON t (k); CREATE INDEX ON t (name)",
    );
    twin.ours.run("SET bulkheap.enabled = off");
    twin.run("INSERT INTO t SELECT n, hashint4(n) % 5000, 'name ' || n / 4, 0 FROM generate_series(1, 40000) AS n");
    twin.ours.run("RESET bulkheap.enabled");
    twin.run("BEGIN; UPDATE t SET n = 1; SELECT pg_stat_get_xact_tuples_hot_updated('t'::regclass); COMMIT");
    for round in 0..8 {
        twin.changes("UPDATE t SET n = n + 1", 3);
        if round == 5 {
            twin.run("VACUUM t");
        }
        let sizes =
            "SELECT pg_relation_size(oid) FROM pg_class WHERE relname ~ '^t($|_)' ORDER BY relname";
        twin.about_as_small(sizes, &format!("round {round}"));
    }
    twin.same_rows("t");
}

#[test]
fn deleted_rows_make_room_in_a_unique_index() {
    let cluster = Cluster::start(&["autovacuum = off"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    for (fill, deleted, updated) in
        [(100, "id % 5 = 0", "id % 100 = 1"), (90, "id % 3 > 0", "true")]
    {
        twin.run(&format!(
            "CREATE TABLE t AS SELECT n AS id, 0 AS v FROM generate_series(1, 60000) AS n;
             CREATE UNIQUE INDEX keys ON t (id) WITH (fillfactor = {fill}); CREATE INDEX ON t (v)"
        ));
        twin.run(&format!("DELETE FROM t WHERE {deleted}"));
        twin.changes(&format!("UPDATE t SET v = 1 WHERE {updated}"), 2);
        twin.about_as_small("SELECT pg_relation_size('keys')", deleted);
        twin.same_rows("t");
        twin.run("DROP TABLE t");
    }
}

#[test]
fn an_index_whose_keys_are_on_every_page_grows_as_stocks_does() {
    let cluster = Cluster::start(&["autovacuum = off"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    for (keys, rounds) in [(200, 4), (600, 1), (800, 2)] {
        twin.run(&format!(
            "CREATE TABLE t AS SELECT n AS id, n % {keys} AS k, 0 AS v FROM generate_series(1, 60000) AS n;
             CREATE INDEX keys ON t (k); CREATE INDEX ON t (v)"
        ));
        (0..rounds).for_each(|_| _ = twin.changes("UPDATE t SET v = v + 1", 2));
        twin.about_as_small("SELECT pg_relation_size('keys')", &format!("{keys} keys"));
        twin.same_rows("t");
        twin.run("DROP TABLE t");
    }
}

/// A scan cannot mark a dead version that shares a posting list with a live one.
#[test]
fn new_versions_make_few_more_posting_lists_than_in_stock() {
    let cluster = Cluster::start(&["autovacuum = off"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run("CREATE EXTENSION IF NOT EXISTS pageinspect");
    for (fill, step) in [(90, 1), (90, 2), (90, 5), (50, 2)] {
        twin.run(&format!(
            "CREATE TABLE t AS SELECT n AS id, hashint4(n) AS k, 0 AS v FROM generate_series(1, 60000) AS n;
             CREATE UNIQUE INDEX ids ON t (id) WITH (fillfactor = {fill});
             CREATE INDEX keys ON t (k) WITH (fillfactor = {fill}); CREATE INDEX ON t (v)"
        ));
        twin.changes(&format!("UPDATE t SET v = 1 WHERE id % {step} = 0"), 3);
        for index in ["ids", "keys"] {
            let lists = format!(
                "SELECT count(tids) FROM generate_series(1, pg_relation_size('{index}') / 8192 - 1) AS block,
                     bt_page_items('{index}', block::int)"
            );
            let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|side| side.number(&lists));
            assert!(
                ours <= stock + 600,
                "{index}, {fill}, {step}: {ours} posting lists against {stock}"
            );
        }
        twin.same_rows("t");
        twin.run("DROP TABLE t");
    }
}

#[test]
fn each_check_gives_stocks_error() {
    each_way(|twin| {
        twin.run(&format!(
            "{NOISE}; {KEYED}; ALTER TABLE t ADD CHECK (k >= 0), ALTER v SET NOT NULL,
                 ADD twice int GENERATED ALWAYS AS (k * 2) STORED; CREATE INDEX ON t (v); CREATE INDEX ON t ((100 / (k - 200)));
             CREATE VIEW small AS SELECT * FROM t WHERE k < 500 WITH CHECK OPTION;
             ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (k < 1000); GRANT ALL ON t TO alice"
        ));
        for (start, column, bad, code) in [
            ("UPDATE t", "k", "-1", "23514"),
            ("UPDATE t", "v", "NULL", "23502"),
            ("UPDATE t", "v", "noise(1, 3000)", "54000"),
            ("UPDATE t", "k", "200", "22012"),
            ("UPDATE small", "k", "500", "44000"),
            ("SET LOCAL ROLE alice; UPDATE t", "k", "1000", "42501"),
        ] {
            let sql =
                format!("{start} SET {column} = CASE id WHEN 4000 THEN {bad} ELSE {column} END");
            // The error for a long key names the row's place.
            let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|side| side.failure(&sql));
            assert_eq!((&stock.message, stock.code.as_str()), (&ours.message, code));
            assert!(code == "54000" || stock == ours, "{stock:?}\n{ours:?}");
        }
        twin.changes("UPDATE small SET k = k + 1", 4);
        twin.same_rows("t");
    });
}

#[test]
fn triggers_fire_in_stocks_order() {
    each_way(|twin| {
        twin.run(&format!(
            "{KEYED}; {ANNOUNCE}; CREATE TRIGGER s AFTER UPDATE ON t EXECUTE FUNCTION announce()"
        ));
        for trigger in [
            "a AFTER UPDATE ON t FOR EACH ROW WHEN (OLD.id % 40 = 0 AND OLD.v <> NEW.v)",
            "b BEFORE UPDATE OF v ON t FOR EACH ROW WHEN (NEW.id % 30 = 0)",
            "c AFTER UPDATE ON t REFERENCING OLD TABLE AS old NEW TABLE AS new",
        ] {
            twin.run(&format!("CREATE TRIGGER {trigger} EXECUTE FUNCTION announce()"));
            twin.changes(&format!("{IN_ORDER} {UPDATE} {BY_ID}"), 2);
        }
        twin.same_rows("t");
    });
}

#[test]
fn a_reader_finds_the_new_versions_through_an_index() {
    each_way(|twin| {
        twin.run(&format!(
            "{KEYED}; CREATE FUNCTION moved(due bool) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
                 IF due THEN RETURN (SELECT count(*) FROM t WHERE k < 0); END IF; RETURN '';
             EXCEPTION WHEN division_by_zero THEN RETURN ''; END $$"
        ));
        twin.run(&format!("{IN_ORDER} UPDATE t SET k = -1 - k, v = moved(id % 2000 = 0) {BY_ID}"));
        let load = twin.ours.last_load();
        assert!(load.batched_indexes == 2 && load.reason.contains("used the table"), "{load:?}");
        assert_eq!(twin.run("SELECT v FROM t WHERE v <> '' ORDER BY id"), ["1999", "3999"]);
        twin.same_rows("t");
    });
}

#[test]
fn rows_move_between_partitions_and_stay_in_children() {
    each_way(|twin| {
        twin.run(
            "CREATE TABLE t (id int, k int, v text, PRIMARY KEY (id, k)) PARTITION BY LIST (k);
             CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0); CREATE TABLE t1 (v text, k int NOT NULL, id int NOT NULL);
             ALTER TABLE t ATTACH PARTITION t1 FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t DEFAULT; CREATE INDEX ON t (v);
             INSERT INTO t SELECT n, n % 2, 'v' || n FROM generate_series(1, 5000) AS n;
             CREATE TABLE base (id int PRIMARY KEY, v text); CREATE TABLE child (own int, UNIQUE (id)) INHERITS (base);
             INSERT INTO base SELECT id, v FROM t; INSERT INTO child SELECT id, v, k FROM t",
        );
        twin.changes(UPDATE, 4);
        // The plan alternates between the partitions.
        twin.changes(&format!("{IN_ORDER} {UPDATE} {BY_ID}"), 4);
        twin.run(&format!(
            "{IN_ORDER} UPDATE t SET k = CASE WHEN id % 5 = 0 THEN id % 3 ELSE k END {BY_ID}"
        ));
        assert!(twin.ours.last_load().batched_indexes >= 3);
        twin.fails("UPDATE t0 SET k = CASE id WHEN 4002 THEN 1 ELSE 0 END", "23514");
        twin.changes("UPDATE base SET v = v || v", 2);
        ["t", "base", "child"].iter().for_each(|table| twin.same_rows(table));
    });
}

#[test]
fn each_foreign_key_is_looked_up_once() {
    each_way(|twin| {
        twin.run(&format!(
            "{KEYED}; CREATE TABLE parent (k int PRIMARY KEY); INSERT INTO parent SELECT generate_series(0, 199);
             ALTER TABLE t ADD FOREIGN KEY (k) REFERENCES parent ON UPDATE CASCADE"
        ));
        let scans = "SELECT pg_stat_get_xact_numscans('parent'::regclass) + pg_stat_get_xact_numscans('parent_pkey'::regclass)";
        let before = twin.ours.number(&format!("BEGIN; {scans}"));
        twin.stock.run("BEGIN");
        assert_eq!(
            twin.changes("UPDATE t SET k = nullif(k + 100, 150)", 2).batched_foreign_keys,
            1
        );
        assert!(twin.ours.number(scans) - before < 110);
        twin.run("COMMIT; SELECT k FROM parent WHERE xmax::text <> '0' ORDER BY k");
        twin.fails("UPDATE t SET k = CASE id WHEN 4000 THEN 999 ELSE k - 100 END", "23503");
        // A trigger takes away a parent that earlier rows have found.
        twin.run(
            "CREATE FUNCTION take() RETURNS trigger LANGUAGE plpgsql SET session_replication_role = replica
                 AS 'BEGIN DELETE FROM parent WHERE k = 7; RETURN NULL; END';
             CREATE TRIGGER take AFTER UPDATE ON t FOR EACH ROW WHEN (NEW.id = 3000) EXECUTE FUNCTION take()",
        );
        twin.fails(&format!("{IN_ORDER} UPDATE t SET k = 7 {BY_ID}"), "23503");
        twin.run(
            "DROP TRIGGER take ON t; UPDATE t SET k = 1; UPDATE parent SET k = -1 WHERE k = 1",
        );
        twin.same_rows("t");
    });
}

#[test]
fn a_row_that_another_transaction_has_changed_is_looked_at_again() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(KEYED);
    let mut statements = vec![
        "UPDATE t SET v = v || k WHERE k >= 0",
        "INSERT INTO t SELECT generate_series(1, 5000) ON CONFLICT (id) DO UPDATE SET v = t.v || t.k WHERE t.k >= 0",
    ];
    if twin.ours.major_version() >= 15 {
        statements.push(
            "MERGE INTO t USING generate_series(1, 5000) AS n ON id = n WHEN MATCHED AND k >= 0 THEN UPDATE SET v = v || k
             WHEN NOT MATCHED THEN INSERT VALUES (n, 1)",
        );
    }
    for (sql, level) in statements.iter().flat_map(|sql| {
        ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"].map(|level| (sql, level))
    }) {
        twin.run(
            "TRUNCATE t; INSERT INTO t SELECT n, n % 100, 'v' FROM generate_series(1, 5000) AS n",
        );
        let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|session| {
            let (mut other, pid) =
                (cluster.connect_to(&session.text("SELECT current_database()")), session.pid());
            other.run(
                "BEGIN; UPDATE t SET k = 77 WHERE id = 3000; UPDATE t SET k = -1 WHERE id = 3100;
                 DELETE FROM t WHERE id = 3200; UPDATE t SET id = 9000 WHERE id = 3300",
            );
            let outcome = std::thread::scope(|threads| {
                let running = threads
                    .spawn(|| session.outcome(&format!("BEGIN ISOLATION LEVEL {level}; {sql}")));
                wait_until_blocked(&mut cluster.connect(), pid);
                other.run("COMMIT");
                running.join().unwrap()
            });
            session.run("COMMIT");
            outcome
        });
        assert_eq!(stock, ours, "{level}: {sql}");
        assert_eq!(ours.result.is_ok(), level == "READ COMMITTED");
        assert!(ours.result.is_err() || twin.ours.last_load().batched_indexes > 0);
        twin.same_rows("t");
    }
}

#[test]
fn a_key_whose_entry_waits_is_not_free_to_others() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let (mut updater, mut inserter, mut watcher) =
        (cluster.with_extension(), cluster.connect(), cluster.connect());
    updater.run(KEYED);
    let pids = [updater.pid(), inserter.pid()];
    watcher.run("BEGIN; SELECT FROM t WHERE id = 4000 FOR UPDATE");
    let failure = std::thread::scope(|threads| {
        threads.spawn(|| updater.run(UPDATE));
        wait_until_blocked(&mut cluster.connect(), pids[0]);
        let inserting = threads.spawn(|| inserter.failure("INSERT INTO t VALUES (3000)"));
        wait_until_blocked(&mut cluster.connect(), pids[1]);
        let shown = watcher.text("SELECT command, rows FROM bulkheap.progress");
        watcher.run("COMMIT");
        assert_eq!(shown, "UPDATE|4000");
        inserting.join().unwrap()
    });
    assert_eq!(failure.code, "23505");
    assert_eq!(updater.last_load().batched_indexes, 2);
    updater.check_integrity("t");
}

#[test]
fn what_is_left_to_the_server_says_why() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(KEYED);
    twin.falls_back("UPDATE t SET v = '' WHERE id <= 50", "min_rows");
    assert_eq!(twin.ours.last_load().rows, 50);
    twin.run("UPDATE t SET v = '' WHERE id = 1");
    assert_eq!(twin.ours.last_load().rows, 50, "a single row is no load");
    twin.falls_back("UPDATE t SET v = pg_relation_size('t') > 0", "pg_relation_size");
    twin.falls_back(
        "WITH gone AS (DELETE FROM t WHERE id = 1) UPDATE t SET v = '' WHERE id > 1",
        "CTE",
    );
    twin.ours.run("SET bulkheap.batch_indexes = off");
    assert!(twin.changes(UPDATE, 0).index_reason.contains("batch_indexes"));
    twin.ours.run("SET bulkheap.enabled = off");
    twin.falls_back(UPDATE, "bulkheap.enabled");
    twin.same_rows("t");
}
