//! Rows that need TOAST, in batches.

use std::thread::scope;

use fastrand::Rng;
use harness::{Cluster, Session, Twin, Way};

use crate::fixtures::*;

/// Values that do not compress, that compress but stay large, that compress away, and small ones.
const DOCUMENTS: &str = "CREATE FUNCTION document(n int) RETURNS text IMMUTABLE LANGUAGE sql AS $$
        SELECT CASE n % 6 WHEN 0 THEN noise(n, 1500 + n * 37 % 6000) WHEN 1 THEN repeat(noise(n, 700), 3 + n % 40) || noise(-n, n * 7 % 3000)
            WHEN 2 THEN repeat('z', 2000 + n) WHEN 3 THEN noise(n, n % 130) WHEN 4 THEN noise(n, 1996 * (1 + n % 3)) END $$";

fn toast_table(session: &mut Session) -> String {
    session.text("SELECT reltoastrelid::regclass FROM pg_class WHERE oid = 't'::regclass")
}

/// Each value is stored the same way, in the same chunks.
#[track_caller]
fn assert_same_toast(twin: &mut Twin, columns: &[&str]) {
    twin.same_rows("t");
    for column in columns {
        twin.run(&format!("SELECT sum(hashtext(concat(id, pg_column_size({column}), pg_column_compression({column})))) FROM t"));
    }
    let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|side| {
        let toast = toast_table(side);
        side.text(&format!(
            "SELECT count(*), sum(hashtext(chunk_seq || md5(chunk_data))) FROM {toast}"
        ))
    });
    assert_eq!(stock, ours);
}

#[test]
fn every_kind_of_storage_gets_the_bytes_of_heap() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{NOISE}; {DOCUMENTS}; CREATE TABLE source USING heap AS SELECT n AS id, document(n) AS a, document(n / 6) AS b,
             array_fill(n, ARRAY[n % 900]) AS c, noise(n, n % 60) AS d FROM generate_series(1, 900) AS n"
    ));
    for change in [
        "SET (fillfactor = 70)",
        "SET (toast_tuple_target = 128)",
        "SET (toast_tuple_target = 8160)",
        "ALTER a SET STORAGE external, ALTER b SET STORAGE main",
        "ALTER a SET STORAGE main, ALTER b SET STORAGE main, ALTER c SET STORAGE plain",
    ] {
        // Values come as the source stores them, and made anew.
        for values in ["*", "id, a || '', b || '', array_append(c, 1), d"] {
            twin.run(&format!("CREATE TABLE t (LIKE source); ALTER TABLE t {change}"));
            assert_eq!(twin.load(&format!("INSERT INTO t SELECT {values} FROM source")).reason, "");
            assert_same_toast(twin, &["a", "b", "c", "d"]);
            twin.run("DROP TABLE t");
        }
    }
    for size in ["64kB", "16MB"] {
        let load = twin
            .load(&format!("SET bulkheap.buffer_size = '{size}'; CREATE TABLE t AS TABLE source"));
        assert!(load.reason.is_empty() && load.peak_memory < 1_200_000, "{load:?}");
        assert_same_toast(twin, &["a", "b"]);
        twin.same_pages("t");
        twin.run("SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE oid = 't'::regclass; DROP TABLE t");
    }
}

#[test]
fn a_large_row_that_is_older_than_its_last_columns_gets_their_values() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{NOISE}; CREATE TABLE source (id int, v text); ALTER TABLE source ALTER v SET STORAGE main;
         INSERT INTO source SELECT n, noise(n, n * 10) FROM generate_series(1, 400) AS n"
    ));
    for column in ["a int8", "b text", "c int DEFAULT 7"] {
        twin.run(&format!(
            "ALTER TABLE source ADD {column}; CREATE TABLE t (LIKE source INCLUDING ALL)"
        ));
        for sql in ["INSERT INTO t TABLE source", "DROP TABLE t; CREATE TABLE t AS TABLE source"] {
            twin.load(sql);
            twin.same_rows("t");
        }
        twin.run("DROP TABLE t");
    }
}

