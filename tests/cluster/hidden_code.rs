//! User code that no plan shows, and that uses the table which is being loaded.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

const USED: &str = "a function used the table";

/// `hidden(n)` runs `action` for the rows that `condition` selects, and otherwise returns 0. No
/// search can tell: it is marked immutable.
fn hide(condition: &str, action: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION act(n int) RETURNS int LANGUAGE plpgsql
             AS $$ DECLARE seen int := 0; BEGIN {action}; RETURN seen; END $$;
         CREATE OR REPLACE FUNCTION hidden(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
             AS $$ BEGIN IF {condition} THEN RETURN public.act(n); END IF; RETURN 0; END $$"
    )
}

/// The same from a subtransaction that an immutable function starts.
fn hide_caught(condition: &str, action: &str, caught: &str) -> String {
    let handler = format!("RETURN 0; EXCEPTION WHEN {caught} THEN RETURN -1; END $$");
    hide(condition, action).replace("RETURN 0; END $$", &handler)
}

/// `rows_so_far()` with no EXCEPTION block, which would stop the batching before it reads.
const READER: &str = "CREATE FUNCTION rows_so_far() RETURNS int LANGUAGE plpgsql
    AS 'BEGIN RETURN (SELECT count(*) FROM public.t); END'";
const COUNT: &str = "seen := (SELECT count(*) FROM public.t)";
const CAUGHT_COUNT: &str =
    "BEGIN seen := (SELECT count(*) FROM public.t); EXCEPTION WHEN others THEN END";
const HIDING_LOAD: &str = "INSERT INTO t SELECT n, hidden(n) FROM generate_series(1, 5000) AS n";

/// The load was batched until a reader came.
#[track_caller]
fn assert_interrupted(twin: &mut Twin) {
    let load = twin.was_batched();
    assert!(twin.way.writer != "pages" || load.reason.contains(USED), "{load:?}");
}

#[test]
fn every_hiding_place_sees_the_rows_so_far() {
    let places = [
        // A cast that `to_json` calls.
        (
            "CREATE TYPE tag AS ENUM ('x');
             CREATE FUNCTION tag_json(tag) RETURNS json LANGUAGE sql AS 'SELECT to_json(rows_so_far())';
             CREATE CAST (tag AS json) WITH FUNCTION tag_json(tag)",
            "to_json(CASE WHEN n > 0 THEN 'x'::tag END)",
        ),
        // A domain that is checked inside a function, by assignment or by an input function.
        (
            "CREATE DOMAIN next AS int CHECK (VALUE = rows_so_far() + 1);
             CREATE FUNCTION assign(n int) RETURNS int STABLE LANGUAGE plpgsql AS 'DECLARE v next := n; BEGIN RETURN v; END'",
            "assign(n)",
        ),
        (
            "CREATE FUNCTION parse(n int) RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN format('{%s}', n)::next[]; END $$",
            "parse(n)",
        ),
        (
            "CREATE FUNCTION seen(n int, count int DEFAULT rows_so_far()) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN count; END';
             CREATE FUNCTION calls(n int) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN seen(n); END'",
            "calls(n)",
        ),
    ];
    each_way(|twin| {
        twin.run(READER);
        for (setup, value) in places {
            let rows =
                format!("SELECT n AS id, {value}::text AS v FROM generate_series(1, 300) AS n");
            twin.run(&format!("{setup}; {TABLE}"));
            twin.falls_back(&format!("INSERT INTO t {rows}"), USED);
            twin.same_rows("t");
            twin.falls_back(&format!("DROP TABLE t; CREATE TABLE t AS {rows}"), USED);
            twin.same_pages("t");
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn default_arguments_and_operator_classes_see_the_rows_so_far() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; {READER};
             CREATE FUNCTION is_next(id int, seen int DEFAULT rows_so_far()) RETURNS bool IMMUTABLE
                 LANGUAGE plpgsql AS 'BEGIN RETURN id = seen + 1; END';
             ALTER TABLE t ADD CONSTRAINT next CHECK (is_next(id))"
        ));
        twin.run("INSERT INTO t SELECT generate_series(1, 300)");
        assert!(twin.way.writer != "pages" || twin.ours.last_load().reason.contains(USED));
        twin.run(
            "ALTER TABLE t DROP CONSTRAINT next; TRUNCATE t;
             CREATE FUNCTION compare(a int, b int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
                 IF greatest(a, b) = 200 THEN RAISE NOTICE '%', rows_so_far(); END IF; RETURN btint4cmp(a, b);
             END $$;
             CREATE OPERATOR CLASS nosy FOR TYPE int USING btree AS OPERATOR 1 <, FUNCTION 1 compare(int, int);
             CREATE INDEX ON t (id nosy); SET enable_indexonlyscan = off; SET enable_indexscan = off",
        );
        twin.falls_back("INSERT INTO t SELECT generate_series(1, 300)", "compare");
    });
}

