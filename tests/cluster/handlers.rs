//! Functions with an EXCEPTION block, which stay batched only if they provably use no table.

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

/// `peek` reads the table that is being loaded, at one late row.
const PEEK: &str = "
    CREATE FUNCTION count_rows() RETURNS int LANGUAGE sql AS 'SELECT count(*) FROM t';
    CREATE FUNCTION peek(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN IF n = 4000 THEN RETURN count_rows(); END IF; RETURN n; END';
    CREATE DOMAIN nosy AS int CHECK (peek(VALUE) = VALUE)";

fn try_it(marks: &str, body: &str) -> String {
    format!(
        "CREATE FUNCTION try_it(n int) RETURNS int {marks} LANGUAGE plpgsql
         AS $body$ DECLARE value int; BEGIN {body}; EXCEPTION WHEN others THEN RETURN -1; END $body$"
    )
}

const TRYING_LOAD: &str = "INSERT INTO t SELECT n, try_it(n) FROM generate_series(1, 5000) AS n";

#[test]
fn a_function_of_its_arguments_alone_is_batched_however_it_is_marked() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!(
        "{TABLE}; {PEEK}; CREATE DOMAIN small AS int CHECK (VALUE < 900);
         CREATE FUNCTION half(n int) RETURNS int RETURN n / 2;
         CREATE FUNCTION third(t int) RETURNS int LANGUAGE sql AS 'SELECT t / 3'"
    ));
    for (marks, body) in [
        ("", "RETURN (n || repeat('x', n % 2))::int"),
        ("STABLE", "DECLARE temp small := n; BEGIN RETURN temp * 1e3; END"),
        ("IMMUTABLE STRICT", "SELECT 10 / (n % 3) INTO value; RETURN value"),
        ("", "RETURN extract(year FROM to_date(trim(BOTH FROM n::text), 'YYYY')) -- FROM t\n"),
        (
            "",
            "IF n IS DISTINCT FROM 7 THEN RAISE NOTICE 'from t'; END IF; RETURN public.half(third(n))",
        ),
    ] {
        twin.run(&format!(
            "BEGIN; SET LOCAL client_min_messages = warning; {}",
            try_it(marks, body)
        ));
        assert_eq!(twin.load(TRYING_LOAD).reason, "", "{body}");
        twin.same_rows("t");
        assert_eq!(
            twin.load("ALTER TABLE t ALTER id TYPE int8 USING try_it(id)").reason,
            "",
            "{body}"
        );
        twin.run("ROLLBACK");
    }
}

#[test]
fn a_cast_to_any_type_is_batched_while_no_domain_could_read_a_table() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!(
        "{TABLE}; CREATE FUNCTION try_cast(_in text, INOUT _out anyelement) LANGUAGE plpgsql AS $$ BEGIN
             EXECUTE format('SELECT %L::%s', $1, pg_typeof(_out)) INTO _out;
         EXCEPTION WHEN others THEN END $$"
    ));
    let load = |kind| {
        format!(
            "INSERT INTO t SELECT n, try_cast(n::text, NULL::{kind}) FROM generate_series(1, 5000) AS n"
        )
    };
    assert_eq!(twin.load(&load("int2")).reason, "");
    twin.run(&format!("TRUNCATE t; {PEEK}"));
    twin.falls_back(&load("nosy"), "subtransaction: try_cast");
    twin.same_rows("t");
}

