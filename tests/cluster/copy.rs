//! COPY FROM in our own loop: tables of every kind, options, errors and limits.

use harness::{Cluster, LastLoad, Twin, Way, each_way};

use crate::fixtures::*;

const COPY: &str = "COPY t (id, v) FROM STDIN";
/// A program runs in the data directory.
const PAUSE: &str = "until [ -e go ]; do sleep 0.02; done";

/// Runs a COPY that we must parse and batch.
#[track_caller]
fn load(twin: &mut Twin, sql: &str, data: &str) -> LastLoad {
    let rows = twin.copy(sql, data.as_bytes()).unwrap();
    let load = twin.was_batched();
    assert!(load.command == "COPY" && load.rows == rows as i64 && load.parsed_rows > 0, "{load:?}");
    twin.same_rows("t");
    load
}

#[test]
fn every_format_gets_the_pages_of_heap() {
    let cluster = Cluster::start(&[]);
    for (way, parses) in [(Way::USING, true), (Way::ALL, true), (Way::USING, false)] {
        let twin = &mut Twin::new(&cluster, way);
        twin.ours.run(&format!("SET bulkheap.copy = {parses}"));
        twin.run(&format!("{MIXED}; CREATE TABLE t (LIKE mixed); CREATE EXTENSION pg_visibility"));
        for (format, options) in [("text", ""), ("csv", ""), ("binary", ""), ("text", ", FREEZE")] {
            let data = twin.stock.copy_out(&format!("COPY mixed TO STDOUT (FORMAT {format})"));
            twin.run("BEGIN; TRUNCATE t");
            assert_eq!(
                twin.copy(&format!("COPY t FROM STDIN (FORMAT {format}{options})"), &data),
                Ok(6000)
            );
            let load = twin.was_batched();
            assert!(load.rows == 6000 && (load.parsed_rows > 5900) == parses, "{load:?}");
            twin.run("COMMIT; SELECT count(*) FROM pg_visibility_map('t') WHERE all_frozen; SELECT pg_check_frozen('t')");
            twin.same_pages("t");
        }
    }
}

#[test]
fn columns_of_every_kind_stay_fast() {
    each_way(|twin| {
        twin.run(
            "CREATE DOMAIN short AS text NOT NULL CHECK (length(VALUE) < 9); CREATE TYPE mood AS ENUM ('up');
             CREATE TABLE t (gone int, n bigint GENERATED ALWAYS AS IDENTITY, id int NOT NULL CHECK (id > 0),
                 v short, twice int GENERATED ALWAYS AS (id * 2) STORED, day date DEFAULT current_date,
                 body jsonb, tags int[], mood mood DEFAULT 'up', nothing text);
             ALTER TABLE t DROP gone",
        );
        load(twin, COPY, &lines(3000));
        let rows: String =
            (1..3000).map(|n| format!("\"{{\"\"a\"\": {n}}}\",\"{{1,{n}}}\",v,{n}\n")).collect();
        let filtered = load(
            twin,
            "COPY t (body, tags, v, id) FROM STDIN CSV WHERE id % 3 > 0 AND tableoid > 0",
            &rows,
        );
        assert_eq!(filtered.rows, 2000);
        for bad in ["1\t\\N", "1\tmuch too long"] {
            twin.copy(COPY, format!("{}{bad}\n", lines(99)).as_bytes()).unwrap_err();
        }
        twin.run("SELECT last_value FROM t_n_seq");
    });
}

#[test]
fn newer_options_keep_their_meaning() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run("CREATE TABLE t (id serial, v varchar(5) DEFAULT 'none', w int)");
    let line = |n: u32| {
        format!(
            "{}\t{}\t{}\n",
            ["D", "7"][n as usize % 2],
            ["D", "v", "too long"][n as usize % 3],
            n
        )
    };
    let (spoiled, good): (String, String) =
        ((1..=3000).map(line).collect(), (1..=3000).filter(|n| n % 3 < 2).map(line).collect());
    for (since, options, data, is_valid) in [
        (15, "HEADER MATCH", format!("id\tv\tw\n{}", good.replace('D', "1")), true),
        (15, "HEADER MATCH", format!("id\tw\tv\n{good}"), false),
        (16, "DEFAULT 'D'", good.clone(), true),
        (16, "DEFAULT 'D'", format!("{good}1\tv\tD\n"), false),
        (17, "DEFAULT 'D', ON_ERROR ignore", spoiled.clone(), true),
        (17, "DEFAULT 'D', ON_ERROR ignore, LOG_VERBOSITY verbose", format!("{spoiled}1\n"), false),
        (16, "DEFAULT 'D'", format!("{good}x\tv\tD\n"), false),
        (17, "DEFAULT 'D', ON_ERROR ignore", format!("{spoiled}\\N\tv\t1\n"), false),
        (18, "DEFAULT 'D', ON_ERROR ignore, REJECT_LIMIT 1000", spoiled.clone(), true),
        (18, "DEFAULT 'D', ON_ERROR ignore, REJECT_LIMIT 999", spoiled.clone(), false),
    ] {
        let sql = format!("COPY t FROM STDIN ({options})");
        if twin.stock.major_version() < since {
            continue;
        } else if is_valid {
            assert_eq!(load(twin, &sql, &data).rows, 2000);
        } else {
            twin.copy(&sql, data.as_bytes()).unwrap_err();
        }
        twin.run("SELECT last_value FROM t_id_seq");
    }
}

