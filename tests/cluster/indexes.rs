//! B-tree entries that are sorted and merged in.

use harness::{Cluster, LastLoad, Twin, Way};

use crate::fixtures::*;

const WIDE: &str =
    "CREATE TABLE t (id int8, small int2, random int, day date, at timestamptz, flag bool,
    key uuid, price numeric, name text, sparse int)";

fn load_wide(from: u32, to: u32) -> String {
    format!(
        "INSERT INTO t SELECT n, n % 700 - 350, hashint4(n), date '1999-06-01' + abs(hashint4(n)) % 400,
            timestamptz '1999-12-31' + n * interval '7 seconds', n % 3 = 0, md5(n::text)::uuid,
            round(abs(hashint4(n)) % 900 / 10.0, n % 3 + 1), left(md5(n::text), 1 + n % 30) || repeat('X', n % 2),
            CASE WHEN n % 4 = 0 THEN n END
         FROM generate_series({from}, {to}) AS n"
    )
}

pub fn twin_of(cluster: &Cluster) -> Twin {
    let mut twin = Twin::new(cluster, Way::ALL);
    twin.run(NOISE);
    twin
}

#[track_caller]
pub fn merges(twin: &mut Twin, sql: &str, indexes: i32) -> LastLoad {
    twin.run(sql);
    let load = twin.ours.last_load();
    assert_eq!(load.batched_indexes, indexes, "{load:?}");
    load
}

#[test]
fn every_kind_of_key_is_merged_and_stays_as_small() {
    let cluster = Cluster::start(&[]);
    let mut twin = twin_of(&cluster);
    let mut indexes = vec![
        "UNIQUE INDEX ON t (id)",
        "UNIQUE INDEX ON t (key DESC)",
        "UNIQUE INDEX ON t (sparse NULLS FIRST)",
        "UNIQUE INDEX ON t (at) INCLUDE (name, sparse)",
        "UNIQUE INDEX ON t (name COLLATE \"POSIX\" DESC, id)",
        "INDEX ON t (random) WITH (fillfactor = 50)",
        "INDEX ON t (flag)",
        "INDEX ON t (day) WITH (deduplicate_items = off)",
        "INDEX ON t (small DESC NULLS LAST, sparse DESC, flag, key)",
        "INDEX ON t (key, id, at)",
        "INDEX ON t (price)",
        "INDEX ON t (left(name, 1))",
        "INDEX ON t (name text_pattern_ops) WHERE flag",
        "INDEX ON t (day, (id % 5)) WHERE sparse IS NULL",
    ];
    let caseless = "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)";
    if twin.same(caseless).result.is_ok() {
        indexes.push("INDEX ON t (name COLLATE caseless)");
    }
    twin.run(WIDE);
    indexes.iter().for_each(|index| drop(twin.run(&format!("CREATE {index}"))));
    let count = indexes.len() as i32;
    assert_eq!(merges(&mut twin, &load_wide(1, 20_000), count).index_reason, "");
    merges(&mut twin, &load_wide(20_001, 20_400), count);
    twin.run("SET bulkheap.index_memory = '1MB'");
    merges(&mut twin, &load_wide(30_001, 50_000), count);
    twin.same_rows("t");
    twin.about_as_small("SELECT pg_indexes_size('t')", "three loads");

    // Dead keys, marked or not, and then TIDs that fall among the old ones.
    twin.run("DELETE FROM t WHERE id % 3 > 0 OR id < 9000");
    twin.run("SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT sum(small) FROM t WHERE id < 3000");
    merges(&mut twin, &load_wide(1, 8999), count);
    twin.run("VACUUM t");
    merges(&mut twin, &load_wide(50_001, 80_000), count);
    twin.same_rows("t");
    twin.run(
        "SELECT md5(string_agg(id::text, ',')) FROM (SELECT id FROM t ORDER BY key DESC) AS sorted",
    );
}

