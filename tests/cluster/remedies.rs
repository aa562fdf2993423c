//! Each reason's advice is followed, and must make the reason go.

use harness::{Cluster, Session};

use crate::fixtures::*;

/// A reason's name in the source, a setup, a write that has the reason, and the same with its advice taken.
type Case = (&'static str, &'static str, &'static str, &'static str);

const COPY: &str = "COPY t (id) FROM PROGRAM 'seq 50000'";
const STAGED: &str = "CREATE TABLE staged (id int); COPY staged FROM PROGRAM 'seq 50000'; INSERT INTO t (id) TABLE staged";
const MERGE: &str =
    "SET LOCAL enable_hashjoin = off; MERGE INTO t USING generate_series(1, 20000) AS n ON id = n
    WHEN MATCHED THEN UPDATE SET v = '' WHEN NOT MATCHED THEN INSERT VALUES (n)";

const FAMILY: &str = "{table}; {load}; ALTER TABLE t ADD PRIMARY KEY (id);
    CREATE TABLE new (id int REFERENCES t ON DELETE CASCADE); INSERT INTO new SELECT id FROM t";

const SCHEMA: &str = "
    CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE FUNCTION peek() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM FROM t LIMIT 1; RETURN NEW; END';
    CREATE FUNCTION careful(int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT min(id) FROM priced); EXCEPTION WHEN others THEN END';
    CREATE FUNCTION one() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
    CREATE FUNCTION rated(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT min(id) FROM public.priced); END';
    CREATE FUNCTION compare(int, int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT btint4cmp($1, $2)';
    CREATE OPERATOR CLASS slow FOR TYPE int USING btree AS OPERATOR 1 <, OPERATOR 2 <=, OPERATOR 3 =,
        OPERATOR 4 >=, OPERATOR 5 >, FUNCTION 1 compare(int, int);
    CREATE TABLE priced (id numeric PRIMARY KEY); INSERT INTO priced SELECT generate_series(1, 5000)";

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("LargeRows", "{table}; INSERT INTO t TABLE mixed; DELETE FROM t WHERE id % 2 = 0;; VACUUM t",
        "INSERT INTO t TABLE mixed", "CREATE TABLE new (LIKE t); INSERT INTO new TABLE mixed"),
    ("VolatileFunction", "{table}", "INSERT INTO t SELECT id, pg_relation_size('t') FROM priced",
        "CREATE TABLE size AS SELECT pg_relation_size('t') AS v FROM generate_series(1, 1); INSERT INTO t SELECT id, v FROM priced, size"),
    ("Catalog", "{table} WITH (user_catalog_table)", LOAD, "ALTER TABLE t RESET (user_catalog_table); {load}"),
    ("OtherAccessMethod", "{table} USING other", LOAD, "DROP TABLE t; {table}; {load}"),
    ("NoStorage", "CREATE TABLE base (id int, v text); CREATE FOREIGN TABLE t (id int, v text) SERVER self OPTIONS (table_name 'base', batch_size '1000')",
        LOAD, "INSERT INTO base SELECT id FROM priced"),
    ("UncoveredPartition", "SET bulkheap.tables = bulkheap; {partitions}; SELECT bulkheap.adopt('t_0')", LOAD, "SET bulkheap.tables = 'all'; {load}"),
    ("TableRead", "{table}; CREATE TRIGGER a BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION peek()", LOAD,
        "CREATE OR REPLACE TRIGGER a AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION peek(); {load}"),
    ("Subtransaction", "{table}; ALTER TABLE t ADD CHECK (careful(id) > 0)", LOAD,
        "CREATE OR REPLACE FUNCTION careful(int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN $1; EXCEPTION WHEN others THEN END'; {load}"),
    ("SmallBatches", "{partitions}; ALTER TABLE t ALTER v SET DEFAULT repeat('v', 1900); SET bulkheap.buffer_size = 64",
        "INSERT INTO t SELECT generate_series(1, 9000)", "SET bulkheap.buffer_size = '960kB'; INSERT INTO t SELECT generate_series(1, 9000)"),
    ("SerialWrite", "{table}; {load}; {workers}", "CREATE TEMP TABLE new AS TABLE t", "CREATE UNLOGGED TABLE public.new AS TABLE t"),
    ("ConcurrentRefresh", "CREATE MATERIALIZED VIEW m AS TABLE priced; CREATE UNIQUE INDEX ON m (id)",
        "REFRESH MATERIALIZED VIEW CONCURRENTLY m", "REFRESH MATERIALIZED VIEW m"),
    ("Returning", "{table}", "{load} RETURNING xmax", "{load} RETURNING id"),
    ("ModifyingCte", "{table}; {load}", "WITH gone AS (DELETE FROM t RETURNING *) INSERT INTO t TABLE gone",
        "CREATE TABLE gone AS TABLE t; DELETE FROM t; INSERT INTO t TABLE gone"),
    ("LateCheck", "{table}; CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = one()) EXECUTE FUNCTION keep()", LOAD,
        "CREATE OR REPLACE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION keep(); {load}"),
    ("MergeOrder", "{table}; ALTER TABLE t ADD PRIMARY KEY (id); INSERT INTO t SELECT generate_series(1, 20000, 2)", MERGE,
        "INSERT INTO t SELECT generate_series(20001, 30000)"),
    ("CopyStatementTrigger", "{table}; CREATE TRIGGER a BEFORE INSERT ON t EXECUTE FUNCTION keep()", COPY, STAGED),
    ("CopyFunction", "{table}; ALTER TABLE t ALTER v SET DEFAULT one()", COPY, STAGED),
    ("BeforeTrigger", "{partitions}; CREATE TRIGGER a BEFORE INSERT ON t_0 FOR EACH ROW EXECUTE FUNCTION keep()", COPY, STAGED),
    ("IndexMethod", "{table}; CREATE INDEX ON t USING hash (id)", LOAD, "DROP TABLE t; {table}; {load}; CREATE INDEX ON t USING hash (id)"),
    ("IndexFunction", "{table}; CREATE INDEX ON t (id slow)", LOAD, "DROP TABLE t; {table}; {load}; CREATE INDEX ON t (id slow)"),
    ("IndexArbiter", "{table}; ALTER TABLE t ADD PRIMARY KEY (id)", "{load} ON CONFLICT DO NOTHING",
        "MERGE INTO t USING generate_series(1, 20000) AS n ON id = n WHEN NOT MATCHED THEN INSERT VALUES (n)"),
    ("IndexReader", "{table}; CREATE INDEX ON t (rated(id))", LOAD,
        "CREATE OR REPLACE FUNCTION rated(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'; {load}"),
    ("DeleteEstimate", "{table}; {load}; ANALYZE t; INSERT INTO t SELECT 0 FROM generate_series(1, 9000)", "DELETE FROM t WHERE id = 0",
        "INSERT INTO t SELECT 0 FROM generate_series(1, 9000); ANALYZE t; DELETE FROM t WHERE id = 0"),
    ("DeleteFunction", "{table}; {load}; CREATE FUNCTION least_id(int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT min(id) FROM priced); END'",
        "DELETE FROM t WHERE id > 4000 * least_id(id)",
        "CREATE TABLE new AS SELECT id FROM t WHERE id > least_id(id); DELETE FROM t USING new WHERE t.id = new.id"),
    ("ChildIndex", "{family}; CREATE INDEX ON new USING hash (id)", "DELETE FROM t WHERE id > 4000", "CREATE INDEX ON new (id); DELETE FROM t"),
    ("UncoveredChild", "{family}; CREATE INDEX ON new (id); SELECT bulkheap.adopt('t'); SET bulkheap.tables = bulkheap",
        "DELETE FROM t WHERE id > 4000", "SET bulkheap.tables = 'all'; DELETE FROM t"),
    ("KeyLookup", "{table}; ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES priced", LOAD, "ALTER TABLE t ALTER id TYPE numeric; {load}"),
];