#[test]
fn an_error_names_stocks_line_however_late_it_is_found() {
    let cluster = Cluster::start(&[]);
    let incompressible: String =
        (0..400u64).map(|n| format!("{:x}", n.wrapping_mul(0x9E37_79B9_7F4A_7C15))).collect();
    let rules = "ALTER TABLE t ADD PRIMARY KEY (id), ADD CHECK (id > 0); CREATE INDEX ON t (v);
        CREATE INDEX ON t ((1 / (id - 7777)));
        CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW WHEN (1 / (NEW.id - 8888) = 9) EXECUTE FUNCTION announce()";
    // With a volatile default the server inserts each row at once, and shows the line's text.
    let volatile = "ALTER TABLE t ADD r float DEFAULT random() * 0";
    for table in [TABLE.to_owned(), hash_partitions(3)] {
        for (default, batches_indexes) in
            [("", true), ("", false), (volatile, true), (volatile, false)]
        {
            let twin = &mut Twin::new(&cluster, Way::USING);
            twin.run(&format!("{ANNOUNCE}; {table}; {rules}; {default}"));
            twin.ours.run(&format!("SET bulkheap.batch_indexes = {batches_indexes}"));
            let long = format!("7000\t{incompressible}");
            for bad in [
                "17\tduplicate",
                "x\tsyntax",
                "0\tcheck",
                "\\N\tnull",
                "1",
                "7777\tindex",
                "8888\twhen",
                &long,
            ] {
                let data = format!("{}{bad}\n{}", lines(4321), &lines(6000)[lines(5000).len()..]);
                let failure = twin.copy(COPY, data.as_bytes()).unwrap_err();
                assert!(failure.context.unwrap().contains("line 4322"));
                assert_eq!(twin.run("SELECT count(*) FROM t; TRUNCATE t"), ["0"]);
            }
            assert_eq!(load(twin, COPY, &lines(5000)).batched_indexes > 0, batches_indexes);
        }
    }
}

#[test]
fn foreign_keys_are_batched() {
    each_way(|twin| {
        twin.run(&format!(
            "CREATE TABLE parent AS SELECT generate_series(1, 3000) AS id; ALTER TABLE parent ADD PRIMARY KEY (id);
             {TABLE}; ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES parent"
        ));
        assert_eq!(twin.copy(COPY, lines(3001).as_bytes()).unwrap_err().code, "23503");
        assert_eq!(load(twin, COPY, &lines(3000)).batched_foreign_keys, 1);
    });
}

#[test]
fn triggers_fire_in_stocks_order() {
    let cluster = Cluster::start(&[]);
    let row_trigger = "CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION announce()";
    let transition = "CREATE FUNCTION sum_up() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE NOTICE ''%'', (SELECT md5(string_agg(v, chr(9))) FROM added); RETURN NULL; END';
        CREATE TRIGGER s AFTER INSERT ON t REFERENCING NEW TABLE AS added EXECUTE FUNCTION sum_up()";
    for setup in [
        format!("{TABLE}; {transition}"),
        hash_partitions(3),
        hash_partitions(50),
        format!(
            "{}; ALTER TABLE t ADD PRIMARY KEY (id), ADD r float DEFAULT random() * 0",
            hash_partitions(3)
        ),
    ] {
        let twin = &mut Twin::new(&cluster, Way::ALL);
        twin.run(&format!("{ANNOUNCE}; {setup}; {row_trigger}"));
        let wide: String =
            (4001..7000).map(|n| format!("{n}\t{}\n", "w".repeat(n % 300))).collect();
        load(twin, COPY, &(lines(4000) + &wide));
    }
}