/// Bytes from a few symbols or from all, with repeats from near and far.
fn compressible(rng: &mut Rng) -> Vec<u8> {
    let size = rng.choice([30..140, 120..1100, 1000..9000, 1000..9000, 8000..20_000]).unwrap();
    let (size, symbols) = (rng.usize(size), rng.choice([1, 2, 4, 16, 40, 255]).unwrap());
    let (first, rarity, longest) =
        (rng.u8(..), rng.usize(1..30), rng.choice([6, 20, 400]).unwrap());
    let mut bytes = vec![first];
    while bytes.len() < size {
        if rng.usize(..rarity) > 0 {
            bytes.push(first.wrapping_add(rng.u8(..symbols)));
            continue;
        }
        let distance = rng.choice([1..9, 1..5000, 4090..4100]).unwrap();
        let start = bytes.len().saturating_sub(rng.usize(distance));
        (start..start + rng.usize(3..longest)).for_each(|from| bytes.push(bytes[from]));
    }
    bytes
}

#[test]
fn any_value_is_compressed_to_the_servers_bytes() {
    let cluster = Cluster::start(&["default_toast_compression = pglz"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    // The padding makes every row large enough for TOAST.
    twin.run(
        "CREATE TABLE t (id serial, v bytea, pad char(2100) DEFAULT '') WITH (toast_tuple_target = 128);
         ALTER TABLE t ALTER pad SET STORAGE plain",
    );
    for round in fuzz_rounds() {
        let rng = &mut Rng::with_seed(round);
        let mut values: Vec<_> = (0..2000).map(|_| compressible(rng)).collect();
        values.push(values[..400].concat());
        let hex =
            |value: &Vec<u8>| value.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let lines: String = values.iter().map(|value| format!("\\x{}\n", hex(value))).collect();
        twin.copy("COPY t (v) FROM STDIN CSV", lines.as_bytes()).unwrap();
        assert_eq!(twin.was_batched().reason, "");
        assert_same_toast(twin, &["v"]);
        let compressed = twin.ours.number("SELECT count(pg_column_compression(v)) FROM t");
        assert!((1000..1900).contains(&compressed), "{compressed}");
        twin.run("TRUNCATE t");
    }
}

#[test]
fn a_value_larger_than_the_buffer_takes_no_more_memory() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("{NOISE}; {TABLE}; SET bulkheap.buffer_size = '64kB'"));
    let load = twin.load("INSERT INTO t SELECT n, noise(n, CASE n % 100 WHEN 0 THEN 900000 ELSE 90 END) FROM generate_series(1, 400) AS n");
    assert!(load.reason.is_empty() && load.peak_memory <= 65_536, "{load:?}");
    assert_same_toast(twin, &["v"]);
}

#[test]
fn indexes_and_triggers_get_whole_values() {
    harness::each_way(|twin| {
        twin.run(&format!(
            "{NOISE}; {DOCUMENTS}; {TABLE}; CREATE INDEX ON t (md5(v)); CREATE INDEX ON t USING hash (v); CREATE TABLE seen (digest text);
             CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN INSERT INTO seen SELECT md5(v) FROM new; RETURN NULL; END';
             CREATE TRIGGER note AFTER INSERT ON t REFERENCING NEW TABLE AS new EXECUTE FUNCTION note()"
        ));
        twin.load("INSERT INTO t SELECT n, document(n) FROM generate_series(1, 600) AS n RETURNING md5(v), ctid IS NULL");
        twin.run("SET enable_seqscan = off; SELECT id FROM t WHERE v = document(300); RESET enable_seqscan");
        ["t", "seen"].iter().for_each(|table| twin.same_rows(table));
        twin.run("ALTER TABLE t ALTER v SET STORAGE plain");
        twin.fails(
            "INSERT INTO t SELECT n, noise(n, n * 20) FROM generate_series(1, 600) AS n",
            "54000",
        );
    });
}

#[test]
fn space_that_vacuum_has_freed_is_used_again() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("{NOISE}; {TABLE}; CREATE TABLE source USING heap AS SELECT n, noise(n, 2100 + n) FROM generate_series(1, 1500) AS n"));
    for _ in 0..6 {
        twin.run("INSERT INTO t TABLE source; DELETE FROM t WHERE hashint4(id) % 4 <> 0");
        twin.run("VACUUM t");
    }
    twin.same_rows("t");
    for table in ["oid", "reltoastrelid"] {
        let size =
            format!("SELECT pg_relation_size({table}) FROM pg_class WHERE oid = 't'::regclass");
        twin.about_as_small(&size, table);
    }
    twin.run(
        "CREATE EXTENSION pg_visibility; INSERT INTO t TABLE source; INSERT INTO t TABLE source",
    );
    assert_eq!(twin.load("INSERT INTO t TABLE source").reason, "");
    let toast = toast_table(&mut twin.ours);
    assert_eq!(
        twin.ours.text(&format!("SELECT pg_check_visible('t'), pg_check_visible('{toast}')")),
        ""
    );
}

