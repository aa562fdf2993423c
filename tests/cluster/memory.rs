//! A backend that runs short of memory.

use std::process::Command;

use harness::{Cluster, Session, succeed};

use crate::fixtures::*;

/// One of the sizes in a process's status, in bytes.
fn size_of(pid: i64, name: &str) -> i64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    1024 * line.split_whitespace().nth(1).unwrap().parse::<i64>().unwrap()
}

/// A new session that can take only so many more bytes.
fn with_headroom(cluster: &Cluster, bytes: i64) -> Session {
    let mut session = cluster.connect();
    session.run(&format!("{}; SET jit = off; TRUNCATE t", workers(4)));
    let pid = session.pid();
    let limit = format!("--data={}", size_of(pid, "VmData") + bytes);
    // Only a process of the server's own user may be sure to have the right.
    session
        .run(&format!("COPY (SELECT) TO PROGRAM 'cat > /dev/null; prlimit --pid={pid} {limit}'"));
    session
}

const INDEXED: &str = "CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent SELECT generate_series(0, 9);
    CREATE TABLE t (id int PRIMARY KEY, k int, v text); CREATE INDEX ON t (k); CREATE INDEX ON t (v)";
const MANY_ROWS: &str =
    "SELECT n, hashint4(n), md5(n::text) FROM (SELECT generate_series(1, $)) AS series (n)";

fn start(rows: u32) -> (Cluster, [String; 2]) {
    succeed(Command::new("prlimit").arg("--version"));
    let cluster = Cluster::preloaded(&[ALL, "bulkheap.index_memory = 1GB"]);
    let query = MANY_ROWS.replace('$', &rows.to_string());
    cluster.with_extension().run(&format!("{INDEXED}; COPY ({query}) TO PROGRAM 'cat > rows'"));
    (cluster, [format!("INSERT INTO t {query}"), "COPY t FROM 'rows'".to_owned()])
}

#[test]
fn a_load_merges_early_where_stock_has_enough() {
    let (cluster, loads) = start(400_000);
    for sql in loads {
        let load = with_headroom(&cluster, 20 << 20).load(&sql);
        assert_eq!((load.rows, load.batched_indexes), (400_000, 3));
    }
    cluster.connect().check_integrity("t");
}

#[test]
fn with_too_little_a_load_fails_alone() {
    let (cluster, [insert, copy]) = start(30_000);
    let mut bystander = cluster.connect();
    bystander.run("ALTER TABLE t ADD parent int DEFAULT 1 REFERENCES parent");
    let (copy, update) =
        (copy.replace(" t ", " t (id, k, v) "), format!("{insert}; UPDATE t SET k = id"));
    let mut failures = 0;
    for kilobytes in [0, 300, 700, 1200, 2000, 3500, 7000] {
        for sql in [&update, &copy] {
            let failure = with_headroom(&cluster, kilobytes << 10).outcome(sql).result.err();
            assert!(
                failure.as_ref().is_none_or(|it| it.code == "53200"),
                "{kilobytes} kB: {sql}\n{failure:?}"
            );
            failures += u32::from(failure.is_some());
            assert_eq!(
                bystander.number("SELECT count(*) FROM t"),
                if failure.is_some() { 0 } else { 30_000 }
            );
        }
    }
    assert!(failures > 0);
}

#[test]
fn a_large_value_takes_no_more_than_in_stock() {
    let cluster =
        Cluster::preloaded(&[ALL, "bulkheap.min_rows = 0", "default_toast_compression = pglz"]);
    cluster.with_extension().run(TABLE);
    let query = "SELECT n, repeat('x', n * 25000000) FROM generate_series(0, 2) AS n";
    for sql in [format!("INSERT INTO t {query}"), format!("BEGIN; CREATE TABLE made AS {query}")] {
        let [stock, ours] = ["off", "on"].map(|is_enabled| {
            let mut session = cluster.connect();
            session.run(&format!("SET bulkheap.enabled = {is_enabled}; {sql}"));
            assert_eq!(session.last_load().writer == "pages", is_enabled == "on");
            let peak = size_of(session.pid(), "VmHWM");
            session.run("ROLLBACK");
            peak
        });
        assert!(ours < stock + (8 << 20), "{ours} for {stock}: {sql}");
    }
}

#[test]
fn waiting_entries_keep_to_their_own_setting_are_counted_and_are_given_back() {
    let cluster =
        Cluster::preloaded(&[ALL, "maintenance_work_mem = 2GB", "bulkheap.index_memory = 24MB"]);
    let mut session = cluster.with_extension();
    let insert = format!("INSERT INTO t {}", MANY_ROWS.replace('$', "300000"));
    session.run(&format!("{INDEXED}; {insert} LIMIT 1000; DELETE FROM t"));
    let (pid, idle) = (session.pid(), size_of(session.pid(), "RssAnon"));
    for sql in [&insert, "UPDATE t SET k = -k, v = reverse(v)"] {
        session.run(sql);
        let load = session.last_load();
        assert!((6 << 20..24 << 20).contains(&load.peak_memory), "{load:?}");
        let kept = size_of(pid, "RssAnon").saturating_sub(idle);
        assert!(kept < 3 << 20, "{kept} bytes after {sql}");
    }
}

#[test]
fn a_value_that_takes_the_last_memory_fails_alone() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut bystander = cluster.with_extension();
    // We parse the first two. The server makes the third of many small pieces.
    for (kind, value) in [("jsonb", "[@1]"), ("int8[]", "{@1}"), ("name[]", "{@1}")] {
        bystander.run(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (v {kind})"));
        let data = (value.replace('@', "") + "\n").repeat(200)
            + &value.replace('@', &"1,".repeat(25_000))
            + "\n";
        std::fs::write(cluster.data().join("input"), data).unwrap();
        for kilobytes in [600, 1200, 1700, 2500] {
            let failure = with_headroom(&cluster, kilobytes << 10)
                .outcome("COPY t FROM 'input'")
                .result
                .err();
            assert!(failure.as_ref().is_none_or(|it| it.code == "53200"), "{kind}: {failure:?}");
            assert_eq!(
                bystander.number("SELECT count(*) FROM t"),
                if failure.is_some() { 0 } else { 201 }
            );
        }
    }
}
