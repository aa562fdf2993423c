//! Other extensions and PostgreSQL's own tools.

use harness::{Cluster, Installation, Session, succeed};

use crate::fixtures::*;

const TABLES: [&str; 3] = ["loaded", "t", "view"];

fn fill(cluster: &Cluster) -> [String; 3] {
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{MIXED}; SET default_table_access_method = bulkheap; {}",
        hash_partitions(3)
    ));
    session.load("CREATE TABLE loaded AS TABLE mixed; ALTER TABLE loaded ADD PRIMARY KEY (id)");
    session.load("INSERT INTO t TABLE mixed");
    session.load("CREATE MATERIALIZED VIEW view AS TABLE loaded");
    TABLES.map(|table| session.digest(table))
}

#[track_caller]
fn assert_whole(session: &mut Session, digests: &[String; 3]) {
    assert_eq!(&TABLES.map(|table| session.digest(table)), digests);
    let ours = "SELECT count(*) FROM pg_class JOIN pg_am AS a ON a.oid = relam WHERE amname = 'bulkheap' AND relkind <> 'p'";
    assert_eq!(session.number(ours), 5);
}

#[test]
fn statement_counts_stay_right_whichever_library_loads_first() {
    for order in
        ["bulkheap, pg_stat_statements, auto_explain", "auto_explain, pg_stat_statements, bulkheap"]
    {
        let libraries = format!("shared_preload_libraries = '{order}'");
        let cluster = Cluster::start(&[&libraries, "pg_stat_statements.track = all"]);
        let mut session = cluster.with_extension();
        session.run(&format!(
            "CREATE EXTENSION pg_stat_statements; CREATE TABLE s AS {ROWS}; {TABLE} USING bulkheap"
        ));
        session.run("SET auto_explain.log_min_duration = 0; SET auto_explain.log_analyze = on; SET auto_explain.log_level = notice");
        for (settings, load) in [
            (workers(0), "INSERT INTO t SELECT * FROM s"),
            (workers(0), "CREATE TABLE serial USING bulkheap AS SELECT * FROM s"),
            (workers(2), "CREATE TABLE parallel USING bulkheap AS SELECT * FROM s"),
        ] {
            session.run(&settings);
            let plan = session.outcome(load).notices.concat();
            assert!(
                plan.contains("Seq Scan on s")
                    && (plan.contains("rows=5000") || plan.contains("Rows Written")),
                "{plan}"
            );
            assert!(session.last_load().pages > 0);
            let counted = format!(
                "SELECT calls, rows, wal_records > 20 FROM pg_stat_statements WHERE toplevel AND query = '{load}'"
            );
            assert_eq!(session.text(&counted), "1|5000|t");
        }
        let ours = "SELECT count(*) FROM pg_stat_statements WHERE query = 'SELECT bulkheap.load()'";
        assert_eq!(session.number(ours), 0, "the event trigger has run a query");
    }
}

#[test]
fn dumps_and_base_backups_carry_tables_whole() {
    let cluster = Cluster::start(&[]);
    let digests = fill(&cluster);
    cluster.connect().run("CREATE DATABASE plain");
    cluster.connect().run("CREATE DATABASE parallel");
    succeed(cluster.tool("pg_dump").args(["--file=dump.sql", "postgres"]));
    succeed(cluster.tool("psql").args([
        "--no-psqlrc",
        "--set=ON_ERROR_STOP=1",
        "--file=dump.sql",
        "plain",
    ]));
    succeed(cluster.tool("pg_dump").args([
        "--format=directory",
        "--jobs=2",
        "--no-sync",
        "--file=dump",
        "postgres",
    ]));
    succeed(cluster.tool("pg_restore").args([
        "--jobs=2",
        "--exit-on-error",
        "--dbname=parallel",
        "dump",
    ]));
    for database in ["plain", "parallel"] {
        let mut session = cluster.connect_to(database);
        assert_whole(&mut session, &digests);
        TABLES.iter().for_each(|table| session.check_integrity(table));
    }
    assert_whole(&mut cluster.standby().connect(), &digests);
}

/// From the server of `OLD_PG_CONFIG`, or else from this version to itself.
#[test]
fn pg_upgrade_carries_tables_whole() {
    let old_installation = match std::env::var_os("OLD_PG_CONFIG") {
        Some(pg_config) => Box::leak(Box::new(Installation::new(pg_config))),
        None => Installation::current(),
    };
    let mut old = Cluster::create(old_installation, &[]);
    old.resume();
    let digests = fill(&old);
    old.stop();
    let mut new = Cluster::create(Installation::current(), &[]);
    succeed(
        new.tool("pg_upgrade")
            .env_remove("PGPORT")
            .args(["--old-bindir", &old_installation.config("--bindir"), "--new-options=-F"])
            .args([
                "--old-datadir".as_ref(),
                old.data().as_path(),
                "--new-datadir".as_ref(),
                new.data().as_path(),
            ]),
    );
    new.resume();
    let mut session = new.connect();
    assert_whole(&mut session, &digests);
    session.load("INSERT INTO loaded SELECT -id, v FROM mixed");
    session.check_integrity("loaded");
}
