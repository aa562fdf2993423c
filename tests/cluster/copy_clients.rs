//! COPY from real clients, and beside other extensions' hooks.

use harness::{Cluster, Session, succeed};

use crate::fixtures::*;

fn rows_at_full_speed(session: &mut Session) -> i64 {
    session.number("SELECT coalesce(sum(rows), 0) FROM bulkheap.stats WHERE reason IS NULL")
}

#[test]
fn other_hooks_see_or_take_the_command_in_either_order() {
    for libraries in ["probe,pg_stat_statements,bulkheap", "bulkheap,pg_stat_statements,probe"] {
        let cluster = Cluster::start(&[&format!("shared_preload_libraries = '{libraries}'"), ALL]);
        let mut session = cluster.with_extension();
        session.run(&format!(
            "CREATE EXTENSION pg_stat_statements; {TABLE}; CREATE TABLE redirected (LIKE t); CREATE TABLE log ();
             CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN INSERT INTO log DEFAULT VALUES; PERFORM 1 FROM log; RETURN NULL; END'"
        ));
        assert_eq!(session.copy_in("COPY redirected FROM STDIN", lines(5000).as_bytes()), Ok(5000));
        assert_eq!(session.take_notices(), ["redirected 5000 rows"]);
        assert_eq!(session.number("SELECT count(*) FROM redirected"), 0);
        let load = session.last_load();
        assert_eq!((load.table.as_str(), load.rows), ("redirected", 5000));
        assert!(load.reason.starts_with("another extension"), "{load:?}");

        let trigger = "CREATE TRIGGER a AFTER INSERT ON t EXECUTE FUNCTION log()";
        for setup in ["", trigger, &format!("DROP TABLE t; {}; {trigger}", hash_partitions(3))] {
            session.run(&format!(
                "{setup}; SELECT pg_stat_statements_reset(), bulkheap.reset_stats()"
            ));
            assert_eq!(session.copy_in("COPY t FROM STDIN", lines(5000).as_bytes()), Ok(5000));
            assert_eq!(
                session.text("SELECT reason, loads, rows FROM bulkheap.stats WHERE rows > 1"),
                "NULL|1|5000"
            );
            let seen = "SELECT calls, rows, wal_bytes > 50000 FROM pg_stat_statements WHERE query ~ '^COPY t'";
            assert_eq!(session.text(seen), "1|5000|t", "{libraries}");
        }
    }
}

#[test]
fn psql_and_pg_restore_are_batched() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(
        r"CREATE TABLE t AS SELECT n AS id, nullif(repeat(E'é\t\\\n', n % 4), '') AS v FROM generate_series(1, 20000) AS n;
          ALTER TABLE t ADD PRIMARY KEY (id); CREATE TABLE u (LIKE t, FOREIGN KEY (id) REFERENCES t);
          SELECT bulkheap.reset_stats()",
    );
    let commands = ["-c", r"\copy t TO 'rows' CSV HEADER", "-c", r"\copy u FROM 'rows' CSV HEADER"];
    let output = succeed(
        cluster.tool("psql").arg("--no-psqlrc").env("PGCLIENTENCODING", "LATIN1").args(commands),
    );
    assert_eq!(output, "COPY 20000\nCOPY 20000\n");
    assert_eq!(
        (session.digest("u"), rows_at_full_speed(&mut session)),
        (session.digest("t"), 20_000)
    );

    session.run("CREATE DATABASE restored");
    succeed(cluster.tool("pg_dump").args(["--format=directory", "--file=dump"]));
    succeed(cluster.tool("pg_restore").args([
        "--jobs=2",
        "--exit-on-error",
        "--dbname=restored",
        "dump",
    ]));
    let mut restored = cluster.connect_to("restored");
    assert_eq!([restored.digest("t"), restored.digest("u")], [(); 2].map(|()| session.digest("t")));
    assert_eq!(rows_at_full_speed(&mut session), 60_000);
}

const PSYCOPG: &str = r#"
import datetime, decimal, uuid, psycopg
start = datetime.datetime(2024, 3, 1, tzinfo=datetime.timezone.utc)
rows = [(n, uuid.UUID(int=n ** 9), start + datetime.timedelta(seconds=n * 1234.5), decimal.Decimal(n) / 8,
         n / 7, None if n % 5 == 0 else 'é\t"\\\n' * (n % 4), n.to_bytes(2, "big")) for n in range(5000)]
with psycopg.connect() as connection:
    for options in ["", "BINARY"]:
        cursor = connection.execute("TRUNCATE t")
        with cursor.copy("COPY t FROM STDIN " + options) as copy:
            copy.set_types(["int4", "uuid", "timestamptz", "numeric", "float8", "text", "bytea"])
            for row in rows:
                copy.write_row(row)
        print(cursor.rowcount, cursor.execute("TABLE t ORDER BY 1").fetchall() == rows)
"#;

#[test]
fn psycopg_is_batched() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session
        .run("CREATE TABLE t (a int, b uuid, c timestamptz, d numeric, e float8, f text, g bytea)");
    let python =
        std::env::var("PSYCOPG_PYTHON").expect("PSYCOPG_PYTHON is set, as scripts/test does");
    assert_eq!(succeed(cluster.tool(python).args(["-c", PSYCOPG])), "5000 True\n5000 True\n");
    assert_eq!(rows_at_full_speed(&mut session), 10_000);
}
