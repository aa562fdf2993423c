//! The views and the settings.

use std::thread::scope;

use harness::Cluster;

use crate::fixtures::*;

#[test]
fn progress_shows_a_running_load_to_those_who_may_see_it() {
    let cluster = Cluster::preloaded(&[]);
    let (mut watcher, mut loader) = (cluster.with_extension(), cluster.connect());
    watcher.run(&format!(
        "CREATE ROLE alice; CREATE ROLE monitor IN ROLE pg_read_all_stats; {TABLE} USING bulkheap;
         CREATE TABLE s AS SELECT generate_series(1, 200000) AS id; ANALYZE s"
    ));
    let (pid, rows) =
        (loader.pid(), "SELECT id, CASE id WHEN 190000 THEN pg_sleep(40)::text END AS v FROM s");
    let shown = "SELECT pid, usename, table_name, command, phase, rows > 50000, bytes > 1000000, estimated_rows, workers FROM bulkheap.progress";
    for (load, expected) in [
        (format!("INSERT INTO t {rows}"), "t|INSERT|loading|t|t|200000|0"),
        (
            format!("{}; {GATHER}; CREATE TABLE \"New\" USING bulkheap AS {rows}", workers(2)),
            "New|CREATE TABLE AS|loading|t|t|200000|2",
        ),
    ] {
        scope(|threads| {
            threads.spawn(|| loader.failure(&load));
            let expected = format!("{pid}|postgres|{expected}");
            watcher.wait_for("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')");
            harness::wait_until(&expected, || {
                watcher.text(&format!("SET LOCAL ROLE monitor; {shown}")) == expected
            });
            let hidden = watcher.text(&format!("SET LOCAL ROLE alice; {shown}"));
            watcher.run(&format!("SELECT pg_cancel_backend({pid})"));
            assert_eq!(hidden, format!("{pid}|postgres{}", "|NULL".repeat(7)));
        });
        assert_eq!(watcher.text(shown), "");
    }
}

#[test]
fn totals_count_loads_by_role_and_reason_until_they_are_reset() {
    let cluster = Cluster::preloaded(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!("CREATE ROLE alice; {TABLE} USING bulkheap; GRANT ALL ON t TO alice; {LOAD}; {LOAD}; {LOAD} RETURNING xmax"));
    session.failure("INSERT INTO t SELECT 1 / generate_series(5000, 0, -1)");
    let totals = "SELECT usename, reason, loads, rows FROM bulkheap.stats ORDER BY usename, reason";
    assert_eq!(
        session.run(&format!("SET SESSION AUTHORIZATION alice; {LOAD}; {totals}")),
        ["alice|NULL|1|5000"]
    );
    assert_eq!(session.failure("SELECT bulkheap.reset_stats()").code, "42501");
    assert_eq!(
        cluster.connect().run(totals),
        [
            "alice|NULL|1|5000",
            "postgres|the statement has RETURNING|1|5000",
            "postgres|NULL|2|10000"
        ]
    );
    cluster.connect().run("SELECT bulkheap.reset_stats()");
    assert_eq!(cluster.connect().text(totals), "");
}

#[test]
fn totals_have_their_database_their_start_and_single_rows() {
    let cluster = Cluster::preloaded(&[ALL]);
    let mut session = cluster.with_extension();
    session.run("CREATE DATABASE other");
    let since = session.text("SELECT now() FROM bulkheap.reset_stats()");
    cluster.connect_to("other").run(&format!(
        "{TABLE}; INSERT INTO t VALUES (1); INSERT INTO t VALUES (2); UPDATE t SET v = '' WHERE id = 1;
         DELETE FROM t WHERE id = 2; DELETE FROM t WHERE id = 2"
    ));
    session.run(&format!("{TABLE}; INSERT INTO t VALUES (1), (2)"));
    assert_eq!(
        session.run(&format!("SELECT datname, reason, loads, rows, stats_reset BETWEEN '{since}' AND now() FROM bulkheap.stats ORDER BY 1")),
        ["other|the statement wrote a single row|4|4|t", "postgres|no more rows than bulkheap.min_rows|1|2|t"]
    );
    session.run("DROP DATABASE other (FORCE)");
    assert_eq!(session.text("SELECT datname FROM bulkheap.stats"), "postgres");
    session.run("ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (1), (2); ALTER SCHEMA public RENAME TO s; INSERT INTO s.u TABLE s.u");
    assert_eq!(session.text("SELECT schema_name, table_name FROM bulkheap.last_load"), "s|u");
}

#[test]
fn the_status_says_what_is_covered_and_its_advice_leads_to_all() {
    let mut cluster = Cluster::start(&[ALL]);
    cluster.with_extension();
    let status = "SELECT loaded_by, covered_tables, sql_is_current, advice FROM bulkheap.status";
    for (setting, expected) in [
        (
            "",
            "a statement|all, but only in connections that have loaded the library|t|Add bulkheap to shared_",
        ),
        (
            "session_preload_libraries = bulkheap",
            "session_preload_libraries|all|t|Add bulkheap to shared_",
        ),
        ("shared_preload_libraries = bulkheap", "shared_preload_libraries|all|t|NULL"),
    ] {
        cluster.stop();
        cluster.configure(&[setting]);
        cluster.resume();
        let status = cluster.connect().text(status);
        assert!(status.starts_with(expected), "{status}");
    }
    for (change, expected) in [
        ("SET bulkheap.tables = bulkheap", "|those USING bulkheap|t|Set bulkheap.tables to 'all'"),
        ("SET bulkheap.enabled = off", "|none|t|Set bulkheap.enabled to on"),
        (
            "UPDATE pg_extension SET extversion = '0.2.0' WHERE extname = 'bulkheap'",
            "|f|Run ALTER EXTENSION",
        ),
    ] {
        let status = cluster.connect().text(&format!("{change}; {status}"));
        assert!(status.contains(expected), "{status}");
    }
}

#[test]
fn bad_use_gets_a_clear_error() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    for sql in [
        "TABLE bulkheap.history",
        "TABLE bulkheap.progress",
        "TABLE bulkheap.stats",
        "SELECT bulkheap.reset_stats()",
    ] {
        assert!(session.failure(sql).hint.unwrap().contains("shared_preload_libraries"));
    }
    for setting in [
        "writer = fast",
        "tables = some_",
        "min_rows = -1",
        "log_min_rows = -2",
        "freeze_rows = maybe",
        "buffer_size = '1kB'",
        "on_commit_threshold = -2",
    ] {
        assert_eq!(session.failure(&format!("SET bulkheap.{setting}")).code, "22023");
    }
}

#[test]
fn names_keep_the_databases_encoding() {
    let cluster = Cluster::start(&[]);
    cluster.connect().run("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'");
    let mut session = cluster.connect_to("latin");
    session.run("CREATE EXTENSION bulkheap; CREATE VIEW \"vü\" AS SELECT");
    assert_eq!(
        session.load(&format!("CREATE TABLE \"café \"\"x\"\"\" USING bulkheap AS {ROWS}")).table,
        "café \"x\""
    );
    assert!(session.failure("SELECT bulkheap.adopt('\"vü\"')").message.contains("vü"));
}
