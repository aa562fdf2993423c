//! Loads into a distributed table, on a coordinator with two workers. Each is checked too.

use harness::{Cluster, Session};

use crate::measure::{Bench, Sample, Variant};
use crate::shape::Shape;

/// The servers reach each other with the password in their environment.
const SETTINGS: &[&str] = &[
    "shared_preload_libraries = 'citus, bulkheap'",
    "bulkheap.tables = 'all'",
    "citus.node_conninfo = 'sslmode=disable'",
    "citus.local_hostname = '127.0.0.1'",
    "citus.shard_count = 8",
    "max_prepared_transactions = 100",
];

/// Each with the method that its plan names, if rows move between servers.
const LOADS: &[(&str, &str, Option<&str>)] = &[
    ("COPY", "COPY t FROM '{file}'", None),
    ("INSERT, colocated", "INSERT INTO t SELECT * FROM colocated", None),
    ("INSERT, repartitioned", "INSERT INTO t SELECT * FROM apart", Some("repartition")),
    (
        "INSERT, through the coordinator",
        "INSERT INTO t SELECT * FROM source",
        Some("pull to coordinator"),
    ),
];

pub fn run(bench: &mut Bench<'_>, shape: Shape) {
    let nodes = [(); 3].map(|()| Bench::server(bench.options, SETTINGS));
    nodes.iter().for_each(|node| drop(node.with_extension().run("CREATE EXTENSION citus")));
    let [coordinator, workers @ ..] = &nodes;
    let mut session = coordinator.connect();
    for worker in workers {
        let port = worker.connect().text("SHOW port");
        session.run(&format!("SELECT citus_add_node('127.0.0.1', {port})"));
    }
    let (rows, file) =
        (bench.options.rows, coordinator.directory().join("rows").display().to_string());
    session.run(&format!(
        "CREATE TABLE source AS SELECT {} FROM generate_series(1, {rows}) AS n; COPY source TO '{file}'",
        shape.columns()
    ));
    for (table, placement) in [("colocated", ""), ("apart", ", shard_count => 6")] {
        distribute(&mut session, table, placement);
        session.run(&format!("INSERT INTO {table} SELECT * FROM source"));
    }
    let digest = session.digest("source");

    let variants = [Variant::stock("stock", "off"), Variant::stock("bulkheap", "on")];
    for (title, load, method) in LOADS {
        bench.compare(format!("Citus, {title}"), rows, &variants, |_, variant| {
            nodes.iter().for_each(|node| prepare(node, &variant.settings));
            let session = &mut coordinator.connect();
            distribute(session, "t", "");
            session.run("ALTER TABLE t ADD PRIMARY KEY (id)");
            if !load.starts_with("COPY") {
                let plan = session.text(&format!("EXPLAIN {load}"));
                assert!(method.is_some() || plan.contains("Citus Adaptive"), "{plan}");
                let found = plan.lines().find_map(|line| line.split_once("INSERT/SELECT method: "));
                assert_eq!(found.map(|(_, method)| method), *method, "{plan}");
            }
            let wal = || workers.iter().map(|worker| worker.connect().wal_position()).sum::<i64>();
            let before = wal();
            let mut sample =
                Sample::of(session, |session| drop(session.run(&load.replace("{file}", &file))));
            sample.wal_bytes += wal() - before;

            let full_speed =
                "SELECT coalesce(sum(rows), 0) FROM bulkheap.stats WHERE reason IS NULL";
            let batched: i64 =
                workers.iter().map(|worker| worker.connect().number(full_speed)).sum();
            assert_eq!(batched, if variant.label == "stock" { 0 } else { rows.into() }, "{title}");
            // A shard's row type is not its table's, so the rows are hashed on the coordinator.
            assert_eq!(session.digest("(SELECT * FROM t OFFSET 0)"), digest, "{title}");
            session.run("DROP TABLE t");
            sample
        });
    }
}

fn distribute(session: &mut Session, table: &str, placement: &str) {
    session.run(&format!(
        "CREATE TABLE {table} (LIKE source); SELECT create_distributed_table('{table}', 'id'{placement})"
    ));
}

/// For the connections that come next.
fn prepare(node: &Cluster, is_enabled: &str) {
    let mut session = node.connect();
    session.run(&format!("ALTER SYSTEM SET bulkheap.enabled = {is_enabled}"));
    session.run("SELECT pg_reload_conf(), bulkheap.reset_stats(); CHECKPOINT");
    session.wait_for(&format!("current_setting('bulkheap.enabled') = '{is_enabled}'"));
}
