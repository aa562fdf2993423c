//! MERGE, which PostgreSQL 14 lacks.

use harness::{Twin, each_way};

use crate::fixtures::*;

const UPDATE: &str = "WHEN MATCHED THEN UPDATE SET v = t.v || n";
const INSERT: &str = "WHEN NOT MATCHED THEN INSERT VALUES (n, n % 90, 'new')";

/// Every second source row has a match in [`KEYED`] once its keys are doubled. The last have none.
fn merge(clauses: &str) -> String {
    format!("{IN_ORDER} MERGE INTO t USING generate_series(1, 14000) AS n ON id = n {clauses}")
}

fn each_way_with_merge(test: impl Fn(&mut Twin)) {
    each_way(|twin| {
        if twin.ours.major_version() >= 15 {
            twin.run(&KEYED.replace("SELECT n,", "SELECT n * 2,"));
            test(twin);
        }
    });
}

#[test]
fn inserted_rows_go_through_the_writer() {
    each_way_with_merge(|twin| {
        twin.run("CREATE SEQUENCE s; BEGIN; SAVEPOINT s");
        let mut statements = vec![
            // New keys are claimed at once while inserts alternate with updates. Kept ones wait.
            (format!("{UPDATE} {INSERT}"), 2),
            (format!("WHEN MATCHED AND k < 50 THEN DO NOTHING {UPDATE} WHEN NOT MATCHED AND n % 3 = 0 THEN DO NOTHING {INSERT}"), 2),
            ("WHEN MATCHED THEN UPDATE SET k = nextval('s') WHEN NOT MATCHED THEN INSERT VALUES (n, nextval('s'))".into(), 2),
            (INSERT.into(), 2),
        ];
        if twin.ours.major_version() >= 17 {
            statements.push((format!("AND n > 100 {UPDATE} WHEN NOT MATCHED BY SOURCE THEN UPDATE SET k = 0 WHEN NOT MATCHED AND n > 100 THEN INSERT VALUES (n)"), 2));
        }
        for (clauses, indexes) in statements {
            let load = twin.load(&merge(&clauses));
            assert_eq!(
                (load.command.as_str(), load.batched_indexes),
                ("MERGE", indexes),
                "{load:?}"
            );
            twin.same_rows("t");
            twin.run("ROLLBACK TO s");
        }
        twin.changes(&merge(UPDATE), 2);
        if twin.ours.major_version() >= 17 {
            twin.run(&merge(&format!("{UPDATE} {INSERT} RETURNING merge_action(), t.*")));
            let load = twin.ours.last_load();
            assert!(load.batched_indexes == 2 && load.reason.contains("RETURNING"), "{load:?}");
        }
        twin.same_rows("t");
    });
}

#[test]
fn a_new_key_meets_just_the_keys_that_it_would_in_stock() {
    each_way_with_merge(|twin| {
        let insert_at = |id| {
            format!("WHEN NOT MATCHED THEN INSERT VALUES (CASE n WHEN 4001 THEN {id} ELSE n END)")
        };
        // The key of a row that is updated before or after, or that leaves only afterwards.
        for (matched, id) in [
            (UPDATE, 3998),
            (UPDATE, 4004),
            (UPDATE, 3999),
            ("WHEN MATCHED AND n = 4004 THEN DELETE", 4004),
            ("WHEN MATCHED AND n = 4004 THEN UPDATE SET id = -1", 4004),
        ] {
            twin.fails(&merge(&format!("{matched} {}", insert_at(id))), "23505");
        }
        twin.fails(
            &merge(&format!("WHEN MATCHED AND n = 4004 THEN UPDATE SET id = 4003 {INSERT}")),
            "23505",
        );
        twin.fails(&merge(&format!("OR n = 1 AND id = 4000 {UPDATE} {INSERT}")), "21000");
        twin.run(&merge(&format!(
            "WHEN MATCHED AND n = 3998 THEN DELETE {UPDATE} {}",
            insert_at(3998)
        )));
        assert!(twin.ours.last_load().batched_indexes > 0);
        twin.same_rows("t");
    });
}

#[test]
fn long_runs_of_new_rows_get_their_entries_before_a_change() {
    each_way_with_merge(|twin| {
        twin.run(
            "DELETE FROM t WHERE id / 1500 % 2 = 0; INSERT INTO t SELECT generate_series(1501, 2999, 2);
             CREATE INDEX ON t (v); CREATE INDEX ON t USING hash (k); CREATE INDEX ON t ((1 / (id - 20000)))",
        );
        let merge_with = |id| {
            format!(
                "{IN_ORDER} MERGE INTO t USING generate_series(1, 14000) AS n ON id = n {UPDATE}
                 WHEN NOT MATCHED AND n / 1500 % 2 = 0
                     THEN INSERT VALUES (CASE n WHEN 7000 THEN {id} ELSE n END, n % 90, 'new')"
            )
        };
        // A key of an earlier run of each kind.
        twin.fails(&merge_with(3500), "23505");
        twin.fails(&merge_with(2000), "23505");
        twin.fails(&merge_with(20_000), "22012");
        // They have left other dead entries on each side.
        twin.run("CLUSTER t USING t_pkey");
        let load = twin.load(&merge_with(7000));
        assert_eq!((load.batched_indexes, load.reason.contains("order")), (4, false), "{load:?}");
        twin.same_rows("t");
        // A hash index gives equal keys in the order of their entries.
        twin.run(
            "DROP INDEX t_k_idx; SET enable_seqscan = off; SET enable_bitmapscan = off;
             SELECT array_agg(id) FROM t WHERE k = 10",
        );
    });
}