/// The name, the text and the advice of each reason that has advice.
fn advice() -> Vec<[&'static str; 3]> {
    let lines: Vec<_> = include_str!("../../src/decide/reason.rs").lines().map(str::trim).collect();
    let quoted = |line: &'static str| line.split('"').nth(1).unwrap();
    let pairs = lines.windows(2).filter(|pair| pair[1].starts_with("=> \""));
    pairs
        .map(|pair| [pair[0].split(':').next().unwrap(), quoted(pair[0]), quoted(pair[1])])
        .collect()
}

/// Whether a report has the reason, with its advice.
#[track_caller]
fn has(report: &str, name: &str) -> bool {
    let [_, text, remedy] = *advice().iter().find(|it| it[0] == name).expect(name);
    assert_eq!(report.contains(text), report.contains(text) && report.contains(remedy), "{report}");
    report.contains(text)
}

fn reasons(session: &mut Session, sql: &str) -> String {
    session.run(sql);
    session.text(
        "SELECT concat_ws(' ', reason, index_reason, foreign_key_reason) FROM bulkheap.last_load",
    )
}

#[track_caller]
fn assert_lifted(name: &str, before: &str, after: &str) {
    assert!(has(before, name) && after.is_empty(), "{name}\nbefore: {before}\nafter: {after}");
}

