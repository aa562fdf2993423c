//! COPY with threads that parse ahead.

use std::thread::scope;

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

/// Text that looks like rows, documents, and local times.
const SOURCE: &str = r#"SET TimeZone = 'America/New_York';
    CREATE TABLE source AS SELECT n AS id,
        CASE n % 50 WHEN 0 THEN repeat(E'7,"x",,\n', n % 700) WHEN 1 THEN repeat(E'\\.\r\n', 3) WHEN 2 THEN NULL ELSE 'é' || n END AS v,
        CASE WHEN n % 3 = 0 THEN jsonb_build_array(n) END AS j, timestamp '2024-03-01' + n * interval '1 minute' AS at
    FROM generate_series(1, 30000) AS n"#;
const IN_PLACE: &str = "SELECT md5(string_agg(t::text, '' ORDER BY ctid)) FROM t";

fn start(cluster: &Cluster) -> Twin {
    let mut twin = Twin::new(cluster, Way::ALL);
    twin.run(&format!("{SOURCE}; {}", workers(2)));
    twin
}

#[test]
fn every_format_gives_stocks_rows_in_the_inputs_order() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster);
    for (columns, table) in [
        ("id, v", "id int NOT NULL, v text"),
        ("id, v, j, at", "n serial, at timestamptz, j jsonb, v text, id int"),
    ] {
        for (format, memory) in
            [("csv", "16MB"), ("csv, HEADER", "1MB"), ("text", "1MB"), ("binary", "2MB")]
        {
            let data = twin
                .stock
                .copy_out(&format!("COPY source ({columns}) TO STDOUT (FORMAT {format})"));
            std::fs::write(cluster.data().join("input"), &data).unwrap();
            let sql = |source| {
                format!("COPY t ({columns}) FROM {source} (FORMAT {format}) WHERE id % 9 > 0")
            };
            // Free space would otherwise take later rows, in each its own way.
            twin.run(&format!(
                "BEGIN; CREATE TABLE t ({table}); SET bulkheap.buffer_size = '{memory}'"
            ));
            let load = twin.load(&sql("'input'"));
            assert!(load.workers == 2 && load.parsed_rows > 29_000, "{load:?}");
            assert!(memory != "1MB" || load.peak_memory <= 1 << 20, "{load:?}");
            twin.copy(&sql("STDIN"), &data).unwrap();
            assert_eq!(twin.was_batched().workers, 2);
            twin.run(&format!("{IN_PLACE}; ROLLBACK"));
        }
    }
}

#[test]
fn a_table_that_only_checks_nulls_takes_runs_of_rows() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster);
    twin.run("UPDATE source SET at = NULL WHERE id % 1000 = 0; UPDATE source SET v = repeat('large', 999) WHERE id % 4001 = 0");
    let create = "CREATE TABLE t (id int NOT NULL, gone int, v text, j jsonb, at timestamptz); ALTER TABLE t DROP gone";
    for (threads, format) in [(0, "csv"), (2, "csv"), (2, "text, FREEZE"), (0, "text, FREEZE")] {
        let export = |twin: &mut Twin, id| {
            let rows = format!("SELECT {id}, v, j, at FROM source ORDER BY source.id");
            let data = twin.stock.copy_out(&format!(
                "COPY ({rows}) TO STDOUT (FORMAT {})",
                format.replace(", FREEZE", "")
            ));
            std::fs::write(cluster.data().join("input"), data).unwrap();
        };
        let sql =
            format!("BEGIN; {}; {create}; COPY t FROM 'input' (FORMAT {format})", workers(threads));
        export(twin, "id");
        assert_eq!(twin.load(&sql).workers, threads as i32);
        twin.run(&format!("{IN_PLACE}; CREATE EXTENSION pageinspect; SELECT DISTINCT t_infomask & 768 = 768 FROM heap_page_items(get_raw_page('t', 99))"));
        twin.run("ROLLBACK");
        export(twin, "nullif(id, 23456)");
        twin.fails(&sql, "23502");
        twin.run("ROLLBACK");
    }
}

