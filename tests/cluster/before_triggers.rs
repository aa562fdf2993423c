//! BEFORE ROW triggers and volatile functions in a batched load.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

const COPY: &str = "COPY t (id) FROM PROGRAM 'seq 5000'";

fn trigger(body: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION before() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$;
         CREATE OR REPLACE TRIGGER before BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION before()"
    )
}

#[test]
fn a_trigger_may_change_skip_and_log_rows() {
    each_way(|twin| {
        twin.run("CREATE TABLE log (n serial, id int)");
        for definition in [TABLE.to_owned(), hash_partitions(3)] {
            twin.run(&format!(
                "{definition}; ALTER TABLE t ADD PRIMARY KEY (id), ADD CHECK (v <> 'bad'), ADD size int GENERATED ALWAYS AS (length(v)) STORED; {}",
                trigger(
                    "IF NEW.id % 9 = 0 THEN RETURN NULL; END IF; NEW.v := upper(NEW.v) || NEW.id;
                     IF NEW.id % 100 = 0 THEN INSERT INTO log (id) VALUES (NEW.id); END IF"
                )
            ));
            for sql in [LOAD, COPY] {
                let load = twin.load(sql);
                assert!(load.rows == 4445 && load.batched_indexes > 0, "{load:?}");
                ["t", "log"].iter().for_each(|table| twin.same_rows(table));
                twin.run("TRUNCATE t");
            }
            for change in ["NEW.v := 'bad'", "NEW.id := 17", "RAISE EXCEPTION 'no'"] {
                twin.run(&trigger(&format!("IF NEW.id = 4000 THEN {change}; END IF")));
                [LOAD, COPY].iter().for_each(|sql| assert!(twin.same(sql).result.is_err()));
            }
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn a_partitions_own_trigger_must_keep_the_row_within_it() {
    each_way(|twin| {
        twin.run(&hash_partitions(3));
        twin.run(
            &trigger("IF NEW.id > 4000 THEN NEW.id := NEW.id + 1; END IF")
                .replace("ON t ", "ON t_1 "),
        );
        twin.fails(LOAD, "23514");
    });
}

#[test]
fn code_that_reads_the_table_gets_the_rows_first() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; CREATE INDEX ON t (id); {ROWS_SO_FAR};
             CREATE FUNCTION plain() RETURNS int8 LANGUAGE sql AS 'SELECT count(*) FROM t';
             CREATE FUNCTION guarded() RETURNS int8 STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (SELECT count(*) FROM t);
                 EXCEPTION -- of any kind
                 WHEN others THEN RETURN -1; END $$;
             CREATE PROCEDURE called(INOUT n text) LANGUAGE plpgsql
                 AS 'BEGIN n := plain(); EXCEPTION WHEN others THEN END';
             CREATE FUNCTION at(due bool) RETURNS int8 LANGUAGE plpgsql AS 'BEGIN IF due THEN RETURN rows_so_far(); END IF; RETURN 0; END'"
        ));
        let batches_until = |twin: &mut Twin, sql: &str, reason: &str| {
            let load = twin.load(&format!("TRUNCATE t; {sql}"));
            assert!(twin.way.writer != "pages" || load.reason.contains(reason), "{sql}: {load:?}");
            twin.same_rows("t");
        };
        let load = "INSERT INTO t SELECT n, at(n % 2000 = 0) FROM generate_series(1, 5000) AS n";
        // The transaction keeps what it looked up for the first call.
        batches_until(twin, &format!("SELECT at(true); {load}"), "subtransaction");
        for (read, reason) in [
            ("NEW.v := plain()", "used the table"),
            ("NEW.v := rows_so_far()", "subtransaction"),
            ("NEW.v := guarded()", "subtransaction"),
            ("CALL called(NEW.v)", "subtransaction"),
            (
                "EXECUTE 'DO $d$ BEGIN RAISE NOTICE ''%'', plain(); EXCEPTION' || ' WHEN others THEN END $d$'",
                "subtransaction",
            ),
        ] {
            twin.run(&trigger(&format!("IF NEW.id % 2000 = 0 THEN {read}; END IF")));
            [LOAD, COPY].iter().for_each(|sql| batches_until(twin, sql, reason));
        }
    });
}