/// Other inserts come between the rows, and the decoder streams whenever it may.
#[test]
fn a_subscriber_gets_every_value() {
    let (primary, subscriber) =
        (Cluster::start(&[LOGICAL, "logical_decoding_work_mem = 64kB"]), Cluster::start(&[]));
    let (mut session, mut follower) = (primary.with_extension(), subscriber.connect());
    let tables = format!("{}; CREATE TABLE log (id int)", hash_partitions(3));
    session.run(&format!(
        "{NOISE}; {DOCUMENTS}; {tables}; CREATE PUBLICATION p FOR ALL TABLES;
         CREATE FUNCTION logged(n int) RETURNS int LANGUAGE sql AS 'INSERT INTO log SELECT n; SELECT n';
         {}", Way::ALL.settings()
    ));
    follower.run(&tables);
    follower.run(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p WITH (copy_data = false, streaming = on)",
        primary.connection_string("postgres")
    ));
    // In long runs for one partition, since short ones are not batched.
    let ids = "SELECT n FROM generate_series(1, 2000) AS n
               ORDER BY n / 1000, satisfies_hash_partition('t'::regclass, 3, 0, n), satisfies_hash_partition('t'::regclass, 3, 1, n)";
    for size in ["256kB", "16MB"] {
        let load = session.load(&format!(
            "SET bulkheap.buffer_size = '{size}'; INSERT INTO t SELECT CASE n % 333 WHEN 7 THEN logged(n) ELSE n END, document(n) FROM ({ids} OFFSET 0) AS ids"
        ));
        assert_eq!(load.reason, "");
    }
    follower.wait_for("(SELECT count(*) = 4000 FROM t)");
    assert_eq!(follower.digest("t"), session.digest("t"));
}

/// At a fixed phase. Run freely, REINDEX CONCURRENTLY loses TOAST entries of stock's inserts too.
#[test]
fn a_toast_index_that_is_being_rebuilt_gets_every_entry() {
    let cluster = Cluster::preloaded(&[ALL]);
    let (mut loader, mut builder, mut gate) =
        (cluster.with_extension(), cluster.connect(), cluster.connect());
    loader.run(&format!("{MIXED}; {TABLE}"));
    let pid = builder.pid();
    // It waits for this snapshot once the new index is validated.
    gate.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    scope(|threads| {
        threads.spawn(|| builder.run("REINDEX TABLE CONCURRENTLY t"));
        wait_until_blocked(&mut loader, pid);
        let ready = loader.number(
            "SELECT count(*) FROM pg_index JOIN pg_class ON indrelid = reltoastrelid WHERE relname = 't' AND indisready",
        );
        loader.load("INSERT INTO t TABLE mixed");
        gate.run("COMMIT");
        assert_eq!(ready, 2);
    });
    assert_eq!(loader.digest("t"), loader.digest("mixed"));
    loader.check_integrity("t");
}

#[test]
fn loaders_share_a_toast_table_with_vacuum() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'", "bulkheap.buffer_size = 256kB"]);
    let mut session = cluster.with_extension();
    session.run(&format!("{NOISE}; {TABLE}; CREATE TABLE source AS SELECT n AS id, noise(n, 2500 + n * 9) AS v FROM generate_series(1, 400) AS n"));
    scope(|threads| {
        let loaders = [0, 1, 2].map(|_| {
            let mut session = cluster.connect();
            threads.spawn(move || {
                for end in ["COMMIT", "ROLLBACK"].repeat(5) {
                    session.run(&format!("BEGIN; INSERT INTO t TABLE source; {end}"));
                    assert_eq!(session.last_load().writer, "pages");
                }
            })
        });
        while !loaders.iter().all(|loader| loader.is_finished()) {
            session.run("VACUUM t");
        }
    });
    assert_eq!(session.number("SELECT count(*) FROM t JOIN source USING (id, v)"), 15 * 400);
    session.check_integrity("t");
}
