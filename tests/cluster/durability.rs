//! Our WAL records, as recovery, a standby and logical decoding read them.

use harness::{Cluster, Session, Way};

use crate::fixtures::*;

const TABLES: [&str; 6] = ["created", "shared", "frozen", "appended", "reloaded", "view"];

const IMAGES: &[&str] = &["wal_level = replica", "wal_compression = on"];

/// Fills each of `TABLES` by a different path.
fn load_all(session: &mut Session) {
    session.run(MIXED);
    session.run(
        "CREATE VIEW rows AS TABLE mixed UNION ALL SELECT generate_series(10000, 70000), 'small'",
    );
    session.load("CREATE TABLE created AS TABLE rows");
    assert!(
        session.load(&format!("{}; CREATE TABLE shared AS TABLE created", workers(3))).workers > 0
    );
    session.load(
        "SET bulkheap.freeze_rows = on; CREATE TABLE frozen AS TABLE created; RESET bulkheap.freeze_rows",
    );
    session.run("SET max_parallel_workers_per_gather = 0; CREATE TABLE appended (id int PRIMARY KEY, v text)");
    session.load("INSERT INTO appended TABLE rows");
    session.run("DELETE FROM appended WHERE id % 2 = 0");
    session.run("VACUUM appended");
    session.run("CHECKPOINT");
    session.load("INSERT INTO appended SELECT -id, v FROM rows");
    assert_eq!(session.last_load().batched_indexes, 1);
    session.run("CREATE TABLE reloaded (LIKE appended INCLUDING ALL)");
    assert_eq!(
        session.load("TRUNCATE reloaded; INSERT INTO reloaded TABLE rows").deferred_indexes,
        1
    );
    session.load("CREATE MATERIALIZED VIEW view AS TABLE rows; REFRESH MATERIALIZED VIEW view");
}

fn digests(session: &mut Session) -> [String; 6] {
    TABLES.map(|table| session.digest(table))
}

#[test]
fn a_server_without_the_library_recovers_every_load() {
    for level in
        [&["wal_level = logical"][..], &["wal_level = minimal", "max_wal_senders = 0"], IMAGES]
    {
        let mut cluster = Cluster::start(level);
        let mut session = cluster.with_extension();
        session.run(&Way::ALL.settings());
        load_all(&mut session);
        let before = digests(&mut session);
        session.load("CREATE UNLOGGED TABLE unlogged AS TABLE rows");
        session.load("BEGIN; INSERT INTO created TABLE rows");

        cluster.crash_and_recover();
        let mut session = cluster.connect();
        assert_eq!(digests(&mut session), before);
        assert_eq!(session.number("SELECT count(*) FROM unlogged"), 0);
        TABLES.iter().for_each(|table| session.check_integrity(table));
        assert_eq!(
            session.failure("SHOW bulkheap.enabled").code,
            "42704",
            "the library was loaded"
        );
    }
}

#[test]
fn a_new_table_writes_no_wal_when_the_level_is_minimal() {
    let cluster = Cluster::start(&["wal_level = minimal", "max_wal_senders = 0"]);
    let mut session = cluster.with_extension();
    let before = session.wal_position();
    session.load("CREATE TABLE t USING bulkheap AS SELECT generate_series(1, 500000)");
    assert!(session.wal_position() - before < 200_000);
}

#[test]
fn a_standby_replays_identical_pages() {
    [&[], IMAGES].into_iter().for_each(replay_on_standby);
}

fn replay_on_standby(settings: &[&str]) {
    let cluster =
        Cluster::start(&[settings, &["wal_consistency_checking = 'heap, heap2, btree'"]].concat());
    let mut session = cluster.with_extension();
    session.run("CREATE EXTENSION pg_visibility");
    let standby = cluster.standby();
    session.run(&Way::USING.settings());
    load_all(&mut session);

    let mut replica = standby.connect();
    catch_up(&mut session, &mut replica);
    assert_eq!(digests(&mut replica), digests(&mut session));
    let map = "SELECT all_frozen = pg_relation_size('frozen') / 8192 FROM pg_visibility_map_summary('frozen');
               SELECT pg_check_frozen('frozen'), pg_check_frozen('view')";
    assert_eq!([replica.text(map), session.text(map)], ["t", "t"]);
}

#[test]
fn logical_decoding_sees_every_row_and_toast_value() {
    let cluster = Cluster::start(&[LOGICAL, "wal_compression = on"]);
    let mut session = cluster.with_extension();
    session.run(MIXED);
    session.run(CREATE_SLOT);
    for way in Way::EVERY {
        session.run(&way.settings());
        session.run("CREATE TABLE t AS TABLE mixed; INSERT INTO t SELECT id, v || '' FROM mixed");
        assert_eq!(session.last_load().writer, way.writer);
        let text = session.copy_out("COPY mixed TO STDOUT");
        session.copy_in("COPY t FROM STDIN", &text).unwrap();
        session.run("BEGIN; SAVEPOINT s; INSERT INTO t TABLE mixed; ROLLBACK TO s; SAVEPOINT s; INSERT INTO t TABLE mixed; COMMIT");
        assert_decoded(&mut session);
        session.run("DROP TABLE t");
    }
}