#[test]
fn partitions_that_appear_during_a_copy_get_their_rows() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let mut watcher = cluster.with_extension();
    watcher.run(&format!(
        "CREATE TABLE t (id int, v text) PARTITION BY RANGE (id); CREATE TABLE early PARTITION OF t DEFAULT;
         CREATE TABLE late PARTITION OF t FOR VALUES FROM (30000) TO (30004) PARTITION BY LIST (id);
         CREATE TABLE local (v text, id int CHECK (id > 0)); CREATE TABLE remote (LIKE t);
         CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN NEW.v = (SELECT count(*) FROM early); RETURN CASE WHEN NEW.id % 2 = 0 THEN NEW END; END';
         CREATE TRIGGER b BEFORE INSERT ON local FOR EACH ROW EXECUTE FUNCTION look();
         {}; CREATE FOREIGN TABLE far (id int, v text) SERVER self OPTIONS (table_name 'remote')",
        loopback(&cluster)
    ));
    let mut session = cluster.connect();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            session.run(&format!("COPY t (id) FROM PROGRAM 'seq 29999; {PAUSE}; seq 30000 40000'"))
        });
        watcher.wait_for("SELECT bool_or(rows > 0) FROM bulkheap.progress");
        watcher.run(
            "ALTER TABLE late ATTACH PARTITION local FOR VALUES IN (30000, 30001);
             ALTER TABLE late ATTACH PARTITION far FOR VALUES IN (30002, 30003)",
        );
        std::fs::write(cluster.data().join("go"), "").unwrap();
    });
    let load = session.last_load();
    assert!(load.rows == 39_999 && load.pages > 0, "{load:?}");
    assert_eq!(
        session.run("TABLE local; TABLE remote"),
        ["29999|30000", "30002|NULL", "30003|NULL"]
    );
    assert_eq!(session.number("SELECT count(DISTINCT id) FROM early"), 39_996);
}

#[test]
fn a_trigger_cannot_truncate_a_partition_that_took_rows() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{}; CREATE FUNCTION empty() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN TRUNCATE t_1; RETURN NULL; END'",
        hash_partitions(3)
    ));
    load(twin, COPY, &lines(3000));
    twin.run("CREATE TRIGGER a AFTER INSERT ON t EXECUTE FUNCTION empty()");
    assert_eq!(twin.copy(COPY, lines(3000).as_bytes()).unwrap_err().code, "55006");
    assert_eq!(twin.copy(&format!("{COPY} WHERE ctid = '(0,0)'"), lines(3000).as_bytes()), Ok(0));
}

#[test]
fn what_cannot_be_fast_says_why() {
    let cluster = Cluster::start(&[]);
    let trigger = |when: &str| format!("CREATE TRIGGER a {when} EXECUTE FUNCTION announce()");
    let stable =
        "ALTER FUNCTION rows_so_far STABLE; ALTER TABLE t ADD seen int DEFAULT rows_so_far()";
    let partitioned = |then: &str| format!("DROP TABLE t; {}; {then}", hash_partitions(3));
    let foreign = "DROP TABLE t; CREATE TABLE t (id int, v text) PARTITION BY LIST (id);
        CREATE TABLE rest PARTITION OF t DEFAULT; CREATE EXTENSION file_fdw; CREATE SERVER s FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE far PARTITION OF t FOR VALUES IN (0) SERVER s OPTIONS (program 'true')";
    for (setup, reason) in [
        (trigger("BEFORE INSERT ON t"), "BEFORE STATEMENT trigger"),
        ("ALTER TABLE t ADD seen int DEFAULT rows_so_far()".into(), "subtransaction"),
        ("ALTER TABLE t ADD CHECK (rows_so_far() >= 0)".into(), "volatile function"),
        (stable.into(), "batches from ours: rows_so_far"),
        ("ALTER TABLE t ADD CHECK (pg_column_size(v) > 5)".into(), "pg_column_size"),
        (foreign.into(), "foreign"),
        (partitioned("ALTER TABLE t_1 ADD CHECK (pg_column_size(v) < 7)"), "pg_column_size"),
        (
            partitioned(&trigger("AFTER INSERT ON t_1 FOR EACH ROW WHEN (pg_trigger_depth() = 0)")),
            "WHEN",
        ),
        (partitioned(&trigger("BEFORE INSERT ON t_1 FOR EACH ROW")), "BEFORE ROW"),
        ("SET bulkheap.copy = off".into(), "bulkheap.copy is off"),
        ("SET bulkheap.min_rows = 2500".into(), "min_rows"),
    ] {
        let twin = &mut Twin::new(&cluster, Way::ALL);
        twin.run(&format!("{ANNOUNCE}; {ROWS_SO_FAR}; {TABLE}; {setup}"));
        twin.copy(COPY, lines(2500).as_bytes()).unwrap();
        let load = twin.ours.last_load();
        assert!(
            load.table == "t"
                && load.rows == 2500
                && load.pages == 0
                && load.reason.contains(reason),
            "{load:?}"
        );
        twin.same_rows("t");
    }
}