#[test]
fn every_way_to_a_table_takes_the_stock_path() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!("{TABLE}; {PEEK}"));
    for (setup, body) in [
        ("", "RETURN \"peek\" /* ( */ (n)"),
        ("", "IF n = 4000 THEN RETURN (SELECT count(*) FROM t); END IF; RETURN n"),
        ("", "IF n = 4000 THEN PERFORM (TABLE t LIMIT 0); END IF; RETURN n"),
        ("", "IF n = 4000 THEN UPDATE t SET v = 'changed'; END IF; RETURN n"),
        ("", "EXECUTE 'SELECT peek($1)' INTO value USING n; RETURN value"),
        (
            "",
            "RETURN CASE n WHEN 4000 THEN length(query_to_xml('TABLE t', true, true, '')::text) END",
        ),
        ("", "RETURN (n).peek"),
        ("", "PERFORM array_in(format('{%s}', n)::cstring, 'nosy'::regtype, -1); RETURN n"),
        (
            "",
            "DECLARE trim int; BEGIN IF n = 4000 THEN SELECT INTO trim (WITH a AS (SELECT) SELECT count(*) FROM t); END IF; RETURN trim; END",
        ),
        ("", "RETURN n::nosy"),
        ("CREATE TABLE model (c nosy)", "DECLARE v model.c%TYPE := n; BEGIN RETURN v; END"),
        ("CREATE TYPE pair AS (a nosy)", "RETURN (ROW(n)::pair).a"),
        ("CREATE FUNCTION relay(n int) RETURNS int RETURN peek(n) + 0 * n", "RETURN relay(n)"),
        ("CREATE FUNCTION relay(n nosy) RETURNS int RETURN n", "RETURN relay(n)"),
        (
            "CREATE FUNCTION relay(n int, m int DEFAULT peek(4000)) RETURNS int RETURN m",
            "RETURN CASE n WHEN 4000 THEN relay(n) END",
        ),
        ("CREATE OPERATOR ## (RIGHTARG = int, FUNCTION = peek)", "RETURN 0+## n"),
        (
            "CREATE FUNCTION to_day(n int) RETURNS date RETURN date '2000-01-01' + peek(n);
             CREATE CAST (int AS date) WITH FUNCTION to_day AS IMPLICIT",
            "DECLARE day date := n; BEGIN RETURN day - date '2000-01-01'; END",
        ),
    ] {
        twin.run(&format!("BEGIN; {setup}; {}", try_it("", body)));
        twin.falls_back(TRYING_LOAD, "subtransaction: try_it");
        twin.same_rows("t");
        twin.run("ROLLBACK");
    }
}

#[test]
fn a_function_that_an_index_reaches_through_its_type_needs_the_proof_too() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!(
        "{TABLE}; {PEEK}; CREATE FUNCTION distance(a int, b int) RETURNS float8 IMMUTABLE LANGUAGE plpgsql
             AS 'BEGIN RETURN peek(a) - b; END';
         CREATE TYPE span AS RANGE (SUBTYPE = int, SUBTYPE_DIFF = distance);
         ALTER TABLE t ADD span span; CREATE INDEX ON t USING gist (span)"
    ));
    twin.falls_back(
        "INSERT INTO t SELECT n, '', span(n, n + 1) FROM generate_series(1, 5000) AS n",
        "table: distance",
    );
}

#[test]
fn a_function_may_get_its_handler_in_the_middle_of_a_load() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    let handling = try_it("", "RETURN count_rows()").replace("CREATE", "CREATE OR REPLACE");
    twin.run(&format!(
        "{TABLE}; {PEEK}; CREATE TABLE unused ();
         CREATE FUNCTION try_it(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
             IF n = 4000 THEN PERFORM pg_advisory_xact_lock(1); PERFORM FROM unused; END IF; RETURN n;
         END $$"
    ));
    for session in [&mut twin.stock, &mut twin.ours] {
        let (pid, database) = (session.pid(), session.text("SELECT current_database()"));
        let mut deployer = cluster.connect_to(&database);
        deployer.run("SELECT pg_advisory_lock(1)");
        std::thread::scope(|threads| {
            threads.spawn(|| session.run(TRYING_LOAD));
            wait_until_blocked(&mut deployer, pid);
            deployer.run(&handling);
            deployer.run("SELECT pg_advisory_unlock(1)");
        });
    }
    assert!(twin.was_batched().reason.contains("subtransaction: try_it"));
    twin.same_rows("t");
}
