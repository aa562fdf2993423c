//! INSERT ... SELECT and multi-row VALUES into one table.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

#[test]
fn every_kind_of_source_is_batched() {
    let values = (1..=2000).map(|n| format!("({n}, 'v')")).collect::<Vec<_>>().join(",");
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; {MIXED}; PREPARE load(int) AS INSERT INTO t SELECT generate_series(1, $1)"
        ));
        twin.run(&format!(
            "CREATE FUNCTION load() RETURNS void LANGUAGE sql AS $${LOAD}$$;
             CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
             CREATE FOREIGN TABLE outside (id int) SERVER files OPTIONS (program 'seq 3000')"
        ));
        for sql in [
            LOAD,
            "INSERT INTO t TABLE mixed",
            "INSERT INTO t (id) SELECT unnest(array(SELECT generate_series(1, 3000)))",
            "INSERT INTO t TABLE outside",
            &format!("INSERT INTO t VALUES {values}"),
            "EXECUTE load(4000)",
            "SELECT load()",
            &format!("DO $$ BEGIN {LOAD}; IF NOT FOUND THEN RAISE 'none'; END IF; END $$"),
            "INSERT INTO t SELECT -id, v FROM t WHERE length(v) < 200 ORDER BY id, v",
        ] {
            assert_eq!(twin.load(sql).command, "INSERT");
            twin.same_rows("t");
        }
    });
}

#[test]
fn a_foreign_server_can_be_the_source() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "CREATE TABLE s AS {ROWS}; {TABLE} USING bulkheap; {};
         CREATE FOREIGN TABLE remote (id int, v text) SERVER self OPTIONS (table_name 's')",
        loopback(&cluster)
    ));
    session.load("INSERT INTO t TABLE remote");
    assert_eq!(session.digest("t"), session.digest("s"));
}

#[test]
fn defaults_and_generated_columns_are_filled_in() {
    each_way(|twin| {
        twin.run(
            "CREATE TABLE t (gone int, id int, v text, s serial, i int8 GENERATED ALWAYS AS IDENTITY, d text DEFAULT 'd',
                 r float8 DEFAULT random(), u uuid DEFAULT gen_random_uuid(),
                 g text GENERATED ALWAYS AS (v || id) STORED, own bool GENERATED ALWAYS AS (tableoid <> 0) STORED);
             ALTER TABLE t DROP gone; SELECT setseed(0.5)",
        );
        if twin.ours.major_version() >= 18 {
            twin.run("ALTER TABLE t ADD virtual int GENERATED ALWAYS AS (id * 2) NOT NULL CHECK (virtual < 20000)");
            twin.fails("INSERT INTO t (id, u) SELECT generate_series(1, 10000), NULL", "23514");
        }
        twin.load(LOAD);
        twin.run("SELECT count(DISTINCT u) FROM t; ALTER TABLE t DROP u");
        twin.same_rows("t");
    });
}

