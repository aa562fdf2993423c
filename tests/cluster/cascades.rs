//! The parent's side of foreign keys.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::scope;

use fastrand::Rng;
use harness::{Cluster, LastLoad, Twin, Way};

use crate::fixtures::*;

/// The even parents have three children each.
fn family(twin: &mut Twin, action: &str, index: &str) {
    twin.run(&format!(
        "DROP TABLE IF EXISTS p, c, g; CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(0, 2000);
         CREATE TABLE c (id serial PRIMARY KEY, k int DEFAULT 0, v text); INSERT INTO c (k) SELECT n / 3 * 2 FROM generate_series(3, 3002) AS n;
         ALTER TABLE c ADD FOREIGN KEY (k) REFERENCES p {action}; {index}; ANALYZE"
    ));
}

/// Returns the load, and how many queries the triggers have run.
#[track_caller]
fn count_queries(twin: &mut Twin, sql: &str) -> (LastLoad, i64) {
    twin.ours.run("CREATE EXTENSION IF NOT EXISTS pg_stat_statements; SET pg_stat_statements.track = 'all'; SELECT pg_stat_statements_reset()");
    twin.run(sql);
    let load = twin.ours.last_load();
    let count = twin.ours.number("SELECT coalesce(sum(calls), 0) FROM pg_stat_statements WHERE query ~ 'OPERATOR.pg_catalog' AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())");
    ["p", "c"].iter().for_each(|table| twin.same_rows(table));
    (load, count)
}

fn start() -> Cluster {
    Cluster::start(&[
        "shared_preload_libraries = pg_stat_statements",
        "client_min_messages = warning",
    ])
}

const INDEX: &str = "CREATE INDEX ON c (k)";

#[test]
fn every_action_runs_a_few_queries_in_place_of_one_for_each_parent() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way { min_rows: None, ..Way::ALL });
    for index in [INDEX, "CREATE INDEX ON c (k DESC, id) WHERE k IS NOT NULL", ""] {
        for (action, changes_children) in [
            ("", false),
            ("RESTRICT", false),
            ("CASCADE", true),
            ("SET NULL", true),
            ("SET DEFAULT", true),
            ("NO ACTION INITIALLY DEFERRED", false),
        ] {
            for (event, sql) in [("DELETE", "DELETE FROM p"), ("UPDATE", "UPDATE p SET id = -id")] {
                family(
                    twin,
                    &if action.is_empty() { String::new() } else { format!("ON {event} {action}") },
                    index,
                );
                if !changes_children {
                    let code = if action == "RESTRICT" && twin.stock.major_version() > 17 {
                        "23001"
                    } else {
                        "23503"
                    };
                    twin.fails(&format!("{sql} WHERE id > 0 AND (id % 2 = 1 OR id = 1900)"), code);
                }
                let rows = if changes_children { "id > 0" } else { "id NOT IN (TABLE used)" };
                twin.run("DROP TABLE IF EXISTS used; CREATE TABLE used AS SELECT k FROM c");
                let (load, queries) = count_queries(twin, &format!("{sql} WHERE {rows}"));
                // Its own new keys could be children of a later parent, so no scan stays valid.
                let needs_index = changes_children
                    && !index.contains("INDEX")
                    && (action == "SET DEFAULT" || (event, action) == ("UPDATE", "CASCADE"));
                assert!(queries < 30 || needs_index, "{event} {action} {index}: {queries}");
                assert_eq!(
                    (load.batched_foreign_keys, load.cascaded_rows),
                    (1, 3000 * i64::from(changes_children)),
                    "{load:?}"
                );
            }
        }
    }
}

#[test]
fn one_parent_with_many_descendants_is_one_load() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way { min_rows: None, ..Way::ALL });
    family(twin, "ON DELETE CASCADE", INDEX);
    twin.run("UPDATE c SET k = 1; CREATE TABLE g AS SELECT id AS k FROM c, generate_series(1, 2); CREATE INDEX ON g (k); ALTER TABLE g ADD FOREIGN KEY (k) REFERENCES c ON DELETE CASCADE; ANALYZE");
    let (load, queries) = count_queries(twin, "DELETE FROM p WHERE id = 1");
    assert!(
        (load.table.as_str(), load.rows, load.cascaded_rows) == ("p", 1, 9000) && queries < 5,
        "{load:?} {queries}"
    );
    twin.same_rows("g");
}