#[test]
fn no_advice_is_left_untried() {
    let tests = include_str!("remedies.rs");
    let untried = advice().into_iter().filter(|[name, ..]| !tests.contains(&format!("\"{name}\"")));
    assert_eq!(Vec::from_iter(untried), [[""; 3]; 0]);
    assert!(advice().len() > CASES.len());
}

#[test]
fn advice_about_a_statement_or_its_table_lifts_its_reason() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run(&format!("{SCHEMA}; {MIXED}; {OTHER_METHOD}; {}", loopback(&cluster)));
    let has_merge = session.major_version() > 14;
    let fill_in = |sql: &str| {
        let sql = sql
            .replace("{family}", FAMILY)
            .replace("{table}", TABLE)
            .replace("{load}", LOAD)
            .replace("{partitions}", &hash_partitions(40));
        sql.replace("{workers}", &format!("{}; {GATHER}", workers(1)))
    };
    for &(name, setup, write, followed) in
        CASES.iter().filter(|it| has_merge || !format!("{it:?}").contains("MERGE"))
    {
        let mut session = cluster.connect();
        fill_in(setup).split(";;").for_each(|sql| _ = session.run(sql));
        let [before, after] = [write, followed].map(|sql| reasons(&mut session, &fill_in(sql)));
        assert_lifted(name, &before, &after);
        session.run(if name == "NoStorage" {
            "DROP FOREIGN TABLE t"
        } else {
            "DROP TABLE IF EXISTS t, staged, public.new"
        });
    }
}