#[test]
fn the_earliest_bad_row_gives_stocks_error() {
    let cluster = Cluster::start(&[]);
    let mut twin = twin_of(&cluster);
    twin.run(
        "CREATE TABLE t (id int PRIMARY KEY, name text UNIQUE, divisor int, period int4range, price numeric UNIQUE);
         CREATE INDEX ON t ((1 / divisor)); ALTER TABLE t ADD EXCLUDE USING gist (period WITH &&);
         CREATE VIEW checked AS SELECT * FROM t WHERE divisor < 9 WITH CHECK OPTION",
    );
    let row = |n: &str| format!("hashint4({n}), md5({n}::text), 1, int4range({n}, {n} + 1), {n}");
    let rows =
        |from: u32, to: u32| format!("SELECT {} FROM generate_series({from}, {to}) AS n", row("n"));
    let load = merges(&mut twin, &format!("INSERT INTO t {}", rows(1, 3000)), 4);
    assert!(load.index_reason.contains("constraint: t_period_excl"), "{load:?}");
    for (bad, code) in [
        (rows(1, 500), "23505"),
        (format!("SELECT {}", row("7")), "23505"),
        (format!("SELECT {}", row("4900")), "23505"),
        ("SELECT 0, md5('4800'), 0, '[1,9)', 7.00".to_owned(), "23505"),
        ("SELECT 0, '', 1, '[1,9)', 4800.00".to_owned(), "23505"),
        ("SELECT hashint4(9), noise(1, 9000), 9, NULL, 0".to_owned(), "23505"),
        ("SELECT 0, noise(1, 9000), 0, NULL, 0".to_owned(), "54000"),
        ("SELECT 0, '', 0, '[1,9)', 0".to_owned(), "22012"),
        ("SELECT 0, '', 9, '[1,9)', 0".to_owned(), "23P01"),
        ("SELECT 0, '', 9, NULL, 0".to_owned(), "44000"),
    ] {
        twin.fails(
            &format!(
                "INSERT INTO checked {} UNION ALL {bad} UNION ALL {}",
                rows(3001, 5000),
                rows(5001, 5500)
            ),
            code,
        );
    }
    // The message has the row's TID, so both tables start empty.
    twin.run("CREATE TABLE long (v text); CREATE INDEX ON long (v)");
    twin.fails("INSERT INTO long SELECT noise(n, CASE n WHEN 90 THEN 3000 ELSE 9 END) FROM generate_series(1, 200) AS n", "54000");
    twin.same_rows("t");
}

#[test]
fn nulls_are_duplicates_only_if_not_distinct() {
    let cluster = Cluster::start(&[]);
    let mut twin = twin_of(&cluster);
    for kind in ["int", "numeric"] {
        let load =
            "INSERT INTO t SELECT n / 2, nullif(n % 2, 1) FROM generate_series(1, 3000) AS n";
        let again = format!("{load} UNION ALL SELECT 1400, NULL");
        twin.run(&format!("CREATE TABLE t (a int, b {kind}, UNIQUE (a, b))"));
        merges(&mut twin, &again, 1);
        twin.same_rows("t");
        if twin.ours.major_version() >= 15 {
            twin.run("TRUNCATE t; ALTER TABLE t ADD UNIQUE NULLS NOT DISTINCT (b, a)");
            twin.fails(&again, "23505");
            merges(&mut twin, load, 2);
        }
        twin.run("DROP TABLE t");
    }
}

#[test]
fn an_early_duplicate_ends_the_load_early() {
    let cluster = Cluster::start(&[]);
    let mut twin = twin_of(&cluster);
    twin.run("CREATE TABLE t (id int8 PRIMARY KEY); CREATE SEQUENCE drawn");
    twin.fails("INSERT INTO t SELECT nextval('drawn') % 3000 FROM (SELECT generate_series(1, 1e9::int)) AS n", "23505");
    assert!((3002..=8 * 3001).contains(&twin.ours.number("SELECT last_value FROM drawn")));
}

#[test]
fn other_indexes_keep_stocks_path_and_say_why() {
    let cluster = Cluster::start(&[]);
    let mut twin = twin_of(&cluster);
    twin.run(&format!(
        "{ANNOUNCE}; CREATE FUNCTION compare(int, int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT btint4cmp($1, $2)';
         CREATE OPERATOR CLASS slow FOR TYPE int USING btree AS OPERATOR 1 <, OPERATOR 2 <=, OPERATOR 3 =,
             OPERATOR 4 >=, OPERATOR 5 >, FUNCTION 1 compare(int, int)"
    ));
    for (other, reason) in [
        ("CREATE INDEX other ON t USING hash (v)", "not a B-tree"),
        ("CREATE INDEX other ON t USING gist (point(id, 0))", "not a B-tree"),
        ("ALTER TABLE t ADD CONSTRAINT other UNIQUE (v) DEFERRABLE", "deferrable"),
        ("CREATE INDEX other ON t (id slow)", "not in C"),
    ] {
        twin.run(&format!(
            "{TABLE}; ALTER TABLE t ADD PRIMARY KEY (id); {other};
             CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (new.id % 500 = 0) EXECUTE FUNCTION announce()"
        ));
        let load = merges(&mut twin, LOAD, 1);
        assert!(
            load.index_reason.contains(reason) && load.index_reason.contains(": other"),
            "{load:?}"
        );
        twin.run(
            "SET enable_seqscan = off; SELECT id FROM t WHERE v = 'v77'; RESET enable_seqscan",
        );
        twin.run("SET enable_seqscan = off; SELECT v FROM t WHERE point(id, 0) ~= '(4321, 0)'; RESET enable_seqscan");
        twin.same("INSERT INTO t SELECT -n, 'w' || n % 999 FROM generate_series(1, 1000) AS n");
        twin.same_rows("t");
        twin.run("DROP TABLE t");
    }
    twin.run(&format!("{TABLE}; CREATE INDEX ON t (id)"));
    twin.ours.run("SET bulkheap.batch_indexes = off");
    assert_eq!(merges(&mut twin, LOAD, 0).index_reason, "bulkheap.batch_indexes is off");
}