#[test]
fn a_volatile_function_that_leaves_the_table_alone_is_batched() {
    each_way(|twin| {
        twin.run(
            "CREATE SEQUENCE s; CREATE FUNCTION next() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
                 IF false THEN RAISE EXCEPTION 'never'; END IF; RETURN nextval('s'); END $$;
             CREATE FUNCTION lenient(v text) RETURNS int IMMUTABLE LANGUAGE plpgsql
                 AS 'BEGIN RETURN v::int; EXCEPTION WHEN others THEN RETURN NULL; END';
             CREATE TABLE t (id int, v text DEFAULT next())",
        );
        for sql in [
            "INSERT INTO t SELECT lenient(n::text) FROM generate_series(1, 5000) AS n",
            COPY,
            "CREATE TABLE made AS SELECT next() FROM t",
        ] {
            let load = twin.load(sql);
            assert!(twin.way.writer != "pages" || load.reason.is_empty(), "{load:?}");
        }
        ["t", "made"].iter().for_each(|table| twin.same_rows(table));
    });
}

#[test]
fn a_when_clause_sees_the_settings_of_its_own_row() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{TABLE}; {ANNOUNCE}; {}; CREATE TRIGGER after AFTER INSERT ON t FOR EACH ROW
             WHEN (current_setting('test.id') = '300') EXECUTE FUNCTION announce()",
        trigger("PERFORM set_config('test.id', NEW.id::text, true)")
    ));
    [LOAD, COPY].iter().for_each(|sql| twin.falls_back(sql, "current_setting"));
    twin.falls_back(
        &format!(
            "DROP TRIGGER after ON t; {LOAD} RETURNING ctid IS NULL, current_setting('test.id')"
        ),
        "RETURNING",
    );
    // A sibling's trigger counts too.
    twin.run(&format!(
        "DROP TABLE t; {}; CREATE TRIGGER before BEFORE INSERT ON t_0 FOR EACH ROW EXECUTE FUNCTION before();
         CREATE TRIGGER after AFTER INSERT ON t_1 FOR EACH ROW WHEN (current_setting('test.id') = (NEW.id - 1)::text) EXECUTE FUNCTION announce()",
        hash_partitions(2)
    ));
    assert!(twin.same(LOAD).notices.len() > 1000);
}

#[test]
fn a_function_that_ran_before_the_library_was_loaded_is_still_heard_of() {
    let cluster = Cluster::start(&[]);
    cluster.with_extension().run(&format!(
        "{TABLE} USING bulkheap;
         CREATE FUNCTION guarded(due bool) RETURNS int8 LANGUAGE plpgsql AS $$ BEGIN
             IF due THEN RETURN (SELECT count(*) FROM t); END IF; RETURN 0; EXCEPTION WHEN no_data_found THEN END $$;
         CREATE FUNCTION caller(due bool) RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN guarded(due); END'"
    ));
    let mut session = cluster.connect();
    session.run("BEGIN; SELECT caller(false)");
    session.run("INSERT INTO t SELECT caller(n = 2000) FROM generate_series(1, 5000) AS n");
    assert_eq!(session.number("SELECT max(id) FROM t"), 1999);
}

#[test]
fn a_trigger_sees_the_rows_that_the_statement_has_for_a_foreign_table() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{TABLE}; CREATE TABLE far (id int); {};
         CREATE FOREIGN TABLE remote (id int) SERVER self OPTIONS (table_name 'far', batch_size '10'); {}",
        loopback(&cluster),
        trigger("NEW.v := (SELECT count(*) FROM remote)")
    ));
    twin.run("WITH new AS (INSERT INTO t SELECT generate_series(1, 200) RETURNING id) INSERT INTO remote TABLE new");
    assert_eq!(twin.run("SELECT count(*) FROM t WHERE v::int = id - 1"), ["200"]);
}

#[test]
fn a_when_clause_sees_them_however_the_function_that_changes_them_is_marked() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{TABLE}; {ANNOUNCE}; CREATE FUNCTION hidden(n int) RETURNS text IMMUTABLE LANGUAGE plpgsql
             AS $$ BEGIN RETURN set_config('test.id', n::text, true); END $$;
         CREATE TRIGGER after AFTER INSERT ON t FOR EACH ROW
             WHEN (current_setting('test.id') = '300') EXECUTE FUNCTION announce()"
    ));
    twin.falls_back(
        "INSERT INTO t SELECT n, hidden(n) FROM generate_series(1, 500) AS n",
        "current_setting",
    );
}