#[test]
fn records_carry_the_replication_origin() {
    let cluster = Cluster::start(&[LOGICAL]);
    let mut session = cluster.with_extension();
    session.run(CREATE_SLOT);
    session.run(&format!("CREATE TABLE s AS {ROWS}; {}", workers(2)));
    session.run(
        "SELECT pg_replication_origin_create('o'); SELECT pg_replication_origin_session_setup('o')",
    );
    assert_eq!(session.load("CREATE TABLE t USING bulkheap AS TABLE s").workers, 2);
    let load =
        session.load(&format!("{GATHER}; DROP TABLE t; CREATE TABLE t USING bulkheap AS TABLE s"));
    assert!(load.workers == 0 && load.reason.contains("origin"), "{load:?}");
    let count = |local| {
        format!(
            "SELECT count(*) FROM pg_logical_slot_peek_changes('slot', NULL, NULL, 'only-local', '{local}') WHERE data LIKE 'table public.t:%'"
        )
    };
    assert_eq!([session.number(&count("on")), session.number(&count("off"))], [0, 10_000]);
}

#[test]
fn a_load_past_a_segment_boundary_reads_back_after_a_restart() {
    let mut cluster = Cluster::start(&["wal_level = minimal", "max_wal_senders = 0"]);
    let mut session = cluster.with_extension();
    // One row to a page: 131,072 pages make 1 GB.
    let rows = "SELECT n, repeat('x', 900) AS v FROM generate_series(1, 131500) AS n";
    session.run("CREATE TABLE buffered (n int, v text) USING bulkheap WITH (fillfactor = 10)");
    for (table, sql) in [
        ("direct", format!("CREATE TABLE direct USING bulkheap WITH (fillfactor = 10) AS {rows}")),
        ("buffered", format!("INSERT INTO buffered {rows}")),
    ] {
        assert!(session.load(&sql).pages > 131_072);
        cluster.stop();
        cluster.resume();
        session = cluster.connect();
        let check = format!(
            "SELECT count(*) FROM {table} WHERE ctid = format('(%s,1)', n - 1)::tid; DROP TABLE {table}"
        );
        assert_eq!(session.number(&check), 131_500);
    }
}

#[test]
fn a_large_load_writes_behind_itself_and_spares_the_cache() {
    let cluster = Cluster::start(&["shared_buffers = 16MB", "bgwriter_lru_maxpages = 0"]);
    let mut session = cluster.with_extension();
    session.run(
        "CREATE EXTENSION pg_buffercache; CREATE EXTENSION pg_prewarm;
         CREATE TABLE warm AS SELECT generate_series(1, 100000);
         CREATE TABLE appended (n int, v text) USING bulkheap",
    );
    let buffers = |table: &str| {
        format!(
            "FROM pg_buffercache WHERE relfilenode = pg_relation_filenode('{table}') AND relforknumber = 0"
        )
    };
    let rows = "SELECT generate_series(1, 170000) AS n, repeat('x', 970) AS v";
    for (table, sql) in [
        ("created", format!("CREATE TABLE created USING bulkheap AS {rows}")),
        ("appended", format!("INSERT INTO appended {rows}")),
    ] {
        let warm_pages = session.number("SELECT pg_prewarm('warm')");
        let pages = session.load(&sql).pages;
        assert!(pages > 10 * 2048);
        assert_eq!(session.number(&format!("SELECT count(*) {}", buffers("warm"))), warm_pages);
        // Apart from the first rows, which heap stored, only the last ring's worth is unwritten.
        let stragglers = format!(
            "SELECT count(*) {} AND isdirty AND relblocknumber BETWEEN 8 AND {pages} - 300",
            buffers(table)
        );
        assert_eq!(session.number(&stragglers), 0);
    }
}

#[test]
fn only_the_images_that_stock_would_write_are_compressed() {
    let cluster = Cluster::start(IMAGES);
    let mut session = cluster.with_extension();
    let mut wal_of = |before: &str, load: &str| {
        ["off", "on"].map(|compression| {
            session.run(&format!(
                "DROP TABLE IF EXISTS t; CREATE TABLE t (id int) USING bulkheap; CREATE INDEX ON t (id); {before}"
            ));
            let start = session.wal_position();
            assert_eq!(session.load(&format!("SET LOCAL wal_compression = {compression}; {load}")).batched_indexes, 1);
            (session.wal_position() - start) as f64
        })
    };
    let even = "INSERT INTO t SELECT generate_series(0, 200000, 2)";
    let [plain, compressed] = wal_of("", even);
    assert!(compressed > plain * 0.97, "{compressed} for {plain}");
    let few_odd = "INSERT INTO t SELECT generate_series(1, 200000, 100)";
    let [plain, compressed] = wal_of(&format!("{even}; CHECKPOINT"), few_odd);
    assert!(compressed < plain * 0.8, "{compressed} for {plain}");
}