#[test]
fn a_late_reader_or_writer_has_the_rows_stored_first() {
    each_way(|twin| {
        twin.run(&format!(
            "{ANNOUNCE}; CREATE TABLE other (id int); CREATE TABLE source AS SELECT generate_series(1, 9) AS id;
             CREATE FUNCTION count_t() RETURNS int STABLE PARALLEL SAFE LANGUAGE plpgsql
                 AS 'BEGIN RETURN (SELECT count(*) FROM t); END';
             CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE 'other %', NEW.id; RETURN NULL; END $$;
             CREATE TRIGGER relay AFTER INSERT ON other FOR EACH ROW EXECUTE FUNCTION relay()"
        ));
        for (table, leaf) in [(TABLE.to_owned(), "t"), (hash_partitions(3), "t_1")] {
            twin.run(&format!(
                "{table}; ALTER TABLE t ADD PRIMARY KEY (id);
                 CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id % 100 = 0) EXECUTE FUNCTION announce()"
            ));
            for action in [
                COUNT,
                "seen := (SELECT count(*) FROM t WHERE id = n - 1)",
                "UPDATE t SET v = 'changed' WHERE id > n - 150",
                "DELETE FROM t WHERE id % 50 = 0",
                "INSERT INTO t VALUES (n - 1) ON CONFLICT DO NOTHING; seen := FOUND::int",
                &format!("COPY {leaf} TO PROGRAM 'cat > /dev/null'; GET DIAGNOSTICS seen = ROW_COUNT"),
                // The outer statement's triggers must not fire with this one's.
                "INSERT INTO other SELECT count_t()",
                "SET LOCAL max_parallel_workers_per_gather = 1; SET LOCAL parallel_leader_participation = off;
                 SET LOCAL parallel_setup_cost = 0; SET LOCAL min_parallel_table_scan_size = 0;
                 SELECT max(count_t() + id) INTO seen FROM source",
            ] {
                twin.run(&format!("{}; TRUNCATE t", hide("n IN (4000, 4500)", action)));
                twin.run(HIDING_LOAD);
                assert_interrupted(twin);
                twin.same_rows("t");
            }
            twin.run(&hide("n = 4000", "INSERT INTO t VALUES (n - 1)"));
            twin.fails(&format!("TRUNCATE t; {HIDING_LOAD}"), "23505");
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn a_constraint_that_reads_the_table_keeps_its_own_row() {
    each_way(|twin| {
        twin.run(&format!(
            "{}; CREATE TABLE t (id int PRIMARY KEY, v text CHECK (hidden(id) IN (0, id - 1) AND upper(v) = 'V' || id));
             CREATE INDEX ON t (lower(v));
             CREATE FUNCTION sum_up() RETURNS trigger LANGUAGE plpgsql
                 AS $$ BEGIN RAISE NOTICE '%', (SELECT md5(string_agg(id || v, '')) FROM new); RETURN NULL; END $$;
             CREATE TRIGGER d AFTER INSERT ON t REFERENCING NEW TABLE AS new EXECUTE FUNCTION sum_up()",
            hide("n = 4000", &format!("{COUNT}; RAISE NOTICE '%', seen"))
        ));
        assert_eq!(twin.same(LOAD).notices[0], "3999");
        assert_interrupted(twin);
        twin.same_rows("t");
    });
}

#[test]
fn rows_are_stored_as_their_statement_and_not_as_the_reader() {
    each_way(|twin| {
        twin.run(&format!(
            "{}; ALTER FUNCTION act SECURITY DEFINER SET search_path = pg_catalog;
             CREATE TABLE t (id int UNIQUE, v text); GRANT INSERT ON t TO alice;
             CREATE FUNCTION key(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
                 ASSERT current_user = 'alice' AND current_setting('search_path') <> 'pg_catalog'; RETURN n;
             END $$;
             CREATE INDEX ON t (key(id)); SET ROLE alice",
            hide("n = 4000", COUNT)
        ));
        let duplicate = "INSERT INTO t SELECT CASE n WHEN 3999 THEN 7 ELSE n END, hidden(n) FROM generate_series(1, 5000) AS n";
        let failure = twin.fails(duplicate, "23505");
        assert_eq!((failure.detail, failure.context), (None, None));
        twin.run(&format!("{HIDING_LOAD}; RESET ROLE"));
        assert_interrupted(twin);
        twin.run("DROP INDEX t_key_idx");
        twin.same_rows("t");
    });
}

#[test]
fn entries_that_wait_for_a_build_are_added_first() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE INDEX ON t (v); SET enable_seqscan = off");
    twin.run(&hide("n IN (20000, 25000)", "seen := (SELECT count(*) FROM t WHERE id > 5)"));
    let load = twin
        .load("TRUNCATE t; INSERT INTO t SELECT n, hidden(n) FROM generate_series(1, 30000) AS n");
    assert!(load.deferred_indexes == 0 && load.reason.contains(USED), "{load:?}");
    twin.same_rows("t");
}

#[test]
fn a_cursor_that_a_trigger_left_open_sees_the_rows_so_far() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; {};
             CREATE FUNCTION open() RETURNS trigger LANGUAGE plpgsql
                 AS $$ DECLARE c refcursor := 'c'; BEGIN OPEN c FOR SELECT count(*) FROM t; RETURN NULL; END $$;
             CREATE TRIGGER open BEFORE INSERT ON t EXECUTE FUNCTION open()",
            hide("n = 4000", "DECLARE c refcursor := 'c'; BEGIN FETCH c INTO seen; END")
        ));
        twin.run(HIDING_LOAD);
        assert_interrupted(twin);
        twin.same_rows("t");
    });
}