#[test]
fn an_error_in_a_child_names_the_actions_statement() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way::USING);
    for (action, constraint, code) in [
        ("SET NULL", "CHECK (k IS NOT NULL OR id < 2000)", "23514"),
        ("SET DEFAULT", "CHECK (k > 0 OR id < 2000)", "23514"),
        ("SET DEFAULT", "UNIQUE (k, v)", "23505"),
    ] {
        family(twin, &format!("ON DELETE {action}"), INDEX);
        twin.run(&format!("UPDATE c SET v = CASE WHEN id IN (2000, 2500) THEN '' END; ALTER TABLE c ADD {constraint}, OWNER TO alice"));
        assert!(
            twin.fails("DELETE FROM p WHERE id > 0", code)
                .context
                .is_some_and(|it| it.contains("UPDATE ONLY"))
        );
    }
    twin.run("REVOKE UPDATE ON c FROM alice");
    twin.fails("DELETE FROM p WHERE id > 0", "42501");
}

#[test]
fn a_childs_code_gets_stocks_calls_or_its_trigger_does_the_work() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!(
        "{ANNOUNCE}; SET client_min_messages = notice;
         CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN EXECUTE format(TG_ARGV[0], OLD.id); RETURN NULL; EXCEPTION WHEN division_by_zero THEN END'"
    ));
    for (setup, reason) in [
        ("CREATE TRIGGER a AFTER DELETE ON c FOR EACH ROW EXECUTE FUNCTION announce(); CREATE TRIGGER a AFTER DELETE ON p FOR EACH ROW EXECUTE FUNCTION announce()", ""),
        ("CREATE TRIGGER a BEFORE DELETE ON c FOR EACH ROW EXECUTE FUNCTION announce()", "BEFORE ROW trigger"),
        ("CREATE TRIGGER a BEFORE DELETE ON c EXECUTE FUNCTION announce()", "statement trigger"),
        ("CREATE RULE r AS ON DELETE TO c DO ALSO NOTIFY gone", "a rule"),
        (&distributed("c"), "keeps the rows of a foreign key's child"),
        (&distributed("p"), "keeps the rows of a foreign key's parent"),
        ("CREATE TABLE g () INHERITS (c)", "is inherited from"),
        ("CREATE TABLE g () INHERITS (c); DROP TABLE g", ""),
        ("CREATE TABLE g (); ALTER TABLE c INHERIT g", "inherits"),
        ("DROP INDEX c_k_idx; CREATE INDEX ON c USING hash (k)", "no B-tree"),
        ("DROP INDEX c_k_idx; CREATE INDEX ON c (k, id DESC)", "most parents"),
        ("CREATE TRIGGER a AFTER DELETE ON p FOR EACH ROW WHEN (OLD.id % 300 = 0) EXECUTE FUNCTION meddle('ALTER TABLE c ADD c%s int; REINDEX TABLE c')", ""),
        ("DROP INDEX c_k_idx; CREATE TRIGGER a AFTER DELETE ON p FOR EACH ROW WHEN (OLD.id = 900)
            EXECUTE FUNCTION meddle('INSERT INTO p VALUES (1001); INSERT INTO c (k) VALUES (1001)')", ""),
    ] {
        family(twin, "ON DELETE CASCADE", INDEX);
        twin.run(setup);
        let (load, _) = count_queries(twin, "DELETE FROM p WHERE id > 0");
        assert!(load.foreign_key_reason.contains(reason) && load.foreign_key_reason.is_empty() == reason.is_empty(), "{setup}\n{load:?}");
    }
}

#[test]
fn a_deferred_check_sees_what_the_transaction_has_done_since() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way::USING);
    for index in [INDEX, ""] {
        family(twin, "INITIALLY DEFERRED", index);
        twin.run("BEGIN; DELETE FROM p WHERE id % 2 = 1 OR id < 0; UPDATE p SET id = id WHERE id < 99; INSERT INTO c (k) VALUES (1501)");
        twin.fails("COMMIT", "23503");
        twin.run("BEGIN; DELETE FROM p; INSERT INTO p SELECT generate_series(0, 2000, 2); SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK");
        twin.run("BEGIN; DELETE FROM p; SAVEPOINT s; DELETE FROM c; SET CONSTRAINTS ALL IMMEDIATE; ROLLBACK TO s");
        twin.fails("COMMIT", "23503");
        let (_, queries) = count_queries(twin, "BEGIN; DELETE FROM p; DELETE FROM c; COMMIT");
        assert!(queries < 30, "{queries}");
    }
}