#[test]
fn an_error_names_its_line() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster);
    twin.run("CREATE TABLE t (id int PRIMARY KEY CHECK (id > 0), v text, j jsonb, at timestamptz)");
    let export = |twin: &mut Twin, ids| {
        twin.stock.copy_out(&format!("COPY (SELECT * FROM source WHERE id {ids}) TO STDOUT CSV"))
    };
    let (before, after) = (export(twin, "<= 20000"), export(twin, "> 20000"));
    for bad in [
        &b"x,,,"[..],
        b"-1,,,",
        b"5,,,",
        b"40000,,{,",
        b"40000,\xff,,",
        b"40000,\0,,",
        b"40000",
        b"40000,\",,",
        b"\\.",
    ] {
        let data = [&before, bad, b"\n", &after].concat();
        std::fs::write(cluster.data().join("input"), &data).unwrap();
        // Before 18 an end marker is none of these.
        let is_refused = twin.same("COPY t FROM 'input' CSV").result.is_err();
        assert!(is_refused || bad == b"\\.");
        twin.same_rows("t");
        twin.run("TRUNCATE t");
        assert_eq!(twin.copy("COPY t FROM STDIN CSV", &data).is_err(), is_refused);
        twin.run("TRUNCATE t");
    }
}

#[test]
fn the_servers_settings_bound_them() {
    let cluster = Cluster::start(&[]);
    let twin = &mut start(&cluster);
    twin.run("CREATE TABLE t (LIKE source); COPY source TO PROGRAM 'cat > input'");
    for (setting, source, threads) in [
        ("max_parallel_workers_per_gather = 3", "'input'", 3),
        ("max_parallel_workers_per_gather = 0", "'input'", 0),
        ("max_parallel_workers = 1", "'input'", 1),
        ("min_parallel_table_scan_size = '1GB'", "'input'", 0),
        ("bulkheap.parallel = off", "'input'", 0),
        ("bulkheap.buffer_size = 64", "'input'", 0),
        ("bulkheap.parallel = on", "'input' (ENCODING latin1)", 0),
        ("bulkheap.parallel = on", "PROGRAM 'cat input'", 0),
    ] {
        let load = twin.load(&format!("SET LOCAL {setting}; COPY t FROM {source}"));
        assert_eq!(load.workers, threads, "{setting}, {source}");
    }
    twin.same_rows("t");
}

#[test]
fn they_count_against_other_loads_and_end_with_their_own() {
    let cluster =
        Cluster::start(&["session_preload_libraries = bulkheap", ALL, "max_parallel_workers = 3"]);
    let mut watcher = cluster.with_extension();
    watcher.run(&format!(
        "{SOURCE}; CREATE TABLE t (LIKE source); COPY source TO PROGRAM 'cat > input'; {}",
        workers(2)
    ));
    let stalling = "COPY t FROM 'input' WHERE id <> 9000 OR pg_sleep(40) IS NULL";
    for (stop, code) in [("cancel", "57014"), ("terminate", "57P01")] {
        let mut session = cluster.connect();
        let pid = session.pid();
        let threads_of_backend =
            || std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
        let failure = scope(|threads| {
            let load = threads.spawn(|| session.failure(&format!("{}; {stalling}", workers(2))));
            wait_until_blocked(&mut watcher, pid);
            assert_eq!(threads_of_backend(), 3);
            assert_eq!(watcher.load("BEGIN; COPY t FROM 'input'; ROLLBACK").workers, 1);
            watcher.run(&format!("SELECT pg_{stop}_backend({pid})"));
            load.join().unwrap()
        });
        // The client may see the connection close first.
        assert!(failure.code == code || (stop == "terminate" && failure.code.is_empty()));
        harness::wait_until("the threads end", || threads_of_backend() <= 1);
    }
    assert_eq!(watcher.number("SELECT count(*) FROM t"), 0);
    assert_eq!(watcher.load("BEGIN; COPY t FROM 'input'").workers, 2);
    assert_eq!(watcher.number("SELECT count(*) FROM pg_locks WHERE locktype = 'userlock'"), 0);
}