#[test]
fn advice_about_other_sessions_and_the_server_lifts_its_reason() {
    let mut cluster = Cluster::start(&[LOGICAL]);
    let (mut session, mut other) = (cluster.with_extension(), cluster.connect());
    session.run(&format!("SET default_table_access_method = bulkheap; {}", hash_partitions(2)));
    let sorted = format!("{LOAD} ORDER BY satisfies_hash_partition('t'::regclass, 2, 0, n)");
    assert_lifted("ShortRuns", &reasons(&mut session, LOAD), &reasons(&mut session, &sorted));

    session.run(&format!("DROP TABLE t; {TABLE}; ALTER TABLE t ADD PRIMARY KEY (id)"));
    other.run("BEGIN; INSERT INTO t VALUES (0)");
    let before = reasons(&mut session, LOAD);
    other.run("COMMIT");
    assert_lifted(
        "IndexOtherWriter",
        &before,
        &reasons(&mut session, &format!("DELETE FROM t; {LOAD}")),
    );

    let copy = format!("DELETE FROM t;; {COPY}");
    let first_copy = |cluster: &Cluster| {
        let (delete, copy) = copy.split_once(";;").unwrap();
        cluster.connect().run(delete);
        reasons(&mut cluster.connect(), copy)
    };
    let before = first_copy(&cluster);
    cluster.stop();
    cluster.configure(&["shared_preload_libraries = bulkheap"]);
    cluster.resume();
    assert_lifted("CopyLoadedLate", &before, &first_copy(&cluster));

    let totals = "SELECT reason FROM bulkheap.stats";
    let [before, after] =
        ["INSERT INTO t VALUES (-1)", "INSERT INTO t SELECT generate_series(-999, -2)"].map(
            |sql| {
                cluster
                    .connect()
                    .run(&format!("SELECT FROM bulkheap.reset_stats(); {sql}; {totals}"))
                    .pop()
                    .unwrap()
            },
        );
    assert!(
        advice().iter().any(|it| it[..2] == ["SingleRow", &before]) && after == "NULL",
        "{before} {after}"
    );
}

#[test]
fn advice_about_a_subscription_lifts_its_reason() {
    let publisher = Cluster::start(&[LOGICAL, "logical_decoding_work_mem = 512kB"]);
    let mut subscriber = Cluster::start(&[ALL, "bulkheap.log_min_rows = 1000"]);
    let tables = format!("{TABLE}; CREATE TABLE u (LIKE t)");
    publisher.connect().run(&format!("{tables}; CREATE PUBLICATION everything FOR ALL TABLES"));
    let mut session = subscriber.with_extension();
    session.run(&format!("{tables}; SELECT bulkheap.adopt('t')"));
    session.run(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION everything WITH (copy_data = off, streaming = off)",
        publisher.connection_string("postgres")
    ));
    let applied = |subscriber: &Cluster, sql: &str| {
        let (seen, mut source) = (subscriber.log().len(), publisher.connect());
        source.run(sql);
        let count = "SELECT count(*) FROM t";
        subscriber.connect().wait_for(&format!("({count}) = {}", source.number(count)));
        let log = subscriber.log();
        let line =
            log[seen..].lines().find(|line| line.contains("LOGICAL APPLY")).expect("it was logged");
        line.split_once(" reason=").map_or("", |it| it.1).to_owned()
    };
    let late = applied(&subscriber, LOAD);
    subscriber.stop();
    subscriber.configure(&["shared_preload_libraries = bulkheap", "temp_file_limit = 1GB"]);
    subscriber.resume();
    let after = applied(&subscriber, LOAD);
    assert_lifted("ApplyLoadedLate", &late, &after);
    let mixed = "DO 'BEGIN FOR n IN 1..2000 LOOP INSERT INTO t VALUES (n); INSERT INTO u VALUES (n); END LOOP; END'";
    assert_lifted("ApplyShortRuns", &applied(&subscriber, mixed), &after);
    let mut session = subscriber.connect();
    let worker = "SELECT coalesce(min(pid), 0) FROM pg_stat_subscription";
    let set_streaming = |session: &mut Session, way: &str| {
        let old = session.number(worker);
        session.run(&format!("ALTER SUBSCRIPTION s SET (streaming = {way})"));
        session.wait_for(&format!("({worker}) NOT IN (0, {old})"));
    };
    set_streaming(&mut session, "on");
    assert_lifted("ApplyStreamed", &applied(&subscriber, LOAD), &after);
    if session.major_version() >= 16 {
        session.run("ALTER DATABASE postgres SET temp_file_limit = -1");
        let dense =
            "INSERT INTO t SELECT n, sha512(n::text::bytea) FROM generate_series(1, 5000) AS n";
        let [after, before] = ["parallel", "on"].map(|way| {
            set_streaming(&mut session, way);
            applied(&subscriber, dense)
        });
        assert_lifted("ApplyFileSize", &before, &after);
    }
}