#[test]
fn a_scan_of_a_child_is_forgotten_when_it_could_have_missed_one() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(
        "CREATE FUNCTION undone() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             DELETE FROM c WHERE k = 800; DELETE FROM p WHERE id > 1000; RAISE SQLSTATE 'P0099';
         EXCEPTION WHEN SQLSTATE 'P0099' THEN RETURN NULL; END $$;
         CREATE FUNCTION moved() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN IF OLD.k = 500 THEN NEW.k = 601; END IF; RETURN NEW; END'",
    );
    for (action, trigger) in [
        (
            "CASCADE",
            "CREATE TRIGGER a AFTER DELETE ON p FOR EACH ROW WHEN (OLD.id = 500) EXECUTE FUNCTION undone()",
        ),
        (
            "SET NULL",
            "DELETE FROM c WHERE k < 1500 AND k <> 500; CREATE TRIGGER a BEFORE UPDATE ON c FOR EACH ROW EXECUTE FUNCTION moved()",
        ),
    ] {
        family(twin, &format!("ON DELETE {action}"), trigger);
        assert!(count_queries(twin, "DELETE FROM p WHERE id <= 1000").1 < 100);
    }
}

#[test]
fn a_child_queues_only_the_checks_that_stock_does() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(
        "CREATE TABLE q (id int PRIMARY KEY); CREATE TABLE p (id int PRIMARY KEY, up int REFERENCES p ON DELETE SET NULL, q int); CREATE INDEX ON p (up);
         INSERT INTO p SELECT n, CASE WHEN n > 1000 THEN n - 1000 END, 1 FROM generate_series(1, 2000) AS n;
         ALTER TABLE p ADD FOREIGN KEY (q) REFERENCES q NOT VALID; CREATE TABLE c (k int REFERENCES p DEFERRABLE); ANALYZE",
    );
    assert!(count_queries(twin, "DELETE FROM p WHERE id <= 1000").1 < 30);
    twin.run("SELECT pg_sleep_for('0') IS NULL, pg_sleep_until(now()) IS NULL");
}