#[test]
fn each_constraint_gives_stocks_error() {
    each_way(|twin| {
        twin.run("CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent SELECT generate_series(1, 5000)");
        for (constraint, bad_id, code) in [
            ("PRIMARY KEY (id)", "17", "23505"),
            ("PRIMARY KEY (id)", "NULL", "23502"),
            ("UNIQUE (id) DEFERRABLE", "17", "23505"),
            ("UNIQUE (id) DEFERRABLE INITIALLY DEFERRED", "4998", "23505"),
            ("EXCLUDE USING gist (int4range(id, id + 1) WITH &&)", "4998", "23P01"),
            ("CHECK (id <> -1)", "-1", "23514"),
            ("FOREIGN KEY (id) REFERENCES parent", "-1", "23503"),
        ] {
            twin.run(&format!("CREATE TABLE t (id int, v text, {constraint})"));
            let bad = format!(
                "INSERT INTO t SELECT CASE n WHEN 4999 THEN {bad_id} ELSE n END FROM generate_series(1, 5000) AS n"
            );
            assert_eq!(twin.fails(&bad, code).table.unwrap(), "t");
            twin.load(LOAD);
            twin.same_rows("t");
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn a_constraint_cannot_edit_an_expanded_value() {
    each_way(|twin| {
        twin.run(
            "CREATE FUNCTION fine(a int[]) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN a[1] > 0; END';
             CREATE TABLE t (id int, a int[] CHECK (cardinality(a || 0) < 10) CHECK (fine(a)))",
        );
        twin.load("INSERT INTO t SELECT generate_series(1, 500), ARRAY[n] || n FROM generate_series(1, 5) AS n");
        twin.same_pages("t");
    });
}

#[test]
fn triggers_fire_as_in_stock() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; {ANNOUNCE}; {MIXED}; CREATE TABLE audit (id int, size int) USING heap;
             CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN INSERT INTO audit VALUES (NEW.id, length(NEW.v)); RETURN NULL; END';
             CREATE FUNCTION sum_up() RETURNS trigger LANGUAGE plpgsql
                 AS $$ BEGIN RAISE NOTICE '%', (SELECT md5(string_agg(id || v, '')) FROM new); RETURN NULL; END $$;
             CREATE TRIGGER a BEFORE INSERT ON t EXECUTE FUNCTION announce();
             CREATE TRIGGER b AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION audit();
             CREATE TRIGGER c AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id % 97 = 0 AND age(NEW.xmin) = 0) EXECUTE FUNCTION announce();
             CREATE TRIGGER d AFTER INSERT ON t REFERENCING NEW TABLE AS new EXECUTE FUNCTION sum_up()"
        ));
        assert!(twin.same("INSERT INTO t TABLE mixed").notices.len() > 60);
        assert_eq!(twin.was_batched().table, "t");
        twin.run("TABLE audit");
    });
}

#[test]
fn policies_and_view_options_are_checked() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; GRANT ALL ON t TO alice; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
             CREATE POLICY small ON t USING (id <= 5000);
             CREATE VIEW positive AS SELECT * FROM t WHERE id > 0 AND NOT EXISTS (SELECT FROM t AS o WHERE o.id = -t.id) WITH CHECK OPTION"
        ));
        twin.load("INSERT INTO positive SELECT generate_series(1, 5000)");
        twin.fails("INSERT INTO positive SELECT generate_series(4999, 0, -1)", "44000");
        twin.load(&format!("SET ROLE alice; {LOAD}"));
        twin.fails("INSERT INTO t SELECT generate_series(1, 5001)", "42501");
        twin.run("RESET ROLE");
        twin.same_rows("t");
    });
}

#[test]
fn rows_moved_by_a_delete_are_batched_where_that_is_safe() {
    let moved = "WITH moved AS (DELETE FROM s RETURNING *) INSERT INTO t TABLE moved";
    each_way(|twin| {
        twin.run(&format!("{TABLE}; {ANNOUNCE}; CREATE TABLE s AS {ROWS}"));
        twin.load(moved);
        twin.falls_back(
            "WITH moved AS (DELETE FROM t RETURNING *) INSERT INTO t TABLE moved",
            "CTE",
        );
        twin.load("WITH copied AS (INSERT INTO s TABLE t RETURNING *) INSERT INTO t TABLE copied");
        twin.run("CREATE TRIGGER gone AFTER DELETE ON s FOR EACH ROW EXECUTE FUNCTION announce()");
        twin.load(moved);
        twin.run("INSERT INTO s TABLE t LIMIT 200; CREATE TRIGGER new AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION announce()");
        twin.falls_back(moved, "CTE");
        twin.same_rows("t");
    });
}