#[test]
fn triggers_fire_in_stocks_order() {
    each_way_with_merge(|twin| {
        twin.run(&format!("{ANNOUNCE}; BEGIN; SAVEPOINT s"));
        for (trigger, is_batched) in [
            ("BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.id % 101 = 0)", false),
            ("AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id % 101 = 0)", false),
            ("AFTER INSERT ON t REFERENCING NEW TABLE AS new", true),
            ("AFTER INSERT OR UPDATE ON t FOR EACH ROW WHEN (NEW.id % 101 = 0)", false),
            ("BEFORE INSERT OR UPDATE ON t FOR EACH ROW WHEN (NEW.id % 101 = 0)", false),
        ] {
            twin.run(&format!("CREATE TRIGGER a {trigger} EXECUTE FUNCTION announce()"));
            twin.run(&merge(&format!("{UPDATE} {INSERT}")));
            assert!(
                if is_batched { twin.was_batched() } else { twin.ours.last_load() }.batched_indexes
                    > 0
            );
            twin.same_rows("t");
            twin.run("ROLLBACK TO s");
        }
    });
}

#[test]
fn partitions_children_and_foreign_keys_are_stocks() {
    each_way_with_merge(|twin| {
        twin.run(
            "ALTER TABLE t RENAME TO old; CREATE TABLE parent (k int PRIMARY KEY); INSERT INTO parent SELECT generate_series(0, 99);
             CREATE TABLE t (id int PRIMARY KEY, k int REFERENCES parent, v text) PARTITION BY RANGE (id);
             CREATE TABLE t0 PARTITION OF t FOR VALUES FROM (0) TO (5000); CREATE TABLE t1 (v text, k int, id int NOT NULL);
             ALTER TABLE t ATTACH PARTITION t1 DEFAULT; CREATE INDEX ON t (k); INSERT INTO t TABLE old",
        );
        twin.fails(
            &merge("WHEN NOT MATCHED THEN INSERT VALUES (n, CASE n WHEN 7001 THEN 100 ELSE 1 END)"),
            "23503",
        );
        let load = twin.load(&merge(&format!("{UPDATE} {INSERT}")));
        assert_eq!((load.batched_indexes, load.batched_foreign_keys), (4, 2));
        twin.run(&merge("WHEN MATCHED AND n % 3 = 0 THEN UPDATE SET id = -id WHEN MATCHED THEN UPDATE SET k = 5"));
        twin.same_rows("t");

        // The server opens an inheritance parent twice: to update its rows, and to insert.
        twin.run("DROP TABLE t; ALTER TABLE old RENAME TO t; CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (7)");
        for end in ["", if twin.ours.major_version() >= 17 { "RETURNING n" } else { "" }] {
            let insert = "WHEN NOT MATCHED AND n = 4001 THEN INSERT VALUES (4000)";
            twin.fails(&merge(&format!("{UPDATE} {insert} {end}")), "23505");
        }
        twin.load(&merge(&format!("{UPDATE} {INSERT}")));
        twin.same_rows("t");
    });
}

#[test]
fn a_function_sees_the_rows_inserted_so_far() {
    each_way_with_merge(|twin| {
        twin.run(
            "CREATE FUNCTION seen(due bool) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
            IF due THEN RETURN (SELECT count(*) FROM t WHERE k = -1); END IF; RETURN 0; END $$",
        );
        let insert =
            "WHEN NOT MATCHED THEN INSERT VALUES (-n, -1, seen(n > 12000 AND n % 900 = 0))";
        let load = twin.load(&merge(&format!("AND n % 2000 = 0 {UPDATE} {insert}")));
        assert!(twin.way.writer != "pages" || load.reason.contains("used the table"), "{load:?}");
        twin.same_rows("t");
    });
}

#[test]
fn no_trigger_overtakes_those_of_rows_inserted_earlier() {
    each_way_with_merge(|twin| {
        twin.run(&format!(
            "{ANNOUNCE}; DROP TABLE t; CREATE TABLE t (id int, k int, v text) PARTITION BY LIST (k);
             CREATE TABLE t0 PARTITION OF t FOR VALUES IN (-1); CREATE TABLE t1 PARTITION OF t DEFAULT;
             INSERT INTO t VALUES (200, -1), (401, -1);
             CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id < 500) EXECUTE FUNCTION announce();
             CREATE FUNCTION seen() RETURNS int8 LANGUAGE sql AS 'SELECT count(*) FROM t'"
        ));
        // Each matched row moves. Before the second, a reader has the rows stored.
        twin.load(&merge(
            "WHEN MATCHED THEN UPDATE SET k = 1 WHEN NOT MATCHED AND (n <> 400 OR seen() < 0) THEN INSERT VALUES (n, 1)",
        ));
    });
}