#[test]
fn a_partition_fails_as_it_would_under_its_root() {
    let cluster = Cluster::start(&[LOGICAL]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(
        "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(0, 1000);
         CREATE TABLE c (id int, k int DEFAULT 0 REFERENCES p ON DELETE SET DEFAULT, CHECK (k > 0 OR id <> 400)) PARTITION BY RANGE (id);
         CREATE TABLE c1 PARTITION OF c DEFAULT; CREATE INDEX ON c (k); INSERT INTO c SELECT id, id FROM p;
         ALTER TABLE c OWNER TO alice; ALTER TABLE c1 OWNER TO alice; REVOKE ALL ON c1 FROM alice",
    );
    twin.fails("DELETE FROM p WHERE id > 0", "23514");
    twin.run(
        "DROP TABLE c; CREATE TABLE c (k int REFERENCES p ON DELETE CASCADE) PARTITION BY RANGE (k); CREATE INDEX ON c (k);
         CREATE TABLE c1 PARTITION OF c FOR VALUES FROM (0) TO (500); CREATE TABLE c2 PARTITION OF c DEFAULT;
         ALTER TABLE c1 REPLICA IDENTITY FULL; CREATE PUBLICATION children FOR TABLE c",
    );
    twin.fails("DELETE FROM p", "55000");
}

#[test]
fn children_are_locked_and_waited_for_as_in_stock() {
    let cluster = start();
    let twin = &mut Twin::new(&cluster, Way::USING);
    let (sql, locked) =
        ("DELETE FROM p WHERE id > 0", "SELECT id FROM c WHERE k = 80 FOR KEY SHARE SKIP LOCKED");
    for (action, setup, change) in [
        // A scan of so small a table meets the updated row last.
        (
            "CASCADE",
            "DELETE FROM c WHERE k <> 80;; VACUUM FULL c;; UPDATE c SET v = '' WHERE id = 118; ANALYZE c",
            "SELECT FROM c WHERE id = 119 FOR UPDATE",
        ),
        ("SET NULL", "", "UPDATE c SET v = '' WHERE id = 119"),
        (
            "CASCADE",
            "SET default_transaction_isolation = 'repeatable read'",
            "DELETE FROM c WHERE k = 80",
        ),
    ] {
        family(twin, &format!("ON DELETE {action}"), INDEX);
        setup.split(";;").for_each(|sql| _ = twin.run(sql));
        let [stock, ours] = [&mut twin.stock, &mut twin.ours]
            .map(|it| beside(&cluster, it, [change, sql, locked, "COMMIT"]));
        assert_eq!(stock, ours, "{action}");
        twin.run("SELECT md5(string_agg(id::text, ',')) FROM c");
    }
}

/// Sessions add, move and change children while their parents go and come back. Some are killed.
#[test]
fn no_orphan_is_ever_committed() {
    let cluster = Cluster::preloaded(&[ALL, "deadlock_timeout = 20ms", "synchronous_commit = off"]);
    let mut control = cluster.with_extension();
    control.run(
        "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(1, 1000);
         CREATE TABLE a (k int REFERENCES p ON DELETE CASCADE, v int); CREATE INDEX ON a (k); CREATE INDEX ON a (v);
         CREATE TABLE b (k int REFERENCES p ON DELETE SET NULL, v int); CREATE INDEX ON b (k);
         CREATE TABLE c (k int REFERENCES p ON DELETE CASCADE, v int);
         CREATE TABLE d (k int REFERENCES p INITIALLY DEFERRED, v int); CREATE INDEX ON d (k); ANALYZE",
    );
    let orphans = "SELECT count(*) FROM (TABLE a UNION ALL TABLE b UNION ALL TABLE c UNION ALL TABLE d) AS children WHERE k NOT IN (TABLE p)";
    let is_over = AtomicBool::new(false);
    let work = |seed: u64| {
        let (mut random, mut session) = (Rng::with_seed(seed), cluster.connect());
        while !is_over.load(Relaxed) {
            let (id, table) = (random.u32(1..=1000), ["a", "a", "b", "c", "d"][random.usize(..5)]);
            let sql = match (seed, random.u8(..4)) {
                (0, 0 | 1) => {
                    "INSERT INTO p SELECT generate_series(1, 1000) ON CONFLICT DO NOTHING"
                        .to_owned()
                }
                (0, _) => format!(
                    "DELETE FROM d WHERE k BETWEEN {id} - 200 AND {id}; DELETE FROM b WHERE k IS NULL; DELETE FROM p WHERE id BETWEEN {id} - 200 AND {id}"
                ),
                (_, 0) => format!("UPDATE {table} SET v = v + 1 WHERE k BETWEEN {id} AND {id} + 9"),
                (_, 1) => format!("UPDATE {table} SET k = {id} WHERE k = {id} + 1"),
                _ => format!(
                    "INSERT INTO {table} SELECT id, 0 FROM p WHERE id BETWEEN {id} AND {id} + 2"
                ),
            };
            let level = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"][random.usize(..3)];
            match session.outcome(&format!("SET TRANSACTION ISOLATION LEVEL {level}; {sql}")).result
            {
                Err(failure) if ["", "57P01"].contains(&failure.code.as_str()) => {
                    session = cluster.connect()
                }
                Err(failure) if !["40001", "40P01", "23503"].contains(&failure.code.as_str()) => {
                    is_over.store(true, Relaxed);
                    panic!("{sql}: {failure:?}")
                }
                _ => {}
            }
        }
    };
    let found = scope(|threads| {
        (0..3).for_each(|seed| _ = threads.spawn(move || work(seed)));
        let cascades = "SELECT count(*) FROM bulkheap.history WHERE cascaded_rows > 0 AND batched_foreign_keys = 4 AND outcome = 'committed'";
        let (mut found, mut rounds) = (0, 0);
        while found == 0
            && !is_over.load(Relaxed)
            && (rounds < 40 * fuzz_rounds().end || control.number(cascades) < 10)
        {
            found = control.number(orphans);
            control.run("SELECT pg_sleep(0.1), (SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE query ~ '^SET TRANSACTION' AND state = 'active' AND random() < 0.1)");
            rounds += 1;
        }
        is_over.store(true, Relaxed);
        found
    });
    assert_eq!((found, control.number(orphans)), (0, 0));
    ["a", "b", "c", "d"].iter().for_each(|table| control.check_integrity(table));
}