#[test]
fn code_that_cannot_see_the_rows_leaves_the_load_batched() {
    let cluster = Cluster::start(&[]);
    for way in [Way::USING, Way::ALL] {
        let twin = &mut Twin::new(&cluster, way);
        twin.run(&format!(
            "{TABLE}; CREATE TABLE other (id int);
             CREATE FUNCTION old_count(n int) RETURNS int STABLE LANGUAGE plpgsql AS
                 'BEGIN RETURN CASE n % 500 WHEN 0 THEN (SELECT count(*) FROM t) END; END';
             {}",
            hide("n % 500 = 0", "INSERT INTO other VALUES (n); COPY other FROM PROGRAM 'seq 3'")
        ));
        for value in ["hidden(n)", "old_count(n)"] {
            let load = twin.load(&format!(
                "INSERT INTO t SELECT n, {value} FROM generate_series(1, 5000) AS n"
            ));
            assert_eq!((load.table.as_str(), load.reason.as_str()), ("t", ""));
        }
        twin.same_rows("t");
    }
}

#[test]
fn a_reader_in_a_subtransaction_or_an_index_sees_the_rows_so_far() {
    let cluster = Cluster::start(&[]);
    for way in [Way::USING, Way::ALL] {
        let twin = &mut Twin::new(&cluster, way);
        twin.run(&format!("{TABLE}; {}", hide("n = 5000", CAUGHT_COUNT)));
        assert!(twin.load(HIDING_LOAD).reason.contains("subtransaction: act"));
        twin.run(&hide_caught("n = 5000", COUNT, "others"));
        twin.falls_back(HIDING_LOAD, "subtransaction: hidden");
        twin.same_rows("t");
        twin.falls_back(
            "DROP TABLE t; CREATE TABLE t AS SELECT n AS id, hidden(n)::text AS v FROM generate_series(1, 5000) AS n",
            "subtransaction: hidden",
        );
        twin.same_rows("t");
        let notice = format!("{COUNT}; RAISE NOTICE '%', seen; seen := 0");
        twin.run(&format!(
            "TRUNCATE t; {}; CREATE INDEX ON t (hidden(id))",
            hide("n = 4000", &notice)
        ));
        twin.falls_back(LOAD, "an index calls a function that could read the table: hidden");
    }
}

