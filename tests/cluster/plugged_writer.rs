//! The writer of another extension: `examples/tens`.

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

const LOGGED: &str = "
    CREATE TABLE log (n serial, id int);
    CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO log (id) VALUES (new.id); RETURN NULL; END';
    CREATE TRIGGER log AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION log()";

/// Our side's new tables are USING tens, and no setting of bulkheap's covers them.
fn twin_of(cluster: &Cluster) -> Twin {
    let mut twin = Twin::new(cluster, Way::USING);
    twin.run(MIXED);
    twin.ours.run("CREATE EXTENSION tens; SET default_table_access_method = tens");
    twin
}

#[track_caller]
fn loads_in_tens(twin: &mut Twin, sql: &str) {
    let before = twin.ours.number("SELECT tens_batches()");
    twin.run(sql);
    let load = twin.ours.last_load();
    assert!(load.writer == "tens" && load.reason.is_empty() && load.flushes > 100, "{load:?}");
    assert_eq!(twin.ours.number("SELECT tens_batches()") - before, load.flushes);
}

#[test]
fn it_loads_the_tables_of_its_access_method() {
    let cluster = Cluster::start(&[]);
    let mut twin = twin_of(&cluster);
    loads_in_tens(&mut twin, "CREATE TABLE copied AS TABLE mixed");
    twin.run("SELECT md5(string_agg(c::text, '' ORDER BY id)) FROM copied AS c");
    for definition in [TABLE.to_owned(), hash_partitions(3)] {
        twin.run(&format!("{definition}; ALTER TABLE t ADD PRIMARY KEY (id); {LOGGED}"));
        loads_in_tens(&mut twin, "INSERT INTO t SELECT * FROM mixed ORDER BY id");
        twin.run("SELECT md5(string_agg(id::text, ',' ORDER BY n)) FROM log");
        twin.run("SET enable_seqscan = off; SELECT md5(string_agg(t::text, '')) FROM (SELECT * FROM t ORDER BY id) AS t");
        // The error passes through both libraries, twice.
        twin.fails("INSERT INTO t SELECT n, '' FROM generate_series(-500, 1) AS n", "23505");
        twin.run("DROP TABLE t, log; DROP FUNCTION log()");
    }
    twin.ours.run("SET bulkheap.enabled = off");
    twin.falls_back("INSERT INTO copied TABLE mixed", "bulkheap.enabled");
}

#[test]
fn the_setting_offers_it_whichever_library_loads_first() {
    for order in ["tens, bulkheap", "bulkheap, tens"] {
        let cluster = Cluster::start(&[&format!("shared_preload_libraries = '{order}'")]);
        let mut session = cluster.with_extension();
        session.run(&format!("{MIXED}; {TABLE} USING bulkheap; SET bulkheap.writer = tens"));
        for load in ["INSERT INTO t TABLE mixed", "ALTER TABLE t ALTER id TYPE bigint"] {
            session.run(load);
            let load = session.last_load();
            assert!(load.writer == "tens" && load.flushes > 100, "{load:?}");
            assert_eq!(session.digest("t"), session.digest("mixed"));
        }
        session.run(
            "BEGIN; ANALYZE t; DELETE FROM t USING generate_series(1, 9000) AS n WHERE id = n / 3",
        );
        assert_eq!(
            (session.last_load().writer, session.number("SELECT min(id) FROM t")),
            ("tens".to_owned(), 3001)
        );
        session.run("ROLLBACK");
        assert_eq!(session.failure("SET bulkheap.writer = twenties").code, "22023");
        session.load("RESET bulkheap.writer; INSERT INTO t TABLE mixed");
    }
}