#[test]
fn each_partition_has_its_own_merges() {
    let cluster = Cluster::start(&[]);
    for way in Way::EVERY {
        let mut twin = Twin::new(&cluster, way);
        twin.run(&format!(
            "{MIXED}; {}; ALTER TABLE t ADD PRIMARY KEY (id); CREATE INDEX ON t (left(v, 40))",
            hash_partitions(7)
        ));
        merges(&mut twin, "INSERT INTO t TABLE mixed", 14);
        twin.fails("INSERT INTO t SELECT generate_series(-5000, 1)", "23505");
        twin.same_rows("t");
    }
}

#[test]
fn memory_stays_within_index_memory() {
    let cluster = Cluster::start(&["bulkheap.index_memory = 4MB"]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{}; {}; CREATE INDEX ON t (id); CREATE INDEX ON t (v); SET bulkheap.buffer_size = '256kB'",
        Way::ALL.settings(),
        hash_partitions(3)
    ));
    let load = |rows| {
        format!(
            "INSERT INTO t SELECT hashint4(n), md5(n::text) FROM (SELECT generate_series(1, {rows}) AS n) AS series"
        )
    };
    session.load(&load(3000));
    let status = format!("/proc/{}/status", session.pid());
    let kilobytes = || -> i64 {
        let status = std::fs::read_to_string(&status).unwrap();
        status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let (before, mut most) = (kilobytes(), 0);
    std::thread::scope(|threads| {
        let loader = threads.spawn(|| session.load(&load(600_000)));
        harness::wait_until("the load ends", || {
            most = most.max(kilobytes());
            loader.is_finished()
        });
    });
    println!("{} kB", most - before);
    // With a megabyte for the buffered rows and the statement itself, and one by which the
    // resident size varies from run to run.
    assert!(most - before < 6 * 1024);
}

#[test]
fn a_cancel_stops_a_merge_and_progress_shows_it() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let (mut watcher, mut session) = (cluster.with_extension(), cluster.connect());
    session.run(&format!("{TABLE}; CREATE INDEX ON t (id); CREATE INDEX ON t (v)"));
    let endless = "INSERT INTO t SELECT hashint4(n), md5(n::text) FROM (SELECT generate_series(1, 1e9::int) AS n) AS series";
    std::thread::scope(|threads| {
        let loader = threads
            .spawn(|| session.failure(&format!("SET bulkheap.index_memory = '8MB'; {endless}")));
        watcher.wait_for("SELECT bool_or(pg_cancel_backend(pid)) FROM bulkheap.progress WHERE phase = 'merging indexes'");
        assert_eq!(loader.join().unwrap().code, "57014");
    });
    assert_eq!(session.load(LOAD).batched_indexes, 2);
    session.check_integrity("t");
}

#[test]
fn an_earlier_exclusion_constraint_sees_a_bad_row_first() {
    let cluster = Cluster::start(&[]);
    let mut twin = twin_of(&cluster);
    twin.run("CREATE TABLE t (period int4range, id int, EXCLUDE USING gist (period WITH &&)); CREATE UNIQUE INDEX ON t (id)");
    twin.run("INSERT INTO t VALUES ('[1,2)', 1); UPDATE t SET period = '[2,3)'");
    let load = "INSERT INTO t SELECT int4range(n, n + 1), n FROM generate_series(100, 400) AS n";
    twin.fails(&format!("{load} UNION ALL SELECT '[2,3)', 1"), "23P01");
    merges(&mut twin, load, 0);
}

#[test]
fn keys_that_ascend_between_earlier_ones_leave_an_index_of_stocks_size() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (id int PRIMARY KEY)");
    // As the batches of a hash join give them.
    for batch in 0..16 {
        let sql = format!(
            "INSERT INTO t SELECT n FROM generate_series(1, 100000) AS n WHERE hashint4(n) & 15 = {batch}"
        );
        assert_eq!(twin.load(&sql).batched_indexes, 1);
    }
    let [stock, ours] = [&mut twin.stock, &mut twin.ours]
        .map(|session| session.number("SELECT pg_relation_size('t_pkey')"));
    assert!(ours * 100 <= stock * 115, "{ours} for {stock}");
}

#[test]
fn modest_batches_take_no_more_wal_than_stocks() {
    let cluster = Cluster::start(&["autovacuum = off", "full_page_writes = off"]);
    let mut twin = twin_of(&cluster);
    twin.run(&format!("{KEYED}; CREATE TABLE five (v int); CREATE INDEX ON five (v)"));
    for (count, sql) in [
        (100, "INSERT INTO five SELECT n % 5 FROM generate_series(1, 60) AS n"),
        (40, "UPDATE t SET k = hashint4(k + id) WHERE id % 10 = {n} % 10"),
    ] {
        let all: String = (0..count).map(|n| sql.replace("{n}", &n.to_string()) + ";").collect();
        let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|session| {
            let before = session.wal_position();
            session.run(&all);
            (session.wal_position() - before) as f64
        });
        assert!(twin.ours.last_load().batched_indexes > 0);
        assert!(ours <= stock * 1.05, "{sql}: {ours} for {stock}");
    }
}