#[test]
fn a_copy_shows_its_readers_what_stock_shows() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!("{}; CREATE TABLE t (id int CHECK (hidden(id) >= 0))", hide("false", COUNT)));
    for action in [
        format!("{COUNT}; RAISE NOTICE '%', seen"),
        "COPY t FROM PROGRAM 'seq 20001 23000'".to_owned(),
        "COPY t FROM PROGRAM 'true'".to_owned(),
    ] {
        twin.run(&format!("{}; TRUNCATE t", hide("n IN (4500, 6500)", &action)));
        twin.run("COPY t FROM PROGRAM 'seq 9000'");
        assert!(twin.ours.last_load().writer == "pages");
        twin.run("SELECT md5(string_agg(id::text, ',')), count(DISTINCT cmin::text) FROM t");
        twin.same_rows("t");
    }
}

#[test]
fn the_search_fails_nowhere_that_stock_succeeds() {
    each_way(|twin| {
        twin.run(&format!(
            "CREATE DOMAIN broken AS int CHECK (VALUE > 1 / 0); CREATE TYPE pair AS (a broken, b int);
             CREATE TABLE t (v int8 CHECK (v{} > 0), never pair)",
            " + v".repeat(1500)
        ));
        let load = format!(
            "INSERT INTO t SELECT n{} FROM generate_series(1, 500) AS n",
            " + n".repeat(2000)
        );
        twin.load(&load);
        twin.same_rows("t");
    });
}

#[test]
fn triggers_are_queued_under_the_roles_of_their_rows() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; CREATE TABLE log (who name); GRANT ALL ON log TO alice;
             CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN INSERT INTO log VALUES (current_user); RETURN NULL; END';
             CREATE TRIGGER log AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION log()"
        ));
        for setting in ["session_replication_role = replica", "role = alice"] {
            twin.run(&hide("n = 4900", &format!("SET LOCAL {setting}")));
            twin.load(HIDING_LOAD);
            twin.run("SELECT who, count(*) FROM log GROUP BY who ORDER BY who");
        }
    });
}

#[test]
fn hidden_code_may_use_other_tables() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("{TABLE}; CREATE TABLE other AS {ROWS}; {}", workers(2)));
    for action in
        ["CREATE INDEX ON other (id)", "ANALYZE other", "seen := (SELECT count(*) FROM other)"]
    {
        twin.run(&hide("n = 2500", &format!("CREATE TEMP TABLE x (); DROP TABLE x; {action}")));
        assert_eq!(twin.load(HIDING_LOAD).reason, "");
    }
    twin.same_rows("t");
}

#[test]
fn a_copy_whose_default_always_reads_holds_no_row() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!(
        "{READER}; CREATE FUNCTION seen() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN rows_so_far(); END';
         CREATE TABLE t (id int, seen int DEFAULT seen())"
    ));
    twin.run("COPY t (id) FROM PROGRAM 'seq 2500'");
    assert_interrupted(twin);
    twin.same_rows("t");
}

#[test]
fn a_waiting_row_can_be_deleted_with_its_toast_values() {
    harness::each_way(|twin| {
        twin.run(&format!(
            "{NOISE}; {TABLE}; CREATE FUNCTION remove() RETURNS int LANGUAGE sql AS 'DELETE FROM t WHERE id = 300 RETURNING 0';
             CREATE FUNCTION hidden(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
                 AS 'BEGIN RETURN CASE n WHEN 303 THEN remove() ELSE 0 END; END'"
        ));
        twin.run("INSERT INTO t SELECT n + hidden(n), noise(n, CASE n WHEN 300 THEN 9000 ELSE 9 END) FROM generate_series(1, 400) AS n");
        assert!(twin.ours.last_load().writer == twin.way.writer);
        twin.same_rows("t");
    });
}
