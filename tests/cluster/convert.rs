//! `bulkheap.adopt` and `bulkheap.release`.

use harness::Cluster;

use crate::fixtures::*;

#[test]
fn a_table_a_view_and_a_tree_convert_both_ways_in_place() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{}; {LOAD}; CREATE TABLE plain AS TABLE t; CREATE INDEX ON plain (id); CREATE MATERIALIZED VIEW view AS TABLE t;
         CREATE EXTENSION pgstattuple; CREATE EXTENSION amcheck",
        hash_partitions(3)
    ));
    let files =
        "SELECT relfilenode FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY oid";
    let (files_before, rows) = (session.run(files), session.digest("t"));
    let all = |function: &str| {
        format!(
            "SELECT bulkheap.{function}('t'), bulkheap.{function}('plain'), bulkheap.{function}('view')"
        )
    };

    assert_eq!(session.text(&all("adopt")), "3|1|1");
    assert_eq!(session.text(&all("adopt")), "0|0|0");
    assert_eq!(session.failure("DROP EXTENSION bulkheap").code, "2BP01");
    session.load(&format!("BEGIN; {LOAD}; ROLLBACK"));
    session.run(&format!("BEGIN; {}; ROLLBACK", all("release")));
    cluster.connect().load("BEGIN; INSERT INTO plain TABLE t; ROLLBACK");

    assert_eq!(session.text(&all("release")), "3|1|1");
    session.run("DROP EXTENSION bulkheap");
    assert_eq!(session.text("SELECT to_regnamespace('bulkheap')"), "NULL");
    assert_eq!(session.run(files), files_before);
    let mut session = cluster.connect();
    assert_eq!(session.text("SELECT tuple_count FROM pgstattuple('plain'); SELECT verify_heapam('t_0'), verify_heapam('view')"), "5000");
    assert_eq!(
        ["t", "plain", "view"].map(|table| session.digest(table)),
        [(); 3].map(|()| rows.clone())
    );
}

#[test]
fn what_must_not_be_converted_is_refused() {
    let cluster = Cluster::start(&[]);
    let (mut session, mut other) = (cluster.with_extension(), cluster.connect());
    session.run(&format!(
        "{}; CREATE VIEW v AS TABLE t; CREATE ROLE alice; ALTER TABLE t OWNER TO alice;
         CREATE ACCESS METHOD third TYPE TABLE HANDLER heap_tableam_handler; CREATE TABLE stranger () USING third",
        hash_partitions(2)
    ));
    let foreign_temp = other.number("CREATE TEMP TABLE mine (); SELECT 'mine'::regclass::oid");
    // A stranger's attempt must fail without waiting for this lock.
    other.run("BEGIN; LOCK stranger");
    assert_eq!(
        session.failure("SET LOCAL ROLE alice; SELECT bulkheap.adopt('stranger')").code,
        "42501"
    );
    other.run("COMMIT");
    for (before, table, code) in [
        ("SET LOCAL ROLE alice", "'t'", "42501"),
        ("", "'pg_class'", "42501"),
        ("", "'v'", "42809"),
        ("", "(SELECT reltoastrelid FROM pg_class WHERE relname = 't_0')", "42809"),
        ("", "'stranger'", "0A000"),
        ("", &foreign_temp.to_string(), "0A000"),
        ("", "4000000000", "42P01"),
        ("SET TRANSACTION READ ONLY", "'t'", "25006"),
        ("DECLARE c CURSOR FOR TABLE t_1", "'t'", "55006"),
    ] {
        assert_eq!(
            session.failure(&format!("{before}; SELECT bulkheap.adopt({table})")).code,
            code,
            "{before} {table}"
        );
    }
    assert_eq!(
        session
            .number("ALTER TABLE t_0 OWNER TO alice; SET ROLE alice; SELECT bulkheap.adopt('t_0')"),
        1
    );
}
