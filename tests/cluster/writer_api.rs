//! The public Rust API, driven from another extension: `tests/extension`.

use harness::{Cluster, Session, Twin, Way};

use crate::fixtures::KEYED;

const ROWS: &str = "SELECT n, 'row ' || n FROM generate_series(1, 1005) AS n";
const WRITERS: [&str; 3] = ["pages", "multi", "single"];

fn connect(cluster: &Cluster) -> Session {
    let mut session = cluster.connect();
    for (name, signature) in [
        ("load_begin", "(regclass, text) RETURNS void"),
        ("load_insert", "(regclass, text) RETURNS void"),
        ("load_end", "(regclass) RETURNS bigint"),
        ("outdate_writer", "() RETURNS void"),
        ("load_all", "(regclass, text) RETURNS bigint"),
    ] {
        session.run(&format!(
            "CREATE FUNCTION {name}{signature} LANGUAGE c AS 'probe', '{name}_wrapper'"
        ));
    }
    session.run(&format!(
        "CREATE TABLE t (id int, v text); CREATE TABLE twin (LIKE t); CREATE TABLE other (v text, id int);
         CREATE TABLE expected (LIKE t); INSERT INTO expected {ROWS}"
    ));
    session
}

#[test]
fn a_load_spans_statements_and_takes_a_null_of_any_type() {
    let cluster = Cluster::start(&[]);
    let mut session = connect(&cluster);
    session.run("INSERT INTO expected VALUES (0, NULL)");
    for writer in WRITERS {
        session.run(&format!("TRUNCATE t; BEGIN; SELECT load_begin('t', '{writer}')"));
        session.run("SELECT load_insert('t', 'SELECT 0, NULL::float8')");
        session.run(&format!("SELECT load_insert('t', $${ROWS}$$)"));
        assert_eq!(session.number("SELECT load_end('t')"), 1006);
        session.run("COMMIT");
        assert_eq!(session.digest("t"), session.digest("expected"));
    }
}

#[test]
fn each_misuse_is_a_clear_error() {
    let cluster = Cluster::start(&[]);
    let mut session = connect(&cluster);
    let row = "SELECT load_insert('t', $$SELECT 1, 'one'$$)";
    let (of_type, elsewhere) = ("not of the type", "outside the subtransaction");
    for writer in WRITERS {
        for (misuse, code, words) in [
            ("SELECT load_insert('t', 'SELECT ''one'', 1')", "42804", of_type),
            ("SELECT load_insert('t', 'SELECT 1, 2')", "42804", of_type),
            ("SELECT load_insert('t', 'SELECT 1')", "42804", of_type),
            ("SELECT load_insert('twin', 'TABLE expected')", "22023", "another table"),
            ("SELECT load_end('other')", "22023", "another table"),
            ("ALTER TABLE t ALTER id TYPE bigint; SELECT load_end('t')", "42804", "have changed"),
            ("ALTER TABLE t DROP v; SELECT load_end('t')", "42804", "have changed"),
            ("SAVEPOINT s; SELECT load_end('t')", "25000", elsewhere),
            (&format!("SAVEPOINT s; {row}"), "25000", elsewhere),
            ("ROLLBACK; BEGIN; SELECT load_end('t')", "25000", elsewhere),
        ] {
            session.run(&format!("BEGIN; SELECT load_begin('t', '{writer}'); {row}"));
            let failure = session.failure(misuse);
            assert!(
                failure.code == code && failure.message.contains(words),
                "{misuse}: {failure:?}"
            );
            session.run("ROLLBACK");
        }
    }
    for writer in ["kept batch", "kept pages"] {
        let failure = session.failure(&format!(
            "SELECT load_begin('t', '{writer}'); {row};
             SELECT load_begin('other', '{writer}'), load_end('other')"
        ));
        assert_eq!(failure.message, "the rows were buffered for another load");
    }
    session
        .run("CREATE VIEW view AS TABLE t; CREATE EXTENSION tens; CREATE TABLE tens () USING tens");
    for (table, writer) in [("view", "single"), ("pg_class", "pages"), ("tens", "pages")] {
        assert_eq!(
            session.failure(&format!("SELECT load_begin('{table}', '{writer}')")).code,
            "42809"
        );
    }
    assert_eq!(session.number("SELECT count(*) FROM (TABLE t UNION ALL TABLE twin) AS rows"), 0);
}

#[test]
fn another_library_knows_a_bulkheap_table() {
    let cluster = Cluster::start(&[]);
    let mut session = connect(&cluster);
    session.run(
        "CREATE EXTENSION bulkheap; SELECT bulkheap.adopt('t'); SET bulkheap.writer = our_pages",
    );
    session.run(&format!("INSERT INTO t {ROWS}"));
    assert!(session.last_load().pages > 0);
    assert_eq!(session.digest("t"), session.digest("expected"));

    // Its batches are not those of the COPY that calls it.
    session.run(
        "BEGIN; CREATE TABLE copied (id int, n bigint DEFAULT load_all('t', 'TABLE expected'))",
    );
    session.copy_in("COPY copied (id) FROM STDIN", b"1\n2\n").unwrap();
    assert_eq!(session.number("SAVEPOINT s; SELECT count(*) FROM t"), 3 * 1005);
}

#[test]
fn a_writer_that_loses_rows_fails_its_command() {
    let cluster = Cluster::start(&[]);
    let mut session = connect(&cluster);
    session.run("LOAD 'bulkheap'; SET bulkheap.tables = 'all'; SET bulkheap.writer = forgetful");
    for load in ["INSERT INTO t", "CREATE TABLE new AS"] {
        let failure = session.failure(&format!("{load} TABLE expected"));
        assert_eq!(failure.message, "the writer has not stored the rows that it took");
    }
}

#[test]
fn a_writer_gets_the_rows_of_updates_and_upserts() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(KEYED);
    twin.ours.run("LOAD 'probe'; SET bulkheap.writer = counting");
    for (sql, stored) in [
        // The server sets up its projection with the first row.
        ("UPDATE t SET v = v || '.' WHERE id <= 3001", "updated 2000, inserted 0"),
        (
            "INSERT INTO t SELECT generate_series(2001, 6000) ON CONFLICT (id) DO UPDATE SET k = -t.k",
            "updated 2000, inserted 1000",
        ),
    ] {
        let (stock, ours) = (twin.stock.outcome(sql), twin.ours.outcome(sql));
        assert_eq!((stock.result, ours.notices), (ours.result, vec![stored.to_owned()]));
        assert_eq!(twin.ours.last_load().writer, "counting");
        twin.same_rows("t");
    }
}

#[test]
fn a_writer_of_another_version_is_refused() {
    let cluster = Cluster::start(&[]);
    let mut session = connect(&cluster);
    session.run("LOAD 'bulkheap'; SET bulkheap.tables = 'all'; SET bulkheap.writer = counting");
    let load = "INSERT INTO t TABLE expected";
    session.run(&format!("{load}; SELECT outdate_writer()"));
    assert!(session.failure(load).message.contains("built for another version of bulkheap"));
    assert_eq!(session.digest("t"), session.digest("expected"));
}