#[test]
fn the_servers_own_checks_come_first() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("{TABLE}; GRANT INSERT (id) ON t TO alice"));
    for (setup, sql, code) in [
        ("SET ROLE alice", "COPY t FROM PROGRAM 'seq 100'", "42501"),
        ("SET ROLE alice", COPY, "42501"),
        (
            "ALTER TABLE t ENABLE ROW LEVEL SECURITY; SET ROLE alice",
            "COPY t (id) FROM STDIN",
            "0A000",
        ),
        ("SET TRANSACTION READ ONLY", COPY, "25006"),
        ("", "COPY t (id) FROM PROGRAM 'seq 100' (FREEZE)", "55000"),
        ("", "COPY t FROM '/nothing'", "58P01"),
        ("", "COPY t (id) FROM PROGRAM 'seq 1000; exit 3'", "38000"),
    ] {
        twin.run(&format!("BEGIN; {setup}"));
        twin.fails(sql, code);
        twin.run("ROLLBACK");
    }
    // A program may be cut short after an end marker.
    twin.load("COPY t (id) FROM PROGRAM $$seq 1000; printf '\\\\.\\n'; exec seq 100000000$$");
    twin.load("DO 'DECLARE n int; BEGIN COPY t (id) FROM PROGRAM ''seq 1000''; GET DIAGNOSTICS n = ROW_COUNT; RAISE NOTICE ''%'', n; END'");
    twin.same_rows("t");
}

#[test]
fn the_servers_progress_view_keeps_counting() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'"]);
    let mut watcher = cluster.with_extension();
    watcher.run(TABLE);
    let mut session = cluster.connect();
    std::thread::scope(|threads| {
        // Three whole buffers.
        threads.spawn(|| {
            session.run(&format!(
                "COPY t (id) FROM PROGRAM 'seq -f %07.0f 24576; {PAUSE}' WHERE id % 3 > 0"
            ))
        });
        watcher.wait_for(
            "SELECT (relid::regclass::text, bytes_processed, tuples_processed, tuples_excluded, rows)
                 = ('t', 196608, 16384, 8192, 16384)
             FROM pg_stat_progress_copy JOIN bulkheap.progress USING (pid)",
        );
        std::fs::write(cluster.data().join("go"), "").unwrap();
    });
    assert_eq!(session.last_load().rows, 16_384);
}

#[test]
fn memory_does_not_grow_with_the_input() {
    let cluster = Cluster::start(&["bulkheap.index_memory = 4MB"]);
    cluster
        .with_extension()
        .run("CREATE TABLE t (id int PRIMARY KEY, v jsonb, r float DEFAULT random())");
    let peak = |settings: &str, program: &str| {
        let mut session = cluster.connect();
        session.run(&format!("TRUNCATE t; {settings}"));
        let outcome = session.outcome(&format!("COPY t (id, v) FROM PROGRAM $${program}$$ CSV"));
        let status = std::fs::read_to_string(format!("/proc/{}/status", session.pid())).unwrap();
        let kilobytes = |name: &str| -> i64 {
            status.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        (outcome, kilobytes("VmPeak:"))
    };
    let (ours, off) = (Way::ALL.settings(), "LOAD 'bulkheap'");
    let [small, large] =
        [50_000, 500_000].map(|rows| peak(&ours, &format!("seq -f '%.0f,[1]' {rows}")));
    // Only the larger fills its index memory.
    assert!(large.0.result.is_ok() && large.1 < small.1 + 4096, "{small:?} {large:?}");

    let unclosed = "seq -f '%.0f,1' 1000; echo '0,\"'; seq 5000000";
    let (stock, ours) = (peak(off, unclosed), peak(&ours, unclosed));
    assert!(
        stock.0.result.is_err() && stock.0 == ours.0 && ours.1 < stock.1 + 3000,
        "{stock:?} {ours:?}"
    );
}

#[test]
fn the_server_reads_a_stretch_in_which_most_rows_are_skipped() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    if twin.ours.major_version() < 17 {
        return;
    }
    twin.run(TABLE);
    let line = |n| {
        if (2000..6000).contains(&n) && n % 4 > 0 {
            format!("x{n}\tbad\n")
        } else {
            format!("{n}\tgood\n")
        }
    };
    let text: String = (0..8000).map(line).collect();
    assert_eq!(twin.copy("COPY t FROM STDIN (ON_ERROR ignore)", text.as_bytes()), Ok(5000));
    let load = twin.was_batched();
    assert!((3800..4100).contains(&load.parsed_rows), "{load:?}");
    twin.same_rows("t");
}