#[test]
fn what_cannot_be_batched_says_why() {
    let load = "INSERT INTO t SELECT generate_series(1, 300)";
    each_way(|twin| {
        twin.run(&format!("{ANNOUNCE}; {ROWS_SO_FAR}; CREATE DOMAIN counted AS int CHECK (VALUE = rows_so_far() + 1)"));
        for (setup, sql, reason) in [
            ("", format!("{load} WHERE pg_relation_size('t') >= 0"), "pg_relation_size"),
            ("ALTER TABLE t ALTER v SET DEFAULT rows_so_far()", load.into(), "subtransaction"),
            ("ALTER TABLE t ADD CHECK (id = rows_so_far() + 1)", load.into(), "subtransaction"),
            ("ALTER TABLE t ALTER id TYPE counted", load.into(), "subtransaction"),
            ("", "INSERT INTO t SELECT n FROM generate_series(1, 300) AS n WHERE EXISTS (SELECT rows_so_far() + n OFFSET 0)".into(), "subtransaction"),
            (
                "CREATE TRIGGER w AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = rows_so_far()) EXECUTE FUNCTION announce()",
                load.into(),
                "rows_so_far",
            ),
            (
                "ALTER TABLE t ADD s serial; CREATE TRIGGER w AFTER INSERT ON t FOR EACH ROW
                 WHEN (NEW.s = currval('t_s_seq')) EXECUTE FUNCTION announce()",
                load.into(),
                "currval",
            ),
            ("ALTER TABLE t SET (user_catalog_table)", load.into(), "catalog"),
        ] {
            twin.run(&format!("{TABLE}; {setup}"));
            twin.run(&sql);
            let load = twin.ours.last_load();
            // A constraint is first heard of once its row has been taken.
            let has_reason =
                load.reason.contains(reason) || load.reason.contains("bulkheap.writer");
            assert!(
                load.flushes <= 1 && load.pages <= load.flushes && has_reason,
                "{sql}: {load:?}"
            );
            twin.same_rows("t");
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn savepoints_and_truncation_take_their_rows_with_them() {
    each_way(|twin| {
        twin.run("CREATE TABLE t (id int UNIQUE, v text)");
        twin.load(&format!("BEGIN; SAVEPOINT s; {LOAD}; ROLLBACK TO s; {LOAD}; COMMIT"));
        twin.same_rows("t");
        twin.load(&format!("BEGIN; TRUNCATE t; {LOAD}; TRUNCATE t; {LOAD}; COMMIT"));
        twin.run(&format!("DO $$ BEGIN {LOAD}; EXCEPTION WHEN unique_violation THEN RAISE NOTICE '%', SQLERRM; END $$"));
        twin.same_rows("t");
        // A cursor that was opened first must not see the rows.
        twin.run("BEGIN; DECLARE c CURSOR FOR SELECT count(*) FROM t; INSERT INTO t SELECT -id FROM t; FETCH c; COMMIT");
    });
}

#[test]
fn rules_and_nested_loads_keep_their_own_rows() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; CREATE TABLE copies (LIKE t); CREATE TABLE nested (LIKE t);
             CREATE RULE also AS ON INSERT TO t DO ALSO INSERT INTO copies VALUES (NEW.*);
             CREATE FUNCTION nest() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO nested TABLE new; RETURN NULL; END';
             CREATE TRIGGER nest AFTER INSERT ON t REFERENCING NEW TABLE AS new EXECUTE FUNCTION nest()"
        ));
        twin.load(LOAD);
        ["t", "copies", "nested"].iter().for_each(|table| twin.same_rows(table));
        let plan = twin.ours.text(&format!("EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) {LOAD}"));
        assert!(plan.contains("generate_series n (actual rows=5000"), "{plan}");
    });
}

#[test]
fn repeated_loads_do_not_bloat_the_table() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    let assert_same_size = |twin: &mut Twin| {
        let [stock, ours] = [&mut twin.stock, &mut twin.ours]
            .map(|side| side.number("SELECT pg_relation_size('t')"));
        assert!(ours * 100 <= stock * 102, "{ours} bytes against {stock}");
    };
    twin.run(TABLE);
    (0..300).for_each(|_| drop(twin.load("INSERT INTO t SELECT generate_series(1, 1500), 'v'")));
    assert_same_size(twin);
    for round in 0..4 {
        twin.run(&format!("DELETE FROM t WHERE id % 4 = {round}"));
        twin.run("VACUUM t");
        twin.run("INSERT INTO t SELECT generate_series(1, 150000), 'v'");
        assert_same_size(twin);
    }
    twin.same_rows("t");
}
