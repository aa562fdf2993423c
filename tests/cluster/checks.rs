//! When constraints, policies, check options and WHEN clauses run, and what form of a row they see.

use harness::each_way;

use crate::fixtures::*;

const SHORT_TEXTS: &str = "SELECT n, lpad(n::text, 5, '0') FROM generate_series(1, 1000) AS n";

#[test]
fn checks_see_the_form_that_stock_gives_a_row() {
    each_way(|twin| {
        twin.run(
            "CREATE FUNCTION size(v text) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN pg_column_size(v); END';
             CREATE FUNCTION shown(id int, size int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
                 AS $$ BEGIN IF id % 97 = 0 THEN RAISE NOTICE '% %', id, size; END IF; RETURN true; END $$;
             CREATE TABLE stored (id int, v text) USING heap",
        );
        twin.run(&format!("INSERT INTO stored {SHORT_TEXTS}"));
        let reordered = "CREATE TABLE t (id int, v text) PARTITION BY RANGE (id);
             CREATE TABLE p (v text, id int); ALTER TABLE t ATTACH PARTITION p DEFAULT";
        for table in [TABLE, &hash_partitions(2), reordered] {
            for check in [
                "ALTER TABLE t ADD CHECK (shown(id, pg_column_size(v)))",
                "ALTER TABLE t ADD CHECK (shown(id, size(v)))",
                "ALTER TABLE t ADD g int GENERATED ALWAYS AS (size(v)) STORED CHECK (shown(id, g))",
                "ALTER TABLE t ENABLE ROW LEVEL SECURITY; GRANT ALL ON t, stored TO alice;
                 CREATE POLICY p ON t USING (shown(id, (SELECT pg_column_size(v)))); SET ROLE alice",
            ] {
                twin.run(&format!("{table}; {check}"));
                for rows in [SHORT_TEXTS, "TABLE stored", "TABLE stored ORDER BY id DESC"] {
                    twin.load(&format!("INSERT INTO t (id, v) {rows}"));
                }
                twin.run("RESET ROLE");
                twin.same_rows("t");
                twin.run("DROP TABLE t");
            }
        }
        twin.run("CREATE TABLE t (id int, v text CHECK (pg_column_size(v) <= 6))");
        twin.load(&format!("INSERT INTO t {SHORT_TEXTS}"));
    });
}

#[test]
fn system_columns_give_stocks_answers_and_errors() {
    each_way(|twin| {
        twin.run(ANNOUNCE);
        for table in [TABLE, &hash_partitions(2)] {
            for condition in [
                "tableoid::regclass::text <> ''",
                "age(xmin) = 0",
                "xmax = 0",
                "cmin::text::int < 100",
                "ctid < '(3,1)'",
            ] {
                let when = condition.replacen("age(", "age(NEW.", 1);
                let when = if when == condition { format!("NEW.{when}") } else { when };
                for (setup, target) in [
                    (
                        format!(
                            "CREATE TRIGGER w AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id % 97 = 0 AND {when})
                             EXECUTE FUNCTION announce()"
                        ),
                        "t",
                    ),
                    (format!("CREATE VIEW w AS SELECT * FROM t WHERE {condition} WITH CHECK OPTION"), "w"),
                    (
                        format!(
                            "ALTER TABLE t ENABLE ROW LEVEL SECURITY; GRANT ALL ON t TO alice;
                             CREATE POLICY p ON t USING ({}); SET ROLE alice",
                            condition.replace("age(xmin) = 0", "xmin::text::int8 < 1000")
                        ),
                        "t",
                    ),
                ] {
                    twin.run(&format!("{table}; {setup}"));
                    twin.same(&format!("INSERT INTO {target} {SHORT_TEXTS}"));
                    twin.run("RESET ROLE; SELECT count(*) FROM t; DROP TABLE t CASCADE");
                }
            }
        }
    });
}

#[test]
fn what_runs_after_storing_and_could_tell_takes_the_stock_path() {
    each_way(|twin| {
        twin.run(&format!(
            "{ANNOUNCE}; CREATE TABLE t (id serial, v int);
             CREATE FUNCTION drawn() RETURNS int STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN currval('t_id_seq'); END $$;
             CREATE TYPE tag AS ENUM ('x');
             CREATE FUNCTION tag_json(tag) RETURNS json LANGUAGE sql AS $$ SELECT to_json(currval('t_id_seq')) $$;
             CREATE CAST (tag AS json) WITH FUNCTION tag_json(tag)"
        ));
        let load = "(v) SELECT generate_series(1, 300)";
        for (condition, reason) in [
            ("(SELECT id = currval('t_id_seq'))", "currval"),
            ("v < 100 OR (SELECT currval('t_id_seq')) % 300 = 100", "currval"),
            ("EXISTS (SELECT FROM t_id_seq WHERE last_value = id)", "notice the delay"),
            ("id = drawn()", "drawn"),
            ("to_json('x'::tag)::text = id::text", "to_json"),
            ("xmax = 0", "notice the delay"),
            ("to_regclass('x' || v::text) IS NULL", "to_regclass"),
            ("pg_column_size(v) = 4", "pg_column_size"),
        ] {
            twin.run(&format!(
                "CREATE OR REPLACE VIEW w AS SELECT * FROM t WHERE {condition} WITH CHECK OPTION"
            ));
            twin.falls_back(&format!("INSERT INTO w {load}"), reason);
        }
        twin.run("CREATE TRIGGER w AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = drawn()) EXECUTE FUNCTION announce()");
        twin.falls_back(&format!("INSERT INTO t {load}"), "drawn");
        twin.same_rows("t");
    });
}

#[test]
fn index_expressions_see_the_form_that_stock_gives_a_row() {
    each_way(|twin| {
        twin.run(
            "CREATE FUNCTION size(v text) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN pg_column_size(v); END';
             CREATE TABLE t (v text, large text); CREATE INDEX ON t (size(v)); SET enable_seqscan = off",
        );
        twin.load(
            "INSERT INTO t SELECT lpad(n::text, 5), CASE n % 900 WHEN 0 THEN repeat('x', 5000) END FROM generate_series(1, 3000) AS n",
        );
        assert_eq!(twin.run("SELECT count(*) FROM t WHERE size(v) = 6"), ["3000"]);
    });
}
